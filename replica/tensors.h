/* replica/tensors.h: ties a replica's blocks to the caller's own tensors.
 *
 * An fp32 parameter is its own master copy. A 16-bit or batched one, and a buffer, has a master
 * copy in the replica, and gets its values from there. */
#pragma once
#include "replica/replica.h"

/* From now on the tensor lives at `data`. If the job has values for it, they are put there. */
tw_status tw_replica_bind(tw_replica *replica, size_t tensor, void *data, tw_error *err);

/* A bound tensor's values have moved to `data`. */
void tw_replica_rebind(tw_replica *replica, size_t tensor, void *data);

/* The address of a span within an array laid out like its tensor; NULL for a NULL array. */
void *tw_span_within(const tw_description *description, const tw_span *span, void *array);

/* A copy of `count` elements of a span, from `offset` on, out of the master copy and into `to` as
 * the tensor's own type. */
tw_copy_op tw_span_read_op(const tw_replica *replica, const tw_span *span, size_t offset,
                           size_t count, void *to);

/* Queues the copy of a block's master values to `tensors`, one array per tensor or NULL. */
void tw_replica_publish(tw_replica *replica, size_t block, void *const *tensors);

/* Brings the caller's edits into the master copy. An element that is still the rounding of its
 * master keeps the master's extra bits. */
tw_status tw_replica_absorb(tw_replica *replica, size_t block, tw_error *err);
