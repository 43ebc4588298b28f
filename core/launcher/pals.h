/* The reader for the file that HPE's PALS launcher leaves on each host and names in PALS_APINFO. Not all versions of
 * PALS have a variable for the job's size. Flux and Slurm write the same file for Cray's MPI. */
#ifndef TUTTI_LAUNCHER_PALS_H
#define TUTTI_LAUNCHER_PALS_H

#include <stdbool.h>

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

#endif
