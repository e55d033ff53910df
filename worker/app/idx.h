/* worker/app/idx.h: arrays of bytes in the IDX format, which MNIST made common. */
#pragma once
#include "base/error.h"

#define TW_IDX_MAX_BYTES (UINT64_C(4) << 30)

typedef struct {
    uint32_t count;      /* the first dimension; at least 1 */
    uint32_t item_bytes; /* the product of the others; at least 1 */
    uint8_t *items;
} tw_idx;

typedef struct {
    /* Sets `*got` below `size` only at the end of the input. */
    tw_status (*read)(void *context, void *to, size_t size, size_t *got, tw_error *err);
    void *context;
    uint64_t max_bytes; /* the most that it could hold, so that a false header costs no memory */
} tw_idx_source;

/* Both expect `dim_count` dimensions, and fill `idx` only on success. */
tw_status tw_idx_parse(const tw_idx_source *source, unsigned dim_count, tw_idx *idx, tw_error *err);

/* The file may be gzipped, whatever its name. */
tw_status tw_idx_load(const char *path, unsigned dim_count, tw_idx *idx, tw_error *err);

/* Accepts a zeroed array. */
void tw_idx_free(tw_idx *idx);
