#include "replica/intent.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/dtype.h"
#include "base/text.h"
#include "kernels/optimizer.h"

/* ---- One intent ---- */

static tw_status check_founding(const tw_pb_founding *founding, tw_error *err)
{
    const tw_optimizer *optimizer;
    if (founding->n_server_ids < 1 || founding->n_server_ids > TW_MAX_SHARD_COUNT)
        return tw_fail(err, TW_INVALID, "%zu servers, expected 1 to %d", founding->n_server_ids,
                       TW_MAX_SHARD_COUNT);
    if (strcmp(founding->settings->optimizer, "none") != 0)
        TW_TRY(tw_optimizer_find(founding->settings->optimizer, &optimizer, err));
    return tw_settings_check(founding->settings, err);
}

static tw_status check_options(const tw_description *description, const tw_pb_intent *intent,
                               tw_error *err)
{
    size_t want = description->has_optimizer ? description->group_count : 0;
    if (!isfinite(intent->max_grad_norm) || intent->max_grad_norm < 0)
        return tw_fail(err, TW_INVALID, "max_grad_norm is %g", intent->max_grad_norm);
    if (intent->n_groups != want)
        return tw_fail(err, TW_INVALID, "got options for %zu groups, expected %zu",
                       intent->n_groups, want);
    if (want == 0)
        return TW_OK;

    const tw_optimizer *optimizer;
    TW_TRY(tw_optimizer_find(description->settings->optimizer, &optimizer, err));
    for (size_t group = 0; group < want; group++) {
        const tw_pb_options *options = intent->groups[group];
        if (options->n_values != optimizer->option_count)
            return tw_fail(err, TW_INVALID, "group %zu has %zu options, expected %zu", group,
                           options->n_values, optimizer->option_count);
        if (tw_optimizer_check(optimizer, options->values, err) != TW_OK)
            return tw_wrap(err, TW_INVALID, "group %zu", group);
    }
    return TW_OK;
}

tw_status tw_intent_check(const tw_description *description, uint64_t step,
                          const tw_pb_intent *intent, tw_error *err)
{
    size_t tensor_count = description ? description->tensor_count : 0;
    bool founds = intent->op == TW_OP(DESCRIBE) && intent->founding;
    if ((uint32_t)intent->op > TW_OP(UPLOAD))
        return tw_fail(err, TW_INVALID, "unknown call %d", intent->op);
    if (founds == (description != NULL))
        return tw_fail(err, TW_INVALID, "the first call, and only that, must create the job");
    if (intent->step != step && !(intent->op == TW_OP(UPLOAD) && intent->restores_step))
        return tw_fail(err, TW_MISMATCH,
                       "a call for step %" PRIu64 " reached a job at step %" PRIu64, intent->step,
                       step);
    if (intent->step > INT64_MAX)
        return tw_fail(err, TW_INVALID, "step %" PRIu64 " is past the limit of 2^63", intent->step);
    if (intent->tensor_count != tensor_count)
        return tw_fail(err, TW_MISMATCH, "a call for %u tensors reached a job that has %zu",
                       intent->tensor_count, tensor_count);
    if (founds)
        return check_founding(intent->founding, err);
    return intent->op == TW_OP(STEP) ? check_options(description, intent, err) : TW_OK;
}

/* ---- Two intents ---- */

TW_PRINTF(4)
static bool note(tw_difference *out, const char *a, const char *b, const char *subject, ...)
{
    va_list args;
    va_start(args, subject);
    vsnprintf(out->subject, sizeof out->subject, subject, args);
    va_end(args);
    snprintf(out->values[0], sizeof out->values[0], "%s", a);
    snprintf(out->values[1], sizeof out->values[1], "%s", b);
    return true;
}

static bool numbers_differ(tw_difference *out, const char *subject, double a, double b)
{
    return a != b && note(out, tw_text_number(a).text, tw_text_number(b).text, "%s", subject);
}

static bool switches_differ(tw_difference *out, const char *subject, bool a, bool b, const char *on,
                            const char *off)
{
    return a != b && note(out, a ? on : off, b ? on : off, "%s", subject);
}

static bool spreads_differ(const tw_pb_settings *a, const tw_pb_settings *b, tw_difference *out)
{
    return numbers_differ(out, "the compression's spread", (double)tw_max(a->spread, 1),
                          (double)tw_max(b->spread, 1));
}

static const char *compression_of(const tw_pb_settings *settings)
{
    if (settings->rank)
        return "powersgd";
    return settings->bits ? "quantize" : "none";
}

static bool settings_differ(const tw_pb_settings *a, const tw_pb_settings *b, tw_difference *out)
{
    if (switches_differ(out, "the kind of job", a->local_steps, b->local_steps, "local steps",
                        "an exchange in every step"))
        return true;
    if (strcmp(a->optimizer, b->optimizer) != 0)
        return note(out, a->optimizer, b->optimizer, "the optimizer");
    if (strcmp(compression_of(a), compression_of(b)) != 0)
        return note(out, compression_of(a), compression_of(b), "the compression");
    return switches_differ(out, "the reply", a->dense_reply, b->dense_reply, "dense", "factors") ||
           numbers_differ(out, a->rank ? "the compression's small_bits" : "the compression's bits",
                          a->bits, b->bits) ||
           numbers_differ(out, "the compression's rank", a->rank, b->rank) ||
           switches_differ(out, "the compression's wire", a->fp32_wire, b->fp32_wire, "fp32",
                           "int8") ||
           numbers_differ(out, "the compression's start_step", (double)a->start_step,
                          (double)b->start_step) ||
           switches_differ(out, "the compression's error_feedback", a->error_feedback,
                           b->error_feedback, "true", "false") ||
           switches_differ(out, "the compression's warm_start", a->warm_start, b->warm_start,
                           "true", "false") ||
           switches_differ(out, "the compression's dither", a->dither, b->dither, "true",
                           "false") ||
           switches_differ(out, "the compression's batched", a->batched, b->batched, "true",
                           "false") ||
           switches_differ(out, "the compression's one_round", a->one_round, b->one_round, "true",
                           "false");
}

typedef struct {
    char text[200];
} words;

static words shape_of(const tw_pb_tensor *tensor)
{
    words out = {"["};
    for (size_t i = 0; i < tensor->n_shape && i <= TW_MAX_DIMS; i++)
        tw_text_append(out.text, sizeof out.text, "%s%" PRIu64, i ? ", " : "", tensor->shape[i]);
    tw_text_append(out.text, sizeof out.text, "]");
    return out;
}

static const char *type_of(const tw_pb_tensor *tensor)
{
    return tensor->dtype < TW_DTYPE_COUNT ? tw_dtype_name(tensor->dtype) : "an unknown type";
}

static const char *role_of(const tw_pb_tensor *tensor)
{
    if (tensor->flags & TW_TENSOR_BUFFER)
        return "a buffer";
    return tensor->flags ? "a parameter excluded from compression" : "a parameter";
}

static bool tensor_differs(size_t index, const tw_pb_tensor *a, const tw_pb_tensor *b,
                           tw_difference *out)
{
    if (strcmp(a->name, b->name) != 0)
        return note(out, a->name, b->name, "the name of tensor %zu", index);
    if (a->n_shape != b->n_shape ||
        (a->n_shape && memcmp(a->shape, b->shape, a->n_shape * sizeof *a->shape) != 0))
        return note(out, shape_of(a).text, shape_of(b).text, "the shape of %s", a->name);
    if (a->dtype != b->dtype)
        return note(out, type_of(a), type_of(b), "the type of %s", a->name);
    if (a->flags != b->flags)
        return note(out, role_of(a), role_of(b), "the role of %s", a->name);
    return a->group != b->group && note(out, tw_text_number(a->group).text,
                                        tw_text_number(b->group).text, "the group of %s", a->name);
}

static bool tensors_differ(size_t first, tw_pb_tensor *const *a, tw_pb_tensor *const *b,
                           size_t count, tw_difference *out)
{
    for (size_t i = 0; i < count; i++)
        if (tensor_differs(first + i, a[i], b[i], out))
            return true;
    return false;
}

static bool additions_differ(const tw_description *description, const tw_pb_intent *a,
                             const tw_pb_intent *b, tw_difference *out)
{
    size_t shared = tw_min(a->n_tensors, b->n_tensors);
    if (tensors_differ(a->tensor_count, a->tensors, b->tensors, shared, out))
        return true;
    const tw_pb_settings *settings = description ? description->settings : a->founding->settings;
    bool marks_count = settings->embeddings && (settings->batched || settings->one_round) &&
                       (description || b->founding->settings->embeddings);
    for (size_t i = 0; marks_count && i < shared; i++)
        if (switches_differ(out, a->tensors[i]->name, a->tensors[i]->is_embedding,
                            b->tensors[i]->is_embedding, "an embedding", "no embedding"))
            return true;
    return a->n_tensors != b->n_tensors &&
           note(out, a->n_tensors > shared ? a->tensors[shared]->name : "none",
                b->n_tensors > shared ? b->tensors[shared]->name : "none", "tensor %zu",
                a->tensor_count + shared);
}

static bool takes_spread(const tw_pb_settings *open, const tw_pb_settings *chosen)
{
    return open->spread == 0 && open->may_spread && chosen->spread == TW_DEFAULT_SPREAD;
}

static bool foundings_differ(const tw_pb_founding *a, const tw_pb_founding *b, tw_difference *out)
{
    if (numbers_differ(out, "the world size", a->world_size, b->world_size))
        return true;
    if (a->n_server_ids != b->n_server_ids ||
        (a->n_server_ids > 0 &&
         memcmp(a->server_ids, b->server_ids, a->n_server_ids * sizeof *a->server_ids) != 0))
        return note(out, a->servers, b->servers, "the servers and their order");
    /* A founder that leaves the spread open may meet the choice of another shard, passed on. */
    bool yields = takes_spread(a->settings, b->settings) || takes_spread(b->settings, a->settings);
    return settings_differ(a->settings, b->settings, out) ||
           (!yields && spreads_differ(a->settings, b->settings, out));
}

static bool options_differ(const tw_description *description, const tw_pb_intent *a,
                           const tw_pb_intent *b, tw_difference *out)
{
    for (size_t group = 0; group < a->n_groups; group++) {
        for (size_t i = 0; i < a->groups[group]->n_values; i++) {
            double x = a->groups[group]->values[i], y = b->groups[group]->values[i];
            const tw_optimizer *optimizer;
            if (x != y &&
                tw_optimizer_find(description->settings->optimizer, &optimizer, NULL) == TW_OK)
                return note(out, tw_text_number(x).text, tw_text_number(y).text,
                            "%s of group %zu at step %" PRIu64 "%s", optimizer->options[i].name,
                            group, a->step,
                            description->settings->local_steps ? " (the outer step and sync_steps)"
                                                               : "");
        }
    }
    return numbers_differ(out, "max_grad_norm", a->max_grad_norm, b->max_grad_norm) ||
           switches_differ(out, "the schedule (every and sync_steps)", a->on_quorum, b->on_quorum,
                           "automatic", "fixed") ||
           numbers_differ(out, "the number of fragments, which every and delay decide",
                          a->fragment_count, b->fragment_count);
}

static const char *call_of(const tw_pb_intent *intent)
{
    if (intent->op == TW_OP(STEP))
        return "a step";
    if (intent->op == TW_OP(UPLOAD))
        return "an upload";
    return intent->op == TW_OP(DESCRIBE) ? "new tensors" : "an unknown call";
}

bool tw_intents_differ(const tw_description *description, const tw_pb_intent *a,
                       const tw_pb_intent *b, tw_difference *difference)
{
    if (a->op != b->op)
        return note(difference, call_of(a), call_of(b), "the next call");
    if (a->op == TW_OP(STEP))
        return options_differ(description, a, b, difference);
    if (a->op == TW_OP(DESCRIBE))
        return (!description && foundings_differ(a->founding, b->founding, difference)) ||
               additions_differ(description, a, b, difference);
    return numbers_differ(difference, "the first block to upload", a->first_block,
                          b->first_block) ||
           (a->restores_step && b->restores_step &&
            numbers_differ(difference, "the step of their checkpoints", (double)a->step,
                           (double)b->step));
}

bool tw_descriptions_differ(const tw_pb_description *a, const tw_pb_description *b,
                            tw_difference *difference)
{
    return numbers_differ(difference, "the number of servers", a->shard_count, b->shard_count) ||
           settings_differ(a->settings, b->settings, difference) ||
           (a->settings->adaptive && !b->settings->adaptive && !b->settings->may_adapt &&
            note(difference, "the default", tw_text_number(b->settings->rank).text,
                 "the compression's rank")) ||
           (b->settings->spread && spreads_differ(a->settings, b->settings, difference)) ||
           tensors_differ(0, a->tensors, b->tensors, tw_min(a->n_tensors, b->n_tensors),
                          difference);
}

tw_status tw_ranks_disagree(const tw_difference *difference, uint32_t rank_a, uint32_t rank_b,
                            tw_error *err)
{
    return tw_fail(err, TW_MISMATCH, "workers disagree on %s: rank %u has %s, rank %u has %s",
                   difference->subject, rank_a, difference->values[0], rank_b,
                   difference->values[1]);
}

tw_status tw_job_disagrees(const tw_difference *difference, uint32_t rank, tw_error *err)
{
    return tw_fail(err, TW_MISMATCH,
                   "rank %u disagrees with the job on %s: the job has %s, rank %u has %s", rank,
                   difference->subject, difference->values[0], rank, difference->values[1]);
}

tw_status tw_samples_disagree(uint32_t rank_with, uint32_t rank_without, uint64_t step,
                              tw_error *err)
{
    return tw_fail(err, TW_MISMATCH,
                   "in step %" PRIu64 " rank %u says how many samples its gradient stands for, and "
                   "rank %u does not: give the count on all workers, or on none",
                   step, rank_with, rank_without);
}
