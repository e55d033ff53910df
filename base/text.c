#include "base/text.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Decodes one character. Returns its length in bytes, or 0 if it is not valid UTF-8. */
static size_t decode_utf8(const char *text, uint32_t *code)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;

    *code = bytes[0];
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8)
        return 0;
    size_t length = bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | (bytes[i] & 0x3f);
    }
    bool surrogate = *code >= 0xd800 && *code <= 0xdfff;
    return *code < smallest[length] || *code > 0x10ffff || surrogate ? 0 : length;
}

void tw_text_escape(char *out, size_t capacity, const char *text)
{
    size_t used = 0;
    while (*text) {
        uint32_t code;
        size_t length = decode_utf8(text, &code);
        bool plain = length && code >= 0x20 && (code < 0x7f || code >= 0xa0);
        if (used + (plain ? length : 4) >= capacity)
            break;
        if (plain) {
            memcpy(out + used, text, length);
            used += length;
            text += length;
        } else {
            used += (size_t)snprintf(out + used, 5, "\\x%02x", (unsigned char)*text++);
        }
    }
    out[used] = '\0';
}

bool tw_text_is_utf8(const char *text)
{
    uint32_t code;
    for (size_t length; *text; text += length) {
        length = decode_utf8(text, &code);
        if (!length)
            return false;
    }
    return true;
}

void tw_text_append(char *out, size_t capacity, const char *format, ...)
{
    size_t used = strlen(out);
    va_list args;
    va_start(args, format);
    vsnprintf(out + used, capacity - used, format, args);
    va_end(args);
}

char *tw_text_trim(char *text)
{
    static const char space[] = " \t\r\n";
    if (strncmp(text, "\xef\xbb\xbf", 3) == 0)
        text += 3;
    text += strspn(text, space);
    size_t length = strlen(text);
    while (length && strchr(space, text[length - 1]))
        text[--length] = '\0';
    return text;
}

static locale_t c_locale;

static void open_c_locale(void)
{
    c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

/* Our caller's locale may write a decimal comma. Returns the locale to restore. */
static locale_t enter_c_locale(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_c_locale);
    return uselocale(c_locale);
}

tw_number_text tw_text_number(double value)
{
    tw_number_text out;
    locale_t previous = enter_c_locale();
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(out.text, sizeof out.text, "%.*g", digits, value);
        if (strtod(out.text, NULL) == value)
            break;
    }
    uselocale(previous);
    return out;
}

tw_status tw_text_to_double(const char *text, double *value, tw_error *err)
{
    char *end;
    locale_t previous = enter_c_locale();
    double parsed = strtod(text, &end);
    uselocale(previous);
    if (end == text || *end || !isfinite(parsed))
        return tw_fail(err, TW_INVALID, "'%s' is not a finite number", text);
    *value = parsed;
    return TW_OK;
}

tw_status tw_text_to_count(const char *text, uint64_t min, uint64_t max, uint64_t *value,
                           tw_error *err)
{
    char *end;
    errno = 0;
    uint64_t parsed = strtoull(text, &end, 10);
    if (*text < '0' || *text > '9' || *end || errno || parsed < min || parsed > max)
        return tw_fail(err, TW_INVALID, "'%s' is not a whole number from %" PRIu64 " to %" PRIu64,
                       text, min, max);
    *value = parsed;
    return TW_OK;
}

const char *tw_env(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}
