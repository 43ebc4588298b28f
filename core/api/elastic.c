/* The calls with which a job goes on after a failure. */
#include "core/api/export.h"
#include "core/api/group.h"
#include "core/api/init.h"
#include "core/comm/regroup.h"

ncclResult_t pncclCommRevoke(ncclComm_t comm, int revokeFlags) {
    if (revokeFlags != NCCL_REVOKE_DEFAULT)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommRevoke: revokeFlags is %d, but must be 0", revokeFlags);
    ncclResult_t result = comm ? tutti_comm_keep_open(comm, "ncclCommRevoke") : ncclSuccess;
    if (comm && !result) {
        tutti_comm_revoke(comm);
        tutti_comm_allow_close(comm);
    }
    return result;
}
TUTTI_EXPORT(ncclCommRevoke);

static ncclResult_t mark_excluded(ncclComm_t comm, const int *ranks, int count, bool *excluded) {
    if (count < 0 || (count && !ranks))
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommShrink: excludeRanksCount is %d, and the list is %s", count,
                          ranks ? "there" : "null");
    memset(excluded, false, (size_t)comm->nranks * sizeof *excluded);
    for (int i = 0; i < count; i++) {
        if (ranks[i] < 0 || ranks[i] >= comm->nranks || ranks[i] == comm->rank)
            return TUTTI_FAIL(ncclInvalidArgument, "ncclCommShrink: rank %d is to be excluded, but is %s", ranks[i],
                              ranks[i] == comm->rank ? "the caller" : "not in the communicator");
        excluded[ranks[i]] = true;
    }
    return ncclSuccess;
}

static ncclResult_t add_shrink(struct tutti_group *group, ncclComm_t comm, const int *ranks, int count,
                               ncclComm_t *child, const ncclConfig_t *config, int flags) {
    bool *excluded = tutti_group_allocate(group, (size_t)comm->nranks * sizeof *excluded);
    struct tutti_options options = comm->options;
    if (flags & ~(NCCL_SHRINK_ABORT | TUTTI_SHRINK_MINORITY))
        return TUTTI_FAIL(ncclInvalidArgument,
                          "ncclCommShrink: shrinkFlags is %d, but may hold only NCCL_SHRINK_ABORT and "
                          "TUTTI_SHRINK_MINORITY",
                          flags);
    ncclResult_t result = excluded ? mark_excluded(comm, ranks, count, excluded) : ncclSystemError;
    if (!result)
        result = tutti_options_read(config, &options);
    if (result)
        return result;
    if (comm->control.departures.reported)
        tutti_departures_escalate(&comm->control.departures);
    if (flags & NCCL_SHRINK_ABORT)
        tutti_comm_revoke(comm);
    return tutti_regroup_add_shrink(group, comm, excluded, flags & TUTTI_SHRINK_MINORITY, &options, child);
}

ncclResult_t pncclCommShrink(ncclComm_t comm, int *excludeRanksList, int excludeRanksCount, ncclComm_t *newcomm,
                             ncclConfig_t *config, int shrinkFlags) {
    struct tutti_group *group = tutti_group_enter();
    ncclResult_t result = tutti_check_pointer(newcomm, "ncclCommShrink", "newcomm");
    if (!result)
        *newcomm = NULL;
    if (!result && !(result = tutti_comm_keep_open(comm, "ncclCommShrink"))) {
        result = add_shrink(group, comm, excludeRanksList, excludeRanksCount, newcomm, config, shrinkFlags);
        tutti_comm_allow_close(comm);
    }
    return tutti_init_conclude(result, newcomm, 1);
}
TUTTI_EXPORT(ncclCommShrink);

ncclResult_t pncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *uniqueId) {
    struct tutti_rendezvous rendezvous;
    ncclResult_t result = tutti_check_pointer(uniqueId, "ncclCommGetUniqueId", "uniqueId");
    if (result || (result = tutti_comm_keep_open(comm, "ncclCommGetUniqueId")))
        return result;
    result = tutti_regroup_invite(comm, &rendezvous);
    tutti_comm_allow_close(comm);
    if (!result)
        *uniqueId = tutti_id_pack(&rendezvous);
    return result;
}
TUTTI_EXPORT(ncclCommGetUniqueId);

static ncclResult_t add_grow(struct tutti_group *group, ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank,
                             ncclComm_t *child, const ncclConfig_t *config) {
    struct tutti_options options = comm->options;
    struct tutti_rendezvous rendezvous;
    if (rank != -1)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommGrow: a rank that has the communicator passes rank -1, not %d",
                          rank);
    if (nranks <= comm->nranks || nranks > TUTTI_MAX_RANKS)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommGrow: nRanks is %d, but must be from %d to %d", nranks,
                          comm->nranks + 1, TUTTI_MAX_RANKS);
    ncclResult_t result = tutti_options_read(config, &options);
    if (!result && id)
        result = tutti_id_unpack(id, &comm->settings, &rendezvous);
    if (!result)
        result = tutti_comm_create(&options, tutti_regroup_name_growth(comm), comm->device, child);
    return result ? result : tutti_regroup_add_grow(group, comm, nranks, id ? &rendezvous : NULL, *child);
}

ncclResult_t pncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId *uniqueId, int rank, ncclComm_t *newcomm,
                           ncclConfig_t *config) {
    if (!comm)
        return tutti_init_rank("ncclCommGrow", newcomm,
                               (struct tutti_join_args){.rank = rank, .nranks = nRanks, .rendezvous_count = 1},
                               uniqueId, "uniqueId", config);
    struct tutti_group *group = tutti_group_enter();
    ncclResult_t result = tutti_check_pointer(newcomm, "ncclCommGrow", "newcomm");
    if (!result)
        *newcomm = NULL;
    if (!result && !(result = tutti_comm_keep_open(comm, "ncclCommGrow"))) {
        result = add_grow(group, comm, nRanks, uniqueId, rank, newcomm, config);
        tutti_comm_allow_close(comm);
    }
    return tutti_init_conclude(result, newcomm, 1);
}
TUTTI_EXPORT(ncclCommGrow);
