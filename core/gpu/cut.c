#include "core/gpu/cut.h"

#include "core/gpu/small_call.h"

_Static_assert(TUTTI_HIGHEST_CHANNEL_LIMIT + 1 >= TUTTI_GPU_MAX_CHANNELS, "a signature cannot hold every limit");

/* Between hosts, the plan says how large a piece is and how many are under way. The channels divide those. */
struct tutti_cut tutti_cut_collective(const struct tutti_gpu_kernel *kernel, const struct tutti_topology *topology,
                                      const struct tutti_call *call, const struct tutti_plan *plan) {
    const struct tutti_framing shots = tutti_small_call_cut(kernel, topology, call, plan);
    const uint32_t channels = tutti_channels_for(kernel, call);
    if (shots.channels)
        return (struct tutti_cut){shots, .piece_channels = 1, .takes_shots = true};
    if (plan->depth) {
        const uint32_t depth = (uint32_t)tutti_min((size_t)plan->depth, channels);
        struct tutti_framing piece =
            tutti_cut_into_frames(plan->slice << plan->widest_log2, channels / depth, kernel->slot_bytes);
        while (piece.channels > 1 && (size_t)piece.channels * piece.frame_bytes > topology->sizes.piece)
            piece.frame_bytes -= TUTTI_GPU_FRAME_GRAIN;
        return (struct tutti_cut){{depth * piece.channels, piece.frame_bytes}, .piece_channels = piece.channels};
    }
    const struct tutti_framing framing =
        call->collective == TUTTI_ALL_TO_ALL_V
            ? (struct tutti_framing){channels, kernel->slot_bytes}
            : tutti_cut_into_frames(plan->span << plan->widest_log2, channels, kernel->slot_bytes);
    return (struct tutti_cut){
        framing, .piece_channels = (uint32_t)tutti_min(framing.channels, topology->sizes.piece / framing.frame_bytes)};
}

/* A two-shot all-reduce that takes no shots never uses LL, and nothing does over the network. */
struct tutti_launch_shape tutti_shape_of_collective(const struct tutti_gpu_kernel *kernel,
                                                    const struct tutti_topology *topology,
                                                    const struct tutti_call *call, const struct tutti_plan *plan) {
    const struct tutti_cut cut = tutti_cut_collective(kernel, topology, call, plan);
    const size_t bytes = tutti_max(plan->span << plan->widest_log2, 1), frame_bytes = cut.framing.frame_bytes;
    const bool may_use_ll =
        !topology->networked && !(call->collective == TUTTI_ALL_REDUCE && plan->algorithm == TUTTI_TWO_SHOT);
    return (struct tutti_launch_shape){(uint32_t)tutti_min(cut.framing.channels, (bytes - 1) / frame_bytes + 1),
                                       cut.takes_shots || (may_use_ll && frame_bytes <= TUTTI_GPU_SMALL_BYTES)};
}
