/* base/team.h: threads that share one loop. One caller at a time. */
#pragma once
#include "base/error.h"

enum { TW_MAX_THREADS = 256 };

typedef struct tw_team tw_team;

/* `thread` is below the team's size, and picks a thread's own scratch memory. */
typedef void tw_team_fn(void *context, size_t index, unsigned thread);

/* The caller counts as one of `threads`, so a team of one starts none. */
tw_status tw_team_create(unsigned threads, tw_team **team, tw_error *err);
void tw_team_destroy(tw_team *team);
unsigned tw_team_size(const tw_team *team);

/* Calls `fn` for each index below `count`, in no fixed order, and returns when all are done. */
void tw_team_run(tw_team *team, size_t count, tw_team_fn *fn, void *context);
