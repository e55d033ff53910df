/* worker/catchup.h: brings a worker level with a job that may be running. */
#pragma once
#include "worker/worker.h"

/* Joins afresh: copies the blocks a batch at a time and replays the turns since each copy, so the
 * others need not stop. It ends with a whole replica, a zero error, and every shard waiting for
 * this worker's next turn. One that only watches ends with a whole replica of some recent turn. */
tw_status tw_catch_up_afresh(tw_client *client, tw_error *err);

/* The same for a worker that still has its replica. Does nothing unless it was left out. */
tw_status tw_catch_up(tw_client *client, tw_error *err);
