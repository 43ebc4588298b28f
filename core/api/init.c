/* The calls that make communicators. */
#include "core/api/init.h"

#include "core/api/export.h"
#include "core/api/group.h"
#include "core/bootstrap/rpc.h"
#include "core/comm/regroup.h"
#include "core/comm/split.h"

ncclResult_t pncclGetUniqueId(ncclUniqueId *uniqueId) {
    struct tutti_settings settings;
    ncclResult_t result = tutti_check_pointer(uniqueId, "ncclGetUniqueId", "uniqueId");
    if (!result)
        result = tutti_settings_load(&settings);
    if (result)
        return result;
    result = tutti_id_create(&settings, uniqueId);
    tutti_settings_free(&settings);
    return result;
}
TUTTI_EXPORT(ncclGetUniqueId);

/* Plugins may log the number, so only a part of the secret goes into it. Ranks may know a root by different addresses.
 */
static uint64_t name_rendezvous(const struct tutti_rendezvous *rendezvous) {
    if (rendezvous->comm_id)
        return rendezvous->comm_id;
    return tutti_hash((uint32_t)rendezvous->root.secret.words[0], &rendezvous->root.address.port,
                      sizeof rendezvous->root.address.port);
}

static ncclResult_t add_rank(struct tutti_group *group, const struct tutti_options *options,
                             const struct tutti_join_args *args, int device, ncclComm_t *comm) {
    ncclComm_t created = NULL;
    ncclResult_t result = tutti_comm_create(options, name_rendezvous(args->rendezvous_list), device, &created);
    struct tutti_member *member = result ? NULL : tutti_group_enlist(group, created);
    *comm = created;
    if (!member) {
        result = result ? result : ncclSystemError;
        tutti_rpc_tell_root(&args->rendezvous_list[tutti_join_own_root(args)].root, args->rank, result,
                            tutti_last_error());
        tutti_root_stop(args->root);
        return result;
    }
    member->is_new = true;
    member->awaited = created->options.blocking;
    return tutti_comm_join(created, args);
}

/* A call that fails gives no communicator. One that fails later, in its group or in the background, leaves a handle
 * to be destroyed. Another thread may abort a communicator while this one waits for it. */
ncclResult_t tutti_init_conclude(ncclResult_t result, ncclComm_t *comms, int count) {
    for (int i = 0; comms && i < count && comms[i]; i++)
        comms[i]->references++;
    result = tutti_group_leave(result);
    for (int i = 0; comms && i < count && comms[i]; i++) {
        ncclComm_t comm = comms[i];
        if (result && result != ncclInProgress) {
            tutti_comm_abort(comm);
            comms[i] = NULL;
        }
        tutti_comm_unref(comm);
    }
    return result;
}

static ncclResult_t check_size(const char *function, int nranks) {
    if (nranks >= 1 && nranks <= TUTTI_MAX_RANKS)
        return ncclSuccess;
    return TUTTI_FAIL(ncclInvalidArgument, "%s: the number of ranks is %d, but must be from 1 to %d", function, nranks,
                      TUTTI_MAX_RANKS);
}

static ncclResult_t check_join_args(const char *function, const struct tutti_join_args *args) {
    ncclResult_t result = check_size(function, args->nranks);
    if (!result && (args->rank < 0 || args->rank >= args->nranks))
        return TUTTI_FAIL(ncclInvalidArgument, "%s: rank %d is not one of 0 to %d", function, args->rank,
                          args->nranks - 1);
    if (!result && (args->rendezvous_count < 1 || args->rendezvous_count > args->nranks))
        return TUTTI_FAIL(ncclInvalidArgument, "%s: nId is %d, but must be from 1 to the number of ranks, %d", function,
                          args->rendezvous_count, args->nranks);
    return result;
}

static ncclResult_t read_ids(struct tutti_group *group, const ncclUniqueId *ids, const struct tutti_options *options,
                             struct tutti_join_args *args) {
    struct tutti_settings settings;
    struct tutti_rendezvous *rendezvous_list =
        tutti_group_allocate(group, (size_t)args->rendezvous_count * sizeof *rendezvous_list);
    ncclResult_t result = rendezvous_list ? tutti_settings_load(&settings) : ncclSystemError;
    struct tutti_contact root;
    if (result == ncclSystemError && tutti_id_peek(&ids[tutti_join_own_root(args)], &root))
        tutti_rpc_tell_root(&root, args->rank, result, tutti_last_error());
    if (result)
        return result;
    tutti_options_override(options, &settings);
    for (int i = 0; i < args->rendezvous_count && !result; i++)
        result = tutti_id_unpack(&ids[i], &settings, &rendezvous_list[i]);
    tutti_settings_free(&settings);
    args->rendezvous_list = rendezvous_list;
    /* Under NCCL_COMM_ID all ids are the same. */
    if (!result && rendezvous_list->origin == TUTTI_FROM_COMM_ID)
        args->rendezvous_count = 1;
    return result;
}

static ncclResult_t init_rank(const char *function, ncclComm_t *comm, struct tutti_join_args args,
                              const ncclUniqueId *ids, const char *ids_name, const ncclConfig_t *config,
                              const tuttiOptions_t *own) {
    struct tutti_options options = TUTTI_DEFAULT_OPTIONS;
    struct tutti_group *group = tutti_group_enter();
    ncclResult_t result = tutti_check_pointer(comm, function, "comm");
    if (!result) {
        *comm = NULL;
        result = tutti_check_pointer(ids, function, ids_name);
    }
    if (!result)
        result = check_join_args(function, &args);
    if (!result)
        result = tutti_options_read(config, &options);
    if (!result)
        result = tutti_options_read_own(own, &options);
    if (!result)
        result = read_ids(group, ids, &options, &args);
    if (!result)
        result = add_rank(group, &options, &args, -1, comm);
    return tutti_init_conclude(result, comm, 1);
}

ncclResult_t tutti_init_rank(const char *function, ncclComm_t *comm, struct tutti_join_args args,
                             const ncclUniqueId *ids, const char *ids_name, const ncclConfig_t *config) {
    return init_rank(function, comm, args, ids, ids_name, config, NULL);
}

ncclResult_t tuttiCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                               const tuttiOptions_t *options) {
    struct tutti_join_args args = {.rank = rank, .nranks = nranks, .rendezvous_count = 1};
    return init_rank("tuttiCommInitRank", comm, args, &commId, "commId", NULL, options);
}

ncclResult_t pncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    struct tutti_join_args args = {.rank = rank, .nranks = nranks, .rendezvous_count = 1};
    return tutti_init_rank("ncclCommInitRank", comm, args, &commId, "commId", NULL);
}
TUTTI_EXPORT(ncclCommInitRank);

ncclResult_t pncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                     ncclConfig_t *config) {
    struct tutti_join_args args = {.rank = rank, .nranks = nranks, .rendezvous_count = 1};
    return tutti_init_rank("ncclCommInitRankConfig", comm, args, &commId, "commId", config);
}
TUTTI_EXPORT(ncclCommInitRankConfig);

ncclResult_t pncclCommInitRankScalable(ncclComm_t *newcomm, int nranks, int myrank, int nId, ncclUniqueId *commIds,
                                       ncclConfig_t *config) {
    struct tutti_join_args args = {.rank = myrank, .nranks = nranks, .rendezvous_count = nId};
    return tutti_init_rank("ncclCommInitRankScalable", newcomm, args, commIds, "commIds", config);
}
TUTTI_EXPORT(ncclCommInitRankScalable);

static ncclResult_t add_all_ranks(struct tutti_group *group, const struct tutti_options *options, ncclComm_t *comms,
                                  int count, const int *devices) {
    struct tutti_settings settings;
    struct tutti_rendezvous rendezvous;
    struct tutti_join_args args = {.nranks = count, .rendezvous_list = &rendezvous, .rendezvous_count = 1};
    ncclResult_t result = tutti_settings_load(&settings);
    if (result)
        return result;
    result = tutti_rendezvous_host_locally(&settings, false, &rendezvous, &args.root);
    tutti_settings_free(&settings);
    for (; args.rank < count && !result; args.rank++, args.root = NULL)
        result = add_rank(group, options, &args, devices ? devices[args.rank] : args.rank, &comms[args.rank]);
    return result;
}

ncclResult_t pncclCommInitAll(ncclComm_t *comm, int ndev, const int *devlist) {
    struct tutti_group *group = tutti_group_enter();
    ncclResult_t result = tutti_check_pointer(comm, "ncclCommInitAll", "comm");
    if (!result)
        result = check_size("ncclCommInitAll", ndev);
    if (result)
        return tutti_group_leave(result);
    for (int rank = 0; rank < ndev; rank++)
        comm[rank] = NULL;
    for (int rank = 0; devlist && rank < ndev && !result; rank++)
        if (devlist[rank] < 0)
            result = TUTTI_FAIL(ncclInvalidArgument, "ncclCommInitAll: devlist[%d] is %d", rank, devlist[rank]);
    return tutti_init_conclude(result ? result : add_all_ranks(group, &TUTTI_DEFAULT_OPTIONS, comm, ndev, devlist),
                               comm, ndev);
}
TUTTI_EXPORT(ncclCommInitAll);

ncclResult_t tutti_init_alone(ncclComm_t *comm, const struct tutti_options *options) {
    return tutti_init_conclude(add_all_ranks(tutti_group_enter(), options, comm, 1, &(int){-1}), comm, 1);
}

static ncclResult_t add_split(struct tutti_group *group, ncclComm_t parent, int color, int key, ncclComm_t *child,
                              const ncclConfig_t *config) {
    struct tutti_options options = parent->options;
    bool revoked = parent->revoked;
    uint32_t sequence = revoked ? ~++parent->regroupings : tutti_comm_next_sequence(parent);
    tutti_comm_next_sequence(parent);
    if (color < 0 && color != NCCL_SPLIT_NOCOLOR)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommSplit: color %d is negative, and not NCCL_SPLIT_NOCOLOR",
                          color);
    ncclResult_t result = tutti_check_pointer(child, "ncclCommSplit", "newcomm");
    if (!result)
        result = tutti_options_read(config, &options);
    if (!result && color != NCCL_SPLIT_NOCOLOR)
        result =
            tutti_comm_create(&options, tutti_hash(parent->id + sequence, &color, sizeof color), parent->device, child);
    if (!result && revoked)
        return tutti_regroup_add_split(group, parent, color, key, *child);
    return result ? result : tutti_split_add(group, parent, sequence, color, key, *child);
}

ncclResult_t pncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm, ncclConfig_t *config) {
    struct tutti_group *group = tutti_group_enter();
    if (newcomm)
        *newcomm = NULL;
    ncclResult_t result = tutti_comm_check_handle(comm, "ncclCommSplit");
    if (!result && !comm->revoked)
        result = tutti_comm_check_ready(comm, "ncclCommSplit");
    return tutti_init_conclude(result ? result : add_split(group, comm, color, key, newcomm, config), newcomm, 1);
}
TUTTI_EXPORT(ncclCommSplit);
