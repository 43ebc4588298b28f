/* Tells a profiler of calls, with the events that NCCL has for them:
 *
 *   GroupApi -+- CollApi or P2pApi --- Coll or P2p --- KernelCh
 *             +- KernelLaunch           Group -+
 *
 * A call is *made* when it joins its group, is *scheduled* when it goes to a back end, and *runs* after that. Only
 * KernelCh lasts while the call runs, so a parent may have stopped before its child starts. A captured call is
 * scheduled and runs once in each replay. */
#ifndef TUTTI_BACKEND_PROFILE_H
#define TUTTI_BACKEND_PROFILE_H

#include "core/backend/backend.h"
#include "core/backend/profiler.h"

/* This needs nothing of the operation or of its group, so a copy may outlast both. One thread at a time uses it. */
struct tutti_call_profile {
    struct tutti_call_profile *next; /* that is scheduled with it */
    struct tutti_profiler *profiler;
    int mask; /* as it was when the call was made */
    enum tutti_collective collective;
    bool on_gpu;
    struct tutti_event task; /* the Coll or the P2p */
    void *group_api_handle, *task_handle, *kernel_handle;
    bool is_running;
};

/* The first opens the group's GroupApi event if need be. `depth` counts the call's own group too. The second stops that
 * event, once the program's thread is done with the group. */
void tutti_profile_make(struct tutti_call_profile *call, struct tutti_batch *batch, struct tutti_operation *operation,
                        int depth, bool is_captured);
void tutti_profile_leave_group(struct tutti_batch *batch);

/* Schedules a list of calls. */
void tutti_profile_schedule(struct tutti_call_profile *first);
bool tutti_profile_wants_schedule(const struct tutti_call_profile *call);
/* A clock of 0 ends a run that has failed, or whose end was missed. The plugin then gets no time for it. */
void tutti_profile_begin_run(struct tutti_call_profile *call, uint64_t clock);
void tutti_profile_end_run(struct tutti_call_profile *call, uint64_t clock);

/* The scheduler calls these for a batch. They schedule its host calls, and end the runs that have failed. */
void tutti_profile_begin_batch(struct tutti_batch *batch);
void tutti_profile_end_batch(const struct tutti_batch *batch);

/* A host back end that has this table in place of its own times its operations, so that no other has to check. */
struct tutti_timed_table {
    struct tutti_backend_table table;
    const struct tutti_backend_table *inner;
};
void tutti_profile_time_backend(struct tutti_backend *backend, struct tutti_timed_table *timed);

#endif
