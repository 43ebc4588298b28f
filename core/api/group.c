#include "core/api/group.h"

#include "core/api/export.h"
#include "core/gpu/submission.h"
#include "core/run/runner.h"

#include <stdio.h>

static _Thread_local struct {
    int depth;
    struct tutti_group group;
    ncclResult_t rejection; /* the first */
    char reason[TUTTI_MESSAGE_BYTES];
} current;

struct tutti_group *tutti_group_enter(void) {
    current.depth++;
    return &current.group;
}

static ncclResult_t discard_rejected(void) {
    ncclResult_t result = current.rejection;
    current.rejection = ncclSuccess;
    tutti_group_discard(&current.group, result, current.reason);
    tutti_set_last_error(current.reason);
    return result;
}

ncclResult_t tutti_group_leave(ncclResult_t result) {
    if (result && !current.rejection) {
        current.rejection = result;
        snprintf(current.reason, sizeof current.reason, "%s", tutti_last_error());
    }
    if (--current.depth)
        return result;
    return current.rejection ? discard_rejected() : tutti_group_run(&current.group);
}

ncclResult_t tutti_group_submit(ncclComm_t comm, struct tutti_operation *operation, ncclResult_t verdict) {
    if (current.depth || (!verdict && (comm->queue.pending || tutti_is_with_self(operation, comm->rank)))) {
        struct tutti_group *group = tutti_group_enter();
        return tutti_group_leave(verdict ? verdict : tutti_group_add(group, comm, operation));
    }
    ncclResult_t result = verdict ? verdict : tutti_comm_acquire(comm);
    if (result)
        return result;
    operation->executor = &comm->executor;
    result = operation->on_gpu ? tutti_run_with_gpus(operation) : tutti_run(operation);
    tutti_comm_release(comm);
    return result;
}

ncclResult_t pncclGroupStart(void) {
    tutti_group_enter();
    return ncclSuccess;
}
TUTTI_EXPORT(ncclGroupStart);

ncclResult_t pncclGroupEnd(void) {
    return current.depth ? tutti_group_leave(ncclSuccess)
                         : TUTTI_FAIL(ncclInvalidUsage, "ncclGroupEnd: no group is open");
}
TUTTI_EXPORT(ncclGroupEnd);

ncclResult_t tuttiGroupEndQueued(tuttiRequest_t *request, tuttiCallback_t callback, void *context) {
    if (request)
        *request = NULL;
    if (!current.depth)
        return TUTTI_FAIL(ncclInvalidUsage, "tuttiGroupEndQueued: no group is open");
    const char *obstacle = current.depth > 1 ? "is inside another" : tutti_queue_find_obstacle(&current.group);
    if (current.rejection || obstacle)
        return tutti_group_leave(current.rejection
                                     ? current.rejection
                                     : TUTTI_FAIL(ncclInvalidArgument, "tuttiGroupEndQueued: the group %s", obstacle));
    current.depth = 0;
    return tutti_queue_submit(&current.group, request, callback, context);
}

ncclResult_t tuttiRequestTest(tuttiRequest_t request) {
    ncclResult_t result = tutti_check_pointer(request, "tuttiRequestTest", "request");
    return result ? result : tutti_request_test(request);
}

ncclResult_t tuttiRequestWait(tuttiRequest_t request) {
    ncclResult_t result = tutti_check_pointer(request, "tuttiRequestWait", "request");
    return result ? result : tutti_request_wait(request);
}

ncclResult_t pncclGroupSimulateEnd(ncclSimInfo_t *simInfo) {
    const ncclSimInfo_t model = NCCL_SIM_INFO_INITIALIZER;
    if (!current.depth)
        return TUTTI_FAIL(ncclInvalidUsage, "ncclGroupSimulateEnd: no group is open");
    if (!simInfo || simInfo->magic != model.magic || simInfo->size < sizeof model)
        return tutti_group_leave(TUTTI_FAIL(
            ncclInvalidArgument, "ncclGroupSimulateEnd: simInfo was not initialised with NCCL_SIM_INFO_INITIALIZER"));
    if (current.depth == 1 && !current.rejection)
        simInfo->estimatedTime = (float)tutti_group_simulate(&current.group);
    return tutti_group_leave(ncclSuccess);
}
TUTTI_EXPORT(ncclGroupSimulateEnd);
