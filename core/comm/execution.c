#include "core/comm/execution.h"

#include "core/comm/child.h"
#include "core/comm/request.h"
#include "core/sched/scheduler.h"

struct background {
    struct tutti_group group;
    struct tutti_scheduler scheduler;
    bool has_begun; /* the scheduler has the group's operations, and their communicators are acquired */
    bool uses_host_buffers;
};

/* `end` is null for all of them. */
static void release_members(const struct tutti_group *group, const struct tutti_member *end) {
    for (const struct tutti_member *member = TAILQ_FIRST(&group->members); member != end;
         member = TAILQ_NEXT(member, node))
        if (member->has_operations)
            tutti_context_release(&member->comm->context);
}

/* Acquires the communicators that have operations, or none. If it succeeds, the batch must be run. */
static ncclResult_t acquire_members(struct tutti_group *group) {
    ncclResult_t result = ncclSuccess;
    const struct tutti_member *refused = TAILQ_FIRST(&group->members);
    TUTTI_FOR_EACH (member, &group->members, node)
        if (member->has_operations)
            tutti_host_queue_drain(&member->comm->queue);
    while (refused && (!refused->has_operations || !(result = tutti_context_acquire(&refused->comm->context))))
        refused = TAILQ_NEXT(refused, node);
    if (refused && tutti_health_result(&refused->comm->health))
        tutti_group_fail_old_members(group, result, tutti_last_error());
    if (refused)
        release_members(group, refused);
    else
        tutti_batch_note_start(&group->batch);
    return result;
}

static ncclResult_t run_operations(struct tutti_group *group) {
    ncclResult_t result = acquire_members(group);
    if (result)
        return result;
    result = tutti_batch_run(&group->batch);
    release_members(group, NULL);
    return result;
}

static ncclResult_t resume_operations(struct tutti_group *group, struct tutti_scheduler *scheduler) {
    tutti_scheduler_finish(scheduler);
    release_members(group, NULL);
    return group->batch.result;
}

/* Does what follows the operations, whose result it takes. A background group has no caller to give an error to, so it
 * fails the communicators whose calls did not run. */
static ncclResult_t conclude(struct tutti_group *group, ncclResult_t result, bool in_background) {
    if (result && in_background)
        tutti_group_fail_old_members(group, result, tutti_last_error());
    const ncclResult_t before_tasks = tutti_children_make(group, result);
    result = tutti_group_finish_tasks(group, before_tasks);
    if (result && !before_tasks && in_background)
        TUTTI_FOR_EACH (member, &group->members, node)
            if (member->has_operations)
                tutti_health_escalate(&member->comm->health, result);
    if (result)
        tutti_group_fail_new_members(group, result, tutti_last_error());
    return result;
}

static void set_commit_states(const struct tutti_group *group, enum tutti_commit_state state) {
    TUTTI_FOR_EACH (child, &group->children, node)
        if (child->table->commit)
            child->comm->commit_state = state;
}

static void begin_pending(struct background *background) {
    const struct tutti_group *group = &background->group;
    TUTTI_FOR_EACH (operation, &group->batch.operations, in_batch) {
        background->uses_host_buffers |=
            !operation->on_gpu && !operation->skipped && operation->call.op < TUTTI_SUSPEND_MARK;
        if (!operation->finished && operation->backend->table->defer)
            operation->backend->table->defer(operation);
    }
    tutti_lock(TUTTI_LOCK_PENDING);
    TUTTI_FOR_EACH (member, &group->members, node) {
        member->comm->pending++;
        if (member->has_calls)
            tutti_deferral_begin(&member->comm->deferral);
    }
    tutti_unlock(TUTTI_LOCK_PENDING);
    set_commit_states(group, TUTTI_UNDECIDED);
}

static void end_pending(const struct background *background, ncclResult_t result) {
    tutti_lock(TUTTI_LOCK_PENDING);
    TUTTI_FOR_EACH (member, &background->group.members, node) {
        if (member->has_calls)
            tutti_deferral_end(&member->comm->deferral, result, background->uses_host_buffers);
        member->comm->pending--;
    }
    tutti_unlock(TUTTI_LOCK_PENDING);
}

static void *serve_group(void *argument) {
    struct background *background = argument;
    struct tutti_group *group = &background->group;
    const ncclResult_t result = conclude(
        group, background->has_begun ? resume_operations(group, &background->scheduler) : run_operations(group), true);
    if (!result)
        set_commit_states(group, TUTTI_COMMITTED);
    end_pending(background, result);
    tutti_group_clear(group);
    free(background);
    return NULL;
}

/* Operations that have begun end at once when their communicators have failed. */
static void call_off(struct tutti_group *group, struct tutti_scheduler *begun, ncclResult_t result) {
    char reason[TUTTI_MESSAGE_BYTES];
    snprintf(reason, sizeof reason, "%s", tutti_last_error());
    tutti_group_fail_old_members(group, result, reason);
    if (begun)
        resume_operations(group, begun);
    tutti_group_discard(group, result, reason);
    tutti_set_last_error(reason);
}

/* `begun` is the scheduler that has begun the operations, or null. */
__attribute__((cold)) static ncclResult_t move_to_background(struct tutti_group *group, struct tutti_scheduler *begun) {
    struct background *background = calloc(1, sizeof *background);
    pthread_t thread;
    if (!background) {
        call_off(group, begun, TUTTI_OUT_OF_MEMORY("a call in the background"));
        return ncclSystemError;
    }
    tutti_group_move(&background->group, group);
    background->has_begun = begun;
    if (begun)
        tutti_scheduler_move(&background->scheduler, begun);
    begin_pending(background);
    ncclResult_t result = tutti_thread_start(&thread, "tutti-group", serve_group, background);
    if (!result) {
        pthread_detach(thread);
        return ncclInProgress;
    }
    end_pending(background, result);
    call_off(&background->group, begun ? &background->scheduler : NULL, result);
    free(background);
    return result;
}

/* A blocking child of a non-blocking parent is made in the background too. */
static bool may_block(const struct tutti_group *group) {
    TUTTI_FOR_EACH (member, &group->members, node)
        if (member->comm->options.blocking && (!member->is_new || TAILQ_EMPTY(&group->children)))
            return true;
    return false;
}

static bool must_await_queue(const struct tutti_group *group) {
    TUTTI_FOR_EACH (member, &group->members, node)
        if (member->has_operations && member->comm->queue.pending)
            return true;
    return false;
}

/* The groups in the host queue may be waiting for these very calls, so these join the queue. */
static ncclResult_t join_queue(struct tutti_group *group, bool blocks) {
    tuttiRequest_t request;
    if (!blocks)
        return tutti_request_defer(group);
    ncclResult_t result = tutti_request_submit(group, &request, NULL, NULL);
    return result ? result : tutti_request_wait(request);
}

ncclResult_t tutti_execute_group(struct tutti_group *group) {
    const bool blocks = may_block(group), awaits_queue = must_await_queue(group);
    struct tutti_scheduler scheduler;
    bool leaves_joins = false;
    if (awaits_queue && !tutti_request_find_obstacle(group))
        return join_queue(group, blocks);
    ncclResult_t result = tutti_group_pair_with_self(group);
    if (result)
        return result;
    if (blocks) {
        result = run_operations(group);
    } else if (awaits_queue || !TAILQ_EMPTY(&group->children) || !TAILQ_EMPTY(&group->tasks)) {
        return move_to_background(group, NULL);
    } else if (!(result = acquire_members(group))) {
        if (!tutti_batch_try(&group->batch, &scheduler))
            return move_to_background(group, &scheduler);
        release_members(group, NULL);
        result = group->batch.result;
    }
    if ((result = conclude(group, result, false)))
        tutti_group_acknowledge_failures(group);
    TUTTI_FOR_EACH (member, &group->members, node)
        leaves_joins |= member->is_new && !member->awaited;
    tutti_group_clear(group);
    return !result && leaves_joins ? ncclInProgress : result;
}

ncclResult_t tutti_execute_without_blocking(ncclComm_t comm, const struct tutti_operation *operation) {
    struct tutti_scheduler scheduler;
    struct tutti_group group;
    tutti_group_init(&group);
    comm->deferral.operation = *operation;
    TAILQ_INSERT_TAIL(&group.batch.operations, &comm->deferral.operation, in_batch);
    if (!tutti_batch_try(&group.batch, &scheduler)) {
        struct tutti_member *member = tutti_group_enlist(&group, comm);
        if (member) {
            member->has_operations = member->has_calls = true;
            return move_to_background(&group, &scheduler);
        }
        tutti_health_escalate(&comm->health, ncclSystemError);
        tutti_scheduler_finish(&scheduler);
    }
    tutti_context_release(&comm->context);
    return group.batch.result;
}
