/* Launches one kernel for the submitted operations of one or more ranks on a GPU, and orders it on all their streams.
 *
 * A rank's launches run in the order in which they were issued, whatever their streams. A graph counts as issued when
 * it is replayed. Unless a function says otherwise, the ranks' device must be current, and a failure is reported. */
#ifndef TUTTI_GPU_LAUNCH_H
#define TUTTI_GPU_LAUNCH_H

#include "core/gpu/resources.h"
#include "core/gpu/submission.h"

/* A work buffer is pinned memory for programs that are too long for a kernel's arguments. It is filled from the start,
 * and is reused once a launch later than its last has finished. Those of captured programs are never reused. */
struct tutti_work_buffer {
    TAILQ_ENTRY(tutti_work_buffer) node;
    struct tutti_gpu_memory *memory;
    size_t used;
    uint64_t last_ticket;
};

/* The state that keeps a rank's launches in order. It belongs to the thread that launches for the rank. */
struct tutti_launch_order {
    _Atomic uint64_t tickets; /* given to launches outside graphs */
    hipEvent_t joining;
    hipEvent_t done; /* of the last launch outside a capture, and its stream */
    hipStream_t stream;
    bool joint;                                /* that launch may go on after this rank's part has finished */
    hipEvent_t replayed;                       /* of the last launch in a replay */
    atomic_bool has_replays;                   /* a graph records that event */
    TAILQ_HEAD(, tutti_captured) captures;     /* by falling number, so those that are still open come early */
    tutti_gpu_address setups, launched_setups; /* the newest; and the newest that was launched outside a capture */
    TAILQ_HEAD(tutti_work_buffers, tutti_work_buffer) work_buffers; /* oldest first */
    struct tutti_work_buffer captured_work_buffer;
};

ncclResult_t tutti_launch_order_init(struct tutti_gpu *gpu);
void tutti_launch_order_free(struct tutti_launch_order *order);
ncclResult_t tutti_gpu_launch(struct tutti_gpu_list *joint);
/* Sets *number to the id of the stream's capture plus one, or to 0 if the stream is not being captured. */
ncclResult_t tutti_gpu_find_capture(hipStream_t stream, uint64_t *number);
/* Arranges for `size` bytes at `to` to be zeroed, and then to start with `given`, ahead of the next launch. The struct
 * tutti_gpu_setup for that is written at `offset` in `pinned`. */
void tutti_launch_add_setup(struct tutti_gpu *gpu, const struct tutti_gpu_memory *pinned, size_t offset,
                            tutti_gpu_address to, size_t size, const void *given, size_t given_size);
/* Returns true while a graph's replay is running. Any thread may call it, whichever device is current. */
bool tutti_gpu_is_replaying(const struct tutti_gpu *gpu);

#endif
