/* tests/kernels/test_optimizers.c: the formulas against torch.optim's results, at their extremes,
 * and the parsing of their options. The conformance cases hold every other set to the same bits. */
#include <float.h>

#include "kernels/optimizers/adam.h"
#include "tests/kernels/sets.h"

/* One weight and its state. */
typedef struct {
    const tw_optimizer *optimizer;
    double options[TW_MAX_OPTIONS];
    uint64_t count;
    uint32_t live;
    float weight, state[TW_MAX_SLOTS];
} trainee;

static tw_device *device;

static trainee start(const char *spec)
{
    tw_error err;
    trainee t = {.weight = 1};
    assert_ok(tw_optimizer_parse(spec, &t.optimizer, t.options, &err));
    return t;
}

static float step(trainee *t, float grad)
{
    tw_step_op op = {1, 1, .grad = &grad, .grad_scale = 1, .weights = &t->weight};
    t->optimizer->prepare(t->options, ++t->count, t->live, &op.scalars);
    for (size_t i = 0; i < TW_MAX_SLOTS; i++) {
        op.slots[i] = &t->state[i];
        if (op.scalars.slots >> i & 1)
            assert_non_null(t->optimizer->slot_names[i]);
    }
    t->live |= op.scalars.slots;
    device->ops->step(device, &op, 1);
    return t->weight;
}

static void set(trainee *t, const char *name, double value)
{
    tw_error err;
    assert_ok(tw_optimizer_set(t->optimizer, t->options, name, value, &err));
}

/* torch 2.16 in float64, from a weight of 1: the weight and the state after these gradients. */
static void defaults_and_options_give_what_torch_gives(void **state)
{
    (void)state;
    static const float grads[] = {2, 0.25F, -1, 0, 0.5F, 0.125F};
    static const struct {
        const char *spec;
        double weight, state[TW_MAX_SLOTS];
    } cases[] = {
        {"sgd", 0.998125, {0}},
        {"adam", 0.997255206, {0.1191005, 0.00530466833}},
        {"adamw", 0.997195302, {0.1191005, 0.00530466833}},
        {"adagrad", 0.990493262, {5.328125}},
        {"adadelta", 0.996852996, {0.337259125, 1.08162218e-06}},
        {"adamax", 0.99583988, {0.1191005, 1.99001999}},
        {"rmsprop", 0.904730547, {0.0509742145}},
        {"rprop", 0.9648, {0.125, 0.0072}},
        {"sgd:lr=0.1,momentum=0.8,dampening=0.3,weight_decay=0.1,maximize=1",
         1.51667743,
         {-0.374427106}},
        {"sgd:lr=0.1,momentum=0.9,nesterov=1", 0.08971405, {1.191005}},
        {"outer:lr=0.1,ahead=0.9,warm_up=0", 0.08971405, {1.191005}},
        {"adam:lr=0.1,beta1=0.3,beta2=0.6,eps=0.01,weight_decay=0.1,amsgrad=1,maximize=1",
         1.08883371,
         {-0.0703833202, 0.259369158, 1.444}},
        {"adam:lr=0.1,weight_decay=0.2,decoupled_weight_decay=1",
         0.629601802,
         {0.1191005, 0.00530466833}},
        {"adagrad:lr=0.1,lr_decay=0.2,initial_accumulator_value=0.5", 0.912140733, {5.828125}},
        {"adagrad:weight_decay=0.1,eps=0.01,maximize=1", 1.00717512, {5.01484569}},
        {"adadelta:lr=0.5,rho=0.7,eps=0.01,weight_decay=0.1,maximize=1",
         1.05712878,
         {0.345262639, 0.00534970214}},
        {"adamax:lr=0.1,beta1=0.7,beta2=0.5,eps=0.01,weight_decay=0.1,maximize=1",
         1.22904156,
         {-0.0552407314, 0.196315762}},
        {"rmsprop:alpha=0.8,eps=0.01,weight_decay=0.1,momentum=0.7,centered=1,maximize=1",
         1.05249193,
         {0.389788178, -0.380107201, -0.0774679945}},
        {"rprop:lr=0.1,eta_minus=0.3,eta_plus=1.5,maximize=1", 1.3625, {-0.125, 0.0675}},
        {"rprop:step_size_min=0.007,step_size_max=0.011", 0.9636, {0.125, 0.0084}},
    };
    for (size_t n = 0; n < TW_COUNT(cases); n++) {
        trainee t = start(cases[n].spec);
        for (size_t i = 0; i < TW_COUNT(grads); i++)
            step(&t, grads[i]);
        bool near = fabs(t.weight - cases[n].weight) <= 4e-7;
        for (size_t i = 0; i < TW_MAX_SLOTS; i++)
            near = near && fabs(t.state[i] - cases[n].state[i]) <= 1e-6 * fabs(cases[n].state[i]);
        if (!near)
            fail_msg("%s: got %.9g, state %.9g %.9g %.9g", cases[n].spec, t.weight, t.state[0],
                     t.state[1], t.state[2]);
    }
}

static void the_known_traps_are_avoided(void **state)
{
    (void)state;
    trainee t = start("sgd:lr=0.1,momentum=0.9,dampening=0.5"); /* the first is not dampened */
    assert_near(step(&t, 1), 0.9, 2e-7);
    assert_near(step(&t, 1), 0.76, 2e-7);
    set(&t, "momentum", 0); /* leaves the buffer alone */
    assert_near(step(&t, 1), 0.66, 2e-7);
    assert_near(t.state[0], 1.4, 2e-7);

    t = start("sgd:lr=0.1,dampening=0.5"); /* nor is the first after momentum is switched on */
    step(&t, 1);
    set(&t, "momentum", 0.9);
    assert_near(step(&t, 1), 0.8, 2e-7);

    t = start("sgd:lr=0.1,maximize=true,weight_decay=0.5"); /* decay is not negated */
    assert_near(step(&t, 1), 1.05, 2e-7);

    t = start("adamw:lr=0.1,weight_decay=0.1");
    assert_near(step(&t, 1), 0.89, 2e-7);
    trainee twin = t;
    assert_near(step(&twin, 1), 0.7811, 2e-7);
    assert_near(step(&t, 0), 0.8140942, 2e-7);
    assert_near(step(&t, 1), 0.724153, 2e-7);

    t = start("adam:lr=0.1"); /* the correction is a power of the current beta */
    assert_near(step(&t, 1), 0.9, 2e-7);
    set(&t, "beta1", 0.5);
    assert_near(step(&t, 1), 0.8266667, 2e-7);

    t = start("rprop:lr=0.1"); /* lr only seeds the step size */
    assert_near(step(&t, 1), 0.9, 2e-7);
    set(&t, "lr", 5);
    assert_near(step(&t, 1), 0.78, 2e-7);
    assert_near(step(&t, -1), 0.78, 2e-7);
    assert_near(step(&t, -1), 0.84, 2e-7);
    assert_near(step(&t, NAN), 0.84, 2e-7);

    t = start("rprop:lr=0.1"); /* a product that underflows has no sign */
    step(&t, 1e-30F);
    assert_near(step(&t, 1e-30F), 0.8, 2e-7);
}

static void bias_correction_holds_at_any_count(void **state)
{
    (void)state;
    static const uint64_t counts[] = {7, 1000, 4097, UINT64_C(1) << 40};
    for (size_t n = 0; n < TW_COUNT(counts); n++) {
        trainee t = start("adam:lr=0.1");
        t.count = counts[n] - 1;
        double mean = 0.1 / (1 - pow(0.9, (double)counts[n]));
        double square = 0.001 / (1 - pow(0.999, (double)counts[n]));
        assert_near(step(&t, 1), 1 - 0.1 * mean / sqrt(square), 2e-7);
    }
}

static const char *const extremes[] = {
    "sgd:momentum=0.9,nesterov=1",
    "adam",
    "adamw:amsgrad=1,eps=0",
    "adam:beta2=0.9,eps=0",
    "adagrad:eps=0",
    "adadelta",
    "adadelta:eps=0",
    "adamax:beta2=0.9,eps=0",
    "rmsprop:alpha=0.9,eps=0",
    "rmsprop:centered=1,momentum=0.9",
    "rprop:step_size_min=0",
};

static void check_ordinary(const trainee *t, const char *spec)
{
    if (!isfinite(t->weight))
        fail_msg("%s: the weight is %g after %d steps", spec, t->weight, (int)t->count);
    for (size_t i = 0; i < TW_MAX_SLOTS; i++)
        if (t->state[i] != 0 && !isnormal(t->state[i]))
            fail_msg("%s: state %zu is %g after %d steps", spec, i, t->state[i], (int)t->count);
}

/* 2,000 steps of each gradient, steady or changing sign, then 2,000 of zero. */
static void state_is_never_denormal_or_infinite(void **state)
{
    (void)state;
    static const float grads[] = {0, 1e-25F, 1, 1e18F};
    for (size_t n = 0; n < TW_COUNT(extremes); n++) {
        for (size_t g = 0; g < 2 * TW_COUNT(grads); g++) {
            trainee t = start(extremes[n]);
            for (int i = 0; i < 4000; i++) {
                step(&t, i >= 2000 ? 0 : g % 2 && i % 2 ? -grads[g / 2] : grads[g / 2]);
                check_ordinary(&t, extremes[n]);
            }
        }
    }
}

static void options_are_parsed(void **state)
{
    (void)state;
    trainee t = start(" AdamW : lr = 3e-4, amsgrad=True ,");
    const double want[TW_MAX_OPTIONS] = {3e-4, 0.9, 0.999, 1e-8, 0.01, 1, 0, 1};
    assert_string_equal(t.optimizer->name, "adamw");
    assert_memory_equal(t.options, want, sizeof want);

    size_t count = 0;
    for (; tw_optimizer_at(count); count++) {
        assert_ptr_equal(start(tw_optimizer_at(count)->name).optimizer, tw_optimizer_at(count));
        assert_in_range(tw_optimizer_at(count)->option_count, 1, TW_MAX_OPTIONS);
    }
    assert_int_equal(count, 8);
}

static void bad_options_are_named(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"lion", "unknown optimizer 'lion'; there are sgd, adam, adamw, adagrad,"},
        {"", "unknown optimizer ''"},
        {"adam:betas=0.9", "adam has no option 'betas'; it has lr, beta1, beta2,"},
        {"adam:lr", "expected key=value"},
        {"adam:lr=fast", "adam: lr: "},
        {"adam:lr=1,lr=2", "given twice"},
        {"adam:lr=-1", "adam: lr is -1, expected"},
        {"adam:lr=1e300", "expected a finite number"},
        {"adam:beta2=1", "beta2 is 1, expected at least 0 and below 1"},
        {"adam:amsgrad=2", "amsgrad: '2' is neither"},
        {"rmsprop:alpha=1.5", "alpha is 1.5, expected 0 to 1"},
        {"sgd:nesterov=1", "sgd: nesterov needs a momentum"},
        {"sgd:nesterov=1,momentum=0.9,dampening=0.1", "dampening=0.1"},
        {"rprop:eta_plus=1", "0 < eta_minus < 1 < eta_plus"},
        {"rprop:eta_minus=0", "0 < eta_minus < 1 < eta_plus"},
        {"rprop:step_size_min=60", "step_size_min=60 is above step_size_max=50"},
    };
    tw_error err;
    trainee t;
    for (size_t n = 0; n < TW_COUNT(cases); n++)
        assert_fails(tw_optimizer_parse(cases[n][0], &t.optimizer, t.options, &err), TW_INVALID,
                     cases[n][1]);

    t = start("sgd:lr=0.5");
    assert_fails(tw_optimizer_set(t.optimizer, t.options, "lr", NAN, &err), TW_INVALID, "lr is");
    assert_fails(tw_optimizer_set(t.optimizer, t.options, "maximize", 0.5, &err), TW_INVALID,
                 "0 or 1");
    assert_near(t.options[0], 0.5, 0);
    t.options[1] = INFINITY;
    assert_fails(tw_optimizer_check(t.optimizer, t.options, &err), TW_INVALID, "momentum is");
}

enum { ROOTS = 1 << 19 };

/* Adam's step from these mean squares. It shows the last bit of their roots. */
static void step_from_squares(tw_device *on, uint64_t count, uint32_t first_bits, uint32_t stride,
                              float *weights)
{
    static float grad[ROOTS], means[ROOTS], squares[ROOTS];
    for (uint32_t i = 0; i < ROOTS; i++) {
        weights[i] = 0;
        means[i] = grad[i] = 1;
        squares[i] = tw_bits_float(first_bits + i * stride);
    }
    trainee t = start("adam:lr=1,eps=0");
    tw_step_op op = {
        1, ROOTS, .grad = grad, .grad_scale = 1, .weights = weights, .slots = {means, squares}};
    t.optimizer->prepare(t.options, count, 3, &op.scalars);
    op.scalars.values[ADAM_BETA2] = 1;
    op.scalars.values[ADAM_SQUARE_WEIGHT] = 0;
    on->ops->step(on, &op, 1);
}

static void assert_same_roots(tw_device *fastest, uint64_t count, uint32_t first_bits,
                              uint32_t stride)
{
    static float want[ROOTS], got[ROOTS];
    step_from_squares(device, count, first_bits, stride, want);
    step_from_squares(fastest, count, first_bits, stride, got);
    for (uint32_t i = 0; i < ROOTS; i++)
        if (tw_float_bits(got[i]) != tw_float_bits(want[i]) || !isnormal(want[i]))
            fail_msg("step %d from a square of %a: got %a, expected %a", (int)count,
                     tw_bits_float(first_bits + i * stride), got[i], want[i]);
}

/* The fastest set may not take them from the divider. */
static void adams_roots_have_the_same_bits_for_every_mantissa_and_exponent(void **state)
{
    const tw_kernels *sets[MAX_SETS];
    tw_device *fastest;
    tw_error err;
    size_t set_count = list_sets(sets);
    (void)state;
    assert_ok(tw_device_open_cpu(sets[set_count - 1], 1, &fastest, &err));
    for (uint32_t bits = tw_float_bits(1), count = 1; bits < tw_float_bits(4); bits += ROOTS) {
        assert_same_roots(fastest, count, bits, 1);
        assert_same_roots(fastest, count, count, tw_float_bits(FLT_MAX) / ROOTS);
        count += 1 + count / 8;
    }
    tw_device_close(fastest);
}

static int open_device(void **state)
{
    (void)state;
    const tw_kernels *sets[MAX_SETS];
    list_sets(sets);
    return tw_device_open_cpu(sets[0], 1, &device, NULL) != TW_OK;
}

static int close_device(void **state)
{
    (void)state;
    tw_device_close(device);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_and_options_give_what_torch_gives),
        cmocka_unit_test(the_known_traps_are_avoided),
        cmocka_unit_test(bias_correction_holds_at_any_count),
        cmocka_unit_test(state_is_never_denormal_or_infinite),
        cmocka_unit_test(adams_roots_have_the_same_bits_for_every_mantissa_and_exponent),
        cmocka_unit_test(options_are_parsed),
        cmocka_unit_test(bad_options_are_named),
    };
    return cmocka_run_group_tests(tests, open_device, close_device);
}
