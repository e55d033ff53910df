/* server/admission.h: lets peers into a job, and out of it. */
#pragma once
#include "server/job.h"

/* Checks what a Join says of itself, before any job is looked at. */
tw_status tw_join_check(const tw_peer *peer, const tw_pb_join *join, tw_error *err);

/* Whether this Join may start the job anew: it was created, but took no step and has no workers. */
bool tw_admission_replaces(const tw_job *job, const tw_pb_join *join);

/* Answers the Join and sends the records that the peer lacks. After an error the peer is in no
 * job, or is to be dismissed; `job_wide` says how to tell it. */
tw_status tw_admission_join(tw_job *job, tw_peer *peer, const tw_pb_join *join, bool *job_wide,
                            tw_error *err);

/* Takes the peer out of the job. */
void tw_admission_part(tw_job *job, tw_peer *peer, uint64_t last_heard_ms);

/* The peer that is connected as this rank, or NULL. */
tw_peer *tw_admission_find(const tw_job *job, uint32_t rank);

/* If the job is still being created, workers that arrive soon will also fail with `why`. */
void tw_admission_keep_verdict(tw_job *job, const tw_error *why);
void tw_admission_note_told(tw_job *job, uint32_t rank, uint32_t size);

/* Whether the job was never created and nobody has any use for it. */
bool tw_admission_is_abandoned(const tw_job *job);

/* The error for a worker that has seen more of the job than this shard has. */
tw_status tw_admission_lost_state(const tw_job *job, tw_error *err);
