/* Staging memory is where a kernel and the network meet: on the GPU for GPUDirect RDMA, and else pinned on the host. It
 * is shared by all peers, and grows with what the launches need. Collectives take it from a ring for each direction,
 * and sends and receives take slots from a pool.
 *
 * The thread that launches allocates it, with the device current. It stays until the communicator ends or is
 * suspended. */
#ifndef TUTTI_GPU_STAGING_H
#define TUTTI_GPU_STAGING_H

#include "core/gpu/resources.h"
#include "core/transport/net/memory.h"

struct tutti_gpu;

struct tutti_staging {
    struct tutti_slab slab; /* first, so that a message's memory leads here */
    tutti_gpu_address address;
    /* The rest is set only in an allocation's first part. */
    struct tutti_gpu_memory *whole;
    size_t part_count;
    struct tutti_staging *older;
};

/* A peer's sends may be taken this far ahead of their receives. A queue of messages has this many slots at most. */
enum { TUTTI_EARLY_BYTES = 2 << 20, TUTTI_QUEUE_SLOTS = 8 };

/* Every queue of a launch can have one slot, so that none waits for another. The rest go to whoever asks first. */
struct tutti_slot_budget {
    size_t queues, spare, early;
};

/* The arrays are indexed by whether the memory is on the GPU, and then by whether it is for sends. */
struct tutti_stagings {
    struct tutti_staging *newest, *rings[2][2];
    struct tutti_gpu_memory *handoffs; /* of the collectives */
    struct tutti_slot_budget wanted[2];

    pthread_mutex_t lock; /* of the rest, which the proxy uses too */
    struct tutti_pool pools[2];
    struct tutti_slot_budget granted[2], used[2];
};

/* Makes the ring hold at least `bytes`. A lack of GPU memory is for the caller to report, with the next function. */
ncclResult_t tutti_staging_grow_ring(struct tutti_gpu *gpu, bool on_device, bool sends, size_t bytes);
ncclResult_t tutti_staging_lack_gpu_memory(size_t bytes);
/* These enlarge a pool: for a launch with that many queues of large messages, and for a new peer. */
ncclResult_t tutti_staging_add_queues(struct tutti_gpu *gpu, bool on_device, size_t queues);
ncclResult_t tutti_staging_add_peer(struct tutti_gpu *gpu, bool on_device);
/* Returns the memory of the registered GPU buffer that holds the range, with one more user; or null. */
struct tutti_net_memory *tutti_staging_find_buffer(struct tutti_gpu *gpu, tutti_gpu_address start, size_t bytes);
/* These four are for suspending, while the proxy has no job. Closed pools give out no slot, and closing returns whether
 * they are empty. Memory is deregistered before it is released, and relocated once it has been restored. */
bool tutti_staging_close_pools(struct tutti_stagings *all);
void tutti_staging_open_pools(struct tutti_stagings *all);
void tutti_staging_deregister(struct tutti_gpu *gpu);
void tutti_staging_relocate(struct tutti_gpu *gpu);
/* Call it once the connections are closed, and before the resources are freed. */
void tutti_staging_note_requests(const struct tutti_stagings *all);
void tutti_staging_free(struct tutti_stagings *all);

static inline tutti_gpu_address tutti_staging_address(const struct tutti_net_memory *memory, const char *data) {
    return ((const struct tutti_staging *)memory)->address + (size_t)(data - memory->region.start);
}

#endif
