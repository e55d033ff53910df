/* Collectives through shared memory, among real processes. */
#include <pthread.h>

#include "tests/node/collectives.h"
#include "tests/test.h"

static void nodes_of_any_size_give_the_right_bits(void **state)
{
    /* A slot holds 262,144 floats, so the large arrays take three ragged passes. */
    static const struct {
        uint32_t size;
        collectives_plan plan;
    } cases[] = {
        {1, {TW_ON_DEVICE, 2000}},
        {2, {TW_ON_HOST, 1100003}},
        {3, {TW_ON_DEVICE, 1600001}},
        {11, {TW_ON_HOST, 2000}},
        {TW_MAX_NODE_SIZE, {TW_ON_HOST, 2000}},
    };
    (void)state;
    for (size_t i = 0; i < TW_COUNT(cases); i++)
        party_check(party_create(cases[i].size, check_collectives, &cases[i].plan), TW_OK, "");
}

/* Whoever is ahead must not overwrite what another has yet to read. */
static tw_status race(member *self, tw_error *err)
{
    uint32_t me = self->config.local_rank;
    for (uint32_t round = 0; round < 2000; round++) {
        uint8_t all[3] = {0};
        uint32_t word = me == round % 3 ? round : 0;
        all[me] = (uint8_t)(round + me);
        TW_TRY(tw_node_broadcast(self->node, TW_ON_HOST, &word, sizeof word, round % 3, err));
        TW_TRY(tw_node_all_gather(self->node, TW_ON_HOST, all, 1, err));
        for (uint32_t m = 0; m < 3; m++)
            if (word != round || all[m] != (uint8_t)(round + m))
                return tw_fail(err, TW_INVALID, "round %u got another's data", round);
    }
    return TW_OK;
}

static void small_calls_in_a_row_stay_apart(void **state)
{
    (void)state;
    party_check(party_create(3, race, NULL), TW_OK, "");
}

static tw_status form_again(member *self, tw_error *err)
{
    for (int i = 0; i < 20; i++) {
        tw_node_destroy(self->node, NULL);
        self->node = NULL;
        TW_TRY(tw_node_create(&self->config, &self->node, err));
    }
    return TW_OK;
}

static void a_key_can_be_used_again_at_once(void **state)
{
    (void)state;
    party_check(party_create(3, form_again, NULL), TW_OK, "");
}

static void *live_in_thread(void *context)
{
    member *m = context;
    if (tw_node_create(&m->config, &m->node, &m->result) != TW_OK)
        return NULL;
    sleep_ms(200 * m->config.local_rank); /* long enough to be looked for */
    race(m, &m->result);
    tw_node_destroy(m->node, NULL);
    return NULL;
}

static void members_may_be_threads_of_one_process(void **state)
{
    (void)state;
    party *p = party_create(3, NULL, NULL);
    pthread_t threads[3];
    for (size_t i = 0; i < 3; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, live_in_thread, &p->members[i]), 0);
    for (size_t i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
    party_expect(p, TW_OK, "");
    party_destroy(p);
}

static void bad_arguments_are_refused(void **state)
{
    (void)state;
    tw_error err;
    tw_node *node;
    tw_device cpu = {.is_host = true};
    tw_node_config config = {.size = TW_MAX_NODE_SIZE + 1, .device = &cpu};
    assert_fails(tw_node_create(&config, &node, &err), TW_INVALID, "1 to 64 workers, not 65");
    config.size = config.local_rank = 1;
    assert_fails(tw_node_create(&config, &node, &err), TW_INVALID, "local rank 1 is not in");
    config.local_rank = 0;
    assert_ok(tw_node_create(&config, &node, &err));
    assert_fails(tw_node_all_reduce(node, TW_ON_HOST, NULL, 0, NULL, 0, 5, &err), TW_INVALID,
                 "needs an input and an output");
    tw_node_destroy(node, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nodes_of_any_size_give_the_right_bits),
        cmocka_unit_test(small_calls_in_a_row_stay_apart),
        cmocka_unit_test(a_key_can_be_used_again_at_once),
        cmocka_unit_test(members_may_be_threads_of_one_process),
        cmocka_unit_test(bad_arguments_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
