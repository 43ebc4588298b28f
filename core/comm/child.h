/* A child is a communicator that a split, a shrink or a grow makes from the ranks of a parent. Each of the three brings
 * a table of steps, which the end of the group runs. The group owns the struct tutti_child. */
#ifndef TUTTI_COMM_CHILD_H
#define TUTTI_COMM_CHILD_H

#include "core/comm/group.h"

enum { TUTTI_CHILD_STEPS = 6 };

struct tutti_child_table {
    const char *function; /* for messages */
    bool is_in_band;      /* it uses the parent's connections; otherwise the steps keep the parent open */
    /* Runs once for each step, after the group's operations. One of the steps calls tutti_child_join. A thread may hold
     * several of the ranks, so the group takes each step for all its children before it takes the next. */
    ncclResult_t (*take_step)(struct tutti_child *child, int step);
    /* Is polled until the child has its peer infos. It fails the child if the join can no longer finish. */
    void (*watch)(struct tutti_child *child);
    /* Runs last, unless it is null. It gets the result so far and an open parent, and may wait for the other ranks. */
    ncclResult_t (*commit)(struct tutti_child *child, ncclResult_t result);
};

/* This is the first member of a split's, a shrink's or a grow's own struct. */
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
    /* The rest is for the commit. */
    pthread_t thread;
    bool has_thread, allows_minority; /* the second is TUTTI_SHRINK_MINORITY */
    ncclResult_t result;
    char reason[TUTTI_MESSAGE_BYTES];
};

/* Creates a child's communicator. Unless it has a name of its own, messages call it by `origin` and the parent's. */
ncclResult_t tutti_child_create(ncclComm_t parent, const struct tutti_options *options, uint64_t id, const char *origin,
                                ncclComm_t *created);
/* Adds a child of `size` bytes, with all the parent's ranks as members. Returns null after reporting a failure. */
void *tutti_child_add(struct tutti_group *group, const struct tutti_child_table *table, size_t size, ncclComm_t parent,
                      ncclComm_t comm);
/* Starts the child's bootstrap root, and sets child->rendezvous. Only the leader calls it. */
ncclResult_t tutti_child_start_root(struct tutti_child *child);
/* Starts the join at child->rendezvous, with the rank and the size in child->args. */
ncclResult_t tutti_child_join(struct tutti_child *child);
/* Names one of the parent's ranks, even if another thread is ending the parent. */
struct tutti_rank_name tutti_child_name_member(const struct tutti_child *child, int rank);
/* Fails the child once the parent has lost one of the child's members. It can serve as a table's `watch`. */
void tutti_child_watch_members(struct tutti_child *child);

/* Takes all steps of a group's children, waits for the group's new communicators to join, and commits the children.
 * `result` is the result of the group's operations. */
ncclResult_t tutti_children_make(const struct tutti_group *group, ncclResult_t result);

/* ---- split.c ---- */

/* Takes the parent's next two sequence numbers for the all-gathers, and returns the first. */
uint32_t tutti_split_number(ncclComm_t parent);
/* Creates *child, unless the color is NCCL_SPLIT_NOCOLOR. */
ncclResult_t tutti_split_add(struct tutti_group *group, ncclComm_t parent, uint32_t number, int color, int key,
                             const struct tutti_options *options, ncclComm_t *child);

#endif
