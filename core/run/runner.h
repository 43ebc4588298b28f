/* Runs operations to their end on the calling thread. All advance together, except that a communicator's collectives
 * keep their order, and so do the transfers on one connection. */
#ifndef TUTTI_RUN_RUNNER_H
#define TUTTI_RUN_RUNNER_H

#include "core/run/executor.h"
#include "core/util/backoff.h"

/* Makes each of a communicator's sends to itself and its receive into one copy, or says why it cannot. They are linked
 * by `next_with_self`. */
ncclResult_t tutti_pair_with_self(struct tutti_operation *messages);

/* The caller must have sole use of the communicators, and none may have failed. Messages to oneself must have been
 * paired. A failure ends every communicator that still had work. */
ncclResult_t tutti_run(struct tutti_operation *operations);

struct tutti_waiting {
    struct tutti_backoff backoff;
    int64_t told_after; /* how long it had lasted when the control threads were last told; 0 if they were not */
};

/* A run of operations. More may be added as it goes, if all are one communicator's and on host buffers. Start from
 * zeros. */
struct tutti_flow {
    const struct tutti_operation *all; /* set it: one operation of each executor, linked by `next_executors` */
    struct tutti_operation *active, *ended, *last_ended;
    struct tutti_operation **active_end; /* null if it is not known */
    struct tutti_waiting waiting;
    int64_t failure_seen_at;
};

void tutti_flow_add(struct tutti_flow *flow, struct tutti_operation *operations);
/* Does some work, or waits a little. Gives the operations that it is done with, in order and linked by `next_active`.
 * Those that are not `finished` were cut short, and the communicator has failed. */
struct tutti_operation *tutti_flow_advance(struct tutti_flow *flow);

#endif
