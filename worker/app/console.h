/* worker/app/console.h: lines and progress on stderr. The main thread only. */
#pragma once
#include "base/error.h"

#define TW_PROGRAM "thinwire-worker"

/* Writes one line, above the progress bar if there is one. Control characters are escaped. */
TW_PRINTF(1) void tw_console_line(const char *format, ...);

/* Sends the library's log here too. */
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
