#include "core/gpu/leases.h"

#include "core/util/system.h"
#include "plugins/common/array.h"

enum { CHUNK_BYTES = 64 * 1024 };

/* A lease as the host sees it: `revoked`, and then the blocks' words. All accesses are sequentially consistent, so that
 * either the host sees a block's word or the block sees that the lease is revoked. */
struct tutti_lease_place {
    _Atomic uint64_t *words;
    uint32_t blocks;
};
_Static_assert(sizeof(struct tutti_gpu_lease) == sizeof(uint64_t), "a lease is one word");

struct tutti_capture_record *tutti_leases_find(struct tutti_leases *leases, hipGraph_t graph, uint64_t capture) {
    struct tutti_capture_record *record, *newer = NULL;
    pthread_mutex_lock(&leases->lock);
    for (record = LIST_FIRST(&leases->alive); record && record->capture > capture; record = LIST_NEXT(record, node))
        newer = record;
    if ((!record || record->capture != capture) && (record = calloc(1, sizeof *record))) {
        record->capture = capture;
        record->watch = tutti_graph_watch_create(graph);
        if (newer)
            LIST_INSERT_AFTER(newer, record, node);
        else
            LIST_INSERT_HEAD(&leases->alive, record, node);
    }
    pthread_mutex_unlock(&leases->lock);
    return record;
}

/* If captures take turns, one may hold an export several times, which does no harm. */
bool tutti_capture_record_hold(struct tutti_capture_record *record, struct tutti_export *export) {
    if (export->last_capture == record->capture)
        return true;
    /* NOLINTNEXTLINE(bugprone-sizeof-expression): the items are pointers */
    if (!TUTTI_RESERVE(record->exports, record->export_capacity, record->export_count + 1))
        return false;
    record->exports[record->export_count++] = export;
    export->last_capture = record->capture;
    export->users++;
    return true;
}

ncclResult_t tutti_leases_add(struct tutti_leases *leases, struct tutti_capture_record *record,
                              struct tutti_resources *resources, uint32_t blocks, tutti_gpu_address *address) {
    const size_t size = sizeof(struct tutti_gpu_lease) + blocks * sizeof(uint64_t);
    if (!TUTTI_RESERVE(record->leases, record->lease_capacity, record->lease_count + 1))
        return TUTTI_OUT_OF_MEMORY("a graph's leases");
    if (!leases->memory || size > leases->memory->size - leases->used) {
        ncclResult_t result =
            tutti_resources_allocate(resources, TUTTI_PINNED_RESOURCE, tutti_max(size, CHUNK_BYTES), &leases->memory);
        if (result)
            return result;
        leases->used = 0;
    }
    record->leases[record->lease_count++] =
        (struct tutti_lease_place){(_Atomic uint64_t *)((char *)leases->memory->pointer + leases->used), blocks};
    *address = leases->memory->address + leases->used;
    leases->used += size;
    return ncclSuccess;
}

static void revoke_ended(struct tutti_leases *leases) {
    for (struct tutti_capture_record *record = LIST_FIRST(&leases->alive), *next; record; record = next) {
        next = LIST_NEXT(record, node);
        if (!record->watch || !tutti_graph_has_ended(record->watch))
            continue;
        for (size_t i = 0; i < record->lease_count; i++)
            record->leases[i].words[0] = 1;
        LIST_REMOVE(record, node);
        LIST_INSERT_HEAD(&leases->revoked, record, node);
    }
}

/* A lease that has been seen free is forgotten, since a block that takes it later copies its data. */
static bool is_held(struct tutti_capture_record *record) {
    for (; record->lease_count; record->lease_count--) {
        const struct tutti_lease_place *lease = &record->leases[record->lease_count - 1];
        for (uint32_t block = 0; block < lease->blocks; block++)
            if (lease->words[1 + block])
                return true;
    }
    return false;
}

static void free_records(struct tutti_capture_record *first, bool even_if_held) {
    for (struct tutti_capture_record *record = first, *next; record; record = next) {
        next = LIST_NEXT(record, node);
        if (!even_if_held && is_held(record))
            continue;
        LIST_REMOVE(record, node);
        for (size_t i = 0; i < record->export_count; i++)
            tutti_export_release(record->exports[i]);
        tutti_graph_watch_free(record->watch);
        free(record->exports);
        free(record->leases);
        free(record);
    }
}

void tutti_leases_collect(struct tutti_leases *leases) {
    pthread_mutex_lock(&leases->lock);
    const uint64_t ended = tutti_ended_graph_watches;
    if (ended != leases->ended_watches)
        revoke_ended(leases);
    leases->ended_watches = ended;
    free_records(LIST_FIRST(&leases->revoked), false);
    pthread_mutex_unlock(&leases->lock);
}

void tutti_leases_clear(struct tutti_leases *leases) {
    free_records(LIST_FIRST(&leases->alive), true);
    free_records(LIST_FIRST(&leases->revoked), true);
}
