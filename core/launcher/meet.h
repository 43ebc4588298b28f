/* Joins the job that a launcher has described in the environment, by getting all its ranks the same unique id. All
 * ranks must do so equally often, and one thread at a time. */
#ifndef TUTTI_LAUNCHER_MEET_H
#define TUTTI_LAUNCHER_MEET_H

#include "core/comm/options.h"

ncclResult_t tutti_job_join(const struct tutti_options *options, ncclComm_t *comm);

#endif
