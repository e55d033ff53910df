/* tests/core/test_large_files.c: offsets past 2^31 and 2^32, in sparse files. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "server/store/entries.h"
#include "server/store/safetensors.h"
#include "tests/test.h"

static const uint64_t OFFSETS[] = {(UINT64_C(1) << 31) + 8, (UINT64_C(1) << 32) + 8};
static char path[] = "/tmp/thinwire-large-XXXXXX";
static int fd;

static void a_journal_goes_on_at_a_large_offset(void **state)
{
    (void)state;
    tw_error err;
    tw_packet packet;
    assert_ok(tw_packet_create(TW_KIND(READY), NULL, NULL, &packet, &err));
    for (size_t i = 0; i < TW_COUNT(OFFSETS); i++) {
        tw_entry_writer writer = {0};
        assert_ok(tw_entries_resume(&writer, path, OFFSETS[i], &err));
        assert_ok(tw_entries_append(&writer, packet, &err));
        assert_int_equal(lseek(fd, 0, SEEK_END), writer.bytes);

        struct {
            char magic[4];
            uint32_t sizes_and_checksum[3];
            uint64_t synced_bytes;
        } header;
        assert_ok(tw_file_read(writer.file, OFFSETS[i], &header, sizeof header, &err));
        assert_memory_equal(header.magic, "TWJ1", 4);
        assert_int_equal(header.synced_bytes, OFFSETS[i]);
        tw_entries_close(&writer);
    }
    tw_packet_release(&packet);
}

static void safetensors_lists_arrays_at_large_offsets(void **state)
{
    (void)state;
    tw_error err;
    tw_file *file;
    tw_safetensors written = {0}, read = {0};
    uint64_t data_offset = 0, read_offset;
    assert_ok(tw_file_open(path, TW_FILE_CREATE, &file, &err));
    assert_ok(tw_safetensors_add(&written, "a", TW_F32, (uint64_t[]){32768, 16384}, 2, &err));
    assert_ok(tw_safetensors_add(&written, "b", TW_U8, (uint64_t[]){UINT64_C(1) << 32}, 1, &err));
    assert_ok(tw_safetensors_write(&written, file, &data_offset, &err));
    assert_ok(tw_file_truncate(file, data_offset + written.data_bytes, &err));

    char text[256] = {0};
    assert_true(pread(fd, text, sizeof text - 1, sizeof data_offset) > 0);
    assert_non_null(strstr(text, "[0,2147483648]"));
    assert_non_null(strstr(text, "[4294967296],\"data_offsets\":[2147483648,6442450944]"));
    assert_ok(tw_safetensors_read(&read, file, &read_offset, &err));
    assert_int_equal(read_offset, data_offset);
    assert_int_equal(read.data_bytes, UINT64_C(6442450944));
    tw_safetensors_free(&written);
    tw_safetensors_free(&read);
    tw_file_close(file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_journal_goes_on_at_a_large_offset),
        cmocka_unit_test(safetensors_lists_arrays_at_large_offsets),
    };
    fd = mkstemp(path);
    if (fd < 0) {
        perror(path);
        return 1;
    }
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    unlink(path);
    return failures;
}
