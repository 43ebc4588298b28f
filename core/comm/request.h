/* A request is a group that runs in its communicator's host queue. The program learns its result by asking, or from a
 * callback. */
#ifndef TUTTI_COMM_REQUEST_H
#define TUTTI_COMM_REQUEST_H

#include "core/comm/group.h"

/* Returns null, or why the group cannot be queued. */
const char *tutti_request_find_obstacle(const struct tutti_group *group);
/* Leaves the group empty. `request` and `callback` may be null. After an error there is no request, and no callback. */
ncclResult_t tutti_request_submit(struct tutti_group *group, tuttiRequest_t *request, tuttiCallback_t callback,
                                  void *context);
/* These do what tuttiRequestTest and tuttiRequestWait do. */
ncclResult_t tutti_request_test(tuttiRequest_t request);
ncclResult_t tutti_request_wait(tuttiRequest_t request);

#endif
