/* kernels/optimizers/adagrad.h: torch.optim.Adagrad. */
#pragma once
#include "kernels/optimizers/common.h"

enum { ADAGRAD_SEED = TW_OWN_VALUE, ADAGRAD_EPS, ADAGRAD_MINUS_RATE };

TW_INLINE void adagrad_step(const tw_step_scalars *s, tw_real g, tw_real *w, tw_real *state)
{
    const float *v = s->values;
    g = tw_gradient(s, g, *w);
    state[0] = tw_average_square(state[0] + v[ADAGRAD_SEED], g, 1, 1);
    *w = *w + g * v[ADAGRAD_MINUS_RATE] / (tw_sqrt(state[0]) + v[ADAGRAD_EPS]);
}

#ifdef TW_DESCRIBE_OPTIMIZERS
static const tw_option adagrad_options[] = {
    {"lr", 1e-2, TW_OPTION_NONNEGATIVE},
    {"lr_decay", 0, TW_OPTION_NONNEGATIVE},
    {"weight_decay", 0, TW_OPTION_NONNEGATIVE},
    {"initial_accumulator_value", 0, TW_OPTION_NONNEGATIVE},
    {"eps", 1e-10, TW_OPTION_NONNEGATIVE},
    {"maximize", 0, TW_OPTION_SWITCH},
};

static void adagrad_prepare(const double *o, uint64_t count, uint32_t live, tw_step_scalars *s)
{
    enum { LR, LR_DECAY, WEIGHT_DECAY, INITIAL, EPS, MAXIMIZE };
    *s = tw_scalars_begin(TW_FORMULA_adagrad, 1, o[MAXIMIZE], o[WEIGHT_DECAY]);
    s->values[ADAGRAD_SEED] = live & 1 ? 0 : (float)o[INITIAL];
    s->values[ADAGRAD_EPS] = tw_root_eps(o[EPS]);
    s->values[ADAGRAD_MINUS_RATE] = (float)(-o[LR] / (1 + (double)(count - 1) * o[LR_DECAY]));
}

static const tw_optimizer adagrad_optimizers[] = {
    {"adagrad", TW_OPTIONS(adagrad_options), {"sum"}, NULL, adagrad_prepare},
};
#endif
