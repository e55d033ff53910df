/* net/credentials.h: a token and TLS files, read and checked once. Read-only after loading. */
#pragma once
#include <openssl/types.h>

#include "net/net.h"

typedef struct {
    char *authorization;   /* "Bearer <token>", or NULL */
    char *ca, *cert, *key; /* PEM text, or NULL */
    SSL_CTX *tls;          /* holds the three; gRPC makes its own, and this one serves probes */
} tw_secrets;

/* `secrets` must be freed even after a failure. */
tw_status tw_secrets_load(const tw_credentials *credentials, bool server, tw_secrets *secrets,
                          tw_error *err);
void tw_secrets_free(tw_secrets *secrets);

/* Whether a peer's authorization header holds our token. The time that this takes tells nothing
 * of the token. */
bool tw_secrets_match(const tw_secrets *secrets, const void *header, size_t header_bytes);
