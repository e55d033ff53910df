/* worker/calls.h: the turns that a worker asks for. */
#pragma once
#include "worker/worker.h"

/* Takes the turns that make the job and the caller's declaration one: adds new tensors, uploads
 * edits, and uploads blocks that have no values yet. */
tw_status tw_call_settle(tw_client *client, tw_error *err);

/* Checks a step's arguments and the groups' options, without touching the job. */
tw_status tw_call_check_step(const tw_client *client, const tw_step *step, tw_error *err);

tw_status tw_call_step(tw_client *client, const tw_step *step, tw_error *err);

void tw_step_lists_free(tw_step_lists *lists);
