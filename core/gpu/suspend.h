/* The GPU's part in suspending a communicator and resuming it.
 *
 * The memory comes back at other addresses, since HIP 5 and 6 cannot share or keep uncached what their VMM functions
 * map. Captured launches still work, because their arguments name only memory that lasts: the rank's state, the
 * connections' records and the programs. Resuming rewrites those, and all frames are then counted from 0 again.
 *
 * Meanwhile the state says that the rank is broken. So a replay touches nothing else, and fails the communicator. */
#ifndef TUTTI_GPU_SUSPEND_H
#define TUTTI_GPU_SUSPEND_H

#include "core/backend/backend.h"
#include "core/gpu/connection.h"

/* It starts as zeros. */
struct tutti_gpu_suspension {
    struct tutti_gpu_memory *setup; /* holds the struct tutti_gpu_setup of the rank's state */
    _Atomic uint64_t released_bytes;
    atomic_bool is_detached; /* its store publishes the member above */
    atomic_bool was_detached;
    int64_t gave_up_at; /* the proxy's: when it first saw that a kernel had given up */
};

ncclResult_t tutti_gpu_take_suspend_step(struct tutti_backend *backend, enum tutti_suspend_step step);
uint64_t tutti_gpu_count_memory(const struct tutti_backend *backend, bool releasable);
/* The control thread's handler of TUTTI_GPU_SUSPEND. */
bool tutti_gpu_on_suspend_note(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size);
/* The proxy calls this from time to time, to find a replay that began while the communicator was suspended. */
void tutti_gpu_watch_for_replay(struct tutti_gpu *gpu);

#endif
