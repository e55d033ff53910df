/* Streams between two networks in this process, over loopback. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "net/address.h"
#include "tests/net/rig.h"

static void packets_arrive_whole_and_in_order(void **state)
{
    static const size_t sizes[][2] = {
        {1, 0},     {1, 1},    {8192, 0},   {8191, 1},      {8192, 1},
        {8193, 77}, {5, 8187}, {200000, 0}, {100, 9 << 20}, {65536, 65536},
    };
    pair ends = pair_open();

    (void)state;
    for (unsigned i = 0; i < TW_COUNT(sizes); i++) {
        send_packet(ends.client, ends.at_client, i, sizes[i][0], sizes[i][1]);
        send_packet(ends.server, ends.at_server, 100 + i, sizes[i][0], sizes[i][1]);
    }
    for (unsigned i = 0; i < TW_COUNT(sizes); i++) {
        expect_packet(ends.server, i, sizes[i][0], sizes[i][1]);
        expect_packet(ends.client, 100 + i, sizes[i][0], sizes[i][1]);
    }
    pair_destroy(&ends);
}

static void a_stream_may_be_used_and_closed_before_it_opens(void **state)
{
    tw_net *server = start_server((tw_listen_config){0});
    tw_net *client = start_client((tw_credentials){0});
    tw_stream stream = dial(client, tw_net_address(server));

    (void)state;
    send_packet(client, stream, 1, 20, 0);
    tw_net_close(client, stream);
    assert_non_null(strstr(expect_event(server, TW_NET_OPENED).text, "127.0.0.1:"));
    expect_packet(server, 1, 20, 0);
    expect_closed(server, TW_UNAVAILABLE, "the peer closed the connection");
    expect_nothing(client, 20);
    tw_net_destroy(client);
    tw_net_destroy(server);
}

static void a_limit_raised_in_answer_to_one_packet_holds_for_the_next(void **state)
{
    tw_net *server = start_server((tw_listen_config){0});
    tw_net *client = start_client((tw_credentials){0});
    tw_stream stream = dial(client, tw_net_address(server));

    (void)state;
    send_packet(client, stream, 1, 20, 0);
    send_packet(client, stream, 2, 20, 1000);
    send_packet(client, stream, 3, 20, 1001);
    tw_stream accepted = expect_event(server, TW_NET_OPENED).stream;
    expect_packet(server, 1, 20, 0);
    sleep_ms(100);
    tw_net_limit(server, accepted, 1000);
    expect_packet(server, 2, 20, 1000);
    expect_closed(server, TW_EXHAUSTED, "a payload of 1001 bytes is over the limit of 1000");
    expect_event(client, TW_NET_OPENED);
    expect_closed(client, TW_EXHAUSTED, "refused by the server: a payload of 1001 bytes");
    tw_net_destroy(client);
    tw_net_destroy(server);
}

static void a_client_says_why_it_refuses(void **state)
{
    pair ends = pair_open();

    (void)state;
    tw_net_limit(ends.client, ends.at_client, 10);
    send_packet(ends.server, ends.at_server, 1, 20, 8 << 20);
    expect_closed(ends.client, TW_EXHAUSTED, "over the limit of 10");
    expect_closed(ends.server, TW_EXHAUSTED, "refused by the client: a payload of 8388608 bytes");
    pair_destroy(&ends);
}

static void streams_past_the_limit_are_refused(void **state)
{
    pair ends = {.server = start_server((tw_listen_config){.max_streams = 2}),
                 .client = start_client((tw_credentials){0})};

    (void)state;
    pair_connect(&ends);
    pair_connect(&ends);
    dial(ends.client, tw_net_address(ends.server));
    expect_closed(ends.client, TW_EXHAUSTED, "limit of 2 connections");

    tw_stream old = ends.at_server;
    tw_net_close(ends.client, ends.at_client);
    assert_int_equal(expect_closed(ends.server, TW_UNAVAILABLE, "closed").stream, old);
    pair_connect(&ends);
    assert_int_not_equal(ends.at_server, old);
    send_packet(ends.server, old, 1, 20, 0);
    tw_net_close(ends.server, old);
    send_packet(ends.server, ends.at_server, 2, 20, 0);
    expect_packet(ends.client, 2, 20, 0);
    pair_destroy(&ends);
}

static void destroying_delivers_what_closed_streams_hold(void **state)
{
    pair ends = pair_open();

    (void)state;
    send_packet(ends.client, ends.at_client, 1, 20, 8 << 20); /* still sending */
    send_packet(ends.server, ends.at_server, 2, 20, 100000);
    tw_net_close(ends.server, ends.at_server);
    tw_net_destroy(ends.server);
    expect_packet(ends.client, 2, 20, 100000);
    expect_closed(ends.client, TW_UNAVAILABLE, "the peer closed the connection");
    tw_net_destroy(ends.client);
}

static void every_attempt_really_tries(void **state)
{
    pair ends = pair_open();
    tw_address address;

    (void)state;
    snprintf(address.text, sizeof address.text, "%s", tw_net_address(ends.server));
    tw_net_destroy(ends.server);
    expect_closed(ends.client, TW_UNAVAILABLE, "the connection was lost");
    for (int i = 0; i < 20; i++) {
        dial(ends.client, address.text);
        expect_closed(ends.client, TW_UNAVAILABLE, "connection refused");
    }
    ends.server = start_server((tw_listen_config){.address = address.text});
    pair_connect(&ends);
    pair_destroy(&ends);
}

static void a_port_is_never_shared(void **state)
{
    tw_net *first = start_server((tw_listen_config){0}), *second;
    tw_address by_name;
    tw_error err;

    (void)state;
    tw_listen_config config = {.address = tw_net_address(first)};
    assert_fails(tw_net_create_server(&config, &second, &err), TW_UNAVAILABLE, "already in use");
    snprintf(by_name.text, sizeof by_name.text, "localhost%s", strchr(config.address, ':'));
    config.address = by_name.text;
    assert_fails(tw_net_create_server(&config, &second, &err), TW_UNAVAILABLE, "already in use");
    tw_net_destroy(first);
}

static void names_work_and_proxies_are_ignored(void **state)
{
    pair ends = {.server = start_server((tw_listen_config){.address = "localhost:0"}),
                 .client = start_client((tw_credentials){0})};

    (void)state;
    assert_memory_equal(tw_net_address(ends.server), "localhost:", 10);
    pair_connect(&ends); /* main() has set the proxy */
    pair_destroy(&ends);
}

static void *wake_soon(void *net)
{
    sleep_ms(50);
    tw_net_wake(net);
    return NULL;
}

static void waking_ends_one_poll(void **state)
{
    tw_net *net = start_client((tw_credentials){0});
    tw_net_event event;
    pthread_t thread;

    (void)state;
    tw_net_wake(net);
    tw_net_wake(net);
    tw_net_poll(net, UINT64_MAX, &event);
    expect_nothing(net, 20);
    for (unsigned away_ms = 0; away_ms <= 20; away_ms += 20) { /* either thread is driving */
        sleep_ms(away_ms);
        assert_int_equal(pthread_create(&thread, NULL, wake_soon, net), 0);
        tw_net_poll(net, UINT64_MAX, &event);
        assert_int_equal(event.type, TW_NET_NOTHING);
        pthread_join(thread, NULL);
    }
    tw_net_destroy(net);
}

static void a_forked_child_leaves_the_streams_alone(void **state)
{
    pair ends = pair_open();
    int status;

    (void)state;
    pid_t child = fork();
    if (child == 0) {
        tw_net *net;
        tw_error err;
        pair_destroy(&ends);
        _exit(tw_net_create_client(&(tw_credentials){0}, &net, &err) != TW_INVALID ||
              !strstr(err.message, "fork"));
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    send_packet(ends.client, ends.at_client, 1, 20, 30);
    expect_packet(ends.server, 1, 20, 30);
    pair_destroy(&ends);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(packets_arrive_whole_and_in_order),
        cmocka_unit_test(a_stream_may_be_used_and_closed_before_it_opens),
        cmocka_unit_test(a_limit_raised_in_answer_to_one_packet_holds_for_the_next),
        cmocka_unit_test(a_client_says_why_it_refuses),
        cmocka_unit_test(streams_past_the_limit_are_refused),
        cmocka_unit_test(destroying_delivers_what_closed_streams_hold),
        cmocka_unit_test(every_attempt_really_tries),
        cmocka_unit_test(a_port_is_never_shared),
        cmocka_unit_test(names_work_and_proxies_are_ignored),
        cmocka_unit_test(waking_ends_one_poll),
        cmocka_unit_test(a_forked_child_leaves_the_streams_alone),
    };
    setenv("grpc_proxy", "http://127.0.0.1:1", 1);
    unsetenv("no_proxy");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
