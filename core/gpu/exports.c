#include "core/gpu/exports.h"

#include "core/gpu/ipc_thread.h"
#include "core/util/backoff.h"
#include "core/util/system.h"

#include <search.h>
#include <stdlib.h>

#define WAIT_IN_CAPTURE (250 * TUTTI_MILLISECOND)

struct importer {
    struct importer *next;
    int rank;
    bool answered;
    tutti_gpu_address base;
};

struct tutti_export {
    struct tutti_range_node range;
    uint64_t key, id;
    tutti_gpu_address base; /* of its allocation, which is what peers map */
    bool captured;
    hipIpcMemHandle_t handle;
    struct tutti_refusal refusal; /* why there is no handle */
    struct importer *importers;
};

static int compare_keys(const void *first, const void *second) {
    const struct tutti_export *a = first, *b = second;
    return (a->key > b->key) - (a->key < b->key);
}

static struct tutti_export *find_export(const struct tutti_gpu *gpu, uint64_t key) {
    struct tutti_export **found = tfind(&(struct tutti_export){.key = key}, &gpu->exports_by_key, compare_keys);
    return found ? *found : NULL;
}

static void warn_of_copy(const struct tutti_refusal *refusal) {
    tutti_warn_once("a registered GPU buffer is copied after all, since peers cannot read it in place: %.*s",
                    (int)sizeof refusal->text, refusal->text);
}

ncclResult_t tutti_exports_add(struct tutti_gpu *gpu, const void *key, void *start, size_t size) {
    static _Atomic uint64_t last_id;
    struct tutti_pointer found = tutti_runtime.vendor->describe_pointer(start);
    struct tutti_device_guard guard;
    void *base = NULL;
    size_t whole = 0;
    if (found.kind != TUTTI_DEVICE_MEMORY || found.device != gpu->device.index)
        return ncclSuccess;
    struct tutti_export *export = malloc(sizeof *export);
    ncclResult_t result = export ? tutti_device_enter(found.device, &guard) : TUTTI_OUT_OF_MEMORY("a registration");
    if (result) {
        free(export);
        return result;
    }
    *export = (struct tutti_export){.key = (uintptr_t)key, .id = ++last_id};
    if (!TUTTI_GPU_TRY(get_range, &base, &whole, start) || !TUTTI_GPU_TRY(export_memory, &export->handle, base))
        export->refusal = tutti_runtime_refusal();
    else if (size > whole - ((uintptr_t)start - (uintptr_t)base))
        export->refusal = (struct tutti_refusal){"it spans several allocations"};
    export->base = (uintptr_t)base;
    tutti_device_leave(&guard);
    pthread_mutex_lock(&gpu->lock);
    bool listed = tsearch(export, &gpu->exports_by_key, compare_keys);
    if (listed)
        tutti_range_tree_add(&gpu->exports, &export->range, start, size);
    pthread_mutex_unlock(&gpu->lock);
    if (!listed)
        free(export);
    return listed ? ncclSuccess : TUTTI_OUT_OF_MEMORY("a registration");
}

static void free_export(void *argument) {
    struct tutti_export *export = argument;
    for (struct importer *importer; (importer = export->importers); free(importer))
        export->importers = importer->next;
    free(export);
}

void tutti_exports_remove(struct tutti_gpu *gpu, const void *key) {
    pthread_mutex_lock(&gpu->lock);
    struct tutti_export *export = find_export(gpu, (uintptr_t)key);
    if (export) {
        struct tutti_ipc_note note = {.action = TUTTI_IPC_UNMAP, .id = export->id};
        for (const struct importer *importer = export->importers; importer && !export->captured;
             importer = importer->next)
            tutti_oob_post(gpu->peers->oob, importer->rank, TUTTI_GPU_IPC, &note, sizeof note);
        tdelete(export, &gpu->exports_by_key, compare_keys);
        tutti_range_tree_remove(&gpu->exports, &export->range);
        free_export(export);
    }
    pthread_mutex_unlock(&gpu->lock);
}

void tutti_exports_free(struct tutti_gpu *gpu) {
    tdestroy(gpu->exports_by_key, free_export);
}

static struct importer *find_importer(const struct tutti_export *export, int rank) {
    struct importer *importer = export->importers;
    while (importer && importer->rank != rank)
        importer = importer->next;
    return importer;
}

static struct importer *offer(struct tutti_gpu *gpu, struct tutti_export *export, int rank) {
    struct importer *importer = malloc(sizeof *importer);
    struct tutti_ipc_note note = {
        .action = TUTTI_IPC_IMPORT, .key = export->key, .id = export->id, .handle = export->handle};
    if (!importer)
        return NULL;
    *importer = (struct importer){.next = export->importers, .rank = rank};
    export->importers = importer;
    tutti_oob_post(gpu->peers->oob, rank, TUTTI_GPU_IPC, &note, sizeof note);
    return importer;
}

/* Under the lock. False while the peer has yet to answer. */
static bool look_up(struct tutti_gpu *gpu, int rank, tutti_gpu_address start, size_t size, bool captured,
                    tutti_gpu_address *remote_address) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared */
    struct tutti_export *export = (struct tutti_export *)tutti_range_tree_find(&gpu->exports, (void *)start, size);
    if (!export)
        return true;
    /* Peer access does not cover the memory that has no handle, such as a pool's. */
    if (*export->refusal.text) {
        warn_of_copy(&export->refusal);
        return true;
    }
    if (tutti_in_same_process(gpu->peers->oob, rank)) {
        *remote_address = start;
        return true;
    }
    struct importer *importer = find_importer(export, rank);
    if (!importer && !(importer = offer(gpu, export, rank)))
        return true;
    if (importer->base) {
        *remote_address = importer->base + (start - export->base);
        export->captured |= captured;
    }
    return importer->answered;
}

void tutti_exports_begin_capture(struct tutti_gpu *gpu) {
    gpu->imports_due = tutti_now() + WAIT_IN_CAPTURE;
}

tutti_gpu_address tutti_exports_find(struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn,
                                     tutti_gpu_address start, size_t size, bool captured) {
    struct tutti_backoff backoff = {0};
    tutti_gpu_address remote_address = 0;
    if (!conn->zero_copy || size <= TUTTI_GPU_SMALL_BYTES || start % TUTTI_GPU_VECTOR_BYTES)
        return 0;
    for (;; tutti_backoff_wait(&backoff, true)) {
        pthread_mutex_lock(&gpu->lock);
        bool known = look_up(gpu, conn->peer->rank, start, size, captured, &remote_address);
        pthread_mutex_unlock(&gpu->lock);
        if (known || !captured || tutti_health_result(gpu->health))
            return remote_address;
        if (tutti_now() >= gpu->imports_due) {
            warn_of_copy(&(struct tutti_refusal){"a peer had not mapped it by the time that the call was captured"});
            return 0;
        }
    }
}

bool tutti_exports_on_note(struct tutti_gpu *gpu, int from, const struct tutti_ipc_note *note) {
    pthread_mutex_lock(&gpu->lock);
    const struct tutti_export *export = note->action == TUTTI_IPC_ANSWER ? find_export(gpu, note->key) : NULL;
    struct importer *importer = export && export->id == note->id ? find_importer(export, from) : NULL;
    if (importer) {
        importer->base = note->address;
        importer->answered = true;
    }
    if (importer && !note->address)
        warn_of_copy(&note->refusal);
    if (note->action != TUTTI_IPC_ANSWER && gpu->ipc_thread)
        tutti_ipc_thread_add(gpu->ipc_thread, from, note);
    pthread_mutex_unlock(&gpu->lock);
    return note->action <= TUTTI_IPC_UNMAP;
}
