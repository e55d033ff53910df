/* worker/checkpoint.c: the public functions that save and load the compressor's state.
 *
 * The bytes are a header, then each compressed block's basis, then each one's error. People keep
 * them in their checkpoints, so every later version must read this layout. */
#include <string.h>
#include <xxhash.h>

#include "proto/payload.h"
#include "worker/client.h"

static const char MAGIC[8] = "twcomp1";

typedef struct {
    char magic[8];
    uint64_t step;
    uint64_t layout; /* a hash of the compressed blocks' places and shapes */
    uint32_t rank, world_size;
    uint64_t basis_bytes, error_bytes;
} header;

typedef struct {
    uint8_t *bytes;
    size_t size;
} blob;

static header header_of(const tw_client *client)
{
    const tw_replica *replica = client->replica;
    const tw_description *description = replica->description;
    header out = {.step = client->restores_step ? client->restored_step : replica->step,
                  .rank = client->config.rank,
                  .world_size = client->config.policy.world_size};
    memcpy(out.magic, MAGIC, sizeof MAGIC);
    for (size_t id = 0; id < description->block_count; id++) {
        const tw_block *block = &description->blocks[id];
        if (!block->rank)
            continue;
        uint64_t facts[] = {description->spans[block->first_span].tensor, block->rows, block->cols,
                            block->rank, tw_basis_bytes(description, block)};
        out.layout = XXH3_64bits_withSeed(facts, sizeof facts, out.layout);
        out.basis_bytes += tw_basis_bytes(description, block);
        out.error_bytes += description->settings->error_feedback ? block->weight_bytes : 0;
    }
    return out;
}

static tw_status check_joined(const tw_client *client, const blob *data, tw_error *err)
{
    if (!data->bytes)
        return tw_fail(err, TW_INVALID, "the bytes are NULL");
    if (!client->replica || !client->replica->description)
        return tw_fail(err, TW_INVALID, "this worker is not part of a job yet: join first");
    if (!tw_replica_is_whole(client->replica))
        return tw_fail(err, TW_UNAVAILABLE, "this worker failed while it was copying the job");
    return TW_OK;
}

size_t tw_compressor_bytes(const tw_client *client)
{
    if (!client || !client->replica || !client->replica->description)
        return 0;
    header head = header_of(client);
    return sizeof head + head.basis_bytes + head.error_bytes;
}

static tw_status save(tw_client *client, const void *arguments, tw_error *err)
{
    const blob *data = arguments;
    TW_TRY(check_joined(client, data, err));
    if (data->size != tw_compressor_bytes(client))
        return tw_fail(err, TW_INVALID, "got room for %zu bytes, expected %zu", data->size,
                       tw_compressor_bytes(client));

    tw_replica *replica = client->replica;
    const tw_compressor *compressor = &client->compressor;
    header head = header_of(client);
    memcpy(data->bytes, &head, sizeof head);
    uint8_t *basis = data->bytes + sizeof head, *error = basis + head.basis_bytes;
    for (size_t id = 0; id < replica->description->block_count; id++) {
        const tw_block *block = &replica->description->blocks[id];
        if (!block->rank)
            continue;
        memcpy(basis, replica->blocks[id].basis, tw_basis_bytes(replica->description, block));
        basis += tw_basis_bytes(replica->description, block);
        if (head.error_bytes == 0)
            continue;
        tw_batch_to_host(&replica->batch, error,
                         id < compressor->block_room ? compressor->blocks[id].error : NULL,
                         block->weight_bytes);
        error += block->weight_bytes;
    }
    return tw_batch_sync(&replica->batch, err);
}

static tw_status read_header(const blob *data, header *saved, tw_error *err)
{
    if (data->size < sizeof *saved || memcmp(data->bytes, MAGIC, sizeof MAGIC) != 0)
        return tw_fail(err, TW_INVALID, "these bytes are not a compressor's state");
    memcpy(saved, data->bytes, sizeof *saved);
    size_t body = data->size - sizeof *saved;
    if (saved->basis_bytes > body || saved->error_bytes != body - saved->basis_bytes ||
        saved->step > INT64_MAX)
        return tw_fail(err, TW_INVALID, "the compressor's state is damaged or cut short");
    return TW_OK;
}

/* A frozen block was saved as zeros, and needs no memory now either. */
static tw_status load_error(tw_client *client, size_t id, const uint8_t *error, tw_error *err)
{
    tw_replica *replica = client->replica;
    size_t bytes = replica->description->blocks[id].weight_bytes;
    if (error[0] == 0 && memcmp(error, error + 1, bytes - 1) == 0)
        return TW_OK;
    TW_TRY(tw_compressor_need_error(&client->compressor, replica, id, err));
    tw_batch_to_device(&replica->batch, client->compressor.blocks[id].error, error, bytes);
    return tw_batch_sync(&replica->batch, err);
}

static tw_status load(tw_client *client, const void *arguments, tw_error *err)
{
    const blob *data = arguments;
    header saved;
    TW_TRY(check_joined(client, data, err));
    TW_TRY(read_header(data, &saved, err));

    tw_replica *replica = client->replica;
    header own = header_of(client);
    bool fits = saved.layout == own.layout && saved.basis_bytes == own.basis_bytes;
    bool is_ours = fits && saved.rank == own.rank && saved.world_size == own.world_size &&
                   saved.error_bytes == own.error_bytes && own.error_bytes > 0;
    tw_compressor_reset(&client->compressor);

    /* The errors are this worker's alone. Only a change to what the job shares needs an upload,
     * which a worker that joins late could not make. */
    bool changed = saved.step != own.step;
    const uint8_t *basis = data->bytes + sizeof saved, *error = basis + saved.basis_bytes;
    for (size_t id = 0; fits && id < replica->description->block_count; id++) {
        const tw_block *block = &replica->description->blocks[id];
        if (!block->rank)
            continue;
        size_t basis_bytes = tw_basis_bytes(replica->description, block);
        changed |= memcmp(replica->blocks[id].basis, basis, basis_bytes) != 0;
        memcpy(replica->blocks[id].basis, basis, basis_bytes);
        replica->blocks[id].start_for = 0;
        basis += basis_bytes;
        if (!is_ours)
            continue;
        TW_TRY(load_error(client, id, error, err));
        error += block->weight_bytes;
    }
    client->edited |= changed;
    /* Also if nothing changed here: another worker may upload, and have loaded another step. */
    client->restores_step = true;
    client->restored_step = saved.step;
    return TW_OK;
}

tw_status tw_compressor_save(tw_client *client, void *bytes, size_t size, tw_error *err)
{
    return tw_client_run(client, save, &(blob){bytes, size}, err);
}

tw_status tw_compressor_load(tw_client *client, const void *bytes, size_t size, tw_error *err)
{
    return tw_client_run(client, load, &(blob){(uint8_t *)bytes, size}, err);
}
