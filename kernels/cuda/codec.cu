/* kernels/cuda/codec.cu: factors to and from their wire form (base/wire.h). */
#include "kernels/cuda/tile.cuh"

/* A block converts this much of one column. */
constexpr uint32_t PIECE = 16 * THREADS;

struct codec_item {
    factor values;
    tw_wire wire;
    void *bytes;
    uint32_t *peaks; /* of each piece, column by column; only for encoding TW_WIRE_INT8 */
    uint32_t pieces; /* per column */
};

/* The part of a factor that this block converts. */
struct piece {
    codec_item item;
    uint32_t block, k, first, end;
    float *column;
    size_t wire_offset; /* of the column, in elements */

    __device__ explicit piece(tw_work work)
    {
        item = find_item<codec_item>(work, &block);
        const factor &values = item.values;
        k = block / item.pieces;
        first = block % item.pieces * PIECE;
        end = values.length - first < PIECE ? values.length : first + PIECE;
        column = global(values.values) + (size_t)k * values.stride;
        wire_offset = (size_t)k * values.length;
    }

    /* The values of TW_WIRE_FP32, and the scales of TW_WIRE_INT8. */
    __device__ float *floats() const
    {
        return global(static_cast<float *>(item.bytes));
    }

    __device__ int8_t *levels() const
    {
        return reinterpret_cast<int8_t *>(floats() + item.values.rank) + wire_offset;
    }
};

TW_DEVICE uint32_t larger(uint32_t a, uint32_t b)
{
    return a > b ? a : b;
}

TW_DEVICE uint32_t block_peak(uint32_t peak)
{
    return reduce_block(peak, [](uint32_t a, uint32_t b) { return larger(a, b); });
}

static __global__ void __launch_bounds__(THREADS) peaks_kernel(tw_work work)
{
    const piece mine(work);
    uint32_t peak = 0;
    for (uint32_t i = mine.first + threadIdx.x; i < mine.end; i += THREADS)
        peak = larger(peak, __float_as_uint(mine.column[i]) & INT32_MAX);
    peak = block_peak(peak);
    if (threadIdx.x == 0)
        global(mine.item.peaks)[mine.block] = peak;
}

static __global__ void __launch_bounds__(THREADS) encode_kernel(tw_work work)
{
    const piece mine(work);
    const codec_item &item = mine.item;
    if (item.wire == TW_WIRE_FP32) {
        for (uint32_t i = mine.first + threadIdx.x; i < mine.end; i += THREADS)
            mine.floats()[mine.wire_offset + i] = mine.column[i];
        return;
    }

    uint32_t peak = 0;
    for (uint32_t i = threadIdx.x; i < item.pieces; i += THREADS)
        peak = larger(peak, global(item.peaks)[mine.k * item.pieces + i]);
    const float scale = tw_int8_scale(block_peak(peak));
    for (uint32_t i = mine.first + threadIdx.x; i < mine.end; i += THREADS) {
        const auto level = (int8_t)rintf(tw_int8_level(mine.column[i], scale));
        mine.levels()[i] = level;
        mine.column[i] = scale * (float)level;
    }

    if (threadIdx.x == 0 && mine.first == 0) {
        mine.floats()[mine.k] = scale;
        if (mine.k + 1 == item.values.rank)
            for (uint32_t i = item.values.length; (mine.wire_offset + i) % 4 != 0; i++)
                mine.levels()[i] = 0;
    }
}

static __global__ void __launch_bounds__(THREADS) decode_kernel(tw_work work)
{
    const piece mine(work);
    for (uint32_t i = mine.first + threadIdx.x; i < mine.end; i += THREADS)
        mine.column[i] = mine.item.wire == TW_WIRE_FP32
                             ? mine.floats()[mine.wire_offset + i]
                             : mine.floats()[mine.k] * (float)mine.levels()[i];
}

static codec_item item_of(const tw_codec_op &op, const void *bytes, uint32_t *peaks)
{
    return {factor_of(op.factor, op.length, op.rank), op.wire, const_cast<void *>(bytes), peaks,
            (uint32_t)tw_div_up(op.length, PIECE)};
}

static size_t block_count(const tw_codec_op &op)
{
    return tw_div_up(op.length, PIECE) * op.rank;
}

void tw_gpu_encode(tw_device *device, const tw_codec_op *ops, size_t count)
{
    size_t blocks = 0;
    for (size_t i = 0; i < count; i++)
        blocks += block_count(ops[i]);
    auto *peaks =
        static_cast<uint32_t *>(tw_gpu_scratch(tw_gpu_of(device), blocks * sizeof(uint32_t)));
    if (!peaks)
        return;
    {
        batch<codec_item, peaks_kernel> searches(device);
        for (size_t i = 0, first = 0; i < count; first += block_count(ops[i++]))
            if (ops[i].wire == TW_WIRE_INT8)
                searches.add(block_count(ops[i]), item_of(ops[i], nullptr, peaks + first));
    }
    batch<codec_item, encode_kernel> factors(device);
    for (size_t i = 0, first = 0; i < count; first += block_count(ops[i++])) {
        const tw_codec_op &op = ops[i];
        tw_host_arrays host = {nullptr, 0, op.bytes, tw_wire_bytes(op.wire, op.length, op.rank)};
        if (codec_item *item = factors.reserve(block_count(op), &host))
            *item = item_of(op, host.output, peaks + first);
    }
}

void tw_gpu_decode(tw_device *device, const tw_codec_op *ops, size_t count)
{
    batch<codec_item, decode_kernel> factors(device);
    for (const tw_codec_op *op = ops; op < ops + count; op++) {
        tw_host_arrays host = {op->bytes, tw_wire_bytes(op->wire, op->length, op->rank), nullptr,
                               0};
        if (codec_item *item = factors.reserve(block_count(*op), &host))
            *item = item_of(*op, host.input, nullptr);
    }
}
