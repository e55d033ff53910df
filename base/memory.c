#include "base/memory.h"

#include <sanitizer/asan_interface.h> /* gives gcc __has_feature */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/sizes.h"

/* Sits just before each array. */
typedef struct {
    _Alignas(64) void *base;
    size_t mapped_bytes; /* 0 for an array on the heap */
} header;

/* Under ASan everything stays on the heap, where it has red zones. */
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
static const size_t MAP_FROM_BYTES = SIZE_MAX;
#else
static const size_t MAP_FROM_BYTES = 256 * TW_KIB;
#endif
static const size_t HUGE_PAGE_BYTES = 2 * TW_MIB;

static header *map_array(size_t bytes)
{
    /* Kernels stream through several equal arrays at once: keep them off each other's cache sets.
     */
    static atomic_uint mapped;
    size_t skew = (size_t)(atomic_fetch_add(&mapped, 1) % 13) * 320;
    size_t used = skew + sizeof(header) + bytes;
    size_t slack = used >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 0;

    char *base =
        mmap(NULL, used + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED)
        return NULL;
    char *start = base;
    if (slack) {
        start += -(uintptr_t)base % HUGE_PAGE_BYTES;
        /* Whole pages only: a huge page under the last few bytes would mostly be waste. */
        madvise(start, used - used % HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    }
    header *head = (header *)(start + skew);
    *head = (header){.base = base, .mapped_bytes = used + slack};
    return head;
}

void *tw_array_alloc(size_t bytes)
{
    if (bytes > SIZE_MAX / 2)
        return NULL;
    if (bytes >= MAP_FROM_BYTES) {
        header *head = map_array(bytes);
        return head ? head + 1 : NULL;
    }
    void *base;
    if (posix_memalign(&base, _Alignof(header), sizeof(header) + bytes) != 0)
        return NULL;
    header *head = memset(base, 0, sizeof(header) + bytes);
    head->base = base;
    return head + 1;
}

void tw_array_free(void *array)
{
    if (!array)
        return;
    const header *head = (header *)array - 1;
    if (head->mapped_bytes)
        munmap(head->base, head->mapped_bytes);
    else
        free(head->base);
}

bool tw_list_reserve(void *list, size_t *capacity, size_t count, size_t item_bytes)
{
    if (count <= *capacity)
        return true;
    size_t wanted = tw_max(count, *capacity * 2);
    char *items;
    memcpy(&items, list, sizeof items);
    items = reallocarray(items, wanted, item_bytes);
    if (!items)
        return false;
    memset(items + *capacity * item_bytes, 0, (wanted - *capacity) * item_bytes);
    memcpy(list, &items, sizeof items);
    *capacity = wanted;
    return true;
}
