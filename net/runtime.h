/* net/runtime.h: gRPC as the whole process sees it, and what both ends ask of it. Any thread. */
#pragma once
#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#include "base/error.h"

#define TW_EXCHANGE_METHOD "/thinwire.v1.Shard/Exchange"

/* Starts gRPC on the first call. It is never shut down, since that can wait on a frozen peer. */
tw_status tw_runtime_start(tw_error *err);

/* Whether this process is a fork of the one that started gRPC. */
bool tw_runtime_is_inherited(void);

typedef struct {
    grpc_arg items[20];
    size_t count;
} tw_args;

/* The channel arguments that clients and servers share. */
tw_args tw_args_common(void);

/* Both borrow their strings. */
void tw_args_add(tw_args *args, const char *key, int value);
void tw_args_add_text(tw_args *args, const char *key, const char *value);
