/* bench/delay.c: a long link, for kernels without netem. Makes two tun devices, and hands each
 * packet that enters one to the other after a fixed time. Ends when its stdin closes.
 *
 * Waking for each packet of a busy link takes a twelfth of a core from whoever trains there. With a
 * tick it wakes no more often than that, and a delay may be one tick longer or shorter. */
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/sizes.h"
#include "base/system.h"
#include "base/text.h"

typedef struct packet {
    STAILQ_ENTRY(packet) link;
    uint64_t due_us;
    int exit_fd;
    size_t size;
    char bytes[];
} packet;

/* Both ways take equally long, so one queue keeps all packets in the order they are due. */
typedef STAILQ_HEAD(, packet) queue;

static _Noreturn void die(const char *what)
{
    fprintf(stderr, "bench-delay: %s: %s\n", what, strerror(errno));
    exit(1);
}

/* With offloads, TCP's large packets cross whole and unsummed, which spares the processors. */
static int make_device(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (fd < 0 || ioctl(fd, TUNSETIFF, &request) != 0 ||
        ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) != 0)
        die("cannot make a tun device");
    return fd;
}

static void take_in(queue *waiting, int entry_fd, int exit_fd, uint64_t delay_us)
{
    static char bytes[128 * 1024];
    ssize_t size;
    while ((size = read(entry_fd, bytes, sizeof bytes)) > 0) {
        packet *next = malloc(sizeof(packet) + (size_t)size);
        if (!next)
            die("cannot queue a packet");
        next->due_us = tw_now_us() + delay_us;
        next->exit_fd = exit_fd;
        next->size = (size_t)size;
        memcpy(next->bytes, bytes, next->size);
        STAILQ_INSERT_TAIL(waiting, next, link);
    }
}

/* Returns the microseconds until the next packet is due, or a second if there is none. */
static uint64_t let_out(queue *waiting)
{
    while (!STAILQ_EMPTY(waiting)) {
        packet *first = STAILQ_FIRST(waiting);
        uint64_t now_us = tw_now_us();
        if (first->due_us > now_us)
            return first->due_us - now_us;
        /* EIO: the device is not up yet. */
        if (write(first->exit_fd, first->bytes, first->size) < 0 && errno != EIO)
            die("cannot deliver a packet");
        STAILQ_REMOVE_HEAD(waiting, link);
        free(first);
    }
    return 1000000;
}

int main(int argc, char **argv)
{
    uint64_t delay_us, tick_us;
    if (argc != 5 || tw_text_to_count(argv[3], 0, 1000000, &delay_us, NULL) != TW_OK ||
        tw_text_to_count(argv[4], 0, delay_us, &tick_us, NULL) != TW_OK) {
        fputs("usage: bench-delay DEVICE DEVICE ONE_WAY_MICROSECONDS TICK_MICROSECONDS\n", stderr);
        return 2;
    }
    struct pollfd fds[] = {{.fd = make_device(argv[1]), .events = POLLIN},
                           {.fd = make_device(argv[2]), .events = POLLIN},
                           {.fd = STDIN_FILENO, .events = POLLIN}};
    /* A link does not wait for a busy processor. */
    if (sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1}) != 0)
        perror("bench-delay: no real-time priority, so delays may run over");
    puts("ready");
    fflush(stdout);

    static queue waiting = STAILQ_HEAD_INITIALIZER(waiting);
    while (!fds[2].revents) {
        uint64_t wait_us = let_out(&waiting);
        if (tick_us && !STAILQ_EMPTY(&waiting)) {
            usleep((useconds_t)tick_us);
            wait_us = 0;
        }
        struct timespec wait = {(time_t)(wait_us / 1000000), (long)(wait_us % 1000000 * 1000)};
        if (ppoll(fds, TW_COUNT(fds), &wait, NULL) < 0 && errno != EINTR)
            die("cannot wait for packets");
        for (int side = 0; side < 2; side++) {
            if (fds[side].revents & POLLERR)
                return 0; /* its namespace is gone */
            if (fds[side].revents)
                take_in(&waiting, fds[side].fd, fds[1 - side].fd, delay_us - tick_us);
        }
    }
    return 0;
}
