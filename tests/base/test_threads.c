/* Threads, teams and lanes. */
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>

#include "base/lane.h"
#include "base/team.h"
#include "base/thread.h"
#include "tests/test.h"

typedef struct {
    int rounding;
    sigset_t blocked;
} thread_modes;

static void *read_modes(void *context)
{
    thread_modes *modes = context;
    modes->rounding = fegetround();
    pthread_sigmask(SIG_BLOCK, NULL, &modes->blocked);
    return NULL;
}

static void threads_neither_inherit_nor_change_the_callers_modes(void **state)
{
    thread_modes ours, theirs;
    pthread_t thread;
    tw_error err;

    (void)state;
    fesetround(FE_UPWARD);
    assert_ok(tw_thread_start(&thread, "test", read_modes, &theirs, &err));
    pthread_join(thread, NULL);
    read_modes(&ours);
    fesetround(FE_TONEAREST);

    assert_int_equal(theirs.rounding, FE_TONEAREST);
    assert_int_equal(ours.rounding, FE_UPWARD);
    assert_true(sigismember(&theirs.blocked, SIGTERM));
    assert_false(sigismember(&ours.blocked, SIGTERM));
}

typedef struct {
    unsigned visits[64];
    atomic_uint busy[8]; /* one per thread number, which no two threads may share */
    atomic_uint clashes;
} tally;

static void visit(void *context, size_t index, unsigned thread)
{
    tally *self = context;
    if (atomic_fetch_add(&self->busy[thread], 1) != 0)
        self->clashes++;
    self->visits[index]++;
    self->busy[thread]--;
}

static void a_team_visits_each_index_once(void **state)
{
    tw_error err;
    tw_team *team;

    (void)state;
    for (unsigned threads = 1; threads <= 8; threads *= 2) {
        assert_ok(tw_team_create(threads, &team, &err));
        assert_int_equal(tw_team_size(team), threads);
        for (size_t loop = 0; loop < 1000; loop++) {
            tally seen = {0};
            size_t count = loop % TW_COUNT(seen.visits);
            tw_team_run(team, count, visit, &seen);
            for (size_t i = 0; i < TW_COUNT(seen.visits); i++)
                assert_int_equal(seen.visits[i], i < count);
            assert_int_equal(seen.clashes, 0);
        }
        tw_team_destroy(team);
    }
    assert_fails(tw_team_create(0, &team, &err), TW_INVALID, "0 threads");
    assert_fails(tw_team_create(TW_MAX_THREADS + 1, &team, &err), TW_INVALID, "1 to 256");
}

static void meet(void *context, size_t index, unsigned thread)
{
    (void)index;
    (void)thread;
    pthread_barrier_wait(context);
}

static void a_team_works_at_once(void **state)
{
    pthread_barrier_t all_here;
    tw_error err;
    tw_team *team;

    (void)state;
    pthread_barrier_init(&all_here, NULL, 3);
    assert_ok(tw_team_create(3, &team, &err));
    tw_team_run(team, 3, meet, &all_here); /* returns only if three threads take part */
    tw_team_destroy(team);
    pthread_barrier_destroy(&all_here);
}

typedef struct {
    tw_task task;
    sem_t *gate;
    unsigned *clock, ran_at;
} gated_task;

static void pass_gate(tw_task *task)
{
    gated_task *self = (gated_task *)task;
    sem_wait(self->gate);
    self->ran_at = ++*self->clock;
}

static void post_semaphore(void *context)
{
    sem_post(context);
}

static void a_lane_runs_and_returns_tasks_in_order(void **state)
{
    sem_t gate, woken;
    gated_task tasks[3];
    unsigned clock = 0;
    tw_error err;
    tw_lane *lane;

    (void)state;
    sem_init(&gate, 0, 0);
    sem_init(&woken, 0, 0);
    tw_lane_config config = {.name = "test", .wake = post_semaphore, .context = &woken};
    assert_ok(tw_lane_create(&config, &lane, &err));
    for (size_t i = 0; i < TW_COUNT(tasks); i++) {
        tasks[i] = (gated_task){.task.run = pass_gate, .gate = &gate, .clock = &clock};
        tw_lane_post(lane, &tasks[i].task);
    }
    assert_null(tw_lane_collect(lane));

    sem_post(&gate);
    sem_wait(&woken);
    assert_ptr_equal(tw_lane_collect(lane), &tasks[0]);
    assert_null(tw_lane_collect(lane));

    for (size_t i = 1; i < TW_COUNT(tasks); i++) {
        sem_post(&gate);
        assert_ptr_equal(tw_lane_await(lane), &tasks[i]);
        assert_int_equal(tasks[i].ran_at, i + 1);
    }
    assert_null(tw_lane_await(lane));
    tw_lane_destroy(lane);
}

static atomic_uint yields;

/* Takes the place of the C library's. */
int sched_yield(void)
{
    yields++;
    return 0;
}

typedef struct {
    tw_task task;
    sem_t halfway, go_on;
    unsigned yields_before, yields_after;
} long_task;

static void give_way_twice(tw_task *task)
{
    long_task *self = (long_task *)task;
    tw_thread_give_way();
    self->yields_before = atomic_exchange(&yields, 0);
    sem_post(&self->halfway);
    sem_wait(&self->go_on);
    tw_thread_give_way();
    self->yields_after = atomic_exchange(&yields, 0);
}

static void a_patient_task_gives_way_until_another_waits_behind_it(void **state)
{
    long_task tasks[2] = {{.task = {.run = give_way_twice, .patient = true}},
                          {.task.run = give_way_twice}};
    tw_error err;
    tw_lane *lane;

    (void)state;
    assert_ok(tw_lane_create(&(tw_lane_config){.name = "test"}, &lane, &err));
    for (size_t i = 0; i < TW_COUNT(tasks); i++) {
        sem_init(&tasks[i].halfway, 0, 0);
        sem_init(&tasks[i].go_on, 0, i);
    }
    yields = 0;
    tw_lane_post(lane, &tasks[0].task);
    sem_wait(&tasks[0].halfway);
    tw_lane_post(lane, &tasks[1].task);
    sem_post(&tasks[0].go_on);
    while (tw_lane_await(lane)) {
    }
    tw_lane_destroy(lane);
    assert_int_equal(tasks[0].yields_before, 1);
    assert_int_equal(tasks[0].yields_after + tasks[1].yields_before + tasks[1].yields_after, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_neither_inherit_nor_change_the_callers_modes),
        cmocka_unit_test(a_team_visits_each_index_once),
        cmocka_unit_test(a_team_works_at_once),
        cmocka_unit_test(a_lane_runs_and_returns_tasks_in_order),
        cmocka_unit_test(a_patient_task_gives_way_until_another_waits_behind_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
