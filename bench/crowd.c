/* bench/crowd.c: many light workers on one shard, each a thread with a client and a connection of
 * its own. Prints the shard's processor time for one worker's step, in microseconds. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/mix.h"
#include "base/text.h"

/* So small that the optimizer's step, which more workers would dilute, hardly counts. */
enum { SIDE = 128, WARM_UP_STEPS = 3, MAX_WORKERS = 1024 };

typedef struct {
    const char *server;
    uint64_t workers, steps;
    clockid_t shard_clock;
    pthread_barrier_t barrier;
} crowd;

typedef struct {
    crowd *crowd;
    uint32_t rank;
    pthread_t thread;
    double shard_us; /* over the timed steps */
    float weights[SIDE * SIDE], grads[SIDE * SIDE];
} member;

static _Noreturn void die(const char *message)
{
    fprintf(stderr, "bench-crowd: %s\n", message);
    _Exit(1);
}

static void check(tw_status status, const tw_error *err)
{
    if (status != TW_OK)
        die(err->message);
}

/* Takes the steps, waits for everyone, and returns the shard's processor time so far. */
static double take_steps(member *self, tw_client *client, uint64_t steps)
{
    tw_error err;
    tw_step step = {.size = sizeof step, .grads = (void *[]){self->grads}, .grad_count = 1};
    for (uint64_t i = 0; i < steps; i++)
        check(tw_client_step(client, &step, &err), &err);

    struct timespec used;
    pthread_barrier_wait(&self->crowd->barrier);
    if (clock_gettime(self->crowd->shard_clock, &used) != 0)
        die("the shard is gone");
    pthread_barrier_wait(&self->crowd->barrier);
    return 1e6 * (double)used.tv_sec + 1e-3 * (double)used.tv_nsec;
}

static void *work(void *context)
{
    member *self = context;
    for (size_t i = 0; i < (size_t)SIDE * SIDE; i++)
        self->grads[i] = 1e-3F * tw_mix_uniform(self->rank, i);
    tw_options options = {.size = sizeof options,
                          .servers = self->crowd->server,
                          .rank = self->rank,
                          .world_size = (uint32_t)self->crowd->workers,
                          .local_size = 1,
                          .timeout_s = 60};
    tw_tensor tensor = {.size = sizeof tensor,
                        .name = "weights",
                        .data = self->weights,
                        .shape = (uint64_t[]){SIDE, SIDE},
                        .dim_count = 2};
    tw_error err;
    tw_client *client;
    check(tw_client_create(&options, &client, &err), &err);
    check(tw_tensor_add(client, &tensor, &err), &err);
    check(tw_client_join(client, &err), &err);
    double before_us = take_steps(self, client, WARM_UP_STEPS);
    self->shard_us = take_steps(self, client, self->crowd->steps) - before_us;
    check(tw_client_finish(client, &err), &err);
    tw_client_destroy(client);
    return NULL;
}

int main(int argc, char **argv)
{
    crowd all = {0};
    uint64_t pid;
    if (argc != 5 || tw_text_to_count(argv[2], 1, INT32_MAX, &pid, NULL) != TW_OK ||
        tw_text_to_count(argv[3], 1, MAX_WORKERS, &all.workers, NULL) != TW_OK ||
        tw_text_to_count(argv[4], 1, 1000000, &all.steps, NULL) != TW_OK) {
        fputs("usage: bench-crowd SERVER SERVER_PID WORKERS STEPS\n", stderr);
        return 2;
    }
    all.server = argv[1];
    if (clock_getcpuclockid((pid_t)pid, &all.shard_clock) != 0)
        die("no process has the server's id");
    member *members = calloc(all.workers, sizeof(member));
    if (!members || pthread_barrier_init(&all.barrier, NULL, (unsigned)all.workers) != 0)
        die("out of memory");
    for (uint32_t rank = 0; rank < all.workers; rank++) {
        members[rank].crowd = &all;
        members[rank].rank = rank;
        if (pthread_create(&members[rank].thread, NULL, work, &members[rank]) != 0)
            die("cannot start a thread");
    }
    for (uint32_t rank = 0; rank < all.workers; rank++)
        pthread_join(members[rank].thread, NULL);
    printf("%.2f\n", members[0].shard_us / (double)(all.workers * all.steps));
    free(members);
    return 0;
}
