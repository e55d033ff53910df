/* net/probe.h: finds out why a connection failed. gRPC gives one status for a refused port, a bad
 * certificate and a missing TLS setting, in words that change between its versions. */
#pragma once
#include "net/credentials.h"
#include "net/socket.h"

/* Connects again by hand, without the token, and always fills `cause`. Its status is TW_DENIED
 * only on evidence that a server which is down or restarting cannot give. Blocks for up to a few
 * seconds, on a thread that takes no SIGPIPE. */
void tw_probe_failure(const tw_ip *ip, const char *host, const tw_secrets *secrets,
                      tw_error *cause);
