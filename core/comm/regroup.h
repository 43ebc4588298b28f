/* Making a communicator from the ranks of another, without its connections: a shrink, a grow, or the split of one that
 * has been revoked. One rank starts a root and posts where that is, and the others fetch it. */
#ifndef TUTTI_COMM_REGROUP_H
#define TUTTI_COMM_REGROUP_H

#include "core/comm/group.h"

/* The caller holds the parent. A shrink makes its own child. A split has none for a rank with no color. */
ncclResult_t tutti_regroup_add_shrink(struct tutti_group *group, ncclComm_t parent, const bool *excluded,
                                      bool allows_minority, const struct tutti_options *options, ncclComm_t *child);
ncclResult_t tutti_regroup_add_split(struct tutti_group *group, ncclComm_t parent, int color, int key,
                                     ncclComm_t child);
/* `rendezvous` is null on the ranks that were given no id. */
ncclResult_t tutti_regroup_add_grow(struct tutti_group *group, ncclComm_t parent, int nranks,
                                    const struct tutti_rendezvous *rendezvous, ncclComm_t child);
/* The id of the communicator that the parent's next grow makes. */
uint64_t tutti_regroup_name_growth(ncclComm_t parent);
/* Starts the root for that grow, unless it is running. */
ncclResult_t tutti_regroup_invite(ncclComm_t parent, struct tutti_rendezvous *rendezvous);

/* Launches the children. */
ncclResult_t tutti_regroups_join(struct tutti_regroup *regroups);
/* While the children join: fails one that has long been waiting for a rank that its parent has lost, or for one that
 * has another list of ranks to exclude. */
void tutti_regroups_watch(struct tutti_regroup *regroups);

#endif
