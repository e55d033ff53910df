/* tests/kernels/test_host.c: kernels/host.h against float64, and with equal bits in every set. */
#include <float.h>

#include "base/memory.h"
#include "base/mix.h"
#include "tests/kernels/sets.h"

static const uint32_t shapes[][2] = {{1, 1},    {5, 5},    {17, 3},   {96, 4},
                                     {256, 16}, {1001, 7}, {140, 128}};

static const tw_kernels *sets[MAX_SETS];
static size_t set_count;

/* All that a test allocates, freed after it. */
static void *owned[4096];
static size_t owned_count;

static void *own(size_t bytes)
{
    assert_true(owned_count < TW_COUNT(owned));
    return owned[owned_count++] = tw_array_alloc(bytes);
}

static int free_owned(void **state)
{
    (void)state;
    while (owned_count)
        tw_array_free(owned[--owned_count]);
    return 0;
}

static float *at(tw_factor f, size_t i, size_t k)
{
    return f.values + k * tw_factor_stride(f.length) + i;
}

static size_t bytes_of(tw_factor f)
{
    return tw_factor_floats(f.length, f.rank) * sizeof(float);
}

static tw_factor random_factor(uint32_t length, uint32_t rank, float size)
{
    static uint64_t draws;
    tw_factor f = {NULL, length, rank};
    f.values = own(bytes_of(f));
    for (size_t k = 0; k < rank; k++)
        for (size_t i = 0; i < length; i++)
            *at(f, i, k) = size * tw_mix_uniform(7, draws++);
    return f;
}

static tw_factor copy_of(tw_factor f)
{
    f.values = memcpy(own(bytes_of(f)), f.values, bytes_of(f));
    return f;
}

/* Scratch comes with anything in it. */
static void *scratch_for(uint32_t length, uint32_t rank)
{
    size_t bytes = tw_factor_scratch_bytes(length, rank);
    return memset(own(bytes), 0xff, bytes);
}

static double dot(tw_factor a, size_t j, tw_factor b, size_t k)
{
    const float *x = at(a, 0, j);
    const float *y = at(b, 0, k);
    double sum = 0;
    for (size_t i = 0; i < a.length; i++)
        sum += (double)x[i] * y[i];
    return sum;
}

/* Checks that each set's result has the reference's bits and zero padding, and returns it. */
static tw_factor agreed(const tw_factor *results)
{
    tw_factor f = results[0];
    for (size_t s = 1; s < set_count; s++)
        assert_memory_equal(results[s].values, f.values, bytes_of(f));
    for (size_t k = 0; k < f.rank; k++)
        for (size_t i = f.length; i < tw_factor_stride(f.length); i++)
            assert_near(*at(f, i, k), 0, 0);
    return f;
}

/* Also checks that the result is orthonormal, and that each finite column of the source lies in the
 * span of the result's columns up to its own. */
static tw_factor checked_orth(tw_factor source, uint64_t seed)
{
    tw_factor results[MAX_SETS] = {0};
    void *scratch = scratch_for(source.length, source.rank);
    for (size_t s = 0; s < set_count; s++)
        tw_factor_orth(sets[s], results[s] = copy_of(source), seed, scratch);
    tw_factor basis = agreed(results);
    for (size_t j = 0; j < basis.rank; j++) {
        double squares = dot(source, j, source, j);
        double inside = 0;
        for (size_t k = 0; k <= j; k++) {
            assert_near(dot(basis, j, basis, k), j == k, 3e-7);
            inside += pow(dot(source, j, basis, k), 2);
        }
        if (isfinite(squares))
            assert_near(inside, squares, 1e-6 * squares);
    }
    return basis;
}

static void orth_keeps_the_span_at_any_size(void **state)
{
    (void)state;
    static const float sizes[] = {1, 1e-25F, 1e20F, 1e-42F, FLT_MAX, 0};
    for (size_t n = 0; n < TW_COUNT(shapes); n++)
        for (size_t i = 0; i < (shapes[n][1] < 100 ? TW_COUNT(sizes) : 1); i++)
            checked_orth(random_factor(shapes[n][0], shapes[n][1], sizes[i]), 1);
}

static void orth_survives_dependent_and_bad_columns(void **state)
{
    (void)state;
    /* Column 2 nears column 0, through the range where the method changes. */
    for (int digits = 0; digits < 12; digits++) {
        tw_factor f = random_factor(96, 6, 1);
        for (size_t i = 0; i < f.length; i++)
            *at(f, i, 2) = *at(f, i, 0) + *at(f, i, 2) * (float)pow(10, -digits);
        checked_orth(f, 1);
    }
    static const float bad[] = {NAN, INFINITY, FLT_MAX};
    for (size_t n = 0; n < TW_COUNT(bad); n++) {
        tw_factor f = random_factor(50, 4, 1);
        *at(f, 49, n) = bad[n];
        checked_orth(f, 1);
    }
    tw_factor one_hot = random_factor(128, 128, 0);
    for (size_t k = 0; k < one_hot.rank; k++)
        *at(one_hot, 3, k) = 1;
    checked_orth(one_hot, 1);
}

/* Each column is 1 at its own row and -1 above: no pivot is small, yet the condition is 2^rank. */
static void orth_survives_hidden_ill_conditioning(void **state)
{
    (void)state;
    tw_factor f = random_factor(64, 24, 1e-3F);
    for (size_t k = 0; k < f.rank; k++)
        for (size_t i = 0; i <= k; i++)
            *at(f, i, k) += i == k ? 1 : -1;
    checked_orth(f, 1);
}

static void orth_leaves_zero_rows_and_reseeds_by_the_seed(void **state)
{
    (void)state;
    tw_factor f = random_factor(40, 5, 1);
    for (size_t k = 0; k < f.rank; k++)
        *at(f, 9, k) = 0;
    f = checked_orth(f, 1);
    for (size_t k = 0; k < f.rank; k++)
        assert_near(*at(f, 9, k), 0, 0);

    tw_factor zero = random_factor(40, 5, 0);
    assert_memory_not_equal(checked_orth(zero, 1).values, checked_orth(zero, 2).values,
                            bytes_of(zero));
}

static tw_factor dithered(tw_factor source, uint64_t seed)
{
    tw_factor results[MAX_SETS] = {0};
    for (size_t s = 0; s < set_count; s++)
        tw_factor_dither(sets[s], results[s] = copy_of(source), seed, 0.5F);
    return agreed(results);
}

static void dither_adds_bounded_independent_noise(void **state)
{
    (void)state;
    tw_factor zero = random_factor(10007, 2, 0);
    tw_factor source = random_factor(zero.length, 2, 1);
    tw_factor noise = dithered(zero, 3);
    tw_factor sum = dithered(source, 3);
    double total = 0;
    for (size_t i = 0; i < noise.length; i++) {
        assert_near(*at(noise, i, 1), 0, 0.5 / sqrt(noise.length));
        assert_near(*at(sum, i, 1), *at(source, i, 1) + *at(noise, i, 1), 2e-7);
        total += *at(noise, i, 1);
    }
    /* The tolerances are about five standard deviations. */
    assert_near(total, 0, 1.5);
    assert_near(dot(noise, 0, noise, 0), 0.25 / 3, 4e-3);
    assert_near(dot(noise, 0, noise, 1), 0, 4e-3);
    assert_near(dot(noise, 0, dithered(zero, 4), 0), 0, 4e-3);
}

static void deflate_matches_float64(void **state)
{
    (void)state;
    for (size_t n = 0; n < TW_COUNT(shapes); n++) {
        tw_factor y = random_factor(shapes[n][0], shapes[n][1], 1);
        tw_factor basis = random_factor(y.length, y.rank, 1);
        tw_factor results[MAX_SETS] = {0};
        for (size_t s = 0; s < set_count; s++)
            tw_factor_deflate(sets[s], results[s] = copy_of(y), basis,
                              scratch_for(y.length, y.rank));
        tw_factor got = agreed(results);
        for (size_t j = 0; j < y.rank; j++) {
            double overlaps[TW_MAX_RANK];
            for (size_t k = 0; k < y.rank; k++)
                overlaps[k] = dot(basis, k, y, j);
            for (size_t i = 0; i < y.length; i++) {
                double want = *at(y, i, j);
                for (size_t k = 0; k < y.rank; k++)
                    want -= *at(basis, i, k) * overlaps[k];
                assert_near(*at(got, i, j), want, 1e-7 * fabs(want) + 1e-11);
            }
        }
    }
}

static void product_squares_match_the_formed_product(void **state)
{
    (void)state;
    static const uint32_t products[][3] = {{1, 1, 1}, {37, 90, 5}, {256, 19, 16}, {9, 21, 256}};
    for (size_t n = 0; n < TW_COUNT(products); n++) {
        tw_factor p = random_factor(products[n][0], products[n][2], 1e20F);
        tw_factor q = random_factor(products[n][1], products[n][2], 1e10F);
        double want = 0;
        for (size_t i = 0; i < (size_t)p.length * q.length; i++) {
            double element = 0;
            for (size_t k = 0; k < p.rank; k++)
                element += (double)*at(p, i / q.length, k) * *at(q, i % q.length, k);
            want += element * element;
        }
        void *scratch = scratch_for(tw_max(p.length, q.length), p.rank);
        double got = tw_factor_product_squares(sets[0], p, q, scratch);
        assert_near(got, want, 1e-12 * want);
        for (size_t s = 1; s < set_count; s++)
            assert_near(tw_factor_product_squares(sets[s], p, q, scratch), got, 0);
        *at(q, 0, 0) = -INFINITY;
        assert_false(isfinite(tw_factor_product_squares(sets[set_count - 1], p, q, scratch)));
    }
}

enum { INPUTS = 3 };

/* `inputs` hold the exact values that were averaged. */
static void check_mean(const tw_factor *results, const double *squares, const tw_factor *inputs)
{
    tw_factor got = agreed(results);
    double want = 0;
    for (size_t k = 0; k < got.rank; k++) {
        for (size_t i = 0; i < got.length; i++)
            assert_near(*at(got, i, k),
                        (*at(inputs[0], i, k) + *at(inputs[1], i, k) + *at(inputs[2], i, k)) / 7,
                        0);
        want += dot(got, k, got, k);
    }
    assert_near(squares[0], want, 1e-12 * want);
    for (size_t s = 1; s < set_count; s++)
        assert_near(squares[s], squares[0], 0);
}

static void dense_mean_adds_in_order(void **state)
{
    (void)state;
    static const uint32_t counts[] = {0, 1, 31, 2048, 5003};
    for (size_t n = 0; n < TW_COUNT(counts); n++) {
        tw_factor inputs[INPUTS];
        tw_factor results[MAX_SETS] = {0};
        const void *pointers[INPUTS];
        double squares[MAX_SETS] = {0};
        for (size_t i = 0; i < INPUTS; i++) {
            inputs[i] = random_factor(counts[n], 1, 1e25F);
            float *unaligned = (float *)own((counts[n] + i) * sizeof(float)) + i;
            pointers[i] = memcpy(unaligned, inputs[i].values, counts[n] * sizeof(float));
        }
        for (size_t s = 0; s < set_count; s++) {
            results[s] = copy_of(inputs[1]);
            pointers[1] = results[s].values;
            squares[s] = tw_dense_mean(sets[s], results[s].values, pointers, INPUTS, counts[n], 7);
        }
        check_mean(results, squares, inputs);
        for (size_t s = 0; counts[n] && s < set_count; s++) {
            *at(results[s], counts[n] - 1, 0) = NAN;
            pointers[1] = results[s].values;
            assert_true(
                isnan(tw_dense_mean(sets[s], results[s].values, pointers, INPUTS, counts[n], 7)));
        }
    }
}

static void factor_mean_averages_what_the_bytes_decode_to(void **state)
{
    (void)state;
    for (size_t n = 0; n < 2 * TW_COUNT(shapes); n++) {
        tw_wire wire = n % 2 ? TW_WIRE_FP32 : TW_WIRE_INT8;
        uint32_t length = shapes[n / 2][0];
        uint32_t rank = shapes[n / 2][1];
        tw_factor inputs[INPUTS];
        tw_factor results[MAX_SETS] = {0};
        const void *bytes[INPUTS];
        double squares[MAX_SETS] = {0};
        for (size_t i = 0; i < INPUTS; i++) {
            void *out = (float *)own(tw_wire_bytes(wire, length, rank) + i * sizeof(float)) + i;
            inputs[i] = random_factor(length, rank, (float)i + 1);
            tw_factor_encode(sets[i % set_count], inputs[i], wire, out);
            bytes[i] = out;
        }
        for (size_t s = 0; s < set_count; s++) {
            results[s] = random_factor(length, rank, 1);
            tw_factor_mean(sets[s], results[s], wire, bytes, 1, 1);
            assert_memory_equal(results[s].values, inputs[0].values, bytes_of(inputs[0]));
            squares[s] = tw_factor_mean(sets[s], results[s], wire, bytes, INPUTS, 7);
        }
        check_mean(results, squares, inputs);

        *at(inputs[2], length - 1, rank - 1) = INFINITY;
        tw_factor_encode(sets[0], inputs[2], wire, (void *)bytes[2]);
        for (size_t s = 0; s < set_count; s++)
            assert_false(isfinite(tw_factor_mean(sets[s], results[s], wire, bytes, INPUTS, 7)));
    }
}

static int find_sets(void **state)
{
    (void)state;
    set_count = list_sets(sets);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(orth_keeps_the_span_at_any_size, free_owned),
        cmocka_unit_test_teardown(orth_survives_dependent_and_bad_columns, free_owned),
        cmocka_unit_test_teardown(orth_survives_hidden_ill_conditioning, free_owned),
        cmocka_unit_test_teardown(orth_leaves_zero_rows_and_reseeds_by_the_seed, free_owned),
        cmocka_unit_test_teardown(dither_adds_bounded_independent_noise, free_owned),
        cmocka_unit_test_teardown(deflate_matches_float64, free_owned),
        cmocka_unit_test_teardown(product_squares_match_the_formed_product, free_owned),
        cmocka_unit_test_teardown(dense_mean_adds_in_order, free_owned),
        cmocka_unit_test_teardown(factor_mean_averages_what_the_bytes_decode_to, free_owned),
    };
    return cmocka_run_group_tests(tests, find_sets, NULL);
}
