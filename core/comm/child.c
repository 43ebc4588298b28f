#include "core/comm/child.h"

#include "core/bootstrap/names.h"
#include "core/comm/profiling.h"
#include "core/util/backoff.h"

/* When a rank leaves because the join failed, its loss may be seen before the reason for the failure arrives. */
#define WAIT_AFTER_LOSS (100 * TUTTI_MILLISECOND)
#define ORPHAN_TIME (500 * TUTTI_MILLISECOND)

ncclResult_t tutti_child_create(ncclComm_t parent, const struct tutti_options *options, uint64_t id, const char *origin,
                                ncclComm_t *created) {
    struct tutti_options inherited = *options;
    inherited.has_parent = true;
    if (parent->later_timeout >= 0)
        inherited.timeout = parent->later_timeout;
    inherited.job_rank = tutti_job_rank(&parent->control.oob.peer_infos[parent->rank]);
    ncclResult_t result = tutti_comm_create(&inherited, id, parent->device, created);
    if (!result && (!*options->comm_name || strcmp(options->comm_name, parent->options.comm_name) == 0)) {
        const struct tutti_comm_name parents = tutti_health_name(&parent->health);
        struct tutti_comm_name name = parents;
        const char *splits = strstr(parents.origin, "split"); /* which tell it from its cousins */
        *name.origin = '\0';
        tutti_append(name.origin, sizeof name.origin, "%s%s%s", origin, splits ? " of " : "", splits ? splits : "");
        tutti_health_set_name(&(*created)->health, &name);
    }
    return result;
}

void *tutti_child_add(struct tutti_group *group, const struct tutti_child_table *table, size_t size, ncclComm_t parent,
                      ncclComm_t comm) {
    struct tutti_member *made = comm ? tutti_group_enlist(group, comm) : NULL;
    if (made)
        made->is_new = made->awaited = true;
    struct tutti_child *child = tutti_group_allocate(group, size + (size_t)parent->nranks * sizeof(bool));
    if (!child || (comm && !made) || !tutti_group_enlist(group, parent))
        return NULL;
    memset(child, 0, size);
    child->table = table;
    child->parent = parent;
    child->comm = comm;
    child->members = memset((char *)child + size, true, (size_t)parent->nranks * sizeof(bool));
    child->address = parent->control.oob.loop.contact.address;
    TAILQ_INSERT_TAIL(&group->children, child, node);
    /* The child's peer infos do not show the parent's other ranks, which still compete for the CPUs. */
    if (comm)
        comm->context.oversubscribed = parent->context.oversubscribed;
    return child;
}

ncclResult_t tutti_child_start_root(struct tutti_child *child) {
    struct tutti_contact contact;
    ncclResult_t result = tutti_contact_beside(&child->address, &contact);
    if (!result && !(result = tutti_root_start(&contact, false, &child->args.root)))
        child->rendezvous.root = contact;
    return result;
}

ncclResult_t tutti_child_join(struct tutti_child *child) {
    struct tutti_join_args args = child->args;
    args.rendezvous_list = &child->rendezvous;
    args.rendezvous_count = 1;
    args.address = &child->address;
    child->args.root = NULL;
    return tutti_comm_join(child->comm, &args);
}

/* An abort of the parent frees its peer infos, and is this rank's own doing. */
struct tutti_rank_name tutti_child_name_member(const struct tutti_child *child, int rank) {
    struct tutti_rank_name name = {"this rank"};
    if (rank < child->parent->nranks && tutti_comm_try_keep_open(child->parent)) {
        name = tutti_oob_name(&child->parent->control.oob, rank);
        tutti_comm_allow_close(child->parent);
    }
    return name;
}

void tutti_child_watch_members(struct tutti_child *child) {
    ncclComm_t parent = child->parent;
    int rank = 0;
    while (rank < parent->nranks && !(child->members[rank] && parent->control.lost[rank]))
        rank++;
    if (rank == parent->nranks && !parent->context.ended)
        return;
    if (!child->loss_seen_at)
        child->loss_seen_at = tutti_now();
    else if (tutti_now() - child->loss_seen_at > WAIT_AFTER_LOSS)
        tutti_health_fail(&child->comm->health, ncclRemoteError,
                          "%s: %s has died or left the old communicator, and is needed in the new",
                          child->table->function, tutti_child_name_member(child, rank).text);
}

/* Returns at the first failure, since the other joins may be waiting for the rank that failed. If a rank dies before it
 * has checked in with a split's root, only the parent notices. But a rank that has done its part may also abort the
 * parent, so the children get ORPHAN_TIME to finish. A child that has its peer infos notices deaths by itself. */
static ncclResult_t await_joins(const struct tutti_group *group, bool has_splits) {
    struct tutti_backoff backoff = {0};
    for (int64_t deadline = TUTTI_NEVER;; tutti_backoff_wait(&backoff, true)) {
        struct tutti_health *failed_parent = NULL, *failed_child = NULL;
        bool waiting = false;
        TUTTI_FOR_EACH (child, &group->children, node)
            if (child->comm && !child->comm->control.has_peer_infos)
                child->table->watch(child);
        TUTTI_FOR_EACH (member, &group->members, node) {
            bool failed = tutti_health_result(&member->comm->health), joined = member->comm->control.joined;
            if (member->awaited && failed && !joined && !failed_child)
                failed_child = &member->comm->health;
            if (member->has_operations && has_splits && failed)
                failed_parent = &member->comm->health;
            if (member->awaited && joined)
                tutti_comm_start_profiler(member->comm);
            waiting |= member->awaited && !joined;
        }
        if (failed_child)
            return tutti_health_report(failed_parent ? failed_parent : failed_child);
        if (!waiting)
            return ncclSuccess;
        if (failed_parent && deadline == TUTTI_NEVER)
            deadline = tutti_now() + ORPHAN_TIME;
        if (failed_parent && tutti_now() >= deadline)
            return tutti_health_report(failed_parent);
    }
}

static void *commit(void *argument) {
    struct tutti_child *child = argument;
    child->result = TUTTI_KEPT_OPEN(child->parent, child->table->function, child->table->commit(child, child->result));
    snprintf(child->reason, sizeof child->reason, "%s", tutti_last_error());
    return NULL;
}

/* One thread may hold several of the ranks, which wait for each other here. So all but the last get a thread. */
static ncclResult_t commit_all(const struct tutti_children *children, ncclResult_t result) {
    TUTTI_FOR_EACH (child, children, node) {
        if (child->table->commit && !result && TAILQ_NEXT(child, node))
            child->has_thread = !(result = tutti_thread_start(&child->thread, "tutti-commit", commit, child));
        if (child->table->commit && !child->has_thread) {
            child->result = result;
            commit(child);
        }
    }
    TUTTI_FOR_EACH (child, children, node) {
        if (child->has_thread)
            pthread_join(child->thread, NULL);
        if (child->result && !result) {
            result = child->result;
            tutti_set_last_error(child->reason);
        }
    }
    return result;
}

ncclResult_t tutti_children_make(const struct tutti_group *group, ncclResult_t result) {
    const bool has_gathered = !result;
    bool has_splits = false;
    for (int step = 0; step < TUTTI_CHILD_STEPS; step++)
        TUTTI_FOR_EACH (child, &group->children, node)
            if (child->table->is_in_band && has_gathered) /* its peers count on it, whatever became of the others */
                child->table->take_step(child, step);
            else if (!result)
                result = TUTTI_KEPT_OPEN(child->parent, child->table->function, child->table->take_step(child, step));
    TUTTI_FOR_EACH (child, &group->children, node) {
        tutti_root_stop(child->args.root);
        has_splits |= child->table->is_in_band;
    }
    result = commit_all(&group->children, result ? result : await_joins(group, has_splits));
    if (result && has_splits)
        TUTTI_FOR_EACH (member, &group->members, node)
            member->comm->left_peers_waiting = true;
    return result;
}
