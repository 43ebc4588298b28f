#include "core/gpu/gpu.h"

#include <search.h>

#define PATIENCE (5 * TUTTI_SECOND)

/* A search tree of all ranks in the process that have colocated ranks. */
static void *registered;

/* Returns a key that identifies the communicator, and is the same on all its ranks. */
static const struct tutti_secret *comm_key(const struct tutti_gpu *gpu) {
    return &gpu->peers->oob->peer_infos->contact.secret;
}

static int compare_names(const void *first, const void *second) {
    const struct tutti_gpu *a = first, *b = second;
    int distance = a->backend.plans.rank - b->backend.plans.rank;
    return distance ? distance : memcmp(comm_key(a), comm_key(b), sizeof(struct tutti_secret));
}

static bool is_colocated(const struct tutti_gpu *gpu, int rank) {
    int own = gpu->backend.plans.rank;
    return rank != own && tutti_in_same_process(gpu, rank) &&
           tutti_gpu_of_rank(gpu, rank).id == tutti_gpu_of_rank(gpu, own).id;
}

ncclResult_t tutti_colocated_register(struct tutti_gpu *gpu) {
    struct tutti_colocated *own = &gpu->colocated;
    size_t capacity = 0;
    for (int rank = 0; rank < gpu->peers->oob->nranks; rank++) {
        if (!is_colocated(gpu, rank))
            continue;
        if (!TUTTI_RESERVE(own->ranks, capacity, own->count + 1))
            return TUTTI_OUT_OF_MEMORY("the ranks that share a GPU");
        own->ranks[own->count++].rank = rank;
    }
    tutti_lock(TUTTI_LOCK_COLOCATED);
    bool listed = !own->count || tsearch(gpu, &registered, compare_names);
    tutti_unlock(TUTTI_LOCK_COLOCATED);
    return listed ? ncclSuccess : TUTTI_OUT_OF_MEMORY("the ranks that share a GPU");
}

void tutti_colocated_unregister(struct tutti_gpu *gpu) {
    if (!gpu->colocated.ranks)
        return;
    tutti_lock(TUTTI_LOCK_COLOCATED);
    tdelete(gpu, &registered, compare_names);
    tutti_unlock(TUTTI_LOCK_COLOCATED);
    free(gpu->colocated.ranks);
}

static struct tutti_colocated_rank *entry_for(const struct tutti_gpu *gpu, int rank) {
    for (int i = 0; i < gpu->colocated.count; i++)
        if (gpu->colocated.ranks[i].rank == rank)
            return &gpu->colocated.ranks[i];
    return NULL;
}

static void extend(struct tutti_span *span, uint32_t number) {
    *span = (struct tutti_span){span->is_current ? span->first : number, number, true};
}

/* A rank launches alone in a capture or on its per-thread stream, since another thread can use neither. */
static void announce(struct tutti_gpu *gpu, bool shares_launch_with_other_comm) {
    struct tutti_colocated *own = &gpu->colocated;
    hipStream_t stream = TAILQ_FIRST(&gpu->submission.operations)->stream;
    uint64_t capture = 0;
    own->waits_until = stream ? tutti_now() + PATIENCE : TUTTI_NEVER;
    own->may_join = !shares_launch_with_other_comm && !tutti_gpu_find_capture(stream, &capture) && !capture;
    own->collectives.is_current = false;
    for (int i = 0; i < own->count; i++)
        own->ranks[i].messages[0].is_current = own->ranks[i].messages[1].is_current = false;
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend) {
        struct tutti_colocated_rank *other = entry_for(gpu, operation->peer);
        own->may_join &= (uintptr_t)operation->stream != TUTTI_GPU_STREAM_PER_THREAD;
        if (tutti_is_collective(operation))
            extend(&own->collectives, operation->sequence);
        else if (other)
            extend(&other->messages[operation->sends], operation->sequence);
        else
            own->may_join &= operation->peer == gpu->backend.plans.rank;
    }
    own->pending = true;
    own->caller = gpu->submission.is_deferred ? gpu->submission.caller : pthread_self();
}

void tutti_colocated_announce(const struct tutti_gpu_list *members) {
    const struct tutti_gpu *last[TUTTI_MAX_GPUS] = {NULL};
    bool has_several_comms[TUTTI_MAX_GPUS] = {false};
    TUTTI_FOR_EACH (gpu, members, submission.in_submission) {
        int device = gpu->device.index;
        has_several_comms[device] |= last[device] && !tutti_secrets_match(comm_key(last[device]), comm_key(gpu));
        last[device] = gpu;
    }
    TUTTI_FOR_EACH (gpu, members, submission.in_submission)
        if (gpu->colocated.count)
            announce(gpu, has_several_comms[gpu->device.index]);
}

/* When verdicts differ, the later one in this list wins. */
enum verdict { UNRELATED, JOIN, WAIT, ALONE };

static enum verdict compare(const struct tutti_gpu *gpu, const struct tutti_colocated_rank *entry,
                            const struct tutti_gpu *other) {
    static const struct tutti_colocated not_started;
    const struct tutti_colocated *its = other ? &other->colocated : &not_started;
    const struct tutti_colocated_rank *back = other ? entry_for(other, gpu->backend.plans.rank) : NULL;
    const struct tutti_span own[] = {gpu->colocated.collectives, entry->messages[0], entry->messages[1]};
    bool involved = false, equal = other && its->pending, untouched = true;
    for (size_t i = 0; i < TUTTI_LENGTH(own); i++) {
        struct tutti_span span = !back ? (struct tutti_span){0} : i ? back->messages[2 - i] : its->collectives;
        span.is_current &= its->pending;
        involved |= own[i].is_current;
        equal &= own[i].is_current == span.is_current &&
                 (!span.is_current || (own[i].first == span.first && own[i].last == span.last));
        untouched &= !span.is_current && (!own[i].is_current || (int32_t)(span.last - own[i].first) < 0);
    }
    const struct tutti_peer *peer = gpu->peers->by_rank[entry->rank];
    if (!involved)
        return UNRELATED;
    if (equal && its->may_join && other->device.index == gpu->device.index)
        return JOIN;
    bool may_come = !(peer && peer->has_left) && !(its->caller && pthread_equal(its->caller, gpu->colocated.caller));
    return untouched && may_come && tutti_now() < gpu->colocated.waits_until ? WAIT : ALONE;
}

static struct tutti_gpu *find(const struct tutti_gpu *gpu, int rank) {
    struct tutti_gpu name;
    name.backend.plans.rank = rank;
    name.peers = gpu->peers;
    struct tutti_gpu **found = tfind(&name, &registered, compare_names);
    return found ? *found : NULL;
}

static bool is_among(const struct tutti_gpu *gpu, const struct tutti_gpu_list *joint) {
    TUTTI_FOR_EACH (member, joint, submission.in_launch)
        if (member == gpu)
            return true;
    return false;
}

bool tutti_colocated_gather(struct tutti_gpu_list *joint) {
    const struct tutti_gpu *own_last = TAILQ_LAST(joint, tutti_gpu_list);
    enum verdict outcome = UNRELATED;
    for (const struct tutti_gpu *gpu = TAILQ_FIRST(joint); gpu && outcome != ALONE;
         gpu = TAILQ_NEXT(gpu, submission.in_launch)) {
        if (!gpu->colocated.may_join)
            outcome = ALONE;
        for (int i = 0; i < gpu->colocated.count; i++) {
            struct tutti_gpu *other = find(gpu, gpu->colocated.ranks[i].rank);
            enum verdict verdict = is_among(other, joint) ? UNRELATED : compare(gpu, &gpu->colocated.ranks[i], other);
            if (verdict == JOIN)
                TAILQ_INSERT_TAIL(joint, other, submission.in_launch);
            outcome = verdict > outcome ? verdict : outcome;
        }
    }
    for (struct tutti_gpu *added; outcome > JOIN && (added = TAILQ_NEXT(own_last, submission.in_launch));)
        TAILQ_REMOVE(joint, added, submission.in_launch);
    return outcome != WAIT;
}

void tutti_colocated_list_waits(const struct tutti_gpu *gpu, struct tutti_waits *waits) {
    const struct tutti_colocated *own = &gpu->colocated;
    tutti_lock(TUTTI_LOCK_COLOCATED);
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend)
        for (const struct tutti_colocated_rank *entry = own->ranks; own->pending && entry < own->ranks + own->count;
             entry++)
            if ((tutti_is_collective(operation) || operation->peer == entry->rank) &&
                compare(gpu, entry, find(gpu, entry->rank)) == WAIT)
                tutti_waits_add(waits, tutti_operation_entry(operation, entry->rank, operation->sends));
    tutti_unlock(TUTTI_LOCK_COLOCATED);
}
