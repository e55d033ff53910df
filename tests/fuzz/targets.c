#include "tests/fuzz/fuzz.h"

const fuzz_target *fuzz_target_at(size_t index)
{
    static const fuzz_target *const targets[] = {&FUZZ_FRAMES,   &FUZZ_MESSAGES, &FUZZ_JOURNAL,
                                                 &FUZZ_SNAPSHOT, &FUZZ_IDX,      &FUZZ_OPTIONS};
    return index < TW_COUNT(targets) ? targets[index] : NULL;
}
