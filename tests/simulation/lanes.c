/* tests/simulation/lanes.c: base/lane.h, with each task run whole at a moment that the seed picks.
 */
#include <stdlib.h>

#include "base/lane.h"
#include "tests/simulation/world.h"

struct tw_lane {
    sim_process *owner;
    tw_lane *next;
    tw_task *oldest, *due, *newest;
    uint64_t due_us;
};

tw_status tw_lane_create(const tw_lane_config *config, tw_lane **lane, tw_error *err)
{
    (void)config;
    *lane = calloc(1, sizeof **lane);
    if (!*lane)
        return tw_no_memory(err);
    (*lane)->owner = world.current;
    (*lane)->next = world.current->lanes;
    world.current->lanes = *lane;
    return TW_OK;
}

void tw_lane_destroy(tw_lane *lane)
{
    if (!lane)
        return;
    if (lane->oldest)
        sim_violate("a lane was destroyed with a task on it");
    tw_lane **link = &lane->owner->lanes;
    while (*link != lane)
        link = &(*link)->next;
    *link = lane->next;
    free(lane);
}

void tw_lane_post(tw_lane *lane, tw_task *task)
{
    task->next = NULL;
    if (lane->oldest)
        lane->newest->next = task;
    else
        lane->oldest = task;
    lane->newest = task;
    if (!lane->due) {
        lane->due = task;
        lane->due_us = world.now_us + sim_delay(world.disk_us);
    }
}

static void run_next(tw_lane *lane)
{
    lane->due->run(lane->due);
    lane->due = lane->due->next;
    lane->due_us = world.now_us + sim_delay(world.disk_us);
}

tw_task *tw_lane_collect(tw_lane *lane)
{
    tw_task *task = lane->oldest != lane->due ? lane->oldest : NULL;
    if (task)
        lane->oldest = task->next;
    return task;
}

tw_task *tw_lane_await(tw_lane *lane)
{
    if (lane->oldest && lane->oldest == lane->due)
        run_next(lane);
    return tw_lane_collect(lane);
}

uint64_t sim_lanes_due(const sim_process *process)
{
    uint64_t due_us = NEVER;
    for (const tw_lane *lane = process->lanes; lane; lane = lane->next)
        if (lane->due)
            due_us = tw_min(due_us, lane->due_us);
    return due_us;
}

void sim_lanes_run(sim_process *process)
{
    for (tw_lane *lane = process->lanes; lane; lane = lane->next)
        if (lane->due && lane->due_us <= world.now_us)
            run_next(lane);
}
