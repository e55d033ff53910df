#include "worker/protocol/links.h"

#include <stdlib.h>

/* The training is done, so a server that is gone is not worth the whole timeout. */
static const uint64_t LEAVE_MS = 60000;

const char *tw_links_address(const tw_links *links, uint32_t shard)
{
    return links->config->servers[links->all[shard].server].text;
}

tw_status tw_links_open(tw_links *links, const tw_config *config, tw_error *err)
{
    links->config = config;
    links->all = calloc(config->shard_count, sizeof *links->all);
    if (!links->all)
        return tw_no_memory(err);
    for (; links->count < config->shard_count; links->count++)
        links->all[links->count].server = links->count;
    return TW_OK;
}

void tw_links_close(tw_links *links)
{
    for (uint32_t shard = 0; shard < links->count; shard++) {
        tw_message_release(&links->all[shard].joined);
        tw_backlog_free(&links->all[shard].backlog);
    }
    tw_packet_release(&links->commit);
    tw_message_release(&links->epoch);
    tw_actions_free(&links->actions);
    free(links->all);
    free(links->slice_tensors.data);
}

tw_status tw_links_disconnect(tw_links *links, uint32_t shard, tw_error *err)
{
    return tw_actions_add(&links->actions, (tw_action){.kind = TW_DISCONNECT, .slot = shard}, err);
}

tw_status tw_links_send_packet(tw_links *links, uint32_t shard, tw_packet packet, tw_error *err)
{
    return tw_actions_add(&links->actions,
                          (tw_action){.kind = TW_SEND, .slot = shard, .packet = packet}, err);
}

tw_status tw_links_send(tw_links *links, uint32_t shard, tw_kind kind, const void *body,
                        tw_error *err)
{
    return links->all[shard].state == TW_UP
               ? tw_actions_send(&links->actions, shard, kind, body, err)
               : TW_OK;
}

bool tw_link_is_new(const tw_link *link, uint64_t *generation)
{
    if (link->state != TW_UP || link->generation == *generation)
        return false;
    *generation = link->generation;
    return true;
}

bool tw_links_all_have(const tw_links *links, tw_feature feature)
{
    for (uint32_t shard = 0; shard < links->count; shard++)
        if (!tw_features_include(links->all[shard].features, feature))
            return false;
    return true;
}

bool tw_links_may_spread(const tw_links *links)
{
    const tw_config *config = links->config;
    bool may = config->optimizer && config->settings.spread == 0;
    for (const tw_link *link = links->all; link < links->all + links->count; link++)
        may &= tw_features_include(link->features, TW_FEATURE_SPREAD) && !link->embedded;
    return may;
}

tw_status tw_links_greet(tw_links *links, uint32_t slot, uint32_t server, tw_error *err)
{
    const tw_config *config = links->config;
    tw_pb_hello hello = TW_INIT(HELLO);
    hello.version = TW_PROTOCOL_VERSION;
    hello.job = (char *)config->job;
    hello.rank = tw_config_first_rank(config);
    hello.is_site = config->settings.local_steps;
    hello.features = tw_feature_names;
    hello.n_features = TW_FEATURE_COUNT;
    tw_action connect = {.kind = TW_CONNECT, .slot = slot, .server = server};
    TW_TRY(tw_actions_add(&links->actions, connect, err));
    return tw_actions_send(&links->actions, slot, TW_KIND(HELLO), &hello, err);
}

tw_status tw_links_connect(tw_links *links, uint32_t shard, tw_error *err)
{
    links->all[shard].state = TW_GREETING;
    return tw_links_greet(links, shard, links->all[shard].server, err);
}

/* A watcher has the default settings, and needs only to find the job. */
bool tw_links_can_move(const tw_links *links)
{
    return !links->stays && tw_settings_let_shards_move(&links->config->settings);
}

tw_status tw_links_rejoin_because(tw_links *links, const char *why, tw_error *err)
{
    if (links->leaving)
        return TW_OK;
    links->must_rejoin = true;
    return tw_fail(err, TW_UNAVAILABLE, "%s", why);
}

uint64_t tw_links_timeout_ms(const tw_links *links)
{
    uint64_t timeout_ms = links->config->policy.timeout_ms;
    return links->leaving ? tw_min(timeout_ms, LEAVE_MS) : timeout_ms;
}

/* ---- Exchanges with every shard ---- */

tw_status tw_links_strand(tw_links *links, tw_error *err)
{
    links->stranded = true;
    for (uint32_t shard = 0; shard < links->count; shard++) {
        links->all[shard].state = TW_DOWN;
        TW_TRY(tw_links_disconnect(links, shard, err));
    }
    return TW_OK;
}

tw_status tw_links_enter(tw_links *links, const tw_epoch_view *view, bool afresh, tw_error *err)
{
    const tw_pb_epoch *epoch = view ? view->epoch : NULL;
    if (afresh && tw_epoch_id(epoch) != tw_epoch_id(tw_epoch_in(&links->epoch)))
        tw_packet_release(&links->commit);
    TW_TRY(tw_epoch_keep(&links->epoch, epoch, err));
    links->settled_turn = view ? view->settled_turn : 0;
    links->stranded = false;
    links->rested = true;
    links->greeting = afresh;
    links->round_trip_ms = afresh ? 0 : links->round_trip_ms;
    for (uint32_t shard = 0; shard < links->count; shard++) {
        tw_link *link = &links->all[shard];
        link->server = view ? view->shards[shard].place : shard;
        link->lost_ms = 0;
        if (afresh)
            tw_message_release(&link->joined);
        TW_TRY(tw_links_connect(links, shard, err));
    }
    return TW_OK;
}

tw_status tw_links_join(tw_links *links, tw_pb_description description, tw_error *err)
{
    links->description = description;
    links->surveyed = false;
    for (uint32_t shard = 0; shard < links->count; shard++)
        tw_message_release(&links->all[shard].joined);
    TW_TRY(tw_links_strand(links, err));
    return links->may_move ? TW_OK : tw_links_enter(links, NULL, true, err);
}

bool tw_links_are_up(const tw_links *links)
{
    for (uint32_t shard = 0; shard < links->count; shard++)
        if (links->all[shard].state < TW_UP)
            return false;
    return true;
}

bool tw_links_have_joined(const tw_links *links)
{
    for (uint32_t shard = 0; shard < links->count; shard++)
        if (!links->all[shard].joined.head)
            return false;
    return true;
}

tw_status tw_links_commit(tw_links *links, uint64_t turn, float scale, tw_error *err)
{
    tw_pb_commit commit = TW_INIT(COMMIT);
    commit.turn = turn;
    commit.scale = scale;
    tw_packet_release(&links->commit);
    TW_TRY(tw_packet_create(TW_KIND(COMMIT), &commit, NULL, &links->commit, err));
    for (uint32_t shard = 0; shard < links->count; shard++)
        if (links->all[shard].state == TW_UP)
            TW_TRY(tw_links_send_packet(links, shard, links->commit, err));
    return TW_OK;
}

tw_status tw_links_ask_all(tw_links *links, tw_kind kind, bool anew, bool *answered, tw_error *err)
{
    *answered = true;
    for (uint32_t shard = 0; shard < links->count; shard++) {
        tw_link *link = &links->all[shard];
        link->asked_generation = anew ? 0 : link->asked_generation;
        if (tw_link_is_new(link, &link->asked_generation)) {
            link->answered = false;
            link->active = link->awaits_admission = kind == TW_KIND(READY);
            TW_TRY(tw_actions_send(&links->actions, shard, kind, NULL, err));
        }
        *answered &= kind == TW_KIND(LEAVE)
                         ? link->state == TW_LEFT
                         : link->asked_generation == link->generation && link->answered;
    }
    return TW_OK;
}

uint64_t tw_links_answered_turn(const tw_links *links)
{
    uint64_t turn = 0;
    for (uint32_t shard = 0; shard < links->count; shard++)
        turn = tw_max(turn, links->all[shard].answered_turn);
    return turn;
}

void tw_links_abort(tw_links *links, const tw_error *why)
{
    tw_packet packet;
    if (tw_failure_pack(why, true, &packet) != TW_OK)
        return;
    for (uint32_t shard = 0; shard < links->count; shard++)
        if (links->all[shard].state == TW_UP)
            tw_links_send_packet(links, shard, packet, NULL);
    tw_packet_release(&packet);
}
