/* Agreeing on who is gone, among a communicator's ranks or some of them, while more may die. It needs only the ranks'
 * control threads, so it works after a failure. The caller holds the communicator (tutti_comm_keep_open). */
#ifndef TUTTI_RAS_AGREEMENT_H
#define TUTTI_RAS_AGREEMENT_H

#include "core/comm/comm.h"

enum tutti_objection { TUTTI_NO_OBJECTION, TUTTI_COULD_NOT_JOIN, TUTTI_IN_A_MINORITY, TUTTI_LEFT_BEHIND };

/* The ranks that are gone, in rising order; or the one that objects. It travels as it is. */
struct tutti_verdict {
    int32_t objection, count, ranks[];
};

struct tutti_agreement {
    ncclComm_t comm;
    const char *function;
    uint32_t generation;          /* tells it from the communicator's other agreements */
    const bool *members;          /* by rank; null for all */
    const atomic_bool *cancelled; /* may be null */

    struct tutti_verdict *verdict; /* from tutti_agreement_decide, for the caller to free */
    int leader;
};

/* No two ranks that stay alive and connected get different verdicts. */
ncclResult_t tutti_agreement_decide(struct tutti_agreement *agreement);
/* Waits until every rank that is still there has the verdict. A rank that left sooner would look gone. */
ncclResult_t tutti_agreement_settle(const struct tutti_agreement *agreement);
/* For a rank that will not try to settle again. It gives the `readers` a moment to fetch the verdict. */
void tutti_agreement_give_up(const struct tutti_agreement *agreement, int readers);
/* In place of both, where only an empty verdict lets the ranks go on: makes sure that there is none, and does not wait.
 */
void tutti_agreement_object(const struct tutti_agreement *agreement, enum tutti_objection objection);

#endif
