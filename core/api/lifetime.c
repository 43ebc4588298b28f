/* The calls that query a communicator, or end it. */
#include "core/api/api.h"
#include "core/ras/ras.h"

/* A communicator that has failed still knows its ranks, if it ever did. */
static ncclResult_t query(const char *function, ncclComm_t comm, size_t offset, int *answer) {
    ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (result || (result = tutti_check_pointer(answer, function, "the place for the answer")) ||
        (!comm->control.joined && (result = tutti_comm_check_ready(comm, function))))
        return result;
    *answer = *(const int *)((const char *)comm + offset);
    return ncclSuccess;
}

ncclResult_t pncclCommCount(ncclComm_t comm, int *count) {
    return query("ncclCommCount", comm, offsetof(struct ncclComm, nranks), count);
}
TUTTI_EXPORT(ncclCommCount);

ncclResult_t pncclCommUserRank(ncclComm_t comm, int *rank) {
    return query("ncclCommUserRank", comm, offsetof(struct ncclComm, rank), rank);
}
TUTTI_EXPORT(ncclCommUserRank);

ncclResult_t pncclCommCuDevice(ncclComm_t comm, int *device) {
    return query("ncclCommCuDevice", comm, offsetof(struct ncclComm, device), device);
}
TUTTI_EXPORT(ncclCommCuDevice);

ncclResult_t pncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    ncclResult_t result = tutti_comm_check_handle(comm, "ncclCommGetAsyncError");
    if (!result && !(result = tutti_check_pointer(asyncError, "ncclCommGetAsyncError", "asyncError")))
        *asyncError = tutti_async_error(comm);
    return result;
}
TUTTI_EXPORT(ncclCommGetAsyncError);

ncclResult_t tuttiCommTestGpu(ncclComm_t comm) {
    return TUTTI_KEPT_OPEN(comm, "tuttiCommTestGpu", tutti_comm_test_gpu(comm));
}

ncclResult_t tuttiCommSetNames(ncclComm_t comm, const char *name, const int *jobRanks) {
    return TUTTI_KEPT_OPEN(comm, "tuttiCommSetNames", tutti_comm_set_names(comm, name, jobRanks));
}

static ncclResult_t set_timeout(ncclComm_t comm, int seconds) {
    if (seconds < 0)
        return TUTTI_FAIL(ncclInvalidArgument, "tuttiCommSetTimeout: seconds is %d, but must be 0 or more", seconds);
    comm->timeout_set_at = tutti_now();
    comm->later_timeout = seconds;
    return ncclSuccess;
}

ncclResult_t tuttiCommSetTimeout(ncclComm_t comm, int seconds) {
    return TUTTI_KEPT_OPEN(comm, "tuttiCommSetTimeout", set_timeout(comm, seconds));
}

ncclResult_t tuttiCommDump(ncclComm_t comm, char **json) {
    ncclResult_t result = tutti_check_pointer(json, "tuttiCommDump", "json");
    return result ? result : TUTTI_KEPT_OPEN(comm, "tuttiCommDump", tutti_flight_recorder_dump(comm, json));
}

ncclResult_t tuttiCommGetFailedRanks(ncclComm_t comm, int *ranks, int *count) {
    static const char function[] = "tuttiCommGetFailedRanks";
    ncclResult_t result = tutti_check_pointer(ranks, function, "ranks");
    if (result || (result = tutti_check_pointer(count, function, "count")))
        return result;
    return TUTTI_KEPT_OPEN(comm, function, tutti_agree_on_failed_ranks(comm, ranks, count));
}

ncclResult_t pncclCommRevoke(ncclComm_t comm, int revokeFlags) {
    if (revokeFlags != NCCL_REVOKE_DEFAULT)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommRevoke: revokeFlags is %d, but must be 0", revokeFlags);
    return comm ? TUTTI_KEPT_OPEN(comm, "ncclCommRevoke", tutti_comm_revoke(comm)) : ncclSuccess;
}
TUTTI_EXPORT(ncclCommRevoke);

ncclResult_t pncclCommFinalize(ncclComm_t comm) {
    return comm ? TUTTI_KEPT_OPEN(comm, "ncclCommFinalize", tutti_comm_finalize(comm)) : ncclSuccess;
}
TUTTI_EXPORT(ncclCommFinalize);

/* A forked child may run its parent's clean-up code, which must leave the parent's communicator alone. */
static bool needs_no_ending(ncclComm_t comm) {
    return !comm || (comm->magic == TUTTI_COMM_MAGIC && comm->fork_depth != tutti_fork_depth);
}

ncclResult_t pncclCommDestroy(ncclComm_t comm) {
    if (needs_no_ending(comm))
        return ncclSuccess;
    ncclResult_t result = tutti_comm_check_handle(comm, "ncclCommDestroy");
    return result ? result : tutti_comm_destroy(comm);
}
TUTTI_EXPORT(ncclCommDestroy);

ncclResult_t pncclCommAbort(ncclComm_t comm) {
    if (needs_no_ending(comm))
        return ncclSuccess;
    ncclResult_t result = tutti_comm_check_handle(comm, "ncclCommAbort");
    if (!result)
        tutti_comm_abort(comm);
    return result;
}
TUTTI_EXPORT(ncclCommAbort);
