#include "core/comm/group.h"

#include "core/comm/commit.h"
#include "core/comm/regroup.h"
#include "core/comm/split.h"
#include "core/gpu/submission.h"
#include "core/run/runner.h"
#include "core/util/backoff.h"

#include <search.h>
#include <stdlib.h>

#define ORPHAN_TIME (500 * TUTTI_MILLISECOND)

struct tutti_allocation {
    struct tutti_allocation *next;
    max_align_t bytes[];
};

void *tutti_group_allocate(struct tutti_group *group, size_t size) {
    struct tutti_allocation *allocation = size <= PTRDIFF_MAX ? malloc(sizeof *allocation + size) : NULL;
    if (!allocation) {
        tutti_report("out of memory for %zu bytes to hold a call", size);
        return NULL;
    }
    allocation->next = group->allocations;
    group->allocations = allocation;
    return allocation->bytes;
}

static int compare_members(const void *first, const void *second) {
    uintptr_t a = (uintptr_t)((const struct tutti_member *)first)->comm,
              b = (uintptr_t)((const struct tutti_member *)second)->comm;
    return (a > b) - (a < b);
}

struct tutti_member *tutti_group_enlist(struct tutti_group *group, ncclComm_t comm) {
    struct tutti_member *newest = group->members;
    if (newest && newest->comm == comm)
        return newest;
    const struct tutti_member fresh = {.next = newest, .comm = comm};
    struct tutti_member **node = newest ? tfind(&fresh, &group->older_members, compare_members) : NULL;
    if (node)
        return *node;
    struct tutti_member *member = tutti_group_allocate(group, sizeof *member);
    if (!member)
        return NULL;
    if (newest && !tsearch(newest, &group->older_members, compare_members)) {
        tutti_report("out of memory for the communicators of a group");
        return NULL;
    }
    *member = fresh;
    group->members = member;
    comm->references++;
    return member;
}

ncclResult_t tutti_group_add(struct tutti_group *group, ncclComm_t comm, const struct tutti_operation *operation) {
    struct tutti_member *member = tutti_group_enlist(group, comm);
    struct tutti_operation *copy = member ? tutti_group_allocate(group, sizeof *copy) : NULL;
    if (!copy)
        return ncclSystemError;
    if (member->is_new)
        return TUTTI_FAIL(ncclInvalidArgument, "a communicator cannot be used in the group that makes it");
    member->has_operations = true;
    if (!member->first_sequence)
        member->first_sequence = operation->sequence;
    *copy = *operation;
    copy->executor = &comm->executor;
    *(group->operations ? &group->last_operation->next : &group->operations) = copy;
    group->last_operation = copy;
    if (tutti_is_with_self(copy, comm->rank)) {
        *(member->with_self ? &member->last_with_self->next_with_self : &member->with_self) = copy;
        member->last_with_self = copy;
    }
    return ncclSuccess;
}

static void keep(void *member) {
}

void tutti_group_clear(struct tutti_group *group) {
    tdestroy(group->older_members, keep);
    for (const struct tutti_member *member = group->members; member; member = member->next)
        tutti_comm_unref(member->comm);
    for (struct tutti_allocation *next; group->allocations; group->allocations = next) {
        next = group->allocations->next;
        free(group->allocations);
    }
    *group = (struct tutti_group){0};
}

static void fail_new_members(const struct tutti_group *group, ncclResult_t result, const char *reason) {
    for (const struct tutti_member *member = group->members; member; member = member->next)
        if (member->is_new)
            tutti_health_fail(&member->comm->health, result, "the group that was to make the communicator failed: %s",
                              reason);
}

/* Peers would wait for operations that will never run. */
static void fail_old_members(const struct tutti_group *group, ncclResult_t result, const char *reason) {
    for (const struct tutti_member *member = group->members; member; member = member->next)
        if (member->has_operations)
            tutti_health_fail(&member->comm->health, result, "a group was cut short before it ran: %s", reason);
}

/* The caller is about to be given the group's error, which is that of all its communicators that have failed. */
static void acknowledge_failures(const struct tutti_group *group) {
    for (const struct tutti_member *member = group->members; member; member = member->next)
        if (member->has_operations && tutti_health_result(&member->comm->health))
            tutti_health_acknowledge(&member->comm->health);
}

void tutti_group_discard(struct tutti_group *group, ncclResult_t result, const char *reason) {
    if (result != ncclInvalidArgument) {
        fail_old_members(group, result, reason);
        acknowledge_failures(group);
    }
    fail_new_members(group, result, reason);
    tutti_group_clear(group);
}

ncclResult_t tutti_group_pair_with_self(struct tutti_group *group) {
    ncclResult_t result = ncclSuccess;
    for (const struct tutti_member *member = group->members; member && !result; member = member->next)
        result = tutti_pair_with_self(member->with_self);
    if (result)
        tutti_group_discard(group, result, tutti_last_error());
    return result;
}

double tutti_group_simulate(struct tutti_group *group) {
    double time = 0;
    for (const struct tutti_operation *operation = group->operations; operation; operation = operation->next) {
        const struct tutti_plan_cache *plans = &operation->executor->plans;
        const struct tutti_call *call = &operation->call;
        struct tutti_topology topology = plans->topology;
        topology.on_gpu = operation->on_gpu;
        time += tutti_plan_cost(call, &topology, tutti_plan_choose(call, &topology, &plans->policy));
    }
    for (const struct tutti_member *member = group->members; member; member = member->next)
        if (member->first_sequence)
            member->comm->sequence = member->first_sequence - 1;
    tutti_group_discard(group, ncclInvalidArgument, "it was only simulated");
    return time;
}

static ncclResult_t run_operations(const struct tutti_group *group) {
    ncclResult_t result = ncclSuccess;
    const struct tutti_member *unclaimed = group->members;
    for (const struct tutti_member *member = group->members; member; member = member->next)
        if (member->has_operations)
            tutti_queue_drain(&member->comm->queue);
    while (unclaimed && (!unclaimed->has_operations || !(result = tutti_comm_acquire(unclaimed->comm))))
        unclaimed = unclaimed->next;
    if (!result)
        result = tutti_run_with_gpus(group->operations);
    else if (tutti_health_result(&unclaimed->comm->health))
        fail_old_members(group, result, tutti_last_error());
    for (const struct tutti_member *member = group->members; member != unclaimed; member = member->next)
        if (member->has_operations)
            tutti_comm_release(member->comm);
    return result;
}

/* Ends at the first failure, since the rest may be waiting for the rank that failed. A rank that dies before it has
 * checked in with a child is missed only by the parent. But a parent may also be aborted by a rank that has done its
 * part, so the children get a moment to finish. */
static ncclResult_t await_joins(const struct tutti_group *group) {
    struct tutti_backoff backoff = {0};
    for (int64_t deadline = TUTTI_NEVER;; tutti_backoff_wait(&backoff, true)) {
        struct tutti_health *failed_parent = NULL, *failed_child = NULL;
        bool waiting = false;
        tutti_regroups_watch(group->regroups);
        tutti_splits_watch(group->splits);
        for (const struct tutti_member *member = group->members; member; member = member->next) {
            bool failed = tutti_health_result(&member->comm->health), joined = member->comm->control.joined;
            if (member->awaited && failed && !joined && !failed_child)
                failed_child = &member->comm->health;
            if (member->has_operations && group->splits && failed)
                failed_parent = &member->comm->health;
            waiting |= member->awaited && !joined;
        }
        if (failed_child)
            return tutti_health_report(failed_parent ? failed_parent : failed_child);
        if (!waiting)
            return ncclSuccess;
        if (failed_parent && deadline == TUTTI_NEVER)
            deadline = tutti_now() + ORPHAN_TIME;
        if (failed_parent && tutti_now() >= deadline)
            return tutti_health_report(failed_parent);
    }
}

/* In the background there is no caller to tell that operations did not run, so their communicators must show it. */
static ncclResult_t carry_out(const struct tutti_group *group, bool in_background) {
    ncclResult_t result = run_operations(group);
    if (result && in_background)
        fail_old_members(group, result, tutti_last_error());
    tutti_splits_finish(group->splits, !result);
    if (!result)
        result = tutti_regroups_join(group->regroups);
    if (!result)
        result = await_joins(group);
    result = tutti_commits_run(group->commits, result);
    for (const struct tutti_member *member = group->members; member && result && group->splits; member = member->next)
        member->comm->left_peers_waiting = true;
    if (result)
        fail_new_members(group, result, tutti_last_error());
    return result;
}

static void add_pending(const struct tutti_group *group, int change) {
    tutti_lock(TUTTI_LOCK_PENDING);
    for (const struct tutti_member *member = group->members; member; member = member->next)
        member->comm->pending += change;
    tutti_unlock(TUTTI_LOCK_PENDING);
}

static void set_outcome(const struct tutti_group *group, enum tutti_outcome outcome) {
    for (const struct tutti_commit *commit = group->commits; commit; commit = commit->next)
        commit->child->outcome = outcome;
}

static void *carry_out_in_background(void *argument) {
    struct tutti_group group = *(struct tutti_group *)argument;
    if (!carry_out(&group, true))
        set_outcome(&group, TUTTI_COMMITTED);
    add_pending(&group, -1);
    tutti_group_clear(&group);
    return NULL;
}

static ncclResult_t start_in_background(struct tutti_group *group) {
    struct tutti_group *moved = tutti_group_allocate(group, sizeof *moved);
    pthread_t thread;
    if (moved)
        *moved = *group;
    add_pending(group, 1);
    set_outcome(group, TUTTI_UNDECIDED);
    ncclResult_t result =
        moved ? tutti_thread_start(&thread, "tutti-split", carry_out_in_background, moved) : ncclSystemError;
    if (result) {
        add_pending(group, -1);
        tutti_group_discard(group, result, tutti_last_error());
        return result;
    }
    pthread_detach(thread);
    *group = (struct tutti_group){0};
    return ncclInProgress;
}

/* What is pending there may be waiting for these very calls. */
static ncclResult_t run_in_queue(struct tutti_group *group) {
    tuttiRequest_t request;
    ncclResult_t result = tutti_queue_submit(group, &request, NULL, NULL);
    return result ? result : tutti_request_wait(request);
}

ncclResult_t tutti_group_run(struct tutti_group *group) {
    if (group->operations && group->members->comm->queue.pending && !tutti_queue_find_obstacle(group))
        return run_in_queue(group);
    ncclResult_t result = tutti_group_pair_with_self(group);
    if (result)
        return result;
    bool in_background = group->splits || group->regroups, leaves_joins = false;
    for (const struct tutti_member *member = group->members; member; member = member->next) {
        in_background &= !member->comm->options.blocking || (member->is_new && member->awaited);
        leaves_joins |= member->is_new && !member->awaited;
    }
    if (in_background)
        return start_in_background(group);
    if ((result = carry_out(group, false)))
        acknowledge_failures(group);
    tutti_group_clear(group);
    return !result && leaves_joins ? ncclInProgress : result;
}
