#include "core/bootstrap/names.h"

#include <stdlib.h>

static bool is_in_range(int job_rank) {
    return job_rank >= 0 && job_rank < TUTTI_MAX_RANKS;
}

/* `taken` has a bit for each possible rank. Returns false if the number is no rank, or was taken before. */
static bool take(uint8_t *taken, int job_rank) {
    if (!is_in_range(job_rank) || taken[job_rank / 8] >> job_rank % 8 & 1)
        return false;
    taken[job_rank / 8] |= (uint8_t)(1 << job_rank % 8);
    return true;
}

/* A grow's new rank keeps its launcher's number if that is free. Otherwise it gets the lowest free one, which for a
 * replacement is that of the rank which it replaces. */
void tutti_job_ranks_settle(struct tutti_peer_info *infos, int nranks, struct tutti_health *health) {
    uint8_t *taken = calloc(TUTTI_MAX_RANKS / 8, 1);
    bool is_child = false, are_distinct = true;
    if (!taken) {
        tutti_health_fail(health, ncclSystemError, "out of memory for the ranks' numbers");
        return;
    }
    for (int rank = 0; rank < nranks; rank++)
        is_child |= infos[rank].has_parent;
    for (int rank = 0; rank < nranks; rank++)
        if (!is_child || infos[rank].has_parent)
            are_distinct &= take(taken, infos[rank].job_rank);
    for (int rank = 0; rank < nranks; rank++)
        if (!are_distinct)
            infos[rank].job_rank = rank;
        else if (is_child && !infos[rank].has_parent && !take(taken, infos[rank].job_rank))
            infos[rank].job_rank = TUTTI_NO_RANK;
    for (int rank = 0, lowest_free = 0; rank < nranks; rank++) {
        while (infos[rank].job_rank == TUTTI_NO_RANK && !take(taken, lowest_free))
            lowest_free++;
        if (infos[rank].job_rank == TUTTI_NO_RANK)
            infos[rank].job_rank = lowest_free;
    }
    free(taken);
}

ncclResult_t tutti_job_ranks_set(struct tutti_peer_info *infos, int nranks, const int *job_ranks) {
    uint8_t *taken = calloc(TUTTI_MAX_RANKS / 8, 1);
    int rank = 0;
    if (!taken)
        return TUTTI_OUT_OF_MEMORY("the ranks' numbers");
    while (rank < nranks && take(taken, job_ranks[rank]))
        rank++;
    free(taken);
    if (rank < nranks && is_in_range(job_ranks[rank]))
        return TUTTI_FAIL(ncclInvalidArgument, "tuttiCommSetNames: jobRanks has %d twice", job_ranks[rank]);
    if (rank < nranks)
        return TUTTI_FAIL(ncclInvalidArgument, "tuttiCommSetNames: jobRanks[%d] is %d, but must be from 0 to %d", rank,
                          job_ranks[rank], TUTTI_MAX_RANKS - 1);
    for (rank = 0; rank < nranks; rank++)
        __atomic_store_n(&infos[rank].job_rank, job_ranks[rank], __ATOMIC_RELAXED);
    return ncclSuccess;
}

struct tutti_rank_name tutti_peer_name(const struct tutti_peer_info *info, int rank) {
    return tutti_name_rank(tutti_job_rank(info) >= 0 ? tutti_job_rank(info) : rank, info->host, info->pid);
}
