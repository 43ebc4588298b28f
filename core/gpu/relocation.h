/* A captured launch's program has the addresses of workspaces and staging memory, which move when the communicator is
 * suspended and resumed. The program itself stays, in pinned memory, so resuming rewrites it there. */
#ifndef TUTTI_GPU_RELOCATION_H
#define TUTTI_GPU_RELOCATION_H

#include "core/gpu/resources.h"
#include "core/gpu/submission.h"
#include "kernels/hip/kernels.h"

/* A rank's captured launches. They belong to the thread that launches for the rank, and start as zeros. */
struct tutti_relocations {
    struct tutti_captured_launch *launches;
    size_t count, capacity;
};

/* Lists, for each of its ranks, the captured launch whose program has just been placed. Both functions report a
 * failure. */
ncclResult_t tutti_relocations_add(const struct tutti_gpu_list *joint, const struct tutti_gpu_arguments *arguments,
                                   uint32_t blocks);
/* Rewrites the programs, and has the null stream discard their copies on the GPU. The device must be current. */
ncclResult_t tutti_relocations_apply(const struct tutti_gpu *gpu);

#endif
