/* worker/app/model.h: the built-in models. One thread at a time. */
#pragma once
#include "worker/app/backend.h"
#include "worker/app/data.h"
#include "worker/app/model_spec.h"
#include "worker/app/schedule.h"

enum { TW_MAX_BATCH = 1 << 20 };

typedef struct {
    char name[32];
    tw_shape shape;
    size_t offset; /* of its first element, in tw_model.weights */
    float range;   /* it starts uniform within plus and minus this */
} tw_parameter;

/* Means over samples; NaN for a model that has no data. */
typedef struct {
    double loss, accuracy;
} tw_score;

/* The model borrows all of these for as long as it lives. */
typedef struct {
    const tw_model_spec *spec;
    tw_backend *backend;
    const tw_data *data; /* for the MLP */
    uint32_t batch;
    uint64_t seed;
} tw_model_config;

typedef struct tw_model tw_model;

typedef struct {
    size_t bytes; /* of the model's own struct, which starts with a tw_model */
    /* Calls tw_model_declare() for each parameter, and allocates what else it needs. */
    tw_status (*set_up)(tw_model *model, tw_error *err);
    /* Also follows a set_up() that failed. */
    void (*tear_down)(tw_model *model);

    /* Points `grads` at this turn's gradients, and scores its batch. */
    tw_status (*differentiate)(tw_model *model, tw_turn turn, tw_score *score, tw_error *err);
    /* Scores the test set. */
    tw_status (*evaluate)(tw_model *model, tw_score *score, tw_error *err);
} tw_model_ops;

struct tw_model {
    const tw_model_ops *ops;
    tw_model_config config;
    tw_parameter *parameters;
    size_t parameter_count, parameter_capacity;
    size_t span;    /* of all parameters laid end to end, each aligned to 64 bytes */
    float *weights; /* `span` of them, on the device */
    void **grads;   /* one device array per parameter */
};

tw_status tw_model_create(const tw_model_config *config, tw_model **model, tw_error *err);
void tw_model_destroy(tw_model *model);

/* XXH3 of the parameters' bytes, in order. */
tw_status tw_model_hash(const tw_model *model, uint64_t *hash, tw_error *err);

/* ---- For the models themselves ---- */

extern const tw_model_ops tw_mlp_ops, tw_synthetic_ops;

TW_PRINTF(5)
tw_status tw_model_declare(tw_model *model, tw_shape shape, float range, tw_error *err,
                           const char *name_format, ...);

tw_status tw_model_alloc(const tw_model *model, size_t count, float **array, tw_error *err);

/* Fills a device array with uniform numbers within plus and minus `range`. */
tw_status tw_model_randomize(const tw_model *model, float *array, size_t count, uint64_t seed,
                             float range, tw_error *err);

/* Points `grads` into one device array that is laid out like the weights. */
void tw_model_point_grads(tw_model *model, float *grads);
