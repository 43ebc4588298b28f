#include "core/gpu/colocated.h"

#include "core/gpu/connection.h"
#include "core/util/system.h"

#include <search.h>
#include <stdlib.h>

#define PATIENCE (5 * TUTTI_SECOND)

/* A search tree of all that have siblings. */
static void *enrolled;

static int compare_names(const void *first, const void *second) {
    const struct tutti_gpu *a = first, *b = second;
    return a->plans.rank != b->plans.rank ? a->plans.rank - b->plans.rank
                                          : memcmp(&a->comm_key, &b->comm_key, sizeof a->comm_key);
}

static bool is_colocated(const struct tutti_oob *oob, int rank) {
    return rank != oob->rank && tutti_in_same_process(oob, rank) &&
           oob->peer_infos[rank].gpu == oob->peer_infos[oob->rank].gpu;
}

ncclResult_t tutti_colocated_enrol(struct tutti_gpu *gpu) {
    const struct tutti_oob *oob = gpu->peers->oob;
    size_t count = 0;
    for (int rank = 0; rank < oob->nranks; rank++)
        count += is_colocated(oob, rank);
    if (!count)
        return ncclSuccess;
    gpu->colocated = calloc(count, sizeof *gpu->colocated);
    if (!gpu->colocated)
        return TUTTI_OUT_OF_MEMORY("the ranks that share a GPU");
    for (int rank = 0; rank < oob->nranks; rank++)
        if (is_colocated(oob, rank))
            gpu->colocated[gpu->colocated_count++].rank = rank;
    gpu->comm_key = oob->peer_infos->contact.secret;
    tutti_lock(TUTTI_LOCK_COLOCATED);
    bool listed = tsearch(gpu, &enrolled, compare_names);
    tutti_unlock(TUTTI_LOCK_COLOCATED);
    return listed ? ncclSuccess : TUTTI_OUT_OF_MEMORY("the ranks that share a GPU");
}

void tutti_colocated_resign(struct tutti_gpu *gpu) {
    if (!gpu->colocated)
        return;
    tutti_lock(TUTTI_LOCK_COLOCATED);
    tdelete(gpu, &enrolled, compare_names);
    tutti_unlock(TUTTI_LOCK_COLOCATED);
    free(gpu->colocated);
}

static struct tutti_colocated_rank *entry_for(const struct tutti_gpu *gpu, int rank) {
    for (int i = 0; i < gpu->colocated_count; i++)
        if (gpu->colocated[i].rank == rank)
            return &gpu->colocated[i];
    return NULL;
}

static void extend(struct tutti_span *span, uint32_t number) {
    *span = (struct tutti_span){span->in_hand ? span->first : number, number, true};
}

void tutti_colocated_announce(struct tutti_gpu *gpu, bool may_join) {
    gpu->waits_until = gpu->operations->stream ? tutti_now() + PATIENCE : TUTTI_NEVER;
    gpu->collectives.in_hand = false;
    for (int i = 0; i < gpu->colocated_count; i++)
        gpu->colocated[i].messages[0].in_hand = gpu->colocated[i].messages[1].in_hand = false;
    for (const struct tutti_operation *operation = gpu->operations; operation; operation = operation->next_for_agent) {
        struct tutti_colocated_rank *colocated = entry_for(gpu, operation->peer);
        if (operation->call.collective != TUTTI_SEND_RECV)
            extend(&gpu->collectives, operation->sequence);
        else if (colocated)
            extend(&colocated->messages[operation->sends], operation->sequence);
        else
            may_join &= operation->peer == gpu->plans.rank;
    }
    gpu->may_join = may_join;
    gpu->pending = true;
    gpu->caller = pthread_self();
}

/* In rising order of weight. */
enum verdict { UNRELATED, JOIN, WAIT, ALONE };

static enum verdict compare(const struct tutti_gpu *gpu, const struct tutti_colocated_rank *entry,
                            const struct tutti_gpu *other) {
    const struct tutti_colocated_rank *back = other ? entry_for(other, gpu->plans.rank) : NULL;
    const struct tutti_span own[] = {gpu->collectives, entry->messages[0], entry->messages[1]};
    bool involved = false, equal = other && other->pending, untouched = true;
    for (size_t i = 0; i < TUTTI_LENGTH(own); i++) {
        struct tutti_span its = !back ? (struct tutti_span){0} : i ? back->messages[2 - i] : other->collectives;
        its.in_hand = its.in_hand && other->pending;
        involved |= own[i].in_hand;
        equal &=
            own[i].in_hand == its.in_hand && (!its.in_hand || (own[i].first == its.first && own[i].last == its.last));
        untouched &= !its.in_hand && (!own[i].in_hand || (int32_t)(its.last - own[i].first) < 0);
    }
    const struct tutti_peer *peer = gpu->peers->by_rank[entry->rank];
    if (!involved)
        return UNRELATED;
    if (equal && other->may_join && other->device.index == gpu->device.index)
        return JOIN;
    bool may_come = !(peer && peer->has_left) && !(other && other->caller && pthread_equal(other->caller, gpu->caller));
    return untouched && may_come && tutti_now() < gpu->waits_until ? WAIT : ALONE;
}

static struct tutti_gpu *find(const struct tutti_gpu *gpu, int rank) {
    struct tutti_gpu name;
    name.plans.rank = rank;
    name.comm_key = gpu->comm_key;
    struct tutti_gpu **found = tfind(&name, &enrolled, compare_names);
    return found ? *found : NULL;
}

static bool is_among(const struct tutti_gpu *gpu, const struct tutti_gpu *joint) {
    while (joint && joint != gpu)
        joint = joint->next_in_joint;
    return joint != NULL;
}

bool tutti_colocated_gather(struct tutti_gpu *joint) {
    struct tutti_gpu *last = joint;
    while (last->next_in_joint)
        last = last->next_in_joint;
    struct tutti_gpu *const own_last = last;
    enum verdict outcome = UNRELATED;
    for (const struct tutti_gpu *gpu = joint; gpu && outcome != ALONE; gpu = gpu->next_in_joint) {
        if (!gpu->may_join)
            outcome = ALONE;
        for (const struct tutti_colocated_rank *entry = gpu->colocated; entry < gpu->colocated + gpu->colocated_count;
             entry++) {
            struct tutti_gpu *other = find(gpu, entry->rank);
            enum verdict verdict = is_among(other, joint) ? UNRELATED : compare(gpu, entry, other);
            if (verdict == JOIN) {
                last = last->next_in_joint = other;
                other->next_in_joint = NULL;
            }
            outcome = verdict > outcome ? verdict : outcome;
        }
    }
    if (outcome > JOIN)
        own_last->next_in_joint = NULL;
    return outcome != WAIT;
}

void tutti_colocated_list_waits(const struct tutti_gpu *gpu, struct tutti_waits *waits) {
    for (const struct tutti_operation *operation = gpu->operations; operation; operation = operation->next_for_agent)
        for (const struct tutti_colocated_rank *entry = gpu->colocated; entry < gpu->colocated + gpu->colocated_count;
             entry++)
            if ((operation->call.collective != TUTTI_SEND_RECV || operation->peer == entry->rank) &&
                compare(gpu, entry, find(gpu, entry->rank)) == WAIT)
                tutti_waits_add(waits, tutti_operation_entry(operation, entry->rank, operation->sends));
}
