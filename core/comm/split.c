/* This implements ncclCommSplit. The parent's ranks all-gather their colors and keys. Each color's first rank, its
 * leader, then starts a bootstrap root and tells the others where that is. Both exchanges are ordinary all-gathers on
 * the parent, unless it has been revoked. It then has no connections, so they go through its KVS. */
#include "core/comm/child.h"

#include "core/bootstrap/rpc.h"

#define PING_INTERVAL (200 * TUTTI_MILLISECOND)

struct split {
    struct tutti_child child;
    uint32_t number;
    struct color_key {
        int color, key;
    } * color_keys; /* this and the next are by the parent's ranks */
    struct tutti_contact *roots;
    int64_t next_ping;
};

static bool goes_before(const struct color_key *all, int a, int b) {
    return all[a].key != all[b].key ? all[a].key < all[b].key : a < b;
}

/* Runs between the two exchanges. A root that cannot start leaves its contact empty. */
static void find_rank_and_leader(void *argument) {
    struct split *split = argument;
    struct tutti_child *child = &split->child;
    const int own = child->leader = child->parent->rank;
    for (int other = 0; other < child->parent->nranks; other++) {
        child->members[other] = split->color_keys[other].color == split->color_keys[own].color;
        child->args.nranks += child->members[other];
        child->args.rank += child->members[other] && goes_before(split->color_keys, other, own);
        if (child->members[other] && goes_before(split->color_keys, other, child->leader))
            child->leader = other;
    }
    ncclResult_t result = child->comm && child->leader == own ? tutti_child_start_root(child) : ncclSuccess;
    if (result)
        tutti_health_escalate(&child->comm->health, result);
    split->roots[own] = child->rendezvous.root;
}

/* If a rank fails before it checks in, the child's other ranks can learn of that only through the parent. */
static void join(struct split *split) {
    struct tutti_child *child = &split->child;
    child->rendezvous.root = split->roots[child->leader];
    ncclResult_t result = child->comm && child->rendezvous.root.address.family ? tutti_child_join(child) : ncclSuccess;
    if (result)
        tutti_health_escalate(&child->parent->health, result);
    if (child->comm && !child->rendezvous.root.address.family)
        tutti_health_fail(&child->comm->health, ncclRemoteError, "%s could not start the rendezvous for a split",
                          tutti_child_name_member(child, child->leader).text);
}

static ncclResult_t take_step_in_band(struct tutti_child *child, int step) {
    if (step == 0)
        join((struct split *)child);
    return ncclSuccess;
}

/* A color asks only its own leader for the root, so that a rank's failure does not reach the other colors. A rank that
 * fails may be a leader, so it shares an empty contact. */
static ncclResult_t take_step_out_of_band(struct tutti_child *child, int step) {
    enum { LEAD = TUTTI_ALL_GATHER_LINGER, FOLLOW, LINGER };
    struct split *split = (struct split *)child;
    ncclComm_t parent = child->parent;
    ncclResult_t result = ncclSuccess;
    if (step < LEAD || step == LINGER)
        result = parent->options.ras->all_gather(parent, child->comm, split->number,
                                                 step < LEAD ? step : TUTTI_ALL_GATHER_LINGER, split->color_keys,
                                                 sizeof *split->color_keys);
    if (result)
        parent->options.ras->share_root(parent, NULL, split->number, parent->rank, &(struct tutti_contact){0});
    if (step == LEAD)
        find_rank_and_leader(split);
    if (child->comm && step == (child->leader == parent->rank ? LEAD : FOLLOW))
        result = parent->options.ras->share_root(parent, child->comm, split->number, child->leader,
                                                 &split->roots[child->leader]);
    if (step == FOLLOW && !result)
        join(split);
    return result;
}

/* No member can have finished the join while this rank has no peer infos, so a member that is gone has died. */
static void note_absence(void *context, int rank, enum tutti_reply reply, const void *payload, size_t size) {
    const struct tutti_child *child = context;
    if (reply == TUTTI_GONE && !child->comm->control.has_peer_infos)
        tutti_departure_fail(&child->parent->peers, rank, TUTTI_DIED, NULL);
}

/* Only the first death is flooded, and it may be an `_exit` in another color. So the leader pings its members. */
static void ping_members(struct tutti_child *child) {
    struct split *split = (struct split *)child;
    ncclComm_t parent = child->parent;
    if (child->leader != parent->rank || parent->peers.first_dead == TUTTI_NO_RANK || tutti_now() < split->next_ping ||
        !tutti_comm_try_keep_open(parent))
        return;
    tutti_rpc_run(&(struct tutti_rpc){.infos = parent->control.oob.peer_infos,
                                      .end = parent->nranks,
                                      .asked = child->members,
                                      .type = TUTTI_PING,
                                      .patience = PING_INTERVAL,
                                      .cancelled = {&parent->context.ended},
                                      .take = note_absence,
                                      .context = child});
    split->next_ping = tutti_now() + PING_INTERVAL;
    tutti_comm_allow_close(parent);
}

static ncclResult_t add_all_gather(struct tutti_group *group, struct split *split, uint32_t sequence, void *items,
                                   size_t item_size, void (*prepare)(void *)) {
    ncclComm_t parent = split->child.parent;
    return tutti_group_add(
        group, parent,
        &(struct tutti_operation){
            .backend = parent->host,
            .call = {.count = item_size, .collective = TUTTI_ALL_GATHER, .op = TUTTI_SPLIT_MARK, .in_place = true},
            .sequence = sequence,
            .input = (char *)items + (size_t)parent->rank * item_size,
            .output = items,
            .prepare = prepare,
            .argument = split});
}

/* The ranks of a revoked communicator may have stopped at different calls. */
uint32_t tutti_split_number(ncclComm_t parent) {
    uint32_t number = parent->revoked ? ~++parent->revoked_splits : tutti_comm_next_sequence(parent);
    tutti_comm_next_sequence(parent);
    return number;
}

ncclResult_t tutti_split_add(struct tutti_group *group, ncclComm_t parent, uint32_t number, int color, int key,
                             const struct tutti_options *options, ncclComm_t *child) {
    static const struct tutti_child_table in_band = {"ncclCommSplit", true, take_step_in_band, ping_members, NULL};
    static const struct tutti_child_table out_of_band = {"ncclCommSplit", false, take_step_out_of_band,
                                                         tutti_child_watch_members, NULL};
    const bool revoked = parent->revoked;
    const uint64_t id = tutti_hash(parent->id + number, &color, sizeof color);
    char origin[sizeof parent->health.name.origin];
    snprintf(origin, sizeof origin, "split %u (color %d)", ++parent->splits, color);
    ncclResult_t result =
        color == NCCL_SPLIT_NOCOLOR
            ? ncclSuccess
            : TUTTI_KEPT_OPEN(parent, "ncclCommSplit", tutti_child_create(parent, options, id, origin, child));
    if (result)
        return result;
    struct split *split = tutti_child_add(group, revoked ? &out_of_band : &in_band, sizeof *split, parent, *child);
    if (!split ||
        !(split->color_keys = tutti_group_allocate(group, (size_t)parent->nranks * sizeof *split->color_keys)) ||
        !(split->roots = tutti_group_allocate(group, (size_t)parent->nranks * sizeof *split->roots)))
        return ncclSystemError;
    split->number = number;
    split->color_keys[parent->rank] = (struct color_key){color, key};
    if (revoked || (result = add_all_gather(group, split, number, split->color_keys, sizeof *split->color_keys, NULL)))
        return result;
    return add_all_gather(group, split, number + 1, split->roots, sizeof *split->roots, find_rank_and_leader);
}
