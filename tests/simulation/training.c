#include "tests/simulation/training.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/mix.h"
#include "tests/simulation/history.h"
#include "worker/job_copy.h"

sim_training training;

enum { ADD_STEP = 3, UPLOAD_STEP = 5, UPLOAD_TURN = 9, EARLY_STOP_STEP = 7 };

/* WIDE's shape where ranks move: a job adapts them only for a matrix this large. */
static const uint64_t LARGE_SHAPE[] = {512, 512};

/* TALLY is stepped by plain SGD at rate 1, and each worker's gradient for it is 1 in the cell of
 * its rank and step: so it records what share each gradient had in each step. */
enum { WIDE, TALL, BIAS, TALLY, CLOCK, UPLOADED, LATE, TENSOR_COUNT };

static const struct {
    const char *name;
    uint64_t shape[2];
    uint32_t group, flags;
} TENSORS[TENSOR_COUNT] = {
    [WIDE] = {"wide", {10, 14}, 0, 0},
    [TALL] = {"tall", {14, 12}, 0, 0},
    [BIAS] = {"bias", {1, 5}, 0, 0},
    [TALLY] = {"tally", {STEPS, MAX_RANKS}, 1, TW_TENSOR_UNCOMPRESSED},
    [CLOCK] = {"clock", {1, 1}, 0, TW_TENSOR_BUFFER},
    [UPLOADED] = {"uploaded", {1, 1}, 0, TW_TENSOR_BUFFER},
    [LATE] = {"late", {12, 12}, 2, 0},
};

typedef struct {
    sim_process *process;
    tw_client *client;
    size_t tensor_count;
    float *values[TENSOR_COUNT], *grads[TENSOR_COUNT];
} trainer;

static const uint64_t *shape_of(size_t tensor)
{
    return tensor == WIDE && training.job.moves_ranks ? LARGE_SHAPE : TENSORS[tensor].shape;
}

static size_t count_of(size_t tensor)
{
    return shape_of(tensor)[0] * shape_of(tensor)[1];
}

static float *zeros_for(size_t tensor)
{
    float *values = calloc(count_of(tensor), sizeof *values);
    if (!values)
        abort();
    return values;
}

static uint64_t hash_values(const trainer *self, uint64_t hash)
{
    for (size_t t = 0; t < self->tensor_count; t++)
        hash = XXH3_64bits_withSeed(self->values[t], count_of(t) * sizeof(float), hash);
    return hash;
}

tw_options sim_options(unsigned rank)
{
    static const char *const servers[] = {"server:1", "server:1,server:2",
                                          "server:1,server:2,server:3"};
    const sim_job *job = &training.job;
    return (tw_options){
        .size = sizeof(tw_options),
        .servers = servers[job->shards - 1],
        .job = "simulated",
        .optimizer = "sgd:lr=0.1,momentum=0.9",
        .compression = job->compression,
        .reply = job->dense ? "dense" : "factors",
        .rank = rank,
        .world_size = job->world_size,
        .min_workers = job->min_workers,
        .threads = 1,
        .grace_s = job->grace_s,
        .deadline_s = job->deadline_s,
        .timeout_s = 120,
        .max_grad_norm = job->clips ? 2 : 0,
        .resume = 1,
        .must_resume = training.has_lost_a_disk,
        .overlap = job->overlaps,
        .sync_steps = 1,
    };
}

static tw_status add_tensors(trainer *self, size_t end, tw_error *err)
{
    for (size_t t = self->tensor_count; t < end; t = ++self->tensor_count) {
        for (size_t i = 0; i < count_of(t) && TENSORS[t].flags == 0; i++)
            self->values[t][i] = tw_mix_uniform(self->process->index, i * TENSOR_COUNT + t);
        tw_tensor tensor = {.size = sizeof tensor,
                            .name = TENSORS[t].name,
                            .data = self->values[t],
                            .shape = shape_of(t),
                            .dim_count = 2,
                            .dtype = TW_F32,
                            .group = TENSORS[t].group,
                            .flags = TENSORS[t].flags};
        TW_TRY(tw_tensor_add(self->client, &tensor, err));
    }
    return tw_client_join(self->client, err);
}

void sim_read_tensor(const tw_replica *replica, size_t tensor, float *values)
{
    const tw_description *description = replica->description;
    const tw_extent *extent = &description->extents[tensor];
    for (size_t i = 0; i < extent->span_count; i++) {
        const tw_span *span = &description->spans[extent->first_span + i];
        memcpy(values + span->tensor_offset,
               (const float *)replica->blocks[span->block].weights + span->block_offset,
               span->count * sizeof(float));
    }
}

bool sim_has_values(const tw_replica *replica)
{
    for (size_t id = 0; id < tw_replica_block_count(replica); id++)
        if (replica->blocks[id].fill != TW_FILL(SET))
            return false;
    return tw_replica_is_whole(replica);
}

static uint64_t hash_replica(const tw_replica *replica)
{
    uint64_t hash = replica->step;
    for (size_t t = 0; t < tw_replica_tensor_count(replica); t++) {
        float *values = zeros_for(t);
        sim_read_tensor(replica, t, values);
        hash = XXH3_64bits_withSeed(values, count_of(t) * sizeof(float), hash);
        free(values);
    }
    return hash;
}

/* With overlap the tensors hold a forecast, so the replica is asked, wherever it has got to. */
static void report(const trainer *self, bool flushed)
{
    const tw_replica *replica = tw_client_replica(self->client);
    bool is_ahead = training.job.overlaps && !flushed;
    if (self->process->dead || tw_replica_tensor_count(replica) != self->tensor_count ||
        (is_ahead && !sim_has_values(replica)))
        return;
    sim_history_compare(self->client, 0,
                        is_ahead ? hash_replica(replica) : hash_values(self, replica->step));
}

/* Last tensor first, as a backward pass has them. The weights must not change meanwhile. */
static tw_status stream_step(trainer *self, void *const *grads, tw_error *err)
{
    TW_TRY(tw_client_begin_step(self->client, &(tw_step){.size = sizeof(tw_step)}, err));
    uint64_t before = hash_values(self, 0);
    for (size_t t = self->tensor_count; t-- > 0;) {
        sim_compute(sim_delay(training.job.compute_us / 2));
        if (grads[t])
            TW_TRY(tw_client_add_gradients(self->client, &t, &grads[t], 1, err));
    }
    sim_compute(sim_delay(training.job.compute_us));
    if (hash_values(self, 0) != before)
        sim_violate("the weights changed before the step was finished");
    return tw_client_finish_step(self->client, err);
}

static tw_status take_step(trainer *self, uint64_t step, tw_error *err)
{
    unsigned rank = self->process->index;
    void *grads[TENSOR_COUNT] = {0};
    for (size_t t = 0; t < self->tensor_count; t++) {
        /* They depend on the weights, and now and then one is missing. */
        uint64_t seed = tw_mix(tw_mix(step, rank), t);
        for (size_t i = 0; i < count_of(t); i++)
            self->grads[t][i] = t == TALLY
                                    ? (float)(i == step * MAX_RANKS + rank)
                                    : 0.1F * self->values[t][i] + 0.2F * tw_mix_uniform(seed, i);
        if (t == TALLY || (TENSORS[t].flags == 0 && seed % 5 != 0))
            grads[t] = self->grads[t];
    }
    if (step == 4 && rank == 1)
        self->grads[TALLY][0] = NAN;
    self->values[CLOCK][0] += (float)(rank + 1);
    sim_compute(training.job.pause_us + sim_delay(training.job.compute_us));

    TW_TRY(tw_group_set(self->client, 0, "lr", 0.1 / (double)(step + 1), err));
    if (training.job.streams)
        return stream_step(self, grads, err);
    tw_step arguments = {
        .size = sizeof arguments, .grads = grads, .grad_count = self->tensor_count};
    return tw_client_step(self->client, &arguments, err);
}

static bool has_stale_blocks(const tw_replica *replica)
{
    for (size_t id = 0; id < tw_replica_block_count(replica); id++)
        if (replica->blocks[id].fill == TW_FILL(STALE))
            return true;
    return false;
}

/* What to do next follows from the job's own state, so a worker that joins does the same. */
static tw_status take_turn(trainer *self, uint64_t step, tw_error *err)
{
    if (step >= ADD_STEP && self->tensor_count < TENSOR_COUNT) {
        training.has_stepped[self->process->index] = false;
        return add_tensors(self, TENSOR_COUNT, err);
    }
    /* While catching up it has followed an upload that was cut short, which the others repeat. */
    if (step == UPLOAD_STEP && has_stale_blocks(tw_client_replica(self->client)))
        return tw_client_join(self->client, err);
    /* A shard that is founded during the upload may have its values before it is over. */
    if (step != UPLOAD_STEP ||
        (self->values[UPLOADED][0] != 0 && tw_client_replica(self->client)->turn > UPLOAD_TURN))
        return take_step(self, step, err);
    self->values[UPLOADED][0] = 1;
    self->values[WIDE][0] = self->values[TALL][0] = (float)self->process->index;
    return tw_client_upload(self->client, err);
}

static tw_status train(trainer *self, tw_error *err)
{
    unsigned rank = self->process->index;
    bool stops_early = training.job.last_rank_stops_early && rank == training.job.world_size - 1;
    TW_TRY(tw_group_set(self->client, 1, "lr", 1, err));
    TW_TRY(tw_group_set(self->client, 1, "momentum", 0, err));
    TW_TRY(add_tensors(self, LATE, err));

    tw_stats stats = {.size = sizeof stats};
    for (;;) {
        tw_client_stats(self->client, &stats);
        bool flushes = stats.step == UPLOAD_STEP || stats.step == STEPS;
        if (flushes)
            TW_TRY(tw_client_flush(self->client, err));
        report(self, flushes);
        tw_client_stats(self->client, &stats);
        if (stats.step >= (stops_early ? EARLY_STOP_STEP : STEPS))
            break;
        training.nears_end |= stats.step + 1 >= (stops_early ? EARLY_STOP_STEP : STEPS);
        TW_TRY(take_turn(self, stats.step, err));
        const tw_replica *replica = tw_client_replica(self->client);
        training.has_stepped[rank] = !self->process->dead && stats.step > 0;
        if (replica->step + 1 < stats.step && !training.was_split && !self->process->dead)
            sim_violate("%s has lost steps", self->process->name);
    }
    training.rejoins += (unsigned)stats.rejoins;
    return tw_client_finish(self->client, err);
}

void sim_end_worker(sim_process *self, tw_status status, const tw_error *err)
{
    tw_client *client = self->client;
    self->client = NULL;
    tw_client_destroy(client);

    sim_trace("ends: %s", status == TW_OK ? "finished" : err->message);
    /* Of two processes of a rank, one may break off after the other has finished, or before. */
    if (status != TW_OK && !strstr(err->message, "has taken over")) {
        training.finished[self->index] = false;
        training.broke_off[self->index] = true;
    }
    if (self->dead)
        return;
    if (status == TW_OK)
        training.finished[self->index] = !training.broke_off[self->index];
    else if (strstr(err->message, "the disk is full") ||
             (training.has_lost_a_disk && strstr(err->message, "must be resumed")))
        sim_sleep(SECOND); /* before it is started again */
    else if (!strstr(err->message, "has taken over"))
        sim_violate("%s failed: %s", self->name, err->message);
}

void sim_train(sim_process *self)
{
    trainer state = {.process = self};
    for (size_t t = 0; t < TENSOR_COUNT; t++) {
        state.values[t] = zeros_for(t);
        state.grads[t] = zeros_for(t);
    }
    training.broke_off[self->index] = false;
    tw_options options = sim_options(self->index);
    tw_error err;
    tw_status status = tw_client_create(&options, &state.client, &err);
    self->client = state.client;
    if (status == TW_OK && !self->dead)
        status = train(&state, &err);
    sim_end_worker(self, status, &err);
    for (size_t t = 0; t < TENSOR_COUNT; t++) {
        free(state.values[t]);
        free(state.grads[t]);
    }
}

/* ---- The audit ---- */

static void check_tally(const float *tally)
{
    for (size_t step = 0; step < STEPS; step++) {
        const float *shares = tally + step * MAX_RANKS;
        float sum = 0, largest = 0;
        unsigned count = 0;
        for (size_t rank = 0; rank < MAX_RANKS; rank++) {
            sum -= shares[rank];
            largest = fmaxf(largest, -shares[rank]);
            count += shares[rank] != 0;
        }
        bool equal = fabsf(sum - largest * (float)count) < 1e-5F;
        bool whole = training.job.clips ? sum < 1.00001F : count == 0 || fabsf(sum - 1) < 1e-5F;
        if (!equal || !whole)
            sim_violate("the gradients of step %zu have shares of %g, %g, %g and %g", step,
                        -shares[0], -shares[1], -shares[2], -shares[3]);
    }
}

tw_client *sim_copy_job(void)
{
    tw_options options = sim_options(0);
    tw_client *watcher;
    tw_error err;
    if (tw_client_watch(&options, &watcher, &err) != TW_OK)
        sim_violate("the job cannot be read back: %s", err.message);
    return watcher;
}

void sim_audit(sim_process *self)
{
    (void)self;
    tw_client *watcher = sim_copy_job();
    if (!watcher)
        return;
    const tw_replica *replica = tw_client_replica(watcher);
    if (replica->step != STEPS || replica->turn < sim_highest_turn()) {
        sim_violate("answered steps were lost: the shards are at step %" PRIu64, replica->step);
    } else if (training.job.moves_ranks && !replica->description->settings->adaptive) {
        sim_violate("the job has fixed ranks");
    } else {
        float tally[STEPS * MAX_RANKS];
        sim_read_tensor(replica, TALLY, tally);
        check_tally(tally);
        training.final_hash = hash_replica(replica);
        sim_history_compare(watcher, 0, training.final_hash);
    }
    tw_client_destroy(watcher);
}
