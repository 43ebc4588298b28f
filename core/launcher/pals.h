/* HPE's PALS has no variable for the job's size in all versions. It leaves a file on each node, which PALS_APINFO
 * names. Flux and Slurm write the same file for Cray's MPI. */
#ifndef TUTTI_LAUNCHER_PALS_H
#define TUTTI_LAUNCHER_PALS_H

#include <stdbool.h>

struct tutti_pals_job {
    int nranks;
    bool has_one_node;
    char first_node[65]; /* rank 0's */
};

/* Returns null, or what is wrong with the file. */
const char *tutti_pals_read(struct tutti_pals_job *job);
/* Whether the variables are from srun --mpi=cray_shasta. Slurm's own are then the better ones: a step inside that
 * step inherits these. */
bool tutti_pals_is_from_slurm(void);

#endif
