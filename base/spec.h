/* base/spec.h: option strings, "name:key=value,key=value". Spaces around any word are ignored. */
#pragma once
#include "base/error.h"

enum { TW_SPEC_MAX_BYTES = 1024, TW_SPEC_MAX_PAIRS = 32 };

/* The strings point into `storage`, so a parsed spec must not be copied. */
typedef struct {
    const char *name;
    size_t count;
    struct {
        const char *key, *value;
    } pairs[TW_SPEC_MAX_PAIRS];
    char storage[TW_SPEC_MAX_BYTES];
} tw_spec;

/* Refuses a pair with no "=" and a key given twice. */
tw_status tw_spec_parse(tw_spec *spec, const char *text, tw_error *err);

/* Accepts 0, 1, true, false, on and off, in any case. */
tw_status tw_spec_switch(const char *text, bool *value, tw_error *err);
