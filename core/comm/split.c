#include "core/comm/split.h"

#include "core/bootstrap/rpc.h"
#include "core/transport/departure.h"

#define ROLL_CALL_INTERVAL (200 * TUTTI_MILLISECOND)

struct tutti_split {
    struct tutti_split *next;
    ncclComm_t parent, child;
    struct tutti_address address;
    struct tutti_color_key *color_keys; /* these two by the parent's ranks */
    struct tutti_contact *roots;
    int first; /* the parent's rank that becomes the child's rank 0 */
    struct tutti_join_args args;
    bool *of_other_colors;
    int64_t next_roll_call;
};

static bool goes_before(const struct tutti_color_key *color_keys, int a, int b) {
    return color_keys[a].key != color_keys[b].key ? color_keys[a].key < color_keys[b].key : a < b;
}

int tutti_split_place(const struct tutti_color_key *color_keys, int nranks, int rank, struct tutti_join_args *args) {
    int first = rank;
    for (int other = 0; other < nranks; other++) {
        if (color_keys[other].color != color_keys[rank].color)
            continue;
        args->nranks++;
        args->rank += goes_before(color_keys, other, rank);
        if (goes_before(color_keys, other, first))
            first = other;
    }
    return first;
}

/* Runs between the two all-gathers. A root that cannot start leaves its contact empty. */
static void find_place(struct tutti_operation *operation) {
    struct tutti_split *split = operation->context;
    int own = split->parent->rank;
    split->first = tutti_split_place(split->color_keys, split->parent->nranks, own, &split->args);
    if (!split->child || split->first != own)
        return;
    struct tutti_contact contact = {.address = split->address};
    contact.address.port = 0;
    ncclResult_t result = tutti_random(&contact.secret, sizeof contact.secret);
    if (!result)
        result = tutti_root_start(&contact, false, &split->args.root);
    if (result)
        tutti_health_escalate(&split->child->health, result);
    else
        split->roots[own] = contact;
}

static struct tutti_operation gather_in_place(ncclComm_t parent, uint32_t sequence, void *array, size_t item_size) {
    return (struct tutti_operation){
        .call = {.count = item_size, .collective = TUTTI_ALL_GATHER, .op = TUTTI_SPLIT_MARK, .in_place = true},
        .sequence = sequence,
        .input = (char *)array + (size_t)parent->rank * item_size,
        .output = array,
    };
}

ncclResult_t tutti_split_add(struct tutti_group *group, ncclComm_t parent, uint32_t sequence, int color, int key,
                             ncclComm_t child) {
    struct tutti_split *split = tutti_group_allocate(group, sizeof *split);
    struct tutti_color_key *color_keys = tutti_group_allocate(group, (size_t)parent->nranks * sizeof *color_keys);
    struct tutti_contact *roots = tutti_group_allocate(group, (size_t)parent->nranks * sizeof *roots);
    bool *of_other_colors = tutti_group_allocate(group, (size_t)parent->nranks * sizeof *of_other_colors);
    struct tutti_member *member = child ? tutti_group_enlist(group, child) : NULL;
    if (member)
        member->is_new = member->awaited = true;
    if (!split || !color_keys || !roots || !of_other_colors || (child && !member))
        return ncclSystemError;
    *split = (struct tutti_split){.next = group->splits,
                                  .parent = parent,
                                  .child = child,
                                  .address = parent->control.oob.loop.contact.address,
                                  .color_keys = color_keys,
                                  .roots = roots,
                                  .of_other_colors = of_other_colors};
    group->splits = split;
    color_keys[parent->rank] = (struct tutti_color_key){color, key};
    roots[parent->rank] = (struct tutti_contact){0};
    /* The child's peer infos does not show the parent's other ranks, which still want the CPUs. */
    if (child)
        child->executor.oversubscribed = parent->executor.oversubscribed;

    struct tutti_operation first = gather_in_place(parent, sequence, color_keys, sizeof *color_keys);
    struct tutti_operation second = gather_in_place(parent, sequence + 1, roots, sizeof *roots);
    second.prepare = find_place;
    second.context = split;
    ncclResult_t result = tutti_group_add(group, parent, &first);
    return result ? result : tutti_group_add(group, parent, &second);
}

/* The child's other ranks cannot know of a rank that fails before it checks in, except through the parent. */
static void join_child(struct tutti_split *split) {
    struct tutti_rendezvous rendezvous = {.root = split->roots[split->first]};
    struct tutti_join_args args = split->args;
    args.rendezvous_list = &rendezvous;
    args.rendezvous_count = 1;
    args.address = &split->address;
    ncclResult_t result = rendezvous.root.address.family ? tutti_comm_join(split->child, &args) : ncclSuccess;
    if (result)
        tutti_health_escalate(&split->parent->health, result);
    if (!rendezvous.root.address.family)
        tutti_health_fail(&split->child->health, ncclRemoteError,
                          "rank %d of the parent could not start the rendezvous for a split", split->first);
}

void tutti_splits_finish(struct tutti_split *splits, bool gathered) {
    for (struct tutti_split *split = splits; split; split = split->next) {
        if (gathered && split->child)
            join_child(split);
        else
            tutti_root_stop(split->args.root);
    }
}

/* No rank has finished the join while this one has no peer infos. */
static void note_absence(void *context, int rank, enum tutti_reply reply, const char *payload, size_t size) {
    struct tutti_split *split = context;
    if (reply == TUTTI_GONE && !split->child->control.has_peer_infos)
        tutti_departure_fail(&split->parent->peers, rank, TUTTI_DIED, NULL);
}

/* Only the first death is flooded, and that may be the `_exit` of another color's rank. So the child's first rank looks
 * for its own. */
static void call_the_roll(struct tutti_split *split) {
    ncclComm_t parent = split->parent;
    for (int rank = 0; rank < parent->nranks; rank++)
        split->of_other_colors[rank] = split->color_keys[rank].color != split->color_keys[parent->rank].color;
    tutti_rpc_run(&(struct tutti_rpc){.infos = parent->control.oob.peer_infos,
                                      .end = parent->nranks,
                                      .skipped = split->of_other_colors,
                                      .type = TUTTI_SHOW_CALL_LOG,
                                      .patience = ROLL_CALL_INTERVAL,
                                      .cancelled = {&parent->ended},
                                      .take = note_absence,
                                      .context = split});
    split->next_roll_call = tutti_now() + ROLL_CALL_INTERVAL;
}

void tutti_splits_watch(struct tutti_split *splits) {
    for (struct tutti_split *split = splits; split; split = split->next) {
        ncclComm_t parent = split->parent;
        if (!split->child || split->first != parent->rank || split->child->control.has_peer_infos ||
            parent->peers.first_dead == TUTTI_NO_RANK || tutti_now() < split->next_roll_call ||
            !tutti_comm_try_keep_open(parent))
            continue;
        call_the_roll(split);
        tutti_comm_allow_close(parent);
    }
}
