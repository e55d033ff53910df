/* proto/packet.h: a message as it travels and as it is stored, in two runs of bytes. */
#pragma once
#include "base/buffer.h"
#include "base/sizes.h"

#define TW_MAX_HEAD_BYTES (16 * TW_MIB)
#define TW_MAX_PAYLOAD_BYTES (384 * TW_MIB)

typedef struct {
    tw_buffer *head;    /* a serialized thinwire.v1.Message; never empty */
    tw_buffer *payload; /* the arrays that it describes; NULL if there are none */
} tw_packet;

static inline tw_packet tw_packet_retain(tw_packet packet)
{
    return (tw_packet){tw_buffer_retain(packet.head), tw_buffer_retain(packet.payload)};
}

/* Leaves the packet empty; an empty one may be released again. */
static inline void tw_packet_release(tw_packet *packet)
{
    tw_buffer_release(packet->head);
    tw_buffer_release(packet->payload);
    *packet = (tw_packet){0};
}

static inline size_t tw_packet_bytes(tw_packet packet)
{
    return tw_buffer_size(packet.head) + tw_buffer_size(packet.payload);
}
