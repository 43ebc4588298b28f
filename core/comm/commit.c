#include "core/comm/commit.h"

#include "core/comm/agreement.h"
#include "core/comm/kvs_client.h"

#include <stdlib.h>

/* tuttiCommGetFailedRanks numbers its agreements from 1. */
#define COMMIT_GENERATIONS 0x80000000u

static int count_members(const struct tutti_commit *commit) {
    int count = 0;
    for (int rank = 0; rank < commit->parent->nranks; rank++)
        count += commit->members[rank];
    return count;
}

/* Of two halves, the one with rank 0 is the majority. */
static bool is_majority(const struct tutti_commit *commit) {
    return 2 * count_members(commit) + commit->members[0] > commit->parent->nranks;
}

static bool leads(const struct tutti_commit *commit) {
    return memchr(commit->members, true, (size_t)commit->parent->nranks) == &commit->members[commit->parent->rank];
}

/* The program may have heard of a split before any timeout has run out here. */
static ncclResult_t probe_the_excluded(const struct tutti_commit *commit) {
    ncclComm_t parent = commit->parent;
    bool *unreachable = calloc((size_t)parent->nranks, sizeof *unreachable);
    ncclResult_t result = unreachable ? tutti_kvs_client_probe(parent, commit->members, unreachable)
                                      : TUTTI_OUT_OF_MEMORY("the list of silent ranks");
    if (!result && memchr(unreachable, true, (size_t)parent->nranks))
        parent->control.saw_silence = true;
    free(unreachable);
    return result;
}

/* Once a link has been silent, a rank that refuses connections may have left for a communicator of the other side. So
 * all that are excluded then count against this side. */
static ncclResult_t find_objection(const struct tutti_commit *commit, enum tutti_objection *objection) {
    const struct tutti_control *control = &commit->parent->control;
    int successor = control->successor;
    *objection = TUTTI_NO_OBJECTION;
    if (commit->allows_minority)
        return ncclSuccess;
    if (successor != TUTTI_NO_RANK && !commit->members[successor] && commit->parent->agreements) {
        *objection = TUTTI_LEFT_BEHIND;
        return ncclSuccess;
    }
    if (is_majority(commit))
        return ncclSuccess;
    ncclResult_t result = !control->saw_silence && leads(commit) ? probe_the_excluded(commit) : ncclSuccess;
    if (control->saw_silence)
        *objection = TUTTI_IN_A_MINORITY;
    return result;
}

static ncclResult_t fail_for(const struct tutti_commit *commit, enum tutti_objection objection, int rank) {
    static const char override[] = "To go on all the same, pass TUTTI_SHRINK_MINORITY";
    if (objection == TUTTI_IN_A_MINORITY)
        return TUTTI_FAIL(ncclInvalidUsage,
                          "%s: %d of %d ranks are no majority, and others have only gone silent. They may be going on "
                          "behind a broken link. %s",
                          commit->function, count_members(commit), commit->parent->nranks, override);
    struct tutti_rank_name name = tutti_oob_name(&commit->parent->control.oob, rank);
    if (objection == TUTTI_LEFT_BEHIND)
        return TUTTI_FAIL(ncclInvalidUsage, "%s: ranks that are to be excluded have gone on without %s. %s",
                          commit->function, name.text, override);
    return TUTTI_FAIL(ncclRemoteError, "%s: %s of the old communicator %s, and is needed in the new", commit->function,
                      name.text, objection ? "could not join" : "has died or left it");
}

/* Tells all neighbours but those of the first `listed` ranks that go on. A rank that is stopped finds this when it is
 * continued, where it would otherwise take all the others for dead. */
static void tell_those_left_behind(ncclComm_t comm, const bool *goes_on, int listed) {
    for (int distance = 1; distance < comm->nranks; distance *= 2) {
        for (int side = -1; side <= 1; side += 2) {
            int rank = (comm->rank + side * distance + comm->nranks) % comm->nranks;
            if ((rank >= listed || !goes_on[rank]) && !comm->control.lost[rank])
                tutti_oob_post(&comm->control.oob, rank, TUTTI_WENT_ON, NULL, 0);
        }
    }
}

/* For a rank that has voted, and cannot learn the verdict. The others may be going on without it. */
static void suspect_being_left_behind(const struct tutti_commit *commit) {
    for (int rank = commit->parent->nranks - 1; rank >= 0; rank--)
        if (commit->members[rank] && rank != commit->parent->rank)
            commit->parent->control.successor = rank;
}

/* Any verdict but an empty one is final without settling, since a rank that looks gone makes it so too. A rank that
 * never learnt of the root has kept all from joining, so nobody looks for its objection. */
static ncclResult_t vote(const struct tutti_commit *commit, ncclResult_t result) {
    struct tutti_agreement agreement = {.comm = commit->parent,
                                        .function = commit->function,
                                        .generation = (uint32_t)tutti_hash(0, commit->secret, sizeof *commit->secret) |
                                                      COMMIT_GENERATIONS,
                                        .members = commit->members,
                                        .cancelled = &commit->child->ended};
    enum tutti_objection objection = TUTTI_NO_OBJECTION;
    if (!result && !(result = find_objection(commit, &objection)) && objection)
        result = fail_for(commit, objection, commit->parent->rank);
    if (!result && (result = tutti_agreement_decide(&agreement)))
        suspect_being_left_behind(commit);
    if (result) {
        tutti_agreement_object(&agreement, objection ? objection : TUTTI_COULD_NOT_JOIN);
        return result;
    }
    if (agreement.verdict->count) {
        result = fail_for(commit, (enum tutti_objection)agreement.verdict->objection, *agreement.verdict->ranks);
    } else if (tutti_agreement_settle(&agreement)) { /* the verdict stands, but some rank may not get it */
        tutti_agreement_give_up(&agreement, count_members(commit) - 1);
        tell_those_left_behind(commit->parent, commit->members, 0);
    }
    free(agreement.verdict);
    return result;
}

static void *run(void *argument) {
    struct tutti_commit *commit = argument;
    ncclComm_t parent = commit->parent, child = commit->child;
    ncclResult_t held = tutti_comm_keep_open(parent, commit->function);
    commit->result = held ? held : vote(commit, commit->result);
    snprintf(commit->reason, sizeof commit->reason, "%s", tutti_last_error());
    if (held)
        return NULL;
    if (!commit->result && tutti_health_result(&parent->health))
        tell_those_left_behind(parent, commit->members, parent->nranks);
    /* A newcomer may have finished its init, and the old ranks go on in the parent. */
    if (commit->result && child->control.has_peer_infos && child->nranks > parent->nranks &&
        tutti_comm_try_keep_open(child)) {
        tell_those_left_behind(child, commit->members, parent->nranks);
        tutti_comm_allow_close(child);
    }
    tutti_comm_allow_close(parent);
    return NULL;
}

/* One thread may hold several of the ranks, which wait for each other here. */
ncclResult_t tutti_commits_run(struct tutti_commit *commits, ncclResult_t result) {
    for (struct tutti_commit *commit = commits; commit; commit = commit->next) {
        if (!result && commit->next)
            result = tutti_thread_start(&commit->thread, "tutti-commit", run, commit);
        commit->has_thread = !result && commit->next;
        if (!commit->has_thread) {
            commit->result = result;
            run(commit);
        }
    }
    for (struct tutti_commit *commit = commits; commit; commit = commit->next) {
        if (commit->has_thread)
            pthread_join(commit->thread, NULL);
        if (commit->result && !result) {
            result = commit->result;
            tutti_set_last_error(commit->reason);
        }
    }
    return result;
}
