/* The host's side of NCCL's device API. Tutti has teams and pointers into peers' windows, but nothing for a program's
 * kernels to call. ncclCommQueryProperties says so. */
#ifndef TUTTI_NCCL_DEVICE_H
#define TUTTI_NCCL_DEVICE_H

#include "rccl/rccl.h"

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

extern __typeof__(ncclTeamWorld) pncclTeamWorld;
extern __typeof__(ncclTeamLsa) pncclTeamLsa;
extern __typeof__(ncclTeamRail) pncclTeamRail;
extern __typeof__(ncclTeamRankToWorld) pncclTeamRankToWorld;
extern __typeof__(ncclTeamRankToLsa) pncclTeamRankToLsa;
extern __typeof__(ncclGetPeerDevicePointer) pncclGetPeerDevicePointer;
extern __typeof__(ncclGetLsaDevicePointer) pncclGetLsaDevicePointer;

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
