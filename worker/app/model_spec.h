/* worker/app/model_spec.h: the value of --model, "mlp:256,256" or "synthetic:4096x4096,4096". */
#pragma once
#include "base/error.h"

enum { TW_MODEL_MAX_DIMS = 8, TW_MLP_MAX_WIDTH = 1 << 20 };
#define TW_MODEL_MAX_ELEMENTS (UINT64_C(1) << 36)

typedef struct {
    uint32_t dim_count;
    uint64_t dims[TW_MODEL_MAX_DIMS];
} tw_shape;

typedef struct {
    enum { TW_MODEL_MLP, TW_MODEL_SYNTHETIC } kind;
    size_t count;
    tw_shape *shapes; /* the synthetic tensors, or the MLP's hidden widths as one dimension each */
} tw_model_spec;

/* Fills `spec` only on success. Spaces around any word are ignored. */
tw_status tw_model_spec_parse(const char *text, tw_model_spec *spec, tw_error *err);

/* Accepts a zeroed spec. */
void tw_model_spec_free(tw_model_spec *spec);

static inline uint64_t tw_shape_elements(const tw_shape *shape)
{
    uint64_t elements = 1;
    for (uint32_t i = 0; i < shape->dim_count; i++)
        elements *= shape->dims[i];
    return elements;
}
