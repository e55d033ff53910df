/* worker/channel.h: a node's streams to the shards.
 *
 * Only local rank 0 has them. It passes every event, and the time, on to the other members, whose
 * sends do nothing. So all members see the same things, run the same code, and reach each of the
 * node's collectives together. */
#pragma once
#include "worker/config.h"
#include "worker/node/node.h"

typedef struct {
    const tw_config *config;
    tw_node *node; /* borrowed; NULL for a node of one */
    const atomic_bool *interrupted;
    tw_net *net;
    tw_stream *streams; /* by shard; 0 if there is none */
    uint64_t sent_bytes, received_bytes;
} tw_channel;

/* The caller sets the first three members and zeroes the rest. Close it even after an error. */
tw_status tw_channel_open(tw_channel *channel, tw_error *err);
void tw_channel_close(tw_channel *channel);

tw_status tw_channel_connect(tw_channel *channel, uint32_t shard, tw_error *err);
void tw_channel_disconnect(tw_channel *channel, uint32_t shard);
void tw_channel_send(tw_channel *channel, uint32_t shard, tw_packet packet);

typedef struct {
    tw_net_event net; /* the caller releases its packet */
    uint32_t shard;
    uint64_t now_ms;
} tw_channel_event;

/* Collective. If it may `wait`, it does so for up to a tenth of a second. */
tw_status tw_channel_poll(tw_channel *channel, bool wait, tw_channel_event *event, tw_error *err);
