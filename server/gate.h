/* server/gate.h: the part of server/rounds.h that opens a turn, once its members agree on it. */
#pragma once
#include "server/rounds.h"

/* Notes whether the intent that `rank` has just brought differs from the others'. */
void tw_gate_compare(tw_rounds *rounds, uint32_t rank, uint64_t now_ms);

void tw_gate_decide(tw_rounds *rounds, const tw_circumstances *now, tw_decision *decision);

/* A tw_arrived_fn over the rounds. */
bool tw_gate_arrived(const void *rounds, uint32_t rank);
