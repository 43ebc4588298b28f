/* Groups, and the host queue's requests. */
#include "core/api/api.h"
#include "core/comm/request.h"

static ncclResult_t check_open(const char *function) {
    return tutti_group_is_open() ? ncclSuccess : TUTTI_FAIL(ncclInvalidUsage, "%s: no group is open", function);
}

ncclResult_t pncclGroupStart(void) {
    tutti_group_enter();
    return ncclSuccess;
}
TUTTI_EXPORT(ncclGroupStart);

ncclResult_t pncclGroupEnd(void) {
    ncclResult_t result = check_open("ncclGroupEnd");
    return result ? result : tutti_group_leave(ncclSuccess);
}
TUTTI_EXPORT(ncclGroupEnd);

ncclResult_t tuttiGroupEndQueued(tuttiRequest_t *request, tuttiCallback_t callback, void *context) {
    if (request)
        *request = NULL;
    ncclResult_t result = check_open("tuttiGroupEndQueued");
    return result ? result : tutti_group_leave_queued(request, callback, context);
}

ncclResult_t tuttiRequestTest(tuttiRequest_t request) {
    ncclResult_t result = tutti_check_pointer(request, "tuttiRequestTest", "request");
    return result ? result : tutti_request_test(request, 0);
}

ncclResult_t tuttiRequestTestWithin(tuttiRequest_t request, unsigned milliseconds) {
    ncclResult_t result = tutti_check_pointer(request, "tuttiRequestTestWithin", "request");
    return result ? result : tutti_request_test(request, milliseconds * TUTTI_MILLISECOND);
}

ncclResult_t tuttiRequestWait(tuttiRequest_t request) {
    ncclResult_t result = tutti_check_pointer(request, "tuttiRequestWait", "request");
    return result ? result : tutti_request_wait(request);
}

ncclResult_t pncclGroupSimulateEnd(ncclSimInfo_t *simInfo) {
    const ncclSimInfo_t model = NCCL_SIM_INFO_INITIALIZER;
    ncclResult_t result = check_open("ncclGroupSimulateEnd");
    if (!result && !simInfo) /* NCCL then runs the group */
        return tutti_group_leave(ncclSuccess);
    if (!result && (simInfo->magic != model.magic || simInfo->size < sizeof model))
        return tutti_group_leave(TUTTI_FAIL(
            ncclInvalidArgument, "ncclGroupSimulateEnd: simInfo was not initialised with NCCL_SIM_INFO_INITIALIZER"));
    return result ? result : tutti_group_leave_simulated(&simInfo->estimatedTime);
}
TUTTI_EXPORT(ncclGroupSimulateEnd);
