#include "worker/app/model.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/mix.h"
#include "base/sizes.h"

/* Arrays pass through the host in pieces, so that a model is never held twice. */
enum { PIECE = 16384 };

tw_status tw_model_declare(tw_model *model, tw_shape shape, float range, tw_error *err,
                           const char *name_format, ...)
{
    if (!tw_list_reserve(&model->parameters, &model->parameter_capacity, model->parameter_count + 1,
                         sizeof *model->parameters))
        return tw_no_memory(err);
    tw_parameter *parameter = &model->parameters[model->parameter_count++];
    *parameter = (tw_parameter){.shape = shape, .offset = model->span, .range = range};
    va_list args;
    va_start(args, name_format);
    vsnprintf(parameter->name, sizeof parameter->name, name_format, args);
    va_end(args);
    model->span += tw_round_up(tw_shape_elements(&shape), 64 / sizeof(float));
    return TW_OK;
}

tw_status tw_model_alloc(const tw_model *model, size_t count, float **array, tw_error *err)
{
    tw_backend *backend = model->config.backend;
    *array = backend->ops->alloc(backend, count);
    if (!*array)
        return tw_fail(err, TW_EXHAUSTED,
                       "out of memory on %s: the model needs an array of %zu MiB", backend->device,
                       count * sizeof(float) / TW_MIB);
    return TW_OK;
}

tw_status tw_model_randomize(const tw_model *model, float *array, size_t count, uint64_t seed,
                             float range, tw_error *err)
{
    tw_backend *backend = model->config.backend;
    float piece[PIECE];
    for (size_t first = 0; first < count; first += PIECE) {
        size_t length = tw_min(PIECE, count - first);
        for (size_t i = 0; i < length; i++)
            piece[i] = range * tw_mix_uniform(seed, first + i);
        TW_TRY(backend->ops->upload(backend, array + first, piece, length, err));
    }
    return TW_OK;
}

void tw_model_point_grads(tw_model *model, float *grads)
{
    for (size_t i = 0; i < model->parameter_count; i++)
        model->grads[i] = grads + model->parameters[i].offset;
}

static tw_status set_up(tw_model *model, tw_error *err)
{
    TW_TRY(model->ops->set_up(model, err));
    model->grads = calloc(model->parameter_count, sizeof *model->grads);
    if (!model->grads)
        return tw_no_memory(err);
    TW_TRY(tw_model_alloc(model, model->span, &model->weights, err));
    for (size_t i = 0; i < model->parameter_count; i++) {
        const tw_parameter *parameter = &model->parameters[i];
        /* The complement keeps these numbers apart from those that choose the batches. */
        uint64_t seed = tw_mix(~model->config.seed, i);
        TW_TRY(tw_model_randomize(model, model->weights + parameter->offset,
                                  tw_shape_elements(&parameter->shape), seed, parameter->range,
                                  err));
    }
    return TW_OK;
}

tw_status tw_model_create(const tw_model_config *config, tw_model **model, tw_error *err)
{
    const tw_model_ops *ops = config->spec->kind == TW_MODEL_MLP ? &tw_mlp_ops : &tw_synthetic_ops;
    tw_model *self = calloc(1, ops->bytes);
    if (!self)
        return tw_no_memory(err);
    self->ops = ops;
    self->config = *config;
    tw_status status = set_up(self, err);
    if (status == TW_OK)
        *model = self;
    else
        tw_model_destroy(self);
    return status;
}

void tw_model_destroy(tw_model *model)
{
    if (!model)
        return;
    tw_backend *backend = model->config.backend;
    model->ops->tear_down(model);
    backend->ops->free(backend, model->weights);
    free(model->grads);
    free(model->parameters);
    free(model);
}

static tw_status feed_hash(const tw_model *model, XXH3_state_t *state, tw_error *err)
{
    tw_backend *backend = model->config.backend;
    float piece[PIECE];
    for (size_t i = 0; i < model->parameter_count; i++) {
        const float *weights = model->weights + model->parameters[i].offset;
        size_t count = tw_shape_elements(&model->parameters[i].shape);
        for (size_t first = 0; first < count; first += PIECE) {
            size_t length = tw_min(PIECE, count - first);
            TW_TRY(backend->ops->download(backend, piece, weights + first, length, err));
            XXH3_64bits_update(state, piece, length * sizeof *piece);
        }
    }
    return TW_OK;
}

tw_status tw_model_hash(const tw_model *model, uint64_t *hash, tw_error *err)
{
    XXH3_state_t *state = XXH3_createState();
    if (!state)
        return tw_no_memory(err);
    XXH3_64bits_reset(state);
    tw_status status = feed_hash(model, state, err);
    *hash = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    return status;
}
