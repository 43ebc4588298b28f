/* Asking about a communicator, and ending it. */
#include "core/api/export.h"
#include "core/comm/comm.h"

/* A communicator that has failed still knows its ranks, if it ever did. */
static ncclResult_t check_query(const char *function, ncclComm_t comm, const void *answer) {
    ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (!result)
        result = tutti_check_pointer(answer, function, "the place for the answer");
    return result || comm->control.joined ? result : tutti_comm_check_ready(comm, function);
}

ncclResult_t pncclCommCount(ncclComm_t comm, int *count) {
    ncclResult_t result = check_query("ncclCommCount", comm, count);
    if (!result)
        *count = comm->nranks;
    return result;
}
TUTTI_EXPORT(ncclCommCount);

ncclResult_t pncclCommUserRank(ncclComm_t comm, int *rank) {
    ncclResult_t result = check_query("ncclCommUserRank", comm, rank);
    if (!result)
        *rank = comm->rank;
    return result;
}
TUTTI_EXPORT(ncclCommUserRank);

ncclResult_t pncclCommCuDevice(ncclComm_t comm, int *device) {
    ncclResult_t result = check_query("ncclCommCuDevice", comm, device);
    if (!result)
        *device = comm->device;
    return result;
}
TUTTI_EXPORT(ncclCommCuDevice);

ncclResult_t pncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    ncclResult_t result = tutti_comm_check_handle(comm, "ncclCommGetAsyncError");
    if (!result)
        result = tutti_check_pointer(asyncError, "ncclCommGetAsyncError", "asyncError");
    if (result)
        return result;
    *asyncError = tutti_comm_poll(comm);
    return ncclSuccess;
}
TUTTI_EXPORT(ncclCommGetAsyncError);

static ncclResult_t finalize(ncclComm_t comm) {
    if (comm->finalized || comm->revoked)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommFinalize: the communicator has been %s",
                          comm->revoked ? "revoked" : "finalized already");
    tutti_queue_drain(&comm->queue);
    ncclResult_t result = tutti_comm_check_ready(comm, "ncclCommFinalize");
    if (!result && comm->executor.gpu && !(result = tutti_comm_acquire(comm))) {
        tutti_gpu_drain(comm->executor.gpu);
        result = tutti_health_report(&comm->health);
        comm->finalized = !result;
        tutti_comm_release(comm);
    } else if (!result) {
        comm->finalized = true;
    }
    return result;
}

/* Another thread may end its wait with an abort. */
ncclResult_t pncclCommFinalize(ncclComm_t comm) {
    ncclResult_t result = comm ? tutti_comm_keep_open(comm, "ncclCommFinalize") : ncclSuccess;
    if (result || !comm)
        return result;
    result = finalize(comm);
    tutti_comm_allow_close(comm);
    return result;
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
