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

/* A null config asks for no encryption, as in NCCL. */
ncclResult_t pncclSetEncryption(const ncclEncryptionConfig_t *config) {
    if (!config)
        return ncclSuccess;
    if (config->size < offsetof(ncclEncryptionConfig_t, psk) || config->magic != NCCL_API_MAGIC)
        return TUTTI_FAIL(ncclInvalidArgument,
                          "ncclSetEncryption: the config was not initialised with NCCL_ENCRYPTION_CONFIG_INITIALIZER");
    if (config->mode == NCCL_ENCRYPTION_MODE_NONE)
        return ncclSuccess;
    return TUTTI_FAIL(config->mode == NCCL_ENCRYPTION_MODE_PSK ? ncclInvalidUsage : ncclInvalidArgument,
                      "ncclSetEncryption: mode %d is not supported: Tutti sends everything as plain text",
                      config->mode);
}
TUTTI_EXPORT(ncclSetEncryption);
