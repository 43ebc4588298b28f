#include "core/comm/regroup.h"

#include "core/comm/commit.h"
#include "core/comm/kvs_client.h"
#include "core/comm/split.h"

#include <stdlib.h>

/* A rank that leaves because the join failed may be missed before the reason has arrived. */
#define WAIT_AFTER_LOSS (100 * TUTTI_MILLISECOND)
#define COMPARISON_INTERVAL TUTTI_SECOND
#define COMPARISON_PATIENCE (100 * TUTTI_MILLISECOND)

struct shrink_notice {
    struct tutti_contact root; /* of the leader */
    uint64_t terms;
};

struct tutti_regroup {
    struct tutti_regroup *next;
    const char *function;
    ncclComm_t parent, child;
    struct tutti_key key;
    int leader;                         /* the parent's rank that has the notice of the rendezvous */
    bool *members;                      /* by the parent's ranks */
    struct tutti_color_key *color_keys; /* of a split; these too */
    struct tutti_rendezvous rendezvous;
    struct tutti_join_args args;
    uint32_t *generations; /* of a shrink, for each member */
    int64_t loss_seen_at, compared_at;
};

static struct tutti_regroup *add(struct tutti_group *group, const char *function, ncclComm_t parent, ncclComm_t child,
                                 struct tutti_key key) {
    struct tutti_member *made = child ? tutti_group_enlist(group, child) : NULL;
    if (made)
        made->is_new = made->awaited = true;
    struct tutti_regroup *regroup = tutti_group_allocate(group, sizeof *regroup), **end = &group->regroups;
    bool *members = tutti_group_allocate(group, (size_t)parent->nranks * sizeof *members);
    if (!regroup || !members || (child && !made) || !tutti_group_enlist(group, parent))
        return NULL;
    *regroup = (struct tutti_regroup){.function = function, .parent = parent, .child = child, .key = key};
    regroup->members = memset(members, true, (size_t)parent->nranks * sizeof *members);
    while (*end)
        end = &(*end)->next;
    if (child)
        child->executor.oversubscribed = parent->executor.oversubscribed;
    return *end = regroup;
}

static ncclResult_t add_commit(struct tutti_group *group, const struct tutti_regroup *regroup, bool allows_minority) {
    struct tutti_commit *commit = tutti_group_allocate(group, sizeof *commit);
    if (!commit)
        return ncclSystemError;
    *commit = (struct tutti_commit){.next = group->commits,
                                    .function = regroup->function,
                                    .parent = regroup->parent,
                                    .child = regroup->child,
                                    .members = regroup->members,
                                    .secret = &regroup->rendezvous.root.secret,
                                    .allows_minority = allows_minority};
    group->commits = commit;
    return ncclSuccess;
}

/* Gives an id that tells it from earlier shrinks with the same list; 0 if memory ran out. */
static uint64_t record_shrink(ncclComm_t parent, uint32_t terms) {
    uint32_t repeats = 0, *longer = realloc(parent->shrink_terms, (parent->shrink_count + 1) * sizeof *longer);
    if (!longer)
        return 0;
    parent->shrink_terms = longer;
    if (!parent->shrinks_with && !(parent->shrinks_with = calloc((size_t)parent->nranks, sizeof *parent->shrinks_with)))
        return 0;
    for (uint32_t i = 0; i < parent->shrink_count; i++)
        repeats += longer[i] == terms;
    longer[parent->shrink_count++] = terms;
    return tutti_hash(parent->id + repeats, &terms, sizeof terms) | 1;
}

ncclResult_t tutti_regroup_add_shrink(struct tutti_group *group, ncclComm_t parent, const bool *excluded,
                                      bool allows_minority, const struct tutti_options *options, ncclComm_t *child) {
    uint32_t terms = (uint32_t)tutti_hash(0, excluded, (size_t)parent->nranks * sizeof *excluded);
    uint32_t *generations = tutti_group_allocate(group, (size_t)parent->nranks * sizeof *generations);
    uint64_t id = generations ? record_shrink(parent, terms) : 0;
    if (!id)
        return TUTTI_OUT_OF_MEMORY("a shrink");
    for (int rank = 0; rank < parent->nranks; rank++)
        generations[rank] = excluded[rank] ? 0 : ++parent->shrinks_with[rank];
    ncclResult_t result = tutti_comm_create(options, id, parent->device, child);
    struct tutti_regroup *regroup = result ? NULL : add(group, "ncclCommShrink", parent, *child, (struct tutti_key){0});
    if (!regroup)
        return result ? result : ncclSystemError;
    for (int rank = parent->nranks - 1; rank >= 0; rank--) {
        regroup->members[rank] = !excluded[rank];
        regroup->leader = excluded[rank] ? regroup->leader : rank;
        regroup->args.nranks += !excluded[rank];
        regroup->args.rank += !excluded[rank] && rank < parent->rank;
    }
    regroup->args.terms = terms;
    regroup->generations = generations;
    return add_commit(group, regroup, allows_minority);
}

ncclResult_t tutti_regroup_add_split(struct tutti_group *group, ncclComm_t parent, int color, int key,
                                     ncclComm_t child) {
    struct tutti_key color_key = {TUTTI_KEY_COLOR, parent->regroupings, 0};
    struct tutti_regroup *regroup =
        add(group, "ncclCommSplit", parent, child, (struct tutti_key){TUTTI_KEY_RENDEZVOUS, color_key.generation, 0});
    if (!regroup ||
        !(regroup->color_keys = tutti_group_allocate(group, (size_t)parent->nranks * sizeof *regroup->color_keys)))
        return ncclSystemError;
    return tutti_kvs_client_post(parent, color_key, &(struct tutti_color_key){color, key},
                                 sizeof(struct tutti_color_key));
}

ncclResult_t tutti_regroup_add_grow(struct tutti_group *group, ncclComm_t parent, int nranks,
                                    const struct tutti_rendezvous *rendezvous, ncclComm_t child) {
    struct tutti_regroup *regroup =
        add(group, "ncclCommGrow", parent, child, (struct tutti_key){TUTTI_KEY_GROWTH, parent->growths++, 0});
    if (!regroup)
        return ncclSystemError;
    regroup->args = (struct tutti_join_args){.rank = parent->rank, .nranks = nranks};
    if (rendezvous)
        regroup->rendezvous = *rendezvous;
    return add_commit(group, regroup, false);
}

static ncclResult_t start_root(ncclComm_t parent, struct tutti_contact *contact, struct tutti_root **root) {
    *contact = (struct tutti_contact){.address = parent->control.oob.loop.contact.address};
    contact->address.port = 0;
    ncclResult_t result = tutti_random(&contact->secret, sizeof contact->secret);
    return result ? result : tutti_root_start(contact, false, root);
}

static void note_reply(void *context, int rank, enum tutti_reply reply, const char *payload, size_t size) {
    *(enum tutti_reply *)context = reply;
}

uint64_t tutti_regroup_name_growth(ncclComm_t parent) {
    return tutti_hash(parent->id + parent->growths, "grow", 4) | 1;
}

ncclResult_t tutti_regroup_invite(ncclComm_t parent, struct tutti_rendezvous *rendezvous) {
    struct tutti_key key = {TUTTI_KEY_GROWTH, parent->growths, 0};
    char notice[sizeof key + sizeof rendezvous->root];
    struct tutti_root *root = NULL;
    enum tutti_reply reply = TUTTI_GONE;
    *rendezvous = parent->invitation;
    if (parent->invitation_root && rendezvous->comm_id == tutti_regroup_name_growth(parent))
        return ncclSuccess;
    tutti_root_stop(parent->invitation_root);
    parent->invitation_root = NULL;
    *rendezvous = (struct tutti_rendezvous){.comm_id = tutti_regroup_name_growth(parent)};
    ncclResult_t result = start_root(parent, &rendezvous->root, &root);
    if (result)
        return result;
    memcpy(mempcpy(notice, &key, sizeof key), &rendezvous->root, sizeof rendezvous->root);
    struct tutti_rpc rpc = tutti_kvs_client_for(parent, &key, 0, 1);
    rpc.type = TUTTI_POST;
    rpc.question = notice;
    rpc.size = sizeof notice;
    rpc.take = note_reply;
    rpc.context = &reply;
    result = tutti_rpc_run(&rpc);
    if (!result && reply != TUTTI_ANSWERED)
        result = tutti_kvs_client_fail(parent, "ncclCommGetUniqueId", 0, reply);
    if (result)
        tutti_root_stop(root);
    parent->invitation_root = result ? NULL : root;
    parent->invitation = *rendezvous;
    return result;
}

/* ---- The steps. A thread may hold several of the ranks, so each step is taken for all before the next. An empty
 * notice tells those who wait that a step has failed. ---- */

static struct tutti_key key_of(const struct tutti_regroup *regroup, enum tutti_key_kind kind) {
    return (struct tutti_key){kind, regroup->key.generation, 0};
}

static size_t wishes_bytes(const struct tutti_regroup *regroup) {
    return (size_t)regroup->parent->nranks * sizeof *regroup->color_keys;
}

static ncclResult_t gather_wishes(struct tutti_regroup *regroup) {
    ncclComm_t parent = regroup->parent;
    if (!regroup->color_keys || parent->rank)
        return ncclSuccess;
    ncclResult_t result =
        tutti_kvs_client_fetch(parent, regroup->child, regroup->function, key_of(regroup, TUTTI_KEY_COLOR), 0,
                               parent->nranks, regroup->color_keys, sizeof *regroup->color_keys);
    ncclResult_t posted = tutti_kvs_client_post(parent, key_of(regroup, TUTTI_KEY_COLORS), regroup->color_keys,
                                                result ? 0 : wishes_bytes(regroup));
    return result ? result : posted;
}

static ncclResult_t find_place(struct tutti_regroup *regroup) {
    ncclComm_t parent = regroup->parent;
    if (!regroup->color_keys)
        return ncclSuccess;
    ncclResult_t result =
        tutti_kvs_client_fetch(parent, regroup->child, regroup->function, key_of(regroup, TUTTI_KEY_COLORS), 0, 1,
                               regroup->color_keys, wishes_bytes(regroup));
    if (result)
        return result;
    regroup->leader = tutti_split_place(regroup->color_keys, parent->nranks, parent->rank, &regroup->args);
    for (int rank = 0; rank < parent->nranks; rank++)
        regroup->members[rank] = regroup->color_keys[rank].color == regroup->color_keys[parent->rank].color;
    return ncclSuccess;
}

static ncclResult_t announce_shrink(struct tutti_regroup *regroup) {
    ncclComm_t parent = regroup->parent;
    ncclResult_t result = regroup->leader == parent->rank
                              ? start_root(parent, &regroup->rendezvous.root, &regroup->args.root)
                              : ncclSuccess;
    struct shrink_notice notice = {regroup->rendezvous.root, regroup->args.terms};
    ncclResult_t posted = tutti_kvs_post_to_each(&parent->control.kvs, TUTTI_KEY_SHRINK, regroup->generations,
                                                 parent->nranks, &notice, result ? 0 : sizeof notice);
    tutti_doorbell_ring(parent->control.oob.loop.doorbell);
    return result ? result : posted;
}

static struct tutti_key shrink_key(const struct tutti_regroup *regroup, int rank) {
    return (struct tutti_key){TUTTI_KEY_SHRINK, regroup->generations[rank], regroup->parent->rank};
}

#define LISTS_DIFFER "ncclCommShrink: ranks %d and %d were given different lists of ranks to exclude"

/* A leader that has another list is still joined, so that its root tells all who come there. */
static ncclResult_t find_root(struct tutti_regroup *regroup) {
    struct shrink_notice notice = {0};
    int leader = regroup->leader;
    ncclResult_t result =
        tutti_kvs_client_fetch(regroup->parent, regroup->child, regroup->function,
                               regroup->generations ? shrink_key(regroup, leader) : regroup->key, leader, leader + 1,
                               &notice, regroup->generations ? sizeof notice : sizeof notice.root);
    regroup->rendezvous.root = notice.root;
    if (!result && !notice.root.address.family)
        return TUTTI_FAIL(ncclInvalidUsage, LISTS_DIFFER, leader, regroup->parent->rank);
    return result;
}

static ncclResult_t call_rendezvous(struct tutti_regroup *regroup) {
    if (regroup->generations)
        return announce_shrink(regroup);
    if (!regroup->child || regroup->key.kind != TUTTI_KEY_RENDEZVOUS || regroup->leader != regroup->parent->rank)
        return ncclSuccess;
    ncclResult_t result = start_root(regroup->parent, &regroup->rendezvous.root, &regroup->args.root);
    ncclResult_t posted = tutti_kvs_client_post(regroup->parent, regroup->key, &regroup->rendezvous.root,
                                                result ? 0 : sizeof regroup->rendezvous.root);
    return result ? result : posted;
}

static ncclResult_t join_child(struct tutti_regroup *regroup) {
    struct tutti_join_args args = regroup->args;
    struct tutti_address address = regroup->parent->control.oob.loop.contact.address;
    if (!regroup->child)
        return ncclSuccess;
    ncclResult_t result = regroup->rendezvous.root.address.family ? ncclSuccess : find_root(regroup);
    if (result)
        return result;
    if (regroup->key.kind == TUTTI_KEY_GROWTH) {
        args.root = regroup->parent->invitation_root;
        regroup->parent->invitation_root = NULL;
    }
    args.rendezvous_list = &regroup->rendezvous;
    args.rendezvous_count = 1;
    args.address = &address;
    regroup->args.root = NULL;
    return tutti_comm_join(regroup->child, &args);
}

static ncclResult_t await_readers(struct tutti_regroup *regroup) {
    if (regroup->color_keys && !regroup->parent->rank)
        tutti_kvs_client_await_readers(regroup->parent, key_of(regroup, TUTTI_KEY_COLORS), regroup->parent->nranks);
    return ncclSuccess;
}

ncclResult_t tutti_regroups_join(struct tutti_regroup *regroups) {
    static __typeof__(find_place) *const steps[] = {gather_wishes, find_place, call_rendezvous, join_child,
                                                    await_readers};
    ncclResult_t result = ncclSuccess;
    for (size_t step = 0; step < sizeof steps / sizeof(void (*)(void)); step++) {
        for (struct tutti_regroup *regroup = regroups; regroup && !result; regroup = regroup->next) {
            if (!(result = tutti_comm_keep_open(regroup->parent, regroup->function))) {
                result = steps[step](regroup);
                tutti_comm_allow_close(regroup->parent);
            }
        }
    }
    for (struct tutti_regroup *regroup = regroups; regroup; regroup = regroup->next)
        tutti_root_stop(regroup->args.root);
    return result;
}

static void compare_terms(void *context, int rank, enum tutti_reply reply, const char *payload, size_t size) {
    const struct tutti_regroup *regroup = context;
    struct shrink_notice notice;
    if (size != sizeof notice)
        return;
    memcpy(&notice, payload, size);
    if (notice.terms != regroup->args.terms)
        tutti_health_fail(&regroup->child->health, ncclInvalidUsage, LISTS_DIFFER, rank, regroup->parent->rank);
}

/* Ranks whose lists give them different leaders never meet at a root. */
static void compare_with_neighbours(struct tutti_regroup *regroup) {
    ncclComm_t parent = regroup->parent;
    if (!regroup->compared_at)
        regroup->compared_at = tutti_now();
    if (tutti_now() - regroup->compared_at < COMPARISON_INTERVAL || parent->ended ||
        tutti_comm_keep_open(parent, regroup->function))
        return;
    for (int step = -1; step <= 1; step += 2) {
        int rank = parent->rank;
        do
            rank = (rank + step + parent->nranks) % parent->nranks;
        while (!regroup->members[rank]);
        struct tutti_key key = shrink_key(regroup, rank);
        struct tutti_rpc rpc = tutti_kvs_client_for(parent, &key, rank, rank + 1);
        rpc.patience = COMPARISON_PATIENCE;
        rpc.take = compare_terms;
        rpc.context = regroup;
        tutti_rpc_run(&rpc);
    }
    tutti_comm_allow_close(parent);
    regroup->compared_at = tutti_now();
}

/* Once a child has its peer infos, all have come, and its own connections show who dies. */
void tutti_regroups_watch(struct tutti_regroup *regroups) {
    for (struct tutti_regroup *regroup = regroups; regroup; regroup = regroup->next) {
        ncclComm_t parent = regroup->parent;
        int rank = 0;
        if (!regroup->child || regroup->child->control.has_peer_infos)
            continue;
        if (regroup->generations)
            compare_with_neighbours(regroup);
        while (rank < parent->nranks && !(regroup->members[rank] && parent->control.lost[rank]))
            rank++;
        if (rank == parent->nranks && !parent->ended)
            continue;
        if (!regroup->loss_seen_at)
            regroup->loss_seen_at = tutti_now();
        else if (tutti_now() - regroup->loss_seen_at > WAIT_AFTER_LOSS)
            tutti_health_fail(&regroup->child->health, ncclRemoteError,
                              "%s: rank %d of the old communicator has died or left it, and is needed in the new",
                              regroup->function, rank < parent->nranks ? rank : parent->rank);
    }
}
