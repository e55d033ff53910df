/* kernels/optimizers/adadelta.h: torch.optim.Adadelta. */
#pragma once
#include "kernels/optimizers/common.h"

enum { ADADELTA_RHO = TW_OWN_VALUE, ADADELTA_WEIGHT, ADADELTA_EPS, ADADELTA_MINUS_LR };

TW_INLINE void adadelta_step(const tw_step_scalars *s, tw_real g, tw_real *w, tw_real *state)
{
    const float *v = s->values;
    g = tw_gradient(s, g, *w);
    state[0] = tw_average_square(state[0], g, v[ADADELTA_RHO], v[ADADELTA_WEIGHT]);
    tw_real delta = tw_sqrt(state[1] + v[ADADELTA_EPS]) / tw_sqrt(state[0] + v[ADADELTA_EPS]) * g;
    state[1] = tw_average_square(state[1], delta, v[ADADELTA_RHO], v[ADADELTA_WEIGHT]);
    *w = tw_fma(delta, tw_value(s, ADADELTA_MINUS_LR), *w);
}

#ifdef TW_DESCRIBE_OPTIMIZERS
static const tw_option adadelta_options[] = {
    {"lr", 1, TW_OPTION_NONNEGATIVE},     {"rho", 0.9, TW_OPTION_UNIT},
    {"eps", 1e-6, TW_OPTION_NONNEGATIVE}, {"weight_decay", 0, TW_OPTION_NONNEGATIVE},
    {"maximize", 0, TW_OPTION_SWITCH},
};

static void adadelta_prepare(const double *o, uint64_t count, uint32_t live, tw_step_scalars *s)
{
    enum { LR, RHO, EPS, WEIGHT_DECAY, MAXIMIZE };
    (void)count;
    (void)live;
    *s = tw_scalars_begin(TW_FORMULA_adadelta, 3, o[MAXIMIZE], o[WEIGHT_DECAY]);
    s->values[ADADELTA_RHO] = (float)o[RHO];
    s->values[ADADELTA_WEIGHT] = (float)(1 - o[RHO]);
    s->values[ADADELTA_EPS] = fmaxf((float)o[EPS], TW_LEAST_SQUARE);
    s->values[ADADELTA_MINUS_LR] = (float)-o[LR];
}

static const tw_optimizer adadelta_optimizers[] = {
    {"adadelta", TW_OPTIONS(adadelta_options), {"square_avg", "acc_delta"}, NULL, adadelta_prepare},
};
#endif
