/* The teams of NCCL's device API, and the pointers into peers' windows. */
#include "core/api/api.h"
#include "core/comm/window.h"

#include <nccl_device.h>

/* All LSA teams have one size, and consecutive ranks. This gives the largest size with which none spans two hosts. */
static int count_lsa_ranks(ncclComm_t comm) {
    const int *host_of = (comm->gpu ? &comm->gpu_topology : &comm->topology)->hosts.host_of;
    int size = comm->nranks;
    for (int rank = 1; rank < comm->nranks; rank++) {
        for (int rest = host_of[rank] == host_of[rank - 1] ? 0 : rank; rest;) { /* Euclid's algorithm */
            const int next = size % rest;
            size = rest;
            rest = next;
        }
    }
    return size;
}

static bool knows_ranks(ncclComm_t comm, const char *function) {
    return !tutti_comm_check_handle(comm, function) && comm->control.joined;
}

ncclTeam_t pncclTeamWorld(ncclComm_t comm) {
    return knows_ranks(comm, "ncclTeamWorld") ? (ncclTeam_t){comm->nranks, comm->rank, 1} : (ncclTeam_t){0};
}
TUTTI_EXPORT(ncclTeamWorld);

ncclTeam_t pncclTeamLsa(ncclComm_t comm) {
    const int size = knows_ranks(comm, "ncclTeamLsa") ? count_lsa_ranks(comm) : 0;
    return size ? (ncclTeam_t){size, comm->rank % size, 1} : (ncclTeam_t){0};
}
TUTTI_EXPORT(ncclTeamLsa);

ncclTeam_t pncclTeamRail(ncclComm_t comm) {
    const int stride = knows_ranks(comm, "ncclTeamRail") ? count_lsa_ranks(comm) : 0;
    return stride ? (ncclTeam_t){comm->nranks / stride, comm->rank / stride, stride} : (ncclTeam_t){0};
}
TUTTI_EXPORT(ncclTeamRail);

static int translate(ncclTeam_t into, ncclTeam_t team, int rank) {
    return into.nRanks ? into.rank + (rank - team.rank) * team.stride : -1;
}

int pncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank) {
    return translate(pncclTeamWorld(comm), team, rank);
}
TUTTI_EXPORT(ncclTeamRankToWorld);

int pncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank) {
    return translate(pncclTeamLsa(comm), team, rank);
}
TUTTI_EXPORT(ncclTeamRankToLsa);

static ncclResult_t get_pointer(const char *function, ncclWindow_t win, size_t offset, int rank, bool is_in_lsa_team,
                                void **pointer) {
    const struct tutti_window *window = tutti_check_window(function, NULL, win);
    if (!window || tutti_check_pointer(pointer, function, "outPtr"))
        return ncclInvalidArgument;
    ncclComm_t comm = (ncclComm_t)((char *)window->rma->backend.context - offsetof(struct ncclComm, context));
    const ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (result)
        return result;
    const ncclTeam_t team = (is_in_lsa_team ? pncclTeamLsa : pncclTeamWorld)(comm);
    if (rank < 0 || rank >= team.nRanks)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: %d is not one of the ranks 0 to %d", function, rank,
                          team.nRanks - 1);
    const struct tutti_window_part *part = &window->parts[pncclTeamRankToWorld(comm, team, rank)];
    if (offset > part->size)
        return TUTTI_FAIL(ncclInvalidArgument,
                          "%s: offset %zu is past the end of that rank's window, which has %zu bytes", function, offset,
                          part->size);
    *pointer = part->pointer ? part->pointer + offset : NULL;
    return ncclSuccess;
}

ncclResult_t pncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **outPtr) {
    return get_pointer("ncclGetPeerDevicePointer", window, offset, peer, false, outPtr);
}
TUTTI_EXPORT(ncclGetPeerDevicePointer);

ncclResult_t pncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsaRank, void **outPtr) {
    return get_pointer("ncclGetLsaDevicePointer", window, offset, lsaRank, true, outPtr);
}
TUTTI_EXPORT(ncclGetLsaDevicePointer);
