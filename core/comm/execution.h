/* Carries out a group that has ended, or a single call. If all its communicators are non-blocking, the calling thread
 * does only what needs no long wait. A background thread does the rest, and the result is ncclInProgress. */
#ifndef TUTTI_COMM_EXECUTION_H
#define TUTTI_COMM_EXECUTION_H

#include "core/comm/group.h"

/* Leaves the group empty. */
ncclResult_t tutti_execute_group(struct tutti_group *group);
/* Runs a call that is in no group. The caller has acquired the non-blocking communicator, and this releases it. */
ncclResult_t tutti_execute_without_blocking(ncclComm_t comm, const struct tutti_operation *operation);

#endif
