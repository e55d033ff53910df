/* kernels/cuda_loader.h: opens a GPU through the CUDA plugin. Any thread. */
#pragma once
#include "kernels/device.h"

/* `name` is "cuda", for the calling thread's current GPU, or "cuda:N"; others are refused. The
 * plugin lies beside the library that holds this code; for a program, beside it or in ../lib. It
 * stays loaded. */
tw_status tw_cuda_open(const char *name, tw_device **device, tw_error *err);
