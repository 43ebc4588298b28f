/* Gives a communicator its profiler, and tells that of the calls that join groups. The program's thread calls all of
 * these. While there is a profiler, every call has a group. */
#ifndef TUTTI_COMM_PROFILING_H
#define TUTTI_COMM_PROFILING_H

#include "core/comm/group.h"

/* Sets context.profiler if there is a plugin. The communicator has its host back end. */
ncclResult_t tutti_comm_load_profiler(ncclComm_t comm);
/* The plugin's init needs the number of hosts, so the communicator must have joined. If that happens in the background,
 * its first call starts the profiler. */
void tutti_comm_start_profiler(ncclComm_t comm);
ncclResult_t tutti_group_profile_call(struct tutti_group *group, ncclComm_t comm, struct tutti_operation *operation);

#endif
