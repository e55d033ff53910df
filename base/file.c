#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

struct tw_file {
    int fd;
    tw_path path;
};

static tw_status fail_on(const char *verb, const char *path, tw_error *err)
{
    int code = errno;
    bool full = code == ENOSPC || code == EDQUOT || code == EFBIG;
    return tw_fail(err, full ? TW_EXHAUSTED : TW_UNAVAILABLE, "cannot %s %s: %s", verb, path,
                   strerror(code));
}

static tw_path path_of(const char *text)
{
    tw_path path;
    snprintf(path.text, sizeof path.text, "%s", text);
    return path;
}

static tw_status open_with(const char *path, int flags, tw_file **file, tw_error *err)
{
    int fd = open(path, flags | O_CLOEXEC, 0666);
    if (fd < 0)
        return fail_on("open", path, err);
    *file = malloc(sizeof **file);
    if (!*file) {
        close(fd);
        return tw_no_memory(err);
    }
    **file = (tw_file){fd, path_of(path)};
    return TW_OK;
}

tw_status tw_file_open(const char *path, tw_file_mode mode, tw_file **file, tw_error *err)
{
    static const int flags[] = {O_RDONLY, O_RDWR, O_RDWR | O_CREAT | O_TRUNC};
    return open_with(path, flags[mode], file, err);
}

void tw_file_close(tw_file *file)
{
    if (file)
        close(file->fd);
    free(file);
}

tw_status tw_file_size(tw_file *file, uint64_t *bytes, tw_error *err)
{
    struct stat info;
    if (fstat(file->fd, &info) != 0)
        return fail_on("read", file->path.text, err);
    *bytes = (uint64_t)info.st_size;
    return TW_OK;
}

tw_status tw_file_read(tw_file *file, uint64_t offset, void *data, size_t bytes, tw_error *err)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(file->fd, (char *)data + done, bytes - done, (off_t)(offset + done));
        if (got == 0)
            return tw_fail(err, TW_INVALID, "%s ends early, at offset %" PRIu64, file->path.text,
                           offset + done);
        if (got < 0 && errno != EINTR)
            return fail_on("read", file->path.text, err);
        done += got > 0 ? (size_t)got : 0;
    }
    return TW_OK;
}

tw_status tw_file_write(tw_file *file, uint64_t offset, const struct iovec *pieces, int count,
                        tw_error *err)
{
    for (size_t done = 0; count > 0;) {
        if (done >= pieces->iov_len) {
            done -= pieces->iov_len;
            pieces++;
            count--;
            continue;
        }
        ssize_t wrote = done == 0 ? pwritev(file->fd, pieces, count, (off_t)offset)
                                  : pwrite(file->fd, (char *)pieces->iov_base + done,
                                           pieces->iov_len - done, (off_t)offset);
        if (wrote < 0 && errno != EINTR)
            return fail_on("write", file->path.text, err);
        done += wrote > 0 ? (size_t)wrote : 0;
        offset += wrote > 0 ? (size_t)wrote : 0;
    }
    return TW_OK;
}

tw_status tw_file_truncate(tw_file *file, uint64_t bytes, tw_error *err)
{
    return ftruncate(file->fd, (off_t)bytes) == 0 ? TW_OK
                                                  : fail_on("shorten", file->path.text, err);
}

tw_status tw_file_sync(tw_file *file, tw_error *err)
{
    return fdatasync(file->fd) == 0 ? TW_OK : fail_on("write", file->path.text, err);
}

static tw_status sync_parent(const char *path, tw_error *err)
{
    tw_path copy = path_of(path);
    tw_file *folder;
    TW_TRY(open_with(dirname(copy.text), O_RDONLY | O_DIRECTORY, &folder, err));
    tw_status status = fsync(folder->fd) == 0 ? TW_OK : fail_on("write", folder->path.text, err);
    tw_file_close(folder);
    return status;
}

tw_status tw_path_rename(const char *from, const char *to, tw_error *err)
{
    return rename(from, to) == 0 ? sync_parent(to, err) : fail_on("create", to, err);
}

tw_status tw_file_publish(tw_file *file, const char *path, tw_error *err)
{
    TW_TRY(tw_file_sync(file, err));
    TW_TRY(tw_path_rename(file->path.text, path, err));
    file->path = path_of(path);
    return TW_OK;
}

bool tw_path_exists(const char *path)
{
    return access(path, F_OK) == 0;
}

static tw_status remove_entry(void *folder, const char *name, tw_error *err)
{
    tw_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", (const char *)folder, name);
    return unlink(path.text) == 0 ? TW_OK : fail_on("remove", path.text, err);
}

tw_status tw_path_remove(const char *path, tw_error *err)
{
    if (unlink(path) == 0 || errno == ENOENT)
        return TW_OK;
    if (errno != EISDIR)
        return fail_on("remove", path, err);
    TW_TRY(tw_folder_visit(path, remove_entry, (void *)path, err));
    return rmdir(path) == 0 ? TW_OK : fail_on("remove", path, err);
}

tw_status tw_folder_make(const char *path, tw_error *err)
{
    tw_path partial = path_of(path);
    size_t length = strlen(partial.text);
    for (size_t end = 1; end <= length; end++) {
        if (end < length && path[end] != '/')
            continue;
        partial.text[end] = '\0';
        if (mkdir(partial.text, 0777) == 0)
            TW_TRY(sync_parent(partial.text, err));
        else if (!tw_path_exists(partial.text))
            return fail_on("create", partial.text, err);
        partial.text[end] = path[end];
    }
    return TW_OK;
}

tw_status tw_folder_visit(const char *path, tw_visit_fn *visit, void *context, tw_error *err)
{
    DIR *folder = opendir(path);
    if (!folder)
        return fail_on("read", path, err);
    tw_status status = TW_OK;
    for (const struct dirent *entry; status == TW_OK && (entry = readdir(folder));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            status = visit(context, entry->d_name, err);
    closedir(folder);
    return status;
}

tw_status tw_folder_lock(const char *path, bool shared, tw_file **lock, tw_error *err)
{
    TW_TRY(open_with(path, O_RDONLY | O_DIRECTORY, lock, err));
    if (flock((*lock)->fd, (shared ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0)
        return TW_OK;
    tw_status status = errno == EWOULDBLOCK
                           ? tw_fail(err, TW_UNAVAILABLE, "%s is in use by another process", path)
                           : fail_on("lock", path, err);
    tw_file_close(*lock);
    *lock = NULL;
    return status;
}
