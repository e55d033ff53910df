#include "tests/fuzz/fuzz.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

void fuzz_fail(const char *property, const char *detail)
{
    fprintf(stderr, "broken: %s %s\n", property, detail);
    abort();
}

static void require_one_line(const char *text)
{
    require(*text && tw_text_is_utf8(text), "a message is text");
    for (; *text; text++)
        require((unsigned char)*text >= ' ', "a message is one line");
}

bool fuzz_accepted(tw_status status, const tw_error *err)
{
    if (status != TW_OK)
        require_one_line(err->message);
    return status == TW_OK;
}

static void check_log(void *context, tw_log_level level, const char *line)
{
    (void)context, (void)level;
    require_one_line(line);
    if (tw_env("FUZZ_LOG"))
        fprintf(stderr, "%s\n", line);
}

void fuzz_append(fuzz_input *input, const void *bytes, size_t size)
{
    size = tw_min(size, FUZZ_MAX_BYTES - input->size);
    if (size > 0)
        memcpy(input->data + input->size, bytes, size);
    input->size += size;
}

void fuzz_mutate_bytes(fuzz_input *input, uint64_t *dice)
{
    static const uint8_t edges[] = {0, 1, 0x7f, 0x80, 0xff, '\n', ' ', ',', ':', '=', '9', '"'};
    if (input->size == 0)
        return;
    size_t at = roll(dice, input->size), length = 1 + roll(dice, tw_min(input->size - at, 16));
    uint8_t *place = input->data + at;
    switch (roll(dice, 5)) {
    case 0:
        *place ^= 1U << roll(dice, 8);
        break;
    case 1:
        *place = PICK(dice, edges);
        break;
    case 2:
        input->size -= length;
        memmove(place, place + length, input->size - at);
        break;
    case 3:
        length = tw_min(length, FUZZ_MAX_BYTES - input->size);
        memmove(place + length, place, input->size - at);
        input->size += length;
        break;
    default:
        input->size = at;
    }
}

/* ---- Files ---- */

static tw_path scratch;

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *place)
{
    (void)about, (void)type, (void)place;
    return remove(path);
}

void fuzz_remove(const char *path)
{
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void remove_scratch(void)
{
    fuzz_remove(scratch.text);
}

void fuzz_set_up(void)
{
    tw_log_redirect(check_log, NULL);
    /* In memory if possible, where a sync costs nothing. */
    strcpy(scratch.text, "/dev/shm/thinwire-fuzz-XXXXXX");
    if (!mkdtemp(scratch.text)) {
        strcpy(scratch.text, "/tmp/thinwire-fuzz-XXXXXX");
        require(mkdtemp(scratch.text) != NULL, "there is a folder for scratch files");
    }
    atexit(remove_scratch);
}

tw_path fuzz_path(const char *name)
{
    tw_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", scratch.text, name);
    return path;
}

tw_path fuzz_save(const char *name, const fuzz_input *input)
{
    tw_path path = fuzz_path(name);
    tw_file *file;
    tw_error err;
    require_ok(tw_file_open(path.text, TW_FILE_CREATE, &file, &err));
    require_ok(tw_file_write(file, 0, &(struct iovec){(void *)input->data, input->size}, 1, &err));
    tw_file_close(file);
    return path;
}

void fuzz_load(const char *path, fuzz_input *input)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        fuzz_fail("cannot open", path);
    input->size = fread(input->data, 1, FUZZ_MAX_BYTES, file);
    fclose(file);
}
