/* worker/protocol/links.h: a node's standing with each shard, and what it sends them. */
#pragma once
#include "proto/features.h"
#include "proto/sightings.h"
#include "worker/config.h"
#include "worker/protocol/actions.h"
#include "worker/protocol/backlog.h"

typedef struct {
    enum { TW_DOWN, TW_GREETING, TW_GREETED, TW_ASKING, TW_UP, TW_LEFT } state;
    uint32_t server; /* where the shard is, in the list */
    /* Rises each time that the link comes up. Whoever has sent something that is unanswered
     * notes it, and sends that again when it has changed. Never 0 while the link is up. */
    uint64_t generation;
    bool active;      /* the shard waits for us */
    bool dispensable; /* as in Joined */
    bool awaits_admission;
    bool missed_round; /* one opened without this site, which is not waited for until it asks */
    uint64_t asked_generation;
    /* Its Admitted or its Position. */
    bool answered, lacks_workers;
    uint64_t answered_turn;

    /* From its Welcome. */
    uint64_t server_id, job_id, incarnation, window_bytes, greeted_ms;
    tw_features features;
    bool embedded;

    tw_message joined; /* its answer when we started afresh */
    tw_backlog backlog;

    uint64_t lost_ms; /* when the server was last heard, if the link has failed since; else 0 */
    uint64_t down_since_ms, tried_ms, next_notice_ms, asked_ms;
    char cause[sizeof((tw_net_event){0}.text)];
} tw_link;

typedef tw_status tw_copy_fn(void *context, uint32_t shard, const tw_message *copy, tw_error *err);

typedef struct {
    const tw_config *config;
    tw_actions actions;
    uint64_t received_bytes;
    tw_link *all; /* by shard */
    uint32_t count;
    uint64_t job_id, incarnation;
    uint32_t spread;               /* the job's, as the first shard gave it; 0 before that */
    bool adaptive;                 /* likewise */
    tw_pb_description description; /* what we show while starting afresh */
    bool greeting;                 /* not every shard has welcomed us yet */
    bool leaving;
    uint32_t rank; /* a site's, once the first shard has given it one */
    bool has_rank;
    ProtobufCBinaryData slice_tensors; /* as in SiteClaim; the links free it */

    /* For worker/protocol/relocation.h. */
    tw_message epoch;              /* that the links join */
    uint64_t settled_turn;         /* as it was surveyed */
    bool may_move;                 /* the job, as its shards say */
    bool stays;                    /* a survey has shown that it cannot move after all */
    bool has_old_server;           /* one lacks the feature */
    bool surveyed;                 /* since the links last started afresh */
    bool stranded;                 /* all are down, and stay so until an epoch is entered */
    uint64_t regroup_turn;         /* before which the members leave */
    uint64_t regroup_ms, rival_ms; /* when the shards last said so; 0 for never */

    tw_packet commit; /* the last one, repeated to a shard that returns */
    tw_copy_fn *on_copy;
    void *copy_context;

    /* The last error only means that this worker must copy the job again. */
    bool must_rejoin;
    bool rested;  /* time that has passed since the last event was not spent waiting */
    bool resting; /* nobody is waiting, so nothing times out */
    uint64_t now_ms, heard_ms, woke_ms, round_trip_ms;
    char last_notice[256];
    uint64_t last_notice_ms;
} tw_links;

/* The caller zeroes them, and closes them even after an error. */
tw_status tw_links_open(tw_links *links, const tw_config *config, tw_error *err);
void tw_links_close(tw_links *links);

/* Starts to join every shard afresh, dropping all that came before. What `description` points to
 * must last until each link has its `joined`. */
tw_status tw_links_join(tw_links *links, tw_pb_description description, tw_error *err);
bool tw_links_have_joined(const tw_links *links);

/* Leaves every shard. */
tw_status tw_links_strand(tw_links *links, tw_error *err);

/* Joins the shards of a complete epoch, or with NULL those of the first where they belong. Links
 * that have their `joined` come back with their backlogs. */
tw_status tw_links_enter(tw_links *links, const tw_epoch_view *view, bool afresh, tw_error *err);

bool tw_links_are_up(const tw_links *links);

/* Connects to a server and says Hello. */
tw_status tw_links_greet(tw_links *links, uint32_t slot, uint32_t server, tw_error *err);

/* The same for a shard's own link. */
tw_status tw_links_connect(tw_links *links, uint32_t shard, tw_error *err);
tw_status tw_links_disconnect(tw_links *links, uint32_t shard, tw_error *err);
const char *tw_links_address(const tw_links *links, uint32_t shard);

/* As far as this worker knows; `may_move` is what the shards say. */
bool tw_links_can_move(const tw_links *links);

/* Fails with `must_rejoin`, unless the worker is leaving. */
tw_status tw_links_rejoin_because(tw_links *links, const char *why, tw_error *err);

/* How long a worker waits for a server that is missing. */
uint64_t tw_links_timeout_ms(const tw_links *links);

/* Whether a job that is created now may be cut for an even spread: every shard knows how, and
 * has optimizer steps to share. */
bool tw_links_may_spread(const tw_links *links);

/* Whether the link is up, and has come up since `*generation` was noted, which it now is. */
bool tw_link_is_new(const tw_link *link, uint64_t *generation);

/* To a link that is down, nothing is sent. */
tw_status tw_links_send(tw_links *links, uint32_t shard, tw_kind kind, const void *body,
                        tw_error *err);

/* To a link that is up. */
tw_status tw_links_send_packet(tw_links *links, uint32_t shard, tw_packet packet, tw_error *err);

tw_status tw_links_commit(tw_links *links, uint64_t turn, float scale, tw_error *err);

/* Sends ASK_POSITION, READY or LEAVE to each shard, and again after a break. Call it, first with
 * `anew`, until every one has answered. */
tw_status tw_links_ask_all(tw_links *links, tw_kind kind, bool anew, bool *answered, tw_error *err);

/* After READY, the first turn for which all shards wait for us; after ASK_POSITION, the open one.
 */
uint64_t tw_links_answered_turn(const tw_links *links);

bool tw_links_all_have(const tw_links *links, tw_feature feature);

/* Fails every worker of the job. */
void tw_links_abort(tw_links *links, const tw_error *why);
