#include "core/comm/submit.h"

#include "core/comm/child.h"
#include "core/comm/request.h"
#include "core/sched/scheduler.h"

static _Thread_local struct {
    int depth;
    struct tutti_group group;
    ncclResult_t rejection; /* the first */
    char reason[TUTTI_MESSAGE_BYTES];
} current;

ncclResult_t tutti_place_call(const char *function, ncclComm_t comm, struct tutti_operation *operation) {
    if (!comm->gpu && operation->stream)
        return TUTTI_FAIL(ncclInvalidArgument,
                          "%s: the stream must be null, since the communicator has no GPU. NCCL_DEBUG=INFO shows why",
                          function);
    operation->backend = comm->host;
    operation->skipped =
        comm->skips_empty_calls && !operation->call.count && operation->call.collective != TUTTI_ALL_TO_ALL_V;
    return operation->skipped ? ncclSuccess : TUTTI_ON_GPU(comm, place, function, operation);
}

ncclResult_t tutti_submit(ncclComm_t comm, struct tutti_operation *operation, ncclResult_t verdict) {
    if (current.depth || (!verdict && (comm->queue.pending || tutti_is_with_self(operation, comm->rank)))) {
        struct tutti_group *group = tutti_group_enter();
        return tutti_group_leave(verdict ? verdict : tutti_group_add(group, comm, operation));
    }
    ncclResult_t result = verdict ? verdict : tutti_context_acquire(&comm->context);
    if (result)
        return result;
    struct tutti_batch batch = {.operations = TAILQ_HEAD_INITIALIZER(batch.operations)};
    TAILQ_INSERT_TAIL(&batch.operations, operation, in_batch);
    result = tutti_batch_run(&batch);
    tutti_context_release(&comm->context);
    return result;
}

static ncclResult_t run_operations(struct tutti_group *group) {
    ncclResult_t result = ncclSuccess;
    const struct tutti_member *refused = TAILQ_FIRST(&group->members);
    TUTTI_FOR_EACH (member, &group->members, node)
        if (member->has_operations)
            tutti_host_queue_drain(&member->comm->queue);
    while (refused && (!refused->has_operations || !(result = tutti_context_acquire(&refused->comm->context))))
        refused = TAILQ_NEXT(refused, node);
    if (!refused)
        result = tutti_batch_run(&group->batch);
    else if (tutti_health_result(&refused->comm->health))
        tutti_group_fail_old_members(group, result, tutti_last_error());
    for (const struct tutti_member *member = TAILQ_FIRST(&group->members); member != refused;
         member = TAILQ_NEXT(member, node))
        if (member->has_operations)
            tutti_context_release(&member->comm->context);
    return result;
}

/* A background group has no caller to give an error to, so it fails the communicators whose calls did not run. */
static ncclResult_t carry_out(struct tutti_group *group, bool in_background) {
    ncclResult_t result = run_operations(group);
    if (result && in_background)
        tutti_group_fail_old_members(group, result, tutti_last_error());
    const ncclResult_t before_tasks = tutti_children_make(group, result);
    result = tutti_group_finish_tasks(group, before_tasks);
    if (result && !before_tasks && in_background)
        tutti_group_fail_old_members(group, result, tutti_last_error());
    if (result)
        tutti_group_fail_new_members(group, result, tutti_last_error());
    return result;
}

static void add_pending(const struct tutti_group *group, int change) {
    tutti_lock(TUTTI_LOCK_PENDING);
    TUTTI_FOR_EACH (member, &group->members, node)
        member->comm->pending += change;
    tutti_unlock(TUTTI_LOCK_PENDING);
}

static void set_commit_states(const struct tutti_group *group, enum tutti_commit_state state) {
    TUTTI_FOR_EACH (child, &group->children, node)
        if (child->table->commit)
            child->comm->commit_state = state;
}

static void *carry_out_in_background(void *moved) {
    struct tutti_group group;
    tutti_group_move(&group, moved);
    if (!carry_out(&group, true))
        set_commit_states(&group, TUTTI_COMMITTED);
    add_pending(&group, -1);
    tutti_group_clear(&group);
    return NULL;
}

static ncclResult_t start_in_background(struct tutti_group *group) {
    struct tutti_group *moved = tutti_group_allocate(group, sizeof *moved);
    ncclResult_t result = ncclSystemError;
    pthread_t thread;
    add_pending(group, 1);
    set_commit_states(group, TUTTI_UNDECIDED);
    if (moved) {
        tutti_group_move(moved, group);
        result = tutti_thread_start(&thread, "tutti-split", carry_out_in_background, moved);
        if (!result) {
            pthread_detach(thread);
            return ncclInProgress;
        }
        tutti_group_move(group, moved);
    }
    add_pending(group, -1);
    tutti_group_discard(group, result, tutti_last_error());
    return result;
}

static ncclResult_t run(struct tutti_group *group) {
    tuttiRequest_t request;
    ncclResult_t result;
    /* The groups in the host queue may be waiting for these very calls, so these join the queue. */
    if (!TAILQ_EMPTY(&group->batch.operations) && TAILQ_FIRST(&group->members)->comm->queue.pending &&
        !tutti_request_find_obstacle(group))
        return (result = tutti_request_submit(group, &request, NULL, NULL)) ? result : tutti_request_wait(request);
    if ((result = tutti_group_pair_with_self(group)))
        return result;
    bool in_background = !TAILQ_EMPTY(&group->children) || !TAILQ_EMPTY(&group->tasks), leaves_joins = false;
    TUTTI_FOR_EACH (member, &group->members, node) {
        in_background &= !member->comm->options.blocking || (member->is_new && member->awaited);
        leaves_joins |= member->is_new && !member->awaited;
    }
    if (in_background)
        return start_in_background(group);
    if ((result = carry_out(group, false)))
        tutti_group_acknowledge_failures(group);
    tutti_group_clear(group);
    return !result && leaves_joins ? ncclInProgress : result;
}

struct tutti_group *tutti_group_enter(void) {
    if (!current.depth++)
        tutti_group_init(&current.group);
    return &current.group;
}

ncclResult_t tutti_group_leave(ncclResult_t result) {
    if (result && !current.rejection) {
        current.rejection = result;
        snprintf(current.reason, sizeof current.reason, "%s", tutti_last_error());
    }
    if (--current.depth)
        return result;
    if (!current.rejection)
        return run(&current.group);
    result = current.rejection;
    current.rejection = ncclSuccess;
    tutti_group_discard(&current.group, result, current.reason);
    tutti_set_last_error(current.reason);
    return result;
}

bool tutti_group_is_open(void) {
    return current.depth;
}

ncclResult_t tutti_group_leave_queued(tuttiRequest_t *request, tuttiCallback_t callback, void *context) {
    const char *obstacle = current.depth > 1 ? "is inside another" : tutti_request_find_obstacle(&current.group);
    if (current.rejection || obstacle)
        return tutti_group_leave(current.rejection
                                     ? current.rejection
                                     : TUTTI_FAIL(ncclInvalidArgument, "tuttiGroupEndQueued: the group %s", obstacle));
    current.depth = 0;
    return tutti_request_submit(&current.group, request, callback, context);
}

ncclResult_t tutti_group_leave_simulated(float *microseconds) {
    if (current.depth == 1 && !current.rejection)
        *microseconds = (float)tutti_group_simulate(&current.group);
    return tutti_group_leave(ncclSuccess);
}
