/* Getting all ranks of a launcher's job the same unique id. They all do so equally often, one thread at a time. */
#ifndef TUTTI_LAUNCHER_MEET_H
#define TUTTI_LAUNCHER_MEET_H

#include "core/launcher/job.h"

ncclResult_t tutti_job_meet(const struct tutti_settings *settings, const struct tutti_job *job, ncclUniqueId *id);

#endif
