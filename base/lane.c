#include "base/lane.h"

#include <sched.h>
#include <stdlib.h>

#include "base/thread.h"

struct tw_lane {
    tw_lane_config config;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool stopping;
    atomic_bool patient;
    /* One list: the tasks before `due` have run. */
    tw_task *oldest, *due, *newest;
};

static void *run_tasks(void *context)
{
    tw_lane *lane = context;

    tw_thread_be_patient(&lane->patient);
    if (lane->config.yielding)
        pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){0});

    pthread_mutex_lock(&lane->lock);
    while (!lane->stopping) {
        tw_task *task = lane->due;
        if (!task) {
            pthread_cond_wait(&lane->changed, &lane->lock);
            continue;
        }
        atomic_store(&lane->patient, task->patient && !task->next);
        pthread_mutex_unlock(&lane->lock);
        task->run(task);
        pthread_mutex_lock(&lane->lock);
        lane->due = task->next;
        pthread_cond_broadcast(&lane->changed);
        if (lane->config.wake) {
            pthread_mutex_unlock(&lane->lock);
            lane->config.wake(lane->config.context);
            pthread_mutex_lock(&lane->lock);
        }
    }
    pthread_mutex_unlock(&lane->lock);
    return NULL;
}

static void free_lane(tw_lane *lane)
{
    pthread_cond_destroy(&lane->changed);
    pthread_mutex_destroy(&lane->lock);
    free(lane);
}

tw_status tw_lane_create(const tw_lane_config *config, tw_lane **lane, tw_error *err)
{
    tw_lane *self = calloc(1, sizeof *self);
    if (!self)
        return tw_no_memory(err);
    self->config = *config;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    tw_status status = tw_thread_start(&self->thread, config->name, run_tasks, self, err);
    if (status != TW_OK) {
        free_lane(self);
        return status;
    }
    *lane = self;
    return TW_OK;
}

void tw_lane_destroy(tw_lane *lane)
{
    if (!lane)
        return;
    pthread_mutex_lock(&lane->lock);
    lane->stopping = true;
    pthread_cond_broadcast(&lane->changed);
    pthread_mutex_unlock(&lane->lock);
    pthread_join(lane->thread, NULL);
    free_lane(lane);
}

void tw_lane_post(tw_lane *lane, tw_task *task)
{
    task->next = NULL;
    pthread_mutex_lock(&lane->lock);
    if (lane->oldest)
        lane->newest->next = task;
    else
        lane->oldest = task;
    lane->newest = task;
    if (!lane->due)
        lane->due = task;
    atomic_store(&lane->patient, false);
    pthread_mutex_unlock(&lane->lock);
    pthread_cond_broadcast(&lane->changed);
}

static tw_task *take_oldest(tw_lane *lane, bool wait)
{
    pthread_mutex_lock(&lane->lock);
    while (wait && lane->oldest && lane->oldest == lane->due)
        pthread_cond_wait(&lane->changed, &lane->lock);
    tw_task *task = lane->oldest != lane->due ? lane->oldest : NULL;
    if (task)
        lane->oldest = task->next;
    pthread_mutex_unlock(&lane->lock);
    return task;
}

tw_task *tw_lane_collect(tw_lane *lane)
{
    return take_oldest(lane, false);
}

tw_task *tw_lane_await(tw_lane *lane)
{
    return take_oldest(lane, true);
}
