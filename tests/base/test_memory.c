/* Arrays, lists, pooled buffers and random numbers. */
#include <stdlib.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "base/mix.h"
#include "tests/test.h"

static void arrays_are_zeroed_and_aligned(void **state)
{
    /* On the heap, mapped, and on huge pages. */
    static const size_t sizes[] = {0, 1, 1000, 256 * TW_KIB, 2 * TW_MIB - 1, 5 * TW_MIB + 3};

    (void)state;
    for (size_t i = 0; i < 2 * TW_COUNT(sizes); i++) {
        size_t bytes = sizes[i / 2];
        uint8_t *array = tw_array_alloc(bytes), any = 0;
        assert_non_null(array);
        assert_int_equal((uintptr_t)array % 64, 0);
        for (size_t at = 0; at < bytes; at++)
            any |= array[at];
        assert_int_equal(any, 0);
        memset(array, 0xff, bytes);
        tw_array_free(array);
    }
    assert_null(tw_array_alloc(SIZE_MAX - 8));
    tw_array_free(NULL);
}

static void lists_keep_their_items_as_they_grow(void **state)
{
    size_t *list = NULL, capacity = 0;

    (void)state;
    for (size_t i = 0; i < 100; i++) {
        assert_true(tw_list_reserve(&list, &capacity, i + 1, sizeof *list));
        assert_int_equal(list[i], 0);
        list[i] = i + 1;
    }
    for (size_t i = 0; i < 100; i++)
        assert_int_equal(list[i], i + 1);
    free(list);
}

static void a_buffer_is_reused_only_after_its_last_release(void **state)
{
    (void)state;
    tw_buffer *first = tw_buffer_create(1000);
    assert_int_equal(tw_buffer_size(first), 1000);
    assert_int_equal((uintptr_t)first->data % 64, 0);

    tw_buffer_release(tw_buffer_retain(first));
    tw_buffer *second = tw_buffer_create(1000);
    assert_ptr_not_equal(second, first);

    tw_buffer_release(first);
    tw_buffer *third = tw_buffer_create(1024);
    assert_ptr_equal(third, first);
    assert_int_equal(third->size, 1024);
    memset(third->data, 1, third->size);

    tw_buffer_release(second);
    tw_buffer_release(third);
    assert_null(tw_buffer_create(SIZE_MAX));
    assert_null(tw_buffer_retain(NULL));
}

/* A reused buffer holds what its last user left, where a new one holds zeros. */
static bool survives_trims(int trims)
{
    tw_buffer *buffer = tw_buffer_create(5000);
    buffer->data[0] = 1;
    tw_buffer_release(buffer);
    while (trims--)
        tw_buffer_trim();
    buffer = tw_buffer_create(5000);
    bool survived = buffer->data[0] == 1;
    tw_buffer_release(buffer);
    return survived;
}

static void trimming_frees_only_what_stayed_idle(void **state)
{
    (void)state;
    assert_true(survives_trims(1));
    assert_false(survives_trims(2));
}

static void random_numbers_are_splitmix64(void **state)
{
    enum { DRAWS = 100000 };
    double sum = 0, squares = 0;

    (void)state;
    assert_int_equal(tw_mix(0, 0), UINT64_C(0xe220a8397b1dcdaf));
    assert_int_equal(tw_mix(0, 1), UINT64_C(0x6e789e6aa1b965f4));
    for (uint64_t i = 0; i < DRAWS; i++) {
        double value = tw_mix_uniform(7, i);
        assert_true(value >= -1 && value < 1);
        sum += value;
        squares += value * value;
    }
    assert_near(sum / DRAWS, 0, 0.01);
    assert_near(squares / DRAWS, 1.0 / 3, 0.01);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(arrays_are_zeroed_and_aligned),
        cmocka_unit_test(lists_keep_their_items_as_they_grow),
        cmocka_unit_test(a_buffer_is_reused_only_after_its_last_release),
        cmocka_unit_test(trimming_frees_only_what_stayed_idle),
        cmocka_unit_test(random_numbers_are_splitmix64),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
