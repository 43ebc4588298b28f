#include "core/transport/net/memory.h"

#include "core/util/terms.h"

#include <sys/mman.h>
#include <unistd.h>

enum { FULL_SLAB = (1 << TUTTI_SLAB_SLOTS) - 1 };

void tutti_net_memory_init(struct tutti_net_memory *memory, void *start, size_t size) {
    *memory = (struct tutti_net_memory){
        .region = {.start = start, .size = size, .handles = TAILQ_HEAD_INITIALIZER(memory->region.handles)},
        .dma_buf = -1};
}

bool tutti_net_memory_map(struct tutti_net_memory *memory, size_t size) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    tutti_net_memory_init(memory, start, size);
    return start != MAP_FAILED;
}

/* A plugin that goes on with a request must not touch what the program maps there next. So the pages are freed, but the
 * addresses stay reserved. A late send finds nothing to read, rather than zeros that it could deliver. */
void tutti_net_memory_unmap(const struct tutti_net_memory *memory, bool is_sent) {
    if (!memory->may_be_in_use) {
        munmap(memory->region.start, memory->region.size);
        return;
    }
    if (is_sent)
        mprotect(memory->region.start, memory->region.size, PROT_NONE);
    madvise(memory->region.start, memory->region.size, MADV_DONTNEED);
}

/* ---- Registered buffers. The region's handle is one user, and each message in it is another. ---- */

atomic_int tutti_buffer_dma_bufs;

struct buffer_handle {
    struct tutti_handle handle;
    struct tutti_net_memory *memory;
};

static void drop_user(struct tutti_net_memory *memory) {
    if (--memory->users)
        return;
    tutti_region_release_handles(&memory->region);
    if (memory->dma_buf >= 0) {
        close(memory->dma_buf);
        tutti_buffer_dma_bufs--;
    }
    free(memory);
}

static void forget_buffer(struct tutti_handle *handle) {
    drop_user(((struct buffer_handle *)handle)->memory);
}

static struct buffer_handle *add_buffer(struct tutti_handle_cache *cache, struct tutti_region *region) {
    struct tutti_net_memory *memory = malloc(sizeof *memory);
    cache->handle_size = sizeof(struct buffer_handle);
    cache->release = forget_buffer;
    struct buffer_handle *handle = memory ? tutti_handle_add(cache, region) : NULL;
    if (!handle) {
        free(memory);
        return NULL;
    }
    tutti_net_memory_init(memory, region->start, region->size);
    memory->users = 1;
    handle->memory = memory;
    return handle;
}

struct tutti_net_memory *tutti_net_memory_find(struct tutti_registry *registry, struct tutti_handle_cache *cache,
                                               const void *start, size_t size, bool *is_new) {
    if (!registry->count)
        return NULL;
    pthread_mutex_lock(&registry->lock);
    struct tutti_region *region = tutti_registry_find(registry, start, size);
    struct buffer_handle *handle = region ? tutti_handle_find(cache, region) : NULL;
    if ((*is_new = region && !handle))
        handle = add_buffer(cache, region);
    struct tutti_net_memory *memory = handle ? handle->memory : NULL;
    if (memory)
        memory->users++;
    pthread_mutex_unlock(&registry->lock);
    return memory;
}

void tutti_net_memory_use(struct tutti_net_memory *memory) {
    if (memory && memory->users)
        memory->users++;
}

void tutti_net_memory_release(struct tutti_registry *registry, struct tutti_net_memory *memory) {
    if (!memory || !memory->users)
        return;
    pthread_mutex_lock(&registry->lock);
    drop_user(memory);
    pthread_mutex_unlock(&registry->lock);
}

/* ---- Lanes ---- */

struct registration {
    struct tutti_handle handle;
    void *mhandle;
    ncclResult_t result;
};

static void deregister(struct tutti_handle *handle) {
    const struct tutti_lane *lane = (const struct tutti_lane *)handle->cache;
    const struct registration *registration = (const struct registration *)handle;
    if (!registration->result)
        lane->plugin->deregMr(lane->comm, registration->mhandle);
}

void tutti_lane_open(struct tutti_lane *lane, const struct tutti_plugin *plugin, void *comm, uint32_t rails) {
    *lane = (struct tutti_lane){
        {sizeof(struct registration), deregister, NULL}, .plugin = plugin, .comm = comm, .rails = rails};
}

void tutti_lane_close(struct tutti_lane *lane, struct tutti_registry *registry, bool sends) {
    pthread_mutex_lock(&registry->lock);
    tutti_handle_cache_clear(&lane->registrations);
    pthread_mutex_unlock(&registry->lock);
    tutti_plugin_close(lane->plugin, lane->comm, sends);
}

static ncclResult_t call_plugin(const struct tutti_lane *lane, const struct tutti_net_memory *memory, void **mhandle) {
    const struct tutti_plugin *plugin = lane->plugin;
    const struct tutti_region *range = &memory->region;
    if (memory->dma_buf >= 0 && plugin->regMrDmaBuf &&
        !plugin->regMrDmaBuf(lane->comm, range->start, range->size, NCCL_PTR_CUDA, memory->offset, memory->dma_buf,
                             mhandle))
        return ncclSuccess;
    return plugin->regMr(plugin, lane->comm, range->start, range->size,
                         memory->on_device ? NCCL_PTR_CUDA : NCCL_PTR_HOST, mhandle);
}

ncclResult_t tutti_lane_register(struct tutti_lane *lane, struct tutti_registry *registry,
                                 struct tutti_net_memory *memory, void **mhandle) {
    *mhandle = memory ? lane->recent_mhandle : NULL;
    if (!memory || memory == lane->recent)
        return ncclSuccess;
    pthread_mutex_lock(&registry->lock);
    struct registration *registration = tutti_handle_find(&lane->registrations, &memory->region);
    bool is_new = !registration;
    if (is_new)
        registration = tutti_handle_add(&lane->registrations, &memory->region);
    pthread_mutex_unlock(&registry->lock); /* pinning takes long, and the control thread needs the lock */
    if (!registration)
        return ncclSystemError;
    if (is_new)
        registration->result = call_plugin(lane, memory, &registration->mhandle);
    *mhandle = registration->mhandle;
    if (!registration->result && !memory->users) {
        lane->recent = memory;
        lane->recent_mhandle = *mhandle;
    }
    return registration->result;
}

/* ---- Pools ---- */

void tutti_pool_init(struct tutti_pool *pool, size_t slot_bytes, bool maps_its_own) {
    *pool = (struct tutti_pool){TAILQ_HEAD_INITIALIZER(pool->slabs), slot_bytes, .maps_its_own = maps_its_own};
}

void tutti_pool_add(struct tutti_pool *pool, struct tutti_slab *slab) {
    slab->taken = 0;
    slab->pool = pool;
    TAILQ_INSERT_TAIL(&pool->slabs, slab, node);
    pool->slot_count += TUTTI_SLAB_SLOTS;
}

void tutti_pool_free(struct tutti_pool *pool, bool is_sent) {
    for (struct tutti_slab *slab; (slab = TUTTI_POP(&pool->slabs, node)); free(slab))
        tutti_net_memory_unmap(&slab->memory, is_sent);
}

static struct tutti_slab *map_slab(struct tutti_pool *pool) {
    struct tutti_slab *slab = pool->maps_its_own ? malloc(sizeof *slab) : NULL;
    if (!slab || !tutti_net_memory_map(&slab->memory, TUTTI_SLAB_SLOTS * pool->slot_bytes)) {
        free(slab);
        return NULL;
    }
    tutti_pool_add(pool, slab);
    return slab;
}

static struct tutti_slab *find_slab(struct tutti_pool *pool, bool insists) {
    struct tutti_slab *shared = NULL, *slab;
    TAILQ_FOREACH(slab, &pool->slabs, node) {
        if (!slab->taken)
            return slab;
        shared = slab->taken == FULL_SLAB ? shared : slab;
    }
    if (pool->slot_count < TUTTI_LARGE_POOL_SLOTS && (slab = map_slab(pool)))
        return slab;
    return !insists ? NULL : shared ? shared : map_slab(pool);
}

char *tutti_pool_take(struct tutti_pool *pool, struct tutti_pool_user *user, bool insists,
                      struct tutti_net_memory **memory) {
    struct tutti_slab *slab = NULL;
    for (size_t i = 0; i < tutti_min(user->count, TUTTI_FAMILIAR_SLABS) && !slab; i++)
        slab = user->familiar[i]->taken == FULL_SLAB ? NULL : user->familiar[i];
    if (!insists && tutti_pool_is_busy(pool))
        return NULL;
    if (!slab && (slab = find_slab(pool, insists)))
        user->familiar[user->count++ % TUTTI_FAMILIAR_SLABS] = slab;
    if (!slab)
        return NULL;
    int slot = __builtin_ctz(~slab->taken);
    slab->taken |= 1u << slot;
    pool->taken_count++;
    *memory = &slab->memory;
    return slab->memory.region.start + (size_t)slot * pool->slot_bytes;
}

void tutti_pool_give(struct tutti_net_memory *memory, const char *slot) {
    size_t slot_bytes = memory->region.size / TUTTI_SLAB_SLOTS;
    struct tutti_slab *slab = (struct tutti_slab *)memory;
    slab->taken &= ~(1u << (size_t)(slot - memory->region.start) / slot_bytes);
    slab->pool->taken_count--;
}
