/* Tensors of any shape with made-up gradients, for timing and testing the exchange alone.
 * Each rank draws random numbers once. A step's gradients are a window onto them, at a position
 * that the step picks: they change from step to step, yet cost nothing to make. */
#include <math.h>

#include "base/mix.h"
#include "worker/app/model.h"

enum { POSITIONS = 4096, POSITION_STRIDE = 64 / sizeof(float) };

typedef struct {
    tw_model base;
    float *noise;
    bool drawn; /* the rank is known only at the first turn */
} synthetic;

static size_t noise_count(const tw_model *model)
{
    return model->span + (size_t)POSITIONS * POSITION_STRIDE;
}

static tw_status set_up(tw_model *model, tw_error *err)
{
    const tw_model_spec *spec = model->config.spec;
    for (size_t i = 0; i < spec->count; i++)
        TW_TRY(tw_model_declare(model, spec->shapes[i], 1, err, "tensor%zu", i));
    return tw_model_alloc(model, noise_count(model), &((synthetic *)model)->noise, err);
}

static void tear_down(tw_model *model)
{
    tw_backend *backend = model->config.backend;
    backend->ops->free(backend, ((synthetic *)model)->noise);
}

static tw_status evaluate(tw_model *model, tw_score *score, tw_error *err)
{
    (void)model;
    (void)err;
    *score = (tw_score){.loss = NAN, .accuracy = NAN};
    return TW_OK;
}

static tw_status differentiate(tw_model *model, tw_turn turn, tw_score *score, tw_error *err)
{
    synthetic *self = (synthetic *)model;
    uint64_t seed = tw_mix(model->config.seed, turn.rank);
    if (!self->drawn)
        TW_TRY(tw_model_randomize(model, self->noise, noise_count(model), seed, 1, err));
    self->drawn = true;
    size_t position = tw_mix(~seed, turn.step) % POSITIONS;
    tw_model_point_grads(model, self->noise + position * POSITION_STRIDE);
    return evaluate(model, score, err);
}

const tw_model_ops tw_synthetic_ops = {
    .bytes = sizeof(synthetic),
    .set_up = set_up,
    .tear_down = tear_down,
    .differentiate = differentiate,
    .evaluate = evaluate,
};
