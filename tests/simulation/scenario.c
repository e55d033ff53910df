#include "tests/simulation/scenario.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/system.h"
#include "proto/epoch.h"
#include "server/store/journal.h"
#include "tests/simulation/history.h"
#include "tests/simulation/pace.h"
#include "tests/simulation/processes.h"
#include "tests/simulation/sites.h"
#include "tests/simulation/training.h"

/* After the last fault has healed, the job has this long to end. */
static const uint64_t HEALING_US = 300 * SECOND;

/* One seed in this many is a long job with one troubled worker, or has faults that last. */
enum { MOVING_RANKS_EVERY = 41, PACE_EVERY = 25, LASTING_EVERY = 4 };

typedef enum {
    /* These last, so the job needs a new epoch. A host has a server and the worker of that rank. */
    LOSE_HOST,
    LOSE_SERVER,
    REPLACE_DISK,
    SPLIT,

    CRASH_SERVER,
    CRASH_SERVER_ON_DISK,
    BREAK_STREAM,
    PARTITION,
    FREEZE_SERVER,
    FREEZE_WORKER,
    /* Those above leave nobody out of a job that needs all its workers. */
    KILL_WORKER,
    DUPLICATE_WORKER,
    KILL_EVERYTHING,
    FILL_DISK,
    FAULT_COUNT,
} fault;

static struct {
    fault first_kind, end_kind; /* faults are drawn from between these */
    unsigned faults_left, faults_made;
    uint64_t pace_us, next_fault_us, calm_from_us;
    uint64_t server_start_us[MAX_SERVERS], worker_start_us[MAX_RANKS];
    bool is_gone[MAX_SERVERS], has_backup[MAX_SERVERS], gets_new_disk[MAX_SERVERS];
    uint64_t lasts_until_us;
} plan;

/* Rule 2 is that a reply is durable before anyone gets it; breaking it says that all are. */
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's --wrap
uint64_t __real_tw_journal_durable(const tw_journal *journal);
uint64_t __wrap_tw_journal_durable(const tw_journal *journal);

uint64_t __wrap_tw_journal_durable(const tw_journal *journal)
{
    return world.break_rule_2 ? UINT64_MAX : __real_tw_journal_durable(journal);
}

/* The epoch rule is that a shard serves its own epoch, and that one's child. */
bool __real_tw_holding_serves(const tw_pb_holding *holding, const tw_pb_epoch *epoch);
bool __wrap_tw_holding_serves(const tw_pb_holding *holding, const tw_pb_epoch *epoch);

bool __wrap_tw_holding_serves(const tw_pb_holding *holding, const tw_pb_epoch *epoch)
{
    return world.break_epoch_rule || __real_tw_holding_serves(holding, epoch);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

static void log_line(void *context, tw_log_level level, const char *line)
{
    (void)context, (void)level;
    sim_trace("%s", line);
}

/* ---- Keeping processes running, as an orchestrator would ---- */

static sim_program *program(void)
{
    return training.job.slices ? sim_train_site : sim_train;
}

/* Short against a step, against the grace, or longer than the silence that ends a stream. */
static uint64_t draw_outage(void)
{
    static const uint64_t longest_us[] = {20 * MS, 20 * MS, 300 * MS, 3 * SECOND, 14 * SECOND};
    return 1 + sim_draw(longest_us[sim_draw(TW_COUNT(longest_us))]);
}

static bool is_time(uint64_t *start_us, uint64_t *due_us)
{
    if (*start_us == NEVER)
        *start_us = world.now_us + draw_outage();
    if (*start_us > world.now_us) {
        *due_us = tw_min(*due_us, *start_us);
        return false;
    }
    *start_us = NEVER;
    return true;
}

static void restart_server(unsigned shard)
{
    if (plan.gets_new_disk[shard])
        sim_disk_replace(shard);
    plan.has_backup[shard] &= !plan.gets_new_disk[shard];
    plan.gets_new_disk[shard] = false;
    sim_start_server(shard);
}

/* Returns when it next has something to start. */
static uint64_t supervise(void)
{
    uint64_t due_us = NEVER;
    for (unsigned shard = 0; shard < training.job.shards; shard++)
        if (!world.servers[shard].running && !plan.is_gone[shard] &&
            is_time(&plan.server_start_us[shard], &due_us))
            restart_server(shard);
    for (unsigned rank = 0; rank < training.job.world_size; rank++)
        if (!training.finished[rank] && !sim_rank_is_running(rank) &&
            is_time(&plan.worker_start_us[rank], &due_us))
            sim_start_worker(rank, program());
    return due_us;
}

/* ---- Faults ---- */

static void freeze(sim_process *process, uint64_t until_us)
{
    process->frozen_until_us = tw_max(process->frozen_until_us, until_us);
    sim_net_stall(process->server ? NULL : process, process->server ? process : NULL, until_us);
}

static void split(uint64_t until_us)
{
    uint64_t sides = tw_random_u64();
    training.was_split = true;
    for (sim_process *worker = world.workers; worker < world.workers + MAX_WORKERS; worker++)
        for (unsigned shard = 0; shard < training.job.shards && worker->running; shard++)
            if ((sides >> shard & 1) != (sides >> (MAX_SERVERS + worker->index) & 1))
                sim_cut(worker, &world.servers[shard], until_us);
}

static void lose_host(unsigned host, uint64_t until_us)
{
    bool for_good = sim_draw(2);
    plan.gets_new_disk[host] = true;
    plan.is_gone[host] = for_good;
    plan.lasts_until_us = for_good ? NEVER : until_us;
    if (host >= training.job.world_size || training.job.slices > 1)
        return;
    for (sim_process *worker = world.workers; worker < world.workers + MAX_WORKERS; worker++)
        if (worker->index == host)
            sim_kill(worker);
    training.finished[host] = for_good;
    plan.worker_start_us[host] = until_us;
}

/* State that only one disk or one worker has would be lost by any design. */
static bool can_bear_lasting_fault(void)
{
    for (unsigned rank = 0; rank < training.job.world_size; rank++)
        if (!training.has_stepped[rank])
            return false;
    return !training.nears_end && world.now_us >= plan.lasts_until_us;
}

static void make_lasting_fault(fault kind, sim_process *server)
{
    uint64_t until_us = world.now_us + (sim_draw(4) ? 5 * SECOND + sim_draw(35 * SECOND) : 20 * MS);
    sim_trace("lasting fault %d: %s, until %.6f", kind, server->name, (double)until_us / SECOND);
    plan.calm_from_us = tw_max(plan.calm_from_us, plan.lasts_until_us = until_us);
    memset(training.has_stepped, 0, sizeof training.has_stepped);
    if (kind == SPLIT) {
        split(until_us);
        return;
    }
    sim_kill(server);
    training.has_lost_a_disk |= kind != LOSE_SERVER;
    plan.server_start_us[server->index] = until_us;
    plan.gets_new_disk[server->index] = kind == REPLACE_DISK;
    if (kind == LOSE_HOST)
        lose_host(server->index, until_us);
}

/* Gives false if this is no time for the fault that it drew. */
static bool make_fault(void)
{
    sim_process *server = &world.servers[sim_draw(training.job.shards)];
    sim_process *worker = &world.workers[sim_draw(training.job.world_size)];
    uint64_t until_us = world.now_us + draw_outage();
    fault kind = (fault)(plan.first_kind + sim_draw(plan.end_kind - plan.first_kind));
    /* A joiner cannot tell a disk that is one turn old from one that has crashed. */
    if (kind == LOSE_HOST && plan.has_backup[server->index])
        kind = REPLACE_DISK;
    if (kind < CRASH_SERVER && !can_bear_lasting_fault()) {
        if (!plan.has_backup[server->index] && server->running && sim_draw(8) == 0) {
            sim_disk_back_up(server->index);
            plan.has_backup[server->index] = true;
        }
        return false;
    }
    plan.faults_made++;
    if (kind < CRASH_SERVER) {
        make_lasting_fault(kind, server);
        return true;
    }
    sim_trace("fault %d: %s, %s, until %.6f", kind, server->name, worker->name,
              (double)until_us / SECOND);
    plan.calm_from_us = tw_max(plan.calm_from_us, until_us);

    switch (kind) {
    case CRASH_SERVER:
        sim_kill(server);
        break;
    case CRASH_SERVER_ON_DISK:
        server->disk_calls_left = 1 + sim_draw(40);
        break;
    case BREAK_STREAM:
        sim_net_break(worker, server);
        break;
    case PARTITION:
        sim_cut(worker, server, until_us);
        break;
    case FREEZE_SERVER:
        if (server->running)
            freeze(server, until_us);
        break;
    case FREEZE_WORKER:
        freeze(worker, until_us);
        break;
    case KILL_WORKER:
        sim_kill(worker);
        break;
    case DUPLICATE_WORKER:
        if (worker->running)
            sim_start_worker(worker->index, program());
        break;
    case KILL_EVERYTHING:
        sim_kill_everything();
        break;
    default:
        sim_disk_fill(server->index, until_us);
    }
    return true;
}

/* The next fault comes at once, within a few steps, or after the last one's outage. */
static void plan_fault(void)
{
    uint64_t from_us = sim_draw(2) ? world.now_us : tw_max(world.now_us, plan.calm_from_us);
    uint64_t spread_us = sim_draw(3) ? 5 * plan.pace_us : plan.pace_us / 2;
    plan.next_fault_us = plan.faults_left ? from_us + sim_draw(spread_us) : NEVER;
    plan.faults_left -= plan.faults_left > 0;
}

/* ---- Running ---- */

static bool workers_are_done(void)
{
    for (unsigned rank = 0; rank < MAX_RANKS; rank++)
        if (sim_rank_is_running(rank) ||
            (rank < training.job.world_size && !training.finished[rank]))
            return false;
    return true;
}

static void run_workers(void)
{
    while (!*world.violation && !workers_are_done()) {
        uint64_t due_us = tw_min(supervise(), plan.next_fault_us);
        sim_process *process = sim_next_process(&due_us);
        world.now_us = tw_max(world.now_us, due_us);
        if (world.now_us > plan.calm_from_us + HEALING_US) {
            sim_violate("progress has not resumed");
        } else if (process) {
            sim_resume(process);
        } else if (world.now_us >= plan.next_fault_us) {
            plan.faults_left += !make_fault();
            plan_fault();
        }
    }
}

static void run_job(const sim_job *job, unsigned faults, fault first_kind, fault end_kind)
{
    training = (sim_training){.job = *job};
    sim_sites_start();
    sim_history_start();
    memset(&plan, 0, sizeof plan);
    plan.first_kind = first_kind;
    plan.end_kind = end_kind;
    plan.faults_left = faults;
    plan.calm_from_us = world.now_us;
    plan.pace_us = job->pause_us + job->compute_us + 6 * world.latency_us + 4 * world.disk_us;
    for (unsigned shard = 0; shard < job->shards; shard++) {
        sim_start_server(shard);
        plan.server_start_us[shard] = NEVER;
    }
    plan_fault();
    run_workers();

    /* What was answered must be on the disks, so the audit is of servers that have crashed. */
    sim_stop_everything();
    plan.next_fault_us = NEVER;
    world.now_us = tw_max(world.now_us, plan.calm_from_us);
    for (unsigned shard = 0; shard < job->shards && !*world.violation; shard++)
        if (!plan.is_gone[shard])
            restart_server(shard);
    if (!*world.violation)
        sim_start_worker(0, job->slices ? sim_audit_sites : sim_audit);
    run_workers();
    sim_stop_everything();
    sim_disk_erase();
}

static sim_job draw_job(void)
{
    static const char *const compressions[] = {
        "powersgd:rank=2",
        "powersgd:rank=2,wire=fp32,start_step=2",
        "powersgd:rank=2,batched=1",
        "powersgd:rank=2,one_round=1",
        "powersgd:rank=2,spread=5",
        "none",
        "quantize:bits=2",
        "quantize:bits=4,error_feedback=0,start_step=2",
        "powersgd:rank=9,small_bits=8",
    };
    sim_job job = {.shards = 1 + (unsigned)sim_draw(MAX_SERVERS)};
    job.world_size = 1 + (unsigned)tw_max(sim_draw(MAX_RANKS), sim_draw(2));
    job.min_workers = sim_draw(2) ? 0 : 1 + (unsigned)sim_draw(job.world_size);
    snprintf(job.compression, sizeof job.compression, "%s",
             compressions[sim_draw(TW_COUNT(compressions))]);
    job.dense = sim_draw(3) == 0;
    job.clips = sim_draw(2);
    job.overlaps = !job.dense && sim_draw(2);
    job.streams = sim_draw(3) == 0;
    job.last_rank_stops_early = job.world_size > 1 && sim_draw(4) == 0;
    job.grace_s = sim_draw(2) ? 0.01 : 1;
    job.compute_us = sim_draw(2) ? 2 * MS : 60 * MS;
    if (sim_draw(4) == 0) {
        job.slices = job.world_size % 2 == 0 && sim_draw(2) ? 2 : 1;
        job.every = sim_draw(3) ? 0 : 1 + (unsigned)sim_draw(7);
        job.min_workers = 1;
        if (strstr(job.compression, "batched"))
            strcpy(job.compression, "none");
    } else if (world.seed % MOVING_RANKS_EVERY == 0) { /* seldom, since it takes far longer */
        job.moves_ranks = true;
        strcpy(job.compression, "powersgd");
    }
    return job;
}

/* A shard that crashes forgets those, which changes the result. */
static bool has_residuals(const sim_job *job)
{
    return strstr(job->compression, "bits") && !strstr(job->compression, "error_feedback=0");
}

/* Some are slow enough to see a server come back. */
static sim_job draw_job_that_can_move(void)
{
    sim_job job;
    do
        job = draw_job();
    while (job.shards == 1 || job.dense || job.min_workers == 0 ||
           job.min_workers == job.world_size || job.world_size == job.slices);
    job.last_rank_stops_early = false;
    if (sim_draw(2))
        job.pause_us = job.slices ? SECOND : 4 * SECOND;
    return job;
}

static void run_faults(bool lasting, sim_outcome *outcome)
{
    sim_job job = lasting ? draw_job_that_can_move() : draw_job();
    sim_trace("%u shards, %u workers (at least %u), %s, dense %d, clips %d, overlaps %d, "
              "streams %d, early %d, grace %g",
              job.shards, job.world_size, job.min_workers, job.compression, job.dense, job.clips,
              job.overlaps, job.streams, job.last_rank_stops_early, job.grace_s);
    if (job.slices)
        sim_trace("sites of %u processes, every %u steps", job.slices, job.every);

    outcome->compared = job.min_workers == 0 && sim_draw(3) == 0;
    unsigned faults = 1 + (unsigned)sim_draw(8);
    if (lasting)
        run_job(&job, faults, LOSE_HOST, sim_draw(2) ? CRASH_SERVER : KILL_WORKER);
    else
        run_job(&job, faults,
                outcome->compared && has_residuals(&job) ? BREAK_STREAM : CRASH_SERVER,
                outcome->compared ? KILL_WORKER : FAULT_COUNT);
    outcome->epochs = sim_epoch_count();
    outcome->faults = plan.faults_made;
    outcome->rejoins = training.rejoins;
    if (outcome->compared && !*world.violation) {
        uint64_t disturbed = training.final_hash;
        run_job(&job, 0, CRASH_SERVER, FAULT_COUNT);
        if (training.final_hash != disturbed)
            sim_violate("nobody was left out, yet the result is not that of a calm run");
    }
}

void sim_run(const sim_setup *setup, sim_outcome *outcome)
{
    world = (sim_world){.seed = setup->seed,
                        .now_us = 20 * SECOND,
                        .verbose = setup->verbose,
                        .break_rule_2 = setup->break_rule_2,
                        .break_rule_3 = setup->break_rule_3,
                        .break_epoch_rule = setup->break_epoch_rule};
    world.latency_us = sim_draw(2) ? MS : 20 * MS;
    world.disk_us = sim_draw(2) ? MS : 20 * MS;
    tw_log_redirect(log_line, NULL);
    *outcome = (sim_outcome){0};
    if (setup->seed % PACE_EVERY == PACE_EVERY - 1)
        sim_run_pace((sim_trouble)(1 + setup->seed / PACE_EVERY % (TROUBLE_COUNT - 1)));
    else
        run_faults(setup->seed % LASTING_EVERY == 1, outcome);
    outcome->digest = world.digest;
    memcpy(outcome->violation, world.violation, sizeof outcome->violation);
}
