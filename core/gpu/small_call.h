/* A small call is an all-reduce, a reduce-scatter or an all-gather within a host that takes one or two shots of LL
 * words (kernels/hip/memory.h). All ranks agree on which calls are small. Each rank then runs the call in a small
 * kernel if it can, and otherwise in the interpreter. */
#ifndef TUTTI_GPU_SMALL_CALL_H
#define TUTTI_GPU_SMALL_CALL_H

#include "core/gpu/gpu.h"

/* Returns how a small call's shares are cut into frames, one for each channel. Any other call gets no channels. */
struct tutti_framing tutti_small_call_cut(const struct tutti_gpu_kernel *kernel, const struct tutti_topology *topology,
                                          const struct tutti_call *call, const struct tutti_plan *plan);
/* Fills in the arguments and all of the dispatch but its stream. Returns false if no small kernel can run the call. */
bool tutti_small_call_encode(struct tutti_gpu *gpu, const struct tutti_operation *operation,
                             struct tutti_gpu_small_call *arguments, struct tutti_dispatch *dispatch);

#endif
