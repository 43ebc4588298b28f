#include "core/gpu/gpu.h"

#include "core/transport/net/engine.h"

#include <unistd.h>

enum { SMALLEST_RING = 1 << 20, MOST_SPARE_SLOTS = 64, MOST_EARLY_BYTES = 32 << 20 };
/* Each takes a descriptor for as long as its buffer is registered. */
enum { MOST_DMA_BUFS = 64 };

static void describe_for_network(const struct tutti_gpu *gpu, struct tutti_net_memory *memory, bool may_export) {
    const size_t page = (size_t)getpagesize(), skew = (uintptr_t)memory->region.start % page;
    memory->on_device = true;
    if (may_export && gpu->gpudirect.has_dma_buf &&
        tutti_runtime.vendor->export_dma_buf(memory->region.start - skew,
                                             (skew + memory->region.size + page - 1) / page * page, &memory->dma_buf,
                                             &memory->offset))
        memory->offset += skew;
    else
        memory->dma_buf = -1;
}

static void divide(const struct tutti_gpu *gpu, struct tutti_staging *parts) {
    const struct tutti_gpu_memory *memory = parts->whole;
    const size_t bytes = memory->size / parts->part_count;
    struct tutti_net_memory whole;
    tutti_net_memory_init(&whole, memory->pointer, memory->size);
    if (memory->kind == TUTTI_COHERENT_RESOURCE)
        describe_for_network(gpu, &whole, true);
    for (size_t i = 0; i < parts->part_count; i++) {
        struct tutti_net_memory *part = &parts[i].slab.memory;
        tutti_net_memory_init(part, whole.region.start + i * bytes, bytes);
        part->on_device = whole.on_device;
        part->dma_buf = whole.dma_buf;
        part->offset = whole.offset + i * bytes;
        parts[i].address = memory->address + i * bytes;
    }
}

/* Makes `newest` an array of `count` equal parts of one allocation. */
static ncclResult_t allocate(struct tutti_gpu *gpu, bool on_device, size_t bytes, size_t count) {
    struct tutti_gpu_memory *memory = on_device ? tutti_resources_try_coherent(gpu->resources, count * bytes) : NULL;
    ncclResult_t result = on_device
                              ? memory ? ncclSuccess : ncclSystemError
                              : tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE, count * bytes, &memory);
    if (result)
        return result;
    struct tutti_staging *parts = calloc(count, sizeof *parts);
    if (!parts)
        return TUTTI_OUT_OF_MEMORY("the network's buffers");
    parts->whole = tutti_resources_set_fate(gpu->resources, memory, TUTTI_MOVES);
    parts->part_count = count;
    parts->older = gpu->staging.newest;
    divide(gpu, parts);
    gpu->staging.newest = parts;
    return ncclSuccess;
}

ncclResult_t tutti_staging_grow_ring(struct tutti_gpu *gpu, bool on_device, bool sends, size_t bytes) {
    struct tutti_staging **ring = &gpu->staging.rings[on_device][sends];
    size_t size = SMALLEST_RING;
    if (*ring && (*ring)->slab.memory.region.size >= bytes)
        return ncclSuccess;
    while (size < bytes)
        size *= 2;
    ncclResult_t result = allocate(gpu, on_device, size, 1);
    if (!result)
        *ring = gpu->staging.newest;
    return result;
}

ncclResult_t tutti_staging_lack_gpu_memory(size_t bytes) {
    return TUTTI_FAIL(ncclSystemError, "cannot get %zu bytes of GPU memory for the network's buffers", bytes);
}

static ncclResult_t grow_pool(struct tutti_gpu *gpu, bool on_device) {
    struct tutti_stagings *all = &gpu->staging;
    struct tutti_pool *pool = &all->pools[on_device];
    const struct tutti_slot_budget *wanted = &all->wanted[on_device];
    const size_t slot_bytes = gpu->backend.plans.topology.sizes.message_piece;
    const size_t slots = wanted->queues + wanted->spare + wanted->early;
    const size_t slabs = slots > pool->slot_count ? (slots - pool->slot_count - 1) / TUTTI_SLAB_SLOTS + 1 : 0;
    ncclResult_t result = slabs ? allocate(gpu, on_device, TUTTI_SLAB_SLOTS * slot_bytes, slabs) : ncclSuccess;
    if (result)
        return on_device ? tutti_staging_lack_gpu_memory(slabs * TUTTI_SLAB_SLOTS * slot_bytes) : result;
    pthread_mutex_lock(&all->lock);
    if (!pool->slot_bytes)
        tutti_pool_init(pool, slot_bytes, false);
    for (size_t i = 0; i < slabs; i++)
        tutti_pool_add(pool, &all->newest[i].slab);
    all->granted[on_device] = *wanted;
    pthread_mutex_unlock(&all->lock);
    return ncclSuccess;
}

ncclResult_t tutti_staging_add_queues(struct tutti_gpu *gpu, bool on_device, size_t queues) {
    struct tutti_slot_budget *wanted = &gpu->staging.wanted[on_device];
    if (queues <= wanted->queues)
        return ncclSuccess;
    wanted->queues = queues;
    wanted->spare = tutti_min(queues * (TUTTI_QUEUE_SLOTS - 1), MOST_SPARE_SLOTS);
    return grow_pool(gpu, on_device);
}

ncclResult_t tutti_staging_add_peer(struct tutti_gpu *gpu, bool on_device) {
    struct tutti_slot_budget *wanted = &gpu->staging.wanted[on_device];
    wanted->early = tutti_min(wanted->early + tutti_early_pieces(gpu),
                              MOST_EARLY_BYTES / gpu->backend.plans.topology.sizes.message_piece);
    return grow_pool(gpu, on_device);
}

struct tutti_net_memory *tutti_staging_find_buffer(struct tutti_gpu *gpu, tutti_gpu_address start, size_t bytes) {
    bool is_new = false;
    struct tutti_net_memory *memory = /* NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared */
        tutti_net_memory_find(gpu->peers->registry, &gpu->peers->engines[TUTTI_GPU_ENGINE]->buffers, (void *)start,
                              bytes, &is_new);
    if (memory && is_new) {
        struct tutti_pointer found = tutti_runtime.vendor->describe_pointer(memory->region.start);
        if (found.kind == TUTTI_DEVICE_MEMORY && found.device == gpu->device.index)
            describe_for_network(gpu, memory, tutti_buffer_dma_bufs < MOST_DMA_BUFS);
        tutti_buffer_dma_bufs += memory->dma_buf >= 0;
    }
    if (!memory || memory->on_device)
        return memory;
    tutti_net_memory_release(gpu->peers->registry, memory);
    return NULL;
}

bool tutti_staging_close_pools(struct tutti_stagings *all) {
    pthread_mutex_lock(&all->lock);
    const bool are_empty = !all->pools[false].taken_count && !all->pools[true].taken_count;
    memset(all->granted, 0, sizeof all->granted);
    pthread_mutex_unlock(&all->lock);
    return are_empty;
}

void tutti_staging_open_pools(struct tutti_stagings *all) {
    pthread_mutex_lock(&all->lock);
    memcpy(all->granted, all->wanted, sizeof all->granted);
    pthread_mutex_unlock(&all->lock);
}

static void close_dma_buf(struct tutti_staging *parts) {
    if (parts->slab.memory.dma_buf >= 0)
        close(parts->slab.memory.dma_buf);
    parts->slab.memory.dma_buf = -1;
}

void tutti_staging_deregister(struct tutti_gpu *gpu) {
    for (struct tutti_staging *parts = gpu->staging.newest; parts; parts = parts->older) {
        for (size_t i = 0; i < parts->part_count; i++)
            tutti_engine_deregister(gpu->peers->engines[TUTTI_GPU_ENGINE], &parts[i].slab.memory);
        close_dma_buf(parts);
    }
    tutti_staging_note_requests(&gpu->staging);
}

void tutti_staging_relocate(struct tutti_gpu *gpu) {
    for (struct tutti_staging *parts = gpu->staging.newest; parts; parts = parts->older)
        divide(gpu, parts);
}

/* Each note is made once, since the IPC thread may still be releasing the memory when the communicator closes. */
void tutti_staging_note_requests(const struct tutti_stagings *all) {
    for (struct tutti_staging *parts = all->newest; parts; parts = parts->older) {
        for (size_t i = 0; i < parts->part_count; i++) {
            if (parts[i].slab.memory.may_be_in_use)
                parts->whole->may_be_in_use = true;
            parts[i].slab.memory.may_be_in_use = false;
        }
    }
}

void tutti_staging_free(struct tutti_stagings *all) {
    for (struct tutti_staging *parts; (parts = all->newest); free(parts)) {
        all->newest = parts->older;
        close_dma_buf(parts);
    }
}
