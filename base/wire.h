/* base/wire.h: how a factor travels. The kernels fill this format and the protocol sizes it. */
#pragma once
#include <stddef.h>

enum { TW_MAX_RANK = 128 };

/* Little-endian, column by column, with no padding between columns.
 * TW_WIRE_INT8 starts with one fp32 scale per column; a value is scale * int8, where the int8 is
 * the nearest one in [-127, 127] and zero stays zero. Zero bytes pad it to a multiple of 4. */
typedef enum { TW_WIRE_INT8, TW_WIRE_FP32 } tw_wire;

static inline size_t tw_wire_bytes(tw_wire wire, size_t length, size_t rank)
{
    return wire == TW_WIRE_FP32 ? 4 * length * rank : 4 * rank + (length * rank + 3) / 4 * 4;
}
