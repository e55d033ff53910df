#include "worker/config.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/spec.h"
#include "base/system.h"
#include "base/text.h"
#include "base/thread_pool.h"
#include "proto/description.h"
#include "proto/features.h"
#include "worker/node/node.h"

enum {
    DEFAULT_RANK = 16,
    DEFAULT_BITS = 4,
    DEFAULT_GRACE_S = 10,
    DEFAULT_TIMEOUT_S = 600,
    DEFAULT_SYNC_STEPS = 100
};

/* ---- Compression ---- */

static tw_status set_bits(tw_pb_settings *settings, const char *text, tw_error *err)
{
    uint64_t bits;
    if (tw_text_to_count(text, 2, 8, &bits, NULL) != TW_OK || (bits & (bits - 1)) != 0)
        return tw_fail(err, TW_INVALID, "'%s' is not 2, 4 or 8", text);
    settings->bits = (uint32_t)bits;
    return TW_OK;
}

static tw_status set_powersgd_option(tw_pb_settings *settings, const char *key, const char *text,
                                     tw_error *err)
{
    const struct {
        const char *key;
        protobuf_c_boolean *value;
    } switches[] = {
        {"error_feedback", &settings->error_feedback},
        {"warm_start", &settings->warm_start},
        {"dither", &settings->dither},
        {"batched", &settings->batched},
        {"one_round", &settings->one_round},
    };
    for (size_t i = 0; i < TW_COUNT(switches); i++) {
        bool value;
        if (strcmp(key, switches[i].key) != 0)
            continue;
        TW_TRY(tw_spec_switch(text, &value, err));
        *switches[i].value = value;
        return TW_OK;
    }
    if (strcmp(key, "start_step") == 0)
        return tw_text_to_count(text, 0, INT64_MAX, &settings->start_step, err);
    if (strcmp(key, "rank") == 0) {
        uint64_t rank;
        TW_TRY(tw_text_to_count(text, 1, TW_MAX_RANK, &rank, err));
        settings->rank = (uint32_t)rank;
        settings->may_adapt = false;
        return TW_OK;
    }
    if (strcmp(key, "spread") == 0) {
        uint64_t spread;
        TW_TRY(tw_text_to_count(text, 0, TW_MAX_SHARD_COUNT, &spread, err));
        tw_settings_set_spread(settings, (uint32_t)spread);
        return TW_OK;
    }
    if (strcmp(key, "small_bits") == 0)
        return strcmp(text, "0") == 0 ? TW_OK : set_bits(settings, text, err);
    if (strcmp(key, "wire") == 0) {
        settings->fp32_wire = strcmp(text, "fp32") == 0;
        if (!settings->fp32_wire && strcmp(text, "int8") != 0)
            return tw_fail(err, TW_INVALID, "'%s' is neither int8 nor fp32", text);
        return TW_OK;
    }
    return tw_fail(err, TW_INVALID,
                   "no such option; there are rank, wire, start_step, error_feedback, warm_start, "
                   "dither, batched, one_round, spread and small_bits");
}

static tw_status set_quantize_option(tw_pb_settings *settings, const char *key, const char *text,
                                     tw_error *err)
{
    if (strcmp(key, "bits") == 0)
        return set_bits(settings, text, err);
    if (strcmp(key, "start_step") == 0 || strcmp(key, "error_feedback") == 0)
        return set_powersgd_option(settings, key, text, err);
    return tw_fail(err, TW_INVALID,
                   "no such option; there are bits, start_step and error_feedback");
}

tw_status tw_compression_parse(const char *text, tw_pb_settings *settings, tw_error *err)
{
    tw_spec spec;
    TW_TRY(tw_spec_parse(&spec, text, err));
    if (strcmp(spec.name, "none") == 0)
        return spec.count ? tw_fail(err, TW_INVALID, "none takes no options") : TW_OK;
    bool quantizes = strcmp(spec.name, "quantize") == 0;
    if (!quantizes && strcmp(spec.name, "powersgd") != 0)
        return tw_fail(err, TW_INVALID, "'%s' is neither powersgd nor none nor quantize",
                       spec.name);

    settings->rank = quantizes ? 0 : DEFAULT_RANK;
    settings->bits = quantizes ? DEFAULT_BITS : 0;
    settings->warm_start = settings->dither = settings->may_adapt = !quantizes;
    settings->error_feedback = true;
    for (size_t i = 0; i < spec.count; i++)
        if ((quantizes ? set_quantize_option : set_powersgd_option)(
                settings, spec.pairs[i].key, spec.pairs[i].value, err) != TW_OK)
            return tw_wrap(err, TW_INVALID, "%s", spec.pairs[i].key);
    tw_settings_list_features(settings);
    return TW_OK;
}

static uint64_t sync_steps_of(const tw_options *options)
{
    if (options->sync_steps != 0)
        return options->sync_steps < 0 ? 0 : (uint64_t)options->sync_steps;
    /* On a slow link, a site's step in lockstep costs as much as a dozen others. */
    return options->local_steps == TW_AUTO_STEPS ? 0 : DEFAULT_SYNC_STEPS;
}

static tw_status resolve_training(tw_config *config, const tw_options *options, tw_error *err)
{
    tw_pb_settings *settings = &config->settings;
    /* The steps in lockstep do not count towards the outer step's warm-up. */
    char outer[40];
    snprintf(outer, sizeof outer, "outer:start=%" PRIu64, sync_steps_of(options));
    const char *optimizer = options->optimizer     ? options->optimizer
                            : options->local_steps ? outer
                                                   : "adamw";
    const char *compression = options->compression   ? options->compression
                              : options->local_steps ? "quantize"
                                                     : "powersgd";
    const char *reply = options->reply ? options->reply : "factors";

    settings->optimizer = "none";
    if (strcmp(optimizer, "none") != 0) {
        TW_TRY(tw_optimizer_parse(optimizer, &config->optimizer, config->initial_options, err));
        settings->optimizer = (char *)config->optimizer->name;
    }
    if (tw_compression_parse(compression, settings, err) != TW_OK)
        return tw_wrap(err, TW_INVALID, "compression");
    settings->local_steps = options->local_steps != 0;
    tw_settings_list_features(settings);
    settings->dense_reply = strcmp(reply, "dense") == 0;
    if (!settings->dense_reply && strcmp(reply, "factors") != 0)
        return tw_fail(err, TW_INVALID, "reply: '%s' is neither factors nor dense", reply);
    if (!(options->max_grad_norm >= 0))
        return tw_fail(err, TW_INVALID, "max_grad_norm is %g; it cannot be negative",
                       options->max_grad_norm);
    config->max_grad_norm = isinf(options->max_grad_norm) ? 0 : options->max_grad_norm;
    return tw_settings_check(settings, err);
}

/* ---- Ranks ---- */

/* Reads the first of the variables that is set. `found`, if not NULL, gets its name or NULL. */
static tw_status read_variable(const char *const *names, uint32_t *value, const char **found,
                               tw_error *err)
{
    while (*names && !tw_env(*names))
        names++;
    if (found)
        *found = *names;
    if (!*names)
        return TW_OK;
    char text[32];
    uint64_t wide;
    snprintf(text, sizeof text, "%s", tw_env(*names));
    if (tw_text_to_count(tw_text_trim(text), 0, INT32_MAX, &wide, err) != TW_OK)
        return tw_wrap(err, TW_INVALID, "%s", *names);
    *value = (uint32_t)wide;
    return TW_OK;
}

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

static tw_status read_launcher(tw_config *config, tw_error *err)
{
    const char *rank_from, *node_from;
    TW_TRY(read_variable(NAMES("RANK", "JOB_COMPLETION_INDEX", "SLURM_PROCID"), &config->rank,
                         &rank_from, err));
    TW_TRY(
        read_variable(NAMES("WORLD_SIZE", "SLURM_NTASKS"), &config->policy.world_size, NULL, err));
    TW_TRY(read_variable(NAMES("LOCAL_WORLD_SIZE"), &config->local_size, &node_from, err));
    if (node_from)
        TW_TRY(read_variable(NAMES("LOCAL_RANK"), &config->local_rank, NULL, err));
    /* A Pod's index counts nodes. */
    if (rank_from && strcmp(rank_from, "JOB_COMPLETION_INDEX") == 0)
        config->rank = (uint32_t)tw_min(
            (uint64_t)config->rank * config->local_size + config->local_rank, INT32_MAX);
    return TW_OK;
}

static tw_status resolve_ranks(tw_config *config, const tw_options *options, tw_error *err)
{
    tw_pb_policy *policy = &config->policy;
    if (options->world_size > 0) {
        config->rank = options->rank;
        policy->world_size = options->world_size;
        config->local_rank = options->local_rank;
        config->local_size = (uint32_t)tw_max(options->local_size, 1);
    } else {
        policy->world_size = config->local_size = 1;
        TW_TRY(read_launcher(config, err));
    }

    if (policy->world_size < 1 || policy->world_size > TW_MAX_WORKERS ||
        config->rank >= TW_MAX_WORKERS)
        return tw_fail(err, TW_INVALID, "rank %u of %u; a job has 1 to %d workers", config->rank,
                       policy->world_size, TW_MAX_WORKERS);
    if (config->rank >= policy->world_size && !config->resume)
        return tw_fail(err, TW_INVALID,
                       "rank %u is not below the world size of %u; only a worker that resumes may "
                       "join beyond it",
                       config->rank, policy->world_size);
    if (config->local_size > TW_MAX_NODE_SIZE || config->local_rank >= config->local_size ||
        config->local_rank > config->rank)
        return tw_fail(
            err, TW_INVALID,
            "rank %u cannot be local rank %u of %u: a node is up to %d consecutive ranks",
            config->rank, config->local_rank, config->local_size, TW_MAX_NODE_SIZE);
    return TW_OK;
}

/* ---- The rest ---- */

static tw_status to_ms(const char *name, double seconds, double fallback, uint64_t *ms,
                       tw_error *err)
{
    if (!(seconds >= 0 && seconds * 1000 <= (double)TW_MAX_WAIT_MS))
        return tw_fail(err, TW_INVALID, "%s is %g s; it must be positive and at most a year", name,
                       seconds);
    *ms = (uint64_t)ceil((seconds > 0 ? seconds : fallback) * 1000);
    return TW_OK;
}

static tw_status resolve_resume(tw_config *config, const tw_options *options, tw_error *err)
{
    char text[32];
    snprintf(text, sizeof text, "%s", tw_env("THINWIRE_RESUME") ? tw_env("THINWIRE_RESUME") : "0");
    const char *word = tw_text_trim(text);
    bool required = strcmp(word, "require") == 0, wanted = false;
    if (!required && tw_spec_switch(word, &wanted, err) != TW_OK)
        return tw_wrap(err, TW_INVALID, "THINWIRE_RESUME (1, 0 or require)");
    config->must_resume = required || options->must_resume;
    config->expects_job = config->must_resume || wanted || options->resume;
    config->resume = config->expects_job || options->local_steps;
    return TW_OK;
}

static tw_status resolve_deadline(tw_pb_policy *policy, const tw_options *options, tw_error *err)
{
    double seconds = options->deadline_s;
    const char *name = "deadline", *variable = tw_env("THINWIRE_DEADLINE");
    if (seconds == 0 && variable) {
        char text[32];
        name = "THINWIRE_DEADLINE";
        snprintf(text, sizeof text, "%s", variable);
        if (tw_text_to_double(tw_text_trim(text), &seconds, err) != TW_OK)
            return tw_wrap(err, TW_INVALID, "%s", name);
    }
    TW_TRY(to_ms(name, seconds, 0, &policy->deadline_ms, err));
    if (policy->deadline_ms && options->local_steps)
        return tw_fail(err, TW_INVALID,
                       "local steps take no %s: a round goes on without a late site", name);
    if (policy->deadline_ms && !policy->min_workers)
        return tw_fail(err, TW_INVALID,
                       "%s needs min_workers, without which the job waits for all its workers",
                       name);
    if (policy->deadline_ms >= policy->timeout_ms)
        return tw_fail(err, TW_INVALID,
                       "%s is %g s, so the job would reach its timeout of %g s first", name,
                       seconds, (double)policy->timeout_ms / 1000);
    return TW_OK;
}

static tw_status resolve_policy(tw_config *config, const tw_options *options, tw_error *err)
{
    tw_pb_policy *policy = &config->policy;
    TW_TRY(resolve_resume(config, options, err));
    TW_TRY(resolve_ranks(config, options, err));
    policy->min_workers = options->min_workers;
    if (policy->min_workers > policy->world_size)
        return tw_fail(err, TW_INVALID, "min_workers is %u, more than the world size of %u",
                       policy->min_workers, policy->world_size);
    if (!config->optimizer && policy->min_workers > 0 && policy->min_workers < policy->world_size)
        return tw_fail(err, TW_INVALID,
                       "min_workers needs an optimizer: with \"none\" the servers have no weights "
                       "for a worker that was left out; name one, or leave min_workers at 0");
    TW_TRY(to_ms("grace", options->grace_s, DEFAULT_GRACE_S, &policy->grace_ms, err));
    return to_ms("timeout", options->timeout_s, DEFAULT_TIMEOUT_S, &policy->timeout_ms, err);
}

static tw_status resolve_servers(tw_config *config, const tw_options *options, tw_error *err)
{
    size_t count;
    TW_TRY(tw_address_parse_list(options->servers, &config->servers, &count, err));
    config->shard_count = (uint32_t)count;
    for (size_t i = 0; i < count; i++)
        tw_text_append(config->server_list, sizeof config->server_list, "%s%s", i ? "," : "",
                       config->servers[i].text);

    const char *job = options->job ? options->job : tw_env("THINWIRE_JOB");
    TW_TRY(tw_job_name_read(job ? job : "default", config->job, err));
    if (options->token && !(config->token = strdup(options->token)))
        return tw_no_memory(err);
    return TW_OK;
}

static tw_status resolve_overlap(tw_config *config, const tw_options *options, tw_error *err)
{
    if (options->sync_steps < TW_NO_SYNC_STEPS)
        return tw_fail(err, TW_INVALID, "sync_steps is %d; it cannot be negative",
                       options->sync_steps);
    config->overlap = options->overlap != 0;
    config->sync_steps = sync_steps_of(options);
    if (config->overlap && !config->optimizer)
        return tw_fail(
            err, TW_INVALID,
            "overlap needs an optimizer to forecast with: name one, or turn overlap off");
    if (config->overlap && config->settings.dense_reply)
        return tw_fail(err, TW_INVALID,
                       "overlap needs the optimizer's state, which dense replies leave on the "
                       "servers: use factors, or turn overlap off");
    return TW_OK;
}

static tw_status check_site_options(const tw_options *options, tw_error *err)
{
    if (options->local_steps < TW_AUTO_STEPS || options->delay < TW_NO_DELAY)
        return tw_fail(err, TW_INVALID, "local_steps and delay cannot be negative");
    if (options->delay && options->local_steps == TW_AUTO_STEPS)
        return tw_fail(err, TW_INVALID, "a delay needs a fixed interval: give both, or neither");
    if (options->delay > options->local_steps && options->local_steps > 0)
        return tw_fail(err, TW_INVALID, "a delay of %d steps is longer than the interval of %d",
                       options->delay, options->local_steps);
    if (options->overlap || options->min_workers || options->max_grad_norm > 0)
        return tw_fail(err, TW_INVALID,
                       "local steps take no overlap, min_workers or max_grad_norm: a site never "
                       "waits, any may leave, and each clips its own gradients");
    if (options->site_weight != 0 &&
        !(options->site_weight >= 1e-6 && options->site_weight <= 1e12))
        return tw_fail(err, TW_INVALID, "the site's weight is %g; it must be from 1e-6 to 1e12",
                       options->site_weight);
    if (options->slice >= tw_max(options->slice_count, 1) || options->slice_count > TW_MAX_SLICES)
        return tw_fail(err, TW_INVALID, "slice %u of %u; a site has up to %d", options->slice,
                       options->slice_count, TW_MAX_SLICES);
    return TW_OK;
}

/* A site is no node, and the servers decide its rank. */
static tw_status resolve_site(tw_config *config, const tw_options *options, tw_error *err)
{
    if (!options->local_steps)
        return options->delay || options->sites || options->slice_count
                   ? tw_fail(err, TW_INVALID, "delay, sites and slices are for local steps")
                   : TW_OK;
    TW_TRY(check_site_options(options, err));
    const char *name = options->site_name ? options->site_name : tw_env("THINWIRE_SITE");
    if (options->slice_count > 1 && !name)
        return tw_fail(err, TW_INVALID, "the slices of a site need a site_name to share");
    /* The processes of one launcher share their environment, and are sites of their own. */
    uint64_t salt = options->slice_count > 1 ? 0 : config->rank;
    config->site = (tw_site_config){
        .every = options->local_steps > 0 ? (uint32_t)options->local_steps : 0,
        .delay = options->delay == 0             ? -1
                 : options->delay == TW_NO_DELAY ? 0
                                                 : options->delay,
        .weight = options->site_weight > 0 ? options->site_weight : 1,
        .key = (name ? XXH3_64bits_withSeed(name, strlen(name), salt) : tw_random_u64()) | 1,
        .slice = options->slice,
        .slice_count = (uint32_t)tw_max(options->slice_count, 1),
    };
    tw_pb_policy *policy = &config->policy;
    policy->world_size = options->sites             ? options->sites
                         : options->slice_count > 1 ? 1
                                                    : policy->world_size;
    if (policy->world_size > TW_MAX_SITES)
        return tw_fail(err, TW_INVALID, "%u sites; the limit is %d", policy->world_size,
                       TW_MAX_SITES);
    policy->min_workers = 1;
    config->rank = tw_site_rank(tw_site_of(config->rank), options->slice);
    config->local_rank = 0;
    config->local_size = 1;
    return TW_OK;
}

tw_status tw_config_resolve(tw_config *config, const tw_options *options, bool watches,
                            tw_error *err)
{
    *config = (tw_config){.settings = TW_INIT(SETTINGS), .policy = TW_INIT(POLICY)};
    uint32_t threads = options->threads;
    if (threads == 0)
        TW_TRY(read_variable(NAMES("THINWIRE_THREADS"), &threads, NULL, err));
    config->threads = (unsigned)tw_max(threads, 1);

    TW_TRY(resolve_servers(config, options, err));
    TW_TRY(resolve_training(config, options, err));
    TW_TRY(resolve_overlap(config, options, err));
    TW_TRY(resolve_policy(config, options, err));
    if (watches) {
        config->local_size = 0;
        return TW_OK;
    }
    TW_TRY(resolve_deadline(&config->policy, options, err));
    return resolve_site(config, options, err);
}

void tw_config_free(tw_config *config)
{
    free(config->servers);
    free(config->token);
    *config = (tw_config){0};
}
