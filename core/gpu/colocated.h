/* Colocated ranks are ranks of one communicator that share a process and a GPU, each called from a thread of its own.
 *
 * A GPU has few hardware queues, so their kernels could be queued behind each other and wait for ever. Therefore a call
 * waits until the colocated ranks have made their part of it, and the last of them launches one kernel for all.
 *
 * A shared launch could deadlock if the ranks group their calls differently, or also send to or receive from other
 * ranks. Each rank then launches its own kernel. A rank also launches alone after waiting for 5 s, since the other
 * thread may be waiting for it. On the null stream it waits without a limit. */
#ifndef TUTTI_GPU_COLOCATED_H
#define TUTTI_GPU_COLOCATED_H

#include "core/gpu/submission.h"

/* A range of sequence numbers: those of the calls being submitted if there are any, or else of the last ones. */
struct tutti_span {
    uint32_t first, last;
    bool is_current;
};

struct tutti_colocated_rank {
    int rank;
    struct tutti_span messages[2]; /* received, then sent */
};

/* A rank's view of the ranks that are colocated with it. TUTTI_LOCK_COLOCATED guards it. */
struct tutti_colocated {
    int count;
    struct tutti_colocated_rank *ranks;
    struct tutti_span collectives;
    bool pending; /* the rank's operations have been announced, and await their launch */
    bool may_join;
    pthread_t caller; /* the thread that last announced work */
    int64_t waits_until;
};

/* The back end calls these two as it starts and stops, so that the colocated ranks can find this rank. */
ncclResult_t tutti_colocated_register(struct tutti_gpu *gpu);
void tutti_colocated_unregister(struct tutti_gpu *gpu);
/* Adds the colocated ranks that a pending rank is waiting for. */
void tutti_colocated_list_waits(const struct tutti_gpu *gpu, struct tutti_waits *waits);

/* The caller of these two holds the lock. The first publishes a submission's operations to the colocated ranks. */
void tutti_colocated_announce(const struct tutti_gpu_list *members);
/* Adds to `joint` the ranks that can share its launch. Returns false if one of them has yet to make its call. */
bool tutti_colocated_gather(struct tutti_gpu_list *joint);

#endif
