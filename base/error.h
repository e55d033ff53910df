/* base/error.h: errors that name their cause and gain context on the way up.
 * Every function accepts a NULL `err`. */
#pragma once
#include "thinwire.h"

#define TW_PRINTF(format_at) __attribute__((format(printf, (format_at), (format_at) + 1)))

/* Returns from the calling function unless `call` gives TW_OK. */
#define TW_TRY(call)                                                                               \
    do {                                                                                           \
        tw_status try_status = (call);                                                             \
        if (try_status != TW_OK)                                                                   \
            return try_status;                                                                     \
    } while (0)

/* Fills `err` and gives `status`. A macro, so that static analysis sees which status it gives. */
#define tw_fail(err, status, ...) (tw_error_set((err), (status), __VA_ARGS__), (status))

/* Puts "context: " before the message in `err`, and gives `status`. */
#define tw_wrap(err, status, ...) (tw_error_prefix((err), __VA_ARGS__), (status))

#define tw_no_memory(err) tw_fail((err), TW_EXHAUSTED, "out of memory")

/* Control characters in the message are escaped, so that users' text cannot forge a line. */
TW_PRINTF(3) void tw_error_set(tw_error *err, tw_status status, const char *format, ...);
TW_PRINTF(2) void tw_error_prefix(tw_error *err, const char *format, ...);
