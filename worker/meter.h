/* worker/meter.h: where a worker's steps spend their time, as totals and as a Chrome trace.
 * Zero is a meter that keeps totals only. */
#pragma once
#include <stdio.h>

#include "base/error.h"

typedef enum {
    TW_PHASE_CHECK,
    TW_PHASE_PROJECT,
    TW_PHASE_BACKPROJECT,
    TW_PHASE_SUBTRACT,
    TW_PHASE_SEND,
    TW_PHASE_WAIT, /* idle before the turn has opened */
    TW_PHASE_WIRE, /* idle after that */
    TW_PHASE_APPLY,
    TW_PHASE_COUNT,
} tw_phase;

typedef struct {
    uint64_t total_us[TW_PHASE_COUNT];
    bool running;
    uint64_t step, start_us, mark_us;
    FILE *trace;
    uint32_t rank;
    uint64_t epoch_us; /* what to add to our clock to get the time of day */
} tw_meter;

/* If THINWIRE_TRACE names a folder, starts the file rank-N.json in it. */
tw_status tw_meter_open(tw_meter *meter, uint32_t rank, tw_error *err);
void tw_meter_close(tw_meter *meter);

void tw_meter_start(tw_meter *meter, uint64_t step);
void tw_meter_stop(tw_meter *meter);

/* Books the time since the last mark to `phase`. Outside a step it does nothing. */
void tw_meter_mark(tw_meter *meter, tw_phase phase);
