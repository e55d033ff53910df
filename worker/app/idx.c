#include "worker/app/idx.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

#include "base/memory.h"

enum {
    MAGIC_UNSIGNED_BYTES = 0x800, /* plus the number of dimensions */
    DEFLATE_MAX_RATIO = 1032,
};

static tw_status read_word(const tw_idx_source *source, uint32_t *word, tw_error *err)
{
    size_t got;
    TW_TRY(source->read(source->context, word, sizeof *word, &got, err));
    if (got < sizeof *word)
        return tw_fail(err, TW_INVALID, "truncated inside its header");
    *word = be32toh(*word);
    return TW_OK;
}

static tw_status read_header(const tw_idx_source *source, unsigned dim_count, tw_idx *idx,
                             tw_error *err)
{
    uint32_t magic;
    TW_TRY(read_word(source, &magic, err));
    if (magic != MAGIC_UNSIGNED_BYTES + dim_count)
        return tw_fail(err, TW_INVALID,
                       "not an IDX array of bytes in %u dimensions: it starts with %08" PRIx32
                       ", expected %08x",
                       dim_count, magic, MAGIC_UNSIGNED_BYTES + dim_count);

    uint64_t bytes = 1;
    for (unsigned i = 0; i < dim_count; i++) {
        uint32_t size;
        TW_TRY(read_word(source, &size, err));
        if (size == 0)
            return tw_fail(err, TW_INVALID, "its header describes an empty array");
        bytes *= size;
        if (bytes >= TW_IDX_MAX_BYTES)
            return tw_fail(err, TW_EXHAUSTED,
                           "its header describes an array past the limit of %" PRIu64 " GiB",
                           TW_IDX_MAX_BYTES >> 30);
        if (i == 0)
            idx->count = size;
        idx->item_bytes = i == 0 ? 1 : idx->item_bytes * size;
    }
    return TW_OK;
}

/* Asks for one byte too many, which takes gzip through its checksum. `items` has room for it. */
static tw_status read_items(const tw_idx_source *source, uint8_t *items, size_t bytes,
                            tw_error *err)
{
    size_t got;
    TW_TRY(source->read(source->context, items, bytes + 1, &got, err));
    if (got < bytes)
        return tw_fail(err, TW_INVALID, "truncated: got %zu bytes of data, expected %zu", got,
                       bytes);
    if (got > bytes)
        return tw_fail(err, TW_INVALID, "holds more than the %zu bytes of data in its header",
                       bytes);
    return TW_OK;
}

tw_status tw_idx_parse(const tw_idx_source *source, unsigned dim_count, tw_idx *idx, tw_error *err)
{
    tw_idx parsed = {0};
    TW_TRY(read_header(source, dim_count, &parsed, err));
    size_t bytes = (size_t)parsed.count * parsed.item_bytes;
    if (bytes > source->max_bytes)
        return tw_fail(err, TW_INVALID, "truncated: too short for the %zu bytes in its header",
                       bytes);

    parsed.items = tw_array_alloc(bytes + 1);
    if (!parsed.items)
        return tw_no_memory(err);
    tw_status status = read_items(source, parsed.items, bytes, err);
    if (status == TW_OK)
        *idx = parsed;
    else
        tw_idx_free(&parsed);
    return status;
}

static tw_status read_file(void *context, void *to, size_t size, size_t *got, tw_error *err)
{
    int code;
    *got = gzfread(to, 1, size, context);
    gzerror(context, &code);
    switch (code) {
    case Z_OK:
        return TW_OK;
    case Z_ERRNO:
        return tw_fail(err, TW_UNAVAILABLE, "%s", strerror(errno));
    case Z_MEM_ERROR:
        return tw_no_memory(err);
    case Z_BUF_ERROR:
        return tw_fail(err, TW_INVALID, "truncated: the gzip stream ends early");
    default:
        return tw_fail(err, TW_INVALID, "the gzip stream is damaged");
    }
}

tw_status tw_idx_load(const char *path, unsigned dim_count, tw_idx *idx, tw_error *err)
{
    struct stat about;
    gzFile file = stat(path, &about) == 0 ? gzopen(path, "rbe") : NULL;
    if (!file)
        return tw_fail(err, TW_UNAVAILABLE, "%s: %s", path, strerror(errno));

    tw_idx_source source = {
        .read = read_file,
        .context = file,
        .max_bytes = (uint64_t)about.st_size * (gzdirect(file) ? 1 : DEFLATE_MAX_RATIO),
    };
    tw_status status = tw_idx_parse(&source, dim_count, idx, err);
    gzclose(file);
    return status == TW_OK ? TW_OK : tw_wrap(err, status, "%s", path);
}

void tw_idx_free(tw_idx *idx)
{
    tw_array_free(idx->items);
    *idx = (tw_idx){0};
}
