/* Submission takes calls from the API, chooses their back end, and hands them to the scheduler. It does so at once, or
 * when the calling thread's open group ends. This module owns each thread's open group. */
#ifndef TUTTI_COMM_SUBMIT_H
#define TUTTI_COMM_SUBMIT_H

#include "core/comm/group.h"

/* Sets the operation's back end. The buffers that the call does not use must be null. */
ncclResult_t tutti_place_call(const char *function, ncclComm_t comm, struct tutti_operation *operation);
/* Runs an operation now, or adds it to the open group. `verdict` is the result of the argument checks. If it is an
 * error, the function returns it, and the open group will not run. */
ncclResult_t tutti_submit(ncclComm_t comm, struct tutti_operation *operation, ncclResult_t verdict);
/* Tries to run a call whose arguments have not been checked, as the repetition of an earlier one. If this returns
 * false, the call is to be submitted with the head start that it has been given. */
bool tutti_submit_repetition(ncclComm_t comm, struct tutti_plain_call *call);

/* A call that needs a group runs between these two, and gets a group of its own unless one is open. The second takes
 * the call's result so far, and returns the final one, or ncclInProgress if non-blocking communicators have work. */
struct tutti_group *tutti_group_enter(void);
ncclResult_t tutti_group_leave(ncclResult_t result);
bool tutti_group_is_open(void);
int tutti_group_depth(void);
/* These end the open group in other ways. The first hands it to the host queue. The second only models its time. */
ncclResult_t tutti_group_leave_queued(tuttiRequest_t *request, tuttiCallback_t callback, void *context);
ncclResult_t tutti_group_leave_simulated(float *microseconds);

#endif
