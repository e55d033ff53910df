#include "server/metrics.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void put_gauge(FILE *out, const char *name, const char *help, uint64_t value)
{
    fprintf(out, "# HELP thinwire_%s %s\n# TYPE thinwire_%s gauge\nthinwire_%s %" PRIu64 "\n", name,
            help, name, name, value);
}

char *tw_metrics_text(const tw_host *host, tw_job *const *jobs, size_t job_count,
                      size_t connection_count)
{
    char *text = NULL;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    (void)jobs;
    if (!out)
        return NULL;
    put_gauge(out, "jobs", "Jobs on this server.", job_count);
    put_gauge(out, "connections", "Open streams.", connection_count);
    put_gauge(out, "memory_limit_bytes", "What all jobs may reserve.", host->memory_bytes);
    fclose(out);
    return text;
}
