/* worker/app/data.h: labelled images, from a folder laid out like MNIST's. */
#pragma once
#include "worker/app/idx.h"

/* Where Debian's package dataset-fashion-mnist puts its files. */
#define TW_DEFAULT_DATA "/usr/share/datasets/fashion-mnist"

enum { TW_MAX_PIXELS = 1 << 24 }; /* of one image */

typedef struct {
    tw_idx images, labels; /* equal in count */
} tw_split;

typedef struct {
    tw_split train, test;
    uint32_t pixels, classes;
} tw_data;

/* Fills `data` only on success. */
tw_status tw_data_load(const char *folder, tw_data *data, tw_error *err);

/* Accepts a zeroed set. */
void tw_data_free(tw_data *data);
