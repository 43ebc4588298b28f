/* A call whose arguments have been checked, as it waits in a group or runs. Start from zeros. */
#ifndef TUTTI_RUN_OPERATION_H
#define TUTTI_RUN_OPERATION_H

#include "core/link/path.h"
#include "core/plan/plan.h"

struct tutti_operation {
    struct tutti_operation *next; /* in the order of the calls */
    struct tutti_executor *executor;
    struct tutti_call call;
    uint32_t sequence;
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

    /* The runner's own. */
    bool started, finished;
    int sends_done, tasks_done; /* the steps of each kind before these indices were done by the shortcut */
    struct tutti_operation *successor, *next_active;
    struct tutti_transfer transfer;
};

static inline struct tutti_signature tutti_operation_signature(const struct tutti_operation *operation) {
    const struct tutti_call *call = &operation->call;
    return (struct tutti_signature){.count = call->count,
                                    .sequence = operation->sequence,
                                    .root = (uint32_t)call->root,
                                    .collective = call->collective,
                                    .type = call->type,
                                    .op = (uint32_t)call->op};
}

#endif
