#include "core/comm/batch.h"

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

void *tutti_batch_allocate(struct tutti_batch *batch, size_t size) {
    struct tutti_allocation *allocation = size <= PTRDIFF_MAX ? malloc(sizeof *allocation + size) : NULL;
    if (!allocation) {
        tutti_report("out of memory for %zu bytes to hold a call", size);
        return NULL;
    }
    allocation->next = batch->allocations;
    batch->allocations = allocation;
    return allocation->bytes;
}

static int compare_members(const void *first, const void *second) {
    uintptr_t a = (uintptr_t)((const struct tutti_member *)first)->comm,
              b = (uintptr_t)((const struct tutti_member *)second)->comm;
    return (a > b) - (a < b);
}

struct tutti_member *tutti_batch_enlist(struct tutti_batch *batch, ncclComm_t comm) {
    struct tutti_member *newest = batch->members;
    if (newest && newest->comm == comm)
        return newest;
    const struct tutti_member fresh = {.next = newest, .comm = comm};
    struct tutti_member **node = newest ? tfind(&fresh, &batch->older_members, compare_members) : NULL;
    if (node)
        return *node;
    struct tutti_member *member = tutti_batch_allocate(batch, sizeof *member);
    if (!member)
        return NULL;
    if (newest && !tsearch(newest, &batch->older_members, compare_members)) {
        tutti_report("out of memory for the communicators of a group");
        return NULL;
    }
    *member = fresh;
    batch->members = member;
    comm->references++;
    return member;
}

ncclResult_t tutti_batch_add(struct tutti_batch *batch, ncclComm_t comm, const struct tutti_operation *operation) {
    struct tutti_member *member = tutti_batch_enlist(batch, comm);
    struct tutti_operation *copy = member ? tutti_batch_allocate(batch, sizeof *copy) : NULL;
    if (!copy)
        return ncclSystemError;
    if (member->is_new)
        return TUTTI_FAIL(ncclInvalidArgument, "a communicator cannot be used in the group that makes it");
    member->has_operations = true;
    if (!member->first_sequence)
        member->first_sequence = operation->sequence;
    *copy = *operation;
    copy->executor = &comm->executor;
    *(batch->operations ? &batch->last_operation->next : &batch->operations) = copy;
    batch->last_operation = copy;
    if (tutti_is_with_self(copy, comm->rank)) {
        *(member->with_self ? &member->last_with_self->next_with_self : &member->with_self) = copy;
        member->last_with_self = copy;
    }
    return ncclSuccess;
}

static void keep(void *member) {
}

void tutti_batch_clear(struct tutti_batch *batch) {
    tdestroy(batch->older_members, keep);
    for (const struct tutti_member *member = batch->members; member; member = member->next)
        tutti_comm_release(member->comm);
    for (struct tutti_allocation *next; batch->allocations; batch->allocations = next) {
        next = batch->allocations->next;
        free(batch->allocations);
    }
    *batch = (struct tutti_batch){0};
}

static void fail_new_members(const struct tutti_batch *batch, ncclResult_t result, const char *reason) {
    for (const struct tutti_member *member = batch->members; member; member = member->next)
        if (member->is_new)
            tutti_health_fail(&member->comm->health, result, "the group that was to make the communicator failed: %s",
                              reason);
}

/* Peers would wait for operations that will never run. */
static void fail_old_members(const struct tutti_batch *batch, ncclResult_t result, const char *reason) {
    for (const struct tutti_member *member = batch->members; member; member = member->next)
        if (member->has_operations)
            tutti_health_fail(&member->comm->health, result, "a group was cut short before it ran: %s", reason);
}

/* The caller is about to be given the group's error, which is that of all its communicators that have failed. */
static void acknowledge_failures(const struct tutti_batch *batch) {
    for (const struct tutti_member *member = batch->members; member; member = member->next)
        if (member->has_operations && tutti_health_result(&member->comm->health))
            tutti_health_acknowledge(&member->comm->health);
}

void tutti_batch_discard(struct tutti_batch *batch, ncclResult_t result, const char *reason) {
    if (result != ncclInvalidArgument) {
        fail_old_members(batch, result, reason);
        acknowledge_failures(batch);
    }
    fail_new_members(batch, result, reason);
    tutti_batch_clear(batch);
}

ncclResult_t tutti_batch_pair_with_self(struct tutti_batch *batch) {
    ncclResult_t result = ncclSuccess;
    for (const struct tutti_member *member = batch->members; member && !result; member = member->next)
        result = tutti_pair_with_self(member->with_self);
    if (result)
        tutti_batch_discard(batch, result, tutti_last_error());
    return result;
}

double tutti_batch_simulate(struct tutti_batch *batch) {
    double time = 0;
    for (const struct tutti_operation *operation = batch->operations; operation; operation = operation->next) {
        const struct tutti_plan_cache *plans = &operation->executor->plans;
        const struct tutti_call *call = &operation->call;
        struct tutti_topology topology = plans->topology;
        topology.on_gpu = operation->on_gpu;
        time += tutti_plan_cost(call, &topology, tutti_plan_choose(call, &topology, &plans->policy));
    }
    for (const struct tutti_member *member = batch->members; member; member = member->next)
        if (member->first_sequence)
            member->comm->sequence = member->first_sequence - 1;
    tutti_batch_discard(batch, ncclInvalidArgument, "it was only simulated");
    return time;
}

static ncclResult_t run_operations(const struct tutti_batch *batch) {
    ncclResult_t result = ncclSuccess;
    const struct tutti_member *unclaimed = batch->members;
    for (const struct tutti_member *member = batch->members; member; member = member->next)
        if (member->has_operations)
            tutti_queue_drain(&member->comm->queue);
    while (unclaimed && (!unclaimed->has_operations || !(result = tutti_comm_claim(unclaimed->comm))))
        unclaimed = unclaimed->next;
    if (!result)
        result = tutti_run_with_gpus(batch->operations);
    else if (tutti_health_result(&unclaimed->comm->health))
        fail_old_members(batch, result, tutti_last_error());
    for (const struct tutti_member *member = batch->members; member != unclaimed; member = member->next)
        if (member->has_operations)
            tutti_comm_unclaim(member->comm);
    return result;
}

/* Ends at the first failure, since the rest may be waiting for the rank that failed. A rank that dies before it has
 * checked in with a child is missed only by the parent. But a parent may also be aborted by a rank that has done its
 * part, so the children get a moment to finish. */
static ncclResult_t await_joins(const struct tutti_batch *batch) {
    struct tutti_backoff backoff = {0};
    for (int64_t deadline = TUTTI_NEVER;; tutti_backoff_wait(&backoff, true)) {
        struct tutti_health *failed_parent = NULL, *failed_child = NULL;
        bool waiting = false;
        tutti_regroups_watch(batch->regroups);
        tutti_splits_watch(batch->splits);
        for (const struct tutti_member *member = batch->members; member; member = member->next) {
            bool failed = tutti_health_result(&member->comm->health), joined = member->comm->watcher.joined;
            if (member->awaited && failed && !joined && !failed_child)
                failed_child = &member->comm->health;
            if (member->has_operations && batch->splits && failed)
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
static ncclResult_t carry_out(const struct tutti_batch *batch, bool in_background) {
    ncclResult_t result = run_operations(batch);
    if (result && in_background)
        fail_old_members(batch, result, tutti_last_error());
    tutti_splits_finish(batch->splits, !result);
    if (!result)
        result = tutti_regroups_join(batch->regroups);
    if (!result)
        result = await_joins(batch);
    result = tutti_commits_run(batch->commits, result);
    for (const struct tutti_member *member = batch->members; member && result && batch->splits; member = member->next)
        member->comm->left_peers_waiting = true;
    if (result)
        fail_new_members(batch, result, tutti_last_error());
    return result;
}

static void add_pending(const struct tutti_batch *batch, int change) {
    tutti_lock(TUTTI_LOCK_PENDING);
    for (const struct tutti_member *member = batch->members; member; member = member->next)
        member->comm->pending += change;
    tutti_unlock(TUTTI_LOCK_PENDING);
}

static void set_outcome(const struct tutti_batch *batch, enum tutti_outcome outcome) {
    for (const struct tutti_commit *commit = batch->commits; commit; commit = commit->next)
        commit->child->outcome = outcome;
}

static void *carry_out_in_background(void *argument) {
    struct tutti_batch batch = *(struct tutti_batch *)argument;
    if (!carry_out(&batch, true))
        set_outcome(&batch, TUTTI_COMMITTED);
    add_pending(&batch, -1);
    tutti_batch_clear(&batch);
    return NULL;
}

static ncclResult_t start_in_background(struct tutti_batch *batch) {
    struct tutti_batch *moved = tutti_batch_allocate(batch, sizeof *moved);
    pthread_t thread;
    if (moved)
        *moved = *batch;
    add_pending(batch, 1);
    set_outcome(batch, TUTTI_UNDECIDED);
    ncclResult_t result =
        moved ? tutti_thread_start(&thread, "tutti-split", carry_out_in_background, moved) : ncclSystemError;
    if (result) {
        add_pending(batch, -1);
        tutti_batch_discard(batch, result, tutti_last_error());
        return result;
    }
    pthread_detach(thread);
    *batch = (struct tutti_batch){0};
    return ncclInProgress;
}

/* What is pending there may be waiting for these very calls. */
static ncclResult_t run_in_queue(struct tutti_batch *batch) {
    tuttiRequest_t request;
    ncclResult_t result = tutti_queue_submit(batch, &request, NULL, NULL);
    return result ? result : tutti_request_wait(request);
}

ncclResult_t tutti_batch_run(struct tutti_batch *batch) {
    if (batch->operations && batch->members->comm->queue.pending && !tutti_queue_find_obstacle(batch))
        return run_in_queue(batch);
    ncclResult_t result = tutti_batch_pair_with_self(batch);
    if (result)
        return result;
    bool in_background = batch->splits || batch->regroups, leaves_joins = false;
    for (const struct tutti_member *member = batch->members; member; member = member->next) {
        in_background &= !member->comm->options.blocking || (member->is_new && member->awaited);
        leaves_joins |= member->is_new && !member->awaited;
    }
    if (in_background)
        return start_in_background(batch);
    if ((result = carry_out(batch, false)))
        acknowledge_failures(batch);
    tutti_batch_clear(batch);
    return !result && leaves_joins ? ncclInProgress : result;
}
