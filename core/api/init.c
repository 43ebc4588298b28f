/* The calls that make communicators. */
#include "core/comm/init.h"

#include "core/api/api.h"
#include "core/launcher/job.h"
#include "core/ras/ras.h"

ncclResult_t pncclGetUniqueId(ncclUniqueId *uniqueId) {
    struct tutti_settings settings;
    ncclResult_t result = tutti_check_pointer(uniqueId, "ncclGetUniqueId", "uniqueId");
    if (result || (result = tutti_settings_load(&settings)))
        return result;
    result = tutti_id_create(&settings, uniqueId);
    tutti_settings_free(&settings);
    return result;
}
TUTTI_EXPORT(ncclGetUniqueId);

static ncclResult_t check_size(const char *function, int nranks) {
    if (nranks >= 1 && nranks <= TUTTI_MAX_RANKS)
        return ncclSuccess;
    return TUTTI_FAIL(ncclInvalidArgument, "%s: the number of ranks is %d, but must be from 1 to %d", function, nranks,
                      TUTTI_MAX_RANKS);
}

/* Checks the output argument for a new communicator, and sets it to null. */
static ncclResult_t check_output(const char *function, const char *name, ncclComm_t *comm) {
    if (comm)
        *comm = NULL;
    return tutti_check_pointer(comm, function, name);
}

static ncclResult_t init_rank(const char *function, ncclComm_t *comm, int nranks, int rank, int id_count,
                              const ncclUniqueId *ids, const char *ids_name, const ncclConfig_t *config,
                              const tuttiOptions_t *own) {
    struct tutti_options options = tutti_default_options(&tutti_ras);
    options.job_rank = tutti_job_own_rank();
    struct tutti_group *group = tutti_group_enter();
    ncclResult_t result = check_output(function, "comm", comm);
    if (!result && !(result = tutti_check_pointer(ids, function, ids_name)))
        result = check_size(function, nranks);
    if (!result && (rank < 0 || rank >= nranks))
        result = TUTTI_FAIL(ncclInvalidArgument, "%s: rank %d is not one of 0 to %d", function, rank, nranks - 1);
    if (!result && (id_count < 1 || id_count > nranks))
        result = TUTTI_FAIL(ncclInvalidArgument, "%s: nId is %d, but must be from 1 to the number of ranks, %d",
                            function, id_count, nranks);
    if (!result && !(result = tutti_options_read(config, &options)) &&
        !(result = tutti_options_read_own(own, &options)))
        result = tutti_init_rank(group, &options, (struct tutti_join_args){rank, nranks, .rendezvous_count = id_count},
                                 ids, comm);
    return tutti_init_conclude(result, comm, 1);
}

ncclResult_t tuttiCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                               const tuttiOptions_t *options) {
    return init_rank("tuttiCommInitRank", comm, nranks, rank, 1, &commId, "commId", NULL, options);
}

ncclResult_t pncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    return init_rank("ncclCommInitRank", comm, nranks, rank, 1, &commId, "commId", NULL, NULL);
}
TUTTI_EXPORT(ncclCommInitRank);

ncclResult_t pncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                     ncclConfig_t *config) {
    return init_rank("ncclCommInitRankConfig", comm, nranks, rank, 1, &commId, "commId", config, NULL);
}
TUTTI_EXPORT(ncclCommInitRankConfig);

ncclResult_t pncclCommInitRankScalable(ncclComm_t *newcomm, int nranks, int myrank, int nId, ncclUniqueId *commIds,
                                       ncclConfig_t *config) {
    return init_rank("ncclCommInitRankScalable", newcomm, nranks, myrank, nId, commIds, "commIds", config, NULL);
}
TUTTI_EXPORT(ncclCommInitRankScalable);

ncclResult_t pncclCommInitAll(ncclComm_t *comm, int ndev, const int *devlist) {
    const struct tutti_options options = tutti_default_options(&tutti_ras);
    struct tutti_group *group = tutti_group_enter();
    ncclResult_t result = tutti_check_pointer(comm, "ncclCommInitAll", "comm");
    if (result || !ndev || (result = check_size("ncclCommInitAll", ndev)))
        return tutti_group_leave(result);
    for (int rank = 0; rank < ndev; rank++) {
        comm[rank] = NULL;
        if (!result && devlist && devlist[rank] < 0)
            result = TUTTI_FAIL(ncclInvalidArgument, "ncclCommInitAll: devlist[%d] is %d", rank, devlist[rank]);
    }
    return tutti_init_conclude(result ? result : tutti_init_all(group, &options, ndev, devlist, comm), comm, ndev);
}
TUTTI_EXPORT(ncclCommInitAll);

/* A split that is rejected keeps its sequence numbers, as a collective does. */
static ncclResult_t check_split(struct tutti_group *group, ncclComm_t parent, int color, int key, ncclComm_t *child,
                                const ncclConfig_t *config) {
    struct tutti_options options = parent->options;
    uint32_t number = tutti_split_number(parent);
    ncclResult_t result = tutti_check_pointer(child, "ncclCommSplit", "newcomm");
    return result || (result = tutti_options_read(config, &options))
               ? result
               : tutti_split_add(group, parent, number, color, key, &options, child);
}

ncclResult_t pncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm, ncclConfig_t *config) {
    struct tutti_group *group = tutti_group_enter();
    if (newcomm)
        *newcomm = NULL;
    ncclResult_t result = tutti_comm_check_handle(comm, "ncclCommSplit");
    if (!result && !comm->revoked)
        result = tutti_comm_check_ready(comm, "ncclCommSplit");
    return tutti_init_conclude(result ? result : check_split(group, comm, color, key, newcomm, config), newcomm, 1);
}
TUTTI_EXPORT(ncclCommSplit);

static ncclResult_t check_shrink(struct tutti_group *group, ncclComm_t comm, const int *ranks, int count,
                                 ncclComm_t *child, const ncclConfig_t *config, int flags) {
    bool *excluded = tutti_group_allocate(group, (size_t)comm->nranks * sizeof *excluded);
    struct tutti_options options = comm->options;
    if (flags & ~(NCCL_SHRINK_ABORT | TUTTI_SHRINK_MINORITY))
        return TUTTI_FAIL(ncclInvalidArgument,
                          "ncclCommShrink: shrinkFlags is %d, but may hold only NCCL_SHRINK_ABORT and "
                          "TUTTI_SHRINK_MINORITY",
                          flags);
    if (!excluded)
        return ncclSystemError;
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
    ncclResult_t result = tutti_options_read(config, &options);
    return result ? result : tutti_shrink_add(group, comm, excluded, flags, &options, child);
}

ncclResult_t pncclCommShrink(ncclComm_t comm, int *excludeRanksList, int excludeRanksCount, ncclComm_t *newcomm,
                             ncclConfig_t *config, int shrinkFlags) {
    struct tutti_group *group = tutti_group_enter();
    ncclResult_t result = check_output("ncclCommShrink", "newcomm", newcomm);
    if (!result)
        result = TUTTI_KEPT_OPEN(
            comm, "ncclCommShrink",
            check_shrink(group, comm, excludeRanksList, excludeRanksCount, newcomm, config, shrinkFlags));
    return tutti_init_conclude(result, newcomm, 1);
}
TUTTI_EXPORT(ncclCommShrink);

ncclResult_t pncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *uniqueId) {
    ncclResult_t result = tutti_check_pointer(uniqueId, "ncclCommGetUniqueId", "uniqueId");
    return result ? result : TUTTI_KEPT_OPEN(comm, "ncclCommGetUniqueId", tutti_grow_invite(comm, uniqueId));
}
TUTTI_EXPORT(ncclCommGetUniqueId);

static ncclResult_t check_grow(struct tutti_group *group, ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank,
                               ncclComm_t *child, const ncclConfig_t *config) {
    struct tutti_options options = comm->options;
    if (rank != -1)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommGrow: a rank that has the communicator passes rank -1, not %d",
                          rank);
    if (nranks <= comm->nranks || nranks > TUTTI_MAX_RANKS)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommGrow: nRanks is %d, but must be from %d to %d", nranks,
                          comm->nranks + 1, TUTTI_MAX_RANKS);
    ncclResult_t result = tutti_options_read(config, &options);
    return result ? result : tutti_grow_add(group, comm, nranks, id, &options, child);
}

ncclResult_t pncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId *uniqueId, int rank, ncclComm_t *newcomm,
                           ncclConfig_t *config) {
    if (!comm)
        return init_rank("ncclCommGrow", newcomm, nRanks, rank, 1, uniqueId, "uniqueId", config, NULL);
    struct tutti_group *group = tutti_group_enter();
    ncclResult_t result = check_output("ncclCommGrow", "newcomm", newcomm);
    if (!result)
        result =
            TUTTI_KEPT_OPEN(comm, "ncclCommGrow", check_grow(group, comm, nRanks, uniqueId, rank, newcomm, config));
    return tutti_init_conclude(result, newcomm, 1);
}
TUTTI_EXPORT(ncclCommGrow);
