#include "proto/description.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/dtype.h"
#include "base/text.h"
#include "proto/blocks.h"
#include "proto/features.h"
#include "proto/plan.h"
#include "proto/spread.h"

/* Its step takes about a millisecond. */
static const size_t LEAST_SPREAD_ELEMENTS = 1 << 20;
static const uint64_t LEAST_ADAPTED_ELEMENTS = 256 << 10, LEAST_QUANTIZED_BYTES = 256 << 10;

static tw_status check_name(const char *what, const char *name, size_t max_bytes, tw_error *err)
{
    size_t bytes = strlen(name);
    if (bytes == 0)
        return tw_fail(err, TW_INVALID, "a %s name is empty", what);
    if (bytes > max_bytes)
        return tw_fail(err, TW_INVALID, "%s name '%.40s...' has %zu bytes; the limit is %zu", what,
                       name, bytes, max_bytes);
    if (!tw_text_is_utf8(name))
        return tw_fail(err, TW_INVALID, "%s name '%s' is not UTF-8", what, name);
    return TW_OK;
}

tw_status tw_job_name_check(const char *name, tw_error *err)
{
    return check_name("job", name, TW_MAX_JOB_NAME_BYTES, err);
}

tw_status tw_job_name_read(const char *text, char name[static TW_MAX_JOB_NAME_BYTES + 1],
                           tw_error *err)
{
    size_t bytes = strlen(text);
    while (bytes > 0 && strchr("\r\n", text[bytes - 1]))
        bytes--;
    if (bytes > TW_MAX_JOB_NAME_BYTES || !tw_text_is_utf8(text))
        return tw_job_name_check(text, err);
    memcpy(name, text, bytes);
    name[bytes] = '\0';
    return tw_job_name_check(name, err);
}

bool tw_settings_have_optimizer(const tw_pb_settings *settings)
{
    return strcmp(settings->optimizer, "none") != 0;
}

tw_status tw_settings_check(const tw_pb_settings *settings, tw_error *err)
{
    TW_TRY(tw_features_check(settings, TW_ALL_FEATURES, "version " TW_VERSION, err));
    tw_features needed = tw_features_read(settings->features, settings->n_features);
    if (settings->spread > TW_MAX_SHARD_COUNT)
        return tw_fail(err, TW_INVALID, "spread %u; the limit is %d", settings->spread,
                       TW_MAX_SHARD_COUNT);
    if (settings->spread > 1 && !tw_features_include(needed, TW_FEATURE_SPREAD))
        return tw_fail(err, TW_INVALID, "spread %u, without that feature", settings->spread);
    if (settings->bits != 0 && settings->bits != 2 && settings->bits != 4 && settings->bits != 8)
        return tw_fail(err, TW_INVALID, "%u bits, expected 2, 4 or 8", settings->bits);
    if (settings->local_steps && !tw_features_include(needed, TW_FEATURE_LOCAL_STEPS))
        return tw_fail(err, TW_INVALID, "local steps, without that feature");
    if (settings->bits && !tw_features_include(needed, TW_FEATURE_QUANTIZE))
        return tw_fail(err, TW_INVALID, "%u bits, without the feature quantize", settings->bits);
    if (settings->adaptive &&
        !(tw_features_include(needed, TW_FEATURE_ADAPTIVE) && tw_settings_can_adapt(settings)))
        return tw_fail(err, TW_INVALID, "adaptive ranks, without that feature or what they need");
    if (settings->rank > TW_MAX_RANK)
        return tw_fail(err, TW_INVALID, "rank %u; the limit is %d", settings->rank, TW_MAX_RANK);
    bool is_outer = strcasecmp(settings->optimizer, "outer") == 0;
    if (is_outer && !settings->local_steps)
        return tw_fail(err, TW_INVALID, "the optimizer 'outer' is for local steps");
    if (settings->local_steps && (settings->dense_reply || settings->batched ||
                                  !(is_outer || strcmp(settings->optimizer, "sgd") == 0)))
        return tw_fail(err, TW_INVALID,
                       "local steps take 'outer' or 'sgd' as their outer optimizer, and neither "
                       "dense replies nor batched compression");
    if (settings->dense_reply && !tw_settings_have_optimizer(settings))
        return tw_fail(err, TW_INVALID, "a job with no optimizer has no parameters to reply with");
    return TW_OK;
}

static tw_status check_shape(const tw_pb_tensor *tensor, tw_error *err)
{
    if (tensor->n_shape > TW_MAX_DIMS)
        return tw_fail(err, TW_INVALID, "%zu dimensions; the limit is %d", tensor->n_shape,
                       TW_MAX_DIMS);
    uint64_t count = 1;
    for (size_t i = 0; i < tensor->n_shape; i++)
        if (__builtin_mul_overflow(count, tw_max(tensor->shape[i], 1), &count) ||
            count > TW_MAX_TENSOR_ELEMENTS)
            return tw_fail(err, TW_INVALID, "more elements than the limit of %" PRIu64,
                           TW_MAX_TENSOR_ELEMENTS);
    return TW_OK;
}

static tw_status check_role(const tw_pb_tensor *tensor, tw_error *err)
{
    if (tensor->flags & ~(uint32_t)(TW_TENSOR_BUFFER | TW_TENSOR_UNCOMPRESSED))
        return tw_fail(err, TW_INVALID, "unknown flags 0x%x", tensor->flags);
    if (tensor->dtype >= TW_DTYPE_COUNT)
        return tw_fail(err, TW_INVALID, "unknown type %u", tensor->dtype);
    if (!(tensor->flags & TW_TENSOR_BUFFER) && tensor->dtype > TW_F16)
        return tw_fail(err, TW_INVALID, "a parameter must be F32, BF16 or F16, not %s",
                       tw_dtype_name(tensor->dtype));
    if (tensor->group >= TW_MAX_GROUPS)
        return tw_fail(err, TW_INVALID, "group %u; the limit is %d groups", tensor->group,
                       TW_MAX_GROUPS);
    return TW_OK;
}

static tw_status check_aliases(const tw_pb_tensor *tensor, tw_error *err)
{
    if (tensor->n_aliases > TW_MAX_ALIASES)
        return tw_fail(err, TW_INVALID, "%zu aliases; the limit is %d", tensor->n_aliases,
                       TW_MAX_ALIASES);
    for (size_t i = 0; i < tensor->n_aliases; i++) {
        const char *alias = tensor->aliases ? tensor->aliases[i] : NULL;
        TW_TRY(check_name("tensor", alias ? alias : "", TW_MAX_TENSOR_NAME_BYTES, err));
    }
    return TW_OK;
}

tw_status tw_tensor_check(const tw_pb_tensor *tensor, tw_error *err)
{
    TW_TRY(check_name("tensor", tensor->name, TW_MAX_TENSOR_NAME_BYTES, err));
    if (check_shape(tensor, err) != TW_OK || check_role(tensor, err) != TW_OK ||
        check_aliases(tensor, err) != TW_OK)
        return tw_wrap(err, TW_INVALID, "tensor %s", tensor->name);
    return TW_OK;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static tw_status check_names_differ(const tw_pb_description *source, tw_error *err)
{
    const char **names = calloc(source->n_tensors + 1, sizeof *names);
    if (!names)
        return tw_no_memory(err);
    for (size_t i = 0; i < source->n_tensors; i++)
        names[i] = source->tensors[i]->name;
    qsort(names, source->n_tensors, sizeof *names, compare_names);

    tw_status status = TW_OK;
    for (size_t i = 1; i < source->n_tensors && status == TW_OK; i++)
        if (strcmp(names[i - 1], names[i]) == 0)
            status = tw_fail(err, TW_INVALID, "two tensors are named %s", names[i]);
    free(names);
    return status;
}

static tw_status check_source(const tw_pb_description *source, tw_error *err)
{
    TW_TRY(tw_settings_check(source->settings, err));
    if (source->shard_count < 1 || source->shard_count > TW_MAX_SHARD_COUNT)
        return tw_fail(err, TW_INVALID, "%u shards, expected 1 to %d", source->shard_count,
                       TW_MAX_SHARD_COUNT);
    if (source->n_tensors > TW_MAX_TENSORS)
        return tw_fail(err, TW_EXHAUSTED, "%zu tensors; the limit is %d", source->n_tensors,
                       TW_MAX_TENSORS);
    for (size_t i = 0; i < source->n_tensors; i++) {
        TW_TRY(tw_tensor_check(source->tensors[i], err));
        if (i > 0 && source->tensors[i]->turn < source->tensors[i - 1]->turn)
            return tw_fail(err, TW_INVALID, "tensor %s is out of order", source->tensors[i]->name);
    }
    return check_names_differ(source, err);
}

static tw_status derive(tw_description *self, const tw_pb_description *source, tw_error *err)
{
    /* Any message that holds a description will do as the owner of the copy. */
    tw_pb_joined holder = TW_INIT(JOINED);
    holder.description = (tw_pb_description *)source;
    TW_TRY(tw_message_create(TW_KIND(JOINED), &holder, NULL, &self->message, err));

    self->source = self->message.head->joined->description;
    self->settings = self->source->settings;
    self->tensors = self->source->tensors;
    self->tensor_count = self->source->n_tensors;
    self->shard_count = self->source->shard_count;
    self->wire = tw_settings_wire(self->settings);
    self->has_optimizer = tw_settings_have_optimizer(self->settings);
    for (size_t i = 0; i < self->tensor_count; i++)
        if (!(self->tensors[i]->flags & TW_TENSOR_BUFFER))
            self->group_count = (uint32_t)tw_max(self->group_count, self->tensors[i]->group + 1);

    TW_TRY(tw_blocks_cut(self, err));
    return tw_plans_make(self, err);
}

tw_status tw_description_create(const tw_pb_description *source, tw_description **description,
                                tw_error *err)
{
    TW_TRY(check_source(source, err));
    tw_description *self = calloc(1, sizeof *self);
    if (!self)
        return tw_no_memory(err);
    tw_status status = derive(self, source, err);
    if (status != TW_OK) {
        tw_description_destroy(self);
        return status;
    }
    *description = self;
    return TW_OK;
}

tw_status tw_description_grow(const tw_description *old, const tw_pb_intent *intent, uint64_t turn,
                              tw_description **grown, tw_error *err)
{
    tw_pb_description source = TW_INIT(DESCRIPTION);
    if (old) {
        source = *old->source;
    } else if (intent->founding) {
        source.settings = intent->founding->settings;
        source.shard_count = (uint32_t)intent->founding->n_server_ids;
    } else {
        return tw_fail(err, TW_INVALID, "the first turn must create the job");
    }
    for (size_t i = 0; i < intent->n_tensors; i++)
        if (intent->tensors[i]->turn != turn)
            return tw_fail(err, TW_INVALID, "tensor %s names turn %" PRIu64 ", expected %" PRIu64,
                           intent->tensors[i]->name, intent->tensors[i]->turn, turn);

    size_t old_count = source.n_tensors;
    source.n_tensors += intent->n_tensors;
    source.tensors = calloc(source.n_tensors + 1, sizeof(tw_pb_tensor *));
    if (!source.tensors)
        return tw_no_memory(err);
    for (size_t i = 0; i < source.n_tensors; i++)
        source.tensors[i] = i < old_count ? old->tensors[i] : intent->tensors[i - old_count];
    tw_status status = tw_description_create(&source, grown, err);
    free(source.tensors);
    return status;
}

static tw_status describe_founding(const tw_pb_intent *intent, bool adaptive,
                                   tw_description **whole, tw_error *err)
{
    tw_pb_settings settings = *intent->founding->settings;
    settings.adaptive = adaptive;
    tw_settings_list_features(&settings);
    tw_pb_description source = TW_INIT(DESCRIPTION);
    source.settings = &settings;
    source.tensors = intent->tensors;
    source.n_tensors = intent->n_tensors;
    source.shard_count = 1;
    return tw_description_create(&source, whole, err);
}

tw_status tw_founding_gains_by_adapting(const tw_pb_intent *intent, bool *gains, tw_error *err)
{
    tw_description *whole;
    TW_TRY(describe_founding(intent, true, &whole, err));
    uint64_t quantized_bytes = 0;
    *gains = false;
    for (size_t id = 0; id < whole->block_count; id++) {
        const tw_block *block = &whole->blocks[id];
        *gains |= block->rank > whole->settings->rank &&
                  tw_block_elements(block) >= LEAST_ADAPTED_ELEMENTS;
        quantized_bytes += block->bits && !whole->settings->bits ? block->weight_bytes : 0;
    }
    *gains |= quantized_bytes >= LEAST_QUANTIZED_BYTES;
    tw_description_destroy(whole);
    return TW_OK;
}

tw_status tw_founding_gains_by_spread(const tw_pb_intent *intent, bool *gains, tw_error *err)
{
    tw_description *whole;
    TW_TRY(describe_founding(intent, false, &whole, err));

    tw_splits splits;
    uint64_t bins[TW_DEFAULT_SPREAD] = {0};
    tw_status status = tw_spread_plan(whole, 0, bins, TW_DEFAULT_SPREAD, &splits, err);
    *gains = status == TW_OK && splits.count > 0 &&
             tw_block_elements(&whole->blocks[splits.all[0].block]) >= LEAST_SPREAD_ELEMENTS;
    tw_description_destroy(whole);
    return status;
}

void tw_description_destroy(tw_description *description)
{
    if (!description)
        return;
    tw_plans_free(description);
    free(description->spans);
    free(description->blocks);
    free(description->extents);
    tw_message_release(&description->message);
    free(description);
}

tw_pb_description tw_description_before(const tw_description *description, uint64_t turn)
{
    tw_pb_description view = *description->source;
    while (view.n_tensors > 0 && view.tensors[view.n_tensors - 1]->turn >= turn)
        view.n_tensors--;
    return view;
}
