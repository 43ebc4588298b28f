/* HIP's events keep a pointer to their stream, which the program may since have destroyed or begun to capture. Also,
 * HIP loops for ever if captured streams wait for each other's events. So kernels report their own completion, and a
 * capture gets its dependencies as graph nodes. Replays are ordered by event nodes. Their event is never recorded on a
 * stream, and so has no such pointer. */
#include "core/gpu/gpu.h"

#include "core/gpu/exit.h"
#include "core/util/backoff.h"

enum { SMALLEST_WORK_BUFFER = 64 * 1024 };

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
    TAILQ_INIT(&order->work_buffers);
    ncclResult_t result = tutti_resources_create_event(gpu->resources, &order->joining);
    if (!result)
        result = tutti_resources_create_event(gpu->resources, &order->replayed);
    return result ? result : tutti_resources_create_event(gpu->resources, &order->done);
}

void tutti_launch_order_free(struct tutti_launch_order *order) {
    TUTTI_FREE_ALL(&order->work_buffers, node);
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

/* Outside a capture the newest work buffer is used, or else the oldest if it is free and large enough, or else a new
 * one. The memory of a work buffer that is too small stays in the resources. */
static ncclResult_t find_work_buffer(const struct launch *launch, size_t size, struct tutti_work_buffer **found) {
    struct tutti_gpu *gpu = launch->first;
    struct tutti_work_buffers *all = &gpu->order.work_buffers;
    struct tutti_work_buffer *buffer = *found =
        launch->capture ? &gpu->order.captured_work_buffer : TAILQ_LAST(all, tutti_work_buffers);
    if (buffer && buffer->memory && size <= buffer->memory->size - buffer->used)
        return ncclSuccess;
    if (!launch->capture) {
        for (buffer = NULL; !buffer && !TAILQ_EMPTY(all) &&
                            tutti_gpu_load(&gpu->kernel.status->finished) > TAILQ_FIRST(all)->last_ticket;) {
            buffer = TUTTI_POP(all, node);
            if (!buffer->memory || buffer->memory->size < size) {
                free(buffer);
                buffer = NULL;
            }
        }
        if (!buffer && !(buffer = calloc(1, sizeof *buffer)))
            return TUTTI_OUT_OF_MEMORY("a GPU's program");
        TAILQ_INSERT_TAIL(all, buffer, node);
    }
    *found = buffer;
    ncclResult_t result = buffer->memory && !launch->capture
                              ? ncclSuccess
                              : tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE,
                                                         tutti_max(2 * size, SMALLEST_WORK_BUFFER), &buffer->memory);
    if (!result)
        buffer->used = 0;
    return result;
}

static ncclResult_t place_program(const struct launch *launch, struct tutti_gpu_arguments *arguments) {
    const struct tutti_gpu_bytes *program = &launch->first->program.bytes;
    char *place = arguments->inline_program;
    arguments->program = 0;
    arguments->program_bytes = (uint32_t)program->size;
    arguments->threads = launch->first->kernel.threads;
    if (program->size > sizeof arguments->inline_program) {
        struct tutti_work_buffer *work_buffer = NULL;
        ncclResult_t result = find_work_buffer(launch, program->size, &work_buffer);
        if (result)
            return result;
        place = (char *)work_buffer->memory->pointer + work_buffer->used;
        arguments->program = work_buffer->memory->address + work_buffer->used;
        work_buffer->used += program->size;
        work_buffer->last_ticket = launch->first->order.tickets + 1;
    }
    memcpy(place, program->data, program->size);
    return ncclSuccess;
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

bool tutti_gpu_is_replaying(const struct tutti_gpu *gpu) {
    struct tutti_device_guard guard;
    bool runtime_may_be_gone = tutti_exit_time() && !tutti_exit_is_on_this_thread();
    if (!gpu->order.has_replays || runtime_may_be_gone || tutti_device_enter(gpu->device.index, &guard))
        return false;
    hipError_t error = tutti_runtime.query_event(gpu->order.replayed);
    if (error)
        tutti_runtime.vendor->take_error(error);
    tutti_device_leave(&guard);
    return error == TUTTI_GPU_NOT_READY;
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

/* All per-thread streams have the same handle, so they never count as the same stream. The host waits instead of the
 * stream if the event cannot be waited for, as when its stream is being captured. */
static ncclResult_t follow_last_launch(const struct launch *launch, struct tutti_gpu *gpu) {
    const struct tutti_launch_order *order = &gpu->order;
    if (launch->capture)
        return follow_in_capture(launch, gpu);
    bool same_stream = order->stream == launch->stream && (uintptr_t)order->stream != TUTTI_GPU_STREAM_PER_THREAD;
    if (!same_stream && (order->joint || tutti_gpu_has_launches(gpu)) &&
        !TUTTI_GPU_TRY(follow_event, launch->stream, order->done, 0)) {
        struct tutti_backoff backoff = {0};
        while (tutti_gpu_has_launches(gpu) && !tutti_health_result(gpu->health))
            tutti_backoff_wait(&backoff, true);
        if (tutti_gpu_has_launches(gpu))
            return tutti_health_report(gpu->health);
    }
    return order->has_replays ? TUTTI_GPU_CALL(follow_event, launch->stream, order->replayed, 0) : ncclSuccess;
}

static ncclResult_t start_kernel(const struct launch *launch, uint32_t blocks, struct tutti_gpu_arguments *arguments) {
    return TUTTI_GPU_CALL(launch, launch->first->kernel.function, blocks, 1, 1, arguments->threads, 1, 1, 0,
                          launch->stream, (void *[]){arguments}, NULL);
}

/* A graph may never be replayed, so what it sets up counts only for itself. */
static ncclResult_t launch_setups(const struct launch *launch, struct tutti_gpu *gpu) {
    struct tutti_launch_order *order = &gpu->order;
    tutti_gpu_address *launched = launch->capture ? &find_captured(launch, gpu)->setups : &order->launched_setups;
    if (order->setups == order->launched_setups || order->setups == *launched)
        return ncclSuccess;
    *launched = order->setups;
    return start_kernel(launch, 1,
                        &(struct tutti_gpu_arguments){.program = order->setups, .threads = gpu->kernel.threads});
}

static ncclResult_t note_launch(const struct launch *launch, struct tutti_gpu *gpu) {
    struct tutti_launch_order *order = &gpu->order;
    struct capture capture;
    tutti_proxy_note_call(gpu->proxy);
    if (!launch->capture) {
        gpu->order.tickets++;
        order->stream = launch->stream;
        order->joint = TAILQ_NEXT(launch->first, submission.in_launch) != NULL;
        return TUTTI_GPU_CALL(record_event, order->done, launch->stream);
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

static ncclResult_t for_each_rank(const struct launch *launch, __typeof__(note_launch) *act) {
    ncclResult_t result = ncclSuccess;
    FOR_EACH_RANK (gpu, launch)
        result = result ? result : act(launch, gpu);
    return result;
}

ncclResult_t tutti_gpu_launch(struct tutti_gpu_list *joint) {
    struct tutti_gpu *first = TAILQ_FIRST(joint);
    struct launch launch = {joint, first, .stream = TAILQ_FIRST(&first->submission.operations)->stream};
    struct tutti_encoder encoder = {
        .program = &first->program.bytes, .scratch = &first->program.scratch, .width = first->kernel.width};
    struct tutti_gpu_arguments arguments;
    struct capture capture;
    encoder.result = inspect(launch.stream, &capture);
    launch.capture = capture.number;
    encoder.graph = capture.number ? capture.graph : NULL;
    if (launch.capture)
        FOR_EACH_RANK (gpu, &launch)
            tutti_exports_begin_capture(gpu, capture.graph, capture.number);
    uint32_t blocks = tutti_encode_program(&encoder, joint);
    ncclResult_t result = encoder.result ? encoder.result : place_program(&launch, &arguments);
    if (result || (result = for_other_streams(&launch, follow_stream)) ||
        (result = for_each_rank(&launch, follow_last_launch)) || (result = for_each_rank(&launch, launch_setups)) ||
        (result = start_kernel(&launch, blocks, &arguments)) || (result = for_each_rank(&launch, note_launch)))
        return result;
    return for_other_streams(&launch, lead_stream);
}
