/* The executor runs a communicator's collectives on host buffers, one at a time, following their plans round by round.
 * It is the host back end's state, belongs to the thread that has acquired the communicator, and never waits. */
#ifndef TUTTI_HOST_EXECUTOR_H
#define TUTTI_HOST_EXECUTOR_H

#include "core/backend/backend.h"
#include "kernels/cpu/reduce.h"

/* A task runs a plan's step that writes to this rank's memory. It copies or reduces its sources as they arrive. */
struct tutti_task {
    const struct tutti_step *step;
    struct tutti_transfer *sources;
    char *target;
    size_t done; /* elements */
    bool finished;
};

struct tutti_executor {
    struct tutti_backend backend;
    struct tutti_peers *peers;
    const struct tutti_cpu_kernels *kernels;
    struct tutti_workers *workers; /* null unless the rank has CPUs to spare, and has made a large call */
    bool has_counted_cpus;
    struct tutti_shortcut *shortcuts;                              /* the fast path's; null until it is first tried */
    struct tutti_operation *last_collective, *(*last_messages)[2]; /* the scheduler's queues; the second is by rank */
    struct tutti_matcher *matcher;                                 /* null until a message has a tag, or any source */
    bool is_abandoned;

    /* These describe the collective in progress. */
    struct tutti_operation *operation;
    const struct tutti_plan *plan;
    struct tutti_envelope envelope;
    int coalesced_calls; /* see coalesce.c; -1 until they have been counted */
    void *overlap_copy;  /* for `copies_input` or `copies_output`. An all-to-all-v's starts with the new offsets. */
    void *given_output;  /* for `copies_output` */
    struct tutti_plan_cursor at;
    struct tutti_plan_cursor ahead; /* lookahead.c has announced the receives before this round */
    bool *is_announced;             /* and those of its sources that are set here */
    bool is_settling; /* the plan has ended, and the only transfer waits for sends that outlived their rounds */

    /* These describe the round. A local source is a transfer that has no connection, and shows all its data at once. */
    struct tutti_transfer *transfers;
    struct tutti_task *tasks;
    int transfer_count, task_count;
    struct tutti_transfer *latest[2]; /* the last receive from a peer, and the last send */
    const void **inputs;              /* these two are a reduction's arguments */
    uint64_t *scalars;
    size_t capacities[5]; /* of those four arrays, and of `is_announced` */
    char *scratch;
    size_t scratch_size;
};

static inline struct tutti_executor *tutti_executor_of(const struct tutti_operation *operation) {
    return (struct tutti_executor *)operation->backend;
}

static inline bool tutti_transfer_must_wait(const struct tutti_transfer *transfer) {
    return transfer->after && !transfer->after->finished;
}

/* Makes the executor's arrays and its scratch large enough for the plan. Returns false if memory ran out. */
bool tutti_executor_make_room(struct tutti_executor *executor, const struct tutti_plan *plan);
/* Failures go to the communicator's health. The second function sets the operation's `finished`. */
enum tutti_progress tutti_executor_start(struct tutti_executor *executor, struct tutti_operation *operation);
enum tutti_progress tutti_executor_advance(struct tutti_executor *executor);
/* Does a bounded amount of the task, and writes no element at or beyond the index `limit`. */
enum tutti_progress tutti_task_advance(struct tutti_executor *executor, struct tutti_task *task, size_t limit);

/* This is a plan's step as the kernels take it (reduction.c). */
struct tutti_step_reduction {
    struct tutti_reduction job; /* its count is the step's */
    int partials;
    enum { TUTTI_IN_ONE_PASS, TUTTI_SEVERAL_PARTIALS, TUTTI_NARROW_PARTIALS } way;
};
struct tutti_step_reduction tutti_describe_reduction(const struct tutti_operation *operation,
                                                     const struct tutti_plan *plan, const struct tutti_step *step);
/* Reduces the executor's `inputs`, with its `scalars`, and may change both. */
void tutti_run_reduction(const struct tutti_executor *executor, struct tutti_step_reduction *reduction, char *target);

/* Describes the receive for a step's source, in a round of the current plan. Its connection is null if memory ran out.
 */
void tutti_executor_describe_receive(struct tutti_transfer *receive, const struct tutti_executor *executor,
                                     const struct tutti_round *round, const struct tutti_step *step,
                                     const struct tutti_source *source, const struct tutti_slice *slice);
/* Announces a pipelined plan's receives to their connections, as far ahead as those take them (lookahead.c). */
void tutti_look_ahead(struct tutti_executor *executor);
/* Does the same for the receives of messages that wait behind this one. */
void tutti_look_ahead_of_message(struct tutti_operation *operation);
/* Gives the transfer of a send or a receive its signature and its data. */
void tutti_describe_message(struct tutti_operation *operation);

/* Returns how many of the following collectives can be coalesced with the one that is starting (coalesce.c). */
int tutti_count_coalesced_calls(const struct tutti_executor *executor);
/* Adds their inputs to a send of that collective, which has finished with `more` set, and sends the message. */
void tutti_add_coalesced_calls(const struct tutti_executor *executor, const struct tutti_transfer *send, int count);

#endif
