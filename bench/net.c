/* Round trips between two processes over loopback: a packet through net/, and the same bytes over a
 * bare TCP socket, in alternating batches. Prints Markdown. */
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/system.h"
#include "net/net.h"
#include "net/socket.h"

enum { BATCHES = 9, HEAD_BYTES = 64, PATIENCE_MS = 30000 };

static const struct {
    size_t bytes;
    unsigned trips; /* in a batch */
} CASES[] = {{1 << 10, 1000}, {100 << 10, 200}, {4 << 20, 8}};

typedef struct {
    bool leading; /* sends first; the other end echoes */
    tw_net *net;
    tw_stream stream;
    int fd;
    tw_packet packet;
} end;

static tw_error err = {.message = "a call failed"};

static void require(bool ok)
{
    if (!ok) {
        fprintf(stderr, "bench-net: %s\n", err.message);
        exit(1);
    }
}

static tw_stream await_event(tw_net *net, unsigned type)
{
    tw_net_event event;
    tw_net_poll(net, PATIENCE_MS, &event);
    require(event.type == type);
    tw_packet_release(&event.packet);
    return event.stream;
}

static void move_packet(const end *self, bool out)
{
    if (out)
        tw_net_send(self->net, self->stream, self->packet);
    else
        await_event(self->net, TW_NET_PACKET);
}

static void move_bytes(const end *self, bool out)
{
    tw_buffer *bytes = self->packet.payload;
    require((out ? send(self->fd, bytes->data, bytes->size, 0)
                 : recv(self->fd, bytes->data, bytes->size, MSG_WAITALL)) == (ssize_t)bytes->size);
}

static double time_trip_us(const end *self, void (*move)(const end *, bool), unsigned trips)
{
    uint64_t start_us = 0;
    for (unsigned i = 0; i <= trips; i++) {
        if (i == 1) /* the first brings the two ends into step */
            start_us = tw_now_us();
        move(self, self->leading);
        move(self, !self->leading);
    }
    return (double)(tw_now_us() - start_us) / trips;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double values[BATCHES])
{
    qsort(values, BATCHES, sizeof *values, compare);
    return values[BATCHES / 2];
}

static void measure(end *self, size_t bytes, unsigned trips)
{
    double ours[BATCHES], bare[BATCHES];

    self->packet = (tw_packet){tw_buffer_create(HEAD_BYTES), tw_buffer_create(bytes)};
    require(self->packet.head && self->packet.payload);
    for (int i = 0; i < BATCHES; i++) {
        ours[i] = time_trip_us(self, move_packet, trips);
        bare[i] = time_trip_us(self, move_bytes, trips);
    }
    if (self->leading)
        printf("| %zu KiB | %.0f | %.0f | %.2f |\n", bytes / TW_KIB, median(ours), median(bare),
               median(ours) / median(bare));
    tw_packet_release(&self->packet);
}

static void open_sockets(int fds[2])
{
    tw_ip ip = {.v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)},
                .length = sizeof ip.v4};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    size_t chosen;

    require(listener >= 0 && bind(listener, &ip.any, ip.length) == 0 && listen(listener, 1) == 0 &&
            getsockname(listener, &ip.any, &ip.length) == 0 &&
            tw_ip_connect(&ip, 1, PATIENCE_MS, &fds[0], &chosen, &err) == TW_OK);
    fds[1] = accept(listener, NULL, NULL);
    close(listener);
    for (int i = 0; i < 2; i++)
        require(setsockopt(fds[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
}

static void open_stream(end *self)
{
    tw_address address = {""};
    if (self->leading) {
        require(recv(self->fd, &address, sizeof address, MSG_WAITALL) == sizeof address &&
                tw_net_create_client(&(tw_credentials){0}, &self->net, &err) == TW_OK &&
                tw_net_connect(self->net, address.text, &self->stream, &err) == TW_OK);
    } else {
        tw_listen_config config = {.address = "127.0.0.1:0"};
        require(tw_net_create_server(&config, &self->net, &err) == TW_OK);
        snprintf(address.text, sizeof address.text, "%s", tw_net_address(self->net));
        require(send(self->fd, &address, sizeof address, 0) == sizeof address);
    }
    self->stream = await_event(self->net, TW_NET_OPENED);
    tw_net_limit(self->net, self->stream, TW_MAX_PAYLOAD_BYTES);
}

int main(void)
{
    int fds[2];
    open_sockets(fds);
    pid_t child = fork();
    require(child >= 0);
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);

    end self = {.leading = child > 0, .fd = fds[child == 0]};
    open_stream(&self);
    if (self.leading)
        puts("| Each way | Round trip, us | Bare TCP, us | Ratio |\n|---|---|---|---|");
    for (size_t i = 0; i < TW_COUNT(CASES); i++)
        measure(&self, CASES[i].bytes, CASES[i].trips);
    tw_net_destroy(self.net);
    return child > 0 && waitpid(child, NULL, 0) != child;
}
