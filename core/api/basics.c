/* The calls that need no communicator. */
#include "core/api/export.h"
#include "core/link/memory.h"

#include <tutti.h>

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

static ncclResult_t allocate(const char *function, void **ptr, size_t size) {
    ncclResult_t result = tutti_check_pointer(ptr, function, "ptr");
    if (result)
        return result;
    *ptr = NULL;
    return size ? tutti_memory_allocate(size, ptr) : ncclSuccess;
}

ncclResult_t tuttiMemAllocHost(void **ptr, size_t size) {
    return allocate("tuttiMemAllocHost", ptr, size);
}

ncclResult_t pncclMemAlloc(void **ptr, size_t size) {
    return allocate("ncclMemAlloc", ptr, size);
}
TUTTI_EXPORT(ncclMemAlloc);

ncclResult_t pncclMemFree(void *ptr) {
    return ptr ? tutti_memory_free(ptr) : ncclSuccess;
}
TUTTI_EXPORT(ncclMemFree);
