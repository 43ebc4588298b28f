/* ncclCommSplit. Two all-gathers among the parent's ranks share first the colors and keys, and then the place at which
 * each color's first rank has started its root. They are operations on the parent; or if the parent has been revoked
 * and so has no connections, they go through its key-value store. */
#ifndef TUTTI_COMM_SPLIT_H
#define TUTTI_COMM_SPLIT_H

#include "core/comm/group.h"

/* Takes the split's two numbers in the parent's order of calls, and returns the first. */
uint32_t tutti_split_number(ncclComm_t parent);
/* Creates *child, unless the color is NCCL_SPLIT_NOCOLOR. */
ncclResult_t tutti_split_add(struct tutti_group *group, ncclComm_t parent, uint32_t number, int color, int key,
                             const struct tutti_options *options, ncclComm_t *child);

#endif
