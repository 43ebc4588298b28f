/* Fault-tolerant agreement on which ranks are gone, like ULFM's MPIX_Comm_agree. All of a communicator's ranks or a
 * subset take part, and more may die meanwhile. The agreement needs only the KVS, so it works after a failure. The
 * caller keeps the communicator open, and owns the verdict. */
#ifndef TUTTI_RAS_AGREEMENT_H
#define TUTTI_RAS_AGREEMENT_H

#include "core/comm/comm.h"

enum tutti_objection { TUTTI_NO_OBJECTION, TUTTI_COULD_NOT_JOIN, TUTTI_IN_A_MINORITY, TUTTI_LEFT_BEHIND };

/* A verdict lists the ranks that are gone in rising order, or the one rank that objects. It is sent as it is. */
struct tutti_verdict {
    int32_t objection, count, ranks[];
};

struct tutti_agreement {
    ncclComm_t comm;
    const char *function;
    uint32_t generation;          /* unique among the communicator's agreements */
    const bool *members;          /* by rank; null for all */
    const atomic_bool *cancelled; /* may be null */

    struct tutti_verdict *verdict; /* from tutti_agreement_decide, for the caller to free */
    int leader;
};

/* Sets the verdict and the leader. All ranks that stay alive and connected get the same verdict. */
ncclResult_t tutti_agreement_decide(struct tutti_agreement *agreement);
/* Waits until every surviving rank has the verdict. A rank that left sooner would look gone to the others. */
ncclResult_t tutti_agreement_settle(const struct tutti_agreement *agreement);
/* A rank calls this if it will not try to settle again. A leader gives the `readers` a moment to fetch the verdict. */
void tutti_agreement_give_up(const struct tutti_agreement *agreement, int readers);
/* Publishes an objection as this rank's verdict, without waiting. It takes the place of deciding and settling in an
 * agreement where only an empty verdict lets the ranks go on. */
void tutti_agreement_object(const struct tutti_agreement *agreement, enum tutti_objection objection);

#endif
