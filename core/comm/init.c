#include "core/comm/init.h"

#include "core/bootstrap/rpc.h"
#include "core/comm/submit.h"

/* Plugins may log the id, so it uses only a part of the secret. It omits the root's IP, which may vary by rank. */
static uint64_t name_comm(const struct tutti_rendezvous *rendezvous) {
    const struct tutti_contact *root = &rendezvous->root;
    return rendezvous->comm_id
               ? rendezvous->comm_id
               : tutti_hash((uint32_t)root->secret.words[0], &root->address.port, sizeof root->address.port);
}

static ncclResult_t add_rank(struct tutti_group *group, const struct tutti_options *options,
                             const struct tutti_join_args *args, int device, ncclComm_t *comm) {
    ncclComm_t created = NULL;
    ncclResult_t result = tutti_comm_create(options, name_comm(args->rendezvous_list), device, &created);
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

ncclResult_t tutti_init_rank(struct tutti_group *group, const struct tutti_options *options,
                             struct tutti_join_args args, const ncclUniqueId *ids, ncclComm_t *comm) {
    struct tutti_settings settings;
    struct tutti_contact root;
    struct tutti_rendezvous *list = tutti_group_allocate(group, (size_t)args.rendezvous_count * sizeof *list);
    ncclResult_t result = list ? tutti_settings_load(&settings) : ncclSystemError;
    if (result == ncclSystemError && tutti_id_peek(&ids[tutti_join_own_root(&args)], &root))
        tutti_rpc_tell_root(&root, args.rank, result, tutti_last_error());
    if (result)
        return result;
    tutti_options_override(options, &settings);
    for (int i = 0; i < args.rendezvous_count && !result; i++)
        result = tutti_id_unpack(&ids[i], &settings, &list[i]);
    tutti_settings_free(&settings);
    args.rendezvous_list = list;
    if (!result && list->origin == TUTTI_FROM_COMM_ID) /* all ids are then the same */
        args.rendezvous_count = 1;
    return result ? result : add_rank(group, options, &args, -1, comm);
}

ncclResult_t tutti_init_all(struct tutti_group *group, const struct tutti_options *options, int count,
                            const int *devices, ncclComm_t *comms) {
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
