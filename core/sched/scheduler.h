/* The scheduler is the progress engine. It drives batches of operations on the calling thread, through their back ends'
 * tables. Operations advance in turn, but a back end may make some run in order. When nothing moves, it backs off.
 *
 * The caller has acquired the operations' communicators. A failure ends every communicator that still had work. */
#ifndef TUTTI_SCHED_SCHEDULER_H
#define TUTTI_SCHED_SCHEDULER_H

#include "core/backend/profile.h"
#include "core/util/backoff.h"

struct tutti_scheduler {
    struct tutti_operations active;
    TAILQ_HEAD(, tutti_batch) ended;      /* for the caller to take. Each has its `result`. */
    TAILQ_HEAD(, tutti_context) contexts; /* of the operations, until none is active */

    struct tutti_backoff backoff;
    struct tutti_alarm *alarm; /* with which the host queue announces a batch; null elsewhere */
    int64_t told_after; /* how long the wait had lasted when the watchdogs were last told of it; 0 if they were not */
    int64_t failure_seen_at;
};

void tutti_scheduler_init(struct tutti_scheduler *scheduler);
/* Each send to the rank itself must have been merged with its receive. A batch that is added while others are running
 * must be on the host. */
void tutti_scheduler_add(struct tutti_scheduler *scheduler, struct tutti_batch *batch);
/* Does some work, or waits a little. */
void tutti_scheduler_advance(struct tutti_scheduler *scheduler);

/* Notes when a batch began, if a trace or a profiler observes it. Whoever hands a group's batch over calls this. */
static inline void tutti_batch_note_start(struct tutti_batch *batch) {
    const struct tutti_operation *observed = TAILQ_FIRST(&batch->operations);
    while (observed && !observed->backend->context->is_observed)
        observed = TAILQ_NEXT(observed, in_batch);
    if (!observed)
        return;
    tutti_profile_begin_batch(batch);
    batch->start = tutti_real_time();
}

/* Runs one batch to its end. */
ncclResult_t tutti_batch_run(struct tutti_batch *batch);
/* Runs one batch for a short time, and returns true if it has ended. If not, any thread may give the scheduler to
 * tutti_scheduler_finish, which runs the rest. */
bool tutti_batch_try(struct tutti_batch *batch, struct tutti_scheduler *scheduler);
void tutti_scheduler_finish(struct tutti_scheduler *scheduler);

/* These initialise `to`, and leave `from` empty. The batch may be running, and the scheduler may be running one. */
void tutti_batch_move(struct tutti_batch *to, struct tutti_batch *from);
void tutti_scheduler_move(struct tutti_scheduler *to, struct tutti_scheduler *from);

#endif
