#include "tests/simulation/sites.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "base/mix.h"
#include "tests/simulation/history.h"
#include "tests/simulation/training.h"
#include "worker/job_copy.h"

enum { SITE_STEPS = 40, SYNC_STEPS = 2, SIDE = 12, ELEMENTS = SIDE * SIDE };

/* Every site trains the first tensors. Each of the others is a tally that one process raises by 1
 * in every step. As nobody else moves it, the mean is that process's own movement. */
enum { TRAINED_COUNT = 4, TALLY_COUNT = 64, TENSOR_COUNT = TRAINED_COUNT + TALLY_COUNT };

static struct {
    unsigned starts[2]; /* by slice */
    struct tally {
        unsigned steps;
        bool is_exact;
    } tallies[TALLY_COUNT];
} record;

typedef struct {
    sim_process *process;
    tw_client *client;
    unsigned slice, site;
    float trained[TRAINED_COUNT][ELEMENTS], tallies[TALLY_COUNT];
} trainer;

void sim_sites_start(void)
{
    memset(&record, 0, sizeof record);
}

static bool has_tensor(const trainer *self, size_t tensor)
{
    return tensor % training.job.slices == self->slice;
}

static tw_status add_tensors(trainer *self, tw_error *err)
{
    for (size_t t = 0; t < TENSOR_COUNT; t++) {
        bool is_trained = t < TRAINED_COUNT;
        float *values = is_trained ? self->trained[t] : &self->tallies[t - TRAINED_COUNT];
        for (size_t i = 0; is_trained && i < ELEMENTS; i++)
            values[i] = tw_mix_uniform(self->site, t * ELEMENTS + i);
        char name[8];
        snprintf(name, sizeof name, "t%zu", t);
        tw_tensor tensor = {.size = sizeof tensor,
                            .name = name,
                            .data = has_tensor(self, t) ? values : NULL,
                            .shape = (uint64_t[]){SIDE, SIDE},
                            .dim_count = is_trained ? 2 : 0,
                            .group = !is_trained,
                            .flags = is_trained ? 0 : TW_TENSOR_UNCOMPRESSED};
        TW_TRY(tw_tensor_add(self->client, &tensor, err));
    }
    return tw_group_set(self->client, 1, "momentum", 0, err);
}

static uint64_t compare_with_others(tw_client *client, unsigned tensor)
{
    float values[ELEMENTS];
    sim_read_tensor(tw_client_replica(client), tensor, values);
    uint64_t hash = XXH3_64bits(values, sizeof values);
    sim_history_compare(client, tensor, hash);
    return hash;
}

static void report(const trainer *self)
{
    const tw_replica *replica = tw_client_replica(self->client);
    for (unsigned t = 0; t < TRAINED_COUNT && !self->process->dead && sim_has_values(replica); t++)
        if (has_tensor(self, t))
            compare_with_others(self->client, t);
}

static void take_own_step(trainer *self, uint64_t step)
{
    /* One site is three times slower, and now and then any stops for a long while. */
    uint64_t compute_us = training.job.compute_us * (self->site == 1 ? 3 : 1);
    sim_compute(sim_draw(40) == 0 ? sim_draw(3 * SECOND)
                                  : training.job.pause_us + sim_delay(compute_us));
    for (size_t t = 0; t < TRAINED_COUNT; t++)
        for (size_t i = 0; i < ELEMENTS; i++)
            self->trained[t][i] -=
                0.05F * self->trained[t][i] +
                0.1F * tw_mix_uniform(tw_mix(step, self->site), t * ELEMENTS + i);
}

static tw_status train(trainer *self, tw_error *err)
{
    size_t own = record.starts[self->slice]++ * training.job.slices + self->slice;
    if (own >= TALLY_COUNT)
        return tw_fail(err, TW_EXHAUSTED, "it has been started too often");
    TW_TRY(add_tensors(self, err));
    TW_TRY(tw_client_join(self->client, err));

    tw_stats stats = {.size = sizeof stats};
    for (tw_client_stats(self->client, &stats); stats.step < SITE_STEPS;
         tw_client_stats(self->client, &stats)) {
        bool may_wait =
            training.job.every > 0 || tw_client_replica(self->client)->step < SYNC_STEPS;
        take_own_step(self, stats.step);
        self->tallies[own]++;
        record.tallies[own].steps++;
        uint64_t before_us = world.now_us;
        training.has_stepped[self->process->index] = false;
        TW_TRY(tw_client_local_step(self->client, NULL, err));
        if (!may_wait && world.now_us != before_us && !self->process->dead)
            sim_violate("a step of %s waited", self->process->name);
        report(self);
        /* It steps by itself even while it is behind the job, or is copying it. */
        const tw_replica *replica = tw_client_replica(self->client);
        training.has_stepped[self->process->index] = !self->process->dead && replica->step > 0 &&
                                                     tw_replica_is_whole(replica) &&
                                                     replica->turn + 1 >= sim_highest_turn();
        training.nears_end |= stats.step + 2 >= SITE_STEPS;
    }
    TW_TRY(tw_client_finish(self->client, err));
    tw_client_stats(self->client, &stats);
    record.tallies[own].is_exact = stats.rejoins == 0;
    training.rejoins += (unsigned)stats.rejoins;
    return TW_OK;
}

void sim_train_site(sim_process *self)
{
    const sim_job *job = &training.job;
    trainer state = {
        .process = self, .slice = self->index % job->slices, .site = self->index / job->slices};
    char name[] = {(char)('a' + state.site), '\0'};
    training.broke_off[self->index] = false;
    tw_options options = sim_options(0);
    options.optimizer = NULL;
    options.reply = NULL;
    options.rank = state.site;
    options.sites = options.world_size = job->world_size / job->slices;
    options.min_workers = options.overlap = 0;
    options.max_grad_norm = 0;
    options.local_steps = job->every ? (int32_t)job->every : TW_AUTO_STEPS;
    options.sync_steps = SYNC_STEPS;
    options.site_weight = 1 + state.site;
    options.site_name = job->slices > 1 || job->every ? name : NULL;
    options.slice = state.slice;
    options.slice_count = job->slices;

    tw_error err;
    tw_status status = tw_client_create(&options, &state.client, &err);
    self->client = state.client;
    if (status == TW_OK && !self->dead)
        status = train(&state, &err);
    sim_end_worker(self, status, &err);
}

void sim_audit_sites(sim_process *self)
{
    (void)self;
    tw_client *watcher = sim_copy_job();
    if (!watcher)
        return;
    const tw_replica *replica = tw_client_replica(watcher);
    if (replica->turn < sim_highest_turn())
        sim_violate("answered rounds were lost: the shards are at turn %" PRIu64, replica->turn);
    training.final_hash = 0;
    for (unsigned t = 0; t < TRAINED_COUNT; t++)
        training.final_hash = tw_mix(training.final_hash, compare_with_others(watcher, t));
    for (size_t i = 0; i < TALLY_COUNT; i++) {
        const struct tally *tally = &record.tallies[i];
        float counted;
        sim_read_tensor(replica, TRAINED_COUNT + i, &counted);
        /* The side that lasts may have counted a round whose reply the split kept from it. */
        bool may_repeat = training.was_split;
        if ((counted > (float)tally->steps + 0.01F && !may_repeat) ||
            (tally->is_exact && !training.was_split && counted < (float)tally->steps - 0.01F))
            sim_violate("process %zu took %u steps, and the job has %g", i, tally->steps, counted);
    }
    tw_client_destroy(watcher);
}
