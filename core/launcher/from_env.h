/* Implements tuttiCommInitFromEnv: gives all ranks of the launcher's job the same unique id, and creates a communicator
 * from it. All ranks must call it equally often, and from one thread at a time. */
#ifndef TUTTI_LAUNCHER_FROM_ENV_H
#define TUTTI_LAUNCHER_FROM_ENV_H

#include "core/comm/options.h"

ncclResult_t tutti_job_join(const struct tutti_options *options, ncclComm_t *comm);

#endif
