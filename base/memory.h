/* base/memory.h: large arrays and growing lists. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

/* Zeroed and 64-byte aligned; NULL if memory ran out. A large array gets huge pages, which cost
 * nothing until they are touched and go back to the system when it is freed. */
void *tw_array_alloc(size_t bytes);
void tw_array_free(void *array);

/* Makes room for `count` items in the malloc'd list at `*list`, zeroing the new room.
 * Returns false, with the list unchanged, if memory ran out. */
bool tw_list_reserve(void *list, size_t *capacity, size_t count, size_t item_bytes);
