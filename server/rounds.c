#include "server/rounds.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "proto/payload.h"
#include "replica/intent.h"
#include "server/gate.h"

static const tw_pb_opened *opened_of(const tw_rounds *rounds)
{
    return tw_turn_opened(&rounds->ledger.current);
}

static void drop_pushes(tw_seat *seat)
{
    for (size_t i = 0; i < seat->push_room; i++)
        if (seat->pushes[i].head)
            tw_message_release(&seat->pushes[i]);
    seat->window_bytes = 0;
}

void tw_rounds_unseat(tw_rounds *rounds, uint32_t rank)
{
    if (!tw_rounds_begun(rounds, rank))
        return;
    tw_seat *seat = &rounds->seats[rank];
    drop_pushes(seat);
    tw_message_release(&seat->begin);
    seat->pushing = false;
    if (--rounds->begun_count == 0)
        rounds->discord_since_ms = 0;
}

void tw_rounds_free(tw_rounds *rounds)
{
    for (uint32_t rank = 0; rank < rounds->seat_room; rank++) {
        tw_rounds_unseat(rounds, rank);
        free(rounds->seats[rank].pushes);
    }
    free(rounds->seats);
    free(rounds->parts);
    free(rounds->contributions);
    free(rounds->abstainers);
    tw_roster_free(&rounds->roster);
    tw_ledger_free(&rounds->ledger);
    *rounds = (tw_rounds){0};
}

void tw_rounds_stir(tw_rounds *rounds)
{
    for (size_t i = rounds->first_open_part; rounds->plan && i < rounds->plan->part_count; i++)
        rounds->parts[i].stirred = true;
}

/* ---- Members' messages ---- */

static tw_status check_begin(const tw_rounds *rounds, uint32_t rank, const tw_pb_begin *begin,
                             tw_error *err)
{
    uint32_t size = rounds->roster.members[rank].size;
    if (begin->turn != rounds->ledger.turn || tw_rounds_begun(rounds, rank))
        return tw_fail(err, TW_INVALID, "turn %" PRIu64 " was begun out of order", begin->turn);
    if (begin->contributors + begin->n_abstainers > size)
        return tw_fail(err, TW_INVALID, "%u contributors and %zu abstainers in a node of %u",
                       begin->contributors, begin->n_abstainers, size);
    for (size_t i = 0; i < begin->n_abstainers; i++)
        if (begin->abstainers[i] - rank >= size)
            return tw_fail(err, TW_INVALID, "rank %u cannot abstain for rank %u", rank,
                           begin->abstainers[i]);
    return tw_intent_check(rounds->ledger.description, rounds->ledger.step, begin->intent, err);
}

tw_status tw_rounds_begin(tw_rounds *rounds, uint32_t rank, const tw_message *begin,
                          uint64_t now_ms, tw_error *err)
{
    const tw_pb_begin *head = begin->head->begin;
    const tw_pb_opened *opened = opened_of(rounds);
    if (head->turn < rounds->ledger.turn)
        return TW_OK;
    TW_TRY(check_begin(rounds, rank, head, err));

    const tw_plan *plan =
        tw_plan_find(rounds->ledger.description, head->intent, rounds->ledger.shard);
    if (!tw_list_reserve(&rounds->seats, &rounds->seat_room, rounds->roster.count, sizeof(tw_seat)))
        return tw_no_memory(err);
    tw_seat *seat = &rounds->seats[rank];
    if (!tw_list_reserve(&seat->pushes, &seat->push_room, plan->part_count, sizeof(tw_message)))
        return tw_no_memory(err);

    seat->begin = tw_message_retain(begin);
    rounds->begun_count++;
    /* Whoever the turn opened without was never compared with the others, so it only abstains. */
    seat->pushing =
        head->contributors > 0 &&
        (!opened || (tw_opened_includes(opened, rank) && opened->intent->op == head->intent->op));
    if (opened)
        tw_rounds_stir(rounds);
    else
        tw_gate_compare(rounds, rank, now_ms);
    return TW_OK;
}

typedef struct {
    const uint32_t *ids;
    size_t count;
} block_list;

/* The blocks that the open round of a part is about. */
static block_list blocks_of(const tw_rounds *rounds, const tw_plan *plan, size_t part)
{
    if (!opened_of(rounds) || rounds->parts[part].stage == TW_FIRST_ROUND)
        return (block_list){plan->parts[part].blocks, plan->parts[part].block_count};
    const tw_pb_part *left = rounds->ledger.current.records[rounds->parts[part].left].head->reply;
    return (block_list){left->blocks, left->n_blocks};
}

static bool is_within(const tw_pb_part *push, block_list allowed)
{
    size_t found = 0;
    for (size_t i = 0; i < allowed.count && found < push->n_blocks; i++)
        found += allowed.ids[i] == push->blocks[found];
    return found == push->n_blocks;
}

static tw_status keep_push(tw_rounds *rounds, tw_seat *seat, const tw_message *message,
                           tw_error *err)
{
    const tw_pb_part *push = message->head->push;
    const tw_pb_intent *intent = seat->begin.head->begin->intent;
    const tw_plan *plan = tw_plan_find(rounds->ledger.description, intent, rounds->ledger.shard);
    if (push->part >= plan->part_count)
        return tw_fail(err, TW_INVALID, "a push for part %u of %zu", push->part, plan->part_count);

    const tw_part *part = &plan->parts[push->part];
    unsigned stage = push->form == TW_FORM(RIGHT) ? TW_SECOND_ROUND : TW_FIRST_ROUND;
    unsigned open_stage = rounds->plan ? rounds->parts[push->part].stage : TW_FIRST_ROUND;
    if (stage < open_stage)
        return TW_OK;
    if (stage > open_stage || seat->pushes[push->part].head ||
        (stage == TW_FIRST_ROUND && push->form != tw_part_first_form(part, intent)))
        return tw_fail(err, TW_INVALID, "a push for part %u is out of order", push->part);
    TW_TRY(tw_payload_check(rounds->ledger.description, rounds->ledger.shard, message, false, err));
    if (!is_within(push, blocks_of(rounds, plan, push->part)))
        return tw_fail(err, TW_INVALID, "a push holds a block from outside part %u", push->part);

    if (stage == TW_FIRST_ROUND) {
        if (!tw_part_fits(part, seat->window_bytes, TW_MAX_WINDOW_BYTES))
            return tw_fail(err, TW_EXHAUSTED, "unanswered pushes are past the limit of %zu bytes",
                           TW_MAX_WINDOW_BYTES);
        seat->window_bytes += part->bytes;
    }
    seat->pushes[push->part] = tw_message_retain(message);
    if (rounds->plan)
        rounds->parts[push->part].stirred = true;
    return TW_OK;
}

tw_status tw_rounds_push(tw_rounds *rounds, uint32_t rank, const tw_message *push, tw_error *err)
{
    uint64_t turn = push->head->push->turn;
    if (turn < rounds->ledger.turn)
        return TW_OK;
    if (turn > rounds->ledger.turn || !tw_rounds_begun(rounds, rank))
        return tw_fail(err, TW_INVALID, "a push for turn %" PRIu64 ", which was not begun", turn);
    return rounds->seats[rank].pushing ? keep_push(rounds, &rounds->seats[rank], push, err) : TW_OK;
}

/* ---- Closing rounds ---- */

typedef struct {
    const tw_rounds *rounds;
    size_t part;
} part_ref;

/* In an upload only the source pushes. */
static bool owes_pushes(const tw_rounds *rounds, uint32_t rank)
{
    const tw_pb_opened *opened = opened_of(rounds);
    return rounds->seats[rank].pushing &&
           (opened->intent->op != TW_OP(UPLOAD) || rank == tw_opened_source(opened));
}

static bool part_arrived(const void *context, uint32_t rank)
{
    const part_ref *ref = context;
    if (!tw_rounds_begun(ref->rounds, rank))
        return false;
    return !owes_pushes(ref->rounds, rank) || ref->rounds->seats[rank].pushes[ref->part].head;
}

static tw_status close_round(tw_rounds *rounds, const tw_circumstances *now, size_t part,
                             tw_decision *decision)
{
    const tw_ledger *ledger = &rounds->ledger;
    const tw_part_state *state = &rounds->parts[part];
    bool second = state->stage == TW_SECOND_ROUND;
    if (!tw_list_reserve(&rounds->contributions, &rounds->contribution_room, rounds->begun_count,
                         sizeof(tw_contribution)))
        return tw_no_memory(&decision->error);

    block_list blocks = blocks_of(rounds, rounds->plan, part);
    tw_round round = {
        .description = ledger->description,
        .turn = ledger->turn,
        .step = ledger->step,
        .part = (uint32_t)part,
        .form = second ? TW_FORM(RIGHT)
                       : tw_part_first_form(&rounds->plan->parts[part], opened_of(rounds)->intent),
        .blocks = blocks.ids,
        .block_count = blocks.count,
        .contributions = rounds->contributions,
        .left = second ? &ledger->current.records[state->left] : NULL,
        .replica = now->replica,
    };
    for (uint32_t rank = 0; rank < rounds->seat_room; rank++) {
        const tw_seat *seat = &rounds->seats[rank];
        if (owes_pushes(rounds, rank) && seat->pushes[part].head)
            round.contributions[round.contribution_count++] = (tw_contribution){
                &seat->pushes[part], rank, seat->begin.head->begin->contributors, false};
    }
    TW_TRY(tw_reduce(now->reducer, &round, &decision->record, &decision->error));
    decision->contributions = round.contributions;
    decision->contribution_count = round.contribution_count;
    return TW_OK;
}

void tw_rounds_decide(tw_rounds *rounds, const tw_circumstances *now, tw_decision *decision)
{
    decision->action = TW_WAIT;
    decision->contribution_count = 0;
    if (!rounds->plan) {
        tw_gate_decide(rounds, now, decision);
        return;
    }
    for (size_t part = rounds->first_open_part; part < rounds->plan->part_count; part++) {
        tw_part_state *state = &rounds->parts[part];
        if (!state->stirred || state->stage == TW_ANSWERED)
            continue;
        state->stirred = false;
        tw_attendance attendance = {part_arrived, &(part_ref){rounds, part}, now->now_ms};
        bool empty = blocks_of(rounds, rounds->plan, part).count == 0;
        if (empty || tw_roster_settle(&rounds->roster, &attendance)) {
            tw_status status = close_round(rounds, now, part, decision);
            decision->action = status == TW_OK ? TW_RECORD : TW_FAIL;
            return;
        }
    }
}

/* ---- Records ---- */

static tw_status start_parts(tw_rounds *rounds, const tw_pb_opened *opened, tw_error *err)
{
    const tw_plan *plan =
        tw_plan_find(rounds->ledger.description, opened->intent, rounds->ledger.shard);
    if (opened->reply_count != tw_plan_reply_count(plan))
        return tw_fail(err, TW_INVALID, "a turn of %u replies, expected %u", opened->reply_count,
                       tw_plan_reply_count(plan));
    if (!tw_list_reserve(&rounds->parts, &rounds->part_room, plan->part_count,
                         sizeof(tw_part_state)))
        return tw_no_memory(err);
    for (size_t i = 0; i < plan->part_count; i++)
        rounds->parts[i] = (tw_part_state){.stirred = true};
    rounds->plan = plan;
    rounds->first_open_part = 0;
    return TW_OK;
}

static tw_status check_reply(const tw_rounds *rounds, const tw_message *record, tw_error *err)
{
    const tw_pb_part *reply = record->head->reply;
    if (!rounds->plan || reply->part >= rounds->plan->part_count ||
        rounds->parts[reply->part].stage == TW_ANSWERED ||
        reply->form != (rounds->parts[reply->part].stage == TW_SECOND_ROUND
                            ? TW_FORM(RIGHT)
                            : tw_part_first_form(&rounds->plan->parts[reply->part],
                                                 opened_of(rounds)->intent)))
        return tw_fail(err, TW_INVALID, "a reply for part %u is out of order", reply->part);
    return tw_payload_check(rounds->ledger.description, rounds->ledger.shard, record, false, err);
}

static void advance_part(tw_rounds *rounds, const tw_pb_part *reply)
{
    tw_part_state *state = &rounds->parts[reply->part];
    for (size_t rank = 0; rank < rounds->seat_room; rank++) {
        tw_seat *seat = &rounds->seats[rank];
        if (!seat->pushing || !seat->pushes[reply->part].head)
            continue;
        if (state->stage == TW_FIRST_ROUND)
            seat->window_bytes -= rounds->plan->parts[reply->part].bytes;
        tw_message_release(&seat->pushes[reply->part]);
    }
    state->stage = reply->form == TW_FORM(LEFT) ? TW_SECOND_ROUND : TW_ANSWERED;
    state->left = rounds->ledger.current.count - 1;
    state->stirred = true;
    while (rounds->first_open_part < rounds->plan->part_count &&
           rounds->parts[rounds->first_open_part].stage == TW_ANSWERED)
        rounds->first_open_part++;
}

tw_status tw_rounds_enter(tw_rounds *rounds, const tw_message *record, tw_error *err)
{
    uint64_t turn = rounds->ledger.turn;
    tw_kind kind = record->head->kind_case;
    if (kind == TW_KIND(REPLY))
        TW_TRY(check_reply(rounds, record, err));
    TW_TRY(tw_ledger_enter(&rounds->ledger, record, err));
    if (kind == TW_KIND(OPENED))
        for (uint32_t rank = 0; rank < rounds->roster.count; rank++)
            rounds->roster.members[rank].newcomer &=
                !tw_opened_includes(record->head->opened, rank);

    if (rounds->ledger.turn != turn) {
        for (uint32_t rank = 0; rank < rounds->seat_room; rank++)
            tw_rounds_unseat(rounds, rank);
        rounds->plan = NULL;
    } else if (kind == TW_KIND(OPENED)) {
        TW_TRY(start_parts(rounds, record->head->opened, err));
    } else {
        advance_part(rounds, record->head->reply);
    }
    return TW_OK;
}

bool tw_rounds_are_pending(const tw_rounds *rounds)
{
    return rounds->begun_count > 0;
}

void tw_rounds_awaited(const tw_rounds *rounds, uint64_t now_ms, bool *awaited)
{
    if (!tw_rounds_are_pending(rounds))
        return;
    part_ref ref = {rounds, rounds->first_open_part};
    if (!rounds->plan)
        tw_roster_awaited(&rounds->roster, &(tw_attendance){tw_gate_arrived, rounds, now_ms},
                          awaited);
    else if (ref.part < rounds->plan->part_count)
        tw_roster_awaited(&rounds->roster, &(tw_attendance){part_arrived, &ref, now_ms}, awaited);
    if (!rounds->ledger.description && !tw_rounds_begun(rounds, 0))
        awaited[0] = true; /* nobody else may create the job */
}
