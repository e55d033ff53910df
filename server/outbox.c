#include "server/outbox.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

tw_status tw_outbox_add(tw_outbox *outbox, tw_stream stream, tw_packet packet,
                        uint64_t after_records, tw_error *err)
{
    if (!tw_list_reserve(&outbox->letters, &outbox->capacity, outbox->count + 1,
                         sizeof *outbox->letters))
        return tw_no_memory(err);
    outbox->letters[outbox->count++] =
        (struct tw_letter){stream, tw_packet_retain(packet), after_records};
    return TW_OK;
}

uint64_t tw_outbox_flush(tw_outbox *outbox, tw_net *net, uint64_t durable_records)
{
    uint64_t bytes = 0;
    size_t sent = 0;
    for (; sent < outbox->count && outbox->letters[sent].after_records <= durable_records; sent++) {
        struct tw_letter *letter = &outbox->letters[sent];
        bytes += tw_packet_bytes(letter->packet);
        tw_net_send(net, letter->stream, letter->packet);
        tw_packet_release(&letter->packet);
    }
    if (sent > 0) {
        outbox->count -= sent;
        memmove(outbox->letters, outbox->letters + sent, outbox->count * sizeof *outbox->letters);
    }
    return bytes;
}

void tw_outbox_free(tw_outbox *outbox)
{
    for (size_t i = 0; i < outbox->count; i++)
        tw_packet_release(&outbox->letters[i].packet);
    free(outbox->letters);
    *outbox = (tw_outbox){0};
}
