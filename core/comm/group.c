#include "core/comm/group.h"

#include "core/comm/child.h"
#include "core/comm/profiling.h"
#include "core/sched/scheduler.h"

#include <search.h>

struct tutti_allocation {
    TAILQ_ENTRY(tutti_allocation) node;
    max_align_t bytes[];
};

void tutti_group_init(struct tutti_group *group) {
    *group = (struct tutti_group){.batch.operations = TAILQ_HEAD_INITIALIZER(group->batch.operations),
                                  .members = TAILQ_HEAD_INITIALIZER(group->members),
                                  .children = TAILQ_HEAD_INITIALIZER(group->children),
                                  .tasks = TAILQ_HEAD_INITIALIZER(group->tasks),
                                  .allocations = TAILQ_HEAD_INITIALIZER(group->allocations)};
}

void tutti_group_move(struct tutti_group *to, struct tutti_group *from) {
    if (from->batch.profile.profiler)
        tutti_profile_leave_group(&from->batch);
    tutti_group_init(to);
    tutti_batch_move(&to->batch, &from->batch);
    TAILQ_CONCAT(&to->members, &from->members, node);
    TAILQ_CONCAT(&to->children, &from->children, node);
    TAILQ_CONCAT(&to->tasks, &from->tasks, node);
    TAILQ_CONCAT(&to->allocations, &from->allocations, node);
    to->older_members = from->older_members;
    from->older_members = NULL;
}

void *tutti_group_allocate(struct tutti_group *group, size_t size) {
    struct tutti_allocation *allocation = size <= PTRDIFF_MAX ? malloc(sizeof *allocation + size) : NULL;
    if (!allocation) {
        tutti_report("out of memory for %zu bytes to hold a call", size);
        return NULL;
    }
    TAILQ_INSERT_HEAD(&group->allocations, allocation, node);
    return allocation->bytes;
}

static int compare_members(const void *first, const void *second) {
    uintptr_t a = (uintptr_t)((const struct tutti_member *)first)->comm,
              b = (uintptr_t)((const struct tutti_member *)second)->comm;
    return (a > b) - (a < b);
}

struct tutti_member *tutti_group_enlist(struct tutti_group *group, ncclComm_t comm) {
    struct tutti_member *newest = TAILQ_FIRST(&group->members);
    if (newest && newest->comm == comm)
        return newest;
    struct tutti_member **node =
        newest ? tfind(&(struct tutti_member){.comm = comm}, &group->older_members, compare_members) : NULL;
    if (node)
        return *node;
    struct tutti_member *member = tutti_group_allocate(group, sizeof *member);
    if (!member)
        return NULL;
    if (newest && !tsearch(newest, &group->older_members, compare_members)) {
        tutti_report("out of memory for the communicators of a group");
        return NULL;
    }
    *member = (struct tutti_member){.comm = comm, .with_self = TAILQ_HEAD_INITIALIZER(member->with_self)};
    TAILQ_INSERT_HEAD(&group->members, member, node);
    comm->references++;
    return member;
}

static ncclResult_t use_member(struct tutti_member *member, bool is_for_split) {
    if (member->is_new)
        return TUTTI_FAIL(ncclInvalidArgument, "a communicator cannot be used in the group that makes it");
    member->has_operations = true;
    member->has_calls |= !is_for_split;
    return ncclSuccess;
}

ncclResult_t tutti_group_add(struct tutti_group *group, ncclComm_t comm, const struct tutti_operation *operation) {
    struct tutti_member *member = tutti_group_enlist(group, comm);
    struct tutti_operation *copy = member ? tutti_group_allocate(group, sizeof *copy) : NULL;
    ncclResult_t result = copy ? use_member(member, operation->call.op == TUTTI_SPLIT_MARK) : ncclSystemError;
    if (result)
        return result;
    if (!member->first_sequence && tutti_is_collective(operation))
        member->first_sequence = operation->sequence;
    *copy = *operation;
    TAILQ_INSERT_TAIL(&group->batch.operations, copy, in_batch);
    if (tutti_is_with_self(copy, comm->rank))
        TAILQ_INSERT_TAIL(&member->with_self, copy, in_scheduler);
    return comm->context.profiler ? tutti_group_profile_call(group, comm, copy) : ncclSuccess;
}

ncclResult_t tutti_group_add_task(struct tutti_group *group, struct tutti_group_task *task) {
    struct tutti_member *member = tutti_group_enlist(group, task->comm);
    ncclResult_t result = member ? use_member(member, false) : ncclSystemError;
    if (!result)
        TAILQ_INSERT_TAIL(&group->tasks, task, node);
    return result;
}

ncclResult_t tutti_group_finish_tasks(struct tutti_group *group, ncclResult_t result) {
    for (struct tutti_group_task *task; (task = TUTTI_POP(&group->tasks, node));) {
        ncclComm_t comm = task->comm;
        const bool is_open = !task->acquires && tutti_comm_try_keep_open(comm);
        if (!is_open && !task->acquires && !result)
            result = TUTTI_FAIL(ncclRemoteError, "another thread has aborted the communicator");
        ncclResult_t outcome = result;
        task->finish(task, &outcome);
        result = result ? result : outcome;
        if (is_open)
            tutti_comm_allow_close(comm);
    }
    return result;
}

/* The earlier operation of a pair carries out the copy. Only a message with a tag has a `sequence` yet. */
static ncclResult_t pair_with_self(const struct tutti_operations *messages) {
    /* The search for an unpaired plain receive starts at the first of these, and that for a send at the second. */
    struct tutti_operation *unpaired[2] = {TAILQ_FIRST(messages), TAILQ_FIRST(messages)};
    TUTTI_FOR_EACH (first, messages, in_scheduler) {
        if (first->finished)
            continue;
        struct tutti_operation *second = first->sequence ? first : unpaired[!first->sends];
        while (second && (second->sends == first->sends || second->sequence != first->sequence || second->finished))
            second = TAILQ_NEXT(second, in_scheduler);
        if (!second && first->sequence)
            return TUTTI_FAIL(ncclInvalidUsage,
                              "this rank %s itself with tag %u, which needs the matching %s in the same group",
                              first->sends ? "sends to" : "receives from", first->sequence - 1,
                              first->sends ? "tuttiRecvTagged" : "tuttiSendTagged");
        if (!second)
            return TUTTI_FAIL(ncclInvalidUsage, "this rank %s itself, which needs the matching %s in the same group",
                              first->sends ? "sends to" : "receives from", first->sends ? "ncclRecv" : "ncclSend");
        struct tutti_signature one = tutti_operation_entry(first, 0, false).signature,
                               other = tutti_operation_entry(second, 0, false).signature;
        if (!tutti_calls_match(&one, &other))
            return TUTTI_FAIL(ncclInvalidUsage, "this rank's send to itself and its receive differ: %s and %s",
                              tutti_signature_describe(&one).text, tutti_signature_describe(&other).text);
        first->input = (first->sends ? first : second)->input;
        first->output = (first->sends ? second : first)->output;
        second->finished = true;
        if (first->sequence)
            continue;
        unpaired[first->sends] = TAILQ_NEXT(first, in_scheduler);
        unpaired[second->sends] = TAILQ_NEXT(second, in_scheduler);
    }
    return ncclSuccess;
}

ncclResult_t tutti_group_pair_with_self(struct tutti_group *group) {
    ncclResult_t result = ncclSuccess;
    TUTTI_FOR_EACH (member, &group->members, node)
        result = result ? result : pair_with_self(&member->with_self);
    if (result)
        tutti_group_discard(group, result, tutti_last_error());
    return result;
}

void tutti_group_fail_new_members(const struct tutti_group *group, ncclResult_t result, const char *reason) {
    TUTTI_FOR_EACH (member, &group->members, node)
        if (member->is_new)
            tutti_health_fail(&member->comm->health, result, "the group that was to make the communicator failed: %s",
                              reason);
}

void tutti_group_fail_old_members(const struct tutti_group *group, ncclResult_t result, const char *reason) {
    TUTTI_FOR_EACH (member, &group->members, node)
        if (member->has_operations)
            tutti_health_fail(&member->comm->health, result, "a group was cut short before it ran: %s", reason);
}

void tutti_group_acknowledge_failures(const struct tutti_group *group) {
    TUTTI_FOR_EACH (member, &group->members, node)
        if (member->has_operations && tutti_health_result(&member->comm->health))
            tutti_health_acknowledge(&member->comm->health);
}

static void keep(void *member) {
}

void tutti_group_clear(struct tutti_group *group) {
    if (group->batch.profile.profiler)
        tutti_profile_leave_group(&group->batch);
    tdestroy(group->older_members, keep);
    TUTTI_FOR_EACH (member, &group->members, node)
        tutti_comm_unref(member->comm);
    TUTTI_FREE_ALL(&group->allocations, node);
    tutti_group_init(group);
}

void tutti_group_discard(struct tutti_group *group, ncclResult_t result, const char *reason) {
    if (result != ncclInvalidArgument) {
        tutti_group_fail_old_members(group, result, reason);
        tutti_group_acknowledge_failures(group);
    }
    tutti_group_fail_new_members(group, result, reason);
    tutti_group_finish_tasks(group, result);
    tutti_group_clear(group);
}

double tutti_group_simulate(struct tutti_group *group) {
    double time = 0;
    TUTTI_FOR_EACH (operation, &group->batch.operations, in_batch) {
        const struct tutti_plan_cache *plans = &operation->backend->plans;
        if (!tutti_is_one_sided(operation->call.collective))
            time += tutti_plan_cost(&operation->call, &plans->topology,
                                    tutti_plan_choose(&operation->call, &plans->topology, &plans->policy));
    }
    TUTTI_FOR_EACH (member, &group->members, node)
        if (member->first_sequence)
            member->comm->sequence = member->first_sequence - 1;
    tutti_group_discard(group, ncclInvalidArgument, "it was only simulated");
    return time;
}
