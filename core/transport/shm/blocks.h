/* The sender's blocks, as one end of a shared-memory transport knows them. Each is posted and mapped once.
 *
 * A block's slot is the number of its descriptor in the sender, which no other live block has. So the mapping of a
 * block that was freed, which holds no pages, lasts until a later one takes its slot. */
#ifndef TUTTI_TRANSPORT_SHM_BLOCKS_H
#define TUTTI_TRANSPORT_SHM_BLOCKS_H

#include "core/mem/registry.h"
#include "core/transport/shm/ring.h"
#include "core/transport/shm/shm.h"

/* Start from zeros. */
struct tutti_shm_blocks {
    struct tutti_handle_cache posted; /* at the sender: its handles in the registry of blocks */
    void *by_slot;                    /* at the receiver: a tsearch tree of its mappings */
};

/* For the sender. The first describes a range for the receiver, which must then locate it. False if it is in no block,
 * or cannot be posted, or the second has noted that the receiver declined the block. */
bool tutti_shm_blocks_post(struct tutti_shm_blocks *blocks, const struct tutti_shm_ends *ends, const char *data,
                           size_t size, struct tutti_block_place *place);
void tutti_shm_blocks_note_declined(struct tutti_shm_blocks *blocks, const char *data);

/* For the receiver. Null unless all of the range is mapped. *declined says that only this block is not, since peers'
 * blocks may take no more than half of vm.max_map_count. */
const char *tutti_shm_blocks_locate(struct tutti_shm_blocks *blocks, const struct tutti_shm_ends *ends,
                                    struct tutti_block_place place, size_t size, bool *declined);
void tutti_shm_blocks_release(struct tutti_shm_blocks *blocks);

#endif
