#include "core/transport/shm/blocks.h"

#include "core/mem/allocation.h"
#include "core/util/log.h"
#include "core/util/system.h"

#include <search.h>

enum { USUAL_MAX_MAP_COUNT = 65530 };

struct posted_block {
    struct tutti_handle handle;
    bool is_posted, is_declined;
};

struct known_block {
    uint64_t slot, id;
    struct tutti_mapping mapping;
};

static atomic_long mapping_count; /* of all connections */

static int compare_slots(const void *first, const void *second) {
    const struct known_block *a = first, *b = second;
    return (a->slot > b->slot) - (a->slot < b->slot);
}

/* Returns the slot's entry, or null if memory ran out. A new entry has the id 0. */
static struct known_block *find_slot(struct tutti_shm_blocks *blocks, uint64_t slot) {
    const struct known_block key = {.slot = slot};
    struct known_block **node = tfind(&key, &blocks->by_slot, compare_slots);
    if (node)
        return *node;
    struct known_block *known = malloc(sizeof *known);
    if (known)
        *known = key;
    if (known && tsearch(known, &blocks->by_slot, compare_slots))
        return known;
    free(known);
    return NULL;
}

/* The caller holds TUTTI_LOCK_MEMORY. Returns null if the range is in no block, or memory ran out. */
static struct posted_block *find_posted(struct tutti_shm_blocks *blocks, const char *data, size_t size) {
    struct tutti_memory_block *block = tutti_memory_find(data, size);
    struct posted_block *posted = block ? tutti_handle_find(&blocks->posted, &block->region) : NULL;
    blocks->posted.handle_size = sizeof *posted;
    return posted || !block ? posted : tutti_handle_add(&blocks->posted, &block->region);
}

static struct posted_block *find_wanted(struct tutti_shm_blocks *blocks, const char *data, size_t size) {
    if (!atomic_load_explicit(&tutti_memory_blocks.count, memory_order_relaxed))
        return NULL;
    tutti_lock(TUTTI_LOCK_MEMORY);
    struct posted_block *posted = find_posted(blocks, data, size);
    tutti_unlock(TUTTI_LOCK_MEMORY); /* the program does not free a block while it sends from it */
    return posted && !posted->is_declined ? posted : NULL;
}

bool tutti_shm_blocks_can_post(struct tutti_shm_blocks *blocks, const char *data, size_t size) {
    return find_wanted(blocks, data, size);
}

bool tutti_shm_blocks_post(struct tutti_shm_blocks *blocks, const struct tutti_shm_ends *ends, const char *data,
                           size_t size, struct tutti_block_place *place) {
    struct posted_block *posted = find_wanted(blocks, data, size);
    if (!posted)
        return false;
    const struct tutti_memory_block *block = (const struct tutti_memory_block *)posted->handle.region;
    struct tutti_fd_name name = {ends->rank, (int16_t)ends->conn_index, .block = block->region.range.serial};
    posted->is_posted = posted->is_posted || !tutti_fd_socket_post(ends->peer_info, ends->peer, name, block->fd);
    *place = (struct tutti_block_place){name.block, (uint64_t)block->fd, (uint64_t)(data - block->region.start)};
    return posted->is_posted;
}

void tutti_shm_blocks_note_declined(struct tutti_shm_blocks *blocks, const char *data) {
    tutti_lock(TUTTI_LOCK_MEMORY);
    struct posted_block *posted = find_posted(blocks, data, 1);
    if (posted)
        posted->is_declined = true;
    tutti_unlock(TUTTI_LOCK_MEMORY);
}

static long mapping_limit(void) {
    static atomic_long limit;
    char line[32];
    if (!limit)
        limit = (tutti_read_line(line, sizeof line, "/proc/sys/vm/max_map_count") ? strtol(line, NULL, 10)
                                                                                  : USUAL_MAX_MAP_COUNT) /
                2;
    return limit;
}

static void unmap(struct known_block *known) {
    mapping_count -= known->mapping.start != NULL;
    tutti_mapping_release(&known->mapping);
}

const char *tutti_shm_blocks_locate(struct tutti_shm_blocks *blocks, const struct tutti_shm_ends *ends,
                                    struct tutti_block_place place, size_t size, bool *declined) {
    struct known_block *known = find_slot(blocks, place.slot);
    if (!known)
        return NULL;
    struct tutti_mapping *mapping = &known->mapping;
    if (known->id != place.block) {
        struct tutti_fd_name name = {ends->peer, (int16_t)ends->conn_index, .block = place.block};
        known->id = place.block;
        unmap(known);
        *declined = tutti_fd_socket_take(ends->fd_socket, name, mapping) && ++mapping_count > mapping_limit();
        if (*declined)
            tutti_warn_once(
                "further buffers of peers are copied and not mapped, since those that are mapped take half of "
                "vm.max_map_count. Raise that, or use fewer and larger buffers");
        if (*declined || !ends->may_map)
            unmap(known);
    }
    bool holds = mapping->start && place.offset <= mapping->size && size <= mapping->size - place.offset;
    return holds ? mapping->start + place.offset : NULL;
}

static void forget(void *known) {
    unmap(known);
    free(known);
}

void tutti_shm_blocks_release(struct tutti_shm_blocks *blocks) {
    tdestroy(blocks->by_slot, forget);
    tutti_lock(TUTTI_LOCK_MEMORY);
    tutti_handle_cache_clear(&blocks->posted);
    tutti_unlock(TUTTI_LOCK_MEMORY);
}
