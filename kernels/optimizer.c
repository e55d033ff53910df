#include "kernels/optimizer.h"

#include <strings.h>

#include "base/spec.h"

#define TW_DESCRIBE_OPTIMIZERS
#include "kernels/optimizers/table.h"

const tw_optimizer *tw_optimizer_at(size_t index)
{
#define ROW(name) {name##_optimizers, TW_COUNT(name##_optimizers)},
    static const struct {
        const tw_optimizer *optimizers;
        size_t count;
    } rows[] = {TW_EACH_FORMULA(ROW)};

    for (size_t i = 0; i < TW_COUNT(rows); index -= rows[i++].count)
        if (index < rows[i].count)
            return &rows[i].optimizers[index];
    return NULL;
}

tw_status tw_optimizer_find(const char *name, const tw_optimizer **optimizer, tw_error *err)
{
    if (strcasecmp(outer_optimizer.name, name) == 0) {
        *optimizer = &outer_optimizer;
        return TW_OK;
    }
    for (size_t i = 0; tw_optimizer_at(i); i++) {
        if (strcasecmp(tw_optimizer_at(i)->name, name) == 0) {
            *optimizer = tw_optimizer_at(i);
            return TW_OK;
        }
    }
    char names[256] = "";
    for (size_t i = 0; tw_optimizer_at(i); i++)
        tw_text_append(names, sizeof names, "%s%s", i ? ", " : "", tw_optimizer_at(i)->name);
    return tw_fail(err, TW_INVALID, "unknown optimizer '%s'; there are %s", name, names);
}

static tw_status find_option(const tw_optimizer *optimizer, const char *name, size_t *index,
                             tw_error *err)
{
    for (*index = 0; *index < optimizer->option_count; ++*index)
        if (strcmp(optimizer->options[*index].name, name) == 0)
            return TW_OK;
    char names[256] = "";
    for (size_t i = 0; i < optimizer->option_count; i++)
        tw_text_append(names, sizeof names, "%s%s", i ? ", " : "", optimizer->options[i].name);
    return tw_fail(err, TW_INVALID, "%s has no option '%s'; it has %s", optimizer->name, name,
                   names);
}

static tw_status check_range(const tw_optimizer *optimizer, size_t index, double value,
                             tw_error *err)
{
    const struct {
        bool holds;
        const char *expected;
    } ranges[] = {
        [TW_OPTION_SWITCH] = {value == 0 || value == 1, "0 or 1"},
        [TW_OPTION_NONNEGATIVE] = {value >= 0 && value <= FLT_MAX, "a finite number of at least 0"},
        [TW_OPTION_FRACTION] = {value >= 0 && value < 1, "at least 0 and below 1"},
        [TW_OPTION_UNIT] = {value >= 0 && value <= 1, "0 to 1"},
    };
    const tw_option *option = &optimizer->options[index];
    if (ranges[option->range].holds)
        return TW_OK;
    return tw_fail(err, TW_INVALID, "%s: %s is %s, expected %s", optimizer->name, option->name,
                   tw_text_number(value).text, ranges[option->range].expected);
}

tw_status tw_optimizer_set(const tw_optimizer *optimizer, double *options, const char *name,
                           double value, tw_error *err)
{
    size_t index;
    TW_TRY(find_option(optimizer, name, &index, err));
    TW_TRY(check_range(optimizer, index, value, err));
    options[index] = value;
    return TW_OK;
}

tw_status tw_optimizer_get(const tw_optimizer *optimizer, const double *options, const char *name,
                           double *value, tw_error *err)
{
    size_t index;
    TW_TRY(find_option(optimizer, name, &index, err));
    *value = options[index];
    return TW_OK;
}

tw_status tw_optimizer_check(const tw_optimizer *optimizer, const double *options, tw_error *err)
{
    for (size_t i = 0; i < optimizer->option_count; i++)
        TW_TRY(check_range(optimizer, i, options[i], err));
    if (optimizer->check && optimizer->check(options, err) != TW_OK)
        return tw_wrap(err, TW_INVALID, "%s", optimizer->name);
    return TW_OK;
}

static tw_status parse_value(const tw_option *option, const char *text, double *value,
                             tw_error *err)
{
    if (option->range != TW_OPTION_SWITCH)
        return tw_text_to_double(text, value, err);
    bool on;
    TW_TRY(tw_spec_switch(text, &on, err));
    *value = on;
    return TW_OK;
}

tw_status tw_optimizer_parse(const char *text, const tw_optimizer **optimizer,
                             double options[TW_MAX_OPTIONS], tw_error *err)
{
    tw_spec spec;
    TW_TRY(tw_spec_parse(&spec, text, err));
    TW_TRY(tw_optimizer_find(spec.name, optimizer, err));
    const tw_optimizer *found = *optimizer;
    for (size_t i = 0; i < TW_MAX_OPTIONS; i++)
        options[i] = i < found->option_count ? found->options[i].initial : 0;

    for (size_t i = 0; i < spec.count; i++) {
        size_t index;
        TW_TRY(find_option(found, spec.pairs[i].key, &index, err));
        if (parse_value(&found->options[index], spec.pairs[i].value, &options[index], err) != TW_OK)
            return tw_wrap(err, TW_INVALID, "%s: %s", found->name, spec.pairs[i].key);
    }
    return tw_optimizer_check(found, options, err);
}
