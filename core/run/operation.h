/* A call whose arguments have been checked, as it waits in a group or runs. Start from zeros. */
#ifndef TUTTI_RUN_OPERATION_H
#define TUTTI_RUN_OPERATION_H

#include "core/device/runtime.h"
#include "core/plan/plan.h"
#include "core/transport/call_log.h"
#include "core/transport/transport.h"

struct tutti_operation;

/* Carries out operations for the runner, which asks it about each of them in turn. */
struct tutti_agent {
    /* It never waits, and sets the operation's `finished`. Failures go to the communicator's health. */
    enum tutti_progress (*advance)(struct tutti_agent *agent, struct tutti_operation *operation);
    void (*list_waits)(struct tutti_agent *agent, const struct tutti_operation *operation, struct tutti_waits *waits);
};

struct tutti_operation {
    struct tutti_operation *next; /* in the order of the calls */
    struct tutti_executor *executor;
    struct tutti_call call;
    uint32_t sequence; /* the runner numbers messages */
    const void *input, *bias;
    void *output;
    /* A pre-multiplied sum's factor, as an element: at `scalar_at` when the operation starts, or else in `scalar`. */
    const void *scalar_at;
    uint64_t scalar;
    /* May be null. It is called once the communicator's earlier collectives have ended. */
    void (*prepare)(struct tutti_operation *operation);
    void *context; /* for `prepare` */
    int peer;      /* of a send or a receive */
    bool sends;
    bool skipped; /* it is empty, and only takes its place in the order of calls */

    hipStream_t stream;
    bool on_gpu, fnuz;
    bool copies_input; /* on a GPU, in place of `prepare` */
    struct {
        struct tutti_pointer input, output, bias, scalar;
    } memories;
    struct tutti_agent *agent; /* null if the runner is to move the data itself */
    struct tutti_operation *next_for_agent;
    struct tutti_operation *next_with_self; /* of its communicator, in its group */
    struct tuttiRequest *request;           /* in a queue */

    /* The runner's own. */
    bool in_call_log, is_queued, started, finished;
    int sends_done, tasks_done; /* the steps of each kind before these indices were done by the fast path */
    struct tutti_operation *successor, *next_active;
    struct tutti_operation *next_of_executor, *next_executors; /* for walks that take each communicator once */
    struct tutti_transfer transfer;
};

static inline bool tutti_is_with_self(const struct tutti_operation *operation, int own_rank) {
    return operation->call.collective == TUTTI_SEND_RECV && operation->peer == own_rank;
}

static inline struct tutti_signature tutti_operation_signature(const struct tutti_operation *operation) {
    const struct tutti_call *call = &operation->call;
    return (struct tutti_signature){.count = call->count,
                                    .on_gpu = operation->on_gpu,
                                    .fnuz = operation->fnuz,
                                    .sequence = operation->sequence,
                                    .root = (uint32_t)call->root,
                                    .collective = call->collective,
                                    .type = call->type,
                                    .op = (uint32_t)call->op};
}

static inline struct tutti_entry tutti_operation_entry(const struct tutti_operation *operation, int peer, bool sends) {
    return (struct tutti_entry){tutti_operation_signature(operation), peer, sends};
}

#endif
