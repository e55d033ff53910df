/* base/dtype.h: facts about element types. */
#pragma once
#include "thinwire.h"

enum { TW_DTYPE_COUNT = TW_BOOL + 1 };

static inline size_t tw_dtype_bytes(tw_dtype type)
{
    static const unsigned char bytes[TW_DTYPE_COUNT] = {4, 2, 2, 8, 8, 4, 2, 1, 1, 1};
    return bytes[type];
}

/* As safetensors spells it. */
static inline const char *tw_dtype_name(tw_dtype type)
{
    static const char *const names[TW_DTYPE_COUNT] = {"F32", "BF16", "F16", "F64", "I64",
                                                      "I32", "I16",  "I8",  "U8",  "BOOL"};
    return names[type];
}
