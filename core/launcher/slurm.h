/* Where the tasks of a Slurm step meet when srun gives them no exchange: on the step's first node, at a port that
 * follows from the job's number and the step's. */
#ifndef TUTTI_LAUNCHER_SLURM_H
#define TUTTI_LAUNCHER_SLURM_H

#include <rccl/rccl.h>
#include <stdbool.h>

struct tutti_slurm_step {
    char first_node[256];
    bool has_one_node;
    int reserved_port; /* or 0 */
    uint64_t number;   /* neighbouring ones for the steps of a job */
    uint64_t identity;
    bool hosts; /* this process is to listen there. It need not be rank 0, which may be on another node. */
};

ncclResult_t tutti_slurm_read_step(struct tutti_slurm_step *step);
/* Whether this is a heterogeneous step whose components are not in the order of their nodes. A PMIx fence then ends
 * the step, at least in Slurm 22.05. */
bool tutti_slurm_confuses_pmix(void);
/* Of a list such as "rack[1-2]n[03-09],spare". False if it is malformed. */
bool tutti_slurm_first_node(const char *list, char *name, size_t size);

#endif
