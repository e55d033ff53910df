/* worker/protocol/handshake.h: how a link comes up. Hello is answered by Welcome, and Join by
 * Joined. */
#pragma once
#include "worker/protocol/links.h"

/* When the links start afresh, none asks to join until every shard has welcomed them. */
tw_status tw_handshake_take_welcome(tw_links *links, uint32_t shard, const tw_pb_welcome *welcome,
                                    tw_error *err);
tw_status tw_handshake_take_joined(tw_links *links, uint32_t shard, const tw_message *message,
                                   tw_error *err);

/* Fails if a shard has created the job with other settings than the first did. */
tw_status tw_handshake_note_choices(tw_links *links, const tw_pb_settings *settings, tw_error *err);
