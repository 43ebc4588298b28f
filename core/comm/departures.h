/* The control thread's news of ranks that have died or aborted.
 *
 * Such a rank may have completed its calls, so its departure alone is no failure: a death cannot be told from `_exit`.
 * A rank that waits for it fails when its connection stays empty. This is for the others: those that wait, behind a
 * late rank, in a collective that the departed rank cannot have made, and those that are idle and ask for errors. */
#ifndef TUTTI_COMM_DEPARTURES_H
#define TUTTI_COMM_DEPARTURES_H

#include "core/run/executor.h"

/* Start from zeros, and set the first three members. */
struct tutti_departures {
    const struct tutti_executor *executor;
    const _Atomic uint32_t *sequence;        /* the communicator's */
    const atomic_bool *busy;                 /* likewise */
    struct tutti_departure_notice bounds[2]; /* the lowest that is known, of an abort and of a death */
    uint64_t calls;                          /* the call log's length, when this rank was last seen at work */
    int64_t active_at;
    _Atomic uint64_t idle_mark; /* one more than that length, once the rank has been idle for a while since a death */
    atomic_bool reported;       /* to the program */
};

/* For the control thread. The first is for a rank that it has lost itself, or for its own rank, which is aborting. */
void tutti_departures_note(struct tutti_departures *departures, int rank, enum tutti_departure how);
/* False if the TUTTI_DEPARTURE makes no sense. */
bool tutti_departures_on_message(struct tutti_departures *departures, const char *payload, size_t size);
/* Call it after every poll. Returns when it next needs to be called. */
int64_t tutti_departures_advance(struct tutti_departures *departures);

/* For any thread. Gives ncclRemoteError, as the last error too, if a rank has died and this one is idle. */
ncclResult_t tutti_departures_report(struct tutti_departures *departures);
/* For any thread. Fails the communicator if a rank has died. */
void tutti_departures_escalate(const struct tutti_departures *departures);

#endif
