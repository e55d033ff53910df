/* base/buffer.h: reference-counted bytes that are reused, because a fresh allocation costs page
 * faults. Any thread may call; a buffer's bytes are not written once it is shared. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint8_t *data; /* 64-byte aligned; holds whatever its last user left */
    size_t size;   /* may be lowered by its only holder */
} tw_buffer;

/* Returns a buffer with one reference, or NULL if memory ran out. */
tw_buffer *tw_buffer_create(size_t size);

/* Both accept NULL. */
tw_buffer *tw_buffer_retain(tw_buffer *buffer);
void tw_buffer_release(tw_buffer *buffer);

/* Frees the buffers that nobody has used since the last call. */
void tw_buffer_trim(void);

static inline size_t tw_buffer_size(const tw_buffer *buffer)
{
    return buffer ? buffer->size : 0;
}

/* Frees all idle buffers, and what the heap has free, as after an upload of the whole model. */
void tw_buffer_drain(void);
