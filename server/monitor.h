/* server/monitor.h: serves /metrics and /healthz over HTTP. Its thread never touches a job: it asks
 * the server's thread for the text, so metrics cost nothing while nobody reads them.
 * The server's thread calls these functions. */
#pragma once
#include "server/server.h"

typedef struct tw_monitor tw_monitor;

/* Listens on "host:port"; port 0 picks one. Both pages answer 503 until tw_monitor_attend(). */
tw_status tw_monitor_create(const char *address, tw_monitor **monitor, tw_error *err);

/* Accepts NULL. */
void tw_monitor_destroy(tw_monitor *monitor);

/* "host:port", with the port that it got. */
const char *tw_monitor_address(const tw_monitor *monitor);

/* Call between polls: shows that the server is alive, and publishes metrics if they are wanted. */
void tw_monitor_attend(tw_monitor *monitor, const tw_server *server);
