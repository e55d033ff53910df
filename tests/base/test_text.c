/* Text, errors, logs and option strings. */
#include <float.h>
#include <stdio.h>

#include "base/log.h"
#include "base/spec.h"
#include "base/text.h"
#include "tests/test.h"

static void escaping_keeps_text_on_one_line(void **state)
{
    static const struct {
        const char *text, *want;
        bool utf8;
    } cases[] = {
        {"plain \\ text", "plain \\ text", true},
        {"\xc3\xa9\xe2\x82\xac\xf0\x9f\x99\x82", "\xc3\xa9\xe2\x82\xac\xf0\x9f\x99\x82", true},
        {"a\r\n\x1b[2J\x7f", "a\\x0d\\x0a\\x1b[2J\\x7f", true},
        {"\xc2\x9b", "\\xc2\\x9b", true},                    /* a C1 control */
        {"\xc0\xaf", "\\xc0\\xaf", false},                   /* overlong */
        {"\xed\xa0\x80", "\\xed\\xa0\\x80", false},          /* a surrogate */
        {"\xf4\x90\x80\x80", "\\xf4\\x90\\x80\\x80", false}, /* past U+10FFFF */
        {"\xe2\x82", "\\xe2\\x82", false},                   /* cut short */
    };
    char out[64];

    (void)state;
    for (size_t i = 0; i < TW_COUNT(cases); i++) {
        tw_text_escape(out, sizeof out, cases[i].text);
        assert_string_equal(out, cases[i].want);
        assert_int_equal(tw_text_is_utf8(cases[i].text), cases[i].utf8);
    }
}

static void text_is_cut_between_characters(void **state)
{
    char out[5];

    (void)state;
    tw_text_escape(out, sizeof out, "ab\xe2\x82\xac");
    assert_string_equal(out, "ab");
    tw_text_escape(out, sizeof out, "a\n");
    assert_string_equal(out, "a");
    tw_text_append(out, sizeof out, "%d", 123456);
    assert_string_equal(out, "a123");
}

static void trimming_drops_what_editors_add(void **state)
{
    char saved[] = "\xef\xbb\xbf a b\t\r\n", blank[] = " \n";

    (void)state;
    assert_string_equal(tw_text_trim(saved), "a b");
    assert_string_equal(tw_text_trim(blank), "");
}

static void numbers_read_back_exactly(void **state)
{
    static const double values[] = {0, -1.5, 1e-3, 0.1 + 0.2, 1.0 / 3, DBL_MAX, DBL_MIN};
    static const char *const wrong[] = {"", "1,5", "1e", "1e999", "nan", "inf", "2 "};
    tw_error err;
    double value;

    (void)state;
    assert_string_equal(tw_text_number(1e-3).text, "0.001");
    for (size_t i = 0; i < TW_COUNT(values); i++) {
        assert_ok(tw_text_to_double(tw_text_number(values[i]).text, &value, &err));
        assert_true(value == values[i]);
    }
    for (size_t i = 0; i < TW_COUNT(wrong); i++)
        assert_fails(tw_text_to_double(wrong[i], &value, &err), TW_INVALID, "not a finite number");
}

static void counts_stay_in_range(void **state)
{
    static const char *const wrong[] = {"", "0", "11", "-1", "+1", " 1", "1.0", "0x2"};
    tw_error err;
    uint64_t value;

    (void)state;
    assert_ok(tw_text_to_count("010", 1, 10, &value, &err));
    assert_int_equal(value, 10);
    for (size_t i = 0; i < TW_COUNT(wrong); i++)
        assert_fails(tw_text_to_count(wrong[i], 1, 10, &value, &err), TW_INVALID, "from 1 to 10");
    assert_fails(tw_text_to_count("18446744073709551616", 0, UINT64_MAX, &value, &err), TW_INVALID,
                 "'18446744073709551616'");
}

static void errors_gain_context(void **state)
{
    tw_error err;

    (void)state;
    tw_error_set(&err, TW_MISMATCH, "got %d", 3);
    tw_error_prefix(&err, "tensor %s", "a\nb");
    assert_string_equal(err.message, "tensor a\\x0ab: got 3");
    assert_int_equal(err.status, TW_MISMATCH);

    tw_error_prefix(&err, "%2000s", "long");
    assert_int_equal(strlen(err.message), sizeof err.message - 1);
    assert_int_equal(tw_wrap(NULL, tw_no_memory(NULL), "unheard"), TW_EXHAUSTED);
}

static void keep_line(void *context, tw_log_level level, const char *line)
{
    snprintf(context, 64, "%d %s", (int)level, line);
}

static void logs_go_where_they_are_sent(void **state)
{
    char kept[64] = "";

    (void)state;
    tw_log_redirect(keep_line, kept);
    tw_log(TW_LOG_WARNING, "job %s", "a\nforged");
    tw_log_redirect(NULL, NULL);
    tw_log(TW_LOG_DEBUG, "dropped");
    assert_string_equal(kept, "2 job a\\x0aforged");
}

static void specs_ignore_spaces(void **state)
{
    tw_error err;
    tw_spec spec;

    (void)state;
    assert_ok(tw_spec_parse(&spec, " adamw : lr = 1e-3 ,, eps=\r\n", &err));
    assert_string_equal(spec.name, "adamw");
    assert_int_equal(spec.count, 2);
    assert_string_equal(spec.pairs[0].key, "lr");
    assert_string_equal(spec.pairs[0].value, "1e-3");
    assert_string_equal(spec.pairs[1].value, "");

    assert_ok(tw_spec_parse(&spec, "none", &err));
    assert_int_equal(spec.count, 0);
}

static void specs_name_what_is_wrong(void **state)
{
    char text[TW_SPEC_MAX_BYTES + 1] = "x:";
    tw_error err;
    tw_spec spec;

    (void)state;
    assert_fails(tw_spec_parse(&spec, "sgd:nesterov", &err), TW_INVALID, "got 'nesterov'");
    assert_fails(tw_spec_parse(&spec, "sgd:lr=1, lr=2", &err), TW_INVALID, "'lr' is given twice");

    for (int i = 0; i < TW_SPEC_MAX_PAIRS; i++)
        tw_text_append(text, sizeof text, "k%d=1,", i);
    assert_ok(tw_spec_parse(&spec, text, &err));
    tw_text_append(text, sizeof text, "one_more=1");
    assert_fails(tw_spec_parse(&spec, text, &err), TW_INVALID, "more than 32");
    tw_text_append(text, sizeof text, "%2000s", "");
    assert_fails(tw_spec_parse(&spec, text, &err), TW_INVALID, "the limit is 1023");
}

static void switches_take_the_usual_words(void **state)
{
    static const char *const words[][2] = {{"0", "1"}, {"False", "True"}, {"OFF", "on"}};
    tw_error err;
    bool value;

    (void)state;
    for (size_t i = 0; i < 2 * TW_COUNT(words); i++) {
        assert_ok(tw_spec_switch(words[i / 2][i % 2], &value, &err));
        assert_int_equal(value, i % 2);
    }
    assert_fails(tw_spec_switch("2", &value, &err), TW_INVALID, "'2'");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(escaping_keeps_text_on_one_line),
        cmocka_unit_test(text_is_cut_between_characters),
        cmocka_unit_test(trimming_drops_what_editors_add),
        cmocka_unit_test(numbers_read_back_exactly),
        cmocka_unit_test(counts_stay_in_range),
        cmocka_unit_test(errors_gain_context),
        cmocka_unit_test(logs_go_where_they_are_sent),
        cmocka_unit_test(specs_ignore_spaces),
        cmocka_unit_test(specs_name_what_is_wrong),
        cmocka_unit_test(switches_take_the_usual_words),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
