/* kernels/optimizer.h: the table of optimizers. Each is a pure step over one block. */
#pragma once
#include "kernels/optimizers/types.h"

/* The table, row by row; NULL past its end. */
const tw_optimizer *tw_optimizer_at(size_t index);

/* Also finds "outer", which is for sites. The error lists the names of the table. */
tw_status tw_optimizer_find(const char *name, const tw_optimizer **optimizer, tw_error *err);

/* Reads "adamw:lr=1e-3,amsgrad=true". Options left out get their defaults. */
tw_status tw_optimizer_parse(const char *text, const tw_optimizer **optimizer,
                             double options[TW_MAX_OPTIONS], tw_error *err);

/* Sets one option by name, checking only its own range. */
tw_status tw_optimizer_set(const tw_optimizer *optimizer, double *options, const char *name,
                           double value, tw_error *err);

tw_status tw_optimizer_get(const tw_optimizer *optimizer, const double *options, const char *name,
                           double *value, tw_error *err);

/* Checks every range, and that the options go together. */
tw_status tw_optimizer_check(const tw_optimizer *optimizer, const double *options, tw_error *err);
