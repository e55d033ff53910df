/* tests/emulator/internal.h: what the emulator's files share.
 *
 * The emulator is built without sanitizers and finds theirs through weak symbols, so that one copy
 * serves every build and its own bookkeeping is invisible to them. */
#pragma once
#include "tests/emulator/emulator.h"

enum { TW_EMULATOR_MAX_DEVICES = 8 };

/* Holds the emulator's recursive lock until the end of the enclosing scope. */
#define TW_EMULATOR_LOCKED                                                                         \
    __attribute__((cleanup(tw_emulator_unlock), unused)) int locked = tw_emulator_lock()
int tw_emulator_lock(void);
void tw_emulator_unlock(const int *locked);

/* The rest need the lock. */

extern tw_emulator_counters tw_emulator_totals;

/* Counts down to the failure that tw_emulator_fail_call() asked for. */
bool tw_emulator_call_fails(void);

/* The calling thread's device. As in CUDA, a thread that has none initialises device 0. */
int tw_emulator_current_device(void);

/* Opens the memory of `device` to the work that is about to run; with -1, closes it again. */
void tw_emulator_open_memory(int device);

/* Waits for every stream of a device. */
void tw_emulator_drain(int device);
