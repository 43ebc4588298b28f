#include "core/mem/registry.h"

#include <search.h>

static int compare_addresses(const void *a, const void *b) {
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

static int compare_handles(const void *a, const void *b) {
    return compare_addresses(((const struct tutti_handle *)a)->region, ((const struct tutti_handle *)b)->region);
}

bool tutti_registry_add(struct tutti_registry *registry, struct tutti_region *region, void *start, size_t size) {
    *region = (struct tutti_region){.start = start, .size = size, .handles = TAILQ_HEAD_INITIALIZER(region->handles)};
    if (!tsearch(region, &registry->by_address, compare_addresses))
        return false;
    tutti_range_tree_add(&registry->ranges, &region->range, start, size);
    registry->count++;
    return true;
}

static void release(struct tutti_handle *handle) {
    if (handle->cache->release)
        handle->cache->release(handle);
    free(handle);
}

void tutti_registry_remove(struct tutti_registry *registry, struct tutti_region *region) {
    tdelete(region, &registry->by_address, compare_addresses);
    tutti_range_tree_remove(&registry->ranges, &region->range);
    registry->count--;
    tutti_region_release_handles(region);
}

void tutti_region_release_handles(struct tutti_region *region) {
    for (struct tutti_handle *handle; (handle = TUTTI_POP(&region->handles, node));) {
        tdelete(handle, &handle->cache->by_region, compare_handles);
        release(handle);
    }
}

bool tutti_registry_has(const struct tutti_registry *registry, const void *pointer) {
    return tfind(pointer, &registry->by_address, compare_addresses);
}

struct tutti_region *tutti_registry_find(const struct tutti_registry *registry, const void *start, size_t size) {
    return (struct tutti_region *)tutti_range_tree_find(&registry->ranges, start, size);
}

void *tutti_handle_find(const struct tutti_handle_cache *cache, struct tutti_region *region) {
    void **node = tfind(&(struct tutti_handle){.region = region}, &cache->by_region, compare_handles);
    return node ? *node : NULL;
}

void *tutti_handle_add(struct tutti_handle_cache *cache, struct tutti_region *region) {
    struct tutti_handle *handle = calloc(1, cache->handle_size);
    if (handle)
        *handle = (struct tutti_handle){.region = region, .cache = cache};
    if (!handle || !tsearch(handle, &cache->by_region, compare_handles)) {
        free(handle);
        return NULL;
    }
    TAILQ_INSERT_HEAD(&region->handles, handle, node);
    return handle;
}

static void orphan(void *argument) {
    struct tutti_handle *handle = argument;
    TAILQ_REMOVE(&handle->region->handles, handle, node);
    release(handle);
}

void tutti_handle_cache_clear(struct tutti_handle_cache *cache) {
    tdestroy(cache->by_region, orphan);
    cache->by_region = NULL;
}
