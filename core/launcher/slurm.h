/* The rendezvous of a Slurm step for which srun provides no PMI or PMIx. The root listens on the step's first host, at
 * a reserved port or at one that is derived from the job id and the step id. */
#ifndef TUTTI_LAUNCHER_SLURM_H
#define TUTTI_LAUNCHER_SLURM_H

#include <rccl/rccl.h>
#include <stdbool.h>

struct tutti_slurm_step {
    char first_node[256];
    bool has_one_node;
    int reserved_port; /* or 0 */
    uint64_t number;   /* chooses the port; consecutive for the steps of a job */
    uint64_t identity;
    bool hosts; /* this process starts the root. It need not be rank 0, which may be on another host. */
};

ncclResult_t tutti_slurm_read_step(struct tutti_slurm_step *step);
/* Returns true in a heterogeneous step whose components are not in the order of their hosts. A PMIx fence would kill
 * such a step, at least in Slurm 22.05. */
bool tutti_slurm_confuses_pmix(void);
/* Extracts the first name from a host list such as "rack[1-2]n[03-09],spare". Returns false if the list is
 * malformed. */
bool tutti_slurm_first_node(const char *list, char *name, size_t size);

#endif
