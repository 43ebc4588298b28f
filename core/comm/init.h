/* Makes communicators that have no parent. The first two functions add them to a group, and start their joins. */
#ifndef TUTTI_COMM_INIT_H
#define TUTTI_COMM_INIT_H

#include "core/comm/group.h"

/* `args` has the rank, the size and the number of ids. */
ncclResult_t tutti_init_rank(struct tutti_group *group, const struct tutti_options *options,
                             struct tutti_join_args args, const ncclUniqueId *ids, ncclComm_t *comm);
/* All ranks are in this process. Without `devices`, each rank takes the GPU of its own number. */
ncclResult_t tutti_init_all(struct tutti_group *group, const struct tutti_options *options, int count,
                            const int *devices, ncclComm_t *comms);
/* Takes the place of tutti_group_leave for any call that has made communicators in the group. */
ncclResult_t tutti_init_conclude(ncclResult_t result, ncclComm_t *comms, int count);

#endif
