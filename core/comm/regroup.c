#include "core/comm/regroup.h"

#include "core/comm/asking.h"
#include "core/comm/commit.h"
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
    struct tutti_topic topic;
    int leader;                /* the parent's rank that has the notice of the meeting */
    bool *members;             /* by the parent's ranks */
    struct tutti_wish *wishes; /* of a split; these too */
    struct tutti_meeting meeting;
    struct tutti_join_args args;
    uint32_t *generations; /* of a shrink, for each member */
    int64_t loss_seen_at, compared_at;
};

static struct tutti_regroup *add(struct tutti_batch *batch, const char *function, ncclComm_t parent, ncclComm_t child,
                                 struct tutti_topic topic) {
    struct tutti_member *made = child ? tutti_batch_enlist(batch, child) : NULL;
    if (made)
        made->is_new = made->awaited = true;
    struct tutti_regroup *regroup = tutti_batch_allocate(batch, sizeof *regroup), **end = &batch->regroups;
    bool *members = tutti_batch_allocate(batch, (size_t)parent->nranks * sizeof *members);
    if (!regroup || !members || (child && !made) || !tutti_batch_enlist(batch, parent))
        return NULL;
    *regroup = (struct tutti_regroup){.function = function, .parent = parent, .child = child, .topic = topic};
    regroup->members = memset(members, true, (size_t)parent->nranks * sizeof *members);
    while (*end)
        end = &(*end)->next;
    if (child)
        child->executor.crowded = parent->executor.crowded;
    return *end = regroup;
}

static ncclResult_t add_commit(struct tutti_batch *batch, const struct tutti_regroup *regroup, bool allows_minority) {
    struct tutti_commit *commit = tutti_batch_allocate(batch, sizeof *commit);
    if (!commit)
        return ncclSystemError;
    *commit = (struct tutti_commit){.next = batch->commits,
                                    .function = regroup->function,
                                    .parent = regroup->parent,
                                    .child = regroup->child,
                                    .members = regroup->members,
                                    .secret = &regroup->meeting.root.secret,
                                    .allows_minority = allows_minority};
    batch->commits = commit;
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

ncclResult_t tutti_regroup_add_shrink(struct tutti_batch *batch, ncclComm_t parent, const bool *excluded,
                                      bool allows_minority, const struct tutti_options *options, ncclComm_t *child) {
    uint32_t terms = (uint32_t)tutti_hash(0, excluded, (size_t)parent->nranks * sizeof *excluded);
    uint32_t *generations = tutti_batch_allocate(batch, (size_t)parent->nranks * sizeof *generations);
    uint64_t id = generations ? record_shrink(parent, terms) : 0;
    if (!id)
        return TUTTI_OUT_OF_MEMORY("a shrink");
    for (int rank = 0; rank < parent->nranks; rank++)
        generations[rank] = excluded[rank] ? 0 : ++parent->shrinks_with[rank];
    ncclResult_t result = tutti_comm_create(options, id, parent->device, child);
    struct tutti_regroup *regroup =
        result ? NULL : add(batch, "ncclCommShrink", parent, *child, (struct tutti_topic){0});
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
    return add_commit(batch, regroup, allows_minority);
}

ncclResult_t tutti_regroup_add_split(struct tutti_batch *batch, ncclComm_t parent, int color, int key,
                                     ncclComm_t child) {
    struct tutti_topic wish = {TUTTI_NOTICE_WISH, parent->regroupings, 0};
    struct tutti_regroup *regroup =
        add(batch, "ncclCommSplit", parent, child, (struct tutti_topic){TUTTI_NOTICE_MEETING, wish.generation, 0});
    if (!regroup || !(regroup->wishes = tutti_batch_allocate(batch, (size_t)parent->nranks * sizeof *regroup->wishes)))
        return ncclSystemError;
    return tutti_asking_post(parent, wish, &(struct tutti_wish){color, key}, sizeof(struct tutti_wish));
}

ncclResult_t tutti_regroup_add_grow(struct tutti_batch *batch, ncclComm_t parent, int nranks,
                                    const struct tutti_meeting *meeting, ncclComm_t child) {
    struct tutti_regroup *regroup =
        add(batch, "ncclCommGrow", parent, child, (struct tutti_topic){TUTTI_NOTICE_GROWTH, parent->growths++, 0});
    if (!regroup)
        return ncclSystemError;
    regroup->args = (struct tutti_join_args){.rank = parent->rank, .nranks = nranks};
    if (meeting)
        regroup->meeting = *meeting;
    return add_commit(batch, regroup, false);
}

static ncclResult_t start_root(ncclComm_t parent, struct tutti_contact *contact, struct tutti_root **root) {
    *contact = (struct tutti_contact){.address = parent->watcher.mesh.hub.contact.address};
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

ncclResult_t tutti_regroup_invite(ncclComm_t parent, struct tutti_meeting *meeting) {
    struct tutti_topic topic = {TUTTI_NOTICE_GROWTH, parent->growths, 0};
    char notice[sizeof topic + sizeof meeting->root];
    struct tutti_root *root = NULL;
    enum tutti_reply reply = TUTTI_GONE;
    *meeting = parent->invitation;
    if (parent->invitation_root && meeting->comm_id == tutti_regroup_name_growth(parent))
        return ncclSuccess;
    tutti_root_stop(parent->invitation_root);
    parent->invitation_root = NULL;
    *meeting = (struct tutti_meeting){.comm_id = tutti_regroup_name_growth(parent)};
    ncclResult_t result = start_root(parent, &meeting->root, &root);
    if (result)
        return result;
    memcpy(mempcpy(notice, &topic, sizeof topic), &meeting->root, sizeof meeting->root);
    struct tutti_survey survey = tutti_asking_for(parent, &topic, 0, 1);
    survey.type = TUTTI_POST;
    survey.question = notice;
    survey.size = sizeof notice;
    survey.take = note_reply;
    survey.context = &reply;
    result = tutti_survey_run(&survey);
    if (!result && reply != TUTTI_ANSWERED)
        result = tutti_asking_fail(parent, "ncclCommGetUniqueId", 0, reply);
    if (result)
        tutti_root_stop(root);
    parent->invitation_root = result ? NULL : root;
    parent->invitation = *meeting;
    return result;
}

/* ---- The steps. A thread may hold several of the ranks, so each step is taken for all before the next. An empty
 * notice tells those who wait that a step has failed. ---- */

static struct tutti_topic topic_of(const struct tutti_regroup *regroup, enum tutti_notice_kind kind) {
    return (struct tutti_topic){kind, regroup->topic.generation, 0};
}

static size_t wishes_bytes(const struct tutti_regroup *regroup) {
    return (size_t)regroup->parent->nranks * sizeof *regroup->wishes;
}

static ncclResult_t gather_wishes(struct tutti_regroup *regroup) {
    ncclComm_t parent = regroup->parent;
    if (!regroup->wishes || parent->rank)
        return ncclSuccess;
    ncclResult_t result =
        tutti_asking_fetch(parent, regroup->child, regroup->function, topic_of(regroup, TUTTI_NOTICE_WISH), 0,
                           parent->nranks, regroup->wishes, sizeof *regroup->wishes);
    ncclResult_t posted = tutti_asking_post(parent, topic_of(regroup, TUTTI_NOTICE_WISHES), regroup->wishes,
                                            result ? 0 : wishes_bytes(regroup));
    return result ? result : posted;
}

static ncclResult_t find_place(struct tutti_regroup *regroup) {
    ncclComm_t parent = regroup->parent;
    if (!regroup->wishes)
        return ncclSuccess;
    ncclResult_t result =
        tutti_asking_fetch(parent, regroup->child, regroup->function, topic_of(regroup, TUTTI_NOTICE_WISHES), 0, 1,
                           regroup->wishes, wishes_bytes(regroup));
    if (result)
        return result;
    regroup->leader = tutti_split_place(regroup->wishes, parent->nranks, parent->rank, &regroup->args);
    for (int rank = 0; rank < parent->nranks; rank++)
        regroup->members[rank] = regroup->wishes[rank].color == regroup->wishes[parent->rank].color;
    return ncclSuccess;
}

static ncclResult_t announce_shrink(struct tutti_regroup *regroup) {
    ncclComm_t parent = regroup->parent;
    ncclResult_t result =
        regroup->leader == parent->rank ? start_root(parent, &regroup->meeting.root, &regroup->args.root) : ncclSuccess;
    struct shrink_notice notice = {regroup->meeting.root, regroup->args.terms};
    ncclResult_t posted =
        tutti_bulletin_post_to_each(&parent->watcher.bulletin, TUTTI_NOTICE_SHRINK, regroup->generations,
                                    parent->nranks, &notice, result ? 0 : sizeof notice);
    tutti_bell_ring(parent->watcher.mesh.hub.bell);
    return result ? result : posted;
}

static struct tutti_topic shrink_topic(const struct tutti_regroup *regroup, int rank) {
    return (struct tutti_topic){TUTTI_NOTICE_SHRINK, regroup->generations[rank], regroup->parent->rank};
}

#define LISTS_DIFFER "ncclCommShrink: ranks %d and %d were given different lists of ranks to exclude"

/* A leader that has another list is still joined, so that its root tells all who come there. */
static ncclResult_t find_root(struct tutti_regroup *regroup) {
    struct shrink_notice notice = {0};
    int leader = regroup->leader;
    ncclResult_t result =
        tutti_asking_fetch(regroup->parent, regroup->child, regroup->function,
                           regroup->generations ? shrink_topic(regroup, leader) : regroup->topic, leader, leader + 1,
                           &notice, regroup->generations ? sizeof notice : sizeof notice.root);
    regroup->meeting.root = notice.root;
    if (!result && !notice.root.address.family)
        return TUTTI_FAIL(ncclInvalidUsage, LISTS_DIFFER, leader, regroup->parent->rank);
    return result;
}

static ncclResult_t call_meeting(struct tutti_regroup *regroup) {
    if (regroup->generations)
        return announce_shrink(regroup);
    if (!regroup->child || regroup->topic.kind != TUTTI_NOTICE_MEETING || regroup->leader != regroup->parent->rank)
        return ncclSuccess;
    ncclResult_t result = start_root(regroup->parent, &regroup->meeting.root, &regroup->args.root);
    ncclResult_t posted = tutti_asking_post(regroup->parent, regroup->topic, &regroup->meeting.root,
                                            result ? 0 : sizeof regroup->meeting.root);
    return result ? result : posted;
}

static ncclResult_t join_child(struct tutti_regroup *regroup) {
    struct tutti_join_args args = regroup->args;
    struct tutti_address address = regroup->parent->watcher.mesh.hub.contact.address;
    if (!regroup->child)
        return ncclSuccess;
    ncclResult_t result = regroup->meeting.root.address.family ? ncclSuccess : find_root(regroup);
    if (result)
        return result;
    if (regroup->topic.kind == TUTTI_NOTICE_GROWTH) {
        args.root = regroup->parent->invitation_root;
        regroup->parent->invitation_root = NULL;
    }
    args.meetings = &regroup->meeting;
    args.meeting_count = 1;
    args.address = &address;
    regroup->args.root = NULL;
    return tutti_comm_join(regroup->child, &args);
}

static ncclResult_t await_readers(struct tutti_regroup *regroup) {
    if (regroup->wishes && !regroup->parent->rank)
        tutti_asking_await_readers(regroup->parent, topic_of(regroup, TUTTI_NOTICE_WISHES), regroup->parent->nranks);
    return ncclSuccess;
}

ncclResult_t tutti_regroups_join(struct tutti_regroup *regroups) {
    static __typeof__(find_place) *const steps[] = {gather_wishes, find_place, call_meeting, join_child, await_readers};
    ncclResult_t result = ncclSuccess;
    for (size_t step = 0; step < sizeof steps / sizeof(void (*)(void)); step++) {
        for (struct tutti_regroup *regroup = regroups; regroup && !result; regroup = regroup->next) {
            if (!(result = tutti_comm_hold(regroup->parent, regroup->function))) {
                result = steps[step](regroup);
                tutti_comm_let_go(regroup->parent);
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
        tutti_comm_hold(parent, regroup->function))
        return;
    for (int step = -1; step <= 1; step += 2) {
        int rank = parent->rank;
        do
            rank = (rank + step + parent->nranks) % parent->nranks;
        while (!regroup->members[rank]);
        struct tutti_topic topic = shrink_topic(regroup, rank);
        struct tutti_survey survey = tutti_asking_for(parent, &topic, rank, rank + 1);
        survey.patience = COMPARISON_PATIENCE;
        survey.take = compare_terms;
        survey.context = regroup;
        tutti_survey_run(&survey);
    }
    tutti_comm_let_go(parent);
    regroup->compared_at = tutti_now();
}

/* Once a child has its roster, all have come, and its own connections show who dies. */
void tutti_regroups_watch(struct tutti_regroup *regroups) {
    for (struct tutti_regroup *regroup = regroups; regroup; regroup = regroup->next) {
        ncclComm_t parent = regroup->parent;
        int rank = 0;
        if (!regroup->child || regroup->child->watcher.has_roster)
            continue;
        if (regroup->generations)
            compare_with_neighbours(regroup);
        while (rank < parent->nranks && !(regroup->members[rank] && parent->watcher.lost[rank]))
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
