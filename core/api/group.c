#include "core/api/group.h"

#include "core/api/export.h"
#include "core/gpu/submission.h"
#include "core/run/runner.h"

#include <stdio.h>

static _Thread_local struct {
    int depth;
    struct tutti_batch batch;
    ncclResult_t rejection; /* the first */
    char reason[TUTTI_MESSAGE_BYTES];
} group;

struct tutti_batch *tutti_group_enter(void) {
    group.depth++;
    return &group.batch;
}

static ncclResult_t discard_rejected(void) {
    ncclResult_t result = group.rejection;
    group.rejection = ncclSuccess;
    tutti_batch_discard(&group.batch, result, group.reason);
    tutti_set_last_error(group.reason);
    return result;
}

ncclResult_t tutti_group_leave(ncclResult_t result) {
    if (result && !group.rejection) {
        group.rejection = result;
        snprintf(group.reason, sizeof group.reason, "%s", tutti_last_error());
    }
    if (--group.depth)
        return result;
    return group.rejection ? discard_rejected() : tutti_batch_run(&group.batch);
}

ncclResult_t tutti_group_submit(ncclComm_t comm, struct tutti_operation *operation, ncclResult_t verdict) {
    if (group.depth || (!verdict && (comm->queue.pending || tutti_is_with_self(operation, comm->rank)))) {
        struct tutti_batch *batch = tutti_group_enter();
        return tutti_group_leave(verdict ? verdict : tutti_batch_add(batch, comm, operation));
    }
    ncclResult_t result = verdict ? verdict : tutti_comm_claim(comm);
    if (result)
        return result;
    operation->executor = &comm->executor;
    result = operation->on_gpu ? tutti_run_with_gpus(operation) : tutti_run(operation);
    tutti_comm_unclaim(comm);
    return result;
}

ncclResult_t pncclGroupStart(void) {
    tutti_group_enter();
    return ncclSuccess;
}
TUTTI_EXPORT(ncclGroupStart);

ncclResult_t pncclGroupEnd(void) {
    return group.depth ? tutti_group_leave(ncclSuccess)
                       : TUTTI_FAIL(ncclInvalidUsage, "ncclGroupEnd: no group is open");
}
TUTTI_EXPORT(ncclGroupEnd);

ncclResult_t tuttiGroupEndQueued(tuttiRequest_t *request, tuttiCallback_t callback, void *context) {
    if (request)
        *request = NULL;
    if (!group.depth)
        return TUTTI_FAIL(ncclInvalidUsage, "tuttiGroupEndQueued: no group is open");
    const char *obstacle = group.depth > 1 ? "is inside another" : tutti_queue_find_obstacle(&group.batch);
    if (group.rejection || obstacle)
        return tutti_group_leave(group.rejection
                                     ? group.rejection
                                     : TUTTI_FAIL(ncclInvalidArgument, "tuttiGroupEndQueued: the group %s", obstacle));
    group.depth = 0;
    return tutti_queue_submit(&group.batch, request, callback, context);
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
    if (!group.depth)
        return TUTTI_FAIL(ncclInvalidUsage, "ncclGroupSimulateEnd: no group is open");
    if (!simInfo || simInfo->magic != model.magic || simInfo->size < sizeof model)
        return tutti_group_leave(TUTTI_FAIL(
            ncclInvalidArgument, "ncclGroupSimulateEnd: simInfo was not initialised with NCCL_SIM_INFO_INITIALIZER"));
    if (group.depth == 1 && !group.rejection)
        simInfo->estimatedTime = (float)tutti_batch_simulate(&group.batch);
    return tutti_group_leave(ncclSuccess);
}
TUTTI_EXPORT(ncclGroupSimulateEnd);
