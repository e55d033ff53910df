/* The hand-written Frame code, against protobuf-c's reading of the same .proto. */
#include "base/mix.h"
#include "net/frame.h"
#include "proto/thinwire.pb-c.h"
#include "tests/test.h"

enum { MAX_BYTES = 1024 };

static uint64_t draw(uint64_t below)
{
    static uint64_t count;
    return tw_mix(1, ++count) % below;
}

static uint64_t draw_size(void)
{
    return draw(3) ? draw(UINT64_MAX) >> draw(64) : 0;
}

/* Parses the bytes as runs of random lengths, some of them empty. */
static tw_status parse_scattered(uint8_t *bytes, size_t length, tw_frame *frame, tw_error *err)
{
    static struct iovec runs[2 * MAX_BYTES];
    size_t count = 0;
    for (size_t at = 0; at < length; at += runs[count++].iov_len) {
        if (draw(8) == 0)
            runs[count++] = (struct iovec){NULL, 0};
        runs[count] = (struct iovec){bytes + at, 1 + draw(tw_min(length - at, 40))};
    }
    return tw_frame_parse(runs, count, frame, err);
}

static size_t pack_random_frame(uint8_t bytes[MAX_BYTES], tw_frame *frame)
{
    static uint8_t chunk[300];
    *frame = (tw_frame){.head_bytes = draw_size(),
                        .payload_bytes = draw_size(),
                        .ending = (tw_ending)draw(4),
                        .chunk_bytes = draw(sizeof chunk)};
    memset(frame->reason, 'r', draw(2) * draw(TW_MAX_REASON_BYTES + 1));

    Thinwire__V1__Frame message = THINWIRE__V1__FRAME__INIT;
    message.head_bytes = frame->head_bytes;
    message.payload_bytes = frame->payload_bytes;
    message.ending = (Thinwire__V1__Frame__Ending)frame->ending;
    message.reason = frame->reason;
    message.chunk = (ProtobufCBinaryData){frame->chunk_bytes, chunk};
    return thinwire__v1__frame__pack(&message, bytes);
}

static void writing_and_reading_agree_with_protobuf(void **state)
{
    (void)state;
    for (int i = 0; i < 5000; i++) {
        uint8_t bytes[MAX_BYTES], prefix[TW_MAX_PREFIX_BYTES];
        tw_frame want, got;
        tw_error err;
        size_t length = pack_random_frame(bytes, &want);

        assert_int_equal(tw_frame_write_prefix(&want, prefix), length - want.chunk_bytes);
        assert_memory_equal(prefix, bytes, length - want.chunk_bytes);
        assert_ok(parse_scattered(bytes, length, &got, &err));
        assert_int_equal(got.head_bytes, want.head_bytes);
        assert_int_equal(got.payload_bytes, want.payload_bytes);
        assert_int_equal(got.ending, want.ending);
        assert_int_equal(got.chunk_bytes, want.chunk_bytes);
        assert_string_equal(got.reason, want.reason);
    }
}

static void damaged_frames_are_refused_or_read_as_protobuf_reads_them(void **state)
{
    unsigned refused = 0, compared = 0;

    (void)state;
    for (int i = 0; i < 50000; i++) {
        uint8_t bytes[MAX_BYTES] = {0};
        tw_frame frame;
        size_t length = pack_random_frame(bytes, &frame);
        bytes[draw(30)] = (uint8_t)draw(256);
        length -= draw(4) ? 0 : draw(length + 1);

        if (parse_scattered(bytes, length, &frame, NULL) != TW_OK) {
            refused++;
            continue;
        }
        assert_true(frame.chunk_bytes <= length);
        Thinwire__V1__Frame *message = thinwire__v1__frame__unpack(NULL, length, bytes);
        if (!message) /* it also refuses a known field of another type, which we skip */
            continue;
        assert_int_equal(frame.head_bytes, message->head_bytes);
        assert_int_equal(frame.payload_bytes, message->payload_bytes);
        assert_int_equal(frame.chunk_bytes, message->chunk.len);
        thinwire__v1__frame__free_unpacked(message, NULL);
        compared++;
    }
    assert_true(refused > 5000 && compared > 5000);
}

static void fields_may_be_unknown_or_out_of_order(void **state)
{
    /* A chunk; unknown fields of each type; then the sizes. */
    uint8_t bytes[] = "\x7a\3abc\x28\x81\1\x31________\x3a\2__\x45____\x10\1\x08\2";
    tw_assembler assembler = {0};
    tw_packet packet;
    tw_frame frame;
    tw_error err;

    (void)state;
    assert_ok(parse_scattered(bytes, sizeof bytes - 1, &frame, &err));
    assert_ok(tw_assembler_add(&assembler, &frame, 1, &packet, &err));
    assert_int_equal(tw_packet_bytes(packet), 3);
    assert_memory_equal(packet.head->data, "ab", 2);
    assert_memory_equal(packet.payload->data, "c", 1);
    tw_packet_release(&packet);
}

static void a_chunk_has_a_limit(void **state)
{
    static uint8_t bytes[TW_MAX_PREFIX_BYTES + TW_MAX_CHUNK_BYTES + 1];
    tw_frame frame = {.chunk_bytes = TW_MAX_CHUNK_BYTES + 1};
    struct iovec run = {bytes, tw_frame_write_prefix(&frame, bytes) + frame.chunk_bytes};
    tw_error err;

    (void)state;
    assert_fails(tw_frame_parse(&run, 1, &frame, &err), TW_INVALID, "the limit is 65536");
}

static void frames_out_of_order_or_past_a_limit_are_refused(void **state)
{
    static const struct {
        uint64_t before[3], frame[3]; /* the bytes of head, payload and chunk */
        tw_status status;
        const char *text;
    } cases[] = {
        {{0, 0, 0}, {0, 0, 1}, TW_INVALID, "where 0 are due"},
        {{0, 0, 0}, {0, 5, 1}, TW_INVALID, "no head"},
        {{0, 0, 0}, {2, 3, 6}, TW_INVALID, "where 5 are due"},
        {{2, 3, 4}, {0, 0, 2}, TW_INVALID, "where 1 are due"},
        {{2, 3, 4}, {1, 0, 1}, TW_INVALID, "inside another"},
        {{0, 0, 0}, {1, 101, 0}, TW_EXHAUSTED, "101 bytes is over the limit of 100"},
        {{0, 0, 0}, {2, UINT64_MAX, 1}, TW_EXHAUSTED, "a payload"},
        {{0, 0, 0}, {TW_MAX_HEAD_BYTES + 1, 0, 0}, TW_EXHAUSTED, "a message head"},
    };
    static uint8_t zeros[8];
    const struct iovec run = {zeros, sizeof zeros};

    (void)state;
    for (size_t i = 0; i < TW_COUNT(cases); i++) {
        tw_assembler assembler = {0};
        tw_frame frames[2];
        tw_packet packet;
        tw_error err;
        for (int j = 0; j < 2; j++) {
            const uint64_t *sizes = j ? cases[i].frame : cases[i].before;
            frames[j] = (tw_frame){.head_bytes = sizes[0],
                                   .payload_bytes = sizes[1],
                                   .chunk_bytes = sizes[2],
                                   .chunk = {.run = &run, .left = sizeof zeros}};
        }
        assert_ok(tw_assembler_add(&assembler, &frames[0], 100, &packet, &err));
        assert_fails(tw_assembler_add(&assembler, &frames[1], 100, &packet, &err), cases[i].status,
                     cases[i].text);
        assert_null(packet.head);
        if (cases[i].status == TW_EXHAUSTED)
            assert_null(assembler.packet.head);
        tw_packet_release(&assembler.packet);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(writing_and_reading_agree_with_protobuf),
        cmocka_unit_test(damaged_frames_are_refused_or_read_as_protobuf_reads_them),
        cmocka_unit_test(fields_may_be_unknown_or_out_of_order),
        cmocka_unit_test(a_chunk_has_a_limit),
        cmocka_unit_test(frames_out_of_order_or_past_a_limit_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
