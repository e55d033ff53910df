/* tests/kernels/conformance.h: what every tw_device must do, as cases that need no test framework.
 *
 * Results are compared with float64, and with the reference CPU set wherever kernels/device.h
 * promises the same bits. Arrays are ragged, oddly aligned and set between guard regions. */
#pragma once
#include "kernels/device.h"

/* The name of case `index`; NULL past the last. */
const char *tw_conformance_name(size_t index);

/* Runs one case. The error names the first thing that was wrong. The optional `digest` gets a hash
 * of all that the device computed, to compare two runs. */
tw_status tw_conformance_run(size_t index, tw_device *device, uint64_t *digest, tw_error *err);
