/* Makes communicators that have no parent, as ncclCommInitRank and ncclCommInitAll do. The first two functions add the
 * new communicators to a group, and start their joins. The program owns the handles. */
#ifndef TUTTI_COMM_INIT_H
#define TUTTI_COMM_INIT_H

#include "core/comm/group.h"

/* Makes one rank. `args` gives its number, the number of ranks and the number of ids. */
ncclResult_t tutti_init_rank(struct tutti_group *group, const struct tutti_options *options,
                             struct tutti_join_args args, const ncclUniqueId *ids, ncclComm_t *comm);
/* Makes all ranks in this process. If `devices` is null, rank i takes GPU i. */
ncclResult_t tutti_init_all(struct tutti_group *group, const struct tutti_options *options, int count,
                            const int *devices, ncclComm_t *comms);
/* A call that makes communicators ends with this, in place of tutti_group_leave. An error aborts and nulls them. */
ncclResult_t tutti_init_conclude(ncclResult_t result, ncclComm_t *comms, int count);

#endif
