/* Streams, events and graphs. Streams take turns at a device's few queues, each of which runs its work in order. */
#include "tests/sim/sim.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MAX_DEPENDENCIES = 32, PER_THREAD_STREAM = 2, TIMES_KEPT = 4096 };

/* A place in a queue. */
struct ticket {
    struct queue *queue;
    uint64_t number;
};

struct nodes {
    size_t count;
    hipGraphNode_t list[MAX_DEPENDENCIES];
};

struct hipGraphNode {
    hipGraphNode_t older;
    struct nodes after;
    struct work *work; /* or else an event, which it records or waits for */
    hipEvent_t event;
    bool records, is_followed, launched;
};

struct item {
    struct item *next;
    struct ticket awaited; /* if there is no work */
    struct work *work;
};

struct queue {
    struct item *first, **end;
    uint64_t added, done;
    struct timespec end_times[TIMES_KEPT]; /* by the items' numbers, going round */
};

/* It has one reference. */
struct hipUserObject {
    struct hipUserObject *next; /* of its graph */
    void (*destroy)(void *);
    void *data;
};

struct ihipGraph {
    unsigned long long id;
    struct hipUserObject *user_objects;
    bool spoilt;
    hipGraphNode_t newest;
};

struct ihipStream_t {
    struct ihipStream_t *next;
    int device;
    bool blocking;
    struct ticket last;
    hipGraph_t capture;
    struct nodes frontier; /* that its next work in the capture follows */
};

struct ihipEvent_t {
    int device;
    hipStream_t stream;
    struct ticket ticket;
    unsigned long long capture; /* or 0 */
    struct nodes frontier;
};

static struct queue queues[MAX_DEVICES][MAX_QUEUES];
static struct ihipStream_t null_streams[MAX_DEVICES], *streams;
_Thread_local hipStreamCaptureMode capture_mode;

static void *allocate(size_t size) {
    void *memory = calloc(1, size);
    if (!memory)
        sim_fault("out of memory");
    return memory;
}

static hipError_t unlock_with(hipError_t result) {
    pthread_mutex_unlock(&sim_lock);
    return result;
}

static bool is_done(struct ticket ticket) {
    return !ticket.queue || ticket.queue->done >= ticket.number;
}

static void await(struct ticket ticket) {
    while (!is_done(ticket))
        pthread_cond_wait(&sim_changed, &sim_lock);
}

static void *serve(void *argument) {
    struct queue *queue = argument;
    pthread_mutex_lock(&sim_lock);
    for (;;) {
        while (!queue->first)
            pthread_cond_wait(&sim_changed, &sim_lock);
        struct item *item = queue->first;
        await(item->awaited);
        pthread_mutex_unlock(&sim_lock);
        sim_jitter();
        if (item->work)
            item->work->run(item->work);
        pthread_mutex_lock(&sim_lock);
        if (!(queue->first = item->next))
            queue->end = &queue->first;
        clock_gettime(CLOCK_MONOTONIC, &queue->end_times[++queue->done % TIMES_KEPT]);
        free(item->work);
        free(item);
        pthread_cond_broadcast(&sim_changed);
    }
    return NULL;
}

static void push(hipStream_t stream, struct work *work, struct ticket awaited) {
    struct queue *queue = stream->last.queue;
    struct item *item = allocate(sizeof *item);
    *item = (struct item){.work = work, .awaited = awaited};
    if (!queue->end) {
        queue->end = &queue->first;
        sim_start_thread(serve, queue);
    }
    *queue->end = item;
    queue->end = &item->next;
    stream->last.number = ++queue->added;
    pthread_cond_broadcast(&sim_changed);
}

/* The null stream and the blocking streams of its device wait for each other. */
static void enqueue(hipStream_t stream, struct work *work, struct ticket awaited) {
    hipStream_t null_stream = &null_streams[stream->device];
    if (stream->blocking && !is_done(null_stream->last))
        push(stream, NULL, null_stream->last);
    for (hipStream_t other = streams; other && stream == null_stream; other = other->next)
        if (other->blocking && other->device == stream->device && !is_done(other->last))
            push(stream, NULL, other->last);
    push(stream, work, awaited);
}

/* The caller of these two holds the lock. */
static hipStream_t add_stream(bool blocking) {
    static int made[MAX_DEVICES];
    hipStream_t stream = allocate(sizeof *stream);
    *stream = (struct ihipStream_t){streams, current_device, blocking,
                                    .last.queue = &queues[current_device][++made[current_device] % machine.queues]};
    return streams = stream;
}

/* Each thread has a blocking stream on each device, which hipStreamPerThread names. */
static hipStream_t find_own_stream(void) {
    static _Thread_local hipStream_t own[MAX_DEVICES];
    if (!own[current_device])
        own[current_device] = add_stream(true);
    return own[current_device];
}

/* Takes the lock. */
static hipStream_t lock_stream(hipStream_t stream) {
    pthread_mutex_lock(&sim_lock);
    if ((uintptr_t)stream == PER_THREAD_STREAM)
        stream = find_own_stream();
    hipStream_t known = streams;
    while (known && known != stream)
        known = known->next;
    if (stream && !known)
        sim_fault("%p is not a stream, or has been destroyed", (void *)stream);
    null_streams[current_device].device = current_device;
    null_streams[current_device].last.queue = &queues[current_device][0];
    return stream ? stream : &null_streams[current_device];
}

hipError_t stream_create(hipStream_t *created, bool blocking) {
    pthread_mutex_lock(&sim_lock);
    *created = add_stream(blocking);
    machine.counts.held++;
    return unlock_with(hipSuccess);
}

hipError_t stream_destroy(hipStream_t stream) {
    hipStream_t *link = &streams;
    for (lock_stream(stream); *link != stream;)
        link = &(*link)->next;
    *link = stream->next;
    free(stream);
    machine.counts.held--;
    return unlock_with(hipSuccess);
}

static struct work *copy_work(const struct work *work, const void *payload) {
    struct work *copy = allocate(sizeof *copy + work->payload_size);
    *copy = *work;
    if (work->payload_size)
        memcpy(copy->payload, payload, work->payload_size);
    return copy;
}

static bool contains(const struct nodes *nodes, hipGraphNode_t node) {
    for (size_t i = 0; i < nodes->count; i++)
        if (nodes->list[i] == node)
            return true;
    return false;
}

static void extend(struct nodes *nodes, const hipGraphNode_t *more, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (nodes->count == MAX_DEPENDENCIES)
            sim_fault("too many dependencies");
        if (has_old_captures() || !contains(nodes, more[i]))
            nodes->list[nodes->count++] = more[i];
    }
}

/* Null if a node is named twice. */
static hipGraphNode_t add_node(hipGraph_t graph, const hipGraphNode_t *after, size_t count) {
    struct nodes unique = {0};
    for (size_t i = 0; i < count; i++) {
        if (contains(&unique, after[i]))
            return NULL;
        extend(&unique, &after[i], 1);
        after[i]->is_followed = true;
    }
    hipGraphNode_t node = allocate(sizeof *node);
    *node = (struct hipGraphNode){.older = graph->newest, .after = unique};
    return graph->newest = node;
}

hipError_t stream_add(hipStream_t stream, struct work work, const void *payload) {
    stream = lock_stream(stream);
    hipGraph_t graph = stream->capture;
    if (work.blocks && work.device != stream->device)
        return unlock_with(hipErrorInvalidHandle);
    if (!graph) {
        enqueue(stream, copy_work(&work, payload), (struct ticket){0});
        return unlock_with(hipSuccess);
    }
    hipGraphNode_t node = add_node(graph, stream->frontier.list, stream->frontier.count);
    if (!node)
        return unlock_with(hipErrorInvalidValue);
    node->work = copy_work(&work, payload);
    stream->frontier = (struct nodes){1, {node}};
    return unlock_with(graph->spoilt ? hipErrorStreamCaptureInvalidated : hipSuccess);
}

static void await_gate(const struct work *work) {
    while (!*(const _Atomic int *)work->from)
        usleep(500);
}

void sim_add_gate(void *stream, const _Atomic int *gate) {
    stream_add(stream, (struct work){await_gate, .from = (const void *)gate}, NULL);
}

hipError_t stream_await(hipStream_t stream, bool blocks) {
    stream = lock_stream(stream);
    if (stream->capture) {
        stream->capture->spoilt = true;
        return unlock_with(hipErrorStreamCaptureUnsupported);
    }
    for (hipStream_t other = streams; other && has_old_captures(); other = other->next)
        if (other->capture) /* whatever the thread's mode */
            return unlock_with(hipErrorStreamCaptureUnsupported);
    if (blocks)
        await(stream->last);
    return unlock_with(blocks || is_done(stream->last) ? hipSuccess : hipErrorNotReady);
}

void device_await(int device) {
    struct ticket tickets[MAX_QUEUES];
    pthread_mutex_lock(&sim_lock);
    for (int i = 0; i < MAX_QUEUES; i++)
        tickets[i] = (struct ticket){&queues[device][i], queues[device][i].added};
    for (int i = 0; i < MAX_QUEUES; i++)
        await(tickets[i]);
    pthread_mutex_unlock(&sim_lock);
}

hipError_t event_create(hipEvent_t *event) {
    *event = allocate(sizeof **event);
    (*event)->device = current_device;
    pthread_mutex_lock(&sim_lock);
    machine.counts.held++;
    return unlock_with(hipSuccess);
}

hipError_t event_destroy(hipEvent_t event) {
    pthread_mutex_lock(&sim_lock);
    free(event);
    machine.counts.held--;
    return unlock_with(hipSuccess);
}

hipError_t event_record(hipEvent_t event, hipStream_t stream) {
    stream = lock_stream(stream);
    machine.counts.event_calls++;
    if (event->device != stream->device)
        return unlock_with(hipErrorInvalidHandle);
    if (!stream->capture)
        enqueue(stream, NULL, (struct ticket){0});
    *event = (struct ihipEvent_t){event->device, stream, stream->last, stream->capture ? stream->capture->id : 0,
                                  stream->frontier};
    return unlock_with(hipSuccess);
}

hipError_t event_bind(hipEvent_t event, hipStream_t stream) {
    stream = lock_stream(stream);
    if (stream->capture || event->device != stream->device)
        return unlock_with(hipErrorInvalidHandle);
    event->ticket = stream->last;
    return unlock_with(hipSuccess);
}

hipError_t event_query(hipEvent_t event) {
    pthread_mutex_lock(&sim_lock);
    return unlock_with(is_done(event->ticket) ? hipSuccess : hipErrorNotReady);
}

static double end_in_milliseconds(struct ticket ticket) {
    if (ticket.queue->done - ticket.number >= TIMES_KEPT)
        sim_fault("an event's time has been forgotten");
    const struct timespec *time = &ticket.queue->end_times[ticket.number % TIMES_KEPT];
    return (double)time->tv_sec * 1e3 + (double)time->tv_nsec / 1e6;
}

hipError_t event_time_between(float *milliseconds, hipEvent_t start, hipEvent_t end) {
    pthread_mutex_lock(&sim_lock);
    if (!start->ticket.queue || !end->ticket.queue)
        return unlock_with(hipErrorInvalidHandle);
    if (!is_done(start->ticket) || !is_done(end->ticket))
        return unlock_with(hipErrorNotReady);
    *milliseconds = (float)(end_in_milliseconds(end->ticket) - end_in_milliseconds(start->ticket));
    return unlock_with(hipSuccess);
}

/* Like HIP, it refuses an event whose stream has begun a capture since. */
hipError_t event_follow(hipStream_t stream, hipEvent_t event) {
    stream = lock_stream(stream);
    machine.counts.event_calls++;
    for (hipStream_t source = streams; source && !event->capture; source = source->next)
        if (source == event->stream && source->capture)
            return unlock_with(hipErrorStreamCaptureIsolation);
    if (!event->capture && !stream->capture) {
        enqueue(stream, NULL, event->ticket);
        return unlock_with(hipSuccess);
    }
    hipStream_t member = streams;
    while (member && (!member->capture || member->capture->id != event->capture))
        member = member->next;
    if (!member || (stream->capture && stream->capture != member->capture) || stream == &null_streams[stream->device])
        return unlock_with(hipErrorStreamCaptureIsolation);
    if (!stream->capture)
        stream->frontier.count = 0;
    stream->capture = member->capture;
    extend(&stream->frontier, event->frontier.list, event->frontier.count);
    return unlock_with(hipSuccess);
}

hipError_t capture_begin(hipStream_t stream) {
    static unsigned long long last_id;
    if (!stream)
        return hipErrorStreamCaptureUnsupported;
    hipGraph_t graph = allocate(sizeof *graph);
    lock_stream(stream);
    *graph = (struct ihipGraph){.id = ++last_id};
    stream->capture = graph;
    stream->frontier.count = 0;
    return unlock_with(hipSuccess);
}

hipError_t capture_end(hipStream_t stream, hipGraph_t *graph) {
    stream = lock_stream(stream);
    *graph = stream->capture;
    if (!*graph)
        return unlock_with(hipErrorIllegalState);
    for (hipStream_t member = streams; member; member = member->next)
        if (member->capture == *graph)
            member->capture = NULL;
    for (hipGraphNode_t node = (*graph)->newest; node; node = node->older)
        if (!node->is_followed && !contains(&stream->frontier, node))
            return unlock_with(hipErrorStreamCaptureUnjoined);
    return unlock_with((*graph)->spoilt ? hipErrorStreamCaptureInvalidated : hipSuccess);
}

hipError_t capture_find(hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *id, hipGraph_t *graph,
                        const hipGraphNode_t **nodes, size_t *count) {
    stream = lock_stream(stream);
    *status = stream->capture ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    if (!stream->capture)
        return unlock_with(hipSuccess);
    *id = stream->capture->id;
    *graph = stream->capture;
    *nodes = stream->frontier.list;
    *count = stream->frontier.count;
    return unlock_with(hipSuccess);
}

hipError_t capture_follow(hipStream_t stream, const hipGraphNode_t *nodes, size_t count, bool replaces) {
    stream = lock_stream(stream);
    if (replaces)
        stream->frontier.count = 0;
    extend(&stream->frontier, nodes, count);
    return unlock_with(stream->capture ? hipSuccess : hipErrorIllegalState);
}

hipError_t graph_add_event(hipGraphNode_t *added, hipGraph_t graph, const hipGraphNode_t *after, size_t count,
                           hipEvent_t event, bool records) {
    pthread_mutex_lock(&sim_lock);
    *added = add_node(graph, after, count);
    if (!*added)
        return unlock_with(hipErrorInvalidValue);
    (*added)->event = event;
    (*added)->records = records;
    machine.counts.event_nodes++;
    return unlock_with(hipSuccess);
}

hipError_t capture_check_unsafe_call(void) {
    hipError_t result = hipSuccess;
    pthread_mutex_lock(&sim_lock);
    for (hipStream_t stream = streams; stream && capture_mode != hipStreamCaptureModeRelaxed; stream = stream->next) {
        if (stream->capture) {
            stream->capture->spoilt = true;
            result = hipErrorStreamCaptureUnsupported;
        }
    }
    return unlock_with(result);
}

static bool is_next(const struct hipGraphNode *node) {
    for (size_t i = 0; i < node->after.count; i++)
        if (!node->after.list[i]->launched)
            return false;
    return !node->launched;
}

/* Nodes run one at a time, and the last that may goes first, so that a missing dependency shows. As in HIP, a node that
 * records an event does not make it point to the stream. */
hipError_t graph_launch(hipGraph_t graph, hipStream_t stream) {
    stream = lock_stream(stream);
    for (hipGraphNode_t node = graph->newest; node; node = node->older)
        node->launched = false;
    for (;;) {
        hipGraphNode_t node = graph->newest;
        while (node && !is_next(node))
            node = node->older;
        if (!node)
            return unlock_with(hipSuccess);
        node->launched = true;
        enqueue(stream, node->work ? copy_work(node->work, node->work->payload) : NULL,
                node->work || node->records ? (struct ticket){0} : node->event->ticket);
        if (node->records)
            node->event->ticket = stream->last;
    }
}

hipError_t user_object_create(struct hipUserObject **object, void *data, void (*destroy)(void *)) {
    *object = allocate(sizeof **object);
    **object = (struct hipUserObject){.destroy = destroy, .data = data};
    return hipSuccess;
}

hipError_t user_object_release(struct hipUserObject *object) {
    object->destroy(object->data);
    free(object);
    return hipSuccess;
}

hipError_t graph_take_user_object(hipGraph_t graph, struct hipUserObject *object) {
    pthread_mutex_lock(&sim_lock);
    object->next = graph->user_objects;
    graph->user_objects = object;
    return unlock_with(hipSuccess);
}

void sim_release_user_objects(void *handle) {
    hipGraph_t graph = handle;
    for (struct hipUserObject *object; (object = graph->user_objects); user_object_release(object))
        graph->user_objects = object->next;
}

/* Unlike a real runtime, it does not keep the user objects for the replays that are still running. */
void graph_destroy(hipGraph_t graph) {
    sim_release_user_objects(graph);
    for (hipGraphNode_t node; (node = graph->newest); free(node)) {
        graph->newest = node->older;
        free(node->work);
    }
    free(graph);
}
