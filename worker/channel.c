#include "worker/channel.h"

#include <stdlib.h>

#include "base/system.h"

static const uint64_t WAIT_MS = 50;

tw_status tw_channel_open(tw_channel *channel, tw_error *err)
{
    const tw_config *config = channel->config;
    if (config->local_rank > 0)
        return TW_OK;
    channel->streams = calloc(config->shard_count, sizeof *channel->streams);
    if (!channel->streams)
        return tw_no_memory(err);
    tw_credentials credentials = tw_credentials_from_env();
    if (config->token)
        credentials.token = config->token;
    return tw_net_create_client(&credentials, &channel->net, err);
}

void tw_channel_close(tw_channel *channel)
{
    for (uint32_t shard = 0; channel->net && shard < channel->config->shard_count; shard++)
        tw_channel_disconnect(channel, shard);
    tw_net_destroy(channel->net);
    free(channel->streams);
    channel->net = NULL;
    channel->streams = NULL;
}

tw_status tw_channel_connect(tw_channel *channel, uint32_t shard, tw_error *err)
{
    if (!channel->net)
        return TW_OK;
    return tw_net_connect(channel->net, channel->config->servers[shard].text,
                          &channel->streams[shard], err);
}

void tw_channel_disconnect(tw_channel *channel, uint32_t shard)
{
    if (channel->net && channel->streams[shard]) {
        tw_net_close(channel->net, channel->streams[shard]);
        channel->streams[shard] = 0;
    }
}

void tw_channel_send(tw_channel *channel, uint32_t shard, tw_packet packet)
{
    channel->sent_bytes += tw_packet_bytes(packet);
    if (channel->net && channel->streams[shard])
        tw_net_send(channel->net, channel->streams[shard], packet);
}

static void take_event(tw_channel *channel, bool wait, tw_channel_event *event)
{
    tw_net_event *net = &event->net;
    tw_net_poll(channel->net, wait ? WAIT_MS : 0, net);
    event->now_ms = tw_now_ms();
    if (net->type != TW_NET_PACKET)
        net->packet = (tw_packet){0};
    if (net->type == TW_NET_NOTHING)
        return;

    while (event->shard < channel->config->shard_count &&
           channel->streams[event->shard] != net->stream)
        event->shard++;
    if (event->shard == channel->config->shard_count) {
        tw_packet_release(&net->packet);
        net->type = TW_NET_NOTHING;
    } else if (net->type == TW_NET_CLOSED) {
        channel->streams[event->shard] = 0;
    }
}

static tw_status share_buffer(tw_channel *channel, tw_buffer **buffer, size_t bytes, tw_error *err)
{
    if (bytes == 0)
        return TW_OK;
    if (!*buffer && !(*buffer = tw_buffer_create(bytes)))
        return tw_no_memory(err);
    return tw_node_broadcast(channel->node, TW_ON_HOST, (*buffer)->data, bytes, 0, err);
}

static tw_status share_event(tw_channel *channel, tw_channel_event *event, tw_error *err)
{
    tw_packet packet = event->net.packet;
    struct {
        tw_channel_event event;
        size_t head_bytes, payload_bytes;
    } news = {*event, tw_buffer_size(packet.head), tw_buffer_size(packet.payload)};

    TW_TRY(tw_node_broadcast(channel->node, TW_ON_HOST, &news, sizeof news, 0, err));
    *event = news.event;
    event->net.packet = packet;
    TW_TRY(share_buffer(channel, &event->net.packet.head, news.head_bytes, err));
    return share_buffer(channel, &event->net.packet.payload, news.payload_bytes, err);
}

tw_status tw_channel_poll(tw_channel *channel, bool wait, tw_channel_event *event, tw_error *err)
{
    *event = (tw_channel_event){0};
    if (channel->interrupted && atomic_load(channel->interrupted))
        return tw_fail(err, TW_INTERRUPTED, "interrupted");
    if (channel->net)
        take_event(channel, wait, event);
    tw_status status = channel->node ? share_event(channel, event, err) : TW_OK;
    if (status != TW_OK)
        tw_packet_release(&event->net.packet);
    channel->received_bytes += tw_packet_bytes(event->net.packet);
    return status;
}
