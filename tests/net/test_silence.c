/* The silence rule. Each scenario needs more than ten seconds to pass, so the setup starts them all
 * and sleeps once, and the tests look at what came of each. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/system.h"
#include "net/address.h"
#include "tests/net/rig.h"

/* Far more than gRPC and the system will buffer. */
enum { PACKETS = 160, PACKET_BYTES = 1 << 20 };

static struct {
    pid_t frozen; /* runs run_child() */
    tw_address frozen_address;
    tw_net *watcher; /* has a stream to it, and a backlog */
    tw_stream watched;
    tw_net *latecomer; /* connects after it froze */
    pair idle, busy_client, busy_server;
} world;

/* Serves, and keeps a stream to itself, which must outlast being stopped. */
static int run_child(void)
{
    sigset_t continued;
    int number;

    sigemptyset(&continued);
    sigaddset(&continued, SIGCONT);
    pthread_sigmask(SIG_BLOCK, &continued, NULL);
    pair ends = pair_open();
    tw_net *server = start_server((tw_listen_config){0});
    puts(tw_net_address(server));
    fflush(stdout);
    sigwait(&continued, &number);

    expect_nothing(ends.server, 1000);
    send_packet(ends.client, ends.at_client, 1, 20, 0);
    expect_packet(ends.server, 1, 20, 0);
    pair_destroy(&ends);
    tw_net_destroy(server);
    return 0;
}

static void start_child(void)
{
    int output[2];
    assert_int_equal(pipe(output), 0);
    world.frozen = fork();
    if (world.frozen == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(output[1], STDOUT_FILENO);
        execl("/proc/self/exe", "test_net_silence", "child", (char *)NULL);
        _exit(1);
    }
    close(output[1]);
    FILE *lines = fdopen(output[0], "r");
    assert_int_equal(fscanf(lines, "%263s", world.frozen_address.text), 1);
    fclose(lines);
}

static void flood(tw_net *net, tw_stream stream)
{
    tw_packet packet = make_packet(1, 20, PACKET_BYTES);
    for (int i = 0; i < PACKETS; i++)
        tw_net_send(net, stream, packet);
    tw_packet_release(&packet);
}

static int start_scenarios(void **state)
{
    (void)state;
    start_child();
    world.watcher = start_client((tw_credentials){0});
    world.watched = dial(world.watcher, world.frozen_address.text);
    expect_event(world.watcher, TW_NET_OPENED);
    kill(world.frozen, SIGSTOP);
    waitpid(world.frozen, NULL, WUNTRACED);
    flood(world.watcher, world.watched);
    world.latecomer = start_client((tw_credentials){0});
    dial(world.latecomer, world.frozen_address.text);

    world.idle = pair_open();
    pair *ends = &world.busy_client;
    *ends = pair_open();
    flood(ends->client, ends->at_client);
    flood(ends->server, ends->at_server);
    send_packet(ends->server, ends->at_server, 2, 30, 0);
    tw_net_close(ends->server, ends->at_server);

    ends = &world.busy_server;
    *ends = pair_open();
    flood(ends->client, ends->at_client);
    send_packet(ends->client, ends->at_client, 2, 30, 0);

    sleep_ms(TW_NET_SILENCE_MS + 2000);
    return 0;
}

static void a_frozen_peer_is_dropped_and_cannot_hold_up_destroying(void **state)
{
    (void)state;
    tw_net_event event = expect_closed(world.watcher, TW_UNAVAILABLE, "silent for 10 s");
    assert_in_range(event.silent_ms, TW_NET_SILENCE_MS, TW_NET_SILENCE_MS + 1000);
    expect_closed(world.latecomer, TW_UNAVAILABLE, "no answer for 10 s");

    uint64_t start_ms = tw_now_ms();
    tw_net_destroy(world.watcher);
    tw_net_destroy(world.latecomer);
    assert_true(tw_now_ms() - start_ms < PATIENCE_MS);
}

static void a_process_that_was_stopped_blames_nobody(void **state)
{
    int status;
    (void)state;
    kill(world.frozen, SIGCONT);
    assert_int_equal(waitpid(world.frozen, &status, 0), world.frozen);
    assert_int_equal(status, 0);
}

static void an_idle_stream_lives_while_nobody_polls(void **state)
{
    (void)state;
    send_packet(world.idle.server, world.idle.at_server, 1, 20, 0);
    expect_packet(world.idle.client, 1, 20, 0);
    pair_destroy(&world.idle);
}

static void expect_flood_then_last_words(tw_net *net)
{
    for (int i = 0; i < PACKETS; i++) {
        tw_packet packet = expect_event(net, TW_NET_PACKET).packet;
        tw_packet_release(&packet);
    }
    expect_packet(net, 2, 30, 0);
    expect_closed(net, TW_UNAVAILABLE, "the peer closed the connection");
}

static void a_busy_client_gets_the_last_words_of_a_server(void **state)
{
    (void)state;
    expect_flood_then_last_words(world.busy_client.client);
    pair_destroy(&world.busy_client);
}

static void a_busy_server_holds_back_its_client_and_loses_nothing(void **state)
{
    pair *ends = &world.busy_server;
    (void)state;
    expect_nothing(ends->client, 0);
    assert_true(tw_net_backlog(ends->client, ends->at_client) > 0);
    tw_net_close(ends->client, ends->at_client);
    flood(ends->server, ends->at_server);
    expect_flood_then_last_words(ends->server);
    pair_destroy(ends);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_frozen_peer_is_dropped_and_cannot_hold_up_destroying),
        cmocka_unit_test(a_process_that_was_stopped_blames_nobody),
        cmocka_unit_test(an_idle_stream_lives_while_nobody_polls),
        cmocka_unit_test(a_busy_client_gets_the_last_words_of_a_server),
        cmocka_unit_test(a_busy_server_holds_back_its_client_and_loses_nothing),
    };
    (void)argv;
    return argc > 1 ? run_child() : cmocka_run_group_tests(tests, start_scenarios, NULL);
}
