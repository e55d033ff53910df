#include "server/watch.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/text.h"

static const uint64_t TICK_MS = 50, FIRST_NOTICE_MS = 10000, NEXT_NOTICE_MS = 30000;
enum { MOST_NAMED = 8 };

void tw_watch_record(tw_job *job, const tw_message *record)
{
    job->waiting_since_ms = 0;
    job->progress_ms = job->host->now_ms;
    if (record->head->kind_case != TW_KIND(OPENED))
        return;
    const tw_pb_opened *opened = record->head->opened;
    for (size_t i = 0; i < opened->n_abstainers && job->rounds.ledger.shard == 0; i++)
        tw_job_log(job, TW_LOG_INFO, "rank %u abstains from step %" PRIu64, opened->abstainers[i],
                   opened->intent->step);
}

static tw_status announce(tw_job *job, char *text, tw_error *err)
{
    tw_pb_notice notice = TW_INIT(NOTICE);
    notice.text = text;
    tw_job_log(job, TW_LOG_WARNING, "%s", text);
    for (size_t i = 0; i < job->peer_count; i++)
        TW_TRY(tw_job_tell(job, job->peers[i], TW_KIND(NOTICE), &notice, err));
    return TW_OK;
}

static void name_member(char *text, size_t capacity, const tw_member *member, uint32_t rank)
{
    if (member->size == 1)
        tw_text_append(text, capacity, "rank %u", rank);
    else
        tw_text_append(text, capacity, "ranks %u to %u", rank, rank + member->size - 1);
}

tw_status tw_watch_departures(tw_job *job, tw_error *err)
{
    for (uint32_t rank = 0; rank < job->rounds.roster.count; rank++) {
        tw_member *member = &job->rounds.roster.members[rank];
        if (!member->left_out)
            continue;
        member->left_out = false;
        char text[128] = "going on without ";
        name_member(text, sizeof text, member, rank);
        tw_text_append(text, sizeof text, " from step %" PRIu64, job->rounds.ledger.step);
        TW_TRY(announce(job, text, err));
    }
    return TW_OK;
}

static const char *whereabouts(const tw_member *member)
{
    if (!member->connected)
        return member->incarnation ? "disconnected" : "never joined";
    return member->standing == TW_STANDING(ACTIVE) ? "connected" : "catching up";
}

/* Appends "waiting for rank 1 (disconnected) at step 12". */
static void describe_wait(const tw_job *job, char *text, size_t capacity)
{
    const tw_roster *roster = &job->rounds.roster;
    bool awaited[TW_MAX_WORKERS] = {false};
    tw_rounds_awaited(&job->rounds, job->host->now_ms, awaited);

    size_t count = 0;
    tw_text_append(text, capacity, "waiting for ");
    for (uint32_t rank = 0; rank < roster->count; rank++) {
        if (!awaited[rank] || count++ >= MOST_NAMED)
            continue;
        tw_text_append(text, capacity, "%s", count > 1 ? ", " : "");
        name_member(text, capacity, &roster->members[rank], rank);
        tw_text_append(text, capacity, " (%s)", whereabouts(&roster->members[rank]));
    }
    if (count > MOST_NAMED)
        tw_text_append(text, capacity, " and %zu more", count - MOST_NAMED);
    if (count == 0 && tw_ledger_awaits_commit(&job->rounds.ledger))
        tw_text_append(text, capacity, "the workers to hear from the other shards");
    else if (count == 0)
        tw_text_append(text, capacity, "the disk or the optimizer of shard %u",
                       job->rounds.ledger.shard);
    tw_text_append(text, capacity, " at step %" PRIu64, job->rounds.ledger.step);
}

/* A peer that cannot keep up with the records must not make us hold them all. */
static void drop_laggards(tw_job *job)
{
    uint64_t most_bytes = 64 * TW_MIB + 4 * job->reserved_bytes;
    for (size_t i = job->peer_count; i-- > 0;) {
        tw_peer *peer = job->peers[i];
        if (tw_net_backlog(job->host->net, peer->stream) <= most_bytes)
            continue;
        tw_job_log(job, TW_LOG_WARNING, "%s is too far behind, and must start over", peer->address);
        tw_job_dismiss(job, peer, NULL, false);
    }
}

tw_status tw_watch_tick(tw_job *job, tw_error *err)
{
    uint64_t now_ms = job->host->now_ms;
    if (now_ms < job->next_tick_ms)
        return TW_OK;
    job->next_tick_ms = now_ms + TICK_MS;
    tw_rounds_stir(&job->rounds);
    drop_laggards(job);

    if (!tw_rounds_are_pending(&job->rounds)) {
        job->waiting_since_ms = 0;
        return TW_OK;
    }
    if (!job->waiting_since_ms) {
        job->waiting_since_ms = now_ms;
        job->next_notice_ms = now_ms + FIRST_NOTICE_MS;
    }

    char text[512] = "";
    uint64_t timeout_ms = job->rounds.roster.policy.timeout_ms;
    if (now_ms >= job->progress_ms + timeout_ms) {
        tw_error why;
        describe_wait(job, text, sizeof text);
        tw_error_set(&why, TW_UNAVAILABLE, "timed out after %s s %s",
                     tw_text_number((double)timeout_ms / 1000).text, text);
        tw_job_fail(job, &why);
    } else if (now_ms >= job->next_notice_ms) {
        job->next_notice_ms = now_ms + NEXT_NOTICE_MS;
        describe_wait(job, text, sizeof text);
        TW_TRY(announce(job, text, err));
    }
    return TW_OK;
}

tw_status tw_watch_status(const tw_job *job, tw_pb_job_status *status, tw_roster_view *view,
                          tw_error *err)
{
    const tw_ledger *ledger = &job->rounds.ledger;
    bool awaited[TW_MAX_WORKERS] = {false};
    tw_rounds_awaited(&job->rounds, job->host->now_ms, awaited);

    *status = (tw_pb_job_status)TW_INIT(JOB_STATUS);
    status->job = (char *)job->name;
    status->shard_index = ledger->shard;
    status->shard_count = ledger->description ? ledger->description->shard_count : 0;
    status->step = ledger->step;
    status->turn = ledger->turn;
    status->roster = &view->roster;
    status->waited_ms = job->waiting_since_ms ? job->host->now_ms - job->waiting_since_ms : 0;
    return tw_roster_view_take(view, &job->rounds.roster, awaited, err);
}
