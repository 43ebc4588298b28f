/* Messages call a rank by its number in the job, which need not be its number in the communicator.
 *
 * A child's ranks keep the numbers that they had in the parent. The ranks of any other communicator take those that
 * their launcher gave them, if all have one and no two have the same, and otherwise their numbers in the communicator.
 * The program may also give the numbers itself. */
#ifndef TUTTI_BOOTSTRAP_NAMES_H
#define TUTTI_BOOTSTRAP_NAMES_H

#include "core/bootstrap/protocol.h"
#include "core/util/health.h"

/* Turns the numbers that the ranks have claimed into their job ranks. A second run changes nothing. */
void tutti_job_ranks_settle(struct tutti_peer_info *infos, int nranks, struct tutti_health *health);
/* Replaces the job ranks, unless one is out of range or is there twice. Other threads may be reading them. */
ncclResult_t tutti_job_ranks_set(struct tutti_peer_info *infos, int nranks, const int *job_ranks);

static inline int tutti_job_rank(const struct tutti_peer_info *info) {
    return __atomic_load_n(&info->job_rank, __ATOMIC_RELAXED);
}

/* Gives "rank 5 (node7, pid 4321)". `rank` stands in for a job rank that is not known yet. */
struct tutti_rank_name tutti_peer_name(const struct tutti_peer_info *info, int rank);

#endif
