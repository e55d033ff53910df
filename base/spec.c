#include "base/spec.h"

#include <string.h>
#include <strings.h>

#include "base/text.h"

static tw_status add_pair(tw_spec *spec, char *pair, tw_error *err)
{
    char *value = strchr(pair, '=');
    if (!value)
        return tw_fail(err, TW_INVALID, "expected key=value, got '%s'", pair);
    *value++ = '\0';
    const char *key = tw_text_trim(pair);
    for (size_t i = 0; i < spec->count; i++)
        if (strcmp(spec->pairs[i].key, key) == 0)
            return tw_fail(err, TW_INVALID, "'%s' is given twice", key);
    if (spec->count == TW_SPEC_MAX_PAIRS)
        return tw_fail(err, TW_INVALID, "more than %d options", TW_SPEC_MAX_PAIRS);
    spec->pairs[spec->count].key = key;
    spec->pairs[spec->count++].value = tw_text_trim(value);
    return TW_OK;
}

tw_status tw_spec_parse(tw_spec *spec, const char *text, tw_error *err)
{
    size_t length = strlen(text);
    if (length >= sizeof spec->storage)
        return tw_fail(err, TW_INVALID, "%zu bytes of options, the limit is %zu", length,
                       sizeof spec->storage - 1);
    memcpy(spec->storage, text, length + 1);

    char *rest = spec->storage;
    spec->name = tw_text_trim(strsep(&rest, ":"));
    spec->count = 0;
    while (rest) {
        char *pair = tw_text_trim(strsep(&rest, ","));
        if (*pair)
            TW_TRY(add_pair(spec, pair, err));
    }
    return TW_OK;
}

tw_status tw_spec_switch(const char *text, bool *value, tw_error *err)
{
    static const char *const words[] = {"0", "1", "false", "true", "off", "on"};
    for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
        if (strcasecmp(text, words[i]) == 0) {
            *value = i % 2;
            return TW_OK;
        }
    }
    return tw_fail(err, TW_INVALID, "'%s' is neither true nor false", text);
}
