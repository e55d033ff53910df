#include "base/team.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/thread.h"

typedef struct {
    tw_team *team;
    unsigned index;
    pthread_t thread;
} member;

struct tw_team {
    pthread_mutex_t lock;
    pthread_cond_t started, finished;
    bool stopping;
    uint64_t loops; /* begun so far */
    bool open;      /* whether a helper that wakes now may still enter the loop */
    unsigned inside;

    tw_team_fn *fn;
    void *context;
    size_t count;
    atomic_size_t next;

    unsigned helper_count;
    member helpers[];
};

static void take_indices(tw_team *team, unsigned thread)
{
    for (size_t index; (index = atomic_fetch_add(&team->next, 1)) < team->count;)
        team->fn(team->context, index, thread);
}

static void *help(void *context)
{
    const member *self = context;
    tw_team *team = self->team;
    uint64_t seen = 0;

    pthread_mutex_lock(&team->lock);
    while (!team->stopping) {
        if (!team->open || seen == team->loops) {
            pthread_cond_wait(&team->started, &team->lock);
            continue;
        }
        seen = team->loops;
        team->inside++;
        pthread_mutex_unlock(&team->lock);
        take_indices(team, self->index);
        pthread_mutex_lock(&team->lock);
        if (--team->inside == 0)
            pthread_cond_signal(&team->finished);
    }
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

tw_status tw_team_create(unsigned threads, tw_team **team, tw_error *err)
{
    if (threads < 1 || threads > TW_MAX_THREADS)
        return tw_fail(err, TW_INVALID, "%u threads, expected 1 to %d", threads, TW_MAX_THREADS);
    tw_team *self = calloc(1, sizeof *self + threads * sizeof(member));
    if (!self)
        return tw_no_memory(err);
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->started, NULL);
    pthread_cond_init(&self->finished, NULL);

    for (; self->helper_count + 1 < threads; self->helper_count++) {
        member *helper = &self->helpers[self->helper_count];
        *helper = (member){.team = self, .index = self->helper_count + 1};
        tw_status status = tw_thread_start(&helper->thread, "tw-team", help, helper, err);
        if (status != TW_OK) {
            tw_team_destroy(self);
            return status;
        }
    }
    *team = self;
    return TW_OK;
}

void tw_team_destroy(tw_team *team)
{
    if (!team)
        return;
    pthread_mutex_lock(&team->lock);
    team->stopping = true;
    pthread_cond_broadcast(&team->started);
    pthread_mutex_unlock(&team->lock);
    for (unsigned i = 0; i < team->helper_count; i++)
        pthread_join(team->helpers[i].thread, NULL);
    pthread_cond_destroy(&team->finished);
    pthread_cond_destroy(&team->started);
    pthread_mutex_destroy(&team->lock);
    free(team);
}

unsigned tw_team_size(const tw_team *team)
{
    return team->helper_count + 1;
}

void tw_team_run(tw_team *team, size_t count, tw_team_fn *fn, void *context)
{
    if (team->helper_count == 0 || count < 2) {
        for (size_t index = 0; index < count; index++)
            fn(context, index, 0);
        return;
    }
    pthread_mutex_lock(&team->lock);
    team->fn = fn;
    team->context = context;
    team->count = count;
    atomic_store(&team->next, 0);
    team->loops++;
    team->open = true;
    pthread_cond_broadcast(&team->started);
    pthread_mutex_unlock(&team->lock);

    take_indices(team, 0);

    /* Wait only for helpers that took part: one that never got a core must not hold us up. */
    pthread_mutex_lock(&team->lock);
    team->open = false;
    while (team->inside)
        pthread_cond_wait(&team->finished, &team->lock);
    pthread_mutex_unlock(&team->lock);
}
