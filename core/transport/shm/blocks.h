/* Zero-copy for ncclMemAlloc's blocks over shm. Each end of a connection keeps a cache, so that the sender posts a
 * block's descriptor once, and the receiver maps it once.
 *
 * The receiver keys its mappings by the sender's descriptor number, which is called the slot. A freed block's mapping
 * holds no pages, and is replaced when that number is used again. */
#ifndef TUTTI_TRANSPORT_SHM_BLOCKS_H
#define TUTTI_TRANSPORT_SHM_BLOCKS_H

#include "core/mem/registry.h"
#include "core/transport/shm/ring.h"
#include "core/transport/shm/shm.h"

/* The cache starts as zeros. */
struct tutti_shm_blocks {
    struct tutti_handle_cache posted; /* at the sender: its handles in the registry of blocks */
    void *by_slot;                    /* at the receiver: a tsearch tree of its mappings */
};

/* The sender calls these three. The first returns false if the range is in no block, or if the receiver has declined
 * that. The second describes the range, which the receiver must then locate. It also fails if the posting does. */
bool tutti_shm_blocks_can_post(struct tutti_shm_blocks *blocks, const char *data, size_t size);
bool tutti_shm_blocks_post(struct tutti_shm_blocks *blocks, const struct tutti_shm_ends *ends, const char *data,
                           size_t size, struct tutti_block_place *place);
void tutti_shm_blocks_note_declined(struct tutti_shm_blocks *blocks, const char *data);

/* The receiver calls this. It returns null unless all of the range is mapped. It sets *declined if only this block is
 * refused, because peers' blocks may take no more than half of vm.max_map_count. */
const char *tutti_shm_blocks_locate(struct tutti_shm_blocks *blocks, const struct tutti_shm_ends *ends,
                                    struct tutti_block_place place, size_t size, bool *declined);
void tutti_shm_blocks_release(struct tutti_shm_blocks *blocks);

#endif
