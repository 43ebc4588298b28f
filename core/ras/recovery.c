#include "core/ras/ras.h"

#include "core/ras/agreement.h"
#include "plugins/common/array.h"

#define COMPARISON_INTERVAL TUTTI_SECOND
#define COMPARISON_PATIENCE (100 * TUTTI_MILLISECOND)
#define LISTS_DIFFER "ncclCommShrink: %s and %s were given different lists of ranks to exclude"

static bool on_went_on(void *comm, struct tutti_oob_connection *from, const void *payload, size_t size) {
    tutti_ras_of(comm)->recovery.successor = from->rank;
    return true;
}

const struct tutti_service tutti_recovery_service = {
    .handlers = (const struct tutti_handler[]){{TUTTI_WENT_ON, false, 0, on_went_on}, {0}}};

/* ---- The failed ranks ---- */

/* A rank that the others count as failed gets an error, since it cannot go on with them. */
static ncclResult_t check_own_rank(const struct tutti_agreement *agreement) {
    ncclComm_t comm = agreement->comm;
    if (comm->control.lost[comm->rank])
        return TUTTI_FAIL(ncclSystemError, "%s: this rank has dropped out, short of memory or descriptors",
                          agreement->function);
    for (int i = 0; i < agreement->verdict->count; i++)
        if (agreement->verdict->ranks[i] == comm->rank)
            return TUTTI_FAIL(ncclRemoteError, "%s: the others could not reach this rank, and count it as failed",
                              agreement->function);
    return ncclSuccess;
}

ncclResult_t tutti_agree_on_failed_ranks(ncclComm_t comm, int *ranks, int *count) {
    struct tutti_recovery *recovery = &tutti_ras_of(comm)->recovery;
    tutti_comm_fail_if_any_died(comm); /* ranks that wait for this one in a call must come here too */
    struct tutti_agreement agreement = {comm, "tuttiCommGetFailedRanks", recovery->agreements + 1,
                                        .verdict = recovery->verdict, .leader = recovery->verdict_leader};
    ncclResult_t result = agreement.verdict ? ncclSuccess : tutti_agreement_decide(&agreement);
    recovery->verdict = agreement.verdict;
    recovery->verdict_leader = agreement.leader;
    if (result || (result = tutti_agreement_settle(&agreement)) || (result = check_own_rank(&agreement)))
        return result;
    recovery->agreements++;
    *count = agreement.verdict->count;
    memcpy(ranks, agreement.verdict->ranks, (size_t)*count * sizeof *ranks);
    free(agreement.verdict);
    recovery->verdict = NULL;
    return ncclSuccess;
}

/* ---- Shrink ---- */

struct shrink {
    struct tutti_child child;
    uint32_t *generations; /* for each member */
    int64_t compared_at;
};

/* Each member puts this into the KVS. A member that has failed puts an empty value. */
struct shrink_value {
    struct tutti_contact root; /* of the leader */
    uint64_t terms;
};

static struct tutti_key shrink_key(const struct shrink *shrink, int rank) {
    return (struct tutti_key){TUTTI_KEY_SHRINK, shrink->generations[rank], shrink->child.parent->rank};
}

/* A rank joins its leader's root even if their lists differ, so that the root reports that to all ranks that come. */
static ncclResult_t take_shrink_step(struct tutti_child *child, int step) {
    const struct shrink *shrink = (struct shrink *)child;
    const int own = child->parent->rank, leader = child->leader;
    ncclResult_t result = step == 0 && leader == own ? tutti_child_start_root(child) : ncclSuccess;
    struct shrink_value value = {child->rendezvous.root, child->args.terms};
    if (step == 0 && child->args.root)
        tutti_root_expect(child->args.root, child->parent->control.oob.peer_infos, child->parent->nranks,
                          child->members);
    if (step == 0) {
        ncclResult_t stored = tutti_kvs_put_for_each(child->parent, TUTTI_KEY_SHRINK, shrink->generations, &value,
                                                     result ? 0 : sizeof value);
        return result ? result : stored;
    }
    if (step != 1 || (leader != own &&
                      (result = tutti_kvs_get(child->parent, child->comm, "ncclCommShrink", shrink_key(shrink, leader),
                                              leader, leader + 1, &value, sizeof value))))
        return result;
    child->rendezvous.root = value.root;
    return value.root.address.family
               ? tutti_child_join(child)
               : TUTTI_FAIL(ncclInvalidUsage, LISTS_DIFFER, tutti_child_name_member(child, leader).text,
                            tutti_child_name_member(child, own).text);
}

static void compare_terms(void *context, int rank, enum tutti_reply reply, const void *payload, size_t size) {
    const struct tutti_child *child = context;
    if (size == sizeof(struct shrink_value) && ((const struct shrink_value *)payload)->terms != child->args.terms)
        tutti_health_fail(&child->comm->health, ncclInvalidUsage, LISTS_DIFFER,
                          tutti_child_name_member(child, rank).text,
                          tutti_child_name_member(child, child->parent->rank).text);
}

/* Ranks whose lists give them different leaders never reach the same root, so neighbours compare their lists. */
static void watch_shrink(struct tutti_child *child) {
    struct shrink *shrink = (struct shrink *)child;
    ncclComm_t parent = child->parent;
    if (!shrink->compared_at)
        shrink->compared_at = tutti_now();
    if (tutti_now() - shrink->compared_at >= COMPARISON_INTERVAL && tutti_comm_try_keep_open(parent)) {
        for (int direction = -1; direction <= 1; direction += 2) {
            int rank = parent->rank;
            do
                rank = (rank + direction + parent->nranks) % parent->nranks;
            while (!child->members[rank]);
            struct tutti_key key = shrink_key(shrink, rank);
            struct tutti_rpc rpc = tutti_kvs_request(parent, &key, rank, rank + 1);
            rpc.patience = COMPARISON_PATIENCE;
            rpc.take = compare_terms;
            rpc.context = child;
            tutti_rpc_run(&rpc);
        }
        tutti_comm_allow_close(parent);
        shrink->compared_at = tutti_now();
    }
    tutti_child_watch_members(child);
}

/* Returns an id that tells the shrink from earlier ones with the same list; or 0 if memory ran out. */
static uint64_t record_shrink(ncclComm_t parent, uint32_t terms) {
    struct tutti_recovery *recovery = &tutti_ras_of(parent)->recovery;
    uint32_t repeats = 0;
    if (!TUTTI_RESERVE(recovery->shrink_terms, recovery->shrink_capacity, recovery->shrink_count + 1) ||
        (!recovery->shrinks_with &&
         !(recovery->shrinks_with = calloc((size_t)parent->nranks, sizeof *recovery->shrinks_with))))
        return 0;
    for (size_t i = 0; i < recovery->shrink_count; i++)
        repeats += recovery->shrink_terms[i] == terms;
    recovery->shrink_terms[recovery->shrink_count++] = terms;
    return tutti_hash(parent->id + repeats, &terms, sizeof terms) | 1;
}

ncclResult_t tutti_shrink_add(struct tutti_group *group, ncclComm_t parent, const bool *excluded, int flags,
                              const struct tutti_options *options, ncclComm_t *child) {
    static const struct tutti_child_table table = {"ncclCommShrink", false, take_shrink_step, watch_shrink,
                                                   tutti_commit};
    if (parent->death_reported)
        tutti_comm_fail_if_any_died(parent);
    if (flags & NCCL_SHRINK_ABORT)
        tutti_comm_revoke(parent);
    uint32_t terms = (uint32_t)tutti_hash(0, excluded, (size_t)parent->nranks * sizeof *excluded);
    uint32_t *generations = tutti_group_allocate(group, (size_t)parent->nranks * sizeof *generations);
    uint64_t id = generations ? record_shrink(parent, terms) : 0;
    if (!id)
        return TUTTI_OUT_OF_MEMORY("a shrink");
    for (int rank = 0; rank < parent->nranks; rank++)
        generations[rank] = excluded[rank] ? 0 : ++tutti_ras_of(parent)->recovery.shrinks_with[rank];
    ncclResult_t result = tutti_child_create(parent, options, id, "a shrunk communicator", child);
    struct shrink *shrink = result ? NULL : tutti_child_add(group, &table, sizeof *shrink, parent, *child);
    if (!shrink)
        return result ? result : ncclSystemError;
    for (int rank = parent->nranks - 1; rank >= 0; rank--) {
        shrink->child.members[rank] = !excluded[rank];
        shrink->child.leader = excluded[rank] ? shrink->child.leader : rank;
        shrink->child.args.nranks += !excluded[rank];
        shrink->child.args.rank += !excluded[rank] && rank < parent->rank;
    }
    shrink->child.args.terms = terms;
    shrink->child.allows_minority = flags & TUTTI_SHRINK_MINORITY;
    shrink->generations = generations;
    return ncclSuccess;
}

/* ---- Grow ---- */

struct grow {
    struct tutti_child child;
    struct tutti_key key;
};

static uint64_t name_next_grow(ncclComm_t parent) {
    return tutti_hash(parent->id + tutti_ras_of(parent)->recovery.growths, "grow", 4) | 1;
}

static void note_reply(void *context, int rank, enum tutti_reply reply, const void *payload, size_t size) {
    *(enum tutti_reply *)context = reply;
}

ncclResult_t tutti_grow_invite(ncclComm_t parent, ncclUniqueId *id) {
    struct tutti_recovery *recovery = &tutti_ras_of(parent)->recovery;
    struct tutti_kvs_put put = {.key = {TUTTI_KEY_GROWTH, recovery->growths, 0}};
    enum tutti_reply reply = TUTTI_GONE;
    if (!recovery->invitation_root || recovery->invitation.comm_id != name_next_grow(parent)) {
        struct tutti_root *root = NULL;
        struct tutti_rpc rpc = tutti_kvs_request(parent, NULL, 0, 1);
        rpc.type = TUTTI_KVS_PUT;
        rpc.question = &put;
        rpc.size = sizeof put;
        rpc.take = note_reply;
        rpc.context = &reply;
        tutti_root_stop(recovery->invitation_root);
        recovery->invitation_root = NULL;
        ncclResult_t result = tutti_contact_beside(&parent->control.oob.loop.contact.address, &put.value);
        if (!result && !(result = tutti_root_start(&put.value, false, &root)))
            tutti_root_expect(root, parent->control.oob.peer_infos, parent->nranks, NULL);
        if (!result && !(result = tutti_rpc_run(&rpc)) && reply != TUTTI_ANSWERED)
            result = tutti_kvs_fail(parent, "ncclCommGetUniqueId", 0, reply);
        if (result) {
            tutti_root_stop(root);
            return result;
        }
        recovery->invitation_root = root;
        recovery->invitation = (struct tutti_rendezvous){put.value, .comm_id = name_next_grow(parent)};
    }
    *id = tutti_id_pack(&recovery->invitation);
    return ncclSuccess;
}

/* A grow waits in step 1, as a shrink does, so that the puts of a group's other children come first. */
static ncclResult_t take_grow_step(struct tutti_child *child, int step) {
    struct tutti_recovery *recovery = &tutti_ras_of(child->parent)->recovery;
    struct tutti_contact *root = &child->rendezvous.root;
    ncclResult_t result = ncclSuccess;
    if (step != 1 ||
        (!root->address.family && (result = tutti_kvs_get(child->parent, child->comm, "ncclCommGrow",
                                                          ((struct grow *)child)->key, 0, 1, root, sizeof *root))))
        return result;
    child->args.root = recovery->invitation_root;
    recovery->invitation_root = NULL;
    return tutti_child_join(child);
}

ncclResult_t tutti_grow_add(struct tutti_group *group, ncclComm_t parent, int nranks, const ncclUniqueId *id,
                            const struct tutti_options *options, ncclComm_t *child) {
    static const struct tutti_child_table table = {"ncclCommGrow", false, take_grow_step, tutti_child_watch_members,
                                                   tutti_commit};
    struct tutti_rendezvous rendezvous = {0};
    ncclResult_t result = id ? tutti_id_unpack(id, &parent->settings, &rendezvous) : ncclSuccess;
    if (result || (result = tutti_child_create(parent, options, name_next_grow(parent), "a grown communicator", child)))
        return result;
    struct tutti_key key = {TUTTI_KEY_GROWTH, tutti_ras_of(parent)->recovery.growths++, 0};
    struct grow *grow = tutti_child_add(group, &table, sizeof *grow, parent, *child);
    if (!grow)
        return ncclSystemError;
    grow->key = key;
    grow->child.args = (struct tutti_join_args){.rank = parent->rank, .nranks = nranks};
    grow->child.rendezvous = rendezvous;
    return ncclSuccess;
}
