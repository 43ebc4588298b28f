/* Suspends a communicator, or resumes it. The back ends take the steps of enum tutti_suspend_step, and the ranks meet
 * between them in small all-gathers on the host, which also tell each rank whether the others succeeded. */
#ifndef TUTTI_COMM_SUSPEND_H
#define TUTTI_COMM_SUSPEND_H

#include "core/comm/group.h"

/* Adds ncclCommSuspend or ncclCommResume to the group. */
ncclResult_t tutti_suspension_add(struct tutti_group *group, ncclComm_t comm, bool suspends);

#endif
