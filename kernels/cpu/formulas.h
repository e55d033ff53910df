/* kernels/cpu/formulas.h: the optimizers' formulas as loops over arrays. Compiled in every set. */
#pragma once
#include "kernels/cpu/flat.h"
#include "kernels/optimizers/table.h"

/* Gradients before grad_scale, for a rectangle of a block. */
typedef struct {
    const float *values; /* rows x cols, packed */
    size_t rows, cols;
    size_t at;    /* the block's element at the top left */
    size_t ahead; /* how many elements further on to prefetch */
} patch;

typedef void formula_fn(const tw_step_scalars *s, tw_real g, tw_real *w, tw_real *state);
typedef void patch_fn(const tw_step_op *op, const patch *grads);

TW_INLINE void step_vector(formula_fn *formula, const tw_step_op *op, const float *grad, size_t at,
                           size_t lanes)
{
    tw_real w = load_some(op->weights + at, lanes);
    tw_real state[TW_MAX_SLOTS];
    UNROLLED
    for (int i = 0; i < TW_MAX_SLOTS; i++)
        state[i] = op->scalars.slots >> i & 1 ? load_some(op->slots[i] + at, lanes) : tw_splat(0);
    uint32_t slots = op->scalars.slots;
    formula(&op->scalars, load_some(grad, lanes) * op->grad_scale, &w, state);
    store_some(op->weights + at, w, lanes);
    UNROLLED
    for (int i = 0; i < TW_MAX_SLOTS; i++)
        if (slots >> i & 1)
            store_some(op->slots[i] + at, state[i], lanes);
}

/* `op` is restrict so that its numbers can stay in registers across the stores. */
TW_INLINE void step_patch(formula_fn *formula, const tw_step_op *restrict op, patch grads)
{
    for (size_t row = 0; row < grads.rows; row++) {
        const float *grad = grads.values + row * grads.cols;
        size_t at = grads.at + row * op->cols;
        size_t i = 0;
        for (; i + TW_LANES <= grads.cols; i += TW_LANES) {
            if (i % LINE_FLOATS == 0) {
                prefetch(op->weights + at + i + grads.ahead);
                UNROLLED
                for (int slot = 0; slot < TW_MAX_SLOTS; slot++)
                    if (op->scalars.slots >> slot & 1)
                        prefetch(op->slots[slot] + at + i + grads.ahead);
            }
            step_vector(formula, op, grad + i, at + i, TW_LANES);
        }
        if (i < grads.cols)
            step_vector(formula, op, grad + i, at + i, grads.cols - i);
    }
}

#define DEFINE_PATCH_FN(name)                                                                      \
    static void name##_patch(const tw_step_op *restrict op, const patch *grads)                    \
    {                                                                                              \
        step_patch(name##_step, op, *grads);                                                       \
    }
TW_EACH_FORMULA(DEFINE_PATCH_FN)

#define NAME_PATCH_FN(name) name##_patch,
static patch_fn *const patch_fns[TW_FORMULA_COUNT] = {TW_EACH_FORMULA(NAME_PATCH_FN)};

static void round_weights(const tw_step_op *op, size_t first, size_t count)
{
    if (op->rounded)
        convert((uint16_t *)op->rounded + first, op->rounded_type, op->weights + first, TW_F32,
                count, 1);
}

static void step_dense(const tw_step_op *op, size_t first, size_t count)
{
    /* Short runs, so that the weights are still in cache to be rounded. */
    enum { RUN = 4096, AHEAD = 1024 };
    size_t elements = (size_t)op->rows * op->cols;
    for (size_t at = first; at < first + count; at += RUN) {
        size_t run = tw_min(first + count - at, RUN);
        patch grads = {op->grad + at, 1, run, at, tw_min(elements - at - run, AHEAD)};
        patch_fns[op->scalars.formula](op, &grads);
        round_weights(op, at, run);
    }
}
