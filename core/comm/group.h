/* The calls of one group, and running them: first the operations, then the splits and regroupings, then the wait for
 * new communicators. Start from zeros. */
#ifndef TUTTI_COMM_GROUP_H
#define TUTTI_COMM_GROUP_H

#include "core/comm/comm.h"

/* A communicator that the group holds a reference to. */
struct tutti_member {
    struct tutti_member *next;
    ncclComm_t comm;
    bool is_new; /* the group makes it */
    bool has_operations;
    bool awaited;                                       /* the group does not end before it has joined */
    uint32_t first_sequence;                            /* of its collectives here, or 0 */
    struct tutti_operation *with_self, *last_with_self; /* its messages to itself */
};

struct tutti_group {
    struct tutti_operation *operations, *last_operation;
    struct tutti_member *members;
    void *older_members; /* a tsearch tree of all but the first, so that a group with one needs none */
    struct tutti_split *splits;
    struct tutti_regroup *regroups;
    struct tutti_commit *commits;
    struct tutti_allocation *allocations;
};

/* Memory, not cleared, that lasts as long as the group. These two report their failure, and give null. */
void *tutti_group_allocate(struct tutti_group *group, size_t size);
struct tutti_member *tutti_group_enlist(struct tutti_group *group, ncclComm_t comm);
/* Keeps a copy of the operation. */
ncclResult_t tutti_group_add(struct tutti_group *group, ncclComm_t comm, const struct tutti_operation *operation);

/* Comes before its operations run. If it refuses, the group is discarded. */
ncclResult_t tutti_group_pair_with_self(struct tutti_group *group);

/* These leave the group empty. The first gives ncclInProgress if non-blocking communicators still have work. The
 * second fails the communicators that the group was to make; and the others too, unless only an argument was bad. */
ncclResult_t tutti_group_run(struct tutti_group *group);
void tutti_group_discard(struct tutti_group *group, ncclResult_t result, const char *reason);
/* Only frees. */
void tutti_group_clear(struct tutti_group *group);
/* Takes back the collectives' numbers, discards the group, and gives its modelled time in microseconds. */
double tutti_group_simulate(struct tutti_group *group);

#endif
