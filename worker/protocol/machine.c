#include "worker/protocol/machine.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/log.h"
#include "worker/compute/opening.h"
#include "worker/protocol/link_events.h"

/* Records pile up while a batch is copied, and are replayed before the next. */
static const size_t COPY_BATCH_BYTES = 32 * TW_MIB;
/* Of records that are collected between requests. */
static const uint64_t MAX_IDLE_BYTES = 64 * TW_MIB;
enum { MAX_WATCHER_ATTEMPTS = 3 };

tw_status tw_machine_open(tw_machine *machine, const tw_worker *worker, tw_error *err)
{
    machine->worker = machine->turn.worker = worker;
    machine->turn.links = &machine->links;
    machine->turn.fetch = &machine->fetch;
    TW_TRY(tw_links_open(&machine->links, &worker->config, err));
    return tw_relocation_open(&machine->relocation, worker, &machine->links, err);
}

void tw_machine_free(tw_machine *machine)
{
    tw_turn_machine_free(&machine->turn);
    tw_fetch_free(&machine->fetch);
    tw_relocation_free(&machine->relocation);
    tw_links_close(&machine->links);
}

static bool is_member(const tw_machine *self)
{
    return self->worker->config.local_size > 0;
}

/* Books the bytes since the last call to the phase that is ending. */
static void count_bytes(tw_machine *self)
{
    uint64_t sent = self->links.actions.sent_bytes - self->counted_sent_bytes;
    uint64_t received = self->links.received_bytes - self->counted_received_bytes;
    self->counted_sent_bytes += sent;
    self->counted_received_bytes += received;
    if (self->phase < TW_TAKING_TURN) {
        self->outcome.catch_up_bytes += sent + received;
    } else {
        self->outcome.sent_bytes += sent;
        self->outcome.received_bytes += received;
    }
}

static void enter(tw_machine *self, tw_machine_phase phase)
{
    count_bytes(self);
    self->phase = phase;
    self->entered = false;
}

/* True the first time that it is asked in a phase. */
static bool is_entering(tw_machine *self)
{
    bool entering = !self->entered;
    self->entered = true;
    return entering;
}

static void end_request(tw_machine *self, tw_order *order)
{
    enter(self, TW_IDLE);
    self->links.resting = true;
    self->level.running = false;
    uint64_t own_step =
        self->request_step + (self->outcome.taken && self->request.kind == TW_REQUEST_STEP);
    if (self->outcome.rejoins > 0 && self->request.kind != TW_REQUEST_JOIN && !self->worker->site)
        self->turn.missed_steps += tw_max(self->worker->replica->step, own_step) - own_step;
    order->kind = TW_ORDER_END;
    order->outcome = self->outcome;
    order->outcome.copied = self->attempts > 0;
    order->outcome.round_trip_ms = self->links.round_trip_ms;
}

/* ---- Catching up ---- */

static bool is_missing(const tw_replica *replica, size_t block, const void *context)
{
    (void)context;
    return replica->blocks[block].first_turn == TW_NOT_HELD;
}

static bool lacks_blocks(const tw_replica *replica)
{
    for (size_t id = 0; id < tw_replica_block_count(replica); id++)
        if (is_missing(replica, id, NULL))
            return true;
    return false;
}

static bool is_set_aside(const tw_machine *self)
{
    for (uint32_t shard = 0; is_member(self) && shard < self->links.count; shard++)
        if (!self->links.all[shard].active)
            return true;
    return false;
}

static bool is_left_out(const tw_machine *self)
{
    for (uint32_t shard = 0; shard < self->links.count; shard++)
        if (self->links.all[shard].missed_round)
            return true;
    return is_set_aside(self);
}

/* A thin replica cannot replay steps, and its copy costs no more than one dense reply. One that
 * fell too far behind while copying would do so again, unless the job waits. */
static void join_afresh(tw_machine *self)
{
    self->stalls = self->attempts++ > 0 || self->worker->config.settings.dense_reply;
    self->is_in_doubt |= self->phase == TW_TAKING_TURN && self->entered;
    tw_turn_machine_stop(&self->turn);
    tw_level_restart(&self->level);
    enter(self, TW_JOINING);
}

static void follow_to(tw_machine *self, uint64_t turn)
{
    self->goal_turn = turn;
    enter(self, TW_FOLLOWING);
}

/* For a worker that still has its replica. */
static void ask_back_in(tw_machine *self)
{
    self->was_left_out = is_set_aside(self);
    self->outcome.rejoins += self->was_left_out;
    self->stalls = true;
    self->left_out_step = self->worker->replica->step;
    follow_to(self, self->worker->replica->turn);
}

static void report_caught_up(const tw_machine *self)
{
    const tw_config *config = &self->worker->config;
    const tw_replica *replica = self->worker->replica;
    if (self->attempts == 0 && self->was_left_out)
        tw_log(TW_LOG_WARNING,
               "rank %u was left out at step %" PRIu64 ", and rejoins at step %" PRIu64,
               config->rank, self->left_out_step, replica->step);
    else if (self->attempts > 0 && replica->turn > 0 && is_member(self))
        tw_log(TW_LOG_INFO, "joined job %s at step %" PRIu64, config->job, replica->step);
}

/* It ends with a whole replica and, for a member, with every shard waiting for its next turn. */
static void choose_how_to_catch_up(tw_machine *self, tw_order *order)
{
    static const tw_machine_phase phases[] = {[TW_LEVEL_COPY] = TW_COPYING,
                                              [TW_LEVEL_ASK] = TW_LEVELING,
                                              [TW_LEVEL_REACHED] = TW_ADMITTING};
    const tw_replica *replica = self->worker->replica;
    bool lacking = lacks_blocks(replica), wants_in = is_left_out(self) && !self->request.stays_out;
    if (self->links.stranded && self->request.kind == TW_REQUEST_FOLLOW) {
        enter(self, TW_STRANDED);
    } else if (wants_in && tw_level_applies(&self->links)) {
        bool returns = self->request.kind != TW_REQUEST_JOIN;
        enter(self, phases[tw_level_next(&self->level, &self->links, replica, returns)]);
    } else if (wants_in && (self->stalls || !lacking)) {
        enter(self, TW_ADMITTING);
    } else if (lacking) {
        enter(self, TW_COPYING);
    } else {
        report_caught_up(self);
        self->outcome.taken |= self->request.kind == TW_REQUEST_JOIN;
        end_request(self, order);
    }
}

/* Starts from the latest turn that any shard's records start at; all of them have that one. */
static tw_status order_replica(tw_machine *self, tw_order *order, tw_error *err)
{
    const tw_message *latest = &self->links.all[0].joined;
    uint64_t open_turn = 0;
    for (uint32_t shard = 0; shard < self->links.count; shard++) {
        const tw_message *joined = &self->links.all[shard].joined;
        if (joined->head->joined->first_turn > latest->head->joined->first_turn)
            latest = joined;
        open_turn = tw_max(open_turn, joined->head->joined->open_turn);
    }
    const tw_pb_description *description = latest->head->joined->description;
    if (description && description->shard_count != self->links.count)
        return tw_fail(err, TW_MISMATCH, "job %s has %u servers, and %u were named",
                       self->worker->config.job, description->shard_count, self->links.count);
    TW_TRY(tw_epoch_keep(&self->relocation.replica_epoch, tw_epoch_in(&self->links.epoch), err));
    order->kind = TW_ORDER_START_REPLICA;
    order->own_turn = self->is_in_doubt;
    self->is_in_doubt = false;
    follow_to(self, open_turn);
    return tw_order_add_message(order, 0, latest, err);
}

static tw_status list_slice(tw_machine *self, tw_error *err)
{
    const tw_declaration *declared = &self->worker->declared;
    ProtobufCBinaryData *bits = &self->links.slice_tensors;
    *bits =
        (ProtobufCBinaryData){tw_div_up(declared->count, 8), calloc(declared->count / 8 + 1, 1)};
    if (!bits->data)
        return tw_no_memory(err);
    for (size_t i = 0; i < declared->count; i++)
        bits->data[i / 8] |= (declared->data[i] != NULL) << i % 8;
    return TW_OK;
}

static tw_status join(tw_machine *self, tw_order *order, tw_error *err)
{
    if (self->worker->config.site.slice_count > 1 && !self->links.slice_tensors.data)
        TW_TRY(list_slice(self, err));
    if (is_entering(self))
        TW_TRY(tw_links_join(&self->links, tw_declaration_view(&self->worker->declared), err));
    return tw_links_have_joined(&self->links) ? order_replica(self, order, err) : TW_OK;
}

static tw_status follow(tw_machine *self, tw_order *order, tw_error *err)
{
    if (is_entering(self) || self->turn.stage == TW_APPLIED) {
        if (self->worker->replica->turn >= self->goal_turn) {
            choose_how_to_catch_up(self, order);
            return TW_OK;
        }
        TW_TRY(tw_turn_machine_start(&self->turn, false, err));
    }
    return tw_turn_machine_next(&self->turn, order, err);
}

/* Sets `done` once all copies have been loaded. */
static tw_status fetch(tw_machine *self, const tw_fetch_plan *plan, tw_order *order, bool *done,
                       tw_error *err)
{
    if (is_entering(self))
        TW_TRY(tw_fetch_start(&self->fetch, &self->links, self->worker->replica, plan, err));
    TW_TRY(tw_fetch_send_requests(&self->fetch, err));
    TW_TRY(tw_fetch_order_loading(&self->fetch, order, err));
    *done = order->kind == TW_ORDER_NONE && tw_fetch_is_done(&self->fetch);
    if (*done)
        tw_fetch_stop(&self->fetch);
    return TW_OK;
}

static bool is_missing_here(const tw_replica *replica, size_t block, const void *worker)
{
    return is_missing(replica, block, NULL) && tw_worker_has_block(worker, block);
}

/* Of the blocks of its site's other slices it learns, last, only whether they have values. */
static tw_status copy(tw_machine *self, tw_order *order, tw_error *err)
{
    const tw_replica *replica = self->worker->replica;
    bool contents = false;
    for (size_t id = 0; !self->entered && id < tw_replica_block_count(replica); id++)
        contents |= is_missing_here(replica, id, self->worker);
    tw_fetch_plan plan = {.turn = replica->turn,
                          .weights = contents,
                          .state = contents && !replica->config.thin,
                          .basis = contents,
                          .wants = contents ? is_missing_here : is_missing,
                          .context = self->worker,
                          .most_bytes = contents && !replica->config.thin ? COPY_BATCH_BYTES : 0};
    bool done;
    TW_TRY(fetch(self, &plan, order, &done, err));
    if (!done)
        return TW_OK;
    uint64_t newest = 0;
    for (size_t id = 0; id < tw_replica_block_count(replica); id++)
        if (!is_missing(replica, id, NULL))
            newest = tw_max(newest, replica->blocks[id].first_turn);
    follow_to(self, newest);
    return TW_OK;
}

/* Follows the job to the turn that the shards answer with. */
static tw_status ask(tw_machine *self, tw_kind question, bool anew, tw_error *err)
{
    bool answered;
    TW_TRY(tw_links_ask_all(&self->links, question, anew, &answered, err));
    if (answered)
        follow_to(self, tw_links_answered_turn(&self->links));
    return TW_OK;
}

static tw_status ask_position(tw_machine *self, tw_error *err)
{
    self->has_asked &= !is_entering(self);
    if (self->links.now_ms < self->level.ask_from_ms)
        return TW_OK;
    bool anew = !self->has_asked;
    self->has_asked = true;
    return ask(self, TW_KIND(ASK_POSITION), anew, err);
}

/* ---- The requests themselves ---- */

static tw_status take_turn(tw_machine *self, tw_order *order, tw_error *err)
{
    if (is_entering(self))
        TW_TRY(tw_turn_machine_start(&self->turn, true, err));
    if (!self->turn.opened)
        self->opened_ms = self->links.now_ms;
    if (self->turn.stage != TW_APPLIED)
        return tw_turn_machine_next(&self->turn, order, err);
    self->outcome.link_ms = self->links.now_ms - self->opened_ms;
    self->outcome.taken = true;
    if (is_left_out(self))
        ask_back_in(self);
    else
        end_request(self, order);
    return TW_OK;
}

static bool lacks_state(const tw_replica *replica, size_t block, const void *context)
{
    const tw_request *request = context;
    return block >= request->first_block && block < request->end_block &&
           !replica->blocks[block].has_state;
}

static tw_status fetch_state(tw_machine *self, tw_order *order, tw_error *err)
{
    tw_fetch_plan plan = {.turn = self->worker->replica->turn,
                          .state = true,
                          .exact = true,
                          .wants = lacks_state,
                          .context = &self->request};
    TW_TRY(fetch(self, &plan, order, &self->outcome.taken, err));
    if (self->outcome.taken)
        end_request(self, order);
    return TW_OK;
}

static tw_status leave(tw_machine *self, tw_order *order, tw_error *err)
{
    TW_TRY(tw_links_ask_all(&self->links, TW_KIND(LEAVE), is_entering(self), &self->outcome.taken,
                            err));
    if (self->outcome.taken)
        end_request(self, order);
    return TW_OK;
}

/* ---- Shards that move ---- */

static tw_footing footing_of(const tw_machine *self, bool takes_orders)
{
    const tw_worker *worker = self->worker;
    const tw_replica *replica = worker->replica;
    bool is_idle = self->phase == TW_IDLE, in_turn = self->phase == TW_TAKING_TURN;
    bool uploads = !is_idle && self->request.kind == TW_REQUEST_UPLOAD &&
                   (in_turn || (self->attempts == 0 && replica->turn == self->request_turn));
    tw_footing footing = {.is_joining = self->phase == TW_JOINING,
                          .is_edited = uploads,
                          .takes_orders = takes_orders,
                          .awaits_turn = is_idle || in_turn};
    footing.holds = self->links.stranded && !footing.is_joining && is_member(self) && replica &&
                    replica->turn > 0 && tw_replica_is_whole(replica) &&
                    (uploads || is_idle || !worker->edits.need_upload);
    return footing;
}

/* `order` is NULL if the machine is idle. */
static tw_status relocate(tw_machine *self, tw_order *order, tw_error *err)
{
    bool moved = false;
    TW_TRY(tw_relocation_decide(&self->relocation, footing_of(self, order != NULL), order, &moved,
                                err));
    if (!order || self->links.stranded)
        return TW_OK;
    if (moved && self->phase == TW_TAKING_TURN) {
        tw_turn_machine_forget(&self->turn, tw_epoch_in(&self->links.epoch));
        order->kind = TW_ORDER_FORGET;
        return tw_order_add_message(order, 0, &self->links.epoch, err);
    }
    if (self->phase == TW_STRANDED || (moved && self->phase != TW_LEAVING)) {
        tw_turn_machine_stop(&self->turn);
        follow_to(self, self->worker->replica->turn);
    }
    return TW_OK;
}

/* ---- In and out ---- */

static bool has_opened_turn(const tw_machine *self)
{
    for (uint32_t shard = 0; shard < self->links.count; shard++)
        if (tw_backlog_turn(&self->links.all[shard].backlog, self->worker->replica->turn)->count)
            return true;
    return false;
}

/* A turn that waits for this site has not opened, so one that has is without it. */
bool tw_machine_is_behind(const tw_machine *machine, bool training)
{
    return machine->links.must_rejoin || (machine->trouble.status == TW_OK &&
                                          (machine->links.stranded || has_opened_turn(machine) ||
                                           (training && is_left_out(machine))));
}

void tw_machine_start(tw_machine *machine, const tw_request *request)
{
    machine->request = *request;
    machine->outcome = (tw_outcome){0};
    machine->attempts = 0;
    const tw_replica *replica = machine->worker->replica;
    machine->request_step = replica ? replica->step : 0;
    machine->request_turn = replica ? replica->turn : 0;
    machine->was_left_out = machine->stalls = false;
    machine->links.resting = false;
    machine->links.rested = true;
    if (request->kind == TW_REQUEST_JOIN) {
        join_afresh(machine);
    } else if (request->kind == TW_REQUEST_LEAVE) {
        machine->links.leaving = true;
        if (machine->links.must_rejoin)
            machine->trouble.status = TW_OK;
        machine->links.must_rejoin = false;
        enter(machine, TW_LEAVING);
    } else if (request->kind == TW_REQUEST_STATE) {
        enter(machine, TW_FETCHING_STATE);
    } else if (replica && is_left_out(machine) && !request->stays_out &&
               machine->trouble.status == TW_OK) {
        ask_back_in(machine);
    } else if (replica && request->kind == TW_REQUEST_FOLLOW) {
        follow_to(machine, replica->turn + has_opened_turn(machine));
    } else {
        enter(machine, TW_TAKING_TURN);
    }
}

bool tw_machine_listens(const tw_machine *machine)
{
    uint64_t held_bytes = machine->links.received_bytes - machine->counted_received_bytes;
    bool is_about_to_join =
        machine->phase == TW_JOINING && !machine->entered && machine->worker->own.complete;
    return machine->trouble.status == TW_OK && !is_about_to_join &&
           (machine->phase != TW_IDLE || held_bytes < MAX_IDLE_BYTES);
}

static tw_status take_event(tw_machine *self, uint32_t slot, const tw_net_event *event,
                            uint64_t now_ms, tw_error *err)
{
    static const tw_net_event nothing = {.type = TW_NET_NOTHING};
    tw_links *links = &self->links;
    bool is_surveys = slot >= links->count;
    TW_TRY(tw_links_take_event(links, is_surveys ? 0 : slot, is_surveys ? &nothing : event, now_ms,
                               err));
    if (is_surveys)
        TW_TRY(tw_survey_take_event(&self->relocation.survey, slot - links->count, event, err));
    if (self->phase != TW_IDLE)
        return TW_OK;
    TW_TRY(tw_relocation_watch(&self->relocation, footing_of(self, false), err));
    /* A site makes a request of it. */
    return links->stranded && !self->worker->site ? relocate(self, NULL, err) : TW_OK;
}

void tw_machine_take_event(tw_machine *machine, uint32_t slot, const tw_net_event *event,
                           uint64_t now_ms)
{
    tw_error err;
    tw_status status = take_event(machine, slot, event, now_ms, &err);
    if (status != TW_OK) {
        machine->trouble = err;
        machine->trouble.status = status;
    }
}

static tw_status run_phase(tw_machine *self, tw_order *order, tw_error *err)
{
    TW_TRY(tw_level_watch(&self->level, &self->links, err));
    switch (self->phase) {
    case TW_JOINING:
        return join(self, order, err);
    case TW_FOLLOWING:
        return follow(self, order, err);
    case TW_COPYING:
        return copy(self, order, err);
    case TW_LEVELING:
        return ask_position(self, err);
    case TW_ADMITTING:
        return ask(self, TW_KIND(READY), is_entering(self), err);
    case TW_STRANDED:
        self->entered = true;
        return TW_OK;
    case TW_TAKING_TURN:
        return take_turn(self, order, err);
    case TW_FETCHING_STATE:
        return fetch_state(self, order, err);
    case TW_LEAVING:
        return leave(self, order, err);
    default:
        return TW_OK;
    }
}

/* A stranded worker first takes what it has as far as that goes. */
static tw_status advance(tw_machine *self, tw_order *order, tw_error *err)
{
    if (!self->links.stranded && self->entered)
        TW_TRY(tw_relocation_watch(&self->relocation, footing_of(self, false), err));
    TW_TRY(run_phase(self, order, err));
    if (!self->links.stranded || order->kind != TW_ORDER_NONE || !self->entered)
        return TW_OK;
    return self->worker->own.complete
               ? relocate(self, order, err)
               : tw_relocation_watch(&self->relocation, footing_of(self, false), err);
}

static void deal_with_trouble(tw_machine *self, tw_order *order)
{
    tw_order_clear(order);
    if (!self->links.must_rejoin || (!is_member(self) && self->attempts >= MAX_WATCHER_ATTEMPTS)) {
        order->kind = TW_ORDER_FAIL;
        order->error = self->trouble;
        return;
    }
    if (self->attempts == 0) {
        tw_log(TW_LOG_WARNING, "rank %u rejoins: %s", self->worker->config.rank,
               self->trouble.message);
        self->outcome.rejoins++;
    }
    self->trouble.status = TW_OK;
    self->links.must_rejoin = false;
    join_afresh(self);
}

/* The caller may be using the weights until it has handed over its last gradient. Until then
 * the node only takes its own turn, as far as that changes nothing. */
static bool is_held_up(const tw_machine *self)
{
    return !self->worker->own.complete && self->phase != TW_TAKING_TURN;
}

void tw_machine_next(tw_machine *machine, tw_order *order)
{
    do {
        if (machine->trouble.status != TW_OK)
            deal_with_trouble(machine, order);
        if (order->kind != TW_ORDER_NONE || is_held_up(machine))
            break;
        tw_error err;
        tw_status status = advance(machine, order, &err);
        if (status != TW_OK) {
            machine->trouble = err;
            machine->trouble.status = status;
        }
    } while (machine->trouble.status != TW_OK ||
             (order->kind == TW_ORDER_NONE && !machine->entered));

    tw_level_note_waiting(&machine->level, &machine->links,
                          machine->phase == TW_FOLLOWING && order->kind == TW_ORDER_NONE);
    if (order->kind == TW_ORDER_NONE && tw_can_collect(machine->worker, &machine->request))
        order->kind = TW_ORDER_COLLECT;
}

tw_status tw_machine_note_done(tw_machine *machine, const tw_order *order, tw_error *err)
{
    if (order->kind == TW_ORDER_SUPPLY)
        return tw_survey_supply(&machine->relocation.survey, &machine->worker->supplied, err);
    tw_sender_take_pushes(&machine->turn.sender, order);
    for (uint32_t shard = 0; order->kind == TW_ORDER_APPLY && shard < machine->links.count; shard++)
        tw_backlog_drop(&machine->links.all[shard].backlog, machine->worker->replica->turn);
    return TW_OK;
}
