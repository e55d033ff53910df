#include "worker/app/model_spec.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"

/* `room` is how many more elements the model may have. */
static tw_status parse_shape(char *text, tw_shape *shape, uint64_t *room, tw_error *err)
{
    while (text) {
        if (shape->dim_count == TW_MODEL_MAX_DIMS)
            return tw_fail(err, TW_INVALID, "more than %d dimensions", TW_MODEL_MAX_DIMS);
        uint64_t dim;
        TW_TRY(tw_text_to_count(tw_text_trim(strsep(&text, "xX")), 1, TW_MODEL_MAX_ELEMENTS, &dim,
                                err));
        if (dim > *room / tw_shape_elements(shape))
            return tw_fail(err, TW_INVALID, "more than %" PRIu64 " elements",
                           TW_MODEL_MAX_ELEMENTS);
        shape->dims[shape->dim_count++] = dim;
    }
    *room -= tw_shape_elements(shape);
    return TW_OK;
}

static tw_status parse(char *text, tw_model_spec *spec, tw_error *err)
{
    const char *name = tw_text_trim(strsep(&text, ":"));
    if (strcmp(name, "mlp") == 0)
        spec->kind = TW_MODEL_MLP;
    else if (strcmp(name, "synthetic") == 0)
        spec->kind = TW_MODEL_SYNTHETIC;
    else
        return tw_fail(err, TW_INVALID, "unknown model '%s', expected mlp or synthetic", name);
    if (!text)
        return tw_fail(err, TW_INVALID,
                       "%s needs sizes, as in mlp:256,256 or synthetic:4096x4096,4096", name);

    size_t capacity = 0;
    uint64_t room = TW_MODEL_MAX_ELEMENTS;
    while (text) {
        if (!tw_list_reserve(&spec->shapes, &capacity, spec->count + 1, sizeof *spec->shapes))
            return tw_no_memory(err);
        tw_shape *shape = &spec->shapes[spec->count++];
        char *item = tw_text_trim(strsep(&text, ","));
        if (spec->kind == TW_MODEL_SYNTHETIC) {
            TW_TRY(parse_shape(item, shape, &room, err));
        } else {
            shape->dim_count = 1;
            TW_TRY(tw_text_to_count(item, 1, TW_MLP_MAX_WIDTH, &shape->dims[0], err));
        }
    }
    return TW_OK;
}

tw_status tw_model_spec_parse(const char *text, tw_model_spec *spec, tw_error *err)
{
    char *copy = strdup(text);
    if (!copy)
        return tw_no_memory(err);
    tw_model_spec parsed = {0};
    tw_status status = parse(copy, &parsed, err);
    free(copy);
    if (status == TW_OK)
        *spec = parsed;
    else
        tw_model_spec_free(&parsed);
    return status;
}

void tw_model_spec_free(tw_model_spec *spec)
{
    free(spec->shapes);
    *spec = (tw_model_spec){0};
}
