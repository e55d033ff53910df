/* tests/kernels/conform_matrix.c: the conformance cases for passes over matrices. */
#include <math.h>
#include <string.h>

#include "tests/kernels/rig.h"

typedef struct {
    uint32_t rows, cols, rank;
} shape;

/* Around the edges of vectors and register tiles, then big enough to be cut into tasks: tall, wide,
 * of high rank, and both. The last two are only for passes that expand. */
static const shape shapes[] = {
    {1, 1, 1},     {2, 3, 2},      {5, 17, 3},    {16, 64, 4},   {17, 65, 5},
    {7, 100, 16},  {48, 256, 8},   {33, 31, 17},  {67, 130, 32}, {100, 9, 1},
    {35, 200, 16}, {301, 523, 4},  {15001, 9, 2}, {5, 33003, 4}, {9, 700, 128},
    {1030, 8, 17}, {34, 2052, 17}, {19, 83, 129}, {6, 401, 256},
};
enum { EXPAND_SHAPES = TW_COUNT(shapes), SHAPES = EXPAND_SHAPES - 2 };
static const tw_dtype types[] = {TW_F32, TW_BF16, TW_F16};

typedef struct {
    array *p, *q, *error, *grad;
    tw_matrix_op op;
} block;

static block add_block(rig *r, shape s, tw_dtype grad_type)
{
    size_t count = (size_t)s.rows * s.cols;
    block b;
    b.p = rig_factor(r, s.rows, s.rank);
    b.q = rig_factor(r, s.cols, s.rank);
    b.error = rig_array(r, TW_F32, count);
    b.grad = rig_array(r, grad_type, count);
    b.op =
        (tw_matrix_op){s.rows,          s.cols,         s.rank,    b.p->device,       b.q->device,
                       b.error->device, b.grad->device, grad_type, .grad_scale = 0.7F};
    return b;
}

typedef void matrix_fn(tw_device *device, const tw_matrix_op *ops, size_t count);

static void run_blocks(rig *r, matrix_fn *fn, const block *blocks, size_t count)
{
    tw_matrix_op ops[2 * EXPAND_SHAPES];
    for (size_t n = 0; n < count; n++)
        ops[n] = blocks[n].op;
    rig_upload(r);
    fn(r->device, ops, count);
    rig_download(r);
}

static void name_block(rig *r, const block *b)
{
    rig_context(r, "%u x %u at rank %u, %s", b->op.rows, b->op.cols, b->op.rank,
                tw_dtype_name(b->op.grad_type));
}

/* A dot product in float64, and how far fp32 may be from it in any order of addition. */
typedef struct {
    double value, tolerance;
} estimate;

static estimate dot(const float *a, size_t a_step, const float *b, size_t b_step, size_t count)
{
    double sum = 0;
    double size = 0;
    for (size_t i = 0; i < count; i++) {
        double term = (double)a[i * a_step] * b[i * b_step];
        sum += term;
        size += fabs(term);
    }
    return (estimate){sum, 1e-6 * size};
}

static estimate product_at(const block *b, size_t at)
{
    return dot((float *)b->p->before + at / b->op.cols, b->p->stride,
               (float *)b->q->before + at % b->op.cols, b->q->stride, b->op.rank);
}

/* Each shape with an fp32 gradient, and once more with another type or none. */
static void add_varied_blocks(rig *r, block *blocks, size_t shape_count)
{
    for (size_t n = 0; n < shape_count; n++) {
        blocks[n] = add_block(r, shapes[n], TW_F32);
        block *b = &blocks[shape_count + n];
        *b = add_block(r, shapes[n], types[1 + n % 2]);
        if (n % 5 == 2)
            b->op.grad = NULL;
    }
}

/* Turns the host's copy of the error into M, and returns it. */
static const float *form_m(const block *b)
{
    float *m = b->error->before;
    for (size_t i = 0; b->op.grad && i < b->error->count; i++)
        m[i] = fmaf((float)rig_get(b->grad->before, b->grad->type, i), b->op.grad_scale, m[i]);
    return m;
}

void conform_project(rig *r)
{
    block blocks[2 * SHAPES];
    add_varied_blocks(r, blocks, SHAPES);
    run_blocks(r, r->ops->project, blocks, TW_COUNT(blocks));

    for (const block *b = blocks; b < blocks + TW_COUNT(blocks); b++) {
        name_block(r, b);
        rig_matches(r, "q", b->q);
        rig_matches(r, "error", b->error);
        rig_matches(r, "grad", b->grad);
        const float *m = form_m(b);
        for (size_t k = 0; k < b->op.rank; k++) {
            const float *q = (float *)b->q->before + k * b->q->stride;
            for (size_t i = 0; i < b->op.rows; i++) {
                estimate want = dot(m + i * b->op.cols, 1, q, 1, b->op.cols);
                size_t at = k * b->p->stride + i;
                rig_near(r, "p", at, rig_get(b->p->after, TW_F32, at), want.value, want.tolerance);
            }
        }
    }
}

void conform_backproject(rig *r)
{
    block blocks[2 * SHAPES];
    add_varied_blocks(r, blocks, SHAPES);
    run_blocks(r, r->ops->backproject, blocks, TW_COUNT(blocks));

    for (const block *b = blocks; b < blocks + TW_COUNT(blocks); b++) {
        name_block(r, b);
        rig_matches(r, "p", b->p);
        rig_matches(r, "error", b->error);
        rig_matches(r, "grad", b->grad);
        const float *m = form_m(b);
        for (size_t k = 0; k < b->op.rank; k++) {
            const float *p = (float *)b->p->before + k * b->p->stride;
            for (size_t j = 0; j < b->op.cols; j++) {
                estimate want = dot(m + j, b->op.cols, p, 1, b->op.rows);
                size_t at = k * b->q->stride + j;
                rig_near(r, "q", at, rig_get(b->q->after, TW_F32, at), want.value, want.tolerance);
            }
        }
    }
}

void conform_subtract(rig *r)
{
    block blocks[2 * EXPAND_SHAPES];
    add_varied_blocks(r, blocks, EXPAND_SHAPES);
    run_blocks(r, r->ops->subtract, blocks, TW_COUNT(blocks));

    for (const block *b = blocks; b < blocks + TW_COUNT(blocks); b++) {
        name_block(r, b);
        rig_matches(r, "p", b->p);
        rig_matches(r, "q", b->q);
        rig_matches(r, "grad", b->grad);
        const float *m = form_m(b);
        for (size_t i = 0; i < b->error->count; i++) {
            estimate product = product_at(b, i);
            rig_near(r, "error", i, rig_get(b->error->after, TW_F32, i), m[i] - product.value,
                     product.tolerance + 1e-6);
        }
    }
}

void conform_expand(rig *r)
{
    static const double rounding[] = {[TW_F32] = 1e-7, [TW_BF16] = 0x1p-8, [TW_F16] = 0x1p-11};
    block blocks[EXPAND_SHAPES];
    for (size_t n = 0; n < EXPAND_SHAPES; n++)
        blocks[n] = add_block(r, shapes[n], types[n % 2 ? 0 : n / 2 % 3]);
    run_blocks(r, r->ops->expand, blocks, EXPAND_SHAPES);

    for (const block *b = blocks; b < blocks + EXPAND_SHAPES; b++) {
        name_block(r, b);
        for (size_t i = 0; i < b->grad->count; i++) {
            estimate product = product_at(b, i);
            double want = product.value * b->op.grad_scale;
            rig_near(r, "grad", i, rig_get(b->grad->after, b->grad->type, i), want,
                     product.tolerance + fabs(want) * rounding[b->grad->type] + 0x1p-25);
        }
        tw_matrix_op on_host = b->op;
        on_host.p = b->p->before;
        on_host.q = b->q->before;
        on_host.grad = b->grad->before;
        r->reference->ops->expand(r->reference, &on_host, 1);
        rig_matches(r, "grad", b->grad);
    }
}

/* Every formula and every branch in them. The first is checked against float64 too; the rest are
 * held to the reference set, which tests/kernels/test_optimizers.c checks. */
static const char *const optimizers[] = {
    "sgd:lr=0.1",
    "sgd:momentum=0.9,dampening=0.3,weight_decay=0.1,maximize=1",
    "sgd:momentum=0.9,nesterov=1",
    "outer:warm_up=4",
    "adam:weight_decay=0.1,amsgrad=1,beta1=0.3",
    "adamw",
    "adamw:amsgrad=1",
    "adagrad:lr_decay=0.1,initial_accumulator_value=0.5",
    "adadelta:weight_decay=0.1",
    "adamax:maximize=1",
    "rmsprop",
    "rmsprop:centered=1,alpha=0.4",
    "rmsprop:centered=1,momentum=0.5",
    "rprop:step_size_max=0.011",
};

typedef struct {
    const char *spec;
    block b; /* the error serves as the weights, and the gradient as their rounding */
    array *slots[TW_MAX_SLOTS], *dense;
    tw_step_op op, on_host;
} stepper;

static stepper add_stepper(rig *r, shape s, const char *spec, tw_dtype rounded)
{
    stepper t = {.spec = spec, .b = add_block(r, s, rounded)};
    size_t count = t.b.error->count;
    t.dense = rig_array(r, TW_F32, s.rank ? 0 : count);
    /* A few gradients are zero, too small to square, or huge. */
    static const float odd[] = {0, 1e-20F, 1e-40F, 1e18F};
    for (size_t i = 0; spec != optimizers[0] && i < tw_min(t.dense->count, TW_COUNT(odd)); i++)
        rig_set(t.dense->before, TW_F32, i, odd[i]);

    t.op = (tw_step_op){s.rows, s.cols, s.rank, .grad = s.rank ? NULL : t.dense->before,
                        .rounded_type = rounded};
    t.on_host = t.op;
    t.op.p = t.b.p->device;
    t.on_host.p = t.b.p->before;
    t.op.q = t.b.q->device;
    t.on_host.q = t.b.q->before;
    t.op.weights = t.b.error->device;
    t.on_host.weights = t.b.error->before;
    if (rounded != TW_F32) {
        t.op.rounded = t.b.grad->device;
        t.on_host.rounded = t.b.grad->before;
    }
    for (size_t i = 0; i < TW_MAX_SLOTS; i++) {
        t.slots[i] = rig_array(r, TW_F32, count);
        memset(t.slots[i]->before, 0, t.slots[i]->bytes);
    }
    return t;
}

static void prepare_stepper(rig *r, stepper *t, uint64_t count, float grad_scale)
{
    const tw_optimizer *optimizer;
    double options[TW_MAX_OPTIONS];
    tw_error err;
    if (tw_optimizer_parse(t->spec, &optimizer, options, &err) != TW_OK) {
        rig_fail(r, "%s", err.message);
        return;
    }
    optimizer->prepare(options, count, t->op.scalars.slots, &t->op.scalars);
    t->on_host.scalars = t->op.scalars;
    t->on_host.grad_scale = t->op.grad_scale = grad_scale;
    for (size_t i = 0; i < TW_MAX_SLOTS; i++) {
        bool used = t->op.scalars.slots >> i & 1;
        t->op.slots[i] = used ? t->slots[i]->device : NULL;
        t->on_host.slots[i] = used ? t->slots[i]->before : NULL;
    }
}

static void check_plain_sgd(rig *r, const stepper *t, double rate)
{
    const block *b = &t->b;
    for (size_t i = 0; i < b->error->count; i++) {
        estimate g =
            b->op.rank ? product_at(b, i) : (estimate){rig_get(t->dense->before, TW_F32, i), 0};
        double got = rig_get(b->error->after, TW_F32, i);
        rig_near(r, "weights", i, got, rig_get(b->error->before, TW_F32, i) - rate * g.value,
                 g.tolerance + 1e-6);
        if (t->op.rounded)
            rig_near(r, "rounded", i, rig_get(b->grad->after, b->grad->type, i), got,
                     fabs(got) * 0x1p-8 + 1e-7);
    }
}

void conform_step(rig *r)
{
    /* Each optimizer on three small shapes, then each shape with some optimizer. */
    static const shape small[] = {{9, 83, 5}, {11, 47, 0}, {4, 128, 16}};
    static const float grad_scales[] = {1, 0.4F, -0.7F};
    enum { KINDS = TW_COUNT(optimizers), SMALL = KINDS * 3, OPS = SMALL + EXPAND_SHAPES + 1 };
    stepper steppers[OPS];
    for (size_t n = 0; n < OPS; n++) {
        shape s = n < SMALL     ? small[n / KINDS]
                  : n + 1 < OPS ? shapes[n - SMALL]
                                : (shape){1, 140001, 0};
        steppers[n] = add_stepper(r, s, optimizers[n < SMALL ? n % KINDS : n % 2 * 4],
                                  types[(n + n / KINDS) % 3]);
    }
    rig_upload(r);
    tw_step_op ops[TW_COUNT(grad_scales)][OPS], on_host[TW_COUNT(grad_scales)][OPS];
    for (size_t step = 0; step < TW_COUNT(grad_scales); step++) {
        for (size_t n = 0; n < OPS; n++) {
            prepare_stepper(r, &steppers[n], step + 1, grad_scales[step]);
            ops[step][n] = steppers[n].op;
            on_host[step][n] = steppers[n].on_host;
        }
        r->ops->step(r->device, ops[step], OPS);
    }
    rig_download(r);

    for (size_t n = 0; n < OPS; n++) {
        const stepper *t = &steppers[n];
        rig_context(r, "%s, %u x %u at rank %u", t->spec, t->op.rows, t->op.cols, t->op.rank);
        if (t->spec == optimizers[0])
            check_plain_sgd(r, t, 0.1 * (grad_scales[0] + grad_scales[1] + grad_scales[2]));
        for (size_t step = 0; step < TW_COUNT(grad_scales); step++)
            r->reference->ops->step(r->reference, &on_host[step][n], 1);
        rig_matches(r, "weights", t->b.error);
        rig_matches(r, "rounded", t->b.grad);
        for (size_t i = 0; i < TW_MAX_SLOTS; i++)
            rig_matches(r, "state", t->slots[i]);
    }
}

/* A step of the reference set from the same arrays gives what the forecast must be. */
static void check_forecast(rig *r, stepper *t, const tw_forecast_op *op, const array *grad,
                           const array *kept)
{
    rig_context(r, "%s, %zu %s", t->spec, op->count, tw_dtype_name(op->type));
    rig_matches(r, "grad", grad);
    rig_matches(r, "weights", t->b.error);
    for (size_t i = 0; i < TW_MAX_SLOTS; i++)
        rig_matches(r, "state", t->slots[i]);
    rig_same_bytes(r, "the kept gradient", kept->after, grad->before, grad->bytes);

    r->reference->ops->step(r->reference, &t->on_host, 1);
    const array *want = op->type == TW_F32 ? t->b.error : t->b.grad;
    for (size_t i = 0; i < op->count; i++)
        rig_near(r, "out", i, rig_get(t->b.grad->after, op->type, i),
                 rig_get(want->before, op->type, i), 0);
}

void conform_forecast(rig *r)
{
    /* Each optimizer in each type, at lengths around a vector, a block of threads and a task. */
    static const uint32_t counts[] = {517, 1, 16, 4096, 47, 2049, 0, 1000};
    enum { KINDS = TW_COUNT(optimizers), SMALL = KINDS * 6, OPS = SMALL + 3 };
    stepper steppers[OPS];
    array *grads[OPS], *kept[OPS];
    tw_forecast_op ops[OPS];
    for (size_t n = 0; n < OPS; n++) {
        uint32_t count = n >= SMALL      ? 140001
                         : n < SMALL / 2 ? counts[0]
                                         : counts[n % TW_COUNT(counts)];
        tw_dtype type = types[n % 3];
        stepper *t = &steppers[n];
        *t = add_stepper(r, (shape){1, count, 0}, optimizers[n < SMALL ? n % KINDS : 4], type);
        /* One step beforehand leaves a state that is not zero. */
        prepare_stepper(r, t, 1, 1);
        r->reference->ops->step(r->reference, &t->on_host, 1);
        prepare_stepper(r, t, 2, n % 2 ? 1 : -0.7F);

        grads[n] = rig_array(r, type, count);
        kept[n] = rig_array(r, type, count);
        if (count > 1) /* a NaN whose bits a conversion would change */
            memset((char *)grads[n]->before + tw_dtype_bytes(type), 0xff, tw_dtype_bytes(type));
        for (size_t i = 0; i < count; i++)
            rig_set(t->dense->before, TW_F32, i, (float)rig_get(grads[n]->before, type, i));
        ops[n] = (tw_forecast_op){
            count,           type,          grads[n]->device,         t->op.grad_scale,
            kept[n]->device, t->op.weights, .out = t->b.grad->device, .scalars = t->op.scalars};
        for (size_t i = 0; i < TW_MAX_SLOTS; i++)
            ops[n].slots[i] = t->op.slots[i];
    }
    rig_upload(r);
    r->ops->forecast(r->device, ops, OPS);
    rig_download(r);
    for (size_t n = 0; n < OPS; n++)
        check_forecast(r, &steppers[n], &ops[n], grads[n], kept[n]);
}

static void compress(rig *r, const tw_matrix_op *ops, size_t count)
{
    r->ops->project(r->device, ops, count);
    r->ops->backproject(r->device, ops, count);
    r->ops->subtract(r->device, ops, count);
}

static void check_same_results(rig *r, const block *got, const block *want)
{
    rig_same_bytes(r, "p", got->p->after, want->p->after, want->p->bytes);
    rig_same_bytes(r, "q", got->q->after, want->q->after, want->q->bytes);
    rig_same_bytes(r, "error", got->error->after, want->error->after, want->error->bytes);
}

/* The passes give the bits that they give when M is stored as the error beforehand. */
void conform_corrected(rig *r)
{
    static const shape few[] = {{17, 65, 3}, {35, 200, 16}, {19, 132, 17}};
    for (size_t n = 0; n < TW_COUNT(few) * TW_COUNT(types); n++) {
        shape s = few[n / TW_COUNT(types)];
        block formed = add_block(r, s, types[n % TW_COUNT(types)]);
        block stored = add_block(r, s, formed.grad->type);
        memcpy(stored.q->before, formed.q->before, formed.q->bytes);
        memcpy(stored.error->before, formed.error->before, formed.error->bytes);
        memcpy(stored.grad->before, formed.grad->before, formed.grad->bytes);
        form_m(&stored);
        stored.op.grad = NULL;

        rig_upload(r);
        compress(r, (tw_matrix_op[]){formed.op, stored.op}, 2);
        rig_download(r);
        name_block(r, &formed);
        check_same_results(r, &formed, &stored);
    }
}

/* A block gives the same bits alone as in a long list, and an empty list does nothing. */
void conform_lists(rig *r)
{
    enum { TINY = 1100, OPS = TINY + 2 };
    static const shape twins = {37, 150, 6};
    block alone = add_block(r, twins, TW_F32);
    block listed = add_block(r, twins, TW_F32);
    block large = add_block(r, shapes[11], TW_F32);
    memcpy(listed.q->before, alone.q->before, alone.q->bytes);
    memcpy(listed.error->before, alone.error->before, alone.error->bytes);
    memcpy(listed.grad->before, alone.grad->before, alone.grad->bytes);

    /* Each tiny block is 1 x 1, and has one cache line of each of these. */
    block tiny;
    tiny.p = rig_factor(r, 1, TINY);
    tiny.q = rig_factor(r, 1, TINY);
    tiny.error = rig_factor(r, 1, TINY);
    tw_matrix_op ops[OPS] = {[0] = large.op, [OPS - 1] = listed.op};
    for (size_t n = 0; n < TINY; n++) {
        size_t at = n * tiny.p->stride;
        ops[n + 1] = (tw_matrix_op){1,
                                    1,
                                    1,
                                    (float *)tiny.p->device + at,
                                    (float *)tiny.q->device + at,
                                    .error = (float *)tiny.error->device + at};
    }
    rig_upload(r);
    compress(r, ops, 0);
    compress(r, &alone.op, 1);
    compress(r, ops, OPS);
    rig_download(r);

    rig_context(r, "in a list of %d", OPS);
    check_same_results(r, &listed, &alone);
    for (size_t at = 0; at < tiny.p->count; at += tiny.p->stride) {
        double error = rig_get(tiny.error->before, TW_F32, at);
        double p = error * rig_get(tiny.q->before, TW_F32, at);
        rig_near(r, "error", at, rig_get(tiny.error->after, TW_F32, at), error - p * error * p,
                 1e-6);
    }
}
