#include "net/address.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

#define SEPARATORS ", \t\r\n"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"

static bool is_name(const char *text)
{
    return text[strspn(text, NAME_CHARACTERS)] == '\0';
}

/* With an optional zone, as in fe80::1%eth0. */
static bool is_ipv6(const char *host)
{
    char bare[INET6_ADDRSTRLEN];
    struct in6_addr parsed;
    size_t length = strcspn(host, "%");

    if (length >= sizeof bare || (host[length] && !is_name(host + length + 1)))
        return false;
    snprintf(bare, sizeof bare, "%.*s", (int)length, host);
    return inet_pton(AF_INET6, bare, &parsed) == 1;
}

static tw_status split(const char *text, tw_endpoint *endpoint, tw_error *err)
{
    bool bracketed = text[0] == '[';
    bool ipv6 = bracketed || strchr(text, ':') != strrchr(text, ':');
    const char *host = text + bracketed;
    size_t length = strcspn(host, bracketed ? "]" : ipv6 ? "" : ":");
    const char *rest = host + length;

    if (strstr(text, "://"))
        return tw_fail(err, TW_INVALID, "expected HOST:PORT, not a URL");
    if (bracketed && *rest++ != ']')
        return tw_fail(err, TW_INVALID, "the closing bracket is missing");
    if (length >= sizeof endpoint->host)
        return tw_fail(err, TW_INVALID, "the host name is longer than %zu characters",
                       sizeof endpoint->host - 1);
    snprintf(endpoint->host, sizeof endpoint->host, "%.*s", (int)length, host);
    if (!(ipv6 ? is_ipv6(endpoint->host) : is_name(endpoint->host)) || (*rest && *rest != ':'))
        return tw_fail(err, TW_INVALID, "expected HOST:PORT, or [ADDRESS]:PORT for IPv6");

    uint64_t port = TW_DEFAULT_PORT;
    if (*rest && tw_text_to_count(rest + 1, 0, UINT16_MAX, &port, err) != TW_OK)
        return tw_wrap(err, TW_INVALID, "port");
    endpoint->port = (unsigned)port;
    return TW_OK;
}

tw_status tw_endpoint_parse(const char *text, tw_endpoint *endpoint, tw_error *err)
{
    if (!*text)
        return tw_fail(err, TW_INVALID, "the address is empty");
    if (split(text, endpoint, err) != TW_OK)
        return tw_wrap(err, TW_INVALID, "address \"%.300s\"", text);
    return TW_OK;
}

tw_address tw_endpoint_format(const tw_endpoint *endpoint)
{
    tw_address address;
    snprintf(address.text, sizeof address.text, strchr(endpoint->host, ':') ? "[%s]:%u" : "%s:%u",
             endpoint->host, endpoint->port);
    return address;
}

static tw_status append(tw_address *list, size_t *count, const char *text, tw_error *err)
{
    tw_endpoint endpoint;
    TW_TRY(tw_endpoint_parse(text, &endpoint, err));
    if (!endpoint.host[0] || endpoint.port == 0)
        return tw_fail(err, TW_INVALID, "address \"%s\": a server needs a host and a port above 0",
                       text);
    if (*count == TW_MAX_SHARDS)
        return tw_fail(err, TW_INVALID, "more servers are listed than the limit of %d",
                       TW_MAX_SHARDS);

    tw_address address = tw_endpoint_format(&endpoint);
    for (size_t i = 0; i < *count; i++) {
        if (strcasecmp(list[i].text, address.text) == 0)
            return tw_fail(err, TW_INVALID, "server %s is listed twice", address.text);
    }
    list[(*count)++] = address;
    return TW_OK;
}

static tw_status append_all(tw_address *list, size_t *count, char *text, tw_error *err)
{
    char *rest;
    for (char *item = strtok_r(tw_text_trim(text), SEPARATORS, &rest); item;
         item = strtok_r(NULL, SEPARATORS, &rest))
        TW_TRY(append(list, count, item, err));
    return *count ? TW_OK : tw_fail(err, TW_INVALID, "the list of servers is empty");
}

tw_status tw_address_parse_list(const char *text, tw_address **list, size_t *count, tw_error *err)
{
    if (!text)
        text = tw_env("THINWIRE_SERVERS");
    char *copy = strdup(text ? text : "127.0.0.1");
    *list = malloc(TW_MAX_SHARDS * sizeof **list);
    *count = 0;

    tw_status status = copy && *list ? append_all(*list, count, copy, err) : tw_no_memory(err);
    free(copy);
    if (status != TW_OK) {
        free(*list);
        *list = NULL;
        *count = 0;
    }
    return status;
}
