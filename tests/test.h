/* tests/test.h: cmocka, its prerequisites, and the checks that all C tests share. */
#pragma once
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "base/error.h"
#include "base/sizes.h"

/* `call` reports into a tw_error named `err`. */
#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != TW_OK)                                                                       \
            fail_msg("%s: %s", #call, err.message);                                                \
    } while (0)

#define assert_fails(call, want_status, want_text)                                                 \
    do {                                                                                           \
        assert_int_equal((call), (want_status));                                                   \
        if (!strstr(err.message, (want_text)))                                                     \
            fail_msg("got \"%s\", expected it to hold \"%s\"", err.message, (want_text));          \
    } while (0)

/* Unlike cmocka's assert_float_equal, this fails on NaN. */
#define assert_near(got, want, tolerance)                                                          \
    do {                                                                                           \
        double near_got = (got), near_want = (want);                                               \
        if (!(fabs(near_got - near_want) <= (tolerance)))                                          \
            fail_msg("%s is %.9g, expected %.9g", #got, near_got, near_want);                      \
    } while (0)
