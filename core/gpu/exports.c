#include "core/gpu/gpu.h"

#include "core/gpu/ipc_thread.h"
#include "core/util/backoff.h"

#define WAIT_IN_CAPTURE (250 * TUTTI_MILLISECOND)

struct export {
    struct tutti_handle handle;
    tutti_gpu_address base; /* of its allocation, which is what peers map */
    hipIpcMemHandle_t ipc;
    struct tutti_refusal refusal; /* why there is no IPC handle */
};

struct import {
    struct tutti_handle handle;
    uint64_t id;
    tutti_gpu_address base; /* at the peer */
    bool answered, captured;
};

static void warn_of_copy(const struct tutti_refusal *refusal) {
    tutti_warn_once("a registered GPU buffer is copied after all, since peers cannot read it in place: %.*s",
                    (int)sizeof refusal->text, refusal->text);
}

ncclResult_t tutti_exports_add(struct tutti_backend *backend, struct tutti_region *region) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    struct tutti_pointer found = tutti_runtime.vendor->describe_pointer(region->start);
    struct tutti_device_guard guard;
    struct export made = {0};
    void *base = NULL;
    size_t whole = 0;
    if (found.kind != TUTTI_DEVICE_MEMORY || found.device != gpu->device.index)
        return ncclSuccess;
    ncclResult_t result = tutti_device_enter(found.device, &guard);
    if (result)
        return result;
    if (!TUTTI_GPU_TRY(get_range, &base, &whole, region->start) || !TUTTI_GPU_TRY(export_memory, &made.ipc, base))
        made.refusal = tutti_runtime_refusal();
    else if (region->size > whole - (size_t)(region->start - (char *)base))
        made.refusal = (struct tutti_refusal){"it spans several allocations"};
    tutti_device_leave(&guard);
    pthread_mutex_lock(&gpu->peers->registry->lock);
    gpu->exports.cache.handle_size = sizeof made;
    struct export *export = tutti_handle_add(&gpu->exports.cache, region);
    if (export)
        *export = (struct export){export->handle, (uintptr_t)base, made.ipc, made.refusal};
    pthread_mutex_unlock(&gpu->peers->registry->lock);
    return export ? ncclSuccess : TUTTI_OUT_OF_MEMORY("a registration");
}

static void ask_to_unmap(struct tutti_handle *handle) {
    const struct tutti_gpu_peer *peer = (const struct tutti_gpu_peer *)handle->cache;
    const struct import *import = (const struct import *)handle;
    struct tutti_ipc_note note = {.action = TUTTI_IPC_UNMAP, .id = import->id};
    if (peer->gpu->started && !import->captured)
        tutti_oob_post(peer->gpu->peers->oob, (int)(peer - peer->gpu->connections.peers), TUTTI_GPU_IPC, &note,
                       sizeof note);
}

/* Asks the peer to import the region, unless that has been done. Returns null if memory ran out. */
static struct import *find_import(struct tutti_gpu *gpu, const struct export *export, int rank) {
    struct tutti_gpu_peer *peer = &gpu->connections.peers[rank];
    struct tutti_region *region = export->handle.region;
    struct import *import = tutti_handle_find(&peer->imports, region);
    if (import)
        return import;
    peer->gpu = gpu;
    peer->imports.handle_size = sizeof *import;
    peer->imports.release = ask_to_unmap;
    if ((import = tutti_handle_add(&peer->imports, region))) {
        import->id = region->range.serial;
        struct tutti_ipc_note note = {
            .action = TUTTI_IPC_IMPORT, .region = region, .id = import->id, .handle = export->ipc};
        tutti_oob_post(gpu->peers->oob, rank, TUTTI_GPU_IPC, &note, sizeof note);
    }
    return import;
}

/* The caller holds the registry's lock. Returns false while the peer has yet to answer. */
static bool look_up(struct tutti_gpu *gpu, int rank, tutti_gpu_address start, size_t size, bool captured,
                    tutti_gpu_address *remote) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared */
    struct tutti_region *region = tutti_registry_find(gpu->peers->registry, (void *)start, size);
    const struct export *export = region ? tutti_handle_find(&gpu->exports.cache, region) : NULL;
    struct import *import = NULL;
    if (export && *export->refusal.text) /* peer access does not cover memory that has no handle, such as a pool's */
        warn_of_copy(&export->refusal);
    else if (export && tutti_in_same_process(gpu, rank))
        *remote = start;
    else if (export && (import = find_import(gpu, export, rank)) && import->base) {
        *remote = import->base + (start - export->base);
        import->captured |= captured;
    }
    return !import || import->answered;
}

void tutti_exports_begin_capture(struct tutti_gpu *gpu, hipGraph_t graph, uint64_t capture) {
    gpu->exports.imports_due = tutti_now() + WAIT_IN_CAPTURE;
}

ncclResult_t tutti_exports_end_capture(struct tutti_gpu *gpu, uint32_t blocks, tutti_gpu_address *lease) {
    *lease = 0;
    return ncclSuccess;
}

tutti_gpu_address tutti_exports_find(const struct tutti_gpu_connection *conn, tutti_gpu_address start, size_t size,
                                     bool captured) {
    struct tutti_gpu *gpu = conn->gpu;
    struct tutti_backoff backoff = {0};
    tutti_gpu_address remote = 0;
    if (size <= TUTTI_GPU_SMALL_BYTES || start % TUTTI_GPU_VECTOR_BYTES || !gpu->peers->registry->count)
        return 0;
    for (;; tutti_backoff_wait(&backoff, true)) {
        pthread_mutex_lock(&gpu->peers->registry->lock);
        bool known = look_up(gpu, conn->peer->rank, start, size, captured, &remote);
        pthread_mutex_unlock(&gpu->peers->registry->lock);
        if (known || !captured || tutti_health_result(gpu->health))
            return remote;
        if (tutti_now() >= gpu->exports.imports_due) {
            warn_of_copy(&(struct tutti_refusal){"a peer had not mapped it by the time that the call was captured"});
            return 0;
        }
    }
}

bool tutti_exports_on_message(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    struct tutti_gpu *gpu = owner;
    struct tutti_registry *registry = gpu->peers->registry;
    const struct tutti_ipc_note *note = payload;
    if (!gpu->started || note->action > TUTTI_IPC_UNMAP)
        return note->action <= TUTTI_IPC_UNMAP;
    if (note->action != TUTTI_IPC_ANSWER) {
        tutti_ipc_thread_add(gpu->ipc_thread, from->rank, note);
        return true;
    }
    pthread_mutex_lock(&registry->lock);
    struct import *import =
        tutti_handle_find(&gpu->connections.peers[from->rank].imports, (struct tutti_region *)note->region);
    if (import && import->id == note->id) {
        import->base = note->address;
        import->answered = true;
        if (!note->address)
            warn_of_copy(&note->refusal);
    }
    pthread_mutex_unlock(&registry->lock);
    return true;
}
