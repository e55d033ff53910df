/* net/listen.h: the listening end, as the loop sees it. For net/ only. Both accept NULL. */
#pragma once
#include "net/loop.h"

/* Frees the port and cancels every call. Under the network's lock. */
void tw_listener_stop(tw_listener *listener);

/* Once it is stopped and every operation has completed. */
void tw_listener_destroy(tw_listener *listener);
