/* Loads a profiler plugin of any version from 4 to 7, and calls it as if it had the newest. A communicator owns its
 * profiler. A plugin that fails is warned of and left out: it never fails a call. profile.h says which events there
 * are.
 */
#ifndef TUTTI_BACKEND_PROFILER_H
#define TUTTI_BACKEND_PROFILER_H

#include "core/backend/profiler_abi.h"
#include "core/util/settings.h"

#include <stdatomic.h>

struct tutti_profiler {
    void *library, *context;
    const struct tutti_profiler_table *table;
    int version, rank;
    _Atomic enum { TUTTI_PROFILER_LOADED, TUTTI_PROFILER_STARTED, TUTTI_PROFILER_REFUSED } state;
    int host_tick; /* the nanoseconds in one unit of the clock that the plugin expects */
    _Atomic uint64_t sequences[2][TUTTI_COLLECTIVE_COUNT]; /* on the host, and on the GPU */
};

struct tutti_profiled_comm {
    const struct tutti_settings *settings;
    uint64_t id;
    const char *name; /* may be null, and lasts as long as the profiler */
    int hosts, nranks, rank;
};

/* These two run on the program's thread. The first leaves *loaded null if there is no plugin. If no file has the
 * plugin's name, it looks in the file that has `network_table`. The second calls the plugin's init, unless that is
 * done.
 */
ncclResult_t tutti_profiler_load(const struct tutti_settings *settings, const void *network_table,
                                 struct tutti_profiler **loaded);
void tutti_profiler_start(struct tutti_profiler *profiler, const struct tutti_profiled_comm *comm, bool has_amd_gpu);
/* The profiler may be null. */
void tutti_profiler_free(struct tutti_profiler *profiler);

/* Returns the types of event that the plugin wants now. */
int tutti_profiler_mask(const struct tutti_profiler *profiler);
/* The handle is null if the plugin declines the event. The other two then do nothing. */
void *tutti_profiler_start_event(const struct tutti_profiler *profiler, struct tutti_event event);
void tutti_profiler_record_state(const struct tutti_profiler *profiler, void *handle, enum tutti_event_state state,
                                 uint64_t clock);
void tutti_profiler_stop_event(const struct tutti_profiler *profiler, void *handle);

#endif
