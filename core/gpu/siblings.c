#include "core/gpu/siblings.h"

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
                                          : memcmp(&a->family, &b->family, sizeof a->family);
}

static bool is_sibling(const struct tutti_mesh *mesh, int rank) {
    return rank != mesh->rank && tutti_in_same_process(mesh, rank) &&
           mesh->roster[rank].gpu == mesh->roster[mesh->rank].gpu;
}

ncclResult_t tutti_siblings_enrol(struct tutti_gpu *gpu) {
    const struct tutti_mesh *mesh = gpu->peers->mesh;
    size_t count = 0;
    for (int rank = 0; rank < mesh->nranks; rank++)
        count += is_sibling(mesh, rank);
    if (!count)
        return ncclSuccess;
    gpu->siblings = calloc(count, sizeof *gpu->siblings);
    if (!gpu->siblings)
        return TUTTI_OUT_OF_MEMORY("the ranks that share a GPU");
    for (int rank = 0; rank < mesh->nranks; rank++)
        if (is_sibling(mesh, rank))
            gpu->siblings[gpu->sibling_count++].rank = rank;
    gpu->family = mesh->roster->contact.secret;
    tutti_lock(TUTTI_LOCK_SIBLINGS);
    bool listed = tsearch(gpu, &enrolled, compare_names);
    tutti_unlock(TUTTI_LOCK_SIBLINGS);
    return listed ? ncclSuccess : TUTTI_OUT_OF_MEMORY("the ranks that share a GPU");
}

void tutti_siblings_resign(struct tutti_gpu *gpu) {
    if (!gpu->siblings)
        return;
    tutti_lock(TUTTI_LOCK_SIBLINGS);
    tdelete(gpu, &enrolled, compare_names);
    tutti_unlock(TUTTI_LOCK_SIBLINGS);
    free(gpu->siblings);
}

static struct tutti_sibling *entry_for(const struct tutti_gpu *gpu, int rank) {
    for (int i = 0; i < gpu->sibling_count; i++)
        if (gpu->siblings[i].rank == rank)
            return &gpu->siblings[i];
    return NULL;
}

static void extend(struct tutti_span *span, uint32_t number) {
    *span = (struct tutti_span){span->in_hand ? span->first : number, number, true};
}

void tutti_siblings_announce(struct tutti_gpu *gpu, bool may_join) {
    gpu->waits_until = gpu->operations->stream ? tutti_now() + PATIENCE : TUTTI_NEVER;
    gpu->collectives.in_hand = false;
    for (int i = 0; i < gpu->sibling_count; i++)
        gpu->siblings[i].messages[0].in_hand = gpu->siblings[i].messages[1].in_hand = false;
    for (const struct tutti_operation *operation = gpu->operations; operation; operation = operation->next_for_agent) {
        struct tutti_sibling *sibling = entry_for(gpu, operation->peer);
        if (operation->call.collective != TUTTI_SEND_RECV)
            extend(&gpu->collectives, operation->sequence);
        else if (sibling)
            extend(&sibling->messages[operation->sends], operation->sequence);
        else
            may_join &= operation->peer == gpu->plans.rank;
    }
    gpu->may_join = may_join;
    gpu->pending = true;
    gpu->caller = pthread_self();
}

/* In rising order of weight. */
enum verdict { UNRELATED, JOIN, WAIT, ALONE };

static enum verdict compare(const struct tutti_gpu *gpu, const struct tutti_sibling *entry,
                            const struct tutti_gpu *other) {
    const struct tutti_sibling *back = other ? entry_for(other, gpu->plans.rank) : NULL;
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
    name.family = gpu->family;
    struct tutti_gpu **found = tfind(&name, &enrolled, compare_names);
    return found ? *found : NULL;
}

static bool is_among(const struct tutti_gpu *gpu, const struct tutti_gpu *crew) {
    while (crew && crew != gpu)
        crew = crew->next_in_crew;
    return crew != NULL;
}

bool tutti_siblings_gather(struct tutti_gpu *crew) {
    struct tutti_gpu *last = crew;
    while (last->next_in_crew)
        last = last->next_in_crew;
    struct tutti_gpu *const own_last = last;
    enum verdict outcome = UNRELATED;
    for (const struct tutti_gpu *gpu = crew; gpu && outcome != ALONE; gpu = gpu->next_in_crew) {
        if (!gpu->may_join)
            outcome = ALONE;
        for (const struct tutti_sibling *entry = gpu->siblings; entry < gpu->siblings + gpu->sibling_count; entry++) {
            struct tutti_gpu *other = find(gpu, entry->rank);
            enum verdict verdict = is_among(other, crew) ? UNRELATED : compare(gpu, entry, other);
            if (verdict == JOIN) {
                last = last->next_in_crew = other;
                other->next_in_crew = NULL;
            }
            outcome = verdict > outcome ? verdict : outcome;
        }
    }
    if (outcome > JOIN)
        own_last->next_in_crew = NULL;
    return outcome != WAIT;
}

void tutti_siblings_list_waits(const struct tutti_gpu *gpu, struct tutti_waits *waits) {
    for (const struct tutti_operation *operation = gpu->operations; operation; operation = operation->next_for_agent)
        for (const struct tutti_sibling *entry = gpu->siblings; entry < gpu->siblings + gpu->sibling_count; entry++)
            if ((operation->call.collective != TUTTI_SEND_RECV || operation->peer == entry->rank) &&
                compare(gpu, entry, find(gpu, entry->rank)) == WAIT)
                tutti_waits_add(waits, tutti_operation_entry(operation, entry->rank, operation->sends));
}
