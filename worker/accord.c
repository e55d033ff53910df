#include "worker/accord.h"

#include <string.h>
#include <xxhash.h>

#include "replica/intent.h"

typedef struct {
    uint64_t intent_bytes, intent_hash, probe_hash, abstains;
    double error_squares;
} ballot;

static tw_status parse_share(const tw_buffer *all, size_t offset, size_t bytes, tw_message *begin,
                             tw_error *err)
{
    tw_packet packet = {.head = tw_buffer_create(bytes)};
    if (!packet.head)
        return tw_no_memory(err);
    memcpy(packet.head->data, all->data + offset, bytes);
    tw_status status = tw_message_parse(packet, begin, err);
    tw_packet_release(&packet);
    return status;
}

static tw_status compare_shares(const tw_client *client, const ballot *ballots,
                                const tw_buffer *all, size_t share_bytes, tw_error *err)
{
    uint32_t first_rank = tw_config_first_rank(&client->config);
    tw_message leader = {0}, member = {0};
    tw_status status = parse_share(all, 0, ballots[0].intent_bytes, &leader, err);
    for (uint32_t i = 1; i < client->config.local_size && status == TW_OK; i++) {
        tw_difference difference;
        status = parse_share(all, i * share_bytes, ballots[i].intent_bytes, &member, err);
        if (status == TW_OK &&
            tw_intents_differ(client->replica->description, leader.head->begin->intent,
                              member.head->begin->intent, &difference))
            status = tw_ranks_disagree(&difference, first_rank, first_rank + i, err);
        tw_message_release(&member);
    }
    tw_message_release(&leader);
    return status;
}

/* Unequal bytes may be harmless, as when only rank 0 brings the job's id. */
static tw_status compare_intents(tw_client *client, const ballot *ballots, const tw_buffer *own,
                                 tw_error *err)
{
    size_t share_bytes = 0;
    for (uint32_t i = 0; i < client->config.local_size; i++)
        share_bytes = tw_max(share_bytes, ballots[i].intent_bytes);
    tw_buffer *all = tw_buffer_create(share_bytes * client->config.local_size);
    if (!all)
        return tw_no_memory(err);
    memcpy(all->data + share_bytes * client->config.local_rank, own->data, own->size);
    tw_status status = tw_node_all_gather(client->node, TW_ON_HOST, all->data, share_bytes, err);
    if (status == TW_OK) {
        status = compare_shares(client, ballots, all, share_bytes, err);
        /* A node that has only just joined fails alone. */
        if (status == TW_MISMATCH && (client->contributed || client->replica->turn == 0))
            tw_links_abort(&client->links, err);
    }
    tw_buffer_release(all);
    return status;
}

static tw_status vote(tw_client *client, const tw_buffer *intent, ballot *ballots, tw_error *err)
{
    ballot *own = &ballots[client->config.local_rank];
    own->intent_bytes = intent->size;
    own->intent_hash = XXH3_64bits(intent->data, intent->size);
    TW_TRY(tw_node_all_gather(client->node, TW_ON_HOST, ballots, sizeof *own, err));
    for (uint32_t i = 1; i < client->config.local_size; i++)
        if (ballots[i].intent_hash != ballots[0].intent_hash)
            return compare_intents(client, ballots, intent, err);
    return TW_OK;
}

/* Takes over the hashes of a member that differs, so that the shards see the node stray. */
static tw_status share_stray_probe(tw_client *client, const ballot *ballots, tw_error *err)
{
    size_t bytes = client->replica->description->span_count * sizeof(uint32_t);
    uint32_t stray = 1;
    while (stray < client->config.local_size && ballots[stray].probe_hash == ballots[0].probe_hash)
        stray++;
    if (stray == client->config.local_size)
        return TW_OK;

    tw_buffer *theirs = tw_buffer_create(bytes);
    if (!theirs)
        return tw_no_memory(err);
    uint32_t *own = client->probe.hashes;
    memcpy(theirs->data, own, bytes);
    tw_status status = tw_node_broadcast(client->node, TW_ON_HOST, theirs->data, bytes, stray, err);
    /* Either of the two may be the one that is wrong, so the result must equal neither. */
    for (size_t i = 0; i < bytes / sizeof *own; i++)
        if (own[i] != ((const uint32_t *)theirs->data)[i])
            own[i] = ~(own[i] ^ ((const uint32_t *)theirs->data)[i]);
    tw_buffer_release(theirs);
    return status;
}

tw_status tw_accord_reach(tw_client *client, const tw_pb_intent *intent, bool abstains, bool probed,
                          tw_accord *accord, tw_error *err)
{
    const tw_config *config = &client->config;
    ballot ballots[TW_MAX_NODE_SIZE];
    ballots[config->local_rank] =
        (ballot){.abstains = abstains, .error_squares = accord->error_squares};

    if (client->node) {
        if (probed)
            ballots[config->local_rank].probe_hash = XXH3_64bits(
                client->probe.hashes, client->replica->description->span_count * sizeof(uint32_t));
        tw_pb_begin begin = TW_INIT(BEGIN);
        begin.intent = (tw_pb_intent *)intent;
        tw_packet packet;
        TW_TRY(tw_packet_create(TW_KIND(BEGIN), &begin, NULL, &packet, err));
        tw_status status = vote(client, packet.head, ballots, err);
        tw_packet_release(&packet);
        TW_TRY(status);
        if (probed)
            TW_TRY(share_stray_probe(client, ballots, err));
    }

    accord->abstainer_count = 0;
    accord->error_squares = 0;
    for (uint32_t i = 0; i < config->local_size; i++) {
        accord->error_squares += ballots[i].error_squares;
        if (ballots[i].abstains)
            accord->abstainers[accord->abstainer_count++] = tw_config_first_rank(config) + i;
    }
    accord->contributors = config->local_size - accord->abstainer_count;
    return TW_OK;
}

tw_status tw_accord_merge(tw_client *client, uint8_t *given, size_t count, tw_error *err)
{
    if (!client->node || count == 0)
        return TW_OK;
    memmove(given + count * client->config.local_rank, given, count);
    TW_TRY(tw_node_all_gather(client->node, TW_ON_HOST, given, count, err));
    for (size_t i = count; i < count * client->config.local_size; i++)
        given[i % count] |= given[i];
    return TW_OK;
}
