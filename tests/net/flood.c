/* Usage: net_flood listen|connect ADDRESS STREAMS SECONDS
 * Keeps megabytes queued on every stream, and fails if one is dropped before the time is up. */
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "tests/net/rig.h"

enum { PACKET_BYTES = 1 << 16, BACKLOG_BYTES = 16 << 20, MAX_STREAMS = 64 };

int main(int argc, char **argv)
{
    if (argc != 5)
        return 2;
    bool listening = strcmp(argv[1], "listen") == 0;
    size_t wanted = tw_min(strtoul(argv[3], NULL, 10), MAX_STREAMS), count = 0, received = 0;
    uint64_t start_ms = tw_now_ms(), run_ms = strtoul(argv[4], NULL, 10) * 1000;
    tw_net *net = listening ? start_server((tw_listen_config){.address = argv[2], .insecure = true})
                            : start_client((tw_credentials){0});
    tw_packet packet = make_packet(1, 20, PACKET_BYTES);
    tw_stream streams[MAX_STREAMS];
    tw_net_event event = {0};

    for (size_t i = 0; !listening && i < wanted; i++)
        dial(net, argv[2]);
    while (tw_now_ms() - start_ms < run_ms && event.type != TW_NET_CLOSED) {
        tw_net_poll(net, 100, &event);
        if (event.type == TW_NET_OPENED && count < wanted) {
            streams[count++] = event.stream;
            tw_net_limit(net, event.stream, PACKET_BYTES);
        }
        received += tw_packet_bytes(event.packet);
        tw_packet_release(&event.packet);
        for (size_t i = 0; i < count; i++) {
            for (size_t bytes = tw_net_backlog(net, streams[i]); bytes < BACKLOG_BYTES;
                 bytes += PACKET_BYTES)
                tw_net_send(net, streams[i], packet);
        }
    }

    double seconds = (double)(tw_now_ms() - start_ms) / 1000;
    printf("  %s: %zu streams, %.0f s, %.2f Mbit/s in%s%s\n", argv[1], count, seconds,
           8e-6 * (double)received / seconds, event.type == TW_NET_CLOSED ? ", DROPPED: " : "",
           event.type == TW_NET_CLOSED ? event.text : "");
    fflush(stdout);
    sleep_ms(5000); /* the other end's time is up too by then */
    tw_packet_release(&packet);
    tw_net_destroy(net);
    return event.type == TW_NET_CLOSED || count < wanted || received == 0;
}
