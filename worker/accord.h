/* worker/accord.h: turns what each member of a node brings to a turn into the node's one Begin. */
#pragma once
#include "worker/worker.h"

typedef struct {
    double error_squares; /* the caller sets this member's, and gets the sum of all */
    uint32_t contributors, abstainer_count;
    uint32_t abstainers[TW_MAX_NODE_SIZE];
} tw_accord;

/* Collective. Members that disagree fail the job, with the message that a shard would give.
 * If `probed`, a member whose weights differ from the leader's spoils the node's probe. */
tw_status tw_accord_reach(tw_client *client, const tw_pb_intent *intent, bool abstains, bool probed,
                          tw_accord *accord, tw_error *err);

/* Collective. `given` has room for `count` flags per member, and holds this member's at the
 * start. Those become the union of all. */
tw_status tw_accord_merge(tw_client *client, uint8_t *given, size_t count, tw_error *err);
