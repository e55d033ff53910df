#include "net/probe.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <string.h>
#include <unistd.h>

enum { PATIENCE_MS = 3000 };

static tw_status open_socket(const tw_ip *ip, int *fd, tw_error *err)
{
    size_t chosen;
    return tw_ip_connect(ip, 1, PATIENCE_MS, fd, &chosen, err);
}

typedef enum { SAID_NOTHING, SAID_HTTP2, SAID_OTHER } plain_answer;

static tw_status greet_plainly(const tw_ip *ip, plain_answer *answer, tw_error *err)
{
    /* HTTP/2's preface and an empty SETTINGS frame; a server's first frame is SETTINGS too. */
    static const char greeting[] = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0";
    enum { SETTINGS = 4 };
    uint8_t start[4];
    int fd;

    TW_TRY(open_socket(ip, &fd, err));
    send(fd, greeting, sizeof greeting - 1, MSG_NOSIGNAL);
    if (recv(fd, start, sizeof start, MSG_WAITALL) != sizeof start || start[0] == SSL3_RT_ALERT)
        *answer = SAID_NOTHING;
    else
        *answer = start[0] == 0 && start[3] == SETTINGS ? SAID_HTTP2 : SAID_OTHER;
    close(fd);
    return TW_OK;
}

typedef struct {
    bool spoke_tls, asked_for_certificate;
    bool hung_up; /* the server did, in place of its first frame */
    long verdict; /* on the server's certificate: X509_V_OK or an X509_V_ERR_ */
} tls_answer;

static void watch_handshake(int sent, int version, int type, const void *message, size_t bytes,
                            SSL *session, void *context)
{
    tls_answer *answer = context;
    (void)version;
    (void)session;
    if (sent || type != SSL3_RT_HANDSHAKE || bytes == 0)
        return;
    answer->spoke_tls = true;
    answer->asked_for_certificate |= *(const uint8_t *)message == SSL3_MT_CERTIFICATE_REQUEST;
}

static void shake_hands(SSL *session, int fd, const char *host, tls_answer *answer)
{
    static const unsigned char protocols[] = {2, 'h', '2'};
    uint8_t byte;

    SSL_set_fd(session, fd);
    SSL_set_alpn_protos(session, protocols, sizeof protocols);
    SSL_set_verify(session, SSL_VERIFY_PEER, NULL);
    if (!X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), host)) {
        SSL_set1_host(session, host);
        SSL_set_tlsext_host_name(session, host);
    }
    SSL_set_msg_callback(session, watch_handshake);
    SSL_set_msg_callback_arg(session, answer);

    /* In TLS 1.3 a client finishes before the server has judged it, so wait for a first byte. */
    ERR_clear_error();
    int result = SSL_connect(session);
    if (result == 1)
        result = SSL_read(session, &byte, 1);
    int code = SSL_get_error(session, result);
    answer->hung_up = result != 1 && code != SSL_ERROR_WANT_READ && code != SSL_ERROR_WANT_WRITE;
    answer->verdict = SSL_get_verify_result(session);
}

static tw_status greet_with_tls(const tw_ip *ip, const char *host, const tw_secrets *secrets,
                                tls_answer *answer, tw_error *err)
{
    int fd;
    *answer = (tls_answer){0};
    TW_TRY(open_socket(ip, &fd, err));

    SSL_CTX *bare = secrets->tls ? NULL : SSL_CTX_new(TLS_client_method());
    SSL *session = SSL_new(secrets->tls ? secrets->tls : bare);
    if (session)
        shake_hands(session, fd, host, answer);
    SSL_free(session);
    SSL_CTX_free(bare);
    close(fd);
    return TW_OK;
}

/* Gives TW_OK if it finds nothing wrong. */
static tw_status check_tls(const tw_ip *ip, const char *host, const tw_secrets *secrets,
                           tw_error *err)
{
    /* A server that dies during a handshake also hangs up, but not in two running. */
    for (int attempt = 0; attempt < 2; attempt++) {
        tls_answer answer;
        TW_TRY(greet_with_tls(ip, host, secrets, &answer, err));
        if (!answer.spoke_tls)
            return TW_OK;
        if (!secrets->ca)
            return tw_fail(err, TW_DENIED,
                           "the server uses TLS and this client does not: set THINWIRE_TLS_CA");
        if (answer.verdict == X509_V_ERR_HOSTNAME_MISMATCH ||
            answer.verdict == X509_V_ERR_IP_ADDRESS_MISMATCH)
            return tw_fail(err, TW_DENIED, "the server's certificate is not for the name %s", host);
        if (answer.verdict != X509_V_OK)
            return tw_fail(err, TW_DENIED,
                           "the server's certificate is not trusted under THINWIRE_TLS_CA: %s",
                           X509_verify_cert_error_string(answer.verdict));
        if (!answer.asked_for_certificate || !answer.hung_up)
            return TW_OK;
    }
    if (!secrets->cert)
        return tw_fail(err, TW_DENIED,
                       "the server demands a client certificate: set THINWIRE_TLS_CERT and "
                       "THINWIRE_TLS_KEY");
    return tw_fail(err, TW_DENIED,
                   "the server refused this client's certificate: it must be a client "
                   "certificate from the CA that the server trusts");
}

static tw_status check(const tw_ip *ip, const char *host, const tw_secrets *secrets, tw_error *err)
{
    plain_answer answer;
    TW_TRY(greet_plainly(ip, &answer, err));
    if (answer == SAID_OTHER)
        return tw_fail(err, TW_UNAVAILABLE, "what answers there is not a thinwire server");
    if (answer == SAID_NOTHING)
        return check_tls(ip, host, secrets, err);
    if (secrets->ca)
        return tw_fail(err, TW_DENIED,
                       "this client uses TLS and the server does not: unset THINWIRE_TLS_CA, or "
                       "give the server a certificate");
    return TW_OK;
}

void tw_probe_failure(const tw_ip *ip, const char *host, const tw_secrets *secrets, tw_error *cause)
{
    if (check(ip, host, secrets, cause) == TW_OK)
        tw_error_set(cause, TW_UNAVAILABLE, "the connection ended before the server answered");
}
