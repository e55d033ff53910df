/* Tokens and TLS, with certificates that are made for the run. */
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "net/address.h"
#include "tests/net/rig.h"

#define IDENTITY(name) .tls_cert = name ".pem", .tls_key = name ".key"
#define TRUST .tls_ca = "ca.pem"

static char folder[] = "/tmp/thinwire-test-XXXXXX";

static int make_certificates(void **state)
{
    (void)state;
    if (!mkdtemp(folder) || chdir(folder) != 0 || system("'" MAKE_CERTIFICATES "' .") != 0)
        return -1;
    sleep_ms(1100); /* one of them lasts until the end of the second that it was made in */
    return 0;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *place)
{
    (void)info;
    (void)type;
    (void)place;
    return remove(path);
}

static int remove_certificates(void **state)
{
    (void)state;
    return nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

static void the_right_credentials_are_let_in(void **state)
{
    static const struct {
        const char *address;
        tw_credentials server, client;
    } cases[] = {
        {NULL, {.token = "open sesame"}, {.token = "\xef\xbb\xbfopen sesame\r\n"}},
        {NULL, {0}, {.token = "not asked for"}},
        {NULL, {IDENTITY("server")}, {TRUST}},
        {"localhost:0", {IDENTITY("server"), .token = "t"}, {TRUST, .token = "t"}},
        {NULL, {IDENTITY("server"), TRUST}, {IDENTITY("client"), TRUST}},
        {NULL,
         {IDENTITY("windows-server"), .tls_ca = "windows-ca.pem"},
         {IDENTITY("windows-client"), .tls_ca = "windows-ca.pem"}},
    };
    (void)state;
    for (size_t i = 0; i < TW_COUNT(cases); i++) {
        tw_listen_config config = {.address = cases[i].address, .credentials = cases[i].server};
        pair ends = {.server = start_server(config), .client = start_client(cases[i].client)};
        pair_connect(&ends);
        send_packet(ends.client, ends.at_client, 1, 20, 300000);
        expect_packet(ends.server, 1, 20, 300000);
        pair_destroy(&ends);
    }
}

static void a_denial_names_its_cause_and_a_stopped_server_is_no_denial(void **state)
{
    static const struct {
        tw_credentials server, client;
        const char *text;
    } cases[] = {
        {{.token = "sesame"}, {0}, "a token is required"},
        {{.token = "sesame"}, {.token = "sesam"}, "the token is wrong"},
        {{.token = "sesame"}, {.token = "sesame2"}, "the token is wrong"},
        {{IDENTITY("server"), TRUST, .token = "t"}, {IDENTITY("client"), TRUST}, "token"},
        {{IDENTITY("server")}, {0}, "the server uses TLS and this client does not"},
        {{IDENTITY("server"), TRUST}, {0}, "the server uses TLS and this client does not"},
        {{0}, {TRUST}, "this client uses TLS and the server does not"},
        {{IDENTITY("foreign")}, {TRUST}, "the server's certificate is not trusted"},
        {{IDENTITY("named")}, {TRUST}, "certificate is not for the name 127.0.0.1"},
        {{IDENTITY("server"), TRUST}, {TRUST}, "demands a client certificate"},
        {{IDENTITY("server"), TRUST}, {IDENTITY("foreign"), TRUST}, "refused this client's cert"},
        {{IDENTITY("server"), TRUST}, {IDENTITY("server"), TRUST}, "refused this client's cert"},
    };
    (void)state;
    for (size_t i = 0; i < TW_COUNT(cases); i++) {
        tw_net *server = start_server((tw_listen_config){.credentials = cases[i].server});
        tw_net *client = start_client(cases[i].client);
        tw_address address;
        snprintf(address.text, sizeof address.text, "%s", tw_net_address(server));

        send_packet(client, dial(client, address.text), 1, 20, 0);
        assert_null(strstr(expect_closed(client, TW_DENIED, cases[i].text).text, "sesam"));
        expect_nothing(server, 1);
        tw_net_destroy(server);
        dial(client, address.text);
        expect_closed(client, TW_UNAVAILABLE, "connection refused");
        tw_net_destroy(client);
    }
}

static void a_server_that_stops_during_a_handshake_is_no_denial(void **state)
{
    tw_net *client = start_client((tw_credentials){IDENTITY("client"), TRUST});

    (void)state;
    for (unsigned i = 0; i < 40; i++) {
        tw_net *server =
            start_server((tw_listen_config){.credentials = {IDENTITY("server"), TRUST}});
        tw_net_event event;
        dial(client, tw_net_address(server));
        usleep(200 * i);
        tw_net_destroy(server);
        do
            tw_net_poll(client, PATIENCE_MS, &event);
        while (event.type == TW_NET_OPENED);
        assert_int_equal(event.status, TW_UNAVAILABLE);
    }
    tw_net_destroy(client);
}

static void bad_settings_are_refused_at_once(void **state)
{
    static const struct {
        tw_listen_config config;
        const char *text;
    } cases[] = {
        {{.address = "0.0.0.0:0"}, "beyond loopback"},
        {{.address = ":0"}, "beyond loopback"},
        {{.address = "[::]:0", .credentials = {IDENTITY("server")}}, "beyond loopback"},
        {{.credentials = {.token = " \r\n"}}, "the token is empty"},
        {{.credentials = {.token = "two\nlines"}}, "one line of printable ASCII"},
        {{.credentials = {.tls_cert = "server.pem"}}, "given together"},
        {{.credentials = {TRUST}}, "needs its own certificate"},
        {{.credentials = {IDENTITY("missing")}}, "TLS certificate missing.pem: No such file"},
        {{.credentials = {IDENTITY("expired")}}, "expired.pem: has expired"},
        {{.credentials = {.tls_cert = "server.key", .tls_key = "server.pem"}}, "no PEM certif"},
        {{.credentials = {.tls_cert = "server.pem", .tls_key = "server.pem"}}, "no PEM private"},
        {{.credentials = {.tls_cert = "server.pem", .tls_key = "client.key"}}, "does not belong"},
        {{.credentials = {.tls_cert = "server.pem", .tls_key = "-----BEGIN"}}, "not its text"},
        {{.credentials = {IDENTITY("server"), .tls_ca = "ca.key"}}, "TLS CA ca.key: holds no"},
        {{.credentials = {IDENTITY("server"), .tls_ca = "."}}, "Is a directory"},
        {{.credentials = {IDENTITY("server"), .tls_ca = "/dev/zero"}}, "larger than the limit"},
    };
    tw_net *net;
    tw_error err;

    (void)state;
    for (size_t i = 0; i < TW_COUNT(cases); i++) {
        tw_listen_config config = cases[i].config;
        config.address = config.address ? config.address : "127.0.0.1:0";
        assert_fails(tw_net_create_server(&config, &net, &err), TW_INVALID, cases[i].text);
        assert_null(net);
    }
    assert_fails(tw_net_create_client(&(tw_credentials){IDENTITY("client")}, &net, &err),
                 TW_INVALID, "needs THINWIRE_TLS_CA");
}

static tw_status read_token_from(const char *bytes, size_t count, char **token, tw_error *err)
{
    FILE *file = fopen("token", "w");
    assert_int_equal(fwrite(bytes, 1, count, file), count);
    assert_int_equal(fclose(file), 0);
    return tw_token_read_file("token", token, err);
}

static void token_files_are_read_as_people_save_them(void **state)
{
    static const char *const files[] = {"s3cret", "s3cret\n", "\xef\xbb\xbf s3cret \r\n\r\n"};
    static char too_long[4097];
    char *token;
    tw_error err;

    (void)state;
    for (size_t i = 0; i < TW_COUNT(files); i++) {
        assert_ok(read_token_from(files[i], strlen(files[i]), &token, &err));
        assert_string_equal(token, "s3cret");
        free(token);
    }
    memset(too_long, 'a', sizeof too_long);
    assert_fails(read_token_from(too_long, sizeof too_long, &token, &err), TW_INVALID, "4096");
    assert_fails(read_token_from("\n", 1, &token, &err), TW_INVALID, "token file token: the token");
    assert_fails(read_token_from("\xff\xfes\0", 4, &token, &err), TW_INVALID, "UTF-16");
    assert_fails(tw_token_read_file("missing", &token, &err), TW_INVALID, "No such file");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_right_credentials_are_let_in),
        cmocka_unit_test(a_denial_names_its_cause_and_a_stopped_server_is_no_denial),
        cmocka_unit_test(a_server_that_stops_during_a_handshake_is_no_denial),
        cmocka_unit_test(bad_settings_are_refused_at_once),
        cmocka_unit_test(token_files_are_read_as_people_save_them),
    };
    return cmocka_run_group_tests(tests, make_certificates, remove_certificates);
}
