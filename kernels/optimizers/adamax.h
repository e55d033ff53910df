/* kernels/optimizers/adamax.h: torch.optim.Adamax. */
#pragma once
#include "kernels/optimizers/common.h"

enum { ADAMAX_MEAN_WEIGHT = TW_OWN_VALUE, ADAMAX_BETA2, ADAMAX_EPS, ADAMAX_MINUS_RATE };

TW_INLINE void adamax_step(const tw_step_scalars *s, tw_real g, tw_real *w, tw_real *state)
{
    const float *v = s->values;
    g = tw_gradient(s, g, *w);
    state[0] = tw_average(state[0], g, v[ADAMAX_MEAN_WEIGHT]);
    state[1] = tw_larger(state[1] * v[ADAMAX_BETA2], tw_abs(g) + v[ADAMAX_EPS]);
    *w = *w + state[0] * v[ADAMAX_MINUS_RATE] / state[1];
}

#ifdef TW_DESCRIBE_OPTIMIZERS
static const tw_option adamax_options[] = {
    {"lr", 2e-3, TW_OPTION_NONNEGATIVE},        {"beta1", 0.9, TW_OPTION_FRACTION},
    {"beta2", 0.999, TW_OPTION_FRACTION},       {"eps", 1e-8, TW_OPTION_NONNEGATIVE},
    {"weight_decay", 0, TW_OPTION_NONNEGATIVE}, {"maximize", 0, TW_OPTION_SWITCH},
};

static void adamax_prepare(const double *o, uint64_t count, uint32_t live, tw_step_scalars *s)
{
    enum { LR, BETA1, BETA2, EPS, WEIGHT_DECAY, MAXIMIZE };
    (void)live;
    *s = tw_scalars_begin(TW_FORMULA_adamax, 3, o[MAXIMIZE], o[WEIGHT_DECAY]);
    s->values[ADAMAX_MEAN_WEIGHT] = (float)(1 - o[BETA1]);
    s->values[ADAMAX_BETA2] = (float)o[BETA2];
    s->values[ADAMAX_EPS] = tw_root_eps(o[EPS]);
    s->values[ADAMAX_MINUS_RATE] = (float)(-o[LR] / tw_bias_correction(o[BETA1], count));
}

static const tw_optimizer adamax_optimizers[] = {
    {"adamax", TW_OPTIONS(adamax_options), {"exp_avg", "exp_inf"}, NULL, adamax_prepare},
};
#endif
