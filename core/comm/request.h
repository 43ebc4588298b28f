/* A request is a group that runs asynchronously in its communicator's host queue, like an MPI_Request. The program
 * tests it, waits for it or gets a callback. The wait frees the request; one without a handle frees itself. */
#ifndef TUTTI_COMM_REQUEST_H
#define TUTTI_COMM_REQUEST_H

#include "core/comm/group.h"

/* Returns the reason why the group cannot be queued, or null if it can. */
const char *tutti_request_find_obstacle(const struct tutti_group *group);
/* Moves the group's calls into the queue. `request` and `callback` may be null. An error leaves no request, and the
 * callback does not run. */
ncclResult_t tutti_request_submit(struct tutti_group *group, tuttiRequest_t *request, tuttiCallback_t callback,
                                  void *context);
/* Queues a group that has operations as its communicator's deferred call. Returns ncclInProgress, or an error. */
ncclResult_t tutti_request_defer(struct tutti_group *group);
/* These do what tuttiRequestTestWithin and tuttiRequestWait do. */
ncclResult_t tutti_request_test(tuttiRequest_t request, int64_t patience);
ncclResult_t tutti_request_wait(tuttiRequest_t request);

#endif
