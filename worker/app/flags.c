#include "worker/app/flags.h"

#include <stdlib.h>
#include <string.h>

#include "base/arguments.h"
#include "base/sizes.h"
#include "base/text.h"
#include "base/thread_pool.h"
#include "worker/app/console.h"
#include "worker/app/model.h"

enum { DEFAULT_BATCH = 64, DEFAULT_EPOCHS = 3, DEFAULT_SYNTHETIC_STEPS = 100 };

enum {
    SERVERS = 256,
    JOB,
    RESUME,
    MUST_RESUME,
    RANK,
    WORLD_SIZE,
    MIN_WORKERS,
    GRACE,
    DEADLINE,
    TIMEOUT,
    MODEL,
    DATA,
    EPOCHS,
    STEPS,
    BATCH,
    SEED,
    OPTIMIZER,
    MAX_GRAD_NORM,
    COMPRESSION,
    REPLY,
    OVERLAP,
    SYNC_STEPS,
    LOCAL_STEPS,
    DELAY,
    SITES,
    OUTER_OPTIMIZER,
    DEVICE,
    THREADS,
    JSON,
    VERSION,
};

static const struct argp_option OPTIONS[] = {
    {.doc = "The job:", .group = 1},
    {"servers", SERVERS, "HOST:PORT,...", 0,
     "In the same order on every worker (default: THINWIRE_SERVERS, else 127.0.0.1:7878)", 1},
    {"job", JOB, "NAME", 0, "The job's name (default: THINWIRE_JOB, else 'default')", 1},
    {"resume", RESUME, NULL, 0, "Join the job if it is under way (or set THINWIRE_RESUME=1)", 1},
    {"must-resume", MUST_RESUME, NULL, 0,
     "The same, but fail unless the job exists (or set THINWIRE_RESUME=require)", 1},
    {"rank", RANK, "R", 0, "This worker's number (default: the launcher's, else 0)", 1},
    {"world-size", WORLD_SIZE, "N", 0,
     "The number of workers (default: the launcher's, else 1). With --rank too, the launcher's "
     "variables are ignored, and this worker is a node of its own",
     1},
    {"min-workers", MIN_WORKERS, "N", 0, "Go on while this many are left (default: all)", 1},
    {"grace", GRACE, "SECONDS", 0, "Wait this long for a lost worker (default: 10)", 1},
    {"deadline", DEADLINE, "SECONDS", 0,
     "With --min-workers, leave out a worker that is alive but this late (default: "
     "THINWIRE_DEADLINE, else never)",
     1},
    {"timeout", TIMEOUT, "SECONDS", 0, "Fail after this long with no progress (default: 600)", 1},

    {.doc = "Training:", .group = 2},
    {"model", MODEL, "SPEC", 0,
     "Hidden widths, as in mlp:256,256 (the default), or shapes that get made-up gradients, as in "
     "synthetic:4096x4096,4096",
     2},
    {"data", DATA, "DIR", 0,
     "IDX files under MNIST's names, gzipped or not (default: " TW_DEFAULT_DATA ")", 2},
    {"epochs", EPOCHS, "N", 0, "The job's total of passes over the data (default: 3)", 2},
    {"steps", STEPS, "N", 0, "The job's total of steps (default for synthetic: 100)", 2},
    {"batch", BATCH, "N", 0, "Samples per worker and step (default: 64)", 2},
    {"seed", SEED, "N", 0, "Picks the initial weights and the samples' order (default: 0)", 2},
    {"optimizer", OPTIMIZER, "SPEC", 0,
     "With torch.optim's options (default: adamw:lr=1e-3,weight_decay=0.01). The rate falls to "
     "zero over the second half of the job",
     2},
    {"max-grad-norm", MAX_GRAD_NORM, "X", 0, "Clip the mean gradient to this norm", 2},

    {.doc = "The exchange:", .group = 3},
    {"compression", COMPRESSION, "SPEC", 0,
     "powersgd:rank=16,wire=int8,start_step=0 (the default), quantize:bits=4, or none", 3},
    {"reply", REPLY, "FORM", 0, "factors (the default), or dense to hold no optimizer state", 3},
    {"overlap", OVERLAP, NULL, 0, "Exchange each step beside the next one's arithmetic", 3},
    {"sync-steps", SYNC_STEPS, "N", 0,
     "With --overlap or --local-steps, the job's first steps, which wait for their exchange "
     "(default: 100, but none with --local-steps auto)",
     3},
    {"local-steps", LOCAL_STEPS, "N|auto", 0,
     "Be a site: step by itself, and send each tensor's movement every N steps, or as often as the "
     "link hides. The default compression is then quantize:bits=4",
     3},
    {"delay", DELAY, "N", 0, "With --local-steps N, the steps from a sending to its correction", 3},
    {"sites", SITES, "N", 0, "That a new job waits for (default: the world size)", 3},
    {"outer-optimizer", OUTER_OPTIMIZER, "SPEC", 0,
     "The servers' step with --local-steps: outer or sgd", 3},

    {.doc = "This process:", .group = 4},
    {"device", DEVICE, "DEVICE", 0, "auto (the default), cpu or cuda", 4},
    {"threads", THREADS, "N", 0, "CPU threads (default: THINWIRE_THREADS, else 1)", 4},
    {"json", JSON, NULL, 0, "End with one line of results on stdout", 4},
    {"version", VERSION, NULL, 0, "Print the version", -1},
    {0},
};

typedef struct {
    tw_flags *flags;
    const char *rank, *world_size; /* as given */
    const char *outer_optimizer;
} parser;

static tw_status read_u32(const char *text, uint32_t min, uint32_t max, uint32_t *value,
                          tw_error *err)
{
    uint64_t wide;
    TW_TRY(tw_text_to_count(text, min, max, &wide, err));
    *value = (uint32_t)wide;
    return TW_OK;
}

static tw_status read_positive(const char *text, double *value, tw_error *err)
{
    TW_TRY(tw_text_to_double(text, value, err));
    return *value > 0 ? TW_OK : tw_fail(err, TW_INVALID, "'%s' is not above 0", text);
}

static tw_status read_word(const char *text, const char **value, tw_error *err)
{
    *value = text;
    return *text ? TW_OK : tw_fail(err, TW_INVALID, "the value is empty");
}

/* To the library 0 means its default, so it has another value for none. */
static tw_status read_steps(const char *text, int32_t none, int32_t *steps, tw_error *err)
{
    uint32_t count;
    TW_TRY(read_u32(text, 0, INT32_MAX, &count, err));
    *steps = count ? (int32_t)count : none;
    return TW_OK;
}

static tw_status read_interval(const char *text, int32_t *steps, tw_error *err)
{
    uint32_t count = 0;
    if (strcmp(text, "auto") != 0 && read_u32(text, 1, INT32_MAX, &count, err) != TW_OK)
        return tw_fail(err, TW_INVALID, "'%s' is neither auto nor a whole number from 1", text);
    *steps = count ? (int32_t)count : TW_AUTO_STEPS;
    return TW_OK;
}

static tw_status read_device(const char *text, tw_flags *flags, tw_error *err)
{
    static const char *const names[] = {
        [TW_PREFER_AUTO] = "auto", [TW_PREFER_CPU] = "cpu", [TW_PREFER_CUDA] = "cuda"};
    for (unsigned i = 0; i < TW_COUNT(names); i++) {
        if (strcmp(text, names[i]) == 0) {
            flags->device = i;
            return TW_OK;
        }
    }
    return tw_fail(err, TW_INVALID, "'%s' is not auto, cpu or cuda", text);
}

static tw_status read_flag(void *context, int key, const char *text, tw_error *err)
{
    parser *self = context;
    tw_flags *flags = self->flags;
    tw_options *client = &flags->client;

    switch (key) {
    case SERVERS:
        return read_word(text, &client->servers, err);
    case JOB:
        return read_word(text, &client->job, err);
    case RESUME:
        client->resume = 1;
        return TW_OK;
    case MUST_RESUME:
        client->must_resume = 1;
        return TW_OK;
    case RANK:
        self->rank = text;
        return read_u32(text, 0, INT32_MAX, &client->rank, err);
    case WORLD_SIZE:
        self->world_size = text;
        return read_u32(text, 1, INT32_MAX, &client->world_size, err);
    case MIN_WORKERS:
        return read_u32(text, 1, INT32_MAX, &client->min_workers, err);
    case GRACE:
        return read_positive(text, &client->grace_s, err);
    case DEADLINE:
        return read_positive(text, &client->deadline_s, err);
    case TIMEOUT:
        return read_positive(text, &client->timeout_s, err);
    case MODEL:
        tw_model_spec_free(&flags->model);
        return tw_model_spec_parse(text, &flags->model, err);
    case DATA:
        return read_word(text, &flags->data, err);
    case EPOCHS:
        return tw_text_to_count(text, 1, 1000000, &flags->epochs, err);
    case STEPS:
        return tw_text_to_count(text, 1, 1000000000000, &flags->steps, err);
    case BATCH:
        return read_u32(text, 1, TW_MAX_BATCH, &flags->batch, err);
    case SEED:
        return tw_text_to_count(text, 0, UINT64_MAX, &flags->seed, err);
    case OPTIMIZER:
        return read_word(text, &client->optimizer, err);
    case MAX_GRAD_NORM:
        return read_positive(text, &client->max_grad_norm, err);
    case COMPRESSION:
        return read_word(text, &client->compression, err);
    case REPLY:
        return read_word(text, &client->reply, err);
    case OVERLAP:
        client->overlap = 1;
        return TW_OK;
    case SYNC_STEPS:
        return read_steps(text, TW_NO_SYNC_STEPS, &client->sync_steps, err);
    case LOCAL_STEPS:
        return read_interval(text, &client->local_steps, err);
    case DELAY:
        return read_steps(text, TW_NO_DELAY, &client->delay, err);
    case SITES:
        return read_u32(text, 1, INT32_MAX, &client->sites, err);
    case OUTER_OPTIMIZER:
        return read_word(text, &self->outer_optimizer, err);
    case DEVICE:
        return read_device(text, flags, err);
    case THREADS:
        return read_u32(text, 1, TW_MAX_THREADS, &client->threads, err);
    case JSON:
        flags->json = true;
        return TW_OK;
    default:
        printf(TW_PROGRAM " %s\n", tw_version());
        exit(0);
    }
}

static tw_status fill_defaults(parser *self, tw_error *err)
{
    tw_flags *flags = self->flags;

    if (!flags->model.count)
        TW_TRY(tw_model_spec_parse("mlp:256,256", &flags->model, err));
    bool synthetic = flags->model.kind == TW_MODEL_SYNTHETIC;
    if (flags->epochs && flags->steps)
        return tw_fail(err, TW_INVALID, "give --epochs or --steps, not both");
    if (flags->epochs && synthetic)
        return tw_fail(err, TW_INVALID, "--epochs: a synthetic model has no data; give --steps");
    if (!flags->steps && synthetic)
        flags->steps = DEFAULT_SYNTHETIC_STEPS;
    if (!flags->steps && !flags->epochs)
        flags->epochs = DEFAULT_EPOCHS;

    if (self->outer_optimizer && !flags->client.local_steps)
        return tw_fail(err, TW_INVALID, "--outer-optimizer is for --local-steps");
    if (flags->client.local_steps) {
        flags->own_optimizer = flags->client.optimizer ? flags->client.optimizer : "adamw";
        flags->client.optimizer = self->outer_optimizer;
    }

    if (!flags->client.threads) {
        const char *threads = tw_env("THINWIRE_THREADS");
        if (read_flag(self, THREADS, threads ? threads : "1", err) != TW_OK)
            return tw_wrap(err, TW_INVALID, "THINWIRE_THREADS");
    }

    /* The client takes both from us or both from the launcher. One alone overrides the launcher's
     * variable, as when Kubernetes gives the rank and a flag gives the size. */
    if (!self->rank != !self->world_size) {
        if (self->rank ? setenv("RANK", self->rank, 1) : setenv("WORLD_SIZE", self->world_size, 1))
            return tw_no_memory(err);
        flags->client.rank = flags->client.world_size = 0;
    }
    return TW_OK;
}

bool tw_flags_parse(int argc, char **argv, tw_flags *flags)
{
    static const tw_syntax syntax = {
        .options = OPTIONS,
        .help = "Trains a built-in model as one worker of a thinwire job.",
        .read_flag = read_flag,
    };
    static char program[] = TW_PROGRAM;
    parser self = {.flags = flags};
    tw_error err;

    *flags = (tw_flags){
        .client.size = sizeof flags->client,
        .data = TW_DEFAULT_DATA,
        .batch = DEFAULT_BATCH,
    };
    argv[0] = program;
    if (tw_arguments_parse(&syntax, argc, argv, &self) < 0)
        return false;
    if (fill_defaults(&self, &err) == TW_OK)
        return true;
    tw_log(TW_LOG_ERROR, "%s", err.message);
    return false;
}
