/* cli/launcher.h: starts a job's processes on this machine, restarts them, and stops them. */
#pragma once
#include <stdint.h>

typedef struct {
    char *const *command;
    char *server_program;
    const char *state_dir; /* NULL for none */
    uint64_t workers, shards, per_node;
    uint64_t restarts; /* of nodes, in all */
} tw_launch;

/* Returns when every process has ended, with the status of the first that failed. A signal, to one
 * of them or to this process, counts as 128 plus its number. */
int tw_launcher_run(const tw_launch *launch);
