/* kernels/optimizers/rmsprop.h: torch.optim.RMSprop. */
#pragma once
#include "kernels/optimizers/common.h"

enum {
    RMSPROP_ALPHA = TW_OWN_VALUE,
    RMSPROP_WEIGHT,
    RMSPROP_EPS,
    RMSPROP_MOMENTUM,
    RMSPROP_MINUS_LR,
};

TW_INLINE void rmsprop_step(const tw_step_scalars *s, tw_real g, tw_real *w, tw_real *state)
{
    const float *v = s->values;
    g = tw_gradient(s, g, *w);
    state[0] = tw_average_square(state[0], g, v[RMSPROP_ALPHA], v[RMSPROP_WEIGHT]);
    tw_real variance = state[0];
    if (s->slots & 4) { /* centered: rounding can take the difference below zero */
        state[2] = tw_average(state[2], g, v[RMSPROP_WEIGHT]);
        variance = tw_larger(tw_splat(0), tw_fma(-state[2], state[2], variance));
    }
    tw_real divisor = tw_sqrt(variance) + v[RMSPROP_EPS];
    if (s->slots & 2) { /* momentum */
        state[1] = tw_flush(state[1] * v[RMSPROP_MOMENTUM] + g / divisor);
        *w = tw_fma(state[1], tw_value(s, RMSPROP_MINUS_LR), *w);
    } else {
        *w = *w + g * v[RMSPROP_MINUS_LR] / divisor;
    }
}

#ifdef TW_DESCRIBE_OPTIMIZERS
static const tw_option rmsprop_options[] = {
    {"lr", 1e-2, TW_OPTION_NONNEGATIVE},    {"alpha", 0.99, TW_OPTION_UNIT},
    {"eps", 1e-8, TW_OPTION_NONNEGATIVE},   {"weight_decay", 0, TW_OPTION_NONNEGATIVE},
    {"momentum", 0, TW_OPTION_NONNEGATIVE}, {"centered", 0, TW_OPTION_SWITCH},
    {"maximize", 0, TW_OPTION_SWITCH},
};

static void rmsprop_prepare(const double *o, uint64_t count, uint32_t live, tw_step_scalars *s)
{
    enum { LR, ALPHA, EPS, WEIGHT_DECAY, MOMENTUM, CENTERED, MAXIMIZE };
    (void)count;
    (void)live;
    uint32_t slots = 1 | (o[MOMENTUM] != 0 ? 2 : 0) | (o[CENTERED] != 0 ? 4 : 0);
    *s = tw_scalars_begin(TW_FORMULA_rmsprop, slots, o[MAXIMIZE], o[WEIGHT_DECAY]);
    s->values[RMSPROP_ALPHA] = (float)o[ALPHA];
    s->values[RMSPROP_WEIGHT] = (float)(1 - o[ALPHA]);
    s->values[RMSPROP_EPS] = tw_root_eps(o[EPS]);
    s->values[RMSPROP_MOMENTUM] = (float)o[MOMENTUM];
    s->values[RMSPROP_MINUS_LR] = (float)-o[LR];
}

static const tw_optimizer rmsprop_optimizers[] = {
    {"rmsprop",
     TW_OPTIONS(rmsprop_options),
     {"square_avg", "momentum_buffer", "grad_avg"},
     NULL,
     rmsprop_prepare},
};
#endif
