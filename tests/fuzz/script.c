#include "tests/fuzz/script.h"

#include <float.h>
#include <math.h>
#include <string.h>

bool script_next(const fuzz_input *input, size_t *offset, script_line *line)
{
    if (input->size - *offset < sizeof line->label)
        return false;
    memcpy(&line->label, input->data + *offset, sizeof line->label);
    *offset += sizeof line->label;
    line->label.verb %= VERB_COUNT;
    line->label.peer %= SCRIPT_PEERS;
    line->label.head_bytes = (uint16_t)tw_min(line->label.head_bytes, input->size - *offset);
    line->head = input->data + *offset;
    *offset += line->label.head_bytes;
    return true;
}

tw_packet script_packet(const script_line *line)
{
    const script_label *label = &line->label;
    tw_packet packet = {0};
    if (label->head_bytes == 0)
        return packet;
    packet.head = tw_buffer_create(label->head_bytes);
    memcpy(packet.head->data, line->head, label->head_bytes);
    if (label->payload_bytes > 0)
        packet.payload = tw_buffer_create(label->payload_bytes);
    for (size_t at = 0; at < label->payload_bytes; at += sizeof label->pattern)
        memcpy(packet.payload->data + at, label->pattern,
               tw_min(sizeof label->pattern, label->payload_bytes - at));
    return packet;
}

static void add_line(fuzz_input *input, script_line line)
{
    fuzz_append(input, &line.label, sizeof line.label);
    fuzz_append(input, line.head, line.label.head_bytes);
}

void script_add_event(fuzz_input *input, script_verb verb, unsigned peer)
{
    add_line(input, (script_line){.label = {.verb = verb, .peer = (uint8_t)peer}});
}

static void add_head(fuzz_input *input, unsigned peer, const tw_buffer *head, size_t payload_bytes)
{
    static const float numbers[] = {0.013F, -0.41F, 0.27F};
    script_label label = {SEND, (uint8_t)peer, (uint16_t)head->size, (uint16_t)payload_bytes, {0}};
    memcpy(label.pattern, numbers, sizeof label.pattern);
    add_line(input, (script_line){label, head->data});
}

void script_add_packet(fuzz_input *input, unsigned peer, tw_packet packet)
{
    add_head(input, peer, packet.head, tw_buffer_size(packet.payload));
}

void script_add(fuzz_input *input, unsigned peer, tw_kind kind, const void *body,
                size_t payload_bytes)
{
    tw_packet packet;
    tw_error err;
    require_ok(tw_packet_create(kind, body, NULL, &packet, &err));
    add_head(input, peer, packet.head, payload_bytes);
    tw_packet_release(&packet);
}

/* ---- Mutating one field of a message ---- */

/* A mutation grows at most one list and makes at most one message on each level. */
typedef struct {
    uint64_t dice;
    uint64_t memory[2 * FUZZ_MAX_BYTES];
    size_t used;
} mutator;

static void *borrow(mutator *self, size_t bytes)
{
    void *memory = self->memory + self->used;
    self->used += tw_div_up(bytes, sizeof(uint64_t));
    return memset(memory, 0, bytes);
}

static uint64_t other_number(uint64_t old, uint64_t *dice)
{
    switch (roll(dice, 6)) {
    case 0:
        return old + 1;
    case 1:
        return old - 1;
    case 2:
        return UINT64_MAX - roll(dice, 3);
    case 3: {
        uint64_t power = UINT64_C(1) << roll(dice, 64) % (roll(dice, 2) ? 64 : 14);
        return power + roll(dice, 3) - 1;
    }
    default:
        return roll(dice, 6);
    }
}

static size_t item_bytes(ProtobufCType type)
{
    switch (type) {
    case PROTOBUF_C_TYPE_MESSAGE:
    case PROTOBUF_C_TYPE_STRING:
        return sizeof(void *);
    case PROTOBUF_C_TYPE_UINT64:
    case PROTOBUF_C_TYPE_FIXED64:
    case PROTOBUF_C_TYPE_DOUBLE:
        return 8;
    default:
        return 4;
    }
}

static void mutate_scalar(ProtobufCType type, void *value, uint64_t *dice)
{
    static const char *const words[] = {"",    "none",        "sgd",  "adamw", "rprop", "rmsprop",
                                        "job", "../\n\"\\%s", "\xff", "t0",    "t1"};
    static const double reals[] = {0, 1, -1, 0.5, 1e-40, FLT_MAX, INFINITY, NAN};
    static uint8_t bits[] = {0x02, 0xff, 0x00, 0x80};
    uint64_t number = 0;

    if (type == PROTOBUF_C_TYPE_STRING) {
        *(const char **)value = PICK(dice, words);
    } else if (type == PROTOBUF_C_TYPE_BYTES) {
        *(ProtobufCBinaryData *)value = (ProtobufCBinaryData){roll(dice, sizeof bits + 1), bits};
    } else if (type == PROTOBUF_C_TYPE_DOUBLE) {
        *(double *)value = PICK(dice, reals);
    } else if (type == PROTOBUF_C_TYPE_FLOAT) {
        *(float *)value = (float)PICK(dice, reals);
    } else if (type == PROTOBUF_C_TYPE_BOOL) {
        *(protobuf_c_boolean *)value = !*(protobuf_c_boolean *)value;
    } else {
        memcpy(&number, value, item_bytes(type));
        number = other_number(number, dice);
        memcpy(value, &number, item_bytes(type));
    }
}

/* Gives the item to go on with, or NULL if changing the list's length was mutation enough. */
static void *mutate_list(mutator *self, char **items, size_t *count, size_t bytes)
{
    size_t at = *count ? roll(&self->dice, *count) : 0;
    uint64_t choice = *count ? roll(&self->dice, 6) : 0;
    if (choice > 1)
        return *items + at * bytes;
    if (choice == 1) {
        memmove(*items + at * bytes, *items + (at + 1) * bytes, (--*count - at) * bytes);
        return NULL;
    }
    char *longer = borrow(self, (*count + 1) * bytes), *added = longer + *count * bytes;
    if (*count > 0) {
        memcpy(longer, *items, *count * bytes);
        memcpy(added, *items + at * bytes, bytes);
    }
    *items = longer;
    ++*count;
    return added;
}

/* Gives the message inside to go on with, or NULL once something has changed. */
static ProtobufCMessage *mutate_field(mutator *self, ProtobufCMessage *message)
{
    const ProtobufCMessageDescriptor *type = message->descriptor;
    if (type->n_fields == 0)
        return NULL;
    const ProtobufCFieldDescriptor *field = &type->fields[roll(&self->dice, type->n_fields)];
    /* Most of what can go wrong is further down. */
    for (int tries = 0; tries < 2 && field->type != PROTOBUF_C_TYPE_MESSAGE; tries++)
        field = &type->fields[roll(&self->dice, type->n_fields)];

    void *value = (char *)message + field->offset;
    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        value = mutate_list(self, value, (size_t *)((char *)message + field->quantifier_offset),
                            item_bytes(field->type));
    if (!value)
        return NULL;
    if (field->type != PROTOBUF_C_TYPE_MESSAGE) {
        mutate_scalar(field->type, value, &self->dice);
        return NULL;
    }
    ProtobufCMessage **inner = value;
    if (!*inner) {
        const ProtobufCMessageDescriptor *inner_type = field->descriptor;
        *inner = borrow(self, inner_type->sizeof_message);
        protobuf_c_message_init(inner_type, *inner);
    }
    return *inner;
}

static void add_mutated(fuzz_input *out, script_line line, const tw_message *parsed, uint64_t dice)
{
    static mutator self;
    self.dice = dice;
    self.used = 0;
    /* Nobody else holds this message, and all kinds share this pointer. */
    ProtobufCMessage *body = &parsed->head->hello->base;
    for (ProtobufCMessage *level = body; level;)
        level = mutate_field(&self, level);

    tw_packet packet;
    tw_error err;
    require_ok(tw_packet_create(parsed->head->kind_case, body, NULL, &packet, &err));
    line.head = packet.head->data;
    line.label.head_bytes = (uint16_t)packet.head->size;
    add_line(out, line);
    tw_packet_release(&packet);
}

/* ---- Mutating a script ---- */

static tw_message parse_line(const script_line *line)
{
    tw_message message = {0};
    tw_packet packet = script_packet(line);
    if (packet.head)
        tw_message_parse(packet, &message, NULL);
    tw_packet_release(&packet);
    return message;
}

/* With `everywhere`, lines of the same kind change in the same way, so that workers still agree. */
static void mutate_heads(fuzz_input *out, const script_line *lines, size_t count, size_t chosen,
                         bool everywhere, uint64_t dice)
{
    for (size_t i = 0; i < count; i++) {
        /* A head's first byte gives its kind. */
        bool alike = everywhere && lines[i].label.head_bytes && lines[chosen].label.head_bytes &&
                     lines[i].head[0] == lines[chosen].head[0];
        tw_message parsed = i == chosen || alike ? parse_line(&lines[i]) : (tw_message){0};
        if (parsed.head)
            add_mutated(out, lines[i], &parsed, dice);
        else
            add_line(out, lines[i]);
        tw_message_release(&parsed);
    }
}

static void mutate_label(script_label *label, uint64_t *dice)
{
    static const float numbers[] = {0, NAN, INFINITY, FLT_MAX, 1e17F, 1e-42F};
    uint64_t choice = roll(dice, 4);
    if (choice == 0)
        label->verb = (uint8_t)roll(dice, VERB_COUNT);
    if (choice == 1)
        label->peer = (uint8_t)roll(dice, SCRIPT_PEERS);
    if (choice == 2)
        label->payload_bytes = (uint16_t)(4 * other_number(label->payload_bytes / 4, dice));
    if (choice == 3) {
        float number = PICK(dice, numbers);
        for (size_t i = roll(dice, 3); i < 3; i++)
            memcpy(label->pattern + sizeof number * i, &number, sizeof number);
    }
}

void script_mutate(fuzz_input *input, uint64_t *dice)
{
    enum { CHANGE_HEAD, CHANGE_HEADS = 4, CHANGE_LABEL, DROP, REPEAT, MOVE, INTERRUPT, CHOICES };
    static script_line lines[FUZZ_MAX_BYTES / sizeof(script_label) + 1];
    static fuzz_input old;
    old = *input;
    size_t count = 0;
    for (size_t offset = 0; script_next(&old, &offset, &lines[count]);)
        count++;
    if (count == 0)
        return;

    size_t chosen = roll(dice, count), place = roll(dice, count);
    uint64_t choice = roll(dice, CHOICES);
    input->size = 0;
    if (choice <= CHANGE_HEADS) {
        mutate_heads(input, lines, count, chosen, choice == CHANGE_HEADS, roll(dice, UINT64_MAX));
        return;
    }
    if (choice == CHANGE_LABEL)
        mutate_label(&lines[chosen].label, dice);
    for (size_t i = 0; i < count; i++) {
        if (i == place && (choice == REPEAT || choice == MOVE))
            add_line(input, lines[chosen]);
        if (i == place && choice == INTERRUPT)
            script_add_event(input, HANG_UP + roll(dice, VERB_COUNT - HANG_UP),
                             lines[chosen].label.peer);
        if (i != chosen || (choice != DROP && choice != MOVE))
            add_line(input, lines[i]);
    }
}
