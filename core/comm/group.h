/* A group holds the calls between ncclGroupStart and ncclGroupEnd: a batch of operations, the communicators that they
 * name, and the children that are to be made. This file only keeps them. submit.h runs them. */
#ifndef TUTTI_COMM_GROUP_H
#define TUTTI_COMM_GROUP_H

#include "core/comm/comm.h"

/* A communicator that the group holds a reference to. */
struct tutti_member {
    TAILQ_ENTRY(tutti_member) node;
    ncclComm_t comm;
    bool is_new; /* the group makes it */
    bool has_operations;
    bool awaited;                      /* the group does not end before it has joined */
    uint32_t first_sequence;           /* of its collectives here, or 0 */
    struct tutti_operations with_self; /* its messages to itself, linked by in_scheduler */
};

struct tutti_group {
    struct tutti_batch batch;
    TAILQ_HEAD(, tutti_member) members; /* newest first */
    void *older_members;                /* a tsearch tree of all but the first, so that a group with one needs none */
    TAILQ_HEAD(tutti_children, tutti_child) children;
    TAILQ_HEAD(, tutti_allocation) allocations;
};

void tutti_group_init(struct tutti_group *group);
/* Initialises `to`, and leaves `from` empty. */
void tutti_group_move(struct tutti_group *to, struct tutti_group *from);
/* The first gives memory, not cleared, that lasts as long as the group's calls. Both report a failure and return null.
 */
void *tutti_group_allocate(struct tutti_group *group, size_t size);
struct tutti_member *tutti_group_enlist(struct tutti_group *group, ncclComm_t comm);
/* Keeps a copy of the operation. */
ncclResult_t tutti_group_add(struct tutti_group *group, ncclComm_t comm, const struct tutti_operation *operation);
/* Merges each send of a rank to itself with its receive, into one copy. If it cannot, it discards the group. */
ncclResult_t tutti_group_pair_with_self(struct tutti_group *group);

/* These fail the communicators that the group was to make; and those whose operations will not run. */
void tutti_group_fail_new_members(const struct tutti_group *group, ncclResult_t result, const char *reason);
void tutti_group_fail_old_members(const struct tutti_group *group, ncclResult_t result, const char *reason);
/* The caller is about to be given the group's error, which counts for all its communicators that have failed. */
void tutti_group_acknowledge_failures(const struct tutti_group *group);

/* These three leave the group empty. The first only frees. The second also fails the new communicators, and the others
 * too unless only an argument was bad. The third takes back the collectives' numbers, and returns the modelled
 * microseconds. */
void tutti_group_clear(struct tutti_group *group);
void tutti_group_discard(struct tutti_group *group, ncclResult_t result, const char *reason);
double tutti_group_simulate(struct tutti_group *group);

#endif
