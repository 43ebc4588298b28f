/* Launches one kernel for the submitted operations of one or more ranks on a GPU, and orders it on all their streams.
 *
 * A rank's launches run in the order in which they were issued, whatever their streams. A graph counts as issued when
 * it is replayed. Failures are reported. */
#ifndef TUTTI_GPU_LAUNCH_H
#define TUTTI_GPU_LAUNCH_H

#include "core/gpu/resources.h"
#include "core/gpu/submission.h"

/* The state that keeps a rank's launches in order. It belongs to the thread that launches for the rank. */
struct tutti_launch_order {
    _Atomic uint64_t tickets;       /* given to the interpreter's launches outside graphs */
    atomic_bool last_has_no_ticket; /* it was a small kernel, or had no blocks for this rank */
    hipEvent_t joining;
    hipEvent_t done; /* of the last launch outside a graph, and its stream */
    hipStream_t stream;
    bool has_launched;
    bool needs_device;                         /* a launch has failed while the device may not have been current */
    hipEvent_t replayed;                       /* of the last launch in a replay */
    atomic_bool has_replays;                   /* a graph records that event */
    TAILQ_HEAD(, tutti_captured) captures;     /* by falling number, so those that are still open come early */
    tutti_gpu_address setups, launched_setups; /* the newest; and the newest that was launched outside a capture */
};

/* This one needs the device to be current. */
ncclResult_t tutti_launch_order_init(struct tutti_gpu *gpu);
void tutti_launch_order_free(struct tutti_launch_order *order);
ncclResult_t tutti_gpu_launch(struct tutti_gpu_list *joint);
/* Launches a kernel of the caller's own, between submissions. The device must be current. */
ncclResult_t tutti_gpu_launch_alone(struct tutti_gpu *gpu, struct tutti_dispatch dispatch);
/* Sets *number to the id of the stream's capture plus one, or to 0 if the stream is not being captured. */
ncclResult_t tutti_gpu_find_capture(hipStream_t stream, uint64_t *number);
/* Arranges for `size` bytes at `to` to be zeroed, and then to start with `given`, ahead of the next launch. The struct
 * tutti_gpu_setup for that is written at `offset` in `pinned`. */
void tutti_launch_add_setup(struct tutti_gpu *gpu, const struct tutti_gpu_memory *pinned, size_t offset,
                            tutti_gpu_address to, size_t size, const void *given, size_t given_size);
/* Returns true while a launch or a graph's replay is unfinished. Any thread may call it. */
bool tutti_gpu_is_busy(const struct tutti_gpu *gpu);

#endif
