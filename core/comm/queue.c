#include "core/comm/queue.h"

#include "core/comm/group.h"
#include "core/run/runner.h"
#include "core/run/trace.h"

#include <stdio.h>
#include <stdlib.h>

struct tuttiRequest {
    tuttiRequest_t next;
    struct tutti_group group;
    ncclComm_t comm; /* it has a reference, which outlasts the group; null for an empty group */
    int unfinished;  /* of its operations */
    int64_t start;
    tuttiCallback_t callback;
    void *context;
    bool is_awaited; /* and is freed by the one who waits */
    unsigned fork_depth;

    pthread_mutex_t lock;
    pthread_cond_t ended;
    ncclResult_t result; /* ncclInProgress until then */
    char message[TUTTI_MESSAGE_BYTES];
};

static void discard(tuttiRequest_t request) {
    if (request && request->comm)
        tutti_comm_unref(request->comm);
    free(request);
}

/* The request has been taken off the count, so its communicator may be in other hands. */
static void announce(tuttiRequest_t request, ncclResult_t result) {
    tutti_group_clear(&request->group);
    if (result)
        snprintf(request->message, sizeof request->message, "%s", tutti_last_error());
    if (result && request->callback)
        tutti_health_acknowledge(&request->comm->health);
    if (request->callback)
        request->callback(request->context, result);
    if (!request->is_awaited) {
        discard(request);
        return;
    }
    pthread_mutex_lock(&request->lock);
    request->result = result;
    pthread_cond_signal(&request->ended);
    pthread_mutex_unlock(&request->lock);
}

static void finish(ncclComm_t comm, tuttiRequest_t request, ncclResult_t result) {
    for (const struct tutti_operation *operation = request->group.operations; operation && comm->executor.trace;
         operation = operation->next)
        tutti_trace_add(comm->executor.trace, tutti_operation_entry(operation, operation->peer, operation->sends),
                        request->start, tutti_real_time(), result);
    struct tutti_host_queue *queue = &comm->queue;
    if (result && !request->is_awaited && !request->callback)
        queue->has_unseen_failure = true;
    pthread_mutex_lock(&queue->lock);
    /* Whoever finds nothing pending may claim the communicator at once. */
    if (queue->pending == 1) {
        tutti_comm_release(comm);
        pthread_cond_broadcast(&queue->changed);
    }
    queue->pending--;
    pthread_mutex_unlock(&queue->lock);
    announce(request, result);
}

/* The oldest comes first. */
static tuttiRequest_t take_incoming(struct tutti_host_queue *queue) {
    tuttiRequest_t oldest = NULL;
    if (!queue->incoming)
        return NULL;
    pthread_mutex_lock(&queue->lock);
    for (tuttiRequest_t request; (request = queue->incoming); oldest = request) {
        queue->incoming = request->next;
        request->next = oldest;
    }
    pthread_mutex_unlock(&queue->lock);
    return oldest;
}

static ncclResult_t judge(ncclComm_t comm, tuttiRequest_t request) {
    for (const struct tutti_operation *operation = request->group.operations; operation; operation = operation->next)
        if (!operation->finished)
            return tutti_health_report(&comm->health);
    return ncclSuccess;
}

/* Returns when all that it has taken has ended. From the last `finish` on it must leave the communicator alone. */
static void work(ncclComm_t comm) {
    struct tutti_flow flow = {.all = &(struct tutti_operation){.executor = &comm->executor}};
    do {
        for (tuttiRequest_t request = take_incoming(&comm->queue); request; request = request->next)
            tutti_flow_add(&flow, request->group.operations);
        for (struct tutti_operation *ended = tutti_flow_advance(&flow); ended;) {
            tuttiRequest_t request = ended->request;
            ended = ended->next_active;
            if (--request->unfinished == 0)
                finish(comm, request, judge(comm, request));
        }
    } while (flow.active);
}

static void *serve(void *argument) {
    ncclComm_t comm = argument;
    struct tutti_host_queue *queue = &comm->queue;
    for (;;) {
        pthread_mutex_lock(&queue->lock);
        while (!queue->incoming && !queue->stopping)
            pthread_cond_wait(&queue->changed, &queue->lock);
        bool has_work = queue->incoming;
        pthread_mutex_unlock(&queue->lock);
        if (!has_work)
            return NULL;
        work(comm);
    }
}

const char *tutti_queue_find_obstacle(const struct tutti_group *group) {
    if (group->splits || group->regroups || (group->members && (group->members->next || group->members->is_new)))
        return "makes a communicator, or uses more than one";
    for (const struct tutti_operation *operation = group->operations; operation; operation = operation->next)
        if (operation->on_gpu)
            return "has a buffer that the GPU knows";
    return NULL;
}

static ncclResult_t enqueue(ncclComm_t comm, tuttiRequest_t request) {
    struct tutti_host_queue *queue = &comm->queue;
    pthread_mutex_lock(&queue->lock);
    ncclResult_t result = queue->pending ? ncclSuccess : tutti_comm_acquire(comm);
    if (!result && !queue->started) {
        result = tutti_thread_start(&queue->thread, "tutti-queue", serve, comm);
        queue->started = !result;
        if (result)
            tutti_comm_release(comm);
    }
    if (!result) {
        queue->pending++;
        request->next = queue->incoming;
        queue->incoming = request;
        pthread_cond_broadcast(&queue->changed);
    }
    pthread_mutex_unlock(&queue->lock);
    return result;
}

ncclResult_t tutti_queue_submit(struct tutti_group *group, tuttiRequest_t *request, tuttiCallback_t callback,
                                void *context) {
    ncclResult_t result = tutti_group_pair_with_self(group);
    if (result)
        return result;
    tuttiRequest_t made = malloc(sizeof *made);
    result = made ? ncclSuccess : TUTTI_OUT_OF_MEMORY("a request");
    if (made) {
        *made = (struct tuttiRequest){.group = *group,
                                      .start = tutti_real_time(),
                                      .callback = callback,
                                      .context = context,
                                      .is_awaited = request,
                                      .fork_depth = tutti_fork_depth,
                                      .lock = PTHREAD_MUTEX_INITIALIZER,
                                      .ended = PTHREAD_COND_INITIALIZER,
                                      .result = ncclInProgress};
        for (struct tutti_operation *operation = group->operations; operation; operation = operation->next) {
            operation->request = made;
            made->unfinished++;
        }
        if (group->operations) {
            made->comm = group->members->comm;
            made->comm->references++;
            result = enqueue(made->comm, made);
        } else {
            announce(made, ncclSuccess);
        }
    }
    if (result) {
        discard(made);
        tutti_group_discard(group, result, tutti_last_error());
        return result;
    }
    *group = (struct tutti_group){0};
    if (request)
        *request = made;
    return ncclSuccess;
}

void tutti_queue_drain(struct tutti_host_queue *queue) {
    if (!queue->pending)
        return;
    pthread_mutex_lock(&queue->lock);
    while (queue->pending)
        pthread_cond_wait(&queue->changed, &queue->lock);
    pthread_mutex_unlock(&queue->lock);
}

void tutti_queue_stop(struct tutti_host_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    bool started = queue->started;
    queue->stopping = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    if (started)
        pthread_join(queue->thread, NULL);
}

static ncclResult_t learn_result(tuttiRequest_t request, bool waits) {
    if (request->fork_depth != tutti_fork_depth)
        return TUTTI_FAIL(ncclInvalidUsage, "the request was made before a fork, and is the parent's");
    pthread_mutex_lock(&request->lock);
    while (waits && request->result == ncclInProgress)
        pthread_cond_wait(&request->ended, &request->lock);
    ncclResult_t result = request->result;
    pthread_mutex_unlock(&request->lock);
    if (result && result != ncclInProgress) {
        tutti_set_last_error(request->message);
        tutti_health_acknowledge(&request->comm->health);
    }
    return result;
}

ncclResult_t tutti_request_test(tuttiRequest_t request) {
    return learn_result(request, false);
}

ncclResult_t tutti_request_wait(tuttiRequest_t request) {
    ncclResult_t result = learn_result(request, true);
    discard(request);
    return result;
}
