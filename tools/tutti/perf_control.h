/* `tutti perf` and `tutti stress` meet and exchange their results on the host, over a communicator of the Tutti that is
 * linked in. */
#ifndef TUTTI_COMMAND_PERF_CONTROL_H
#define TUTTI_COMMAND_PERF_CONTROL_H

#include <rccl/rccl.h>
#include <stdbool.h>

/* Makes a communicator of the launcher's processes. */
ncclResult_t join_launcher(ncclComm_t *control, bool host_only);
/* Makes a communicator for host buffers with `count` ranks in each of the launcher's processes. */
ncclResult_t join_threads(ncclComm_t *controls, int count);
/* After a failure it aborts the communicator, so that no rank waits for this one. `control` may be null. */
ncclResult_t leave_control(ncclComm_t control, bool failed);

/* A barrier, and an all-gather of `bytes` from each rank. */
ncclResult_t wait_for_all(ncclComm_t control);
ncclResult_t share(ncclComm_t control, const void *own, void *all, size_t bytes);

#endif
