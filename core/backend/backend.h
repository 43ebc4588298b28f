/* The one table behind which the host back end and the GPU back end sit. The scheduler and the communicator reach a
 * back end only through this table, and the layers below know nothing of either back end. */
#ifndef TUTTI_BACKEND_BACKEND_H
#define TUTTI_BACKEND_BACKEND_H

#include "core/backend/context.h"
#include "core/backend/operation.h"
#include "core/backend/plan_cache.h"
#include "core/backend/profiler.h"

/* Each back end's state starts with this. A communicator has one for the host, and one for its GPU, if any. */
struct tutti_backend {
    const struct tutti_backend_table *table;
    struct tutti_context *context;
    struct tutti_plan_cache plans; /* the communicator sets it up when the topology is known */
    int device;                    /* its number, or -1 */
    /* A receive with tag 0 cannot be numbered while it, or an earlier one, has yet to find its source. The scheduler
     * *holds* such receives in this queue. When the back end finishes the first, it starts again as a plain receive. */
    struct tutti_operation *last_held;
};

/* This says how a device runs a collective. */
struct tutti_launch_shape {
    uint32_t channels;
    bool is_ll;
};

/* The steps of suspending and resuming, in their order. No rank begins a step before all have ended the one before. */
enum tutti_suspend_step {
    TUTTI_QUIESCE,        /* waits for the device's work */
    TUTTI_CHECK_MESSAGES, /* fails if releasing would lose a message */
    TUTTI_CARRY_ON,       /* only if that has failed on some rank: undoes it */
    TUTTI_DETACH,         /* unmaps the peers' memory */
    TUTTI_RELEASE,        /* frees the rank's own. It is the host's only step, since its memory returns when used. */
    TUTTI_RESTORE,        /* allocates and maps again. If that fails on some rank, TUTTI_DETACH follows. */
    TUTTI_RESTART,        /* initialises the new memory, and makes captured launches use it */
};

struct tutti_backend_table {
    /* Leaves *created null if there is nothing to run on. `device` is -1 for the current one; `max_ctas` may be 0. */
    ncclResult_t (*create)(struct tutti_context *context, int device, int max_ctas, struct tutti_backend **created);
    void (*free)(struct tutti_backend *backend);
    /* These serve ncclMemAlloc and ncclMemFree. The first leaves *start null if there is no such memory. The second
     * sets *is_known if the memory is of this back end's kind. */
    ncclResult_t (*allocate_buffer)(size_t size, void **start);
    ncclResult_t (*free_buffer)(void *start, bool *is_known);
    /* The caller has acquired the communicator. A step may wait, until the communicator fails. Errors are reported. */
    ncclResult_t (*take_suspend_step)(struct tutti_backend *backend, enum tutti_suspend_step step);

    /* ---- For the scheduler. No function waits for a peer, and failures go to the communicator's health. ---- */

    /* May be null. It gets an operation that is alone in its batch, and returns true if it has run all of it. */
    bool (*try_at_once)(struct tutti_operation *operation);
    /* May be null. It gets a call that has not been checked, and returns true if it has run all of it. It may do so if
     * the call is like one that `try_at_once` has had. If it stops on the way, it sets the call's head start. */
    bool (*repeat)(struct tutti_backend *backend, struct tutti_plain_call *call, uint32_t sequence);
    /* May be null. Operations for which it returns the same place run one after the other. The scheduler keeps the last
     * of them in that place. An operation for which it returns null starts at once. */
    struct tutti_operation **(*find_queue)(struct tutti_operation *operation);
    /* Does some of the operation's work, and in the end sets `finished`. */
    enum tutti_progress (*advance)(struct tutti_operation *operation);

    /* Adds the peers that the operation is waiting for. */
    void (*list_waits)(struct tutti_operation *operation, struct tutti_waits *waits);
    /* May be null. Adds what will wake the thread when the operation can go on. */
    void (*list_wakers)(struct tutti_operation *operation, struct tutti_wakers *wakers);
    /* After a failure, drops the unfinished operations. It may be called several times. */
    void (*abandon)(struct tutti_backend *backend);

    /* ---- Only for a back end with a device, whose work goes on after the call has returned. ---- */

    /* Adds the device to the rank's peer info. */
    void (*describe)(const struct tutti_backend *backend, struct tutti_peer_info *info);
    /* Looks at an operation's buffers and its stream, and makes itself the operation's back end if they are its own. */
    ncclResult_t (*place)(struct tutti_backend *backend, const char *function, struct tutti_operation *operation);
    /* Says how a call with this plan would run. It changes nothing. */
    ncclResult_t (*find_shape)(const struct tutti_backend *backend, const struct tutti_call *call,
                               const struct tutti_plan *plan, struct tutti_launch_shape *shape);
    ncclResult_t (*record_event)(struct tutti_backend *backend, hipEvent_t event, hipStream_t stream);
    /* The program's thread calls this for each unfinished operation that it leaves to a background thread. */
    void (*defer)(struct tutti_operation *operation);
    /* Does the part of a deferred operation that needs the thread which made the call, if this is that thread. */
    void (*serve_caller)(struct tutti_backend *backend);
    /* Starts the communicator's profiler with the device current. */
    void (*start_profiler)(struct tutti_backend *backend, const struct tutti_profiled_comm *comm);
    bool (*is_capturing)(const struct tutti_backend *backend, hipStream_t stream);
    /* Prepares a region that has just been added to the communicator's registry. */
    ncclResult_t (*register_buffer)(struct tutti_backend *backend, struct tutti_region *region);
    /* Makes sure that a failure on the device shows in the communicator's health. Any thread may call it. */
    void (*collect_failure)(struct tutti_backend *backend);
    /* Returns whether work is still running on the device, or has been given up. Any thread may call it. */
    bool (*has_unfinished_work)(const struct tutti_backend *backend);
    /* Returns the bytes of device memory that suspending releases, or those that it keeps. Any thread may call it. */
    uint64_t (*count_memory)(const struct tutti_backend *backend, bool releasable);
    /* Waits for all work, or for a failure. */
    void (*drain)(struct tutti_backend *backend);
    /* Ends all work, and the use of the connections. */
    void (*stop)(struct tutti_backend *backend);
    /* Gives the device's memory back, once the connections are closed. What cannot be freed promptly is freed in the
     * background. */
    void (*close)(struct tutti_backend *backend);
};

#endif
