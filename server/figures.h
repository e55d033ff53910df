/* server/figures.h: what a job counts for server/metrics.h. None of it is stored, and none of it
 * affects the job. No I/O. Zero is a job that has done nothing. */
#pragma once
#include "server/rounds.h"

typedef struct {
    uint64_t late_ms; /* behind the first worker to begin, summed over steps */
    uint64_t abstentions;
    uint64_t counted_until; /* it has no abstention yet from this turn on */
    bool has_error;
    double error_squares;
} tw_rank_figures;

typedef struct {
    uint64_t gradient_bytes;   /* as fp32 */
    uint64_t compressed_bytes; /* of the replies that carried them */
    double squares;
} tw_step_figures;

typedef struct {
    tw_step_figures open, last, total;
    uint64_t timed_steps, timed_ms;
    uint64_t first_begin_ms; /* of the open turn; 0 before that */
    uint64_t closed_ms;      /* of the turn before; 0 if no worker has been here since */
    tw_rank_figures *ranks;
    size_t rank_room;
} tw_figures;

void tw_figures_free(tw_figures *figures);

/* With each Begin that the open turn has accepted. */
void tw_figures_begin(tw_figures *figures, uint32_t rank, const tw_pb_begin *begin,
                      uint64_t now_ms);

/* Counts at most one for a rank in a turn. */
void tw_figures_abstain(tw_figures *figures, uint32_t rank, uint64_t turn);

/* With each record, once the ledger has it. */
void tw_figures_record(tw_figures *figures, const tw_ledger *ledger, const tw_message *record);

/* Once the ledger has moved on to the next turn. */
void tw_figures_close_turn(tw_figures *figures, const tw_ledger *ledger, uint64_t now_ms);

/* The time until workers return belongs to no step. */
static inline void tw_figures_rest(tw_figures *figures)
{
    figures->first_begin_ms = figures->closed_ms = 0;
}
