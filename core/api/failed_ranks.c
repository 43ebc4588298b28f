#include "core/api/export.h"
#include "core/comm/agreement.h"

#include <stdlib.h>
#include <tutti.h>

static const char function[] = "tuttiCommGetFailedRanks";

/* A rank that the others took for failed has no list in common with them. */
static ncclResult_t check_own_rank(ncclComm_t comm, const struct tutti_verdict *verdict) {
    if (comm->control.lost[comm->rank])
        return TUTTI_FAIL(ncclSystemError, "%s: this rank has dropped out, short of memory or descriptors", function);
    for (int i = 0; i < verdict->count; i++)
        if (verdict->ranks[i] == comm->rank)
            return TUTTI_FAIL(ncclRemoteError, "%s: the others could not reach this rank, and count it as failed",
                              function);
    return ncclSuccess;
}

ncclResult_t tuttiCommGetFailedRanks(ncclComm_t comm, int *ranks, int *count) {
    ncclResult_t result = tutti_check_pointer(ranks, function, "ranks");
    if (!result)
        result = tutti_check_pointer(count, function, "count");
    if (result || (result = tutti_comm_keep_open(comm, function)))
        return result;
    /* Ranks that wait for this one in a call must come here too. */
    tutti_departures_escalate(&comm->control.departures);
    struct tutti_agreement agreement = {.comm = comm,
                                        .function = function,
                                        .generation = comm->agreements + 1,
                                        .verdict = comm->verdict,
                                        .leader = comm->verdict_leader};
    if (!agreement.verdict)
        result = tutti_agreement_decide(&agreement);
    comm->verdict = agreement.verdict;
    comm->verdict_leader = agreement.leader;
    if (!result)
        result = tutti_agreement_settle(&agreement);
    if (!result)
        result = check_own_rank(comm, agreement.verdict);
    if (!result) {
        comm->agreements++;
        *count = agreement.verdict->count;
        memcpy(ranks, agreement.verdict->ranks, (size_t)*count * sizeof *ranks);
        free(agreement.verdict);
        comm->verdict = NULL;
    }
    tutti_comm_allow_close(comm);
    return result;
}
