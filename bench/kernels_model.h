/* bench/kernels_model.h: equal blocks on one core, and the timing of a worker's step over them. */
#pragma once
#include "kernels/device.h"

typedef struct {
    uint32_t blocks, rows, cols, rank;
} model_shape;

/* In the order of a step. FACTORS is all the work on factors, between and after the others. */
enum { SQUARES, PROJECT, BACKPROJECT, SUBTRACT, STEP, FACTORS, PASSES };

/* Medians, in milliseconds of this thread's processor time. */
typedef struct {
    double ms[PASSES], floor_ms[PASSES];
    double total_ms, total_floor_ms;
} timing;

typedef struct model model;

/* These end the program on failure. */
model *model_create(model_shape shape, const char *optimizer);
void model_destroy(model *m);

/* Times whole steps, each next to a run of the floor's passes in the same order. */
timing model_time_steps(model *m, int repeats);

/* Times only the optimizer's fused step and its floor, with the gradient or with zeros. */
timing model_time_optimizer(model *m, bool zero_gradient, int repeats);

/* Gives the optimizer's state what `steps` steps of zero gradient leave of it. Only the first row
 * is stepped; the rest are copies of it. */
void model_age(model *m, int steps);
