/* The library that `tutti perf` drives: the Tutti that is linked in, or another one with NCCL's API. */
#ifndef TUTTI_COMMAND_PERF_LIBRARY_H
#define TUTTI_COMMAND_PERF_LIBRARY_H

#include "core/util/log.h"
#include "tools/dropin/rccl_only.h"

#include <rccl/rccl.h>
#include <stdbool.h>

/* clang-format off */
#define LIBRARY_FUNCTIONS(X)                                                                                           \
    X(ncclGetVersion) X(ncclGetErrorString) X(ncclGetLastError) X(ncclGetUniqueId) X(ncclCommInitRank)                 \
    X(ncclCommDestroy) X(ncclCommAbort) X(ncclCommGetAsyncError) X(ncclCommRegister) X(ncclRedOpCreatePreMulSum)       \
    X(ncclRedOpDestroy) X(ncclGroupStart) X(ncclGroupEnd) X(ncclSend) X(ncclRecv) X(ncclAllReduce) X(ncclReduce)       \
    X(ncclReduceScatter) X(ncclAllGather) X(ncclBroadcast) X(ncclGather) X(ncclScatter) X(ncclAllToAll)                \
    X(ncclAllToAllv) X(ncclCommInitRankConfig) X(ncclCommWindowRegister) X(ncclMemAlloc) X(ncclMemFree)                \
    X(ncclCommMemStats) X(rcclGetAlgoInfo) X(rcclGetAlgoName) X(rcclGetProtocolName)
/* clang-format on */

struct library {
    bool is_loaded;
    char name[48]; /* with its version, such as "NCCL 2.30.4" */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are declarations */
#define DECLARE_FUNCTION(function) __typeof__(function) *function;
    LIBRARY_FUNCTIONS(DECLARE_FUNCTION) /* null where a loaded library lacks one */
};

/* A process drives one library. It is Tutti until load_library has succeeded. */
extern struct library library;

/* Call this before the GPU runtime is opened, so that a library that brings its own runtime shares it with us. */
ncclResult_t load_library(const char *path);

/* Calls a function of the library. After a failure, Tutti's last error has the cause. */
#define LIBRARY_CALL(function, ...)                                                                                    \
    (library.function ? check_library_result(library.function(__VA_ARGS__), #function)                                 \
                      : TUTTI_FAIL(ncclInvalidUsage, "%s has no function " #function, library.name))
ncclResult_t check_library_result(ncclResult_t result, const char *what);

/* These enclose calls in a group, if `grouped`. The second takes the calls' result, and returns the first failure. */
static inline ncclResult_t begin_calls(bool grouped) {
    return grouped ? LIBRARY_CALL(ncclGroupStart) : ncclSuccess;
}

static inline ncclResult_t end_calls(bool grouped, ncclResult_t result) {
    ncclResult_t ending = grouped ? LIBRARY_CALL(ncclGroupEnd) : ncclSuccess;
    return result ?: ending;
}

#endif
