/* server/watch.h: sees to it that a job's waiting is neither silent nor endless. */
#pragma once
#include "server/job.h"

/* Call with each record. */
void tw_watch_record(tw_job *job, const tw_message *record);

/* Names, to the log and to the workers, those whom a round has just gone on without. */
tw_status tw_watch_departures(tw_job *job, tw_error *err);

/* Lets grace run out, says whom the job is waiting for, and fails it after its timeout. */
tw_status tw_watch_tick(tw_job *job, tw_error *err);

/* `status` points into `view` and the job. Free the view even after an error. */
tw_status tw_watch_status(const tw_job *job, tw_pb_job_status *status, tw_roster_view *view,
                          tw_error *err);
