/* The memory that messages lie in. The ABI registers memory with each comm, so a comm registers a range when it first
 * carries it, and keeps that registration until the range or the comm goes. The communicator's registry lock guards the
 * registrations.
 *
 * A pool deals slots for large messages out to whichever connections are busy, so memory follows the traffic. */
#ifndef TUTTI_TRANSPORT_NET_MEMORY_H
#define TUTTI_TRANSPORT_NET_MEMORY_H

#include "core/mem/registry.h"
#include "core/transport/plugin/plugin.h"

struct tutti_net_memory {
    struct tutti_region region; /* in no registry. Its handles are the comms' registrations. */
    bool on_device;
    int dma_buf;     /* or -1 */
    uint64_t offset; /* in the dma-buf */
    /* This is 0 for memory that outlives the connections. A registered buffer's is freed with its last user. */
    atomic_int users;
    bool was_refused;   /* by a comm, and the user has been told */
    bool may_be_in_use; /* a comm was closed with a request on it, and its plugin does not promise to end those */
};

/* A lane is one of a plugin's comms. It must not move while it is open. */
struct tutti_lane {
    struct tutti_handle_cache registrations; /* first, so that a handle leads to its lane */
    const struct tutti_plugin *plugin;
    void *comm;
    uint32_t rails;                        /* of its two ends */
    const struct tutti_net_memory *recent; /* lasting memory whose handle is `recent_mhandle` */
    void *recent_mhandle;
};

void tutti_net_memory_init(struct tutti_net_memory *memory, void *start, size_t size);
/* Returns false if memory ran out. */
bool tutti_net_memory_map(struct tutti_net_memory *memory, size_t size);
void tutti_net_memory_unmap(const struct tutti_net_memory *memory, bool is_sent);

/* Returns the memory of the registered buffer that holds the range, with one more user; or null. `is_new` is set if
 * no comm has seen it yet, so that the caller may still describe it. `cache` must start as zeros. */
struct tutti_net_memory *tutti_net_memory_find(struct tutti_registry *registry, struct tutti_handle_cache *cache,
                                               const void *start, size_t size, bool *is_new);
/* Whoever gives such memory a dma-buf counts it here, for the whole process. */
extern atomic_int tutti_buffer_dma_bufs;
/* These two do nothing for null, or for memory that outlives the connections. Only a user may add another. */
void tutti_net_memory_use(struct tutti_net_memory *memory);
void tutti_net_memory_release(struct tutti_registry *registry, struct tutti_net_memory *memory);

void tutti_lane_open(struct tutti_lane *lane, const struct tutti_plugin *plugin, void *comm, uint32_t rails);
void tutti_lane_close(struct tutti_lane *lane, struct tutti_registry *registry, bool sends);
/* Finds or makes the lane's registration. A refusal is remembered. */
ncclResult_t tutti_lane_register(struct tutti_lane *lane, struct tutti_registry *registry,
                                 struct tutti_net_memory *memory, void **mhandle);

enum { TUTTI_SLAB_SLOTS = 4, TUTTI_FAMILIAR_SLABS = 4 };
/* These slots make four full windows. A pool grows beyond them only for connections that would otherwise stand still.
 */
enum { TUTTI_LARGE_POOL_SLOTS = 32 };

struct tutti_slab {
    struct tutti_net_memory memory; /* first, so that a message's memory leads to its slab */
    TAILQ_ENTRY(tutti_slab) node;
    struct tutti_pool *pool;
    unsigned taken; /* a bit for each slot */
};

struct tutti_pool {
    TAILQ_HEAD(, tutti_slab) slabs;
    size_t slot_bytes, slot_count, taken_count;
    bool maps_its_own; /* otherwise its owner adds the slabs */
};

/* A connection keeps to the slabs that it has used, so that it registers few. This starts as zeros. */
struct tutti_pool_user {
    struct tutti_slab *familiar[TUTTI_FAMILIAR_SLABS];
    unsigned count;
};

static inline bool tutti_pool_is_busy(const struct tutti_pool *pool) {
    return pool->taken_count >= TUTTI_LARGE_POOL_SLOTS;
}

void tutti_pool_init(struct tutti_pool *pool, size_t slot_bytes, bool maps_its_own);
/* The first is for a pool whose owner has the slabs, and the second for one that maps its own. */
void tutti_pool_add(struct tutti_pool *pool, struct tutti_slab *slab);
void tutti_pool_free(struct tutti_pool *pool, bool is_sent);
/* Returns a slot, or null. Unless the user `insists`, it gets none from a busy pool. */
char *tutti_pool_take(struct tutti_pool *pool, struct tutti_pool_user *user, bool insists,
                      struct tutti_net_memory **memory);
void tutti_pool_give(struct tutti_net_memory *memory, const char *slot);

#endif
