/* kernels/optimizers/sgd.h: torch.optim.SGD, and the outer step of sites. */
#pragma once
#include "kernels/optimizers/common.h"

enum { SGD_LOOKS_AHEAD = TW_OWN_FLAG };
enum { SGD_MINUS_LR = TW_OWN_VALUE, SGD_MOMENTUM, SGD_WEIGHT, SGD_AHEAD };

TW_INLINE void sgd_step(const tw_step_scalars *s, tw_real g, tw_real *w, tw_real *state)
{
    g = tw_gradient(s, g, *w);
    if (s->slots) {
        tw_real momentum = tw_value(s, SGD_MOMENTUM);
        state[0] = tw_flush(tw_fma(g, tw_value(s, SGD_WEIGHT), state[0] * momentum));
        g = s->flags & SGD_LOOKS_AHEAD ? tw_fma(state[0], tw_value(s, SGD_AHEAD), g) : state[0];
    }
    *w = tw_fma(g, tw_value(s, SGD_MINUS_LR), *w);
}

#ifdef TW_DESCRIBE_OPTIMIZERS
static const tw_option sgd_options[] = {
    {"lr", 1e-3, TW_OPTION_NONNEGATIVE}, {"momentum", 0, TW_OPTION_NONNEGATIVE},
    {"dampening", 0, TW_OPTION_UNIT},    {"weight_decay", 0, TW_OPTION_NONNEGATIVE},
    {"nesterov", 0, TW_OPTION_SWITCH},   {"maximize", 0, TW_OPTION_SWITCH},
};

static tw_status sgd_check(const double *o, tw_error *err)
{
    enum { MOMENTUM = 1, DAMPENING, NESTEROV = 4 };
    if (o[NESTEROV] != 0 && (o[MOMENTUM] == 0 || o[DAMPENING] != 0))
        return tw_fail(err, TW_INVALID,
                       "nesterov needs a momentum and no dampening, got momentum=%s, dampening=%s",
                       tw_text_number(o[MOMENTUM]).text, tw_text_number(o[DAMPENING]).text);
    return TW_OK;
}

static void sgd_prepare(const double *o, uint64_t count, uint32_t live, tw_step_scalars *s)
{
    enum { LR, MOMENTUM, DAMPENING, WEIGHT_DECAY, NESTEROV, MAXIMIZE };
    (void)count;
    *s = tw_scalars_begin(TW_FORMULA_sgd, o[MOMENTUM] != 0, o[MAXIMIZE], o[WEIGHT_DECAY]);
    s->flags |= o[NESTEROV] != 0 ? SGD_LOOKS_AHEAD : 0;
    s->values[SGD_MINUS_LR] = (float)-o[LR];
    s->values[SGD_MOMENTUM] = s->values[SGD_AHEAD] = (float)o[MOMENTUM];
    /* The first gradient enters the buffer undampened. */
    s->values[SGD_WEIGHT] = live & 1 ? (float)(1 - o[DAMPENING]) : 1;
}

static const tw_optimizer sgd_optimizers[] = {
    {"sgd", TW_OPTIONS(sgd_options), {"momentum_buffer"}, sgd_check, sgd_prepare},
};

/* The whole mean movement, and a little of a long momentum. Nesterov's step ties the two together,
 * so with a long momentum it overshoots. The momentum grows from zero over the `warm_up` steps
 * after `start`, since a run's first movements are large and soon out of date. */
static const tw_option outer_options[] = {
    {"lr", 1, TW_OPTION_NONNEGATIVE},       {"momentum", 0.9, TW_OPTION_FRACTION},
    {"ahead", 0.15, TW_OPTION_NONNEGATIVE}, {"warm_up", 60, TW_OPTION_NONNEGATIVE},
    {"start", 0, TW_OPTION_NONNEGATIVE},
};

static void outer_prepare(const double *o, uint64_t count, uint32_t live, tw_step_scalars *s)
{
    enum { LR, MOMENTUM, AHEAD, WARM_UP, START };
    (void)live;
    double age = fmax((double)count - o[START], 0);
    *s = tw_scalars_begin(TW_FORMULA_sgd, o[MOMENTUM] != 0, 0, 0);
    s->flags |= SGD_LOOKS_AHEAD;
    s->values[SGD_MINUS_LR] = (float)-o[LR];
    s->values[SGD_MOMENTUM] =
        (float)(age < o[WARM_UP] ? o[MOMENTUM] * age / o[WARM_UP] : o[MOMENTUM]);
    s->values[SGD_WEIGHT] = 1;
    s->values[SGD_AHEAD] = (float)o[AHEAD];
}

/* Only sites may use it, so it is not in the table. */
static const tw_optimizer outer_optimizer = {
    "outer", TW_OPTIONS(outer_options), {"momentum_buffer"}, NULL, outer_prepare};
#endif
