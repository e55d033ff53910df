/* worker/client.h: what the public functions have in common, and a client that only watches. */
#pragma once
#include "worker/worker.h"

typedef tw_status tw_client_fn(tw_client *client, const void *arguments, tw_error *err);

/* Runs the body of a public function: in the default floating-point mode, with the background
 * thread at rest, and with an `err` that is never NULL. */
tw_status tw_client_run(tw_client *client, tw_client_fn *body, const void *arguments,
                        tw_error *err);

/* For a body that talks to the job. A worker that the job has left behind rejoins it, and sets
 * `rejoined`; after any other failure it has left the job. */
tw_status tw_client_talk(tw_client *client, tw_client_fn *body, const void *arguments,
                         bool *rejoined, tw_error *err);

/* Copies a size-tagged struct of another version: what the caller lacks is zero, and what we lack
 * must be. */
tw_status tw_struct_read(void *to, size_t to_bytes, const void *from, const char *name,
                         tw_error *err);

/* Fills as much of the caller's size-tagged struct as both versions have. */
void tw_struct_write(void *to, const void *from, size_t from_bytes);

/* A client whose `replica` is the whole job as of one recent turn, copied without stopping it or
 * joining it. Only `servers`, `job`, `token`, `threads` and `timeout_s` of the options count. */
tw_status tw_client_watch(const tw_options *options, tw_client **client, tw_error *err);
