/* A child is a communicator that a group makes from the ranks of a parent: by a split, a shrink or a grow. Each of
 * those brings a table of steps, and the group runs the steps without knowing which of them it has. */
#ifndef TUTTI_COMM_CHILD_H
#define TUTTI_COMM_CHILD_H

#include "core/comm/group.h"

enum { TUTTI_CHILD_STEPS = 8 };

struct tutti_child_table {
    const char *function; /* for messages */
    bool is_in_band;      /* it uses the parent's connections. Otherwise its steps run with the parent kept open. */
    /* Runs after the group's operations, for each step from 0 on, and in one of them calls tutti_child_join. A thread
     * may hold several of the ranks, so the group takes each step for all its children before it takes the next. */
    ncclResult_t (*take_step)(struct tutti_child *child, int step);
    /* Runs often while the child joins and has no peer infos. It fails a join that can no longer end. */
    void (*watch)(struct tutti_child *child);
    /* May be null. Runs last, with the parent kept open. It gets the result so far, and may wait for the other ranks.
     */
    ncclResult_t (*commit)(struct tutti_child *child, ncclResult_t result);
};

/* The start of a split's, a shrink's or a grow's own struct. */
struct tutti_child {
    TAILQ_ENTRY(tutti_child) node;
    const struct tutti_child_table *table;
    ncclComm_t parent, comm; /* the second is null on a rank that a split gives no color */
    bool *members;           /* by the parent's ranks: those that are in the child */
    int leader;              /* the parent's rank that knows where the root is */
    struct tutti_address address;
    struct tutti_rendezvous rendezvous;
    struct tutti_join_args args;
    int64_t loss_seen_at;
    /* For the commit. */
    pthread_t thread;
    bool has_thread;
    ncclResult_t result;
    char reason[TUTTI_MESSAGE_BYTES];
};

/* Adds a child of `size` bytes, with all the parent's ranks as members. It reports a failure, and returns null. */
void *tutti_child_add(struct tutti_group *group, const struct tutti_child_table *table, size_t size, ncclComm_t parent,
                      ncclComm_t comm);
/* For the leader. Starts the root, and sets child->rendezvous. */
ncclResult_t tutti_child_start_root(struct tutti_child *child);
/* Starts the join at child->rendezvous, with the rank and the size in child->args. */
ncclResult_t tutti_child_join(struct tutti_child *child);
/* A `watch`: fails the child once the parent has lost one of its members. */
void tutti_child_watch_members(struct tutti_child *child);

/* Takes all steps of a group's children, waits for its new communicators to join, and commits. `result` is that of the
 * group's operations. */
ncclResult_t tutti_children_make(const struct tutti_group *group, ncclResult_t result);

#endif
