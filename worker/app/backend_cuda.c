/* Loads the GPU back end on demand, so that the program starts where there is no cuBLAS. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "worker/app/backend.h"

tw_status tw_backend_open_cuda(uint32_t local_rank, uint32_t local_size, tw_backend **backend,
                               tw_error *err)
{
    Dl_info library; /* the version string lies in libthinwire */
    if (!dladdr(tw_version(), &library))
        return tw_fail(err, TW_UNAVAILABLE, "cannot tell where libthinwire is");
    char path[PATH_MAX];
    const char *slash = strrchr(library.dli_fname, '/');
    int folder_length = slash ? (int)(slash + 1 - library.dli_fname) : 0;
    snprintf(path, sizeof path, "%.*s%s", folder_length, library.dli_fname, TW_BACKEND_PLUGIN);
    if (access(path, F_OK) != 0)
        return tw_fail(err, TW_UNAVAILABLE, "thinwire-worker was built without CUDA");

    void *plugin = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void *symbol = plugin ? dlsym(plugin, TW_BACKEND_ENTRY) : NULL;
    if (!symbol)
        return tw_fail(err, TW_UNAVAILABLE, "%s", dlerror());
    tw_backend_open_fn *entry;
    memcpy(&entry, &symbol, sizeof entry);
    return entry(local_rank, local_size, backend, err);
}
