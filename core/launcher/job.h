/* Launcher detection: finds out from the environment which launcher started this process, with which rank and job
 * size. */
#ifndef TUTTI_LAUNCHER_JOB_H
#define TUTTI_LAUNCHER_JOB_H

#include "core/comm/options.h"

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

/* Finds the job, which is the innermost one if launchers are nested. It fails if the process is clearly one of several,
 * but the environment does not say how to reach the others. */
ncclResult_t tutti_job_find(const struct tutti_settings *settings, struct tutti_job *job);

/* Returns the rank that the innermost launcher has given the process, or -1. It reports nothing. */
int tutti_job_own_rank(void);

/* Parses an environment variable as a number from `least` to `most`. The number is -1 if the variable is unset. */
ncclResult_t tutti_job_number(const char *name, int64_t least, int64_t most, int64_t *number);

/* pals.c reads this from the file that PALS_APINFO names. */
struct tutti_pals_job {
    int nranks;
    bool has_one_node;
    char first_node[65]; /* the name of rank 0's host */
};

/* Reads the file. Returns null, or a text that says what is wrong with it. */
const char *tutti_pals_read(struct tutti_pals_job *job);
/* Returns true if srun --mpi=cray_shasta set the PALS variables. Slurm's own variables are then more reliable, since a
 * nested step inherits the PALS ones. */
bool tutti_pals_is_from_slurm(void);

/* Implements tuttiCommInitFromEnv. All ranks must call it equally often, and from one thread at a time. */
ncclResult_t tutti_job_join(const struct tutti_options *options, ncclComm_t *comm);

#endif
