/* worker/node/nccl_api.h: the part of NCCL's interface that thinwire calls, as it has been since
 * version 2.14. It is declared here so that building needs no NCCL, and so that whichever copy the
 * process has loaded will do; tests/node checks it against nccl.h where that is installed. */
#pragma once
#include <stddef.h>

enum {
    TW_NCCL_VERSION = 21400, /* the first with non-blocking communicators */
    TW_NCCL_SUCCESS = 0,
    TW_NCCL_IN_PROGRESS = 7,
    TW_NCCL_UINT8 = 1,
    TW_NCCL_FLOAT32 = 7,
    TW_NCCL_SUM = 0,
};

#define TW_NCCL_CONFIG_MAGIC 0xcafebeefU

typedef struct tw_nccl_comm tw_nccl_comm;

typedef struct {
    char bytes[128];
} tw_nccl_id;

/* A later NCCL reads `size` bytes, and gives its own defaults to what `version` lacks. */
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking;
    int undefined; /* padding in 2.14, and a later option: INT_MIN leaves that unset */
} tw_nccl_config;

typedef struct {
    int (*get_unique_id)(tw_nccl_id *id);
    int (*comm_init_rank_config)(tw_nccl_comm **comm, int size, tw_nccl_id id, int rank,
                                 tw_nccl_config *config);
    int (*comm_get_async_error)(tw_nccl_comm *comm, int *result);
    int (*comm_abort)(tw_nccl_comm *comm);
    const char *(*get_error_string)(int result);
    const char *(*get_last_error)(tw_nccl_comm *comm);
    int (*broadcast)(const void *send, void *receive, size_t count, int type, int root,
                     tw_nccl_comm *comm, void *stream);
    int (*all_gather)(const void *send, void *receive, size_t send_count, int type,
                      tw_nccl_comm *comm, void *stream);
    int (*reduce_scatter)(const void *send, void *receive, size_t receive_count, int type, int op,
                          tw_nccl_comm *comm, void *stream);
    int (*all_reduce)(const void *send, void *receive, size_t count, int type, int op,
                      tw_nccl_comm *comm, void *stream);
} tw_nccl_api;
