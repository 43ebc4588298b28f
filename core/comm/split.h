/* ncclCommSplit. Two all-gathers on the parent share first the colors and keys, and then where each color's first rank
 * holds its rendezvous. */
#ifndef TUTTI_COMM_SPLIT_H
#define TUTTI_COMM_SPLIT_H

#include "core/comm/group.h"

struct tutti_color_key {
    int color, key;
};

/* Sets the launch's rank and size. Gives the parent's rank that becomes the child's rank 0. */
int tutti_split_place(const struct tutti_color_key *color_keys, int nranks, int rank, struct tutti_join_args *args);

/* `sequence` and the next number are the split's. The child is null for a rank that takes part in no color. */
ncclResult_t tutti_split_add(struct tutti_group *group, ncclComm_t parent, uint32_t sequence, int color, int key,
                             ncclComm_t child);
/* Launches the children if the group's operations have run. Failures go to their health. */
void tutti_splits_finish(struct tutti_split *splits, bool gathered);

/* While the children join: fails a parent that has lost a rank which its child still waits for. */
void tutti_splits_watch(struct tutti_split *splits);

#endif
