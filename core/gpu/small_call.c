#include "core/gpu/small_call.h"

#include "core/gpu/elements.h"

enum { WIDEST_WAVE_LOG2 = 6, WIDEST_WAVE = 1 << WIDEST_WAVE_LOG2, MOST_RECEIVERS = 256 };

struct tutti_framing tutti_small_call_cut(const struct tutti_gpu_kernel *kernel, const struct tutti_topology *topology,
                                          const struct tutti_call *call, const struct tutti_plan *plan) {
    const bool has_shares = call->collective == TUTTI_REDUCE_SCATTER || call->collective == TUTTI_ALL_GATHER;
    const bool takes_shots = call->collective == TUTTI_ALL_REDUCE ? plan->algorithm <= TUTTI_TWO_SHOT
                                                                  : has_shares && plan->algorithm == TUTTI_DIRECT;
    const size_t bytes = plan->span << plan->type_log2;
    if (!takes_shots || !bytes || bytes > tutti_shot_bytes(topology))
        return (struct tutti_framing){0};
    const uint32_t frame_bytes = tutti_gpu_spread((uint32_t)bytes, kernel->channels);
    if (frame_bytes > topology->sizes.message_piece) /* a pair may have to use the network */
        return (struct tutti_framing){0};
    const uint32_t channels = ((uint32_t)bytes - 1) / frame_bytes + 1;
    if (call->channel_limit && channels > call->channel_limit) /* larger frames would not fit the shots' buffers */
        return (struct tutti_framing){0};
    return (struct tutti_framing){channels, frame_bytes};
}

/* Returns the threads in a block, or 0 if the device has too few. A GPU has enough to give each group whole waves. */
static uint32_t divide_threads(struct tutti_gpu_small_call *call, bool gathers, uint32_t most) {
    const uint32_t groups = call->nranks - 1,
                   units = (call->frame_bytes + TUTTI_GPU_UNIT_BYTES - 1) / TUTTI_GPU_UNIT_BYTES;
    const uint32_t needed = (uint32_t)tutti_min(units, (call->share + TUTTI_GPU_UNIT_BYTES - 1) / TUTTI_GPU_UNIT_BYTES);
    call->header_threads = most >= TUTTI_GPU_MAX_SMALL_THREADS ? WIDEST_WAVE : TUTTI_GPU_HEADER_THREADS;
    if (most <= 2 * call->header_threads)
        return 0;
    const uint32_t rest = most - 2 * call->header_threads;
    for (call->group_log2 = WIDEST_WAVE_LOG2; call->group_log2 && 2 * groups << call->group_log2 > rest;)
        call->group_log2--;
    const uint32_t senders = groups << call->group_log2;
    call->receivers = gathers ? senders
                              : (uint32_t)tutti_min(tutti_min(rest - senders, MOST_RECEIVERS),
                                                    (size_t)(needed + WIDEST_WAVE - 1) / WIDEST_WAVE * WIDEST_WAVE);
    return 2 * senders > rest ? 0 : call->receivers + senders + 2 * call->header_threads;
}

bool tutti_small_call_encode(struct tutti_gpu *gpu, const struct tutti_operation *operation,
                             struct tutti_gpu_small_call *arguments, struct tutti_dispatch *dispatch) {
    const struct tutti_call *call = &operation->call;
    struct tutti_plan_cache *plans = &gpu->backend.plans;
    const int nranks = plans->topology.nranks;
    if (!tutti_is_collective(operation) || call->collective == TUTTI_ALL_TO_ALL_V || call->has_bias ||
        call->op >= TUTTI_FOLD_SCALED_SUM || operation->copies_input || operation->copies_output ||
        gpu->connections.shot_count != nranks - 1)
        return false;
    const struct tutti_plan *plan = tutti_plan_cache_get(plans, call);
    const struct tutti_framing cut =
        plan ? tutti_small_call_cut(&gpu->kernel, &plans->topology, call, plan) : (struct tutti_framing){0};
    if (!cut.channels)
        return false;
    const enum tutti_gpu_kernel_number kernel = call->collective == TUTTI_ALL_GATHER ? TUTTI_GPU_ALL_GATHER
                                                : plan->algorithm == TUTTI_TWO_SHOT  ? TUTTI_GPU_TWO_SHOT
                                                                                     : TUTTI_GPU_ONE_SHOT;
    const struct tutti_gpu_type type = tutti_gpu_describe_type(call->type, gpu->device.fnuz);
    const uint32_t share = (uint32_t)plan->span << plan->type_log2;
    *arguments = (struct tutti_gpu_small_call){
        .state = gpu->kernel.state,
        .status = gpu->kernel.status_address,
        .input = (uintptr_t)operation->input,
        .output = (uintptr_t)operation->output,
        .rank = (uint32_t)plans->rank,
        .nranks = (uint32_t)nranks,
        .share = share,
        .stride = kernel == TUTTI_GPU_ONE_SHOT && call->collective == TUTTI_ALL_REDUCE ? 0 : share,
        .total = (uint32_t)tutti_count_bytes(operation),
        .frame_bytes = cut.frame_bytes,
        .shot_buffer_bytes = gpu->kernel.shot_buffer_bytes,
        .scale = call->op == ncclAvg ? tutti_gpu_average_scale(call->type, nranks, false) : 0,
        .element = type.element,
        .fold = (uint8_t)call->op,
        .is_signed = type.is_signed,
        .locks = !gpu->peers->settings->graph_mixing,
        .format = type.format,
    };
    struct tutti_signature signature = tutti_operation_signature(operation);
    signature.algorithm = plan->algorithm;
    memcpy(arguments->signature, &signature, sizeof signature);
    const uint32_t most = (uint32_t)tutti_min((size_t)gpu->device.max_threads, TUTTI_GPU_MAX_SMALL_THREADS);
    *dispatch = (struct tutti_dispatch){gpu->kernel.loaded.functions[kernel], cut.channels,
                                        divide_threads(arguments, kernel == TUTTI_GPU_ALL_GATHER, most),
                                        .arguments = arguments};
    return dispatch->threads && (arguments->input | arguments->output | arguments->stride) % 4 == 0;
}
