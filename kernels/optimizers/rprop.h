/* kernels/optimizers/rprop.h: torch.optim.Rprop. */
#pragma once
#include "kernels/optimizers/common.h"

enum { RPROP_SEED = TW_OWN_VALUE, RPROP_SHRINK, RPROP_GROW, RPROP_LEAST, RPROP_MOST };

TW_INLINE void rprop_step(const tw_step_scalars *s, tw_real g, tw_real *w, tw_real *state)
{
    tw_real zero = tw_splat(0);
    g = tw_gradient(s, g, *w);
    tw_real agreement = g * state[0];
    tw_real change = tw_if_less(zero, agreement, tw_value(s, RPROP_GROW), tw_splat(1));
    change = tw_if_less(agreement, zero, tw_value(s, RPROP_SHRINK), change);
    tw_real size = (state[1] + s->values[RPROP_SEED]) * change;
    size = tw_smaller(tw_value(s, RPROP_MOST), tw_larger(tw_value(s, RPROP_LEAST), size));

    /* After a change of sign the weight rests for one step. */
    g = tw_if_less(agreement, zero, zero, g);
    *w = *w - tw_if_less(zero, g, size, tw_if_less(g, zero, -size, zero));
    state[0] = g;
    state[1] = size;
}

#ifdef TW_DESCRIBE_OPTIMIZERS
static const tw_option rprop_options[] = {
    {"lr", 1e-2, TW_OPTION_NONNEGATIVE},          {"eta_minus", 0.5, TW_OPTION_FRACTION},
    {"eta_plus", 1.2, TW_OPTION_NONNEGATIVE},     {"step_size_min", 1e-6, TW_OPTION_NONNEGATIVE},
    {"step_size_max", 50, TW_OPTION_NONNEGATIVE}, {"maximize", 0, TW_OPTION_SWITCH},
};

static tw_status rprop_check(const double *o, tw_error *err)
{
    enum { ETA_MINUS = 1, ETA_PLUS, LEAST, MOST };
    if (o[ETA_MINUS] == 0 || o[ETA_PLUS] <= 1)
        return tw_fail(err, TW_INVALID, "expected 0 < eta_minus < 1 < eta_plus, got %s and %s",
                       tw_text_number(o[ETA_MINUS]).text, tw_text_number(o[ETA_PLUS]).text);
    if (o[LEAST] > o[MOST])
        return tw_fail(err, TW_INVALID, "step_size_min=%s is above step_size_max=%s",
                       tw_text_number(o[LEAST]).text, tw_text_number(o[MOST]).text);
    return TW_OK;
}

static void rprop_prepare(const double *o, uint64_t count, uint32_t live, tw_step_scalars *s)
{
    enum { LR, ETA_MINUS, ETA_PLUS, LEAST, MOST, MAXIMIZE };
    (void)count;
    *s = tw_scalars_begin(TW_FORMULA_rprop, 3, o[MAXIMIZE], 0);
    s->values[RPROP_SEED] = live & 2 ? 0 : (float)o[LR];
    s->values[RPROP_SHRINK] = (float)o[ETA_MINUS];
    s->values[RPROP_GROW] = (float)o[ETA_PLUS];
    /* With a least size of 0, a shrinking one would stall in the denormals. */
    s->values[RPROP_LEAST] = fmaxf((float)o[LEAST], TW_LEAST_MOMENT);
    s->values[RPROP_MOST] = (float)o[MOST];
}

static const tw_optimizer rprop_optimizers[] = {
    {"rprop", TW_OPTIONS(rprop_options), {"prev", "step_size"}, rprop_check, rprop_prepare},
};
#endif
