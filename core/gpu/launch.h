/* One kernel for all that some ranks on one GPU have in hand, ordered on each of their streams.
 *
 * A rank's launches follow each other in the order of issue, whatever their streams. A graph is issued when it is
 * replayed. */
#ifndef TUTTI_GPU_LAUNCH_H
#define TUTTI_GPU_LAUNCH_H

#include "core/gpu/gpu.h"

/* These are for a visit, and report their failure. The ranks are on `next_in_joint`. */
ncclResult_t tutti_launch_order_create(struct tutti_gpu *gpu);
ncclResult_t tutti_gpu_launch(struct tutti_gpu *joint);
/* The number of the capture that a stream is in, plus one; or 0. */
ncclResult_t tutti_gpu_find_capture(hipStream_t stream, uint64_t *number);

/* Has `size` bytes at `to` set up ahead of the next launch. The record for that is at `offset` in pinned memory. */
void tutti_launch_add_setup(struct tutti_gpu *gpu, const struct tutti_gpu_memory *pinned, size_t offset,
                            tutti_gpu_address to, size_t size, const void *given, size_t given_size);

/* For any thread. */
bool tutti_gpu_is_replaying(const struct tutti_gpu *gpu);
/* Waits for the rank's launches outside graphs, or for a failure. */
void tutti_gpu_await_launches(const struct tutti_gpu *gpu);
void tutti_launch_order_free(struct tutti_gpu *gpu);

#endif
