#include "worker/app/report.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/sizes.h"
#include "base/text.h"
#include "worker/app/console.h"

/* NaN for a worker that resumed a job with no steps left. */
static double per_step(const tw_report *report, uint64_t total)
{
    return report->stats.steps_taken ? (double)total / (double)report->stats.steps_taken : NAN;
}

static tw_number_text format_bytes(double bytes)
{
    static const char *const units[] = {"B", "kB", "MB", "GB"};
    tw_number_text out;
    int unit = 0;
    for (; bytes >= 999.5 && unit < 3; unit++)
        bytes /= 1000;
    snprintf(out.text, sizeof out.text, "%.3g %s", bytes, units[unit]);
    return out;
}

void tw_report_summary(const tw_report *report)
{
    const tw_stats *stats = &report->stats;
    char line[512] = "";

    tw_text_append(line, sizeof line, "rank %" PRIu32 ": finished at step %" PRIu64, stats->rank,
                   stats->step);
    if (!isnan(report->test.accuracy))
        tw_text_append(line, sizeof line, ", test accuracy %.2f%%", 100 * report->test.accuracy);
    if (stats->steps_taken)
        tw_text_append(line, sizeof line, ", %.1f ms a step",
                       per_step(report, report->train_us) / 1000);

    double sent = per_step(report, stats->sent_bytes);
    double received = per_step(report, stats->received_bytes);
    if (sent > 0 && received > 0) {
        double whole = per_step(report, stats->uncompressed_bytes);
        double saved = 1 - (sent + received) / (2 * whole);
        tw_text_append(line, sizeof line, ", %s up and %s down", format_bytes(sent).text,
                       format_bytes(received).text);
        if (saved > 0)
            tw_text_append(line, sizeof line, " in place of %s each way (%.1f%% saved)",
                           format_bytes(whole).text, 100 * saved);
    }
    tw_log(TW_LOG_INFO, "%s", line);
}

tw_status tw_report_json(const tw_report *report, tw_error *err)
{
    const tw_stats *stats = &report->stats;
    const struct {
        const char *key;
        double value;
    } numbers[] = {
        {"loss", report->test.loss},
        {"accuracy", report->test.accuracy},
        {"step_ms", per_step(report, report->train_us) / 1000},
        {"sync_ms", per_step(report, report->sync_us) / 1000},
        {"sent_bytes_per_step", per_step(report, stats->sent_bytes)},
        {"received_bytes_per_step", per_step(report, stats->received_bytes)},
    };
    char line[512] = "";

    /* One write, because workers may share a stdout. */
    tw_text_append(line, sizeof line, "{\"rank\": %" PRIu32 ", \"steps\": %" PRIu64, stats->rank,
                   stats->step);
    for (size_t i = 0; i < TW_COUNT(numbers); i++)
        tw_text_append(line, sizeof line, ", \"%s\": %s", numbers[i].key,
                       isfinite(numbers[i].value) ? tw_text_number(numbers[i].value).text : "null");
    if (printf("%s, \"params_hash\": \"%016" PRIx64 "\"}\n", line, report->params_hash) < 0 ||
        fflush(stdout) != 0)
        return tw_fail(err, TW_UNAVAILABLE, "cannot write to stdout: %s", strerror(errno));
    return TW_OK;
}
