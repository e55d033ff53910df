/* net/frame.h: thinwire.v1.Frame, read from scattered bytes and written around borrowed ones.
 * protobuf-c would copy each chunk twice more. No I/O and no gRPC; one thread at a time. */
#pragma once
#include <sys/uio.h>

#include "base/error.h"
#include "proto/packet.h"

enum {
    TW_MAX_CHUNK_BYTES = 64 * 1024,
    TW_MAX_REASON_BYTES = 200,
    TW_MAX_PREFIX_BYTES = 40 + TW_MAX_REASON_BYTES,
};

typedef enum {
    TW_ENDING_NONE,
    TW_ENDING_CLOSED,
    TW_ENDING_MALFORMED,
    TW_ENDING_EXHAUSTED
} tw_ending;

/* A position in borrowed runs of bytes. */
typedef struct {
    const struct iovec *run;
    size_t offset; /* in `run` */
    size_t left;   /* in all the runs */
} tw_cursor;

typedef struct {
    uint64_t head_bytes, payload_bytes;
    tw_ending ending;
    char reason[TW_MAX_REASON_BYTES + 1]; /* the peer's words: cut to fit, but not escaped */
    size_t chunk_bytes;
    tw_cursor chunk; /* set by tw_frame_parse() */
} tw_frame;

/* Writes all that comes before the chunk's own bytes, and returns its length. */
size_t tw_frame_write_prefix(const tw_frame *frame, uint8_t out[TW_MAX_PREFIX_BYTES]);

/* Takes fields in any order and skips unknown ones. Allocates nothing; `frame` borrows the runs. */
tw_status tw_frame_parse(const struct iovec *runs, size_t count, tw_frame *frame, tw_error *err);

/* Starts zeroed. To abandon one, release its packet. */
typedef struct {
    tw_packet packet;
    size_t filled_bytes;
} tw_assembler;

/* Copies the frame's chunk into place. `*whole` is the finished packet, which the caller releases,
 * or else empty. Gives TW_INVALID for a frame out of order, and TW_EXHAUSTED past a limit. */
tw_status tw_assembler_add(tw_assembler *assembler, const tw_frame *frame, size_t max_payload_bytes,
                           tw_packet *whole, tw_error *err);
