#include "worker/app/console.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/system.h"
#include "base/text.h"

#define ERASE_LINE "\r\033[K"

enum { BAR_CELLS = 30, BAR_EVERY_MS = 100, LINE_EVERY_MS = 10000, LINES_PER_RUN = 10 };

static bool on_terminal(void)
{
    const char *type = tw_env("TERM");
    return isatty(STDERR_FILENO) && !(type && strcmp(type, "dumb") == 0);
}

void tw_log(tw_log_level level, const char *format, ...)
{
    if (level == TW_LOG_DEBUG)
        return;
    char raw[1280], line[1280];
    va_list args;
    va_start(args, format);
    vsnprintf(raw, sizeof raw, format, args);
    va_end(args);
    tw_text_escape(line, sizeof line, raw);
    /* The bar may be another worker's, on a shared terminal. */
    fprintf(stderr, "%s" TW_PROGRAM ": %s\n", on_terminal() ? ERASE_LINE : "", line);
}

static void write_log(void *context, tw_log_level level, const char *line)
{
    (void)context;
    tw_log(level, "%s", line);
}

void tw_console_capture_log(void)
{
    tw_log_redirect(write_log, NULL);
}

static void draw_bar(double fraction, const char *caption)
{
    char line[160] = "[";
    for (int cell = 0; cell < BAR_CELLS; cell++)
        line[1 + cell] = cell + 1 <= fraction * BAR_CELLS ? '#' : '-';
    tw_text_append(line, sizeof line, "] %3.0f%%  %s", floor(100 * fraction), caption);

    /* A line that wraps could not be drawn over. */
    struct winsize size = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    fprintf(stderr, ERASE_LINE "%.*s", size.ws_col ? size.ws_col - 1 : 79, line);
}

static bool line_is_due(const tw_progress *progress, uint64_t step, uint64_t now_ms)
{
    uint64_t part = step * LINES_PER_RUN / progress->total_steps;
    return part != progress->shown_step * LINES_PER_RUN / progress->total_steps ||
           now_ms - progress->shown_ms >= LINE_EVERY_MS;
}

void tw_console_progress(tw_progress *progress, uint64_t step, double loss)
{
    progress->loss_sum += loss;
    progress->loss_count++;

    uint64_t now_ms = tw_now_ms();
    bool bar = on_terminal();
    bool due = bar ? progress->rank == 0 && now_ms - progress->shown_ms >= BAR_EVERY_MS
                   : !progress->shown_ms || line_is_due(progress, step, now_ms);
    if (!due)
        return;

    char caption[96];
    snprintf(caption, sizeof caption, "step %" PRIu64 "/%" PRIu64, step, progress->total_steps);
    if (!isnan(progress->loss_sum))
        tw_text_append(caption, sizeof caption, ", loss %.3f",
                       progress->loss_sum / (double)progress->loss_count);
    if (bar)
        draw_bar((double)step / (double)progress->total_steps, caption);
    else
        tw_log(TW_LOG_INFO, "rank %" PRIu32 ": %s", progress->rank, caption);

    progress->shown_ms = now_ms;
    progress->shown_step = step;
    progress->loss_count = 0;
    progress->loss_sum = 0;
}
