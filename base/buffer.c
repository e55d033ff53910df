#include "base/buffer.h"

#include <malloc.h>
#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <stdatomic.h>

#include "base/memory.h"
#include "base/sizes.h"

typedef struct pooled {
    _Alignas(64) tw_buffer buffer;
    atomic_uint references;
    unsigned size_class;
    uint64_t idle_since_trim;
    struct pooled *next;
} pooled;

/* Four classes per power of two, from 256 bytes, so that at most a fifth of a buffer is waste. */
enum { CLASS_COUNT = 4 * 32 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pooled *idle[CLASS_COUNT]; /* stacks: the most recently used is on top */
static uint64_t trims;

static size_t class_bytes(unsigned size_class)
{
    return (size_t)(4 + size_class % 4) << (6 + size_class / 4);
}

tw_buffer *tw_buffer_create(size_t size)
{
    if (size > class_bytes(CLASS_COUNT - 1))
        return NULL;
    unsigned size_class = 0;
    while (class_bytes(size_class) < size)
        size_class++;

    pthread_mutex_lock(&lock);
    pooled *item = idle[size_class];
    if (item)
        idle[size_class] = item->next;
    pthread_mutex_unlock(&lock);

    if (!item) {
        item = tw_array_alloc(sizeof *item + class_bytes(size_class));
        if (!item)
            return NULL;
        ASAN_POISON_MEMORY_REGION(item + 1, class_bytes(size_class));
    }
    ASAN_UNPOISON_MEMORY_REGION(item + 1, size);
    item->buffer = (tw_buffer){.data = (uint8_t *)(item + 1), .size = size};
    item->size_class = size_class;
    item->next = NULL;
    atomic_init(&item->references, 1);
    return &item->buffer;
}

tw_buffer *tw_buffer_retain(tw_buffer *buffer)
{
    if (buffer)
        atomic_fetch_add(&((pooled *)buffer)->references, 1);
    return buffer;
}

void tw_buffer_release(tw_buffer *buffer)
{
    pooled *item = (pooled *)buffer;
    if (!item || atomic_fetch_sub(&item->references, 1) != 1)
        return;
    ASAN_POISON_MEMORY_REGION(item + 1, class_bytes(item->size_class));
    pthread_mutex_lock(&lock);
    item->idle_since_trim = trims;
    item->next = idle[item->size_class];
    idle[item->size_class] = item;
    pthread_mutex_unlock(&lock);
}

void tw_buffer_trim(void)
{
    pooled *stale[CLASS_COUNT];

    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < CLASS_COUNT; i++) {
        pooled **link = &idle[i];
        while (*link && (*link)->idle_since_trim == trims)
            link = &(*link)->next;
        stale[i] = *link;
        *link = NULL;
    }
    trims++;
    pthread_mutex_unlock(&lock);

    for (size_t i = 0; i < CLASS_COUNT; i++) {
        for (pooled *item = stale[i], *next; item; item = next) {
            next = item->next;
            tw_array_free(item);
        }
    }
}

void tw_buffer_drain(void)
{
    tw_buffer_trim();
    tw_buffer_trim();
    malloc_trim(0);
}
