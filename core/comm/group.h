/* A group holds the calls between ncclGroupStart and ncclGroupEnd: a batch of operations, the communicators that they
 * use, the children that are to be made, and tasks. The group owns their memory, and execution.h runs them. */
#ifndef TUTTI_COMM_GROUP_H
#define TUTTI_COMM_GROUP_H

#include "core/comm/comm.h"

/* A member is a communicator that the group uses, and holds a reference to. */
struct tutti_member {
    TAILQ_ENTRY(tutti_member) node;
    ncclComm_t comm;
    bool is_new; /* the group makes it */
    bool has_operations;
    bool has_calls;                    /* it has operations or tasks that are not a split's */
    bool awaited;                      /* the group does not end before it has joined */
    uint32_t first_sequence;           /* of its collectives here, or 0 */
    struct tutti_operations with_self; /* its messages to itself, linked by in_scheduler */
};

/* A task is the local part of a call that exchanges data through the group's operations. It is in memory from
 * tutti_group_allocate. */
struct tutti_group_task {
    TAILQ_ENTRY(tutti_group_task) node;
    ncclComm_t comm;
    bool acquires; /* it acquires the communicator itself, which is then not kept open for it */
    /* Is called once, in the order of adding, when the group's operations have ended or the group is discarded. That
     * may be on a background thread. *result is the group's result so far, and the task may report an error there. In
     * the background, that error ends the group's communicators. The communicator is open unless *result is an error.
     */
    void (*finish)(struct tutti_group_task *task, ncclResult_t *result);
};

struct tutti_group {
    struct tutti_batch batch;
    TAILQ_HEAD(, tutti_member) members; /* newest first */
    void *older_members;                /* a tsearch tree of all but the first, so that a group with one needs none */
    TAILQ_HEAD(tutti_children, tutti_child) children;
    TAILQ_HEAD(, tutti_group_task) tasks;
    TAILQ_HEAD(, tutti_allocation) allocations;
};

void tutti_group_init(struct tutti_group *group);
/* Initialises `to`, and leaves `from` empty. */
void tutti_group_move(struct tutti_group *to, struct tutti_group *from);
/* Returns memory, not cleared, that lasts until the group is cleared. Returns null after reporting a failure. */
void *tutti_group_allocate(struct tutti_group *group, size_t size);
/* Finds or adds the member for a communicator. Returns null after reporting a failure. */
struct tutti_member *tutti_group_enlist(struct tutti_group *group, ncclComm_t comm);
/* Adds a copy of the operation to the group. */
ncclResult_t tutti_group_add(struct tutti_group *group, ncclComm_t comm, const struct tutti_operation *operation);
/* The caller has set the task's `comm` and `finish`. After an error, `finish` is not called. */
ncclResult_t tutti_group_add_task(struct tutti_group *group, struct tutti_group_task *task);
/* Takes the group's result so far, and returns it as the tasks have left it. */
ncclResult_t tutti_group_finish_tasks(struct tutti_group *group, ncclResult_t result);
/* Merges each send of a rank to itself with the matching receive, into one copy. A failure discards the group. */
ncclResult_t tutti_group_pair_with_self(struct tutti_group *group);

/* The first fails the communicators that the group was to make. The second fails those that have operations in it. */
void tutti_group_fail_new_members(const struct tutti_group *group, ncclResult_t result, const char *reason);
void tutti_group_fail_old_members(const struct tutti_group *group, ncclResult_t result, const char *reason);
/* Marks the failures of the group's communicators as seen, because the program is about to get the group's error. */
void tutti_group_acknowledge_failures(const struct tutti_group *group);

/* These three leave the group empty. The first only frees its contents. The second also fails the new communicators
 * and, unless the result is ncclInvalidArgument, those that have operations. The third takes back the collectives'
 * sequence numbers, and returns the group's modelled time in microseconds. */
void tutti_group_clear(struct tutti_group *group);
void tutti_group_discard(struct tutti_group *group, ncclResult_t result, const char *reason);
double tutti_group_simulate(struct tutti_group *group);

#endif
