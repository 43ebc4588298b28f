/* Takes calls from the API, chooses their back end, and hands them to the scheduler: at once, or at the end of the
 * calling thread's open group. */
#ifndef TUTTI_COMM_SUBMIT_H
#define TUTTI_COMM_SUBMIT_H

#include "core/comm/group.h"

/* Sets the operation's back end. The buffers that the call does not use must be null. */
ncclResult_t tutti_place_call(const char *function, ncclComm_t comm, struct tutti_operation *operation);
/* Runs an operation now, or adds it to the open group. If `verdict` is an error, that is returned, and an open group
 * will not run. */
ncclResult_t tutti_submit(ncclComm_t comm, struct tutti_operation *operation, ncclResult_t verdict);

/* A call that needs a group goes between these two, which make it a group of its own unless one is open. The second
 * takes the call's result so far, and returns what the call returns: ncclInProgress if non-blocking communicators still
 * have work. */
struct tutti_group *tutti_group_enter(void);
ncclResult_t tutti_group_leave(ncclResult_t result);
bool tutti_group_is_open(void);
/* These end the open group in other ways: in the host queue, and by only modelling its time. */
ncclResult_t tutti_group_leave_queued(tuttiRequest_t *request, tuttiCallback_t callback, void *context);
ncclResult_t tutti_group_leave_simulated(float *microseconds);

#endif
