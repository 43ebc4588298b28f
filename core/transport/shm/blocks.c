#include "core/transport/shm/blocks.h"

#include "core/transport/memory.h"
#include "core/util/log.h"

#include <search.h>
#include <stdio.h>
#include <stdlib.h>

enum { USUAL_MAX_MAP_COUNT = 65530 };

struct known_block {
    uint64_t slot, id;
    bool declined;                /* at the sender */
    struct tutti_mapping mapping; /* at the receiver */
};

static atomic_long mapping_count; /* of all paths */

static int compare_slots(const void *first, const void *second) {
    const struct known_block *a = first, *b = second;
    return (a->slot > b->slot) - (a->slot < b->slot);
}

/* Null if memory ran out. A new one has the id 0. */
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

bool tutti_shm_blocks_post(struct tutti_shm_blocks *blocks, const struct tutti_shm_ends *ends, const char *data,
                           size_t size, struct tutti_block_place *place) {
    struct tutti_memory_block block;
    struct known_block *known = tutti_memory_find(data, size, &block) ? find_slot(blocks, (uint64_t)block.fd) : NULL;
    if (!known)
        return false;
    if (known->id != block.id) {
        struct tutti_fd_name name = {ends->rank, (int16_t)ends->conn_index, .block = block.id};
        if (tutti_fd_socket_post(ends->peers_info, ends->peer, name, block.fd))
            return false;
        known->id = block.id;
        known->declined = false;
    }
    *place = (struct tutti_block_place){block.id, known->slot, (uint64_t)(data - block.start)};
    return !known->declined;
}

void tutti_shm_blocks_note_declined(struct tutti_shm_blocks *blocks, struct tutti_block_place place) {
    struct known_block *known = find_slot(blocks, place.slot);
    if (known)
        known->declined = true;
}

static long mapping_limit(void) {
    static atomic_long limit;
    if (limit)
        return limit;
    char line[32];
    FILE *file = fopen("/proc/sys/vm/max_map_count", "re");
    limit = (file && fgets(line, sizeof line, file) ? strtol(line, NULL, 10) : USUAL_MAX_MAP_COUNT) / 2;
    if (file)
        fclose(file);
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
    blocks->by_slot = NULL;
}
