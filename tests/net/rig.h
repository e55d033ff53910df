/* tests/net/rig.h: a server and a client on real sockets, and packets that can be checked. */
#pragma once
#include "net/net.h"
#include "tests/test.h"

enum { PATIENCE_MS = 30000 };

typedef struct {
    tw_net *server, *client;
    tw_stream at_server, at_client;
} pair;

tw_net *start_server(tw_listen_config config); /* on a free loopback port unless it says */
tw_net *start_client(tw_credentials credentials);
tw_stream dial(tw_net *client, const char *address);

/* Opens one more stream between the two, with no limit on payloads. */
void pair_connect(pair *ends);
pair pair_open(void);
void pair_destroy(pair *ends);

/* Every byte depends on the seed and on its position. */
tw_packet make_packet(unsigned seed, size_t head_bytes, size_t payload_bytes);
void send_packet(tw_net *net, tw_stream stream, unsigned seed, size_t head_bytes,
                 size_t payload_bytes);

/* Each fails the test unless the next event is as it says. */
tw_net_event expect_event(tw_net *net, unsigned type);
void expect_packet(tw_net *net, unsigned seed, size_t head_bytes, size_t payload_bytes);
tw_net_event expect_closed(tw_net *net, tw_status status, const char *text);
void expect_nothing(tw_net *net, uint64_t for_ms);

void sleep_ms(unsigned ms);
