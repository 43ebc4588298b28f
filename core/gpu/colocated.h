/* Ranks of one communicator that share a process and a GPU, each called from a thread of its own.
 *
 * A GPU has few queues, so their kernels could stand behind each other, and wait for ever. Therefore a call waits for
 * its siblings' part in it, and the last of them launches for all. Where siblings do not make the same calls together,
 * or also exchange messages with other ranks, one kernel could wait for a call that follows it; then each launches
 * its own. So does one whose sibling is long in coming, and may be waiting for it, unless both have the null stream. */
#ifndef TUTTI_GPU_COLOCATED_H
#define TUTTI_GPU_COLOCATED_H

#include "core/gpu/gpu.h"

/* As the GPU side starts and ends. */
ncclResult_t tutti_colocated_enrol(struct tutti_gpu *gpu);
void tutti_colocated_resign(struct tutti_gpu *gpu);

/* The rest is under TUTTI_LOCK_COLOCATED. This shows the operations in hand, until the rank is no longer `pending`. */
void tutti_colocated_announce(struct tutti_gpu *gpu, bool may_join);
/* Adds the siblings that launch with the joint launch to it. False if one of them has yet to come. */
bool tutti_colocated_gather(struct tutti_gpu *joint);
void tutti_colocated_list_waits(const struct tutti_gpu *gpu, struct tutti_waits *waits);

#endif
