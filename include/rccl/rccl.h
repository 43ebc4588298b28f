/* Tutti's implementation of RCCL's API. Names, values and layouts match RCCL 2.30.4 and NCCL 2.32.3.
 *
 * A call on memory that HIP knows is ordered on its stream. A call on ordinary host memory takes a null stream, and is
 * complete when it, or the outermost ncclGroupEnd, returns. After any failure, ncclGetLastError gives the cause. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__HIPCC__)
#include <hip/hip_runtime.h>

#include <hip/hip_fp16.h>
#elif defined(__HIP_PLATFORM_AMD__) || defined(__HIP_PLATFORM_NVIDIA__)
#include <hip/hip_runtime_api.h>
#else
typedef struct ihipStream_t *hipStream_t;
typedef struct ihipEvent_t *hipEvent_t;
#endif

#define NCCL_MAJOR 2
#define NCCL_MINOR 30
#define NCCL_PATCH 4
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23004
/* Up to 2.8 the minor version had one digit. */
#define NCCL_VERSION(X, Y, Z) ((X) * ((X) <= 2 && (Y) <= 8 ? 1000 : 10000) + (Y)*100 + (Z))

#define RCCL_BFLOAT16 1
#define RCCL_FLOAT8 1
#define RCCL_GATHER_SCATTER 1
#define RCCL_ALLTOALLV 1
#define RCCL_ALLREDUCE_WITH_BIAS 1
#define RCCL_SUSPEND_RESUME 1

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct ncclComm *ncclComm_t;
typedef struct ncclWindow_vidmem *ncclWindow_t;
#define NCCL_COMM_NULL NULL

/* A unique id tells ranks where to meet. It holds a secret, so hand it only to the job's ranks. */
#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2,
    ncclInternalError = 3,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5,
    ncclRemoteError = 6,
    ncclInProgress = 7,
    ncclTimeout = 8,
    ncclNumResults = 9
} ncclResult_t;

typedef enum {
    ncclInt8 = 0,
    ncclChar = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclInt = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclHalf = 6,
    ncclFloat32 = 7,
    ncclFloat = 7,
    ncclFloat64 = 8,
    ncclDouble = 8,
    ncclBfloat16 = 9,
    ncclFloat8e4m3 = 10,
    ncclFp8E4M3 = 10,
    ncclFloat8e5m2 = 11,
    ncclFp8E5M2 = 11,
    ncclNumTypes = 12
} ncclDataType_t;

/* Operators made by ncclRedOpCreatePreMulSum have values from ncclNumOps to ncclMaxRedOp. */
typedef enum {
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclNumOps = 5,
    ncclMaxRedOp = 0x7fffffff
} ncclRedOp_t;

/* The residence says whether an operator's scalar is read each time a collective runs, or once when it is made. */
typedef enum { ncclScalarDevice = 0, ncclScalarHostImmediate = 1 } ncclScalarResidence_t;

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)
#define NCCL_SPLIT_NOCOLOR (-1)

#define NCCL_SHRINK_DEFAULT 0x00
#define NCCL_SHRINK_ABORT 0x01 /* revokes the old communicator first */
#define NCCL_REVOKE_DEFAULT 0x00

#define NCCL_WIN_DEFAULT 0x00
#define NCCL_WIN_COLL_SYMMETRIC 0x01
#define NCCL_WIN_STRICT_ORDERING 0x02
#define NCCL_WIN_GIN_ONLY 0x04
#define NCCL_WIN_CFT_COUNTED 0x08
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096 /* NCCL's; Tutti takes any address */

#define NCCL_SUSPEND_MEM 0x01

#define NCCL_CTA_POLICY_DEFAULT 0x00
#define NCCL_CTA_POLICY_EFFICIENCY 0x01
#define NCCL_CTA_POLICY_ZERO 0x02

typedef enum {
    ncclHostCftDefault = NCCL_CONFIG_UNDEF_INT,
    ncclHostCftEnable = 1,
    ncclHostCftDisable = 2,
    ncclHostCftFallback = 3
} ncclHostCftMode_t;

typedef enum {
    ncclNvlsHostModeDefault = NCCL_CONFIG_UNDEF_INT,
    ncclNvlsHostModeEnable = 0,
    ncclNvlsHostModeDisableTransport = 1,
    ncclNvlsHostModeDisableSymmetricMultimem = 2,
    ncclNvlsHostModeDisable = INT_MAX
} ncclNvlsHostMode_t;

/* Start from NCCL_CONFIG_INITIALIZER. Fields without a comment are checked, and have no effect. */
typedef struct ncclConfig_v23100 {
    size_t size;          /* set by the initializer */
    unsigned int magic;   /* set by the initializer */
    unsigned int version; /* set by the initializer */
    int blocking;         /* 0: a call may return ncclInProgress; then poll ncclCommGetAsyncError */
    int cgaClusterSize;
    int minCTAs;
    int maxCTAs;         /* the most blocks for a GPU's collectives */
    const char *netName; /* the one network allowed; NCCL_NET overrides it */
    int splitShare;
    int trafficClass;     /* handed to the network plugin */
    const char *commName; /* shown in messages */
    int collnetEnable;
    int CTAPolicy;
    int shrinkShare;
    int nvlsCTAs;
    int nChannelsPerNetPeer;
    int nvlinkCentricSched;
    int graphUsageMode; /* 0 or 1: as NCCL_GRAPH_MIXING_SUPPORT=0, unless that variable is set */
    int numRmaCtx;      /* contexts for one-sided calls */
    int maxP2pPeers;
    int graphStreamOrdering;
    int launchOrderImplicit;
    int numRmaSig; /* signals in each of those contexts */
    int rmaEagerInit;
    int hostCftMode;
    int nvlsHostMode;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                                        \
    {                                                                                                                  \
        sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,         \
            NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR, NCCL_CONFIG_UNDEF_INT,                \
            NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,                \
            NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,                \
            NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,                \
            NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT,                \
            NCCL_CONFIG_UNDEF_INT                                                                                      \
    }

/* An option of one vendor's library, in a list. Tutti ignores these. */
typedef struct ncclConfigExt {
    struct ncclConfigExt *next;
    struct {
        int vendorId;
        int optionId;
    } key;
    union {
        int i;
        const char *s;
        void *raw;
    } val;
} ncclConfigExt_t;

/* The options of one collective, the same on all ranks. Start from NCCL_COLLCONFIG_INITIALIZER. Fields without a
 * comment have no effect. */
typedef struct ncclCollConfig_v23200 {
    size_t size;          /* set by the initializer */
    unsigned int magic;   /* set by the initializer */
    unsigned int version; /* set by the initializer */
    ncclConfigExt_t *ext;
    int minCTAs;
    int maxCTAs; /* the most blocks for the call on a GPU */
    int nvlsCTAs;
    int cgaClusterSize;
    const char *algSelection; /* the algorithms allowed, such as "Ring,Tree" or "^Direct"; NCCL_ALGO overrides it */
    int forceAlgSelection;    /* 1: a selection that cannot be met is an error */
    int CTAPolicy;
    uint64_t userProfilerTag;         /* handed to the profiler plugin */
    hipEvent_t launchCompletionEvent; /* recorded on the stream just before the call's kernel */
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                                                    \
    {                                                                                                                  \
        sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_CONFIG_UNDEF_PTR, NCCL_CONFIG_UNDEF_INT,     \
            NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR, 1,             \
            NCCL_CONFIG_UNDEF_INT, 0, NCCL_CONFIG_UNDEF_PTR                                                            \
    }

typedef enum { NCCL_ENCRYPTION_MODE_NONE = 0, NCCL_ENCRYPTION_MODE_PSK = 1 } ncclEncryptionMode_t;

/* Start from NCCL_ENCRYPTION_CONFIG_INITIALIZER. */
typedef struct ncclEncryptionConfig_v23200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int mode;
    const char *psk;
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER                                                                             \
    {                                                                                                                  \
        sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_ENCRYPTION_MODE_NONE,                  \
            NCCL_CONFIG_UNDEF_PTR                                                                                      \
    }

/* Start from NCCL_SIM_INFO_INITIALIZER. */
typedef struct ncclSimInfo_v22200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    float estimatedTime; /* modelled, in microseconds */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER                                                                                      \
    { sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT }

/* ---- Basics ---- */

ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);
/* Returns the calling thread's last error, or else the process's. comm is ignored, and may be null. */
const char *ncclGetLastError(ncclComm_t comm);
/* Allocates memory on the current GPU. Without a GPU, it allocates host memory that local ranks read without a copy. */
ncclResult_t ncclMemAlloc(void **ptr, size_t size);
ncclResult_t ncclMemFree(void *ptr);
/* Tutti encrypts nothing, so this fails for any mode but NCCL_ENCRYPTION_MODE_NONE. */
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config);

/* ---- Settings ---- */

typedef struct ncclParamHandle *ncclParamHandle_t;

/* Finds a setting by its variable's name. The library owns the handle. */
ncclResult_t ncclParamBind(ncclParamHandle_t *out, const char *key);
ncclResult_t ncclParamGetI8(ncclParamHandle_t h, int8_t *out);
ncclResult_t ncclParamGetI16(ncclParamHandle_t h, int16_t *out);
ncclResult_t ncclParamGetI32(ncclParamHandle_t h, int32_t *out);
ncclResult_t ncclParamGetI64(ncclParamHandle_t h, int64_t *out);
ncclResult_t ncclParamGetU8(ncclParamHandle_t h, uint8_t *out);
ncclResult_t ncclParamGetU16(ncclParamHandle_t h, uint16_t *out);
ncclResult_t ncclParamGetU32(ncclParamHandle_t h, uint32_t *out);
ncclResult_t ncclParamGetU64(ncclParamHandle_t h, uint64_t *out);
ncclResult_t ncclParamGetStr(ncclParamHandle_t h, const char **out);
ncclResult_t ncclParamGet(ncclParamHandle_t h, void *out, int maxLen, int *len);
ncclResult_t ncclParamGetParameter(const char *key, const char **value, int *valueLen);
ncclResult_t ncclParamGetAllParameterKeys(const char ***table, int *tableLen);
void ncclParamDumpAll(void);
/* Reads the settings for logging again. */
void ncclResetDebugInit(void);

/* ---- Communicators ---- */

/* An id serves one communicator. The process that made the id must live until the communicator is initialised. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId);
/* Joins a communicator on the current GPU, if there is one, and waits for all nranks ranks. A thread that holds several
 * ranks must make their calls in one group. */
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t *config);
/* Spreads the rendezvous over nId ids. Every rank passes the same list. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *newcomm, int nranks, int myrank, int nId, ncclUniqueId *commIds,
                                      ncclConfig_t *config);
/* Makes all ndev ranks of a communicator in this process. A GPU may be in devlist more than once. */
ncclResult_t ncclCommInitAll(ncclComm_t *comm, int ndev, const int *devlist);
/* Ranks of one color form a communicator, ordered by key and then by old rank. NCCL_SPLIT_NOCOLOR gives a null
 * communicator. A null config inherits the parent's. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm, ncclConfig_t *config);
/* Waits for comm's work on the GPU, and ends communication on comm. It is optional before ncclCommDestroy. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);
/* Waits for comm's work on the GPU, and frees comm. Peers can still receive what this rank has sent. If that work
 * failed or the ranks' calls differed, and no call has reported it, this returns the error and still frees comm. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);
/* Frees comm without waiting for its work. A call that is pending, in another thread or on the GPU, is ended, and the
 * communicator then fails on every rank. If none is pending, the peers can finish theirs, as after ncclCommDestroy. */
ncclResult_t ncclCommAbort(ncclComm_t comm);
/* Gives ncclSuccess, ncclInProgress or the error that ended comm. Any thread may ask at any time. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError);
ncclResult_t ncclCommCount(ncclComm_t comm, int *count);
/* Gives the rank's GPU. Without a GPU, it gives the device number from ncclCommInitAll, or else -1. */
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank);

/* ---- Suspending ---- */

typedef enum {
    ncclStatGpuMemSuspend = 0,   /* bytes that suspending gives back */
    ncclStatGpuMemSuspended = 1, /* 1 while comm is suspended, and otherwise 0 */
    ncclStatGpuMemPersist = 2,   /* bytes that stay */
    ncclStatGpuMemTotal = 3
} ncclCommMemStat_t;

/* These two are collective. Between them comm takes no calls, and has given back most of its memory. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value);

/* ---- Recovery ----
 *
 * These calls also work on a communicator that has failed. Do not destroy it until they have finished. */

/* Ends comm's calls on every rank. comm can then be shrunk, split or destroyed, and its state is ncclSuccess. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags);
/* Makes a communicator of the ranks that are not listed, in their old order. Only those ranks call it, all with the
 * same list. It succeeds on all of them that stay alive, or on none. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excludeRanksList, int excludeRanksCount, ncclComm_t *newcomm,
                            ncclConfig_t *config, int shrinkFlags);
/* One rank calls this once before each ncclCommGrow, and hands the id to the new ranks. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *uniqueId);
/* Makes a larger communicator, of nRanks ranks. The ranks of comm keep their numbers. They pass rank -1, and either the
 * id or null. A new rank passes a null comm, the id and its own rank. */
ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId *uniqueId, int rank, ncclComm_t *newcomm,
                          ncclConfig_t *config);

/* ---- Registration ----
 *
 * The network can use a registered buffer without a copy, and so can local peers if it is GPU memory. Deregister a
 * buffer before freeing it. */

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle);

/* ---- Windows and one-sided calls ---- */

/* All ranks call it, each with a buffer of any size. In a group, *win is set when the group ends. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win, int winFlags);
/* This is not collective. */
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void **outUserPtr);

typedef struct {
    int opCnt; /* signals to wait for, which the wait uses up */
    int peer;
    int sigIdx;
    int ctx;
} ncclWaitSignalDesc_t;

/* Writes to the peer's part of a window, at an offset in bytes, and then signals it. The peer need make no call. Once
 * it has seen a signal, the data of this rank's earlier puts in that context is there. `flags` must be 0. */
ncclResult_t ncclPutSignal(const void *localbuff, size_t count, ncclDataType_t datatype, int peer, ncclWindow_t peerWin,
                           size_t peerWinOffset, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm,
                           hipStream_t stream);
ncclResult_t ncclSignal(int peer, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm, hipStream_t stream);
ncclResult_t ncclWaitSignal(int nDesc, ncclWaitSignalDesc_t *signalDescs, ncclComm_t comm, hipStream_t stream);

/* ---- Operators ---- */

/* Creates a sum in which each rank's input is first multiplied by that rank's own scalar. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Collectives ----
 *
 * All ranks make the same calls in the same order. Counts are in elements, and a call that only moves data
 * needs only the same number of bytes on all ranks. A call's buffers must be disjoint or in place. In place, they are
 * the same buffer or, if one holds a block per rank, the other is this rank's block of it. It may also be another
 * block, which costs a copy. */

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, hipStream_t stream);
/* Each rank combines the all-reduce's result with its own acc, which must not overlap recvbuff. */
ncclResult_t ncclAllReduceWithBias(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                   ncclRedOp_t op, ncclComm_t comm, hipStream_t stream, const void *acc);
/* recvbuff is used on the root alone. */
ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                        int root, ncclComm_t comm, hipStream_t stream);
/* sendbuff holds a block of recvcount elements per rank. Rank i gets the reduction of the blocks numbered i. */
ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, hipStream_t stream);
/* Block i of recvbuff gets rank i's sendbuff. */
ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, hipStream_t stream);
/* sendbuff is used on the root alone. */
ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
                           ncclComm_t comm, hipStream_t stream);
ncclResult_t ncclBcast(void *buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       hipStream_t stream);
/* Block i of the root's recvbuff gets rank i's sendbuff. */
ncclResult_t ncclGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype, int root,
                        ncclComm_t comm, hipStream_t stream);
/* Rank i gets block i of the root's sendbuff. */
ncclResult_t ncclScatter(const void *sendbuff, void *recvbuff, size_t recvcount, ncclDataType_t datatype, int root,
                         ncclComm_t comm, hipStream_t stream);
/* Block j of rank i's sendbuff becomes block i of rank j's recvbuff. */
ncclResult_t ncclAllToAll(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
                          hipStream_t stream);
ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
                          hipStream_t stream);
/* This all-to-all has a count and a displacement per peer. sendbuff and recvbuff may overlap in any way. */
ncclResult_t ncclAllToAllv(const void *sendbuff, const size_t sendcounts[], const size_t sdispls[], void *recvbuff,
                           const size_t recvcounts[], const size_t rdispls[], ncclDataType_t datatype, ncclComm_t comm,
                           hipStream_t stream);
ncclResult_t ncclAlltoAllv(const void *sendbuff, const size_t sendcounts[], const size_t sdispls[], void *recvbuff,
                           const size_t recvcounts[], const size_t rdispls[], ncclDataType_t datatype, ncclComm_t comm,
                           hipStream_t stream);

/* These take options for the one call. With a null config they are the plain calls. */
ncclResult_t ncclAllReduceConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                 ncclRedOp_t op, ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclReduceConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                              ncclRedOp_t op, int root, ncclComm_t comm, hipStream_t stream,
                              const ncclCollConfig_t *config);
ncclResult_t ncclReduceScatterConfig(const void *sendbuff, void *recvbuff, size_t recvcount, ncclDataType_t datatype,
                                     ncclRedOp_t op, ncclComm_t comm, hipStream_t stream,
                                     const ncclCollConfig_t *config);
ncclResult_t ncclAllGatherConfig(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                                 ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclBroadcastConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
                                 ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclGatherConfig(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype, int root,
                              ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclScatterConfig(const void *sendbuff, void *recvbuff, size_t recvcount, ncclDataType_t datatype,
                               int root, ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclAlltoAllConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                ncclComm_t comm, hipStream_t stream, const ncclCollConfig_t *config);

/* ---- Point to point ----
 *
 * A send matches the peer's next receive from this rank, which must have the same size in bytes. A send may wait for
 * its receive, so put transfers that depend on each other, or that a rank makes to itself, in one group. */

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      hipStream_t stream);
ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      hipStream_t stream);

/* ---- Groups ----
 *
 * A thread's calls in a group advance together in the outermost ncclGroupEnd. If one was rejected, none runs. */

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
/* Ends a group without running it, and estimates how long it would have taken. With a null simInfo it is ncclGroupEnd.
 */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *simInfo);

/* ---- Profiling: every function is a weak alias of its pnccl twin, so that a program can wrap it. ---- */

extern __typeof__(ncclGetVersion) pncclGetVersion;
extern __typeof__(ncclGetErrorString) pncclGetErrorString;
extern __typeof__(ncclGetLastError) pncclGetLastError;
extern __typeof__(ncclMemAlloc) pncclMemAlloc;
extern __typeof__(ncclMemFree) pncclMemFree;
extern __typeof__(ncclSetEncryption) pncclSetEncryption;
extern __typeof__(ncclParamBind) pncclParamBind;
extern __typeof__(ncclParamGetI8) pncclParamGetI8;
extern __typeof__(ncclParamGetI16) pncclParamGetI16;
extern __typeof__(ncclParamGetI32) pncclParamGetI32;
extern __typeof__(ncclParamGetI64) pncclParamGetI64;
extern __typeof__(ncclParamGetU8) pncclParamGetU8;
extern __typeof__(ncclParamGetU16) pncclParamGetU16;
extern __typeof__(ncclParamGetU32) pncclParamGetU32;
extern __typeof__(ncclParamGetU64) pncclParamGetU64;
extern __typeof__(ncclParamGetStr) pncclParamGetStr;
extern __typeof__(ncclParamGet) pncclParamGet;
extern __typeof__(ncclParamGetParameter) pncclParamGetParameter;
extern __typeof__(ncclParamGetAllParameterKeys) pncclParamGetAllParameterKeys;
extern __typeof__(ncclParamDumpAll) pncclParamDumpAll;
extern __typeof__(ncclResetDebugInit) pncclResetDebugInit;
extern __typeof__(ncclGetUniqueId) pncclGetUniqueId;
extern __typeof__(ncclCommInitRank) pncclCommInitRank;
extern __typeof__(ncclCommInitRankConfig) pncclCommInitRankConfig;
extern __typeof__(ncclCommInitRankScalable) pncclCommInitRankScalable;
extern __typeof__(ncclCommInitAll) pncclCommInitAll;
extern __typeof__(ncclCommSplit) pncclCommSplit;
extern __typeof__(ncclCommFinalize) pncclCommFinalize;
extern __typeof__(ncclCommDestroy) pncclCommDestroy;
extern __typeof__(ncclCommAbort) pncclCommAbort;
extern __typeof__(ncclCommGetAsyncError) pncclCommGetAsyncError;
extern __typeof__(ncclCommCount) pncclCommCount;
extern __typeof__(ncclCommCuDevice) pncclCommCuDevice;
extern __typeof__(ncclCommUserRank) pncclCommUserRank;
extern __typeof__(ncclCommSuspend) pncclCommSuspend;
extern __typeof__(ncclCommResume) pncclCommResume;
extern __typeof__(ncclCommMemStats) pncclCommMemStats;
extern __typeof__(ncclCommRevoke) pncclCommRevoke;
extern __typeof__(ncclCommShrink) pncclCommShrink;
extern __typeof__(ncclCommGetUniqueId) pncclCommGetUniqueId;
extern __typeof__(ncclCommGrow) pncclCommGrow;
extern __typeof__(ncclCommRegister) pncclCommRegister;
extern __typeof__(ncclCommDeregister) pncclCommDeregister;
extern __typeof__(ncclCommWindowRegister) pncclCommWindowRegister;
extern __typeof__(ncclCommWindowDeregister) pncclCommWindowDeregister;
extern __typeof__(ncclWinGetUserPtr) pncclWinGetUserPtr;
extern __typeof__(ncclPutSignal) pncclPutSignal;
extern __typeof__(ncclSignal) pncclSignal;
extern __typeof__(ncclWaitSignal) pncclWaitSignal;
extern __typeof__(ncclRedOpCreatePreMulSum) pncclRedOpCreatePreMulSum;
extern __typeof__(ncclRedOpDestroy) pncclRedOpDestroy;
extern __typeof__(ncclAllReduce) pncclAllReduce;
extern __typeof__(ncclAllReduceWithBias) pncclAllReduceWithBias;
extern __typeof__(ncclReduce) pncclReduce;
extern __typeof__(ncclReduceScatter) pncclReduceScatter;
extern __typeof__(ncclAllGather) pncclAllGather;
extern __typeof__(ncclBroadcast) pncclBroadcast;
extern __typeof__(ncclBcast) pncclBcast;
extern __typeof__(ncclGather) pncclGather;
extern __typeof__(ncclScatter) pncclScatter;
extern __typeof__(ncclAllToAll) pncclAllToAll;
extern __typeof__(ncclAlltoAll) pncclAlltoAll;
extern __typeof__(ncclAllToAllv) pncclAllToAllv;
extern __typeof__(ncclAlltoAllv) pncclAlltoAllv;
extern __typeof__(ncclAllReduceConfig) pncclAllReduceConfig;
extern __typeof__(ncclReduceConfig) pncclReduceConfig;
extern __typeof__(ncclReduceScatterConfig) pncclReduceScatterConfig;
extern __typeof__(ncclAllGatherConfig) pncclAllGatherConfig;
extern __typeof__(ncclBroadcastConfig) pncclBroadcastConfig;
extern __typeof__(ncclGatherConfig) pncclGatherConfig;
extern __typeof__(ncclScatterConfig) pncclScatterConfig;
extern __typeof__(ncclAlltoAllConfig) pncclAlltoAllConfig;
extern __typeof__(ncclSend) pncclSend;
extern __typeof__(ncclRecv) pncclRecv;
extern __typeof__(ncclGroupStart) pncclGroupStart;
extern __typeof__(ncclGroupEnd) pncclGroupEnd;
extern __typeof__(ncclGroupSimulateEnd) pncclGroupSimulateEnd;

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

/* Only the drop-in has this function. It puts the flight recorder's JSON under the key "tutti". */
#if defined(__cplusplus) && __cplusplus >= 201103L
#define NCCL_COMM_DUMP
extern "C++" {
#include <string>
#include <unordered_map>
__attribute__((visibility("default"))) ncclResult_t ncclCommDump(ncclComm_t comm,
                                                                 std::unordered_map<std::string, std::string> &map);
}
#endif

#endif
