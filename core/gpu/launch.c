/* HIP's events keep a pointer to their stream, which the program may since have destroyed or begun to capture; and
 * captured streams that wait for each other's events send HIP round in a circle. So kernels say themselves when they
 * are done, and a capture is given its dependencies as nodes. Replays are ordered by event nodes. The event that they
 * record is never given to a stream to record, and so has no such pointer. */
#include "core/gpu/launch.h"

#include "core/gpu/exit.h"
#include "core/gpu/exports.h"
#include "core/gpu/proxy.h"
#include "core/gpu/translate.h"
#include "core/util/backoff.h"
#include "core/util/system.h"

#include <stdlib.h>

enum { SMALLEST_WORK_BUFFER = 64 * 1024 };

/* Pinned memory for programs that are too long for a kernel's arguments. It is filled from the start, and used again
 * once a launch that followed its last has finished. Captured programs have work buffers of their own, which stay. */
struct work_buffer {
    struct work_buffer *next;
    struct tutti_gpu_memory *memory;
    size_t used;
    uint64_t last_ticket;
};

/* A rank's last launch in a capture. */
struct captured {
    struct captured *older;
    uint64_t number;
    hipGraphNode_t node;      /* null until there is one */
    tutti_gpu_address setups; /* the newest that the graph does */
};

struct tutti_launch_order {
    hipEvent_t joining;
    hipEvent_t done; /* of the last launch outside a capture, and its stream */
    hipStream_t stream;
    bool joint;                                /* it may go on after this rank has finished */
    hipEvent_t replayed;                       /* of the last launch in a replay */
    atomic_bool has_replays;                   /* a graph records that */
    struct captured *captures;                 /* by falling number, so those that are still open come early */
    tutti_gpu_address setups, launched_setups; /* the newest; and the newest that was launched outside a capture */
    struct work_buffer *work_buffer;           /* the newest of a ring, whose next is the oldest */
    struct work_buffer captured_work_buffer;
};

struct launch {
    struct tutti_gpu *joint;
    hipStream_t stream;
    uint64_t capture;
};

struct capture {
    uint64_t number;
    hipGraph_t graph;
    const hipGraphNode_t *nodes; /* that the stream's next work will follow */
    size_t node_count;
};

ncclResult_t tutti_launch_order_create(struct tutti_gpu *gpu) {
    struct tutti_launch_order *order = gpu->order = calloc(1, sizeof *order);
    if (!order)
        return TUTTI_OUT_OF_MEMORY("the order of launches");
    ncclResult_t result = tutti_resources_create_event(gpu->resources, &order->joining);
    if (!result)
        result = tutti_resources_create_event(gpu->resources, &order->replayed);
    return result ? result : tutti_resources_create_event(gpu->resources, &order->done);
}

static void drop_oldest_work_buffer(struct tutti_launch_order *order) {
    struct work_buffer *oldest = order->work_buffer->next;
    order->work_buffer->next = oldest->next;
    if (oldest == order->work_buffer)
        order->work_buffer = NULL;
    free(oldest);
}

void tutti_launch_order_free(struct tutti_gpu *gpu) {
    while (gpu->order && gpu->order->work_buffer)
        drop_oldest_work_buffer(gpu->order);
    for (struct captured *captured; gpu->order && (captured = gpu->order->captures); free(captured))
        gpu->order->captures = captured->older;
    free(gpu->order);
}

void tutti_launch_add_setup(struct tutti_gpu *gpu, const struct tutti_gpu_memory *pinned, size_t offset,
                            tutti_gpu_address to, size_t size, const void *given, size_t given_size) {
    struct tutti_gpu_setup *setup = (struct tutti_gpu_setup *)((char *)pinned->pointer + offset);
    *setup = (struct tutti_gpu_setup){.older = gpu->order->setups,
                                      .to = to,
                                      .word_count = size / sizeof(uint64_t),
                                      .given_count = given_size / sizeof(uint64_t)};
    if (given)
        memcpy(setup->given, given, given_size);
    gpu->order->setups = pinned->address + offset;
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

static bool has_room(const struct work_buffer *work_buffer, size_t size) {
    return work_buffer && work_buffer->memory && size <= work_buffer->memory->size - work_buffer->used;
}

static ncclResult_t allocate_work_buffer(struct tutti_gpu *gpu, size_t size, struct work_buffer *work_buffer) {
    ncclResult_t result = tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE,
                                                   tutti_max(2 * size, SMALLEST_WORK_BUFFER), &work_buffer->memory);
    if (!result)
        work_buffer->used = 0;
    return result;
}

/* Makes order->work buffer one that has room. The memory of a work buffer that is too small stays in the resources. */
static ncclResult_t turn_work_buffer(struct tutti_gpu *gpu, size_t size) {
    struct tutti_launch_order *order = gpu->order;
    while (order->work_buffer && *gpu->finished > order->work_buffer->next->last_ticket) {
        struct work_buffer *oldest = order->work_buffer->next;
        if (size <= oldest->memory->size) {
            oldest->used = 0;
            order->work_buffer = oldest;
            return ncclSuccess;
        }
        drop_oldest_work_buffer(order);
    }
    struct work_buffer *work_buffer = calloc(1, sizeof *work_buffer);
    ncclResult_t result =
        work_buffer ? allocate_work_buffer(gpu, size, work_buffer) : TUTTI_OUT_OF_MEMORY("a GPU's program");
    if (result) {
        free(work_buffer);
        return result;
    }
    work_buffer->next = order->work_buffer ? order->work_buffer->next : work_buffer;
    if (order->work_buffer)
        order->work_buffer->next = work_buffer;
    order->work_buffer = work_buffer;
    return ncclSuccess;
}

static ncclResult_t find_work_buffer(const struct launch *launch, size_t size, struct work_buffer **found) {
    struct tutti_launch_order *order = launch->joint->order;
    *found = launch->capture ? &order->captured_work_buffer : order->work_buffer;
    if (has_room(*found, size))
        return ncclSuccess;
    if (launch->capture)
        return allocate_work_buffer(launch->joint, size, *found);
    ncclResult_t result = turn_work_buffer(launch->joint, size);
    *found = order->work_buffer;
    return result;
}

static ncclResult_t place_program(const struct launch *launch, struct tutti_gpu_arguments *arguments) {
    const struct tutti_bytes_list *program = &launch->joint->program;
    char *place = arguments->inline_program;
    arguments->program = 0;
    arguments->program_bytes = (uint32_t)program->size;
    arguments->threads = launch->joint->threads;
    if (program->size > sizeof arguments->inline_program) {
        struct work_buffer *work_buffer = NULL;
        ncclResult_t result = find_work_buffer(launch, program->size, &work_buffer);
        if (result)
            return result;
        place = (char *)work_buffer->memory->pointer + work_buffer->used;
        arguments->program = work_buffer->memory->address + work_buffer->used;
        work_buffer->used += program->size;
        work_buffer->last_ticket = launch->joint->tickets + 1;
    }
    memcpy(place, program->data, program->size);
    return ncclSuccess;
}

/* Before ROCm 6.1, a node that a stream follows twice spoils the capture. */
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

/* The node takes the place of the stream's last ones. HIP replays a graph that is one chain much faster. */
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

/* Null if memory ran out, which it cannot after the first time. */
static struct captured *find_captured(const struct launch *launch, const struct tutti_gpu *gpu) {
    struct captured **link = &gpu->order->captures;
    while (*link && (*link)->number > launch->capture)
        link = &(*link)->older;
    if (*link && (*link)->number == launch->capture)
        return *link;
    struct captured *captured = malloc(sizeof *captured);
    if (captured) {
        *captured = (struct captured){.older = *link, .number = launch->capture};
        *link = captured;
    }
    return captured;
}

static ncclResult_t follow_stream(const struct launch *launch, hipStream_t other) {
    hipEvent_t event = launch->joint->order->joining;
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
    return launch->capture ? follow_nodes(other, &find_captured(launch, launch->joint)->node, 1)
                           : TUTTI_GPU_CALL(follow_event, other, launch->joint->order->done, 0);
}

static ncclResult_t for_other_streams(const struct launch *launch, __typeof__(lead_stream) *act) {
    ncclResult_t result = ncclSuccess;
    hipStream_t last = launch->stream;
    for (const struct tutti_gpu *gpu = launch->joint; gpu; gpu = gpu->next_in_joint) {
        for (const struct tutti_operation *operation = gpu->operations; operation && !result;
             operation = operation->next_for_agent) {
            if (operation->stream != launch->stream && operation->stream != last)
                result = act(launch, last = operation->stream);
        }
    }
    return result;
}

void tutti_gpu_await_launches(const struct tutti_gpu *gpu) {
    struct tutti_backoff backoff = {0};
    while (*gpu->finished < gpu->tickets && !tutti_health_result(gpu->health))
        tutti_backoff_wait(&backoff, true);
}

bool tutti_gpu_is_replaying(const struct tutti_gpu *gpu) {
    struct tutti_device_guard guard;
    bool runtime_may_be_gone = tutti_exit_time() && !tutti_exit_is_on_this_thread();
    if (!gpu->order->has_replays || runtime_may_be_gone || tutti_device_enter(gpu->device.index, &guard))
        return false;
    hipError_t error = tutti_runtime.query_event(gpu->order->replayed);
    if (error)
        tutti_runtime.vendor->take_error(error);
    tutti_device_leave(&guard);
    return error == TUTTI_GPU_NOT_READY;
}

static bool orders_replays(const struct tutti_gpu *gpu) {
    return gpu->peers->settings->graph_mixing;
}

static ncclResult_t follow_in_capture(const struct launch *launch, const struct tutti_gpu *gpu) {
    const struct captured *captured = find_captured(launch, gpu);
    if (!captured)
        return TUTTI_OUT_OF_MEMORY("the list of captures");
    if (captured->node)
        return follow_nodes(launch->stream, &captured->node, 1);
    if (!orders_replays(gpu))
        return ncclSuccess;
    ncclResult_t result = append_event_node(launch->stream, gpu->order->done, false);
    return result ? result : append_event_node(launch->stream, gpu->order->replayed, false);
}

/* One handle stands for each thread's own stream. An event cannot be followed while its stream is being captured. */
static ncclResult_t follow_last_launch(const struct launch *launch, const struct tutti_gpu *gpu) {
    const struct tutti_launch_order *order = gpu->order;
    if (launch->capture)
        return follow_in_capture(launch, gpu);
    bool same_stream = order->stream == launch->stream && (uintptr_t)order->stream != TUTTI_GPU_STREAM_PER_THREAD;
    if (!same_stream && (order->joint || *gpu->finished < gpu->tickets) &&
        !TUTTI_GPU_TRY(follow_event, launch->stream, order->done, 0)) {
        tutti_gpu_await_launches(gpu);
        if (*gpu->finished < gpu->tickets)
            return tutti_health_report(gpu->health);
    }
    return order->has_replays ? TUTTI_GPU_CALL(follow_event, launch->stream, order->replayed, 0) : ncclSuccess;
}

static ncclResult_t start_kernel(const struct launch *launch, uint32_t blocks, struct tutti_gpu_arguments *arguments) {
    return TUTTI_GPU_CALL(launch, launch->joint->kernel, blocks, 1, 1, arguments->threads, 1, 1, 0, launch->stream,
                          (void *[]){arguments}, NULL);
}

/* A graph may never be replayed, so what it sets up counts only for itself. */
static ncclResult_t launch_setups(const struct launch *launch, const struct tutti_gpu *gpu) {
    struct tutti_launch_order *order = gpu->order;
    tutti_gpu_address *launched = launch->capture ? &find_captured(launch, gpu)->setups : &order->launched_setups;
    if (order->setups == order->launched_setups || order->setups == *launched)
        return ncclSuccess;
    *launched = order->setups;
    return start_kernel(launch, 1, &(struct tutti_gpu_arguments){.program = order->setups, .threads = gpu->threads});
}

static ncclResult_t note_launch(const struct launch *launch, struct tutti_gpu *gpu) {
    struct tutti_launch_order *order = gpu->order;
    struct capture capture;
    tutti_proxy_note_call(gpu->proxy);
    if (!launch->capture) {
        gpu->tickets++;
        order->stream = launch->stream;
        order->joint = launch->joint->next_in_joint != NULL;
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

ncclResult_t tutti_gpu_launch(struct tutti_gpu *joint) {
    struct launch launch = {.joint = joint, .stream = joint->operations->stream};
    struct tutti_translation translation = {.program = &joint->program, .notes = &joint->notes, .width = joint->width};
    struct tutti_gpu_arguments arguments;
    translation.result = tutti_gpu_find_capture(launch.stream, &launch.capture);
    translation.captured = launch.capture;
    for (struct tutti_gpu *gpu = joint; gpu && launch.capture; gpu = gpu->next_in_joint)
        tutti_exports_begin_capture(gpu);
    uint32_t blocks = tutti_translate(&translation, joint);
    ncclResult_t result = translation.result ? translation.result : place_program(&launch, &arguments);
    if (!result)
        result = for_other_streams(&launch, follow_stream);
    for (const struct tutti_gpu *gpu = joint; gpu && !result; gpu = gpu->next_in_joint)
        result = follow_last_launch(&launch, gpu);
    for (const struct tutti_gpu *gpu = joint; gpu && !result; gpu = gpu->next_in_joint)
        result = launch_setups(&launch, gpu);
    if (!result)
        result = start_kernel(&launch, blocks, &arguments);
    for (struct tutti_gpu *gpu = joint; gpu && !result; gpu = gpu->next_in_joint)
        result = note_launch(&launch, gpu);
    return result ? result : for_other_streams(&launch, lead_stream);
}
