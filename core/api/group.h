/* The calling thread's group. */
#ifndef TUTTI_API_GROUP_H
#define TUTTI_API_GROUP_H

#include "core/comm/group.h"

/* A call that needs a group goes between these two, which make it a group of its own unless one is open. The second
 * takes the call's result so far, and gives what the call returns. */
struct tutti_group *tutti_group_enter(void);
ncclResult_t tutti_group_leave(ncclResult_t result);

/* Runs an operation now, or queues it. If `verdict` is an error, that is returned, and an open group will not run. */
ncclResult_t tutti_group_submit(ncclComm_t comm, struct tutti_operation *operation, ncclResult_t verdict);

#endif
