/* tests/kernels/test_cpu_device.c: the conformance cases on every CPU set, and choosing a set. */
#include <stdlib.h>

#include "tests/kernels/conformance.h"
#include "tests/kernels/sets.h"

static uint64_t run_case(size_t index, const tw_kernels *kernels, unsigned threads)
{
    tw_error err;
    tw_device *device;
    uint64_t digest = 0;
    assert_ok(tw_device_open_cpu(kernels, threads, &device, &err));
    tw_status status = tw_conformance_run(index, device, &digest, &err);
    tw_device_close(device);
    assert_ok(status);
    return digest;
}

static void every_set_conforms_with_the_same_bits_on_any_threads(void **state)
{
    (void)state;
    const tw_kernels *sets[MAX_SETS];
    size_t count = list_sets(sets);
    for (size_t s = 0; s < count; s++) {
        print_message("checking the %s set\n", tw_kernels_name(sets[s]));
        for (size_t i = 0; tw_conformance_name(i); i++)
            if (run_case(i, sets[s], 1) != run_case(i, sets[s], 3))
                fail_msg("%s differs between 1 and 3 threads", tw_conformance_name(i));
    }
}

static const tw_device_ops *sound_ops;

static void subtract_past_the_end(tw_device *device, const tw_matrix_op *ops, size_t count)
{
    sound_ops->subtract(device, ops, count);
    ops[0].error[ops[0].rows * ops[0].cols] = 0;
}

static void subtract_all_but_one(tw_device *device, const tw_matrix_op *ops, size_t count)
{
    sound_ops->subtract(device, ops, count - 1);
}

static void the_harness_catches_a_faulty_device(void **state)
{
    (void)state;
    size_t index = 0;
    while (strcmp(tw_conformance_name(index), "subtract") != 0)
        index++;
    tw_error err;
    tw_device *device;
    assert_ok(tw_device_open("cpu", 1, &device, &err));
    sound_ops = device->ops;
    tw_device_ops faulty = *sound_ops;
    device->ops = &faulty;

    faulty.subtract = subtract_past_the_end;
    assert_fails(tw_conformance_run(index, device, NULL, &err), TW_INVALID, "the guard after it");
    faulty.subtract = subtract_all_but_one;
    assert_fails(tw_conformance_run(index, device, NULL, &err), TW_INVALID, "error[0] is");
    tw_device_close(device);
}

static void the_environment_picks_the_set(void **state)
{
    (void)state;
    tw_error err;
    const tw_kernels *sets[MAX_SETS];
    const tw_kernels *kernels;
    tw_device *device;

    unsetenv("THINWIRE_ISA");
    assert_ok(tw_kernels_select(NULL, &kernels, &err));
    assert_ptr_equal(kernels, sets[list_sets(sets) - 1]);

    setenv("THINWIRE_ISA", "reference", 1);
    assert_ok(tw_device_open("cpu", 2, &device, &err));
    assert_string_equal(device->name, "cpu (reference, 2 threads)");
    tw_device_close(device);

    setenv("THINWIRE_ISA", "sse", 1);
    assert_fails(tw_device_open("cpu", 1, &device, &err), TW_INVALID,
                 "THINWIRE_ISA: unknown kernel set 'sse'");
    unsetenv("THINWIRE_ISA");
    assert_fails(tw_device_open("tpu", 1, &device, &err), TW_INVALID, "'tpu'");
    assert_fails(tw_device_open("cpu", 0, &device, &err), TW_INVALID, "0 threads");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_set_conforms_with_the_same_bits_on_any_threads),
        cmocka_unit_test(the_harness_catches_a_faulty_device),
        cmocka_unit_test(the_environment_picks_the_set),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
