/* Cuts a collective into channels and frames. The cut depends only on values that are the same on all ranks. */
#ifndef TUTTI_GPU_CUT_H
#define TUTTI_GPU_CUT_H

#include "core/gpu/gpu.h"

struct tutti_cut {
    struct tutti_framing framing;
    uint32_t piece_channels; /* whose frames cross the network as one piece */
    bool takes_shots;
};

/* Returns the most channels that the call may use. */
static inline uint32_t tutti_channels_for(const struct tutti_gpu_kernel *kernel, const struct tutti_call *call) {
    return call->channel_limit ? (uint32_t)tutti_min(call->channel_limit, kernel->channels) : kernel->channels;
}

struct tutti_cut tutti_cut_collective(const struct tutti_gpu_kernel *kernel, const struct tutti_topology *topology,
                                      const struct tutti_call *call, const struct tutti_plan *plan);
struct tutti_launch_shape tutti_shape_of_collective(const struct tutti_gpu_kernel *kernel,
                                                    const struct tutti_topology *topology,
                                                    const struct tutti_call *call, const struct tutti_plan *plan);

#endif
