#include "core/link/shm_blocks.h"

#include "core/link/memory.h"

/* A block that the other end lacks replaces the oldest. */
bool tutti_shm_blocks_post(struct tutti_shm_blocks *blocks, const struct tutti_shm_ends *ends, const char *data,
                           size_t size, struct tutti_block_place *place) {
    struct tutti_memory_block block;
    if (!tutti_memory_find(data, size, &block))
        return false;
    uint64_t slot = 0;
    while (slot < TUTTI_MAPPED_SLOTS && blocks->posted[slot] != block.id)
        slot++;
    if (slot == TUTTI_MAPPED_SLOTS) {
        struct tutti_parcel_name name = {ends->rank, (int16_t)ends->lane, .block = block.id};
        if (tutti_inbox_post(ends->peers_card, ends->peer, name, block.fd))
            return false;
        slot = blocks->post_count++ % TUTTI_MAPPED_SLOTS;
        blocks->posted[slot] = block.id;
    }
    *place = (struct tutti_block_place){block.id, slot, (uint64_t)(data - block.start)};
    return true;
}

char *tutti_shm_blocks_locate(struct tutti_shm_blocks *blocks, const struct tutti_shm_ends *ends,
                              struct tutti_block_place place, size_t size) {
    size_t slot = place.slot % TUTTI_MAPPED_SLOTS;
    struct tutti_mapping *mapping = &blocks->mapped[slot].mapping;
    if (blocks->mapped[slot].id != place.block) {
        struct tutti_parcel_name name = {ends->peer, (int16_t)ends->lane, .block = place.block};
        blocks->mapped[slot].id = place.block;
        tutti_mapping_release(mapping);
        tutti_inbox_take(ends->inbox, name, mapping);
    }
    if (!ends->may_map)
        tutti_mapping_release(mapping);
    bool holds = mapping->start && place.offset <= mapping->size && size <= mapping->size - place.offset;
    return holds ? mapping->start + place.offset : NULL;
}

void tutti_shm_blocks_release(struct tutti_shm_blocks *blocks) {
    for (size_t slot = 0; slot < TUTTI_MAPPED_SLOTS; slot++)
        tutti_mapping_release(&blocks->mapped[slot].mapping);
}
