/* The job that a launcher has described in the environment, and how its ranks come by a unique id. */
#ifndef TUTTI_LAUNCHER_JOB_H
#define TUTTI_LAUNCHER_JOB_H

#include "core/bootstrap/job_id.h"

enum tutti_launcher {
    TUTTI_NO_LAUNCHER,
    TUTTI_BY_SETTINGS,
    TUTTI_TORCHRUN,
    TUTTI_PMI,
    TUTTI_PMIX,
    TUTTI_PALS,
    TUTTI_SLURM,
    TUTTI_WITHOUT_EXCHANGE, /* it gives only the rank and the size */
};

struct tutti_job {
    enum tutti_launcher launcher;
    int rank, nranks;
    int local_rank;     /* among those on its host, if the launcher says so; or else the rank */
    bool is_slurm_step; /* Slurm's own variables describe the same job */
    struct tutti_job_id id;
};

/* Where launchers are nested, it finds the innermost. It fails for a process that is plainly one of several, if it
 * cannot tell how to reach the others. */
ncclResult_t tutti_job_find(const struct tutti_settings *settings, struct tutti_job *job);

/* -1 if it is unset. */
ncclResult_t tutti_job_number(const char *name, int64_t least, int64_t most, int64_t *number);

#endif
