/* tests/simulation/training.h: the program that every worker runs, and what must hold of it. */
#pragma once
#include "replica/replica.h"
#include "tests/simulation/world.h"

enum { STEPS = 10 };

typedef struct {
    unsigned shards, world_size, min_workers;
    char compression[96];
    bool dense, clips;
    bool moves_ranks;       /* by the default compression, on a large matrix */
    bool overlaps, streams; /* the second hands its gradients over one by one */
    unsigned slices;        /* with local steps, the processes of each site; else 0 */
    unsigned every;         /* their interval; 0 for automatic */
    bool last_rank_stops_early;
    double grace_s, deadline_s;
    uint64_t compute_us, pause_us; /* of a step: the first varies */
} sim_job;

typedef struct {
    sim_job job;
    bool finished[MAX_RANKS];
    bool broke_off[MAX_RANKS];   /* since its latest process started */
    bool has_stepped[MAX_RANKS]; /* since a fault last cleared it */
    bool nears_end;              /* somebody may be about to leave */
    bool has_lost_a_disk;
    bool was_split;      /* so some work may have been given up */
    uint64_t final_hash; /* as the shards have it */
    unsigned rejoins;
} sim_training;

extern sim_training training;

/* Joins, trains to the end and finishes, unless it is killed first. Replicas must agree. */
void sim_train(sim_process *self);

/* Copies the job from the shards. No step may be lost, and no gradient counted twice. */
void sim_audit(sim_process *self);

/* ---- Shared with the sites' program ---- */

tw_options sim_options(unsigned rank);
void sim_read_tensor(const tw_replica *replica, size_t tensor, float *values);
bool sim_has_values(const tw_replica *replica);

/* Destroys its client. Only a few failures are no violation. */
void sim_end_worker(sim_process *self, tw_status status, const tw_error *err);

/* NULL after a violation. */
tw_client *sim_copy_job(void);
