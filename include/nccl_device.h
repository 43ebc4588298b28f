/* The host's side of NCCL's device API. Tutti has teams and pointers into peers' windows, but nothing for a program's
 * kernels to call. ncclCommQueryProperties says so. */
#ifndef TUTTI_NCCL_DEVICE_H
#define TUTTI_NCCL_DEVICE_H

#include "rccl/rccl.h"

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- Teams, and pointers into windows ---- */

/* A team is nRanks ranks of a communicator that are `stride` apart. The caller is number `rank` among them. */
typedef struct ncclTeam {
    int nRanks, rank, stride;
} ncclTeam_t;

/* The LSA (load/store accessible) team is consecutive ranks of one host. A rail has one rank of each such team. For an
 * invalid communicator, these give a team of no ranks, and the two after them give -1. */
ncclTeam_t ncclTeamWorld(ncclComm_t comm);
ncclTeam_t ncclTeamLsa(ncclComm_t comm);
ncclTeam_t ncclTeamRail(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank);

/* These give the address of a byte in a peer's part of a window, or null if loads and stores cannot reach it. */
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **outPtr);
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsaRank, void **outPtr);

/* ---- Properties ---- */

typedef enum {
    NCCL_GIN_TYPE_NONE = 0,
    NCCL_GIN_TYPE_PROXY = 2,
    NCCL_GIN_TYPE_GDAKI = 3,
    NCCL_GIN_TYPE_GPI = 4,
    NCCL_GIN_TYPE_EFA_GDA = 5,
    NCCL_GIN_MAX_TYPES = 6
} ncclGinType_t;

typedef enum {
    NCCL_GIN_CONNECTION_NONE,
    NCCL_GIN_CONNECTION_FULL,
    NCCL_GIN_CONNECTION_RAIL,
    NCCL_GIN_CONNECTION_CUSTOM_STRIDE
} ncclGinConnectionType_t;

/* Start from NCCL_COMM_PROPERTIES_INITIALIZER. Tutti sets the fields that have no comment to 0. */
typedef struct ncclCommProperties {
    size_t size;          /* set by the initializer */
    unsigned int magic;   /* set by the initializer */
    unsigned int version; /* set by the initializer */
    int rank;             /* as from ncclCommUserRank */
    int nRanks;           /* as from ncclCommCount */
    int cudaDev;          /* as from ncclCommCuDevice */
    int nvmlDev;          /* the same number */
    bool deviceApiSupport;
    bool multimemSupport;
    ncclGinType_t ginType;
    int nLsaTeams;       /* the size of ncclTeamRail */
    bool hostRmaSupport; /* true */
    ncclGinType_t railedGinType;
    uint64_t commHash; /* the same on all ranks */
    int ginMinStride;
    ncclGinConnectionType_t ginConnectionType;
    bool ginSupport[64];
    size_t devCommRuntimeVersionSize;
    bool cftSupport;
    bool cftMulticastSupport;
    bool cftCountedSupport;
} ncclCommProperties_t;

#define NCCL_COMM_PROPERTIES_INITIALIZER                                                                               \
    {                                                                                                                  \
        sizeof(ncclCommProperties_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, 0, 0, 0, 0, false, false, NCCL_GIN_TYPE_NONE, \
            0, false, NCCL_GIN_TYPE_NONE, 0, 0, NCCL_GIN_CONNECTION_NONE, {false}, 0, false, false, false              \
    }

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *props);

/* ---- What Tutti does not support ---- */

typedef struct ncclMultimemHandle {
    void *mcBasePtr;
} ncclMultimemHandle_t;
typedef enum { NCCL_CFT_TEAM_FLAT, NCCL_CFT_TEAM_HIER_MULTIMEM, NCCL_CFT_TEAM_HIER_LSA } ncclCftTeamMode_t;
typedef uint32_t ncclCftLeId;
typedef struct ncclDevComm ncclDevComm_t;
typedef struct ncclDevResourceRequirements ncclDevResourceRequirements_t;
typedef struct ncclTeamRequirements ncclTeamRequirements_t;
typedef struct ncclLsaBarrierHandle ncclLsaBarrierHandle_t;
typedef struct ncclGinBarrierHandle ncclGinBarrierHandle_t;
typedef struct ncclLLA2AHandle ncclLLA2AHandle_t;
typedef struct ncclGinOutboxHandle ncclGinOutboxHandle;
typedef struct ncclGinInboxA2AHandle ncclGinInboxA2AHandle;

/* Programs such as rccl-tests fill this in even if they are built without the device API. Tutti reads none of it. */
typedef struct ncclDevCommRequirements {
    size_t size;
    unsigned int magic, version;
    ncclDevResourceRequirements_t *resourceRequirementsList;
    ncclTeamRequirements_t *teamRequirementsList;
    bool lsaMultimem;
    int barrierCount, lsaBarrierCount, railGinBarrierCount;
    int lsaLLA2ABlockCount, lsaLLA2ASlotCount;
    bool ginForceEnable;
    int ginContextCount, ginSignalCount, ginCounterCount;
    ncclGinConnectionType_t ginConnectionType;
    bool ginExclusiveContexts;
    int ginQueueDepth, ginTrafficClass;
    int worldGinBarrierCount;
    bool ginStrongSignalsRequired, ginVaSignalsRequired;
    int ginCustomStride;
    ncclGinType_t ginType;
    bool useRuntimeVersion;
    int cftCaps, cftBarrierCount;
} ncclDevCommRequirements_t;

#define NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER                                                                         \
    { sizeof(ncclDevCommRequirements_t), NCCL_API_MAGIC, NCCL_VERSION_CODE }

/* These succeed and give null, which says that there is no multicast. */
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void **outPtr);
ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset, ncclMultimemHandle_t multimem,
                                          void **outPtr);
/* These give a team of the caller alone. */
ncclTeam_t ncclTeamCft(ncclComm_t comm, ncclCftTeamMode_t mode);
ncclTeam_t ncclTeamCftMultimem(ncclComm_t comm);
/* Returns the slots of 8 bytes that the elements take. */
int ncclLLA2ACalcSlots(int maxElts, int maxEltSize);

/* The rest return ncclInvalidUsage. */
ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t window, size_t offset, ncclCftLeId *leId, size_t *leOffset);
ncclResult_t ncclGetCftDeviceLeInfo(ncclWindow_t window, size_t offset, int peerCft, ncclTeam_t cftTeam,
                                    ncclCftLeId *leId, size_t *leOffset);
ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t window, size_t offset, int peerWorld, ncclCftLeId *leId,
                                     size_t *leOffset);
/* rccl-tests declares these two again, with other parameters. Two functions of one name may not both have C linkage, so
 * C++ gets functions of its own that have the C symbols. */
#ifdef __cplusplus
extern "C++" {
inline namespace tutti_device_api {
#endif
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements_t *reqs,
                               ncclDevComm_t *outDevComm) __asm__("ncclDevCommCreate");
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm_t *devComm) __asm__("ncclDevCommDestroy");
#ifdef __cplusplus
} /* namespace tutti_device_api */
}
#endif
ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int nBarriers, ncclLsaBarrierHandle_t *outHandle,
                                             ncclDevResourceRequirements_t *outReq);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int nBarriers,
                                             ncclGinBarrierHandle_t *outHandle, ncclDevResourceRequirements_t *outReq);
ncclResult_t ncclLLA2ACreateRequirement(int nBlocks, int nSlots, ncclLLA2AHandle_t *outHandle,
                                        ncclDevResourceRequirements_t *outReq);
ncclResult_t ncclGinOutboxCreateRequirement(int nBlocks, int size_log2, ncclGinOutboxHandle *outHandle,
                                            ncclDevResourceRequirements_t *outReq);
ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam_t peers, int nBlocks, int size_log2,
                                              ncclGinInboxA2AHandle *outHandle, ncclDevResourceRequirements_t *outReq);

extern __typeof__(ncclTeamWorld) pncclTeamWorld;
extern __typeof__(ncclTeamLsa) pncclTeamLsa;
extern __typeof__(ncclTeamRail) pncclTeamRail;
extern __typeof__(ncclTeamRankToWorld) pncclTeamRankToWorld;
extern __typeof__(ncclTeamRankToLsa) pncclTeamRankToLsa;
extern __typeof__(ncclGetPeerDevicePointer) pncclGetPeerDevicePointer;
extern __typeof__(ncclGetLsaDevicePointer) pncclGetLsaDevicePointer;
extern __typeof__(ncclCommQueryProperties) pncclCommQueryProperties;
extern __typeof__(ncclGetLsaMultimemDevicePointer) pncclGetLsaMultimemDevicePointer;
extern __typeof__(ncclGetMultimemDevicePointer) pncclGetMultimemDevicePointer;
extern __typeof__(ncclTeamCft) pncclTeamCft;
extern __typeof__(ncclTeamCftMultimem) pncclTeamCftMultimem;
extern __typeof__(ncclGetMultimemDeviceLeInfo) pncclGetMultimemDeviceLeInfo;
extern __typeof__(ncclGetCftDeviceLeInfo) pncclGetCftDeviceLeInfo;
extern __typeof__(ncclGetPeerDeviceLeInfo) pncclGetPeerDeviceLeInfo;
extern __typeof__(ncclDevCommCreate) pncclDevCommCreate;
extern __typeof__(ncclDevCommDestroy) pncclDevCommDestroy;
extern __typeof__(ncclLsaBarrierCreateRequirement) pncclLsaBarrierCreateRequirement;
extern __typeof__(ncclGinBarrierCreateRequirement) pncclGinBarrierCreateRequirement;
extern __typeof__(ncclLLA2ACreateRequirement) pncclLLA2ACreateRequirement;
extern __typeof__(ncclGinOutboxCreateRequirement) pncclGinOutboxCreateRequirement;
extern __typeof__(ncclGinInboxA2ACreateRequirement) pncclGinInboxA2ACreateRequirement;
extern __typeof__(ncclLLA2ACalcSlots) pncclLLA2ACalcSlots;

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
