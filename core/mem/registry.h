/* The one registry of memory ranges. A region is a range in a registry. A handle is what one user of the region has
 * made of it: a network comm's memory registration, a peer's IPC mapping, or a descriptor that a peer has been sent.
 *
 * Each user keeps its handles in a cache, and makes them at first use. Removing a region releases all its handles. Each
 * communicator has a registry for ncclCommRegister, and the process has one for ncclMemAlloc. The caller of each
 * function here holds the registry's lock. */
#ifndef TUTTI_MEM_REGISTRY_H
#define TUTTI_MEM_REGISTRY_H

#include "core/util/list.h"
#include "core/util/range_tree.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

/* The caller allocates a region, and may embed it at the start of a larger struct. range.serial is its id. */
struct tutti_region {
    struct tutti_range_node range; /* first, so that a node of the tree leads to the region */
    char *start;
    size_t size;
    TAILQ_HEAD(, tutti_handle) handles;
};

/* A user's own struct starts with this one. */
struct tutti_handle {
    struct tutti_region *region;
    struct tutti_handle_cache *cache;
    TAILQ_ENTRY(tutti_handle) node;
};

/* Set the first two members, and start the rest from zeros. */
struct tutti_handle_cache {
    size_t handle_size;
    void (*release)(struct tutti_handle *handle); /* undoes the user's work; may be null */
    void *by_region;                              /* a tsearch tree */
};

/* A registry starts as zeros. */
struct tutti_registry {
    pthread_mutex_t lock; /* the process's registry uses TUTTI_LOCK_MEMORY instead, which survives a fork */
    atomic_size_t count;  /* of regions. It may be read without the lock, to skip a search. */
    struct tutti_range_tree ranges;
    void *by_address; /* a tsearch tree of the same regions */
};

/* Returns false if memory ran out. */
bool tutti_registry_add(struct tutti_registry *registry, struct tutti_region *region, void *start, size_t size);
/* The caller then frees the region. */
void tutti_registry_remove(struct tutti_registry *registry, struct tutti_region *region);
/* This is for a region that is in no registry. */
void tutti_region_release_handles(struct tutti_region *region);
/* Returns whether a pointer, which may be anything, is one of the registry's regions. */
bool tutti_registry_has(const struct tutti_registry *registry, const void *pointer);
/* Returns the newest region that holds all of the range, or null. */
struct tutti_region *tutti_registry_find(const struct tutti_registry *registry, const void *start, size_t size);

/* Returns the cache's handle for the region, or null. */
void *tutti_handle_find(const struct tutti_handle_cache *cache, struct tutti_region *region);
/* Returns a new handle whose user's part is zeros, or null if memory ran out. */
void *tutti_handle_add(struct tutti_handle_cache *cache, struct tutti_region *region);

/* Releases all of a user's handles.  */
void tutti_handle_cache_clear(struct tutti_handle_cache *cache);

#endif
