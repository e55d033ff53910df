#include "kernels/cuda_loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "kernels/cuda/entry.h"

enum { MAX_ORDINAL = 1023 };

static tw_status parse_ordinal(const char *name, int *ordinal, tw_error *err)
{
    uint64_t number = 0;
    *ordinal = -1;
    if (strcmp(name, "cuda") == 0)
        return TW_OK;
    if (strncmp(name, "cuda:", 5) != 0 ||
        tw_text_to_count(name + 5, 0, MAX_ORDINAL, &number, NULL) != TW_OK)
        return tw_fail(err, TW_INVALID, "unknown device '%s'; expected cpu, cuda or cuda:N", name);
    *ordinal = (int)number;
    return TW_OK;
}

static tw_status find_plugin(char *path, size_t capacity, tw_error *err)
{
    static const char anchor = 0;
    Dl_info info;
    void *found = NULL;
    if (!dladdr1(&anchor, &info, &found, RTLD_DL_LINKMAP))
        return tw_fail(err, TW_UNAVAILABLE, "cannot tell where thinwire was loaded from");
    const struct link_map *object = found;
    bool is_program = object->l_name[0] == '\0';

    char folder[PATH_MAX];
    if (!realpath(is_program ? "/proc/self/exe" : object->l_name, folder))
        return tw_fail(err, TW_UNAVAILABLE, "cannot tell where thinwire was loaded from");
    *strrchr(folder, '/') = '\0';

    snprintf(path, capacity, "%s/%s", folder, TW_CUDA_PLUGIN);
    if (is_program && access(path, F_OK) != 0)
        snprintf(path, capacity, "%s/../lib/%s", folder, TW_CUDA_PLUGIN);
    if (access(path, F_OK) != 0)
        return tw_fail(err, TW_UNAVAILABLE,
                       "no GPU support: thinwire was built without CUDA (there is no %s)", path);
    return TW_OK;
}

tw_status tw_cuda_open(const char *name, tw_device **device, tw_error *err)
{
    int ordinal;
    char path[PATH_MAX + 64];
    TW_TRY(parse_ordinal(name, &ordinal, err));
    TW_TRY(find_plugin(path, sizeof path, err));

    /* Never closed: the CUDA runtime inside has handlers that run at exit. */
    void *plugin = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const tw_cuda_entry *entry = plugin ? dlsym(plugin, "tw_cuda_plugin") : NULL;
    if (!entry)
        return tw_fail(err, TW_UNAVAILABLE, "cannot load the GPU plugin: %s", dlerror());
    if (entry->layout != TW_CUDA_LAYOUT)
        return tw_fail(err, TW_UNAVAILABLE, "the GPU plugin %s is from another build", path);
    return entry->open(ordinal, device, err);
}
