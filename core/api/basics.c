/* The calls that need no communicator, and allocate no memory. */
#include "core/api/api.h"

ncclResult_t pncclGetVersion(int *version) {
    ncclResult_t result = tutti_check_pointer(version, "ncclGetVersion", "version");
    if (!result)
        *version = NCCL_VERSION_CODE;
    return result;
}
TUTTI_EXPORT(ncclGetVersion);

const char *pncclGetErrorString(ncclResult_t result) {
    static const char *const texts[ncclNumResults] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "GPU runtime error (ncclGetLastError has the cause)",
        [ncclSystemError] = "system error (ncclGetLastError has the cause)",
        [ncclInternalError] = "internal error (ncclGetLastError has the cause)",
        [ncclInvalidArgument] = "invalid argument (ncclGetLastError has the cause)",
        [ncclInvalidUsage] = "invalid usage (ncclGetLastError has the cause)",
        [ncclRemoteError] = "remote error: a rank failed, left or aborted (ncclGetLastError has the cause)",
        [ncclInProgress] = "in progress",
        [ncclTimeout] = "timeout (ncclGetLastError has the cause)",
    };
    return (unsigned)result < ncclNumResults ? texts[result] : "unknown result code";
}
TUTTI_EXPORT(ncclGetErrorString);

const char *pncclGetLastError(ncclComm_t comm) {
    return tutti_last_error();
}
TUTTI_EXPORT(ncclGetLastError);
