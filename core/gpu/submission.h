/* The GPU operations of one group, as the runner's agent. It opens all their connections, and then launches on each
 * GPU. */
#ifndef TUTTI_GPU_SUBMISSION_H
#define TUTTI_GPU_SUBMISSION_H

#include "core/gpu/gpu.h"

/* Runs operations, of which those that are `on_gpu` are launched and not waited for. */
ncclResult_t tutti_run_with_gpus(struct tutti_operation *operations);

/* Looks at an operation's buffers and its stream, and decides where it runs. `function` is for the message. */
ncclResult_t tutti_gpu_place(struct tutti_gpu *gpu, const char *function, struct tutti_operation *operation);

#endif
