/* tests/core/test_roster.c: when a round may close. */
#include "server/roster.h"
#include "tests/test.h"

enum { GRACE_MS = 100, LOST_AT_MS = 1000 };

/* A letter per rank: Arrived, Busy, Gone, Finished; and a joiner that has arrived (a) or not (b).
 */
static bool arrived(const void *members, uint32_t rank)
{
    return strchr("Aa", ((const char *)members)[rank]) != NULL;
}

static tw_roster roster_of(const char *members, uint32_t min_workers)
{
    tw_roster roster = {0};
    tw_pb_policy policy = TW_INIT(POLICY);
    tw_error err;
    policy.world_size = (uint32_t)strlen(members);
    policy.min_workers = min_workers;
    policy.grace_ms = GRACE_MS;
    assert_ok(tw_roster_reset(&roster, &policy, 0, &err));
    for (uint32_t rank = 0; members[rank]; rank++) {
        assert_ok(tw_roster_connect(&roster, rank, 1, 5, true, &err));
        if (strchr("ABG", members[rank]))
            tw_roster_set_standing(&roster, rank, TW_STANDING(ACTIVE));
        if (members[rank] == 'F')
            tw_roster_set_standing(&roster, rank, TW_STANDING(FINISHED));
        if (strchr("GF", members[rank]))
            tw_roster_disconnect(&roster, rank, LOST_AT_MS);
    }
    return roster;
}

static void a_round_closes_when_nobody_must_be_waited_for(void **state)
{
    static const struct {
        const char *name, *members;
        uint32_t min_workers, waited_ms;
        const char *awaited;
    } cases[] = {
        {"all are here", "AAA", 0, 0, "..."},
        {"a slow worker is never dropped", "ABA", 1, 1000000, ".X."},
        {"by default a dead one is waited for", "AGA", 0, 1000000, ".X."},
        {"within its grace", "AGA", 2, GRACE_MS - 1, ".X."},
        {"after its grace", "AGA", 2, GRACE_MS, "..."},
        {"too few are left", "AGG", 2, GRACE_MS, ".XX"},
        {"a finisher lowers the minimum", "AFF", 2, 0, "..."},
        {"a joiner that is copying is not needed", "AAb", 2, 0, "..."},
        {"a joiner that is copying is needed", "AAb", 0, 0, "..X"},
        {"a joiner that abstains counts", "AGa", 2, GRACE_MS, "..."},
    };
    (void)state;
    for (size_t i = 0; i < TW_COUNT(cases); i++) {
        tw_roster roster = roster_of(cases[i].members, cases[i].min_workers);
        tw_attendance attendance = {arrived, cases[i].members, LOST_AT_MS + cases[i].waited_ms};
        bool awaited[3] = {false};
        tw_roster_awaited(&roster, &attendance, awaited);
        bool closes = tw_roster_settle(&roster, &attendance);

        if (closes != !strchr(cases[i].awaited, 'X'))
            fail_msg("%s: the round %s", cases[i].name, closes ? "closed" : "stayed open");
        for (size_t rank = 0; rank < 3; rank++) {
            bool left_out = closes && cases[i].members[rank] == 'G';
            if (awaited[rank] != (cases[i].awaited[rank] == 'X') ||
                roster.members[rank].left_out != left_out)
                fail_msg("%s: rank %zu is treated wrongly", cases[i].name, rank);
        }
        tw_roster_free(&roster);
    }
}

static void the_highest_incarnation_holds_a_rank(void **state)
{
    tw_roster roster = roster_of("AAG", 0);
    tw_error err;
    (void)state;
    assert_fails(tw_roster_check_claim(&roster, 1, 1, 4, &err), TW_MISMATCH, "taken over rank 1");
    assert_ok(tw_roster_check_claim(&roster, 1, 1, 6, &err));
    assert_ok(tw_roster_check_claim(&roster, 1, 2, 6, &err));
    assert_fails(tw_roster_check_claim(&roster, 0, 2, 6, &err), TW_MISMATCH, "overlap");
    tw_roster_free(&roster);
}

static void a_job_is_in_use_while_anyone_is_there_or_may_return(void **state)
{
    static const struct {
        const char *members;
        uint32_t waited_ms;
        bool in_use;
    } cases[] = {
        {"FF", 0, false},           {"FB", 1000000, true},   {"Fb", 1000000, true},
        {"FG", GRACE_MS - 1, true}, {"FG", GRACE_MS, false},
    };
    (void)state;
    for (size_t i = 0; i < TW_COUNT(cases); i++) {
        tw_roster roster = roster_of(cases[i].members, 0);
        if (tw_roster_is_in_use(&roster, LOST_AT_MS + cases[i].waited_ms) != cases[i].in_use)
            fail_msg("%s after %u ms", cases[i].members, cases[i].waited_ms);
        tw_roster_free(&roster);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_round_closes_when_nobody_must_be_waited_for),
        cmocka_unit_test(the_highest_incarnation_holds_a_rank),
        cmocka_unit_test(a_job_is_in_use_while_anyone_is_there_or_may_return),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
