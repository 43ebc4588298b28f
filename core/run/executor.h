/* Runs a communicator's collectives on host buffers, one at a time, by following their plans. It never waits. */
#ifndef TUTTI_RUN_EXECUTOR_H
#define TUTTI_RUN_EXECUTOR_H

#include "core/run/operation.h"
#include "core/run/plan_cache.h"
#include "core/transport/peers.h"
#include "kernels/cpu/reduce.h"

struct tutti_executor {
    struct tutti_peers *peers;
    struct tutti_health *health;
    struct tutti_gpu *gpu; /* for the operations that are not this executor's; or null */
    const struct tutti_cpu_kernels *kernels;
    struct tutti_trace *trace; /* or null */
    bool oversubscribed;
    bool skips_empty_calls; /* some rank has a GPU, and a call with no buffer does not show where it runs */
    atomic_bool recalled;   /* another thread waits for the runner to let go of the communicator */
    struct tutti_operation *last_queued; /* these two for the runner */
    struct tutti_operation *last_seen;

    /* The collective in progress. */
    struct tutti_operation *operation;
    const struct tutti_plan *plan;
    struct tutti_envelope envelope;
    int coalesced_calls; /* see fusion.h; -1 until they have been counted */
    size_t pass;
    int round;
    /* Its round. A local source is a transfer that has no connection, and shows all its data at once. */
    struct tutti_transfer *transfers;
    struct tutti_task *tasks;
    int transfer_count, task_count;

    const void **inputs; /* these two are for a reduction's arguments */
    uint64_t *scalars;
    int capacity; /* of the four arrays */
    char *scratch;
    size_t scratch_size;
    struct tutti_plan_cache plans;
};

/* Chooses the CPU kernels. */
ncclResult_t tutti_executor_init(struct tutti_executor *executor, struct tutti_peers *peers,
                                 struct tutti_health *health, const struct tutti_settings *settings);
/* Call it once the peer infos is there. */
void tutti_executor_learn_topology(struct tutti_executor *executor);
void tutti_executor_free(struct tutti_executor *executor);

/* Failures go to the communicator's health. The second sets the operation's `finished`. */
enum tutti_progress tutti_executor_start(struct tutti_executor *executor, struct tutti_operation *operation);
enum tutti_progress tutti_executor_advance(struct tutti_executor *executor);

struct tutti_link_figures tutti_link_figures_from(const struct tutti_link_settings *link);
/* The set that TUTTI_CPU_KERNELS asks for. Null if this CPU cannot run it. */
const struct tutti_cpu_kernels *tutti_choose_cpu_kernels(const struct tutti_settings *settings);

#endif
