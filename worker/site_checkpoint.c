#include "worker/site_checkpoint.h"

#include <string.h>
#include <xxhash.h>

typedef struct {
    uint64_t shapes; /* a hash of the numbers and sizes of its parameters */
    tw_schedule_place place;
} header;

enum { LIVE, CORRECTION, SHARED, MOMENTUM, ARRAY_COUNT };

static size_t count_of(const tw_site *site, size_t tensor)
{
    const tw_site_tensor *own = &site->tensors[tensor];
    return own->live && !own->is_buffer ? own->count : 0;
}

static header header_of(const tw_client *client)
{
    header out = {.place = client->schedule.place};
    for (size_t i = 0; i < client->worker.site->count; i++) {
        uint64_t count = count_of(client->worker.site, i);
        out.shapes = XXH3_64bits_withSeed(&count, sizeof count, out.shapes);
    }
    return out;
}

size_t tw_site_checkpoint_bytes(const tw_client *client)
{
    const tw_site *site = client->worker.site;
    size_t bytes = sizeof(header) + ARRAY_COUNT * site->parameter_bytes;
    for (size_t i = 0; i < site->count; i++)
        bytes += count_of(site, i) ? sizeof(uint64_t) : 0;
    return bytes;
}

static const tw_span *spans_of(const tw_replica *replica, size_t tensor, const tw_span **end)
{
    const tw_extent *extent = &replica->description->extents[tensor];
    const tw_span *first = replica->description->spans + extent->first_span;
    *end = first + extent->span_count;
    return first;
}

tw_status tw_site_checkpoint_save(tw_client *client, uint8_t *bytes, tw_error *err)
{
    tw_site *site = client->worker.site;
    const tw_replica *replica = client->worker.replica;
    header head = header_of(client);
    memcpy(bytes, &head, sizeof head);
    bytes += sizeof head;
    for (size_t i = 0; i < site->count; i++) {
        const tw_site_tensor *tensor = &site->tensors[i];
        size_t size = count_of(site, i) * sizeof(float);
        if (size == 0)
            continue;
        const tw_span *end, *first = spans_of(replica, i, &end);
        memcpy(bytes, &replica->blocks[first->block].steps, sizeof(uint64_t));
        bytes += sizeof(uint64_t);
        tw_copy_op live = tw_convert_op(bytes, TW_F32, tensor->live, tensor->type, tensor->count);
        live.to_host = true;
        tw_batch_copy(&site->live, live);
        tw_batch_to_host(&site->store, bytes + CORRECTION * size,
                         tensor->has_correction ? tensor->change : NULL, size);
        tw_batch_to_host(&site->store, bytes + SHARED * size, tensor->anchor, size);
        for (const tw_span *span = first; span < end; span++)
            tw_batch_to_host(&site->store,
                             bytes + MOMENTUM * size + span->tensor_offset * sizeof(float),
                             replica->blocks[span->block].slots[0], span->count * sizeof(float));
        bytes += ARRAY_COUNT * size;
    }
    TW_TRY(tw_batch_sync(&site->live, err));
    return tw_batch_sync(&site->store, err);
}

tw_status tw_site_checkpoint_check(const tw_client *client, const uint8_t *bytes, size_t size,
                                   tw_error *err)
{
    header saved = {0};
    memcpy(&saved, bytes, tw_min(size, sizeof saved));
    if (size != tw_site_checkpoint_bytes(client) || saved.shapes != header_of(client).shapes)
        return tw_fail(err, TW_INVALID,
                       "this state is of other tensors, or of another process of a site: each "
                       "process loads its own, and a site keeps its number of processes");
    return TW_OK;
}

static bool is_zero(const uint8_t *bytes, size_t size)
{
    return bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0;
}

/* A momentum that was never stepped was saved as zeros, and gives the same step as they do. */
static tw_status load_outer_state(tw_replica *replica, size_t tensor, uint64_t steps,
                                  const uint8_t *bytes, tw_error *err)
{
    const tw_span *end;
    for (const tw_span *span = spans_of(replica, tensor, &end); span < end; span++) {
        const uint8_t *own = bytes + span->tensor_offset * sizeof(float);
        replica->blocks[span->block].steps = steps;
        if (is_zero(own, span->count * sizeof(float)))
            continue;
        TW_TRY(tw_replica_need_slots(replica, span->block, 1, err));
        replica->blocks[span->block].live |= 1;
        tw_batch_to_device(&replica->batch, replica->blocks[span->block].slots[0], own,
                           span->count * sizeof(float));
    }
    return tw_batch_sync(&replica->batch, err);
}

tw_status tw_site_checkpoint_load(tw_client *client, const uint8_t *bytes, bool shared,
                                  tw_error *err)
{
    tw_worker *worker = &client->worker;
    tw_site *site = worker->site;
    header saved;
    memcpy(&saved, bytes, sizeof saved);
    bytes += sizeof saved;
    for (size_t i = 0; i < site->count; i++) {
        tw_site_tensor *tensor = &site->tensors[i];
        size_t size = count_of(site, i) * sizeof(float);
        if (size == 0)
            continue;
        uint64_t steps;
        memcpy(&steps, bytes, sizeof steps);
        bytes += sizeof steps;
        tw_copy_op live = tw_convert_op(tensor->live, tensor->type, bytes, TW_F32, tensor->count);
        live.from_host = true;
        tw_batch_copy(&site->live, live);
        tw_batch_to_device(&site->store, tensor->change, bytes + CORRECTION * size, size);
        tw_batch_to_device(&site->store, tensor->anchor, bytes + SHARED * size, size);
        tensor->has_correction = true;
        tensor->was_still = false;
        if (shared) {
            tw_batch_to_device(&site->store, tensor->shared, bytes + SHARED * size, size);
            TW_TRY(load_outer_state(worker->replica, i, steps, bytes + MOMENTUM * size, err));
        }
        bytes += ARRAY_COUNT * size;
    }
    TW_TRY(tw_batch_sync(&site->live, err));
    TW_TRY(tw_batch_sync(&site->store, err));

    /* Where the job has gone on since, its movement joins the correction. */
    tw_site_invalidate(site);
    TW_TRY(tw_site_fold(site, worker->replica, err));
    site->took_part = client->has_stepped = true;
    client->schedule.place = saved.place;
    client->schedule.job_step = tw_edits_step(&worker->edits, worker->replica);
    worker->site_step = saved.place.step;
    return TW_OK;
}
