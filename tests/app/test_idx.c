/* The IDX parser, fed from memory. tests/integration covers files and gzip. */
#include "tests/test.h"
#include "worker/app/idx.h"

typedef struct {
    const char *bytes;
    size_t left;
} memory;

static tw_status read_memory(void *context, void *to, size_t size, size_t *got, tw_error *err)
{
    memory *self = context;
    (void)err;
    *got = tw_min(size, self->left);
    memcpy(to, self->bytes, *got);
    self->bytes += *got;
    self->left -= *got;
    return TW_OK;
}

static tw_status parse(const char *bytes, size_t size, tw_idx *idx, tw_error *err)
{
    memory input = {bytes, size};
    tw_idx_source source = {.read = read_memory, .context = &input, .max_bytes = size};
    return tw_idx_parse(&source, 3, idx, err);
}

static const char TWO_IMAGES[] = "\0\0\x08\3\0\0\0\2\0\0\0\1\0\0\0\3uvwxyz";

static void images_are_read(void **state)
{
    tw_error err;
    tw_idx idx;

    (void)state;
    assert_ok(parse(TWO_IMAGES, sizeof TWO_IMAGES - 1, &idx, &err));
    assert_int_equal(idx.count, 2);
    assert_int_equal(idx.item_bytes, 3);
    assert_memory_equal(idx.items, "uvwxyz", 6);
    tw_idx_free(&idx);
}

static void any_other_length_is_refused(void **state)
{
    tw_error err;
    tw_idx idx;

    (void)state;
    for (size_t size = 0; size < sizeof TWO_IMAGES - 1; size++)
        assert_fails(parse(TWO_IMAGES, size, &idx, &err), TW_INVALID, "truncated");
    assert_fails(parse(TWO_IMAGES, sizeof TWO_IMAGES, &idx, &err), TW_INVALID, "more than the 6");
}

static void wrong_headers_are_refused(void **state)
{
    static const struct {
        char header[17];
        tw_status status;
        const char *message;
    } cases[] = {
        {"<!DOCTYPE html>", TW_INVALID, "starts with 3c21444f, expected 00000803"},
        {"\0\0\x08\1\0\0\0\1", TW_INVALID, "starts with 00000801"},
        {"\0\0\x0d\3\0\0\0\1\0\0\0\1\0\0\0\1", TW_INVALID, "not an IDX array of bytes"},
        {"\0\0\x08\3\0\0\0\1\0\0\0\0\0\0\0\1", TW_INVALID, "empty"},
        {"\0\0\x08\3\0\0\0\1\0\1\0\0\0\1\0\0", TW_EXHAUSTED, "limit of 4 GiB"},
        /* A product that would wrap around to 0 in 64 bits. */
        {"\0\0\x08\3\x80\0\0\0\x80\0\0\0\0\0\0\4", TW_EXHAUSTED, "limit of 4 GiB"},
        {"\0\0\x08\3\x7f\0\0\0\0\0\0\1\0\0\0\1", TW_INVALID, "too short for the 2130706432 bytes"},
    };
    tw_error err;
    tw_idx idx;

    (void)state;
    for (size_t i = 0; i < TW_COUNT(cases); i++)
        assert_fails(parse(cases[i].header, 16, &idx, &err), cases[i].status, cases[i].message);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(images_are_read),
        cmocka_unit_test(any_other_length_is_refused),
        cmocka_unit_test(wrong_headers_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
