#include "server/monitor.h"

#include <errno.h>
#include <microhttpd.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/system.h"
#include "net/socket.h"

/* Text this young is served again, so that a flood of requests cannot keep the server busy. */
static const uint64_t FRESH_MS = 250;
static const uint64_t STALLED_MS = 60000;
enum { PUBLISH_WAIT_S = 3, MAX_HTTP_CONNECTIONS = 64, HTTP_IDLE_S = 10 };

struct tw_monitor {
    struct MHD_Daemon *daemon;
    tw_address address;
    _Atomic uint64_t attended_ms; /* 0 while the server starts */
    atomic_bool wanted;

    pthread_mutex_t lock; /* for what follows */
    pthread_cond_t published;
    char *text; /* NULL if there is none, or memory ran out */
    uint64_t published_ms;
};

/* ---- The HTTP thread ---- */

static enum MHD_Result respond(struct MHD_Connection *connection, unsigned code, const char *text)
{
    struct MHD_Response *response =
        MHD_create_response_from_buffer(strlen(text), (void *)text, MHD_RESPMEM_MUST_COPY);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            "text/plain; version=0.0.4; charset=utf-8");
    enum MHD_Result result = MHD_queue_response(connection, code, response);
    MHD_destroy_response(response);
    return result;
}

/* With the lock held. Returns whether there is fresh text. */
static bool await_text(tw_monitor *self)
{
    uint64_t asked_ms = tw_now_ms();
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += PUBLISH_WAIT_S;

    while (!self->published_ms || self->published_ms + FRESH_MS < asked_ms) {
        self->wanted = true;
        if (pthread_cond_clockwait(&self->published, &self->lock, CLOCK_MONOTONIC, &deadline) != 0)
            return false;
    }
    return self->text != NULL;
}

static enum MHD_Result respond_with_metrics(tw_monitor *self, struct MHD_Connection *connection)
{
    pthread_mutex_lock(&self->lock);
    enum MHD_Result result = await_text(self)
                                 ? respond(connection, MHD_HTTP_OK, self->text)
                                 : respond(connection, MHD_HTTP_SERVICE_UNAVAILABLE, "busy\n");
    pthread_mutex_unlock(&self->lock);
    return result;
}

static enum MHD_Result answer(void *context, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *body,
                              /* NOLINTNEXTLINE(readability-non-const-parameter): a given type */
                              size_t *body_bytes, void **request)
{
    tw_monitor *self = context;
    uint64_t attended_ms = self->attended_ms;
    bool metrics = strcmp(path, "/metrics") == 0;
    (void)version, (void)body, (void)body_bytes, (void)request;

    if (!metrics && strcmp(path, "/healthz") != 0)
        return respond(connection, MHD_HTTP_NOT_FOUND, "try /metrics or /healthz\n");
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return respond(connection, MHD_HTTP_METHOD_NOT_ALLOWED, "only GET and HEAD\n");
    if (!attended_ms)
        return respond(connection, MHD_HTTP_SERVICE_UNAVAILABLE, "starting\n");
    if (tw_now_ms() > attended_ms + STALLED_MS)
        return respond(connection, MHD_HTTP_SERVICE_UNAVAILABLE, "stalled\n");
    return metrics ? respond_with_metrics(self, connection)
                   : respond(connection, MHD_HTTP_OK, "ok\n");
}

/* ---- The server's thread ---- */

/* Takes over the text, and gives the one to use in its place. */
static char *add_resident_memory(char *text)
{
    char line[128], *longer;
    FILE *file = fopen("/proc/self/statm", "re");
    const char *pages = file && fgets(line, sizeof line, file) ? strchr(line, ' ') : NULL;
    if (file)
        fclose(file);
    if (!text || !pages ||
        asprintf(&longer,
                 "%s# HELP process_resident_memory_bytes Memory that the server holds.\n"
                 "# TYPE process_resident_memory_bytes gauge\nprocess_resident_memory_bytes %lld\n",
                 text, strtoll(pages, NULL, 10) * sysconf(_SC_PAGESIZE)) < 0)
        return text;
    free(text);
    return longer;
}

void tw_monitor_attend(tw_monitor *monitor, const tw_server *server)
{
    monitor->attended_ms = tw_now_ms();
    if (!atomic_exchange(&monitor->wanted, false))
        return;
    char *text = add_resident_memory(tw_server_metrics(server));
    pthread_mutex_lock(&monitor->lock);
    free(monitor->text);
    monitor->text = text;
    monitor->published_ms = tw_now_ms();
    pthread_cond_signal(&monitor->published);
    pthread_mutex_unlock(&monitor->lock);
}

/* Returns the socket, or -1 with errno set. */
static int listen_at(tw_ip *ip)
{
    int fd = socket(ip->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (ip->any.sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(fd, &ip->any, ip->length) == 0 && listen(fd, MAX_HTTP_CONNECTIONS) == 0 &&
        getsockname(fd, &ip->any, &ip->length) == 0)
        return fd;
    int code = errno;
    close(fd);
    errno = code;
    return -1;
}

/* On the first of the host's addresses that this machine has. */
static tw_status listen_on_host(tw_monitor *self, const tw_endpoint *endpoint, int *fd,
                                tw_error *err)
{
    tw_ip ips[TW_MAX_IPS];
    size_t count;
    TW_TRY(tw_ip_resolve(endpoint, ips, &count, err));
    for (size_t i = 0; i < count; i++) {
        *fd = listen_at(&ips[i]);
        if (*fd >= 0) {
            self->address = tw_ip_format(&ips[i]);
            return TW_OK;
        }
        if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT)
            break;
    }
    return tw_fail(err, TW_UNAVAILABLE, "%s", strerror(errno));
}

/* No host means every address, of IPv6 too where there is any. */
static tw_status open_socket(tw_monitor *self, const char *address, int *fd, tw_error *err)
{
    tw_endpoint endpoint;
    TW_TRY(tw_endpoint_parse(address, &endpoint, err));
    if (!endpoint.host[0]) {
        strcpy(endpoint.host, "::");
        if (listen_on_host(self, &endpoint, fd, NULL) == TW_OK)
            return TW_OK;
        strcpy(endpoint.host, "0.0.0.0");
    }
    return listen_on_host(self, &endpoint, fd, err);
}

static tw_status start(tw_monitor *self, const char *address, tw_error *err)
{
    int fd;
    TW_TRY(open_socket(self, address, &fd, err));
    self->daemon = MHD_start_daemon(
        MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL, answer, self,
        MHD_OPTION_LISTEN_SOCKET, fd, MHD_OPTION_CONNECTION_LIMIT, (unsigned)MAX_HTTP_CONNECTIONS,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)HTTP_IDLE_S, MHD_OPTION_END);
    return self->daemon ? TW_OK : tw_fail(err, TW_UNAVAILABLE, "the HTTP server did not start");
}

tw_status tw_monitor_create(const char *address, tw_monitor **monitor, tw_error *err)
{
    tw_monitor *self = calloc(1, sizeof *self);
    if (!self)
        return tw_no_memory(err);
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->published, NULL);
    tw_status status = start(self, address, err);
    if (status != TW_OK) {
        tw_monitor_destroy(self);
        return tw_wrap(err, status, "cannot serve metrics on %s", address);
    }
    *monitor = self;
    return TW_OK;
}

void tw_monitor_destroy(tw_monitor *monitor)
{
    if (!monitor)
        return;
    if (monitor->daemon)
        MHD_stop_daemon(monitor->daemon);
    pthread_cond_destroy(&monitor->published);
    pthread_mutex_destroy(&monitor->lock);
    free(monitor->text);
    free(monitor);
}

const char *tw_monitor_address(const tw_monitor *monitor)
{
    return monitor->address.text;
}
