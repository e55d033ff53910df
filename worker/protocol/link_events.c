#include "worker/protocol/link_events.h"

#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "base/text.h"
#include "worker/protocol/handshake.h"

static const uint64_t RETRY_MS = 100, RESTING_RETRY_MS = 1000, GREET_AGAIN_MS = 5000;
static const uint64_t FIRST_NOTICE_MS = 10000, NEXT_NOTICE_MS = 30000;
/* A shard that is waiting says so twice a minute, and it is the one to call the timeout. */
static const uint64_t SHARD_SLACK_MS = 45000;

/* ---- Events ---- */

static void take_notice(tw_links *links, const char *text)
{
    /* Every shard says the same at about the same time. */
    bool repeated = strncmp(text, links->last_notice, sizeof links->last_notice - 1) == 0 &&
                    links->now_ms < links->last_notice_ms + FIRST_NOTICE_MS;
    if (repeated)
        return;
    snprintf(links->last_notice, sizeof links->last_notice, "%s", text);
    links->last_notice_ms = links->now_ms;
    tw_log(TW_LOG_WARNING, "%s", text);
}

static tw_status take_record(tw_links *links, tw_link *link, const tw_message *record,
                             tw_error *err)
{
    const tw_pb_message *head = record->head;
    if (head->kind_case == TW_KIND(OPENED) && head->opened->intent->founding) {
        if (!links->job_id)
            links->job_id = head->opened->intent->founding->job_id;
        TW_TRY(tw_handshake_note_choices(links, head->opened->intent->founding->settings, err));
    }
    if (head->kind_case == TW_KIND(OPENED) && head->opened->intent->on_quorum && link->active &&
        !link->awaits_admission && !tw_opened_knows(head->opened, links->rank))
        link->missed_round = true;
    return links->leaving ? TW_OK : tw_backlog_add(&link->backlog, record, err);
}

static tw_status take_member_message(tw_links *links, uint32_t shard, const tw_message *message,
                                     tw_error *err)
{
    const tw_pb_message *head = message->head;
    tw_link *link = &links->all[shard];
    switch (head->kind_case) {
    case TW_KIND(OPENED):
    case TW_KIND(REPLY):
        return take_record(links, link, message, err);
    case TW_KIND(COPY):
        return links->on_copy ? links->on_copy(links->copy_context, shard, message, err) : TW_OK;
    case TW_KIND(ADMITTED):
        link->answered = true;
        link->awaits_admission = link->missed_round = link->lacks_workers = false;
        link->answered_turn = head->admitted->turn;
        return TW_OK;
    case TW_KIND(POSITION):
        link->answered = true;
        link->lacks_workers = head->position->lacks_workers;
        link->answered_turn = head->position->turn;
        return TW_OK;
    case TW_KIND(NOTICE):
        take_notice(links, head->notice->text);
        return TW_OK;
    case TW_KIND(STRAY):
        take_notice(links, head->stray->text);
        return tw_links_rejoin_because(links, "its weights are no longer the job's", err);
    case TW_KIND(REGROUP):
        links->regroup_turn = head->regroup->turn;
        links->regroup_ms = links->now_ms;
        return TW_OK;
    case TW_KIND(RIVAL):
        links->rival_ms = links->now_ms;
        return TW_OK;
    case TW_KIND(LEFT):
        link->state = TW_LEFT;
        return tw_links_disconnect(links, shard, err);
    default:
        return tw_fail(err, TW_INVALID, "unexpected message: %s", tw_message_name(message));
    }
}

static tw_status look_elsewhere(tw_links *links, tw_error *err)
{
    if (!tw_settings_let_shards_move(&links->config->settings) || links->has_old_server)
        return tw_fail(err, TW_MISMATCH,
                       "job %s has moved to other servers: a worker needs the job's own settings "
                       "to follow it, and every server the feature 'epochs'",
                       links->config->job);
    links->may_move = true;
    links->stays = false;
    return tw_links_strand(links, err);
}

static tw_status take_message(tw_links *links, uint32_t shard, const tw_message *message,
                              tw_error *err)
{
    const tw_pb_message *head = message->head;
    const tw_link *link = &links->all[shard];
    if (head->kind_case != TW_KIND(RIVAL) &&
        (head->kind_case != TW_KIND(NOTICE) || links->config->local_size > 0))
        links->heard_ms = links->now_ms;

    if (link->state == TW_GREETING && head->kind_case == TW_KIND(WELCOME))
        return tw_handshake_take_welcome(links, shard, head->welcome, err);
    if (link->state == TW_ASKING && head->kind_case == TW_KIND(JOINED))
        return tw_handshake_take_joined(links, shard, message, err);
    if (link->state >= TW_ASKING && head->kind_case == TW_KIND(ELSEWHERE))
        return look_elsewhere(links, err);
    if (link->state == TW_UP)
        return take_member_message(links, shard, message, err);
    return tw_fail(err, TW_INVALID, "unexpected message: %s", tw_message_name(message));
}

static tw_status take_packet(tw_links *links, uint32_t shard, tw_packet packet, tw_error *err)
{
    tw_message message = {0};
    tw_status status = tw_message_parse(packet, &message, err);
    bool names_server = status != TW_OK;
    if (status == TW_OK && message.head->kind_case == TW_KIND(FAILURE)) {
        status = tw_failure_unpack(message.head->failure, err);
        names_server = !message.head->failure->job_wide;
    } else if (status == TW_OK) {
        status = take_message(links, shard, &message, err);
        names_server = status == TW_INVALID;
    }
    tw_message_release(&message);
    return names_server ? tw_wrap(err, status, "server %s", tw_links_address(links, shard))
                        : status;
}

static tw_status take_closed(tw_links *links, uint32_t shard, const tw_net_event *event,
                             tw_error *err)
{
    tw_link *link = &links->all[shard];
    if (event->status != TW_UNAVAILABLE)
        return tw_fail(err, event->status, "server %s: %s", tw_links_address(links, shard),
                       event->text);
    if (link->state == TW_UP)
        tw_log(TW_LOG_WARNING, "lost server %s: %s", tw_links_address(links, shard), event->text);
    if (link->state == TW_GREETED)
        link->down_since_ms = 0;
    if (!link->lost_ms)
        link->lost_ms =
            tw_max(links->now_ms - tw_min(event->silent_ms, links->now_ms - 1), links->woke_ms);
    link->state = TW_DOWN;
    link->tried_ms = link->down_since_ms ? links->now_ms : 0;
    snprintf(link->cause, sizeof link->cause, "%s", event->text);
    return TW_OK;
}

/* ---- Time ---- */

static bool is_missing(const tw_link *link)
{
    return link->state == TW_DOWN || link->state == TW_GREETING || link->state == TW_ASKING;
}

static tw_status mind_missing(tw_links *links, uint32_t shard, tw_error *err)
{
    tw_link *link = &links->all[shard];
    uint64_t timeout_ms = tw_links_timeout_ms(links);
    const char *cause = *link->cause ? link->cause : "it does not answer";
    if (!link->down_since_ms || links->rested) {
        link->down_since_ms = links->now_ms;
        link->next_notice_ms = links->now_ms + FIRST_NOTICE_MS;
    }

    if (links->now_ms >= link->down_since_ms + timeout_ms)
        return tw_fail(err, TW_UNAVAILABLE, "timed out after %s s waiting for server %s: %s",
                       tw_text_number((double)timeout_ms / 1000).text,
                       tw_links_address(links, shard), cause);
    if (links->now_ms >= link->next_notice_ms) {
        link->next_notice_ms = links->now_ms + NEXT_NOTICE_MS;
        tw_log(TW_LOG_WARNING, "waiting for server %s: %s", tw_links_address(links, shard), cause);
    }
    uint64_t retry_ms = link->tried_ms + (links->resting ? RESTING_RETRY_MS : RETRY_MS);
    return link->state == TW_DOWN && links->now_ms >= retry_ms ? tw_links_connect(links, shard, err)
                                                               : TW_OK;
}

/* While a joiner waits for one server, the job may be founded again on the others. */
static tw_status greet_again(tw_links *links, tw_error *err)
{
    for (uint32_t shard = 0; shard < links->count; shard++) {
        const tw_link *link = &links->all[shard];
        if (link->state != TW_GREETED || links->now_ms < link->greeted_ms + GREET_AGAIN_MS)
            continue;
        TW_TRY(tw_links_disconnect(links, shard, err));
        TW_TRY(tw_links_connect(links, shard, err));
    }
    return TW_OK;
}

static tw_status mind_time(tw_links *links, tw_error *err)
{
    const tw_config *config = links->config;
    bool missing = false, cut_off = false;
    for (uint32_t shard = 0; shard < links->count; shard++) {
        tw_link *link = &links->all[shard];
        if (link->state == TW_GREETED)
            link->down_since_ms = 0;
        if (!is_missing(link))
            continue;
        TW_TRY(mind_missing(links, shard, err));
        missing = true;
        cut_off |= links->now_ms > link->down_since_ms + config->policy.grace_ms;
    }
    if (links->greeting && !links->may_move && tw_links_can_move(links))
        TW_TRY(greet_again(links, err));
    /* The shard that we cannot reach may have gone on without us, and then the others must too. */
    for (uint32_t shard = 0; cut_off && shard < links->count; shard++) {
        bool may_pause = config->policy.min_workers > 0 || links->all[shard].dispensable;
        if (may_pause && links->all[shard].state == TW_UP && links->all[shard].active) {
            links->all[shard].active = false;
            TW_TRY(tw_actions_send(&links->actions, shard, TW_KIND(PAUSE), NULL, err));
        }
    }

    if (missing || links->rested)
        links->heard_ms = links->now_ms;
    links->rested = false;
    uint64_t patience_ms = config->policy.timeout_ms + (config->local_size ? SHARD_SLACK_MS : 0);
    if (links->now_ms > links->heard_ms + patience_ms && links->on_copy && !links->all[0].active)
        return tw_fail(err, TW_UNAVAILABLE,
                       "rank %u cannot catch up with job %s: it timed out after %s s in which no "
                       "part of its copy arrived. It needs a faster link, or a longer timeout",
                       config->rank, config->job, tw_text_number((double)patience_ms / 1000).text);
    if (links->now_ms > links->heard_ms + patience_ms)
        return tw_fail(
            err, TW_UNAVAILABLE, "timed out after %s s in which job %s on %s did not move",
            tw_text_number((double)patience_ms / 1000).text, config->job, config->server_list);
    return TW_OK;
}

tw_status tw_links_take_event(tw_links *links, uint32_t shard, const tw_net_event *event,
                              uint64_t now_ms, tw_error *err)
{
    /* We were stopped, or busy: that is no time in which a server failed to answer. */
    if (now_ms > links->now_ms + FIRST_NOTICE_MS)
        links->woke_ms = now_ms;
    links->rested |= links->resting || links->woke_ms == now_ms;
    links->now_ms = now_ms;
    links->received_bytes += tw_packet_bytes(event->packet);
    if (event->type == TW_NET_PACKET)
        TW_TRY(take_packet(links, shard, event->packet, err));
    else if (event->type == TW_NET_CLOSED)
        TW_TRY(take_closed(links, shard, event, err));
    return links->stranded ? TW_OK : mind_time(links, err);
}
