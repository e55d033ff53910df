/* worker/app/report.h: how a finished run is reported. */
#pragma once
#include "worker/app/model.h"

typedef struct {
    tw_stats stats;
    tw_score test;
    uint64_t params_hash;
    uint64_t train_us; /* in this worker's steps, all told */
    uint64_t sync_us;  /* the part of that inside tw_client_step() */
} tw_report;

/* For people, on stderr. */
void tw_report_summary(const tw_report *report);

/* One line on stdout. What the run did not measure is null. */
tw_status tw_report_json(const tw_report *report, tw_error *err);
