#include "net/frame.h"

#include <inttypes.h>
#include <string.h>

/* Protobuf's wire types, and Frame's fields as the keys that precede them. */
enum { VARINT = 0, FIXED64 = 1, DELIMITED = 2, FIXED32 = 5 };
enum {
    KEY_HEAD_BYTES = 1 << 3 | VARINT,
    KEY_PAYLOAD_BYTES = 2 << 3 | VARINT,
    KEY_ENDING = 3 << 3 | VARINT,
    KEY_REASON = 4 << 3 | DELIMITED,
    KEY_CHUNK = 15 << 3 | DELIMITED,
};

/* As in proto3, a zero is left out. */
static uint8_t *write_field(uint8_t *out, uint8_t key, uint64_t value)
{
    if (value == 0)
        return out;
    *out++ = key;
    for (; value >= 0x80; value >>= 7)
        *out++ = (uint8_t)(value | 0x80);
    *out++ = (uint8_t)value;
    return out;
}

size_t tw_frame_write_prefix(const tw_frame *frame, uint8_t out[TW_MAX_PREFIX_BYTES])
{
    size_t reason_bytes = strlen(frame->reason);
    uint8_t *end = write_field(out, KEY_HEAD_BYTES, frame->head_bytes);
    end = write_field(end, KEY_PAYLOAD_BYTES, frame->payload_bytes);
    end = write_field(end, KEY_ENDING, frame->ending);
    end = mempcpy(write_field(end, KEY_REASON, reason_bytes), frame->reason, reason_bytes);
    end = write_field(end, KEY_CHUNK, frame->chunk_bytes);
    return (size_t)(end - out);
}

/* Moves past `bytes`, copying them unless `out` is NULL. Returns false if there are too few. */
static bool take(tw_cursor *cursor, void *out, uint64_t bytes)
{
    if (bytes > cursor->left)
        return false;
    cursor->left -= bytes;
    while (bytes > 0) {
        size_t step = tw_min(bytes, cursor->run->iov_len - cursor->offset);
        if (out && step)
            out = mempcpy(out, (const uint8_t *)cursor->run->iov_base + cursor->offset, step);
        bytes -= step;
        cursor->offset += step;
        if (cursor->offset == cursor->run->iov_len) {
            cursor->run++;
            cursor->offset = 0;
        }
    }
    return true;
}

static bool take_varint(tw_cursor *cursor, uint64_t *value)
{
    *value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
        uint8_t byte = 0;
        if (!take(cursor, &byte, 1) || (shift == 63 && byte > 1))
            return false;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

static bool take_field(tw_cursor *cursor, tw_frame *frame)
{
    uint64_t key, value;
    if (!take_varint(cursor, &key) || key >> 3 == 0 || key > UINT32_MAX)
        return false;
    unsigned type = key & 7;
    if (type == FIXED64 || type == FIXED32)
        return take(cursor, NULL, type == FIXED64 ? 8 : 4);
    if ((type != VARINT && type != DELIMITED) || !take_varint(cursor, &value))
        return false;
    tw_cursor content = *cursor;
    if (type == DELIMITED && !take(cursor, NULL, value))
        return false;

    switch (key) {
    case KEY_HEAD_BYTES:
        frame->head_bytes = value;
        break;
    case KEY_PAYLOAD_BYTES:
        frame->payload_bytes = value;
        break;
    case KEY_ENDING: /* one that a later version adds still ends the stream */
        frame->ending = value > TW_ENDING_EXHAUSTED ? TW_ENDING_CLOSED : (tw_ending)value;
        break;
    case KEY_REASON:
        value = tw_min(value, TW_MAX_REASON_BYTES);
        frame->reason[value] = '\0';
        return take(&content, frame->reason, value);
    case KEY_CHUNK:
        frame->chunk = content;
        frame->chunk_bytes = value;
        break;
    default:
        break;
    }
    return true;
}

tw_status tw_frame_parse(const struct iovec *runs, size_t count, tw_frame *frame, tw_error *err)
{
    tw_cursor cursor = {.run = runs};
    for (size_t i = 0; i < count; i++)
        cursor.left += runs[i].iov_len;

    *frame = (tw_frame){0};
    while (cursor.left > 0) {
        if (!take_field(&cursor, frame))
            return tw_fail(err, TW_INVALID, "malformed frame: not a protobuf message");
    }
    if (frame->chunk_bytes > TW_MAX_CHUNK_BYTES)
        return tw_fail(err, TW_INVALID, "malformed frame: a chunk of %zu bytes; the limit is %d",
                       frame->chunk_bytes, TW_MAX_CHUNK_BYTES);
    return TW_OK;
}

static tw_status check_limit(const char *part, uint64_t bytes, size_t limit, tw_error *err)
{
    if (bytes > limit)
        return tw_fail(err, TW_EXHAUSTED, "a %s of %" PRIu64 " bytes is over the limit of %zu",
                       part, bytes, limit);
    return TW_OK;
}

static tw_status begin_packet(tw_assembler *assembler, const tw_frame *frame,
                              size_t max_payload_bytes, tw_error *err)
{
    if (assembler->packet.head)
        return tw_fail(err, TW_INVALID, "malformed frame: a packet begins inside another");
    if (frame->head_bytes == 0)
        return tw_fail(err, TW_INVALID, "malformed frame: a packet has no head");
    TW_TRY(check_limit("message head", frame->head_bytes, TW_MAX_HEAD_BYTES, err));
    TW_TRY(check_limit("payload", frame->payload_bytes,
                       tw_min(max_payload_bytes, TW_MAX_PAYLOAD_BYTES), err));

    tw_packet packet = {tw_buffer_create(frame->head_bytes),
                        frame->payload_bytes ? tw_buffer_create(frame->payload_bytes) : NULL};
    if (!packet.head || (frame->payload_bytes && !packet.payload)) {
        tw_packet_release(&packet);
        return tw_no_memory(err);
    }
    assembler->packet = packet;
    return TW_OK;
}

tw_status tw_assembler_add(tw_assembler *assembler, const tw_frame *frame, size_t max_payload_bytes,
                           tw_packet *whole, tw_error *err)
{
    *whole = (tw_packet){0};
    if (frame->head_bytes || frame->payload_bytes)
        TW_TRY(begin_packet(assembler, frame, max_payload_bytes, err));
    if (frame->chunk_bytes == 0)
        return TW_OK;

    tw_packet packet = assembler->packet;
    size_t start = assembler->filled_bytes, end = start + frame->chunk_bytes;
    if (!packet.head || end > tw_packet_bytes(packet))
        return tw_fail(err, TW_INVALID, "malformed frame: a chunk of %zu bytes where %zu are due",
                       frame->chunk_bytes, tw_packet_bytes(packet) - start);

    tw_cursor chunk = frame->chunk;
    size_t head_bytes = packet.head->size, middle = tw_min(tw_max(start, head_bytes), end);
    if (start < middle)
        take(&chunk, packet.head->data + start, middle - start);
    if (middle < end && packet.payload)
        take(&chunk, packet.payload->data + (middle - head_bytes), end - middle);

    assembler->filled_bytes = end;
    if (end == tw_packet_bytes(packet)) {
        *whole = packet;
        *assembler = (tw_assembler){0};
    }
    return TW_OK;
}
