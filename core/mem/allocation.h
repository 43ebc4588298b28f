/* Allocates host memory that other ranks can map: the shm transport's rings, and the blocks that ncclMemAlloc returns.
 * Both are memfd files. The process owns the blocks, and keeps them in one registry. */
#ifndef TUTTI_MEM_ALLOCATION_H
#define TUTTI_MEM_ALLOCATION_H

#include "core/mem/registry.h"

#include <rccl/rccl.h>

/* Makes a memfd with a sealed size, and maps it. Returns null with errno set on failure. The caller closes *fd with
 * tutti_fd_close. */
void *tutti_memory_create(const char *purpose, size_t size, int *fd);
/* Calls madvise for the pages that lie wholly in the range. */
void tutti_memory_advise(char *start, size_t size, int advice);
/* Asks for a mapping's pages to be on that NUMA node, whoever touches them first. -1 asks nothing. */
void tutti_memory_prefer_node(void *start, size_t size, int node);

struct tutti_memory_block {
    struct tutti_region region; /* its id is never 0, and is never used again in this process */
    int fd;                     /* -1 for private memory, which is given when no file can be had */
    unsigned fork_depth;
};

/* The registry of all blocks is guarded by TUTTI_LOCK_MEMORY. */
extern struct tutti_registry tutti_memory_blocks;

ncclResult_t tutti_memory_allocate(size_t size, void **start);
/* Returns false if the address did not come from tutti_memory_allocate. */
bool tutti_memory_free(void *start);
/* Returns the block that holds all of a range, if peers can map it, or null. The caller holds TUTTI_LOCK_MEMORY. */
struct tutti_memory_block *tutti_memory_find(const void *start, size_t size);

#endif
