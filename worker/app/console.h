/* worker/app/console.h: lines and progress on stderr. The main thread only.
 *
 * This program defines its own tw_log(), which writes above the progress bar. Linking base's would
 * bring a second tw_log_redirect(), which would hide libthinwire's. */
#pragma once
#include "base/log.h"

#define TW_PROGRAM "thinwire-worker"

/* Sends the library's log to our tw_log(). */
void tw_console_capture_log(void);

typedef struct {
    uint32_t rank;
    uint64_t total_steps;
    /* Zeroed at first: when progress was last shown, and the losses since. */
    uint64_t shown_ms, shown_step, loss_count;
    double loss_sum;
} tw_progress;

/* Call after each step; `loss` may be NaN for none. On a terminal rank 0 draws a bar and the
 * others stay quiet. Elsewhere each writes a line now and then. */
void tw_console_progress(tw_progress *progress, uint64_t step, double loss);
