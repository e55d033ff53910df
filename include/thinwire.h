/* thinwire: data-parallel training over slow networks.
 *
 * A training loop creates a client, adds its tensors, joins the job and then calls
 * tw_client_step() with each set of gradients. docs/c-api.md is the guide.
 *
 * Memory: pointers are borrowed for the length of the call, except a tensor's data, which must
 * stay valid until the client is destroyed or tw_tensor_move() replaces it.
 * Threads: one thread at a time per client, except tw_client_interrupt().
 * Structs that start with `size` may grow: zero them and set `size` to their sizeof.
 * Calls marked "collective" are made by every worker of the job, in the same order. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TW_API __attribute__((visibility("default")))

/* ---- Errors and logs ---- */

/* A client stays usable after TW_INVALID. After any other failure of a call that uses the
 * network it has left the job: its state can still be read, and then it is destroyed. */
typedef enum {
    TW_OK = 0,
    TW_INVALID = 1,     /* a wrong argument, option or input */
    TW_MISMATCH = 2,    /* this worker and the job, or two workers, disagree */
    TW_UNAVAILABLE = 3, /* a peer, a device or stored state is gone, or a wait timed out */
    TW_DENIED = 4,      /* a token or a certificate was refused */
    TW_EXHAUSTED = 5,   /* out of memory or disk, or past a limit */
    TW_INTERRUPTED = 6, /* tw_client_interrupt() was called */
} tw_status;

/* Filled by a call that fails; NULL is accepted wherever one is asked for. */
typedef struct {
    tw_status status;
    char message[1020]; /* one line that names the cause */
} tw_error;

typedef enum { TW_LOG_DEBUG, TW_LOG_INFO, TW_LOG_WARNING, TW_LOG_ERROR } tw_log_level;
typedef void tw_log_fn(void *context, tw_log_level level, const char *line);

/* Sends the process's log lines to `fn`; NULL restores the default, which writes to stderr.
 * A client logs only on the thread that is inside one of its calls. */
TW_API void tw_log_redirect(tw_log_fn *fn, void *context);

/* The library's version, such as "0.1.0". */
TW_API const char *tw_version(void);

/* ---- The client ---- */

typedef struct tw_client tw_client;

/* Where the library gets its GPU memory, in few large pieces. allocate() returns NULL, or memory
 * that is aligned to 256 bytes and that no work queued on any stream still uses. release() gets
 * memory that the library's work is done with. Any thread may call them, one at a time. */
typedef void *tw_allocate_fn(void *context, size_t bytes);
typedef void tw_release_fn(void *context, void *memory);

enum { TW_NO_SYNC_STEPS = -1, TW_AUTO_STEPS = -1, TW_NO_DELAY = -1 };

/* Zero or NULL in any field means its default. */
typedef struct {
    size_t size;
    const char *servers;     /* "host:port,host:port"; THINWIRE_SERVERS, else 127.0.0.1:7878 */
    const char *job;         /* THINWIRE_JOB, else "default" */
    const char *optimizer;   /* "adamw:lr=1e-3" (default "adamw"), or "none" to only reduce */
    const char *compression; /* "powersgd:rank=16" (the default), "quantize:bits=4" or "none" */
    const char *reply;       /* "factors" (the default) or "dense" */
    const char *device;      /* where tensors and gradients live: "cpu" (default), "cuda[:N]" */
    const char *token;       /* THINWIRE_TOKEN */
    /* With world_size 0, all four come from the launcher's variables, else one lone worker. */
    uint32_t rank, world_size;
    uint32_t local_rank, local_size; /* a node: local_size consecutive ranks on one machine */
    uint32_t min_workers;            /* go on while this many are left; default: all */
    uint32_t threads;                /* for the CPU kernels; THINWIRE_THREADS, else 1 */
    double grace_s;                  /* wait this long for a lost worker; default 10 */
    double timeout_s;                /* fail after this long with no progress; default 600 */
    double max_grad_norm;            /* clip the mean gradient to this norm; default: do not */
    uint32_t resume;                 /* nonzero: join the job if it is already under way */
    uint32_t reserved;               /* must be zero */
    tw_allocate_fn *allocate;        /* both or neither; default: cudaMalloc() and cudaFree() */
    tw_release_fn *release;
    void *allocator_context;
    /* Nonzero: a step's exchange runs beside the next step's arithmetic, and the tensors hold a
     * forecast of the job's weights. The job's first sync_steps steps wait all the same. */
    uint32_t overlap;
    int32_t sync_steps; /* default 100, but none with TW_AUTO_STEPS; TW_NO_SYNC_STEPS for none */

    /* Nonzero makes this a site, which takes optimizer steps of its own: see
     * tw_client_local_step(). It is the steps between two sendings of a tensor, or TW_AUTO_STEPS.
     * `optimizer` is then the servers' ("outer" or "sgd"), the default compression is "quantize",
     * the first sync_steps are taken in lockstep, and `rank` is only the site's wish for its
     * number. */
    int32_t local_steps;
    int32_t delay;         /* steps from a sending to its correction; TW_NO_DELAY for none */
    uint32_t sites;        /* that a new job waits for; default: world_size */
    uint32_t keep_on_gpu;  /* nonzero: the shared copy and the error are not in host memory */
    double site_weight;    /* of one of its steps, such as its batch size; default 1 */
    const char *site_name; /* THINWIRE_SITE; a site that returns under its name keeps its number */
    /* A site of several processes, which share a site_name. Each adds every tensor, and gives data
     * for those that it sends: for each tensor, exactly one of them does. */
    uint32_t slice, slice_count;

    double deadline_s; /* with min_workers: leave out a worker that is this late; default: never */
    uint32_t must_resume; /* nonzero: as `resume`, but fail unless the job exists */
    /* Nonzero: a step is refused, with TW_INVALID, if a parameter was changed and not uploaded.
     * That takes two passes over the weights. Overlap always does this, and a site never. */
    uint32_t check_edits;
} tw_options;

/* Checks the options and opens the device. Nothing touches the network yet. */
TW_API tw_status tw_client_create(const tw_options *options, tw_client **client, tw_error *err);

/* Frees the client. Without tw_client_finish() the job sees a worker that died. Accepts NULL,
 * and does nothing in a forked child. */
TW_API void tw_client_destroy(tw_client *client);

/* Makes the running call and all later waits fail with TW_INTERRUPTED, within 0.1 s.
 * Safe from any thread and from a signal handler. */
TW_API void tw_client_interrupt(tw_client *client);

/* ---- Tensors ---- */

typedef enum {
    TW_F32,
    TW_BF16,
    TW_F16,
    /* The rest are for buffers only. */
    TW_F64,
    TW_I64,
    TW_I32,
    TW_I16,
    TW_I8,
    TW_U8,
    TW_BOOL,
} tw_dtype;

enum {
    TW_TENSOR_BUFFER = 1,       /* not optimized; each step takes the lowest rank's value */
    TW_TENSOR_UNCOMPRESSED = 2, /* its gradient always travels whole */
    TW_TENSOR_EMBEDDING = 4,    /* rows that get no gradient stay, also if batched or one_round */
};

typedef struct {
    size_t size;
    const char *name;      /* unique in the job */
    void *data;            /* contiguous, row-major; NULL for a parameter of a reduce-only job */
    const uint64_t *shape; /* dim_count entries; none for a scalar */
    uint32_t dim_count;
    tw_dtype dtype;
    uint32_t group; /* parameters of one group share optimizer options; numbered from 0 */
    uint32_t flags; /* TW_TENSOR_ bits */
    /* Its other names, if it is tied. `thinwire export` writes it under each that is still free. */
    const char *const *aliases;
    size_t alias_count;
} tw_tensor;

/* Adds a tensor. Tensors are numbered from 0 in the order they were added. The job learns of it
 * at the next tw_client_join(), tw_client_step() or tw_client_upload(). */
TW_API tw_status tw_tensor_add(tw_client *client, const tw_tensor *tensor, tw_error *err);

/* Tells the client that a tensor's values now live at `data`. */
TW_API tw_status tw_tensor_move(tw_client *client, size_t tensor, void *data, tw_error *err);

/* Set or get one option of the optimizer, such as "lr", for one group, from the next step on.
 * A group starts with the options of tw_options.optimizer. Switches are 0 or 1. */
TW_API tw_status tw_group_set(tw_client *client, uint32_t group, const char *option, double value,
                              tw_error *err);
TW_API tw_status tw_group_get(const tw_client *client, uint32_t group, const char *option,
                              double *value, tw_error *err);

/* ---- Training ---- */

/* Collective. Connects, and creates or joins the job. On return every tensor added so far holds
 * the job's values, which for a tensor new to the job are rank 0's. May be called again. */
TW_API tw_status tw_client_join(tw_client *client, tw_error *err);

enum { TW_NO_SAMPLES = -1 };

typedef struct {
    size_t size;
    /* One entry per tensor, in that tensor's type and layout. NULL for a buffer, and for a
     * parameter that has no gradient in this step. A reduce-only job overwrites them with the
     * mean; any other job only reads them. */
    void *const *grads;
    size_t grad_count;
    double loss_scale; /* the gradients are divided by this; 0 means 1 */
    uint32_t abstain;  /* nonzero: take the step without contributing to it */
    uint32_t reserved; /* must be zero */
    /* That the gradients are the mean of, from 1e-6 to 1e12; the job's mean is weighted by it.
     * TW_NO_SAMPLES for an empty batch. In any step, all contributors give it or none does. */
    double samples;
    uint32_t overflowed; /* nonzero: the caller has found the gradients not to be finite */
    uint32_t defers;     /* nonzero: its schedule may be off, so the others' options count */
} tw_step;

/* Collective. Averages the gradients over the job's workers and takes one optimizer step.
 * A step that fails leaves parameters, optimizer state and error feedback as they were (with
 * "dense" replies, parameters may be partly new). A worker that was left out catches up inside this
 * call, so the job's step may rise by more than one. With overlap it waits only for the step
 * before, and reports that one's failure.
 * After 100 steps in a row in which this worker's gradient was bad and nobody contributed, it fails
 * with TW_INVALID, and the count starts again. */
TW_API tw_status tw_client_step(tw_client *client, const tw_step *step, tw_error *err);

/* The same step in three calls, so that gradients travel while later ones are being computed.
 *
 * Beginning takes the groups' options as they are, and a `step` without gradients. Adding never
 * waits: grads[i] is the gradient of tensor number tensors[i], and is borrowed until the step is
 * finished. The workers of a node add the same tensors in each call. One that is never added has no
 * gradient. Unless beginning has to join or upload first, tensors change only inside
 * tw_client_finish_step(). Until then most other calls are refused; saving the compressor is not.
 */
TW_API tw_status tw_client_begin_step(tw_client *client, const tw_step *step, tw_error *err);
TW_API tw_status tw_client_add_gradients(tw_client *client, const size_t *tensors,
                                         void *const *grads, size_t count, tw_error *err);
TW_API tw_status tw_client_finish_step(tw_client *client, tw_error *err);

typedef struct {
    size_t size;
    uint32_t hold;     /* nonzero: count the step, and touch no tensor */
    uint32_t reserved; /* must be zero */
    uint8_t *changed;  /* optional, one per tensor: set to whether this call changed it */
} tw_local_step;

/* For a site that has joined, after each step of its own optimizer. Now and then it copies some of
 * the weights, to send how far they have moved, and adds the job's correction to others. After the
 * lockstep it waits only on a fixed schedule, for a correction that is due. `step` may be NULL. */
TW_API tw_status tw_client_local_step(tw_client *client, const tw_local_step *step, tw_error *err);

/* Whether the next tw_client_local_step() would touch the tensors. The processes of one site agree
 * on this, and `hold` unless it is true for all. */
TW_API bool tw_client_local_step_is_due(const tw_client *client);

enum { TW_MAX_NUMBERS = 32, TW_MAX_NUMBER_NAME_BYTES = 31 };

/* Gives a number, such as a loss, to be averaged over all workers that give one of that name. It
 * travels with the next step that begins, or a site's next round, and never waits. Until then more
 * values of a name are averaged too. `weight` is positive. A step takes TW_MAX_NUMBERS names.
 * Those that start with '_' are dropped, and not refused, if a server is too old for numbers. */
TW_API tw_status tw_client_average(tw_client *client, const char *name, double value, double weight,
                                   tw_error *err);

typedef struct {
    char name[TW_MAX_NUMBER_NAME_BYTES + 1];
    double value;
    double weight; /* of all its values together */
} tw_mean;

/* Gives the last mean that has landed for each of the latest names, and returns how many. A step's
 * means have the same bits on every worker. */
TW_API size_t tw_client_means(const tw_client *client, tw_mean *means, size_t room);

/* Puts the job's values into the tensors, as finishing does too. With overlap it first waits for
 * the step in flight, and a site first sends what it has not yet. Otherwise it does nothing. */
TW_API tw_status tw_client_flush(tw_client *client, tw_error *err);

/* Collective. Makes rank 0's weights, buffers and optimizer state the job's. Call it after
 * changing any of them by hand. */
TW_API tw_status tw_client_upload(tw_client *client, tw_error *err);

/* With check_edits or overlap: whether a parameter has been changed since the last step, join or
 * upload. It needs no other worker. */
TW_API tw_status tw_client_has_edits(tw_client *client, bool *has_edits, tw_error *err);

/* Tells the job that this worker is done, so that the others go on without it. */
TW_API tw_status tw_client_finish(tw_client *client, tw_error *err);

/* For a binding whose language hides the exit status, and which is about to end. When the process
 * exits, the client finishes if the status is 0, and is destroyed. Until then its tensors must stay
 * valid, and the caller must not use it. It calls neither `allocate` nor `release` any more. */
TW_API tw_status tw_client_finish_at_exit(tw_client *client, tw_error *err);

/* When the process exits, its child `pid`, a thinwire-server, is told to stop, and if the status is
 * 0 is awaited for up to `wait_s`. This and the last act in the reverse order of the calls. */
TW_API tw_status tw_server_stop_at_exit(int pid, double wait_s, tw_error *err);

/* Each later call's device work follows what this cudaStream_t holds when the call is made. The
 * default is the legacy default stream, which also stands in for cudaStreamPerThread. */
TW_API void tw_client_use_stream(tw_client *client, void *stream);

typedef struct {
    size_t size;
    uint64_t step; /* steps that the job has taken; with overlap, the one in flight too */
    /* world_size is that of the options until this worker's first step has landed. From then on it
     * counts the workers, or sites, that the job had at its last step. */
    uint32_t rank, world_size, local_rank, local_size;
    /* The last step that has landed. */
    uint32_t contributors; /* workers whose gradients were averaged */
    uint32_t abstainers;   /* workers whose gradients were bad, or who asked to abstain */
    double grad_norm;      /* of the mean gradient, before clipping */
    /* Totals over this worker's steps; joining and uploads are left out. */
    uint64_t steps_taken;
    uint64_t sent_bytes, received_bytes; /* of the whole node */
    uint64_t uncompressed_bytes;         /* what fp32 gradients would have cost, one way */
    double compress_ms;                  /* checking, compressing and packing gradients */
    double apply_ms;                     /* the optimizer's step */
    double wait_ms;                      /* idle until the slowest worker began the step */
    double wire_ms;                      /* idle while messages travelled */
    uint64_t rejoins;                    /* times that it was left out and caught up */
    /* Of the whole node, sent and received. */
    uint64_t upload_bytes;
    uint64_t join_bytes; /* joining, adding tensors and catching up */
    /* A site's. Its `step` counts its own optimizer's, on from the job's when it joined. */
    uint32_t site;     /* its number, once it has joined */
    uint32_t interval; /* steps that its last fragment stood for */
    uint64_t rounds;   /* in which it was counted */
    uint64_t resets;   /* to the job's weights, because its own were not finite */
    double missed;     /* as in tw_tensor_stats, over all tensors that have factors */
} tw_stats;

/* Set stats->size first. Ranks are known as soon as the client is created. */
TW_API void tw_client_stats(const tw_client *client, tw_stats *stats);

/* This struct never grows. */
typedef struct {
    uint64_t bytes; /* in a step that sends it, one way */
    double missed;  /* about how many steps' worth of its gradient the factors have not sent yet */
    uint32_t rank;  /* of its factors, or 0 */
    uint32_t bits;  /* for each element if it is quantised, or 0 */
} tw_tensor_stats;

/* Fills in the first tensors, as of at most five steps ago. Returns how many; 0 before joining. */
TW_API size_t tw_client_tensor_stats(const tw_client *client, tw_tensor_stats *stats, size_t room);

/* ---- Checkpoints ----
 * These need a client that has joined, and no other worker. All arrays are in host memory, hold
 * one float per element of the tensor, and have torch.optim's names and meanings. What is written
 * takes effect at the next tw_client_upload(). */

typedef struct {
    size_t size;
    uint64_t steps;      /* optimizer steps that this parameter has taken */
    size_t key_count;    /* arrays that it holds */
    const char *keys[8]; /* such as "exp_avg"; "master" is a 16-bit parameter's fp32 copy */
} tw_state_info;

/* Set info->size first. The keys are static strings. */
TW_API tw_status tw_state_describe(tw_client *client, size_t tensor, tw_state_info *info,
                                   tw_error *err);
TW_API tw_status tw_state_read(tw_client *client, size_t tensor, const char *key, float *values,
                               tw_error *err);

/* Drops a parameter's optimizer state and sets its step count; tw_state_write() then refills it. */
TW_API tw_status tw_state_reset(tw_client *client, size_t tensor, uint64_t steps, tw_error *err);
TW_API tw_status tw_state_write(tw_client *client, size_t tensor, const char *key,
                                const float *values, tw_error *err);

/* The rest of what a bit-exact resume needs, as opaque bytes: the job's step, the warm-start
 * factors and this worker's error buffers. Loading takes what fits: the step always, the factors
 * if tensors and compression are the same, and the errors if rank and world size are too.
 * It needs no upload if the step and the factors are those that the job has. With overlap the
 * bytes also hold the job's weights and the forecast, unless the worker has just flushed. */
TW_API size_t tw_compressor_bytes(const tw_client *client);
TW_API tw_status tw_compressor_save(tw_client *client, void *bytes, size_t size, tw_error *err);
TW_API tw_status tw_compressor_load(tw_client *client, const void *bytes, size_t size,
                                    tw_error *err);

#ifdef __cplusplus
}
#endif
