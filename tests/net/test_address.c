#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"
#include "net/address.h"
#include "tests/test.h"

static void assert_reads_as(const char *text, const char *want)
{
    tw_address *list;
    size_t count;
    tw_error err;
    char got[256] = "";

    assert_ok(tw_address_parse_list(text, &list, &count, &err));
    for (size_t i = 0; i < count; i++)
        tw_text_append(got, sizeof got, "%s%s", i ? "|" : "", list[i].text);
    assert_string_equal(got, want);
    free(list);
}

static void lists_are_read_as_people_type_them(void **state)
{
    static const char *const cases[][2] = {
        {"a:1,b:2", "a:1|b:2"},
        {" a:1 , b:2,\r\n", "a:1|b:2"},
        {"\xef\xbb\xbf"
         "a:1\r\nb:2\tc",
         "a:1|b:2|c:7878"},
        {"shard-0.my_svc.:65535", "shard-0.my_svc.:65535"},
        {"[::1]:9 [::1] fd00::7", "[::1]:9|[::1]:7878|[fd00::7]:7878"},
        {"[fe80::1%eth0]:9", "[fe80::1%eth0]:9"},
    };
    (void)state;
    for (size_t i = 0; i < TW_COUNT(cases); i++)
        assert_reads_as(cases[i][0], cases[i][1]);

    unsetenv("THINWIRE_SERVERS");
    assert_reads_as(NULL, "127.0.0.1:7878");
    setenv("THINWIRE_SERVERS", "x, y:5", 1);
    assert_reads_as(NULL, "x:7878|y:5");
}

static void mistakes_are_named(void **state)
{
    static char long_name[300], long_list[8 * (TW_MAX_SHARDS + 1)];
    const char *const cases[][2] = {
        {" , ", "empty"},
        {"a:", "port"},
        {"a:http", "port"},
        {"a:65536", "65535"},
        {"a:0", "above 0"},
        {":80", "needs a host"},
        {"http://a:80", "URL"},
        {"a:1;b:2", "HOST:PORT"},
        {"a/b:1", "HOST:PORT"},
        {"[::1:80", "bracket"},
        {"[::1]80", "HOST:PORT"},
        {"[a]:80", "HOST:PORT"},
        {"a,A:7878", "listed twice"},
        {long_name, "longer than 255"},
        {long_list, "limit of 256"},
    };
    tw_address *list;
    size_t count;
    tw_error err;

    (void)state;
    memset(long_name, 'a', sizeof long_name - 1);
    for (int i = 0; i <= TW_MAX_SHARDS; i++)
        tw_text_append(long_list, sizeof long_list, "a:%d,", i + 1);
    for (size_t i = 0; i < TW_COUNT(cases); i++) {
        assert_fails(tw_address_parse_list(cases[i][0], &list, &count, &err), TW_INVALID,
                     cases[i][1]);
        assert_null(list);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lists_are_read_as_people_type_them),
        cmocka_unit_test(mistakes_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
