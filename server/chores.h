/* server/chores.h: a job's dealings with its applier: finished turns and requests go in, and
 * copies and verdicts on the workers' probes come out. */
#pragma once
#include "server/job.h"

/* Call just before a turn's first record is entered, and just after its last. */
tw_status tw_chores_open_turn(tw_job *job, tw_error *err);
tw_status tw_chores_close_turn(tw_job *job, tw_error *err);

/* A Fetch or a Leave, which are answered once the turns before them are applied. */
tw_status tw_chores_request(tw_job *job, tw_peer *peer, const tw_message *request, tw_error *err);

/* Posts what may go, now that `durable_records` records are durable. */
tw_status tw_chores_post(tw_job *job, uint64_t durable_records, tw_error *err);

tw_status tw_chores_collect(tw_job *job, tw_error *err);

/* Drops the requests of a peer that has gone. */
void tw_chores_forget(tw_job *job, const tw_peer *peer);

/* Gives back the turns that were never posted, once the job has no peers. */
void tw_chores_abandon(tw_job *job);
