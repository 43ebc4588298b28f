/* The host's side of NCCL's device API, apart from teams and pointers to peers. Tutti has nothing for a program's
 * kernels to call, and says so as NCCL does on hardware that lacks the feature. */
#include "core/api/api.h"

#include <nccl_device.h>

ncclResult_t pncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *props) {
    static const char function[] = "ncclCommQueryProperties";
    ncclResult_t result = tutti_comm_check_alive(comm, function);
    if (result || (result = tutti_check_pointer(props, function, "props")))
        return result;
    if (props->magic != NCCL_API_MAGIC || props->size < offsetof(ncclCommProperties_t, ginType))
        return TUTTI_FAIL(ncclInvalidUsage, "%s: props was not initialised with NCCL_COMM_PROPERTIES_INITIALIZER",
                          function);
    const ncclCommProperties_t all = {props->size,
                                      props->magic,
                                      props->version,
                                      .rank = comm->rank,
                                      .nRanks = comm->nranks,
                                      .cudaDev = comm->device,
                                      .nvmlDev = comm->device,
                                      .nLsaTeams = pncclTeamRail(comm).nRanks,
                                      .hostRmaSupport = true,
                                      .commHash = comm->id};
    memcpy(props, &all, tutti_min(all.size, sizeof all));
    return ncclSuccess;
}
TUTTI_EXPORT(ncclCommQueryProperties);

/* ---- Multicast and CFT, which need NVIDIA's hardware ---- */

static ncclResult_t give_no_multicast(const char *function, ncclWindow_t window, void **address) {
    ncclResult_t result = tutti_check_pointer(window, function, "window");
    if (!result && !(result = tutti_check_pointer(address, function, "outPtr")))
        *address = NULL;
    return result;
}

ncclResult_t pncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void **outPtr) {
    return give_no_multicast("ncclGetLsaMultimemDevicePointer", window, outPtr);
}
TUTTI_EXPORT(ncclGetLsaMultimemDevicePointer);

ncclResult_t pncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset, ncclMultimemHandle_t multimem,
                                           void **outPtr) {
    return give_no_multicast("ncclGetMultimemDevicePointer", window, outPtr);
}
TUTTI_EXPORT(ncclGetMultimemDevicePointer);

static ncclTeam_t team_of_caller_alone(const char *function, ncclComm_t comm) {
    return tutti_comm_check_handle(comm, function) ? (ncclTeam_t){0} : (ncclTeam_t){.nRanks = 1, .stride = 1};
}

ncclTeam_t pncclTeamCft(ncclComm_t comm, ncclCftTeamMode_t mode) {
    return team_of_caller_alone("ncclTeamCft", comm);
}
TUTTI_EXPORT(ncclTeamCft);

ncclTeam_t pncclTeamCftMultimem(ncclComm_t comm) {
    return team_of_caller_alone("ncclTeamCftMultimem", comm);
}
TUTTI_EXPORT(ncclTeamCftMultimem);

#define REFUSE(name, reason, ...)                                                                                      \
    ncclResult_t p##name(__VA_ARGS__) {                                                                                \
        return TUTTI_FAIL(ncclInvalidUsage, "%s is not supported: %s", #name, reason);                                 \
    }                                                                                                                  \
    TUTTI_EXPORT(name)

static const char no_cft[] = "it needs NVIDIA's Compute Fabric Transport";

REFUSE(ncclGetMultimemDeviceLeInfo, no_cft, ncclWindow_t window, size_t offset, ncclCftLeId *leId, size_t *leOffset);
REFUSE(ncclGetCftDeviceLeInfo, no_cft, ncclWindow_t window, size_t offset, int peerCft, ncclTeam_t cftTeam,
       ncclCftLeId *leId, size_t *leOffset);
REFUSE(ncclGetPeerDeviceLeInfo, no_cft, ncclWindow_t window, size_t offset, int peerWorld, ncclCftLeId *leId,
       size_t *leOffset);

/* ---- Device communicators ---- */

static const char no_device_api[] = "Tutti has no device API, as ncclCommQueryProperties says in deviceApiSupport";

REFUSE(ncclDevCommCreate, no_device_api, ncclComm_t comm, const ncclDevCommRequirements_t *reqs,
       ncclDevComm_t *outDevComm);
REFUSE(ncclDevCommDestroy, no_device_api, ncclComm_t comm, const ncclDevComm_t *devComm);
REFUSE(ncclLsaBarrierCreateRequirement, no_device_api, ncclTeam_t team, int nBarriers,
       ncclLsaBarrierHandle_t *outHandle, ncclDevResourceRequirements_t *outReq);
REFUSE(ncclGinBarrierCreateRequirement, no_device_api, ncclComm_t comm, ncclTeam_t team, int nBarriers,
       ncclGinBarrierHandle_t *outHandle, ncclDevResourceRequirements_t *outReq);
REFUSE(ncclLLA2ACreateRequirement, no_device_api, int nBlocks, int nSlots, ncclLLA2AHandle_t *outHandle,
       ncclDevResourceRequirements_t *outReq);
REFUSE(ncclGinOutboxCreateRequirement, no_device_api, int nBlocks, int size_log2, ncclGinOutboxHandle *outHandle,
       ncclDevResourceRequirements_t *outReq);
REFUSE(ncclGinInboxA2ACreateRequirement, no_device_api, ncclTeam_t peers, int nBlocks, int size_log2,
       ncclGinInboxA2AHandle *outHandle, ncclDevResourceRequirements_t *outReq);

int pncclLLA2ACalcSlots(int maxElts, int maxEltSize) {
    enum { SLOT_BYTES = 8 };
    return (int)(maxElts * (((int64_t)maxEltSize + SLOT_BYTES - 1) / SLOT_BYTES));
}
TUTTI_EXPORT(ncclLLA2ACalcSlots);
