/* worker/protocol/link_events.h: what the network's events and the time do to the links. They
 * collect records, reconnect, and give up on time. */
#pragma once
#include "worker/protocol/links.h"

/* An event of a shard's stream, or TW_NET_NOTHING for the time alone. */
tw_status tw_links_take_event(tw_links *links, uint32_t shard, const tw_net_event *event,
                              uint64_t now_ms, tw_error *err);
