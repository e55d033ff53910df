/* net/address.h: lists of servers, as people type them. */
#pragma once
#include "base/error.h"

enum { TW_MAX_SHARDS = 256, TW_DEFAULT_PORT = 7878 };

typedef struct {
    char text[264]; /* "host:port", with an IPv6 address in brackets */
} tw_address;

/* Reads host names and IPv4 or IPv6 addresses, each with an optional port, separated by commas or
 * white space. NULL means THINWIRE_SERVERS, else 127.0.0.1:7878. The caller frees `*list`. */
tw_status tw_address_parse_list(const char *text, tw_address **list, size_t *count, tw_error *err);

typedef struct {
    char
        host[256]; /* without brackets; empty in ":7878", which a listener reads as every address */
    unsigned port; /* may be 0 */
} tw_endpoint;

/* Reads one address. The port is TW_DEFAULT_PORT if none is given. */
tw_status tw_endpoint_parse(const char *text, tw_endpoint *endpoint, tw_error *err);

tw_address tw_endpoint_format(const tw_endpoint *endpoint);
