/* Keeps a rank's programs where kernels can read them. A program is written to pinned memory. Once it is launched
 * again, or if it is captured, the kernel copies it to the GPU, and later launches read nothing over PCIe. */
#ifndef TUTTI_GPU_PROGRAM_CACHE_H
#define TUTTI_GPU_PROGRAM_CACHE_H

#include "core/gpu/resources.h"

struct tutti_gpu;

/* A buffer is filled from the start. It is reused once it is no longer among the newest two, and a launch later than
 * its last has finished. Those of captured programs are never reused. */
struct tutti_program_buffer {
    TAILQ_ENTRY(tutti_program_buffer) node;
    struct tutti_gpu_memory *pinned, *copies; /* the second is on the GPU, and has the same layout */
    size_t used;
    uint64_t first_key; /* its programs have this key or a later one */
    uint64_t last_ticket;
};

/* It belongs to the thread that launches for the rank. Initialise the list, and start the rest from zeros. */
struct tutti_program_cache {
    TAILQ_HEAD(tutti_program_buffers, tutti_program_buffer) buffers; /* oldest first */
    struct tutti_program_buffer captured;
    struct tutti_cached_program *index; /* by hash */
    uint64_t next_key;
};

/* Places the program that the rank has just encoded, and enters its place in the arguments. A failure is reported. */
ncclResult_t tutti_program_cache_place(struct tutti_gpu *gpu, uint32_t blocks, bool captured,
                                       struct tutti_gpu_arguments *arguments);
void tutti_program_cache_free(struct tutti_program_cache *cache);

#endif
