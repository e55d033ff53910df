#include "tests/fuzz/session.h"

#include <stdio.h>

#include "kernels/optimizer.h"
#include "proto/description.h"
#include "proto/features.h"
#include "proto/payload.h"
#include "proto/plan.h"

enum { MAX_NEW_TENSORS = 3, MAX_PART_BLOCKS = 32, JOB_ID = 5 };

typedef struct {
    fuzz_input *script;
    uint64_t *dice;
    const char *job;
    tw_pb_settings settings;
    tw_pb_policy policy;
    uint32_t workers, node_size, shard, shard_count;
    tw_description *description;
    uint64_t turn, step;
} session;

static void join(const session *self, unsigned worker)
{
    tw_pb_hello hello = TW_INIT(HELLO);
    hello.version = TW_PROTOCOL_VERSION;
    hello.job = (char *)self->job;
    hello.rank = worker * self->node_size;
    hello.features = self->settings.features;
    hello.n_features = self->settings.n_features;
    script_add(self->script, worker, TW_KIND(HELLO), &hello, 0);

    tw_pb_description description = TW_INIT(DESCRIPTION);
    description.settings = (tw_pb_settings *)&self->settings;
    description.shard_count = self->shard_count;
    tw_pb_join body = TW_INIT(JOIN);
    body.size = self->node_size;
    body.incarnation = 2;
    body.shard_index = self->shard;
    body.policy = (tw_pb_policy *)&self->policy;
    body.thin = self->settings.dense_reply;
    body.returning = self->turn > 0;
    body.next_turn = self->turn;
    body.job_id = body.returning ? JOB_ID : 0;
    body.description = body.returning ? NULL : &description;
    script_add(self->script, worker, TW_KIND(JOIN), &body, 0);
}

static void push(const session *self, unsigned worker, const tw_plan *plan, uint32_t index,
                 tw_form form)
{
    const tw_part *part = &plan->parts[index];
    tw_pb_block_copy copies[MAX_PART_BLOCKS], *copy_list[MAX_PART_BLOCKS];
    tw_pb_part body = TW_INIT(PART);
    body.turn = self->turn;
    body.part = index;
    body.form = form;
    body.blocks = (uint32_t *)part->blocks;
    body.n_blocks = part->block_count;
    body.copies = copy_list;
    uint32_t ranks[MAX_PART_BLOCKS];
    body.ranks = ranks;
    body.n_ranks = tw_form_names_ranks(self->description, form) ? part->block_count : 0;

    size_t bytes = 0;
    for (size_t i = 0; i < part->block_count; i++) {
        tw_block block = self->description->blocks[part->blocks[i]];
        if (body.n_ranks > 0 && self->step % 2)
            block.rank = (uint32_t)tw_min(block.rank, self->settings.rank);
        ranks[i] = block.rank;
        if (form != TW_FORM(COPIES)) {
            bytes += tw_payload_bytes(self->description, &block, form);
            continue;
        }
        copies[i] = (tw_pb_block_copy)TW_INIT(BLOCK_COPY);
        copies[i].fill = TW_FILL(SET);
        copies[i].has_weights = tw_block_has_weights(self->description, &block);
        copy_list[body.n_copies++] = &copies[i];
        bytes += tw_block_copy_bytes(self->description, &block, &copies[i]);
    }
    if (bytes > UINT16_MAX) /* a script cannot hold it, and a step's push may leave blocks out */
        body.n_blocks = bytes = 0;
    script_add(self->script, worker, TW_KIND(PUSH), &body, bytes);
}

static void take_turn(session *self, tw_pb_intent *intent)
{
    intent->step = self->step;
    intent->tensor_count = self->description ? (uint32_t)self->description->tensor_count : 0;
    const tw_plan *plan = tw_plan_find(self->description, intent, self->shard);
    tw_pb_begin begin = TW_INIT(BEGIN);
    begin.turn = self->turn;
    begin.intent = intent;
    begin.contributors = self->node_size;

    for (unsigned worker = 0; worker < self->workers; worker++) {
        script_add(self->script, worker, TW_KIND(BEGIN), &begin, 0);
        for (uint32_t i = 0; i < plan->part_count; i++)
            push(self, worker, plan, i, tw_stage_form(TW_FIRST_ROUND, &plan->parts[i], intent));
    }
    for (unsigned worker = 0; worker < self->workers; worker++)
        for (uint32_t i = 0; i < plan->part_count; i++)
            if (plan->parts[i].form == TW_FORM(LEFT))
                push(self, worker, plan, i, TW_FORM(RIGHT));
    if (intent->max_grad_norm > 0) {
        tw_pb_commit commit = TW_INIT(COMMIT);
        commit.turn = self->turn;
        commit.scale = 0.5F;
        script_add(self->script, 0, TW_KIND(COMMIT), &commit, 0);
    }
    self->step += intent->op == TW_OP(STEP);
    self->turn++;
}

/* With `follow`, the session goes on from the grown description. */
static void describe(session *self, tw_pb_tensor **tensors, size_t count, bool follow)
{
    static uint64_t server_ids[2];
    tw_pb_founding founding = TW_INIT(FOUNDING);
    founding.settings = &self->settings;
    founding.world_size = self->policy.world_size;
    founding.server_ids = server_ids;
    founding.n_server_ids = self->shard_count;
    founding.job_id = JOB_ID;
    tw_pb_intent intent = TW_INIT(INTENT);
    intent.op = TW_OP(DESCRIBE);
    intent.founding = self->turn == 0 ? &founding : NULL;
    intent.tensors = tensors;
    intent.n_tensors = count;
    take_turn(self, &intent);
    if (!follow)
        return;

    tw_description *old = self->description;
    tw_error err;
    require_ok(tw_description_grow(old, &intent, self->turn - 1, &self->description, &err));
    tw_description_destroy(old);
}

static void add_tensors(session *self)
{
    static const uint64_t lengths[] = {0, 1, 3, 8, 17, 17, 20, 24, 24, 33};
    static uint64_t thin_shape[] = {1, 65536};
    tw_pb_tensor tensors[MAX_NEW_TENSORS + 1], *list[MAX_NEW_TENSORS + 1];
    uint64_t shapes[MAX_NEW_TENSORS][2];
    char names[MAX_NEW_TENSORS][32];
    size_t count = 1 + roll(self->dice, MAX_NEW_TENSORS);
    size_t first = self->description ? self->description->tensor_count : 0;

    /* The first matrix has factors, and with adaptive ranks room for more. */
    uint64_t side = self->settings.adaptive ? 32 : 18;

    for (size_t i = 0; i < count; i++) {
        snprintf(names[i], sizeof names[i], "t%zu", first + i);
        shapes[i][0] = first + i == 0 ? side : PICK(self->dice, lengths);
        shapes[i][1] = first + i == 0 ? side + 3 : PICK(self->dice, lengths);
        tensors[i] = (tw_pb_tensor)TW_INIT(TENSOR);
        tensors[i].name = names[i];
        tensors[i].shape = shapes[i];
        tensors[i].n_shape = i == 0 ? 2 : roll(self->dice, 3);
        tensors[i].flags = i == 2 ? TW_TENSOR_BUFFER : 0;
        tensors[i].dtype = i == 2 ? TW_U8 : (uint32_t)roll(self->dice, TW_F16 + 1);
        tensors[i].group = (uint32_t)roll(self->dice, 2);
        tensors[i].turn = self->turn;
        list[i] = &tensors[i];
    }
    /* A shard takes adaptive ranks only for a job that gains by them, as by quantising this. */
    if (self->settings.adaptive && first == 0) {
        tensors[count] = (tw_pb_tensor)TW_INIT(TENSOR);
        tensors[count].name = "thin";
        tensors[count].shape = thin_shape;
        tensors[count].n_shape = 2;
        list[count] = &tensors[count];
        count++;
    }
    describe(self, list, count, true);
    tw_pb_intent upload = TW_INIT(INTENT);
    upload.op = TW_OP(UPLOAD);
    take_turn(self, &upload);
}

static void step(session *self)
{
    const tw_optimizer *optimizer;
    double values[TW_MAX_OPTIONS];
    tw_pb_options options = TW_INIT(OPTIONS), *groups[] = {&options, &options};
    tw_pb_intent intent = TW_INIT(INTENT);
    if (tw_optimizer_parse(self->settings.optimizer, &optimizer, values, NULL) == TW_OK) {
        options.values = values;
        options.n_values = optimizer->option_count;
        intent.groups = groups;
        intent.n_groups = self->description->group_count;
    }
    intent.max_grad_norm = roll(self->dice, 3) == 0;
    take_turn(self, &intent);
}

static void fetch(const session *self)
{
    const tw_plan *plan = &self->description->plans[2 * (size_t)self->shard];
    tw_pb_fetch body = TW_INIT(FETCH);
    body.turn = self->turn;
    body.blocks = plan->blocks;
    body.n_blocks = plan->part_count ? plan->parts[0].block_count : 0;
    body.weights = body.state = body.basis = true;
    script_add(self->script, 0, TW_KIND(FETCH), &body, 0);
}

static void interrupt(session *self, bool durable)
{
    uint64_t choice = roll(self->dice, 6);
    if (choice == 0)
        add_tensors(self);
    if (choice == 1)
        fetch(self);
    if (choice == 2) {
        script_add_event(self->script, HANG_UP, 0);
        join(self, 0);
    }
    if (choice == 3) {
        script_add(self->script, 0, TW_KIND(PAUSE), NULL, 0);
        script_add(self->script, 0, TW_KIND(READY), NULL, 0);
    }
    if (choice == 4 && durable) {
        script_add_event(self->script, RESTART, 0);
        for (unsigned worker = 0; worker < self->workers; worker++)
            join(self, worker);
    }
}

static session start_session(fuzz_input *script, const char *job)
{
    session self = {.script = script,
                    .job = job,
                    .settings = TW_INIT(SETTINGS),
                    .policy = TW_INIT(POLICY),
                    .workers = 1,
                    .node_size = 1};
    self.policy.world_size = 1;
    self.policy.grace_ms = 2000;
    self.policy.timeout_ms = 60000;
    return self;
}

void session_generate(fuzz_input *script, bool durable, uint64_t *dice)
{
    session self = start_session(script, SESSION_JOB);
    const tw_optimizer *optimizer = tw_optimizer_at(roll(dice, 10));
    self.dice = dice;
    self.settings.optimizer = optimizer ? (char *)optimizer->name : "none";
    self.settings.dense_reply = optimizer && roll(dice, 4) == 0;
    self.settings.rank = (uint32_t)roll(dice, 4);
    self.settings.fp32_wire = (int)roll(dice, 2);
    self.settings.start_step = roll(dice, 2);
    self.settings.warm_start = roll(dice, 4) > 0;
    self.settings.dither = (int)roll(dice, 2);
    self.settings.batched = roll(dice, 4) == 0;
    self.settings.one_round = roll(dice, 3) == 0;
    self.settings.error_feedback = (int)roll(dice, 2);
    self.settings.bits = roll(dice, 2) ? 2U << roll(dice, 3) : 0;
    if (!optimizer && roll(dice, 2)) { /* so that no large weights are uploaded */
        self.settings.adaptive = self.settings.warm_start = self.settings.error_feedback = true;
        self.settings.fp32_wire = self.settings.batched = self.settings.one_round = false;
        self.settings.bits = self.settings.start_step = 0;
        self.settings.rank = 2;
    }
    tw_settings_list_features(&self.settings);
    self.workers = 1 + (uint32_t)roll(dice, 2);
    self.node_size = 1 + (uint32_t)roll(dice, 2);
    self.shard_count = 1 + (roll(dice, 4) == 0);
    self.shard = (uint32_t)roll(dice, self.shard_count);
    self.policy.world_size = self.workers * self.node_size;
    self.policy.min_workers = (uint32_t)roll(dice, 2);

    if (durable)
        script_add_event(script, RESTART, 0);
    for (unsigned worker = 0; worker < self.workers; worker++)
        join(&self, worker);
    add_tensors(&self);
    for (int i = 0; i < 3; i++) {
        interrupt(&self, durable);
        step(&self);
    }
    for (unsigned worker = 0; worker < self.workers; worker++) {
        script_add(script, worker, TW_KIND(LEAVE), NULL, 0);
        script_add_event(script, HANG_UP, worker);
    }
    tw_description_destroy(self.description);
}

void session_found(fuzz_input *script, const char *job, const tw_pb_settings *settings,
                   const tw_pb_tensor *tensor)
{
    session self = start_session(script, job);
    self.settings = *settings;
    self.shard_count = 1;
    join(&self, 0);
    describe(&self, (tw_pb_tensor **)&tensor, 1, false);
    script_add_event(script, HANG_UP, 0);
}
