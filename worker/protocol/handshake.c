#include "worker/protocol/handshake.h"

#include <stdio.h>

#include "base/log.h"
#include "base/system.h"

static tw_status ask_to_join(tw_links *links, uint32_t shard, tw_error *err)
{
    const tw_config *config = links->config;
    tw_link *link = &links->all[shard];
    tw_pb_join join = TW_INIT(JOIN);
    tw_pb_site_claim claim = TW_INIT(SITE_CLAIM);
    if (config->settings.local_steps) {
        if (shard > 0 && !links->has_rank)
            return TW_OK;
        claim.key = config->site.key;
        claim.number = tw_site_of(links->has_rank ? links->rank : config->rank);
        claim.slice = config->site.slice;
        claim.slice_count = config->site.slice_count;
        claim.tensors = links->slice_tensors;
        join.site = &claim;
    }
    join.size = config->local_size;
    join.incarnation = links->incarnation;
    join.job_id = links->job_id;
    join.shard_index = shard;
    join.policy = (tw_pb_policy *)&config->policy;
    join.resume = config->resume;
    join.thin = config->settings.dense_reply;
    join.returning = link->joined.head != NULL;
    if (join.returning)
        tw_backlog_position(&link->backlog, &join.next_turn, &join.next_record);
    else
        join.description = config->local_size > 0 ? &links->description : NULL;
    join.next_turn = join.returning ? join.next_turn : links->settled_turn;
    join.epoch = tw_epoch_in(&links->epoch);
    join.may_move = join.epoch || (links->may_move && join.next_turn > 0);
    link->state = TW_ASKING;
    link->asked_ms = links->now_ms;
    return tw_actions_send(&links->actions, shard, TW_KIND(JOIN), &join, err);
}

/* No server has the job. A worker that was to resume it does not start over in silence. */
static tw_status mind_absent_job(const tw_config *config, tw_error *err)
{
    if (config->must_resume)
        return tw_fail(err, TW_UNAVAILABLE,
                       "job %s must be resumed, but does not exist on %s: check its name and the "
                       "servers' state directories, or start it anew without requiring that",
                       config->job, config->server_list);
    if (config->expects_job)
        tw_log(TW_LOG_WARNING, "there is no job %s to resume on %s, so it starts from step 0",
               config->job, config->server_list);
    return TW_OK;
}

/* Once every shard has answered: who are we, and which job is this? */
static tw_status end_greeting(tw_links *links, tw_error *err)
{
    const tw_config *config = links->config;
    uint64_t highest = 0;
    for (uint32_t shard = 0; shard < links->count; shard++)
        if (links->all[shard].state != TW_GREETED)
            return TW_OK;

    for (uint32_t shard = 0; shard < links->count; shard++) {
        const tw_link *link = &links->all[shard];
        highest = tw_max(highest, link->incarnation);
        if (!links->job_id && (config->resume || config->local_size == 0))
            links->job_id = link->job_id;
        for (uint32_t other = 0; other < shard && !links->epoch.head; other++)
            if (links->all[other].server_id == link->server_id)
                return tw_fail(
                    err, TW_MISMATCH,
                    "%s and %s are the same server, or have copies of one state directory",
                    tw_links_address(links, other), tw_links_address(links, shard));
    }
    if (!links->job_id && !links->incarnation && config->local_size > 0)
        TW_TRY(mind_absent_job(config, err));
    /* One above the highest, with a random lower half to break ties. */
    if (!links->incarnation)
        links->incarnation = ((highest >> 32) + 1) << 32 | tw_random_u64() >> 32;
    links->greeting = false;
    for (uint32_t shard = 0; shard < links->count; shard++)
        TW_TRY(ask_to_join(links, shard, err));
    return TW_OK;
}

tw_status tw_handshake_take_welcome(tw_links *links, uint32_t shard, const tw_pb_welcome *welcome,
                                    tw_error *err)
{
    tw_link *link = &links->all[shard];
    link->server_id = welcome->server_id;
    link->job_id = welcome->job_id;
    link->incarnation = welcome->incarnation;
    link->features = tw_features_read(welcome->features, welcome->n_features);
    link->embedded = welcome->embedded;
    link->window_bytes = welcome->window_bytes;
    link->state = TW_GREETED;
    link->lost_ms = 0;
    link->greeted_ms = links->now_ms;

    char holder[sizeof(tw_address) + 8];
    snprintf(holder, sizeof holder, "server %s", tw_links_address(links, shard));
    TW_TRY(tw_features_check(&links->config->settings, link->features, holder, err));
    if (links->config->policy.deadline_ms && !tw_features_include(link->features, TW_FEATURE_EVICT))
        return tw_fail(err, TW_MISMATCH,
                       "a deadline needs the feature 'evict', which %s lacks: upgrade thinwire "
                       "there, or set no deadline",
                       holder);
    if (!tw_features_include(link->features, TW_FEATURE_EPOCHS))
        links->stays = links->has_old_server = true;
    links->may_move = tw_links_can_move(links) && (links->may_move || welcome->may_move);
    if (links->greeting && links->may_move && !links->surveyed)
        return tw_links_strand(links, err);
    return links->greeting ? end_greeting(links, err) : ask_to_join(links, shard, err);
}

/* Each shard chooses by the founders that it has heard, who may not be the same if the job can
 * start without some. */
tw_status tw_handshake_note_choices(tw_links *links, const tw_pb_settings *settings, tw_error *err)
{
    uint32_t spread = (uint32_t)tw_max(settings->spread, 1);
    if (links->spread && (links->spread != spread || links->adaptive != settings->adaptive))
        return tw_fail(err, TW_MISMATCH,
                       "the shards created job %s with different %s, since its workers are of "
                       "different versions: upgrade them all, and create the job anew",
                       links->config->job, links->spread != spread ? "spreads" : "ranks");
    links->spread = spread;
    links->adaptive = settings->adaptive;
    return TW_OK;
}

static tw_status take_rank(tw_links *links, uint32_t rank, tw_error *err)
{
    if (links->has_rank && links->rank != rank) {
        links->has_rank = false;
        links->incarnation = 0;
        return tw_links_rejoin_because(links, "its number has gone to another site", err);
    }
    links->rank = rank;
    links->has_rank = true;
    for (uint32_t shard = 1; shard < links->count; shard++)
        if (links->all[shard].state == TW_GREETED)
            TW_TRY(ask_to_join(links, shard, err));
    return TW_OK;
}

tw_status tw_handshake_take_joined(tw_links *links, uint32_t shard, const tw_message *message,
                                   tw_error *err)
{
    const tw_pb_joined *joined = message->head->joined;
    tw_link *link = &links->all[shard];
    if (link->joined.head && !links->surveyed)
        tw_log(TW_LOG_INFO, "server %s is back", tw_links_address(links, shard));
    if (!links->job_id)
        links->job_id = joined->job_id;
    if (links->config->settings.local_steps && shard == 0)
        TW_TRY(take_rank(links, joined->rank, err));
    if (joined->description)
        TW_TRY(tw_handshake_note_choices(links, joined->description->settings, err));
    /* Only being admitted says from which turn we count, so coming back never makes us active. */
    link->active = joined->active && (link->active || !link->joined.head);
    if (!link->joined.head) {
        link->joined = tw_message_retain(message);
        tw_backlog_restart(&link->backlog, joined->first_turn);
        links->round_trip_ms = tw_max(links->round_trip_ms, links->now_ms - link->asked_ms);
    }
    link->state = TW_UP;
    link->generation++;
    link->answered = link->lacks_workers = false;
    link->dispensable = joined->dispensable;
    links->may_move |= joined->may_move && tw_links_can_move(links);
    link->down_since_ms = 0;
    if (links->commit.head)
        TW_TRY(tw_links_send_packet(links, shard, links->commit, err));
    return joined->gone
               ? tw_links_rejoin_because(links, "the job has gone on without this worker", err)
               : TW_OK;
}
