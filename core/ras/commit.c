#include "core/ras/ras.h"

#include "core/ras/agreement.h"

/* tuttiCommGetFailedRanks numbers its agreements from 1. */
#define COMMIT_GENERATIONS 0x80000000u

static int count_members(const struct tutti_child *child) {
    int count = 0;
    for (int rank = 0; rank < child->parent->nranks; rank++)
        count += child->members[rank];
    return count;
}

/* Of two halves, the one with rank 0 is the majority. */
static bool is_majority(const struct tutti_child *child) {
    return 2 * count_members(child) + child->members[0] > child->parent->nranks;
}

static bool leads(const struct tutti_child *child) {
    return memchr(child->members, true, (size_t)child->parent->nranks) == &child->members[child->parent->rank];
}

/* The program may have learnt of a network partition before any timeout has run out here. */
static ncclResult_t probe_the_excluded(const struct tutti_child *child) {
    ncclComm_t parent = child->parent;
    bool *unreachable = calloc(2 * (size_t)parent->nranks, sizeof *unreachable);
    for (int rank = 0; unreachable && rank < parent->nranks; rank++)
        unreachable[parent->nranks + rank] = !child->members[rank];
    ncclResult_t result = unreachable ? tutti_kvs_probe(parent, unreachable + parent->nranks, unreachable)
                                      : TUTTI_OUT_OF_MEMORY("the list of silent ranks");
    if (!result && memchr(unreachable, true, (size_t)parent->nranks))
        parent->control.saw_silence = true;
    free(unreachable);
    return result;
}

/* Once a host has gone silent, a rank that refuses connections may have moved to a communicator on the other side of a
 * partition. So all excluded ranks then count against this side. */
static ncclResult_t find_objection(const struct tutti_child *child, enum tutti_objection *objection) {
    const struct tutti_control *control = &child->parent->control;
    const struct tutti_recovery *recovery = &tutti_ras_of(child->parent)->recovery;
    int successor = recovery->successor;
    if (successor != TUTTI_NO_RANK && !child->members[successor] && recovery->agreements) {
        *objection = TUTTI_LEFT_BEHIND;
        return ncclSuccess;
    }
    if (is_majority(child))
        return ncclSuccess;
    ncclResult_t result = !control->saw_silence && leads(child) ? probe_the_excluded(child) : ncclSuccess;
    if (control->saw_silence)
        *objection = TUTTI_IN_A_MINORITY;
    return result;
}

static ncclResult_t fail_for(const struct tutti_child *child, enum tutti_objection objection, int rank) {
    static const char override[] = "To go on all the same, pass TUTTI_SHRINK_MINORITY";
    if (objection == TUTTI_IN_A_MINORITY)
        return TUTTI_FAIL(ncclInvalidUsage,
                          "%s: %d of %d ranks are no majority, and others have only gone silent. They may be going on "
                          "behind a broken link. %s",
                          child->table->function, count_members(child), child->parent->nranks, override);
    struct tutti_rank_name name = tutti_oob_name(&child->parent->control.oob, rank);
    if (objection == TUTTI_LEFT_BEHIND)
        return TUTTI_FAIL(ncclInvalidUsage, "%s: ranks that are to be excluded have gone on without %s. %s",
                          child->table->function, name.text, override);
    return TUTTI_FAIL(ncclRemoteError, "%s: %s %s, and is needed in the new", child->table->function, name.text,
                      objection ? "of the old communicator could not join" : "has died or left the old communicator");
}

/* Sends TUTTI_WENT_ON to each neighbour, unless it is below `listed` and goes on. A stopped rank finds the message when
 * it is continued, and would otherwise take all the others for dead. */
static void tell_those_left_behind(ncclComm_t comm, const bool *goes_on, int listed) {
    for (int distance = 1; distance < comm->nranks; distance *= 2) {
        for (int side = -1; side <= 1; side += 2) {
            int rank = (comm->rank + side * distance + comm->nranks) % comm->nranks;
            if ((rank >= listed || !goes_on[rank]) && !comm->control.lost[rank])
                tutti_oob_post(&comm->control.oob, rank, TUTTI_WENT_ON, NULL, 0);
        }
    }
}

/* This rank has voted, but cannot learn the verdict. The others may be going on without it. */
static void suspect_being_left_behind(const struct tutti_child *child) {
    for (int rank = child->parent->nranks - 1; rank >= 0; rank--)
        if (child->members[rank] && rank != child->parent->rank)
            tutti_ras_of(child->parent)->recovery.successor = rank;
}

/* A verdict that is not empty needs no settling, since a rank that leaves early also makes the others fail. A rank that
 * never learnt of the root has kept all ranks from joining, so no rank looks for its objection. */
static ncclResult_t vote(const struct tutti_child *child, ncclResult_t result) {
    const struct tutti_secret *secret = &child->rendezvous.root.secret;
    struct tutti_agreement agreement = {.comm = child->parent,
                                        .function = child->table->function,
                                        .generation =
                                            (uint32_t)tutti_hash(0, secret, sizeof *secret) | COMMIT_GENERATIONS,
                                        .members = child->members,
                                        .cancelled = &child->comm->context.ended};
    enum tutti_objection objection = TUTTI_NO_OBJECTION;
    if (!result && !child->allows_minority && !(result = find_objection(child, &objection)) && objection)
        result = fail_for(child, objection, child->parent->rank);
    if (!result && (result = tutti_agreement_decide(&agreement)))
        suspect_being_left_behind(child);
    if (result) {
        tutti_agreement_object(&agreement, objection ? objection : TUTTI_COULD_NOT_JOIN);
        return result;
    }
    if (agreement.verdict->count) {
        result = fail_for(child, (enum tutti_objection)agreement.verdict->objection, *agreement.verdict->ranks);
    } else if (tutti_agreement_settle(&agreement)) { /* the verdict stands, but some rank may not get it */
        tutti_agreement_give_up(&agreement, count_members(child) - 1);
        tell_those_left_behind(child->parent, child->members, 0);
    }
    free(agreement.verdict);
    return result;
}

ncclResult_t tutti_commit(struct tutti_child *child, ncclResult_t result) {
    ncclComm_t parent = child->parent, comm = child->comm;
    result = vote(child, result);
    if (!result && tutti_health_result(&parent->health))
        tell_those_left_behind(parent, child->members, parent->nranks);
    /* A newcomer may have finished its init, while the old ranks go on in the parent. */
    if (result && comm->control.has_peer_infos && comm->nranks > parent->nranks && tutti_comm_try_keep_open(comm)) {
        tell_those_left_behind(comm, child->members, parent->nranks);
        tutti_comm_allow_close(comm);
    }
    return result;
}
