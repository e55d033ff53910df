/* tests/fuzz/session.h: scripts in which workers keep to the protocol. */
#pragma once
#include "tests/fuzz/script.h"

#define SESSION_JOB "job"

/* A random job, from its creation until its workers leave: an upload, steps, new tensors, copies
 * and broken streams. A `durable` one begins by giving the server a state directory. */
void session_generate(fuzz_input *script, bool durable, uint64_t *dice);

/* Peer 0 alone creates a job that has one tensor, and hangs up. */
void session_found(fuzz_input *script, const char *job, const tw_pb_settings *settings,
                   const tw_pb_tensor *tensor);
