#include "core/comm/request.h"

struct tuttiRequest {
    struct tutti_queued_batch queued;
    struct tutti_group group; /* it owns the operations' memory */
    ncclComm_t comm;          /* it has a reference, which outlasts the group; null for an empty group */
    tuttiCallback_t callback;
    void *context;
    bool is_awaited;  /* and is freed by the thread that waits for it */
    bool is_deferred; /* it is the communicator's deferred call */
    unsigned fork_depth;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    ncclResult_t result; /* ncclInProgress until then */
};

static void discard(tuttiRequest_t request) {
    if (request->comm)
        tutti_comm_unref(request->comm);
    free(request);
}

static void end_deferral(ncclComm_t comm, ncclResult_t result) {
    tutti_lock(TUTTI_LOCK_PENDING);
    tutti_deferral_end(&comm->deferral, result, true);
    tutti_unlock(TUTTI_LOCK_PENDING);
}

static void announce(struct tutti_queued_batch *queued) {
    tuttiRequest_t request = (tuttiRequest_t)queued;
    ncclResult_t result = queued->batch.result;
    tutti_group_clear(&request->group);
    if (request->is_deferred)
        end_deferral(request->comm, result);
    if (result && request->callback) {
        tutti_set_last_error(request->comm->health.message);
        tutti_health_acknowledge(&request->comm->health);
    }
    if (request->callback)
        request->callback(request->context, result);
    if (!request->is_awaited) {
        discard(request);
        return;
    }
    pthread_mutex_lock(&request->lock);
    request->result = result;
    pthread_cond_broadcast(&request->ended);
    pthread_mutex_unlock(&request->lock);
}

const char *tutti_request_find_obstacle(const struct tutti_group *group) {
    const struct tutti_member *member = TAILQ_FIRST(&group->members);
    if (!TAILQ_EMPTY(&group->children) || (member && (TAILQ_NEXT(member, node) || member->is_new)))
        return "makes a communicator, or uses more than one";
    if (!TAILQ_EMPTY(&group->tasks))
        return "has a call that changes the communicator";
    TUTTI_FOR_EACH (operation, &group->batch.operations, in_batch)
        if (operation->on_gpu)
            return "has a buffer that the GPU knows";
    return NULL;
}

static ncclResult_t submit(struct tutti_group *group, tuttiRequest_t *request, tuttiCallback_t callback, void *context,
                           bool is_deferred) {
    ncclResult_t result = tutti_group_pair_with_self(group);
    if (result)
        return result;
    tuttiRequest_t made = malloc(sizeof *made);
    if (!made) {
        result = TUTTI_OUT_OF_MEMORY("a request");
        tutti_group_discard(group, result, tutti_last_error());
        return result;
    }
    *made = (struct tuttiRequest){
        .queued = {.is_observed = request || callback, .may_be_helped = request && !callback, .on_end = announce},
        .callback = callback,
        .context = context,
        .is_awaited = request,
        .is_deferred = is_deferred,
        .fork_depth = tutti_fork_depth,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .ended = PTHREAD_COND_INITIALIZER,
        .result = ncclInProgress};
    tutti_group_move(&made->group, group);
    TAILQ_INIT(&made->queued.batch.operations);
    TAILQ_CONCAT(&made->queued.batch.operations, &made->group.batch.operations, in_batch);
    if (TAILQ_EMPTY(&made->queued.batch.operations)) {
        announce(&made->queued);
    } else {
        made->comm = TAILQ_FIRST(&made->group.members)->comm;
        made->comm->references++;
        if (is_deferred)
            tutti_deferral_begin(&made->comm->deferral);
        result = tutti_host_queue_add(&made->comm->queue, &made->queued);
        if (result && is_deferred)
            end_deferral(made->comm, result);
    }
    if (result) {
        tutti_group_discard(&made->group, result, tutti_last_error());
        discard(made);
    } else if (request) {
        *request = made;
    }
    return result;
}

ncclResult_t tutti_request_submit(struct tutti_group *group, tuttiRequest_t *request, tuttiCallback_t callback,
                                  void *context) {
    return submit(group, request, callback, context, false);
}

ncclResult_t tutti_request_defer(struct tutti_group *group) {
    ncclResult_t result = submit(group, NULL, NULL, NULL, true);
    return result ? result : ncclInProgress;
}

/* The deadline is in real time, or 0 not to wait. */
static ncclResult_t learn_result(tuttiRequest_t request, int64_t deadline) {
    if (request->fork_depth != tutti_fork_depth)
        return TUTTI_FAIL(ncclInvalidUsage, "the request was made before a fork, and is the parent's");
    if (deadline && request->comm && request->queued.may_be_helped)
        tutti_host_queue_help(&request->comm->queue, &request->queued, deadline);
    const struct timespec end = {deadline / TUTTI_SECOND, deadline % TUTTI_SECOND};
    pthread_mutex_lock(&request->lock);
    for (bool waits = deadline; waits && request->result == ncclInProgress;)
        waits =
            !(deadline == TUTTI_NEVER ? pthread_cond_wait(&request->ended, &request->lock)
                                      : pthread_cond_clockwait(&request->ended, &request->lock, CLOCK_MONOTONIC, &end));
    ncclResult_t result = request->result;
    pthread_mutex_unlock(&request->lock);
    if (result && result != ncclInProgress) {
        tutti_set_last_error(request->comm->health.message);
        tutti_health_acknowledge(&request->comm->health);
    }
    return result;
}

ncclResult_t tutti_request_test(tuttiRequest_t request, int64_t patience) {
    return learn_result(request, patience ? tutti_real_time() + patience : 0);
}

ncclResult_t tutti_request_wait(tuttiRequest_t request) {
    ncclResult_t result = learn_result(request, TUTTI_NEVER);
    discard(request);
    return result;
}
