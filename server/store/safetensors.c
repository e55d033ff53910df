#include "server/store/safetensors.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/dtype.h"
#include "base/sizes.h"

static const char METADATA[] = "__metadata__";
static const uint64_t MAX_HEADER_BYTES = 1 << 30;

void tw_safetensors_free(tw_safetensors *header)
{
    json_decref(header->root);
    *header = (tw_safetensors){0};
}

static json_t *root_of(tw_safetensors *header)
{
    if (!header->root)
        header->root = json_object();
    return header->root;
}

tw_status tw_safetensors_add(tw_safetensors *header, const char *name, tw_dtype type,
                             const uint64_t *shape, size_t dim_count, tw_error *err)
{
    if (strcmp(name, METADATA) == 0)
        return tw_fail(err, TW_INVALID, "safetensors cannot hold a tensor named %s", name);
    uint64_t bytes = tw_dtype_bytes(type);
    json_t *dims = json_array();
    for (size_t i = 0; i < dim_count; i++) {
        bytes *= shape[i];
        json_array_append_new(dims, json_integer((json_int_t)shape[i]));
    }
    bool whole = json_array_size(dims) == dim_count;
    json_int_t first = (json_int_t)header->data_bytes;
    json_t *entry = json_pack("{s:s, s:o, s:[I,I]}", "dtype", tw_dtype_name(type), "shape", dims,
                              "data_offsets", first, first + (json_int_t)bytes);
    if (json_object_set_new(root_of(header), name, entry) != 0 || !whole)
        return tw_no_memory(err);
    header->data_bytes += bytes;
    return TW_OK;
}

tw_status tw_safetensors_set(tw_safetensors *header, const char *key, const char *value,
                             tw_error *err)
{
    if (!json_object_get(root_of(header), METADATA))
        json_object_set_new(header->root, METADATA, json_object());
    if (json_object_set_new(json_object_get(header->root, METADATA), key, json_string(value)) != 0)
        return tw_no_memory(err);
    return TW_OK;
}

const char *tw_safetensors_get(const tw_safetensors *header, const char *key)
{
    return json_string_value(json_object_get(json_object_get(header->root, METADATA), key));
}

tw_status tw_safetensors_write(tw_safetensors *header, tw_file *file, uint64_t *data_offset,
                               tw_error *err)
{
    uint64_t length = json_dumpb(root_of(header), NULL, 0, JSON_COMPACT);
    if (*data_offset == 0)
        *data_offset = tw_round_up(sizeof length + length, 8);
    if (sizeof length + length > *data_offset)
        return tw_fail(err, TW_EXHAUSTED, "a header of %" PRIu64 " bytes has no room", length);

    uint64_t padded = *data_offset - sizeof padded;
    char *text = length ? malloc(padded) : NULL;
    if (!text)
        return tw_no_memory(err);
    memset(text, ' ', padded);
    json_dumpb(header->root, text, padded, JSON_COMPACT);
    struct iovec pieces[] = {{&padded, sizeof padded}, {text, padded}};
    tw_status status = tw_file_write(file, 0, pieces, 2, err);
    free(text);
    return status;
}

tw_status tw_safetensors_read(tw_safetensors *header, tw_file *file, uint64_t *data_offset,
                              tw_error *err)
{
    uint64_t size, length = 0;
    TW_TRY(tw_file_size(file, &size, err));
    if (size > sizeof length)
        TW_TRY(tw_file_read(file, 0, &length, sizeof length, err));
    if (length == 0 || length > tw_min(size - sizeof length, MAX_HEADER_BYTES))
        return tw_fail(err, TW_INVALID, "the header's length is damaged");

    char *text = malloc(length);
    if (!text)
        return tw_no_memory(err);
    tw_status status = tw_file_read(file, sizeof length, text, length, err);
    json_error_t problem;
    if (status == TW_OK && !(header->root = json_loadb(text, length, 0, &problem)))
        status = tw_fail(err, TW_INVALID, "the header is damaged: %s", problem.text);
    free(text);
    *data_offset = sizeof length + length;
    header->data_bytes = size - *data_offset;
    return status;
}
