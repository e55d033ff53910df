/* kernels/optimizers/table.h: every formula, for a back end to compile.
 *
 * Row `name` is the file name.h, which defines
 *
 *     TW_INLINE void name_step(const tw_step_scalars *s, tw_real g, tw_real *w, tw_real *state);
 *
 * For each element, a back end loads the weight and each state[i] that s->slots names (the others
 * of the TW_MAX_SLOTS are zero), calls the function that s->formula picks with the scaled
 * gradient, and stores the same ones back. As C, C++ or CUDA, tw_real is float; kernels/scalar.h
 * says how a SIMD back end replaces it. */
#pragma once

/* Their order is part of the wire protocol and of stored state: only ever append. */
#define TW_EACH_FORMULA(row)                                                                       \
    row(sgd) row(adam) row(adagrad) row(adadelta) row(adamax) row(rmsprop) row(rprop)

#define TW_FORMULA_NUMBER(name) TW_FORMULA_##name,
enum { TW_EACH_FORMULA(TW_FORMULA_NUMBER) TW_FORMULA_COUNT };

#include "kernels/optimizers/adadelta.h"
#include "kernels/optimizers/adagrad.h"
#include "kernels/optimizers/adam.h"
#include "kernels/optimizers/adamax.h"
#include "kernels/optimizers/rmsprop.h"
#include "kernels/optimizers/rprop.h"
#include "kernels/optimizers/sgd.h"
