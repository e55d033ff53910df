/* base/file.h: files and folders, with errors that name the path. A full disk is TW_EXHAUSTED.
 * The simulation links its own disk in place of this one. */
#pragma once
#include <sys/uio.h>

#include "base/error.h"

typedef struct {
    char text[4096];
} tw_path;

typedef struct tw_file tw_file;

typedef enum {
    TW_FILE_READ,
    TW_FILE_UPDATE,
    TW_FILE_CREATE, /* empty, whether it existed or not */
} tw_file_mode;

tw_status tw_file_open(const char *path, tw_file_mode mode, tw_file **file, tw_error *err);
void tw_file_close(tw_file *file);

tw_status tw_file_size(tw_file *file, uint64_t *bytes, tw_error *err);

/* All of the bytes, or an error. */
tw_status tw_file_read(tw_file *file, uint64_t offset, void *data, size_t bytes, tw_error *err);
tw_status tw_file_write(tw_file *file, uint64_t offset, const struct iovec *pieces, int count,
                        tw_error *err);

tw_status tw_file_truncate(tw_file *file, uint64_t bytes, tw_error *err);
tw_status tw_file_sync(tw_file *file, tw_error *err);

/* Syncs the file and renames it, durably, within its folder. It stays open. */
tw_status tw_file_publish(tw_file *file, const char *path, tw_error *err);

bool tw_path_exists(const char *path);

/* Removes a file, or a folder of files. What is not there is no error. */
tw_status tw_path_remove(const char *path, tw_error *err);

/* Durably, within one folder. */
tw_status tw_path_rename(const char *from, const char *to, tw_error *err);

/* Durably, with its parents, unless it exists. */
tw_status tw_folder_make(const char *path, tw_error *err);

/* Calls `visit` with the name of each entry, in no fixed order, until it fails. */
typedef tw_status tw_visit_fn(void *context, const char *name, tw_error *err);
tw_status tw_folder_visit(const char *path, tw_visit_fn *visit, void *context, tw_error *err);

/* Held until `*lock` is closed or the process ends. Shared locks exclude only unshared ones. */
tw_status tw_folder_lock(const char *path, bool shared, tw_file **lock, tw_error *err);
