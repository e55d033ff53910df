/* net/stream.h: one Exchange call, at either end. For net/ only; all under the network's lock. */
#pragma once
#include "net/frame.h"
#include "net/loop.h"
#include "net/socket.h"

enum { TW_TICK_MS = 250 };

#define TW_CONNECTION_LOST "the connection was lost"

/* What only the connecting end has. While `work` is in flight, its thread owns what follows it. */
typedef struct {
    grpc_channel *channel;
    grpc_metadata token;
    grpc_metadata_array headers, trailers;
    grpc_status_code code;
    grpc_slice details;
    tw_op work;
    tw_endpoint endpoint;
    tw_ip ip;
    tw_error result;
} tw_dial;

/* Freed once it is dead and has no holds. */
struct tw_call {
    tw_net *net;
    tw_stream id;
    tw_dial *dial;     /* NULL on a server */
    grpc_call *handle; /* NULL until a client has looked up the name */
    unsigned holds;    /* operations in flight and events not taken */
    tw_op started, sent, received, finished;
    void (*conclude)(tw_call *call); /* gRPC has ended the call; must lead to tw_call_fail() */
    int cancelled;                   /* for gRPC to write on a server */

    bool opened;
    bool ended;     /* no more packets are taken, from the owner or from the peer */
    bool muted;     /* the owner wants no more events */
    bool peer_done; /* the peer wants nothing more */
    bool over;      /* gRPC has given the final status */
    bool concluded;
    bool dead; /* no operation will be started */

    tw_queue outbox;
    grpc_byte_buffer *outgoing;
    size_t framed_bytes; /* of the first packet in the outbox */
    size_t backlog_bytes, in_flight_bytes;
    bool sending, write_closed, ending_sent;
    tw_frame ending;
    uint64_t quiet_ms; /* since a frame was sent */

    grpc_byte_buffer *message;
    bool receiving, read_closed, held;
    tw_assembler assembler;
    size_t max_payload_bytes;
    size_t untaken_events, untaken_bytes;
    uint64_t silent_ms;

    tw_item opened_event, closed_event;
    tw_address peer; /* numeric */
    tw_net_event closed;
};

/* Returns a call with one hold, or NULL if memory ran out. */
tw_call *tw_call_create(tw_net *net);

/* Starts a batch that holds the call until the callback of `op` ends in tw_call_release(). */
void tw_call_start(tw_call *call, const grpc_op *batch, size_t count, tw_op *op);

/* Drops a hold and starts whatever is due. May free the call. */
void tw_call_release(tw_call *call);

/* Tells the owner that the stream has begun. */
void tw_call_open(tw_call *call);

/* Cancels the call, and tells the owner why unless the stream has ended already.
 * The caller has a hold. */
void tw_call_fail(tw_call *call, tw_status status, const char *cause);

/* The same, for a refusal in the peer's own words. */
void tw_call_fail_refused(tw_call *call, tw_status status, const char *reason);

/* These three may free the call. */
void tw_call_drop(tw_call *call);
void tw_call_tick(tw_call *call, uint64_t watched_ms);
void tw_call_judge_held_frame(tw_call *call); /* the owner is back in tw_net_poll() */

/* Consumes an item of the event queue. Returns false if it was dropped, as it is for NULL. */
bool tw_call_take_event(tw_item *item, tw_net_event *event);
