/* Batches and learning rates. */
#include "tests/test.h"
#include "worker/app/schedule.h"

enum { MAX_SAMPLES = 1025 };

static void each_epoch_takes_every_sample_once(void **state)
{
    static const uint32_t counts[] = {1, 2, 5, 16, 1000, MAX_SAMPLES};
    uint32_t samples[MAX_SAMPLES];

    (void)state;
    for (size_t i = 0; i < TW_COUNT(counts); i++) {
        uint32_t count = counts[i], visits[MAX_SAMPLES] = {0};
        for (uint64_t epoch = 0; epoch < 3; epoch++) {
            tw_schedule_batch(7, (tw_turn){epoch, 0, 1}, count, samples, count);
            for (size_t at = 0; at < count; at++) {
                assert_in_range(samples[at], 0, count - 1);
                assert_int_equal(visits[samples[at]]++, epoch);
            }
        }
    }
}

static void workers_share_out_a_lone_workers_batch(void **state)
{
    enum { WORKERS = 3, BATCH = 7, SAMPLES = 50 };
    uint32_t joined[WORKERS * BATCH], own[BATCH];

    (void)state;
    for (uint64_t step = 0; step < 10; step++) {
        tw_schedule_batch(1, (tw_turn){step, 0, 1}, SAMPLES, joined, WORKERS * BATCH);
        for (uint32_t rank = 0; rank < WORKERS; rank++) {
            tw_schedule_batch(1, (tw_turn){step, rank, WORKERS}, SAMPLES, own, BATCH);
            assert_memory_equal(own, joined + rank * BATCH, sizeof own);
        }
    }
}

static void seeds_epochs_and_late_ranks_have_their_own_order(void **state)
{
    enum { SAMPLES = 1000 };
    static const struct {
        uint64_t seed;
        tw_turn turn;
    } others[] = {{1, {0, 0, 1}}, {0, {1, 0, 1}}, {0, {0, 1, 1}}};
    uint32_t first[SAMPLES], other[SAMPLES];

    (void)state;
    tw_schedule_batch(0, (tw_turn){0, 0, 1}, SAMPLES, first, SAMPLES);
    for (size_t i = 0; i < TW_COUNT(others); i++) {
        tw_schedule_batch(others[i].seed, others[i].turn, SAMPLES, other, SAMPLES);
        unsigned same = 0;
        for (size_t at = 0; at < SAMPLES; at++)
            same += first[at] == other[at];
        assert_in_range(same, 0, 10);
    }
}

static void the_rate_is_flat_and_then_falls_to_zero(void **state)
{
    static const double want[] = {1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0};

    (void)state;
    for (size_t step = 0; step < TW_COUNT(want); step++)
        assert_near(tw_schedule_rate(step, 8), want[step], 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_epoch_takes_every_sample_once),
        cmocka_unit_test(workers_share_out_a_lone_workers_batch),
        cmocka_unit_test(seeds_epochs_and_late_ranks_have_their_own_order),
        cmocka_unit_test(the_rate_is_flat_and_then_falls_to_zero),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
