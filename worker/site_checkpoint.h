/* worker/site_checkpoint.h: what a site adds to the compressor's bytes.
 *
 * A header, and then for each parameter of its slice: the outer steps that it has taken, in 64
 * bits, and in fp32 the live weights, the correction that is still to be added, the shared weights,
 * and the outer momentum. Every later version must read this layout. */
#pragma once
#include "worker/client.h"

size_t tw_site_checkpoint_bytes(const tw_client *client);
tw_status tw_site_checkpoint_save(tw_client *client, uint8_t *bytes, tw_error *err);

/* Changes nothing. */
tw_status tw_site_checkpoint_check(const tw_client *client, const uint8_t *bytes, size_t size,
                                   tw_error *err);

/* The site's own part, and with `shared` the job's too, which then needs an upload. */
tw_status tw_site_checkpoint_load(tw_client *client, const uint8_t *bytes, bool shared,
                                  tw_error *err);
