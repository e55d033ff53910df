/* proto/blocks.h: cuts tensors into blocks and spreads those over the shards. */
#pragma once
#include "proto/description.h"

/* Fills in the extents, blocks and spans of a description under construction. */
tw_status tw_blocks_cut(tw_description *description, tw_error *err);
