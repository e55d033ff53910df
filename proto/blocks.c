#include "proto/blocks.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/dtype.h"
#include "base/memory.h"
#include "proto/placement.h"
#include "proto/spread.h"

static const uint64_t MATRIX_BLOCK_ELEMENTS = 16 << 20;
static const uint64_t PLAIN_BLOCK_BYTES = TW_MAX_QUANTIZED * sizeof(float);
/* A longer row would leave a block too few rows to be worth compressing. */
static const uint64_t LONG_ROW_ELEMENTS = 64 << 10;
/* A thin matrix that is smaller costs too few bytes to give up its exact gradient. */
static const uint64_t LEAST_THIN_ELEMENTS = 16 << 10;
/* In an adaptive job a block's rank may rise while it shrinks 42 times, or to an eighth of its
 * short side if that is no more than 32. */
enum { LEAST_SAVING = 42, NARROW_DIVISOR = 8, NARROW_RANK = 32, MOST_ADAPTED_RANK = 64 };
enum { ADAPTED_BITS = 8, LEAST_QUANTIZED_ELEMENTS = 4096 };

typedef struct {
    tw_description *description;
    size_t block_capacity, span_capacity;
} cutter;

typedef struct {
    uint64_t rows, cols;
} matrix;

/* A matrix as nearly equal row blocks. */
typedef struct {
    matrix view;
    uint64_t blocks;
    uint32_t rank;
} banding;

/* ---- Cutting: the result does not depend on the number of shards ---- */

static matrix as_matrix(const tw_pb_tensor *tensor, uint64_t count, uint32_t rank)
{
    matrix view = {1, count};
    for (size_t dim = 0; dim + 1 < tensor->n_shape; dim++) {
        if (view.rows > rank && view.cols <= LONG_ROW_ELEMENTS)
            break;
        view.rows *= tensor->shape[dim];
        view.cols /= tensor->shape[dim];
    }
    return view;
}

static matrix as_square(uint64_t count)
{
    uint64_t side = (uint64_t)sqrt((double)count);
    while (side * side < count)
        side++;
    return (matrix){side, side};
}

/* A side that is no longer than the rank is kept whole, and int8 still saves most of the bytes. */
static uint32_t rank_for(const tw_pb_settings *settings, uint64_t rows, uint64_t cols)
{
    uint64_t short_side = tw_min(rows, cols);
    if (short_side > settings->rank)
        return settings->rank;
    bool is_worth_it = short_side > 1 && rows * cols >= LEAST_THIN_ELEMENTS &&
                       tw_max(rows, cols) <= LONG_ROW_ELEMENTS;
    return is_worth_it ? (uint32_t)short_side : 0;
}

/* No blocks if compression would not halve their bytes. */
static banding band(const tw_pb_settings *settings, matrix view)
{
    if (settings->rank == 0 || view.cols == 0 || view.cols > MATRIX_BLOCK_ELEMENTS)
        return (banding){0};
    uint64_t blocks = tw_div_up(view.rows, MATRIX_BLOCK_ELEMENTS / view.cols);
    uint64_t rows = view.rows / blocks;
    uint32_t rank = rank_for(settings, rows, view.cols);
    tw_wire wire = tw_settings_wire(settings);
    uint64_t bytes = tw_wire_bytes(wire, rows, rank) + tw_wire_bytes(wire, view.cols, rank);
    bool halves = rank > 0 && 2 * bytes < sizeof(float) * rows * view.cols;
    return (banding){view, halves ? blocks : 0, rank};
}

static uint64_t count_elements(const tw_pb_tensor *tensor)
{
    uint64_t count = 1;
    for (size_t dim = 0; dim < tensor->n_shape; dim++)
        count *= tensor->shape[dim];
    return count;
}

static size_t plain_item_bytes(const tw_pb_tensor *tensor)
{
    return tensor->flags & TW_TENSOR_BUFFER ? tw_dtype_bytes(tensor->dtype) : sizeof(float);
}

static bool is_batched(const tw_pb_settings *settings, const tw_pb_tensor *tensor)
{
    return settings->batched && !tw_is_embedding(settings, tensor);
}

uint64_t tw_blocks_at_least(const tw_pb_settings *settings, const tw_pb_tensor *tensor)
{
    uint64_t count = count_elements(tensor), blocks = 0;
    if (tensor->flags == 0 && count > 0 && settings->rank > 0) {
        if (is_batched(settings, tensor))
            return count / MATRIX_BLOCK_ELEMENTS;
        blocks = band(settings, as_matrix(tensor, count, settings->rank)).blocks;
    }
    return blocks ? blocks : tw_div_up(count * plain_item_bytes(tensor), PLAIN_BLOCK_BYTES);
}

tw_status tw_blocks_check_count(uint64_t count, tw_error *err)
{
    if (count > TW_MAX_BLOCKS)
        return tw_fail(err, TW_EXHAUSTED, "the model needs more than the limit of %d blocks",
                       TW_MAX_BLOCKS);
    return TW_OK;
}

static tw_status reserve_blocks(cutter *cut, uint64_t more, tw_error *err)
{
    tw_description *description = cut->description;
    TW_TRY(tw_blocks_check_count(description->block_count + more, err));
    if (!tw_list_reserve(&description->blocks, &cut->block_capacity,
                         description->block_count + more, sizeof(tw_block)))
        return tw_no_memory(err);
    return TW_OK;
}

/* Appends a run of a tensor to the newest block, `block_offset` elements into it. */
static tw_status add_span(cutter *cut, tw_span span, tw_error *err)
{
    tw_description *description = cut->description;
    if (!tw_list_reserve(&description->spans, &cut->span_capacity, description->span_count + 1,
                         sizeof span))
        return tw_no_memory(err);
    span.block = (uint32_t)description->block_count - 1;
    tw_block *block = &description->blocks[span.block];
    tw_extent *extent = &description->extents[span.tensor];
    if (block->span_count++ == 0)
        block->first_span = (uint32_t)description->span_count;
    if (extent->span_count++ == 0)
        extent->first_span = (uint32_t)description->span_count;
    description->spans[description->span_count++] = span;
    return TW_OK;
}

static bool may_compress(const tw_description *description, uint32_t index)
{
    return description->tensors[index]->flags == 0 && description->extents[index].count > 0;
}

/* For a tensor that has no factors; 0 if quantising would not halve its bytes. */
static uint32_t bits_for(const tw_description *description, uint32_t index)
{
    const tw_pb_settings *settings = description->settings;
    uint64_t count = description->extents[index].count;
    bool is_meant = settings->rank == 0 || description->tensors[index]->n_shape > 1;
    uint32_t bits = settings->bits;
    if (!bits && settings->adaptive && count >= LEAST_QUANTIZED_ELEMENTS)
        bits = ADAPTED_BITS;
    bool halves = 2 * tw_quantized_bytes(count, bits) < sizeof(float) * count;
    return may_compress(description, index) && is_meant && halves ? bits : 0;
}

static tw_status cut_plain(cutter *cut, uint32_t index, tw_error *err)
{
    tw_description *description = cut->description;
    const tw_pb_tensor *tensor = description->tensors[index];
    bool is_buffer = tensor->flags & TW_TENSOR_BUFFER;
    size_t item_bytes = plain_item_bytes(tensor);
    uint64_t total = description->extents[index].count, most = PLAIN_BLOCK_BYTES / item_bytes;

    TW_TRY(reserve_blocks(cut, tw_div_up(total, most), err));
    for (uint64_t offset = 0; offset < total; offset += most) {
        uint32_t count = (uint32_t)tw_min(most, total - offset);
        description->blocks[description->block_count++] = (tw_block){
            .rows = 1,
            .cols = count,
            .bits = bits_for(description, index),
            .group = tensor->group,
            .weight_bytes = (uint32_t)(count * item_bytes),
            .is_buffer = is_buffer,
        };
        TW_TRY(add_span(cut, (tw_span){.tensor = index, .tensor_offset = offset, .count = count},
                        err));
    }
    return TW_OK;
}

/* Lays the tensors end to end over the matrix. */
static tw_status cut_matrix(cutter *cut, const uint32_t *tensors, size_t tensor_count,
                            banding bands, tw_error *err)
{
    tw_description *description = cut->description;
    matrix view = bands.view;
    uint64_t blocks = bands.blocks;
    size_t next = 0;
    uint64_t offset = 0;

    TW_TRY(reserve_blocks(cut, blocks, err));
    for (uint64_t i = 0; i < blocks; i++) {
        uint64_t rows = view.rows / blocks + (i < view.rows % blocks);
        uint32_t elements = (uint32_t)(rows * view.cols);
        description->blocks[description->block_count++] = (tw_block){
            .rows = (uint32_t)rows,
            .cols = (uint32_t)view.cols,
            .rank = bands.rank,
            .group = description->tensors[tensors[0]]->group,
            .weight_bytes = elements * (uint32_t)sizeof(float),
            .is_batched = is_batched(description->settings, description->tensors[tensors[0]]),
        };
        for (uint32_t filled = 0; filled < elements && next < tensor_count;) {
            uint64_t total = description->extents[tensors[next]].count;
            tw_span span = {.tensor = tensors[next], .tensor_offset = offset};
            span.block_offset = filled;
            span.count = (uint32_t)tw_min(elements - filled, total - offset);
            TW_TRY(add_span(cut, span, err));
            filled += span.count;
            offset = (offset + span.count) % total;
            next += offset == 0;
        }
    }
    return TW_OK;
}

static tw_status cut_tensor(cutter *cut, uint32_t index, tw_error *err)
{
    const tw_description *description = cut->description;
    if (may_compress(description, index) &&
        !is_batched(description->settings, description->tensors[index])) {
        matrix view = as_matrix(description->tensors[index], description->extents[index].count,
                                description->settings->rank);
        banding bands = band(description->settings, view);
        if (bands.blocks)
            return cut_matrix(cut, &index, 1, bands, err);
    }
    return cut_plain(cut, index, err);
}

static int compare_groups(const void *a, const void *b, void *context)
{
    const tw_description *description = context;
    uint32_t i = *(const uint32_t *)a, j = *(const uint32_t *)b;
    uint32_t group_i = description->tensors[i]->group, group_j = description->tensors[j]->group;
    return group_i != group_j ? (group_i < group_j ? -1 : 1) : (i > j) - (i < j);
}

/* One padded square for each group among the tensors from `first` to `end`. */
static tw_status cut_batches(cutter *cut, uint32_t first, uint32_t end, tw_error *err)
{
    tw_description *description = cut->description;
    uint32_t *members = calloc(end - first, sizeof *members);
    if (!members)
        return tw_no_memory(err);
    size_t count = 0;
    for (uint32_t i = first; i < end; i++)
        if (may_compress(description, i) &&
            is_batched(description->settings, description->tensors[i]))
            members[count++] = i;
    qsort_r(members, count, sizeof *members, compare_groups, description);

    tw_status status = TW_OK;
    for (size_t start = 0, stop = 0; start < count && status == TW_OK; start = stop) {
        uint32_t group = description->tensors[members[start]]->group;
        uint64_t total = 0;
        for (; stop < count && description->tensors[members[stop]]->group == group; stop++)
            total += description->extents[members[stop]].count;
        banding bands = band(description->settings, as_square(total));
        if (bands.blocks)
            status = cut_matrix(cut, members + start, stop - start, bands, err);
    }
    free(members);
    return status;
}

/* ---- Cutting further, so that shards can share the blocks evenly ---- */

/* Opens a gap after item `at` of a list that has room for it, and fills it with a copy. */
static void duplicate(void *list, size_t *count, size_t at, size_t item_bytes)
{
    char *item = (char *)list + at * item_bytes;
    memmove(item + item_bytes, item, ((*count)++ - at) * item_bytes);
}

/* Has the blocks and the tensors point at their spans again, from span `first` on. */
static void index_spans(tw_description *self, size_t first)
{
    for (size_t i = first; i < self->span_count; i++) {
        const tw_span *span = &self->spans[i];
        tw_block *block = &self->blocks[span->block];
        tw_extent *extent = &self->extents[span->tensor];
        if (span->block_offset == 0)
            block->first_span = (uint32_t)i;
        if (span->tensor_offset == 0)
            extent->first_span = (uint32_t)i;
        block->span_count = (uint32_t)i + 1 - block->first_span;
        extent->span_count = (uint32_t)i + 1 - extent->first_span;
    }
}

/* Makes a block of the rows from `row` on. Padding is less than three rows, so both get spans. */
static tw_status split_block(cutter *cut, tw_split at, tw_error *err)
{
    tw_description *self = cut->description;
    TW_TRY(reserve_blocks(cut, 1, err));
    if (!tw_list_reserve(&self->spans, &cut->span_capacity, self->span_count + 1, sizeof(tw_span)))
        return tw_no_memory(err);
    duplicate(self->blocks, &self->block_count, at.block, sizeof(tw_block));
    tw_block *upper = &self->blocks[at.block], *lower = upper + 1;
    uint32_t elements = at.row * upper->cols, next = upper->first_span;
    upper->rows = at.row;
    upper->weight_bytes = elements * (uint32_t)sizeof(float);
    lower->rows -= upper->rows;
    lower->weight_bytes -= upper->weight_bytes;

    while (self->spans[next].block_offset + self->spans[next].count <= elements)
        next++;
    uint32_t kept = elements - self->spans[next].block_offset;
    if (kept > 0) {
        duplicate(self->spans, &self->span_count, next, sizeof(tw_span));
        self->spans[next++].count = kept;
        self->spans[next].count -= kept;
        self->spans[next].block_offset += kept;
        self->spans[next].tensor_offset += kept;
    }
    for (size_t i = next; i < self->span_count; i++)
        if (self->spans[i].block++ == at.block)
            self->spans[i].block_offset -= elements;
    index_spans(self, upper->first_span);
    return TW_OK;
}

static tw_status split_blocks(cutter *cut, size_t first, uint64_t *bins, tw_error *err)
{
    tw_splits splits;
    TW_TRY(tw_spread_plan(cut->description, first, bins, cut->description->settings->spread,
                          &splits, err));
    for (size_t i = 0; i < splits.count; i++)
        TW_TRY(split_block(cut, splits.all[i], err));
    return TW_OK;
}

/* Last of all, so that the matrices are cut as they would be with a fixed rank. */
static void raise_ceilings(tw_description *description)
{
    for (size_t id = 0; id < description->block_count; id++) {
        tw_block *block = &description->blocks[id];
        if (!block->rank)
            continue;
        size_t fitting = block->weight_bytes / (LEAST_SAVING * ((size_t)block->rows + block->cols));
        size_t narrow = tw_min(tw_min(block->rows, block->cols) / NARROW_DIVISOR, NARROW_RANK);
        block->rank = (uint32_t)tw_max(block->rank,
                                       tw_min(tw_max(fitting, narrow) / 4 * 4, MOST_ADAPTED_RANK));
    }
}

tw_status tw_blocks_cut(tw_description *description, tw_error *err)
{
    uint32_t count = (uint32_t)description->tensor_count;
    description->extents = calloc(count + 1, sizeof *description->extents);
    if (!description->extents)
        return tw_no_memory(err);
    for (uint32_t i = 0; i < count; i++)
        description->extents[i].count = count_elements(description->tensors[i]);

    /* The tensors of each turn are cut and placed without regard to later ones. */
    cutter cut = {.description = description};
    tw_load shards[TW_MAX_SHARD_COUNT] = {0};
    uint64_t bins[TW_MAX_SHARD_COUNT] = {0};
    for (uint32_t first = 0, end = 0; first < count; first = end) {
        while (end < count && description->tensors[end]->turn == description->tensors[first]->turn)
            end++;
        size_t first_block = description->block_count;
        if (description->settings->batched)
            TW_TRY(cut_batches(&cut, first, end, err));
        for (uint32_t i = first; i < end; i++)
            if (description->extents[i].span_count == 0)
                TW_TRY(cut_tensor(&cut, i, err));
        if (description->settings->spread > 1)
            TW_TRY(split_blocks(&cut, first_block, bins, err));
        TW_TRY(tw_blocks_place(description, first_block, shards, err));
    }
    if (description->settings->adaptive)
        raise_ceilings(description);
    return TW_OK;
}
