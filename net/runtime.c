#include "net/runtime.h"

#include <assert.h>
#include <grpc/compression.h>
#include <grpc/support/log.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/sizes.h"
#include "base/thread.h"
#include "net/frame.h"

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic pid_t started_in;

#if __has_include(<grpc/credentials.h>)
/* These versions log through Abseil, which C can reach only by this variable. */
static void init_quietly(void)
{
    setenv("GRPC_VERBOSITY", "NONE", 1);
    grpc_init();
    unsetenv("GRPC_VERBOSITY");
}
#else
static void drop_line(gpr_log_func_args *line)
{
    (void)line;
}

static void init_quietly(void)
{
    gpr_set_log_function(drop_line);
    grpc_init();
}
#endif

static void *init(void *unused)
{
    if (getenv("GRPC_VERBOSITY"))
        grpc_init();
    else
        init_quietly();
    return unused;
}

bool tw_runtime_is_inherited(void)
{
    return started_in != 0 && started_in != getpid();
}

tw_status tw_runtime_start(tw_error *err)
{
    if (tw_runtime_is_inherited())
        return tw_fail(err, TW_INVALID,
                       "this process is a fork of one that has used the network, which gRPC does "
                       "not survive: connect after forking, or spawn a new process");

    tw_status status = TW_OK;
    pthread_mutex_lock(&start_lock);
    if (started_in == 0) {
        /* gRPC's threads inherit this one's mask, and so leave the caller's signals alone. */
        pthread_t thread;
        status = tw_thread_start(&thread, "tw-grpc", init, NULL, err);
        if (status == TW_OK) {
            started_in = getpid();
            pthread_join(thread, NULL);
        }
    }
    pthread_mutex_unlock(&start_lock);
    return status;
}

static grpc_arg *add(tw_args *args, const char *key, grpc_arg_type type)
{
    assert(args->count < TW_COUNT(args->items));
    grpc_arg *item = &args->items[args->count++];
    *item = (grpc_arg){.type = type, .key = (char *)key};
    return item;
}

void tw_args_add(tw_args *args, const char *key, int value)
{
    add(args, key, GRPC_ARG_INTEGER)->value.integer = value;
}

void tw_args_add_text(tw_args *args, const char *key, const char *value)
{
    add(args, key, GRPC_ARG_STRING)->value.string = (char *)value;
}

tw_args tw_args_common(void)
{
    /* Pings queue behind data, so on a slow link they are no test of life; heartbeats are. Pings
     * only free the connection of a peer that froze while a write to it was blocked. */
    enum { PING_EVERY_MS = 60 * 1000, PING_TIMEOUT_MS = 20 * 60 * 1000 };
    tw_args args = {0};

    tw_args_add(&args, GRPC_ARG_KEEPALIVE_TIME_MS, PING_EVERY_MS);
    tw_args_add(&args, GRPC_ARG_KEEPALIVE_TIMEOUT_MS, PING_TIMEOUT_MS);
    tw_args_add(&args, "grpc.http2.ping_timeout_ms", PING_TIMEOUT_MS);
    tw_args_add(&args, GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    tw_args_add(&args, GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);

    /* Above our own limit, so that a frame a little too large is refused in our words. */
    tw_args_add(&args, GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, 16 * TW_MAX_CHUNK_BYTES);
    /* A small compressed message could expand without bound. */
    tw_args_add(&args, GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1 << GRPC_COMPRESS_NONE);
    tw_args_add(&args, GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
    tw_args_add(&args, GRPC_ARG_ENABLE_CHANNELZ, 0);
    return args;
}
