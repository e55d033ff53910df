#include "tests/net/rig.h"

#include <time.h>

#include "base/system.h"

tw_net *start_server(tw_listen_config config)
{
    tw_net *net;
    tw_error err;
    if (!config.address)
        config.address = "127.0.0.1:0";
    assert_ok(tw_net_create_server(&config, &net, &err));
    return net;
}

tw_net *start_client(tw_credentials credentials)
{
    tw_net *net;
    tw_error err;
    assert_ok(tw_net_create_client(&credentials, &net, &err));
    return net;
}

tw_stream dial(tw_net *client, const char *address)
{
    tw_stream stream;
    tw_error err;
    assert_ok(tw_net_connect(client, address, &stream, &err));
    return stream;
}

void pair_connect(pair *ends)
{
    ends->at_client = dial(ends->client, tw_net_address(ends->server));
    assert_int_equal(expect_event(ends->client, TW_NET_OPENED).stream, ends->at_client);
    ends->at_server = expect_event(ends->server, TW_NET_OPENED).stream;
    tw_net_limit(ends->server, ends->at_server, TW_MAX_PAYLOAD_BYTES);
}

pair pair_open(void)
{
    pair ends = {.server = start_server((tw_listen_config){0}),
                 .client = start_client((tw_credentials){0})};
    pair_connect(&ends);
    return ends;
}

void pair_destroy(pair *ends)
{
    tw_net_destroy(ends->client);
    tw_net_destroy(ends->server);
}

static tw_buffer *make_buffer(unsigned seed, size_t bytes)
{
    if (bytes == 0)
        return NULL;
    tw_buffer *buffer = tw_buffer_create(bytes);
    assert_non_null(buffer);
    for (size_t i = 0; i < bytes; i++)
        buffer->data[i] = (uint8_t)((i + seed) * 2654435761U >> 13);
    return buffer;
}

tw_packet make_packet(unsigned seed, size_t head_bytes, size_t payload_bytes)
{
    return (tw_packet){make_buffer(seed, head_bytes), make_buffer(seed + 7777, payload_bytes)};
}

void send_packet(tw_net *net, tw_stream stream, unsigned seed, size_t head_bytes,
                 size_t payload_bytes)
{
    tw_packet packet = make_packet(seed, head_bytes, payload_bytes);
    tw_net_send(net, stream, packet);
    tw_packet_release(&packet);
}

tw_net_event expect_event(tw_net *net, unsigned type)
{
    tw_net_event event;
    tw_net_poll(net, PATIENCE_MS, &event);
    if (event.type != type)
        fail_msg("got event %u (\"%s\"), expected %u", event.type, event.text, type);
    return event;
}

static void assert_same(const tw_buffer *got, const tw_buffer *want)
{
    assert_int_equal(tw_buffer_size(got), tw_buffer_size(want));
    assert_true(got && want ? memcmp(got->data, want->data, got->size) == 0 : got == want);
}

void expect_packet(tw_net *net, unsigned seed, size_t head_bytes, size_t payload_bytes)
{
    tw_packet got = expect_event(net, TW_NET_PACKET).packet;
    tw_packet want = make_packet(seed, head_bytes, payload_bytes);
    assert_same(got.head, want.head);
    assert_same(got.payload, want.payload);
    tw_packet_release(&got);
    tw_packet_release(&want);
}

tw_net_event expect_closed(tw_net *net, tw_status status, const char *text)
{
    tw_net_event event = expect_event(net, TW_NET_CLOSED);
    if (event.status != status || !strstr(event.text, text))
        fail_msg("closed with %d, \"%s\"; expected %d, \"%s\"", event.status, event.text, status,
                 text);
    return event;
}

void expect_nothing(tw_net *net, uint64_t for_ms)
{
    tw_net_event event;
    uint64_t start_ms = tw_now_ms();
    tw_net_poll(net, for_ms, &event);
    if (event.type != TW_NET_NOTHING)
        fail_msg("got event %u (\"%s\"), expected none", event.type, event.text);
    assert_true(tw_now_ms() - start_ms >= for_ms);
}

void sleep_ms(unsigned ms)
{
    nanosleep(&(struct timespec){ms / 1000, ms % 1000 * 1000000L}, NULL);
}
