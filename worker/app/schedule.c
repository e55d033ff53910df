#include "worker/app/schedule.h"

#include <math.h>

#include "base/mix.h"

/* A random permutation with no table: a Feistel network shuffles the numbers below a power of
 * four, and is applied again until it lands below `count`. */
static uint32_t shuffle(uint64_t key, uint64_t index, uint32_t count)
{
    unsigned half_bits = 1;
    while (UINT64_C(1) << 2 * half_bits < count)
        half_bits++;
    uint64_t half_mask = (UINT64_C(1) << half_bits) - 1;

    do {
        for (uint64_t round = 0; round < 4; round++) {
            uint64_t high = index >> half_bits, low = index & half_mask;
            index = low << half_bits | ((high ^ tw_mix(key, round << 32 | low)) & half_mask);
        }
    } while (index >= count);
    return (uint32_t)index;
}

void tw_schedule_batch(uint64_t seed, tw_turn turn, uint32_t sample_count, uint32_t *samples,
                       uint32_t batch)
{
    /* Ranks beyond the world follow an order of their own, and take nothing from the others. */
    uint64_t order = tw_mix(seed, turn.rank / turn.world_size);
    uint64_t position = (turn.step * turn.world_size + turn.rank % turn.world_size) * batch;
    for (uint32_t i = 0; i < batch; i++, position++)
        samples[i] =
            shuffle(tw_mix(order, position / sample_count), position % sample_count, sample_count);
}

double tw_schedule_rate(uint64_t step, uint64_t total_steps)
{
    return step < total_steps ? fmin(1, 2 * (double)(total_steps - step) / (double)total_steps) : 0;
}
