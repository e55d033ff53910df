#include "worker/meter.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "base/file.h"
#include "base/system.h"
#include "base/text.h"

/* Shorter spans would only fill the file. */
static const uint64_t SHORTEST_SPAN_US = 5;

tw_status tw_meter_open(tw_meter *meter, uint32_t rank, tw_error *err)
{
    const char *folder = tw_env("THINWIRE_TRACE");
    if (!folder)
        return TW_OK;
    tw_path path;
    snprintf(path.text, sizeof path.text, "%s/rank-%u.json", folder, rank);
    if (tw_folder_make(folder, err) != TW_OK)
        return tw_wrap(err, TW_INVALID, "THINWIRE_TRACE");
    meter->trace = fopen(path.text, "we");
    if (!meter->trace)
        return tw_fail(err, TW_INVALID, "THINWIRE_TRACE: cannot create %s: %s", path.text,
                       strerror(errno));

    /* The time of day lets the traces of several machines be laid side by side. */
    struct timespec day;
    clock_gettime(CLOCK_REALTIME, &day);
    meter->epoch_us = (uint64_t)day.tv_sec * 1000000 + (uint64_t)day.tv_nsec / 1000 - tw_now_us();
    meter->rank = rank;
    fprintf(meter->trace,
            "[{\"name\":\"process_name\",\"ph\":\"M\",\"pid\":%u,\"args\":{\"name\":\"rank %u\"}}",
            rank, rank);
    fflush(meter->trace);
    return TW_OK;
}

void tw_meter_close(tw_meter *meter)
{
    if (meter->trace) {
        fputs("]\n", meter->trace);
        fclose(meter->trace);
    }
    meter->trace = NULL;
}

static void trace_span(const tw_meter *meter, const char *name, uint64_t from_us, uint64_t to_us)
{
    if (meter->trace && to_us - from_us >= SHORTEST_SPAN_US)
        fprintf(meter->trace,
                ",\n{\"name\":\"%s\",\"ph\":\"X\",\"pid\":%u,\"tid\":0,\"ts\":%" PRIu64
                ",\"dur\":%" PRIu64 ",\"args\":{\"step\":%" PRIu64 "}}",
                name, meter->rank, meter->epoch_us + from_us, to_us - from_us, meter->step);
}

void tw_meter_start(tw_meter *meter, uint64_t step)
{
    meter->running = true;
    meter->step = step;
    meter->start_us = meter->mark_us = tw_now_us();
}

void tw_meter_stop(tw_meter *meter)
{
    meter->running = false;
    trace_span(meter, "step", meter->start_us, meter->mark_us);
    /* A forked child must not find anything in the buffer to write a second time. */
    if (meter->trace)
        fflush(meter->trace);
}

void tw_meter_mark(tw_meter *meter, tw_phase phase)
{
    static const char *const names[TW_PHASE_COUNT] = {"check", "project", "backproject", "subtract",
                                                      "send",  "wait",    "wire",        "apply"};
    if (!meter->running)
        return;
    uint64_t now_us = tw_now_us();
    meter->total_us[phase] += now_us - meter->mark_us;
    trace_span(meter, names[phase], meter->mark_us, now_us);
    meter->mark_us = now_us;
}
