/* server/store/safetensors.h: the header of a safetensors file. The arrays follow it, end to end,
 * in the order that they were added. */
#pragma once
#include "base/file.h"

struct json_t;

/* Zero is an empty header. */
typedef struct {
    struct json_t *root;
    uint64_t data_bytes;
} tw_safetensors;

void tw_safetensors_free(tw_safetensors *header);

tw_status tw_safetensors_add(tw_safetensors *header, const char *name, tw_dtype type,
                             const uint64_t *shape, size_t dim_count, tw_error *err);

/* The metadata. A missing key gives NULL. */
tw_status tw_safetensors_set(tw_safetensors *header, const char *key, const char *value,
                             tw_error *err);
const char *tw_safetensors_get(const tw_safetensors *header, const char *key);

/* Writes the header, padded up to `*data_offset`. If that is 0, it is set to the least there is. */
tw_status tw_safetensors_write(tw_safetensors *header, tw_file *file, uint64_t *data_offset,
                               tw_error *err);

tw_status tw_safetensors_read(tw_safetensors *header, tw_file *file, uint64_t *data_offset,
                              tw_error *err);
