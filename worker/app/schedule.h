/* worker/app/schedule.h: what a worker trains on at a step, and how fast.
 * Pure functions of the job's step, so that a worker can start at any step with no saved state. */
#pragma once
#include <stdint.h>

/* One worker's share of one step. */
typedef struct {
    uint64_t step;
    uint32_t rank, world_size; /* a late joiner's rank may lie beyond the world's size */
} tw_turn;

/* Fills `samples` with `batch` indices below `sample_count`. In rank order, the batches of a step
 * are the batch of a lone worker with world_size times as many. Each epoch takes every sample
 * once, in a new order, and a batch may span two. */
void tw_schedule_batch(uint64_t seed, tw_turn turn, uint32_t sample_count, uint32_t *samples,
                       uint32_t batch);

/* The learning rate's multiplier: 1 for half of the run, then falling in a line to 0 at its end. */
double tw_schedule_rate(uint64_t step, uint64_t total_steps);
