/* An event that HIP records on a stream keeps a pointer to it, though the program may since have destroyed the stream
 * or begun to capture it. So the events that outlast a call are set only by dispatches and by graph nodes, which leave
 * no such pointer. Also, HIP loops for ever if captured streams wait for each other's events, so a capture gets its
 * dependencies as graph nodes. */
#include "core/gpu/gpu.h"

#include "core/gpu/exit.h"
#include "core/gpu/small_call.h"

#define FOR_EACH_RANK(gpu, launch) TUTTI_FOR_EACH (gpu, (launch)->joint, submission.in_launch)

/* A rank's last launch in a capture. */
struct tutti_captured {
    TAILQ_ENTRY(tutti_captured) in_order;
    uint64_t number;
    hipGraphNode_t node;      /* null until there is one */
    tutti_gpu_address setups; /* the newest setup that the graph performs */
};

struct launch {
    struct tutti_gpu_list *joint;
    struct tutti_gpu *first;
    hipStream_t stream;
    uint64_t capture;
    hipGraph_t graph;  /* or null */
    bool is_on_device; /* the device is known to be current */
    bool is_small;     /* the kernel is not the interpreter, and takes no ticket */
};

struct capture {
    uint64_t number;
    hipGraph_t graph;
    const hipGraphNode_t *nodes; /* that the stream's next work will follow */
    size_t node_count;
};

ncclResult_t tutti_launch_order_init(struct tutti_gpu *gpu) {
    struct tutti_launch_order *order = &gpu->order;
    TAILQ_INIT(&order->captures);
    ncclResult_t result = tutti_resources_create_event(gpu->resources, &order->joining);
    if (!result)
        result = tutti_resources_create_event(gpu->resources, &order->replayed);
    return result ? result : tutti_resources_create_event(gpu->resources, &order->done);
}

void tutti_launch_order_free(struct tutti_launch_order *order) {
    TUTTI_FREE_ALL(&order->captures, in_order);
}

void tutti_launch_add_setup(struct tutti_gpu *gpu, const struct tutti_gpu_memory *pinned, size_t offset,
                            tutti_gpu_address to, size_t size, const void *given, size_t given_size) {
    struct tutti_gpu_setup *setup = (struct tutti_gpu_setup *)((char *)pinned->pointer + offset);
    *setup = (struct tutti_gpu_setup){.older = gpu->order.setups,
                                      .to = to,
                                      .word_count = size / sizeof(uint64_t),
                                      .given_count = given_size / sizeof(uint64_t)};
    if (given)
        memcpy(setup->given, given, given_size);
    gpu->order.setups = pinned->address + offset;
}

static ncclResult_t inspect(hipStream_t stream, struct capture *capture) {
    hipStreamCaptureStatus status = 0;
    unsigned long long id = 0;
    *capture = (struct capture){0};
    ncclResult_t result = stream ? TUTTI_GPU_CALL(get_capture, stream, &status, &id, &capture->graph, &capture->nodes,
                                                  &capture->node_count)
                                 : ncclSuccess;
    capture->number = status ? id + 1 : 0;
    return result;
}

ncclResult_t tutti_gpu_find_capture(hipStream_t stream, uint64_t *number) {
    struct capture capture;
    ncclResult_t result = inspect(stream, &capture);
    *number = capture.number;
    return result;
}

/* Before ROCm 6.1, a duplicate dependency invalidates the capture. */
static ncclResult_t follow_nodes(hipStream_t stream, const hipGraphNode_t *nodes, size_t count) {
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < count && !result; i++) {
        struct capture capture;
        hipGraphNode_t node = nodes[i];
        result = inspect(stream, &capture);
        size_t known = capture.node_count;
        while (!result && known && capture.nodes[known - 1] != node)
            known--;
        if (!result && !known)
            result = TUTTI_GPU_CALL(follow_nodes, stream, &node, 1, TUTTI_GPU_ADD_NODES);
    }
    return result;
}

/* The new node replaces the stream's dependencies. HIP replays a graph that is one chain much faster. */
static ncclResult_t append_event_node(hipStream_t stream, hipEvent_t event, bool records) {
    struct capture capture;
    hipGraphNode_t node = NULL;
    ncclResult_t result = inspect(stream, &capture);
    if (!result)
        result = records
                     ? TUTTI_GPU_CALL(add_record_node, &node, capture.graph, capture.nodes, capture.node_count, event)
                     : TUTTI_GPU_CALL(add_wait_node, &node, capture.graph, capture.nodes, capture.node_count, event);
    return result ? result : TUTTI_GPU_CALL(follow_nodes, stream, &node, 1, TUTTI_GPU_SET_NODES);
}

/* Finds or adds the rank's record for this capture. Returns null if memory ran out, so only the first call can fail. */
static struct tutti_captured *find_captured(const struct launch *launch, struct tutti_gpu *gpu) {
    struct tutti_captured *older = TAILQ_FIRST(&gpu->order.captures);
    while (older && older->number > launch->capture)
        older = TAILQ_NEXT(older, in_order);
    if (older && older->number == launch->capture)
        return older;
    struct tutti_captured *captured = calloc(1, sizeof *captured);
    if (!captured)
        return NULL;
    captured->number = launch->capture;
    if (older)
        TAILQ_INSERT_BEFORE(older, captured, in_order);
    else
        TAILQ_INSERT_TAIL(&gpu->order.captures, captured, in_order);
    return captured;
}

static ncclResult_t follow_stream(const struct launch *launch, hipStream_t other) {
    hipEvent_t event = launch->first->order.joining;
    struct capture capture;
    ncclResult_t result = inspect(other, &capture);
    if (!result && capture.number != launch->capture)
        return TUTTI_FAIL(ncclInvalidUsage, "a group's streams on one GPU must all be in the same capture, or in none");
    if (!result && launch->capture)
        return follow_nodes(launch->stream, capture.nodes, capture.node_count);
    if (!result)
        result = TUTTI_GPU_CALL(record_event, event, other);
    return result ? result : TUTTI_GPU_CALL(follow_event, launch->stream, event, 0);
}

static ncclResult_t lead_stream(const struct launch *launch, hipStream_t other) {
    return launch->capture ? follow_nodes(other, &find_captured(launch, launch->first)->node, 1)
                           : TUTTI_GPU_CALL(follow_event, other, launch->first->order.done, 0);
}

static ncclResult_t for_other_streams(const struct launch *launch, __typeof__(lead_stream) *act) {
    ncclResult_t result = ncclSuccess;
    hipStream_t last = launch->stream;
    FOR_EACH_RANK (gpu, launch)
        TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend)
            if (!result && operation->stream != launch->stream && operation->stream != last)
                result = act(launch, last = operation->stream);
    return result;
}

static bool is_pending(const struct tutti_gpu *gpu, hipEvent_t event) {
    struct tutti_device_guard guard;
    bool runtime_may_be_gone = tutti_exit_time() && !tutti_exit_is_on_this_thread();
    if (runtime_may_be_gone || tutti_device_enter(gpu->device.index, &guard))
        return false;
    hipError_t error = tutti_runtime.query_event(event);
    if (error)
        tutti_runtime.vendor->take_error(error);
    tutti_device_leave(&guard);
    return error == TUTTI_GPU_NOT_READY;
}

/* A small kernel does not report its end, which would keep it on the GPU for a trip over PCIe. */
bool tutti_gpu_is_busy(const struct tutti_gpu *gpu) {
    const struct tutti_launch_order *order = &gpu->order;
    return (order->last_has_no_ticket && is_pending(gpu, order->done)) ||
           tutti_gpu_load(&gpu->kernel.status->finished) < order->tickets ||
           (order->has_replays && is_pending(gpu, order->replayed));
}

static bool orders_replays(const struct tutti_gpu *gpu) {
    return gpu->peers->settings->graph_mixing;
}

static ncclResult_t follow_in_capture(const struct launch *launch, struct tutti_gpu *gpu) {
    const struct tutti_captured *captured = find_captured(launch, gpu);
    if (!captured)
        return TUTTI_OUT_OF_MEMORY("the list of captures");
    if (captured->node)
        return follow_nodes(launch->stream, &captured->node, 1);
    if (!orders_replays(gpu))
        return ncclSuccess;
    ncclResult_t result = append_event_node(launch->stream, gpu->order.done, false);
    return result ? result : append_event_node(launch->stream, gpu->order.replayed, false);
}

/* All per-thread streams have the same handle, so they never count as the same stream. */
static ncclResult_t follow_last_launch(const struct launch *launch, struct tutti_gpu *gpu) {
    const struct tutti_launch_order *order = &gpu->order;
    if (launch->capture)
        return follow_in_capture(launch, gpu);
    bool same_stream = order->stream == launch->stream && (uintptr_t)order->stream != TUTTI_GPU_STREAM_PER_THREAD;
    ncclResult_t result = order->has_launched && !same_stream
                              ? TUTTI_GPU_CALL(follow_event, launch->stream, order->done, 0)
                              : ncclSuccess;
    return !result && order->has_replays ? TUTTI_GPU_CALL(follow_event, launch->stream, order->replayed, 0) : result;
}

/* Outside a capture, the kernel's end sets the rank's event. HIP 7 refuses a launch if another device is current.
 * Finding that out once is cheaper than asking each time. */
static ncclResult_t start_kernel(const struct launch *launch, struct tutti_gpu *gpu, struct tutti_dispatch dispatch) {
    const char *call = tutti_runtime.names.launch;
    dispatch.stream = launch->stream;
    hipError_t error = launch->capture ? tutti_runtime_launch(&dispatch)
                                       : tutti_runtime.vendor->launch_with_event(&dispatch, gpu->order.done, &call);
    if (error != TUTTI_HIP_INVALID_HANDLE || launch->is_on_device)
        return tutti_runtime_check(error, call);
    tutti_runtime.vendor->take_error(error);
    gpu->order.needs_device = true;
    return TUTTI_ON_DEVICE(
        gpu->device.index,
        tutti_runtime_check(tutti_runtime.vendor->launch_with_event(&dispatch, gpu->order.done, &call), call));
}

static ncclResult_t start_setups(const struct launch *launch, struct tutti_gpu *gpu, tutti_gpu_address newest) {
    struct tutti_gpu_setups arguments = {newest, gpu->kernel.threads};
    return start_kernel(launch, gpu,
                        (struct tutti_dispatch){gpu->kernel.loaded.functions[TUTTI_GPU_SET_UP], 1, arguments.threads,
                                                .arguments = &arguments});
}

/* A graph may never be replayed, so what it sets up counts only for itself. */
static ncclResult_t launch_setups(const struct launch *launch, struct tutti_gpu *gpu) {
    struct tutti_launch_order *order = &gpu->order;
    tutti_gpu_address *launched = launch->capture ? &find_captured(launch, gpu)->setups : &order->launched_setups;
    if (order->setups == order->launched_setups || order->setups == *launched)
        return ncclSuccess;
    *launched = order->setups;
    return start_setups(launch, gpu, order->setups);
}

/* A dispatch sets only one event, so each further rank of a joint launch gets an empty kernel. */
static ncclResult_t note_launch(const struct launch *launch, struct tutti_gpu *gpu) {
    struct tutti_launch_order *order = &gpu->order;
    struct capture capture;
    tutti_proxy_note_call(gpu->proxy);
    if (!launch->capture) {
        const struct tutti_gpu_layout *layout = &gpu->program.layout;
        const bool has_ticket = !launch->is_small && layout->channels + layout->message_blocks > 0;
        order->tickets += has_ticket;
        order->last_has_no_ticket = !has_ticket || gpu->stamps; /* the last stamp comes after the ticket */
        order->stream = launch->stream;
        order->has_launched = true;
        return gpu == launch->first ? ncclSuccess : start_setups(launch, gpu, 0);
    }
    order->has_replays = orders_replays(gpu);
    ncclResult_t result = order->has_replays ? append_event_node(launch->stream, order->replayed, true) : ncclSuccess;
    if (!result)
        result = inspect(launch->stream, &capture);
    if (result || !capture.node_count)
        return result ? result : TUTTI_FAIL(ncclUnhandledCudaError, "the stream's capture has been invalidated");
    find_captured(launch, gpu)->node = *capture.nodes;
    return ncclSuccess;
}

/* HIP has no event for a kernel's start. NCCL too records these just before the kernel where CUDA has none. */
static ncclResult_t record_launch_events(const struct launch *launch, struct tutti_gpu *gpu) {
    ncclResult_t result = ncclSuccess;
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend)
        if (operation->launch_event && !result)
            result = gpu->backend.table->record_event(&gpu->backend, operation->launch_event, launch->stream);
    return result;
}

static ncclResult_t for_each_rank(const struct launch *launch, __typeof__(note_launch) *act) {
    ncclResult_t result = ncclSuccess;
    FOR_EACH_RANK (gpu, launch)
        result = result ? result : act(launch, gpu);
    return result;
}

static ncclResult_t start_stamp(const struct launch *launch, struct tutti_gpu *gpu,
                                struct tutti_gpu_stamping *arguments) {
    return start_kernel(
        launch, gpu,
        (struct tutti_dispatch){gpu->kernel.loaded.functions[TUTTI_GPU_STAMP], 1, 1, .arguments = arguments});
}

__attribute__((cold)) static ncclResult_t start_profiled_kernel(const struct launch *launch,
                                                                struct tutti_dispatch dispatch) {
    struct tutti_gpu_stamping stamp;
    ncclResult_t result = ncclSuccess;
    FOR_EACH_RANK (gpu, launch)
        if (gpu->stamps && tutti_stamps_before_launch(gpu, launch->stream, launch->capture, &stamp) && !result)
            result = start_stamp(launch, gpu, &stamp);
    if (!result)
        result = start_kernel(launch, launch->first, dispatch);
    FOR_EACH_RANK (gpu, launch)
        if (gpu->stamps && tutti_stamps_after_launch(gpu, &stamp) && !result)
            result = start_stamp(launch, gpu, &stamp);
    return result;
}

static bool is_profiled(const struct launch *launch) {
    FOR_EACH_RANK (gpu, launch)
        if (gpu->stamps)
            return true;
    return false;
}

static ncclResult_t dispatch_in_order(const struct launch *launch, struct tutti_dispatch dispatch) {
    ncclResult_t result;
    if ((result = for_other_streams(launch, follow_stream)) || (result = for_each_rank(launch, follow_last_launch)) ||
        (result = for_each_rank(launch, launch_setups)) || (result = for_each_rank(launch, record_launch_events)) ||
        (result = is_profiled(launch) ? start_profiled_kernel(launch, dispatch)
                                      : start_kernel(launch, launch->first, dispatch)) ||
        (result = for_each_rank(launch, note_launch)))
        return result;
    return for_other_streams(launch, lead_stream);
}

static ncclResult_t launch_interpreter(const struct launch *launch) {
    hipGraph_t graph = launch->graph;
    struct tutti_gpu *first = launch->first;
    struct tutti_gpu_arguments arguments = {.threads = first->kernel.threads};
    struct tutti_encoder encoder = {&first->program.bytes, &first->program.scratch, &arguments, graph,
                                    .width = first->kernel.width};
    if (graph)
        FOR_EACH_RANK (gpu, launch)
            tutti_exports_begin_capture(gpu, graph, launch->capture);
    uint32_t blocks = tutti_encode_program(&encoder, launch->joint);
    if (encoder.result || !blocks)
        return encoder.result ? encoder.result : for_each_rank(launch, record_launch_events);
    ncclResult_t result = tutti_program_cache_place(first, blocks, graph, &arguments);
    if (!result && graph)
        result = tutti_relocations_add(launch->joint, &arguments, blocks);
    return result ? result
                  : dispatch_in_order(launch,
                                      (struct tutti_dispatch){first->kernel.loaded.functions[TUTTI_GPU_INTERPRETER],
                                                              blocks, arguments.threads, .arguments = &arguments});
}

static ncclResult_t note_capture(struct launch *launch) {
    struct capture capture;
    ncclResult_t result = inspect(launch->stream, &capture);
    launch->capture = capture.number;
    launch->graph = capture.number ? capture.graph : NULL;
    return result;
}

ncclResult_t tutti_gpu_launch_alone(struct tutti_gpu *gpu, struct tutti_dispatch dispatch) {
    struct tutti_gpu_list joint = TAILQ_HEAD_INITIALIZER(joint);
    struct launch launch = {&joint, gpu, dispatch.stream, .is_on_device = true, .is_small = true};
    TAILQ_INSERT_TAIL(&joint, gpu, submission.in_launch);
    TAILQ_INIT(&gpu->submission.operations);
    ncclResult_t result = note_capture(&launch);
    return result ? result : dispatch_in_order(&launch, dispatch);
}

/* Returns null unless the launch has just one operation. */
static const struct tutti_operation *find_only_operation(const struct launch *launch) {
    const struct tutti_operation *operation = TAILQ_FIRST(&launch->first->submission.operations);
    return TAILQ_NEXT(launch->first, submission.in_launch) || TAILQ_NEXT(operation, in_backend) ? NULL : operation;
}

/* A lone call makes no runtime call that needs the device to be current, or that a capture on another stream would
 * forbid, unless it uses the network or a registered buffer. */
static ncclResult_t launch_on_stream(struct launch *launch) {
    struct tutti_gpu *first = launch->first;
    const struct tutti_operation *only = find_only_operation(launch);
    struct tutti_gpu_small_call call;
    struct tutti_dispatch small;
    ncclResult_t result = note_capture(launch);
    if (result)
        return result;
    launch->is_small = only && tutti_small_call_encode(first, only, &call, &small);
    if (launch->is_small && !launch->capture)
        return dispatch_in_order(launch, small);
    if (only && !launch->capture && !first->connections.has_network && !first->peers->registry->count)
        return launch_interpreter(launch);
    launch->is_on_device = true;
    return TUTTI_ON_DEVICE(first->device.index,
                           launch->is_small ? dispatch_in_order(launch, small) : launch_interpreter(launch));
}

/* The null stream and the other special ones mean those of the current device. */
ncclResult_t tutti_gpu_launch(struct tutti_gpu_list *joint) {
    struct tutti_gpu *first = TAILQ_FIRST(joint);
    struct launch launch = {joint, first, .stream = TAILQ_FIRST(&first->submission.operations)->stream};
    const struct tutti_vendor *vendor = tutti_runtime.vendor;
    int previous;
    launch.is_on_device =
        vendor->is_cuda || first->order.needs_device || (uintptr_t)launch.stream <= TUTTI_GPU_STREAM_PER_THREAD;
    if (!launch.is_on_device)
        return launch_on_stream(&launch);
    ncclResult_t result = tutti_runtime_check(vendor->enter(first->device.index, &previous), "hipSetDevice");
    if (result)
        return result;
    result = launch_on_stream(&launch);
    vendor->leave(previous);
    return result;
}
