/* tests/kernels/sets.h: runs a test on each kernel set that this processor has. */
#pragma once
#include "kernels/device.h"
#include "tests/test.h"

enum { MAX_SETS = 3 };

/* The reference set comes first. */
static inline size_t list_sets(const tw_kernels *sets[MAX_SETS])
{
    static const char *const names[MAX_SETS] = {"reference", "avx2", "avx512"};
    size_t count = 0;
    for (size_t i = 0; i < MAX_SETS; i++) {
        tw_error err;
        if (tw_kernels_select(names[i], &sets[count], &err) == TW_OK)
            count++;
        else if (i == 0 || !strstr(err.message, "cannot run"))
            fail_msg("%s", err.message);
    }
    return count;
}
