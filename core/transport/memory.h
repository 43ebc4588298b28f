/* Memory that other ranks can map: the connections' rings, and the blocks that ncclMemAlloc hands out. */
#ifndef TUTTI_TRANSPORT_MEMORY_H
#define TUTTI_TRANSPORT_MEMORY_H

#include <rccl/rccl.h>
#include <stdbool.h>

/* Makes a file with no name and a sealed size, and maps it. Null with errno set on failure. Close *fd with
 * tutti_fd_close. */
void *tutti_memory_create(const char *purpose, size_t size, int *fd);

struct tutti_memory_block {
    char *start;
    size_t size;
    uint64_t id; /* never 0, and never used again in this process */
    int fd;      /* -1 for plain memory, which is given when a file cannot be had */
    unsigned fork_depth;
};

ncclResult_t tutti_memory_allocate(size_t size, void **start);
/* False if it did not come from there. */
bool tutti_memory_free(void *start);
/* Finds the block that holds all of a range, if there is one that peers can map. */
bool tutti_memory_find(const void *start, size_t size, struct tutti_memory_block *block);

#endif
