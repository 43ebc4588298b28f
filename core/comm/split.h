/* This implements ncclCommSplit with two all-gathers among the parent's ranks. The first shares the colors and keys.
 * The second shares the contact of the bootstrap root that each color's first rank has started. Both are ordinary
 * operations on the parent, unless it has been revoked. It then has no connections, so they go through its KVS. */
#ifndef TUTTI_COMM_SPLIT_H
#define TUTTI_COMM_SPLIT_H

#include "core/comm/group.h"

/* Takes the parent's next two sequence numbers for the all-gathers, and returns the first. */
uint32_t tutti_split_number(ncclComm_t parent);
/* Creates *child, unless the color is NCCL_SPLIT_NOCOLOR. */
ncclResult_t tutti_split_add(struct tutti_group *group, ncclComm_t parent, uint32_t number, int color, int key,
                             const struct tutti_options *options, ncclComm_t *child);

#endif
