/* What other calls need of those that make communicators. */
#ifndef TUTTI_API_INIT_H
#define TUTTI_API_INIT_H

#include "core/comm/comm.h"

ncclResult_t tutti_init_rank(const char *function, ncclComm_t *comm, struct tutti_join_args args,
                             const ncclUniqueId *ids, const char *ids_name, const ncclConfig_t *config);
/* Leaves the group, for a call that has made communicators in it. */
ncclResult_t tutti_init_conclude(ncclResult_t result, ncclComm_t *comms, int count);

/* A communicator of one rank, on the current GPU if there is one. */
ncclResult_t tutti_init_alone(ncclComm_t *comm, const struct tutti_options *options);

#endif
