/* An operation is a call whose arguments have been checked, as it waits in a group or runs. A batch is the operations
 * of one group, or a single operation outside a group. Start both from zeros. */
#ifndef TUTTI_BACKEND_OPERATION_H
#define TUTTI_BACKEND_OPERATION_H

#include "core/backend/call_log.h"
#include "core/plan/plan.h"
#include "core/transport/transport.h"
#include "core/util/list.h"

/* This is how far the fast path has got with a collective: some rounds, and in the next one the sends and the other
 * steps before these indices. */
struct tutti_head_start {
    int rounds, sends, tasks;
    bool is_logged;
};

/* A plain call is a collective with no bias, stream or config, with its arguments as the program gave them. */
struct tutti_plain_call {
    struct tutti_call_form {
        size_t count;
        enum tutti_collective collective;
        ncclDataType_t type;
        int op, root;
    } form;
    const void *input;
    void *output;
    struct tutti_head_start head_start;
};

/* This is the matching layer's state for a message (host/matcher.h). It starts as zeros, apart from `source`. */
struct tutti_match {
    struct tutti_connection *no_conn; /* stays null, so that such a message's `transfer.conn` is */
    int *source;                      /* for a receive from any source to write to; or null */
    TAILQ_ENTRY(tutti_operation) node;
    uint64_t offer;             /* its number on the link, once the message has been offered */
    uint64_t earlier_inquiries; /* of a send: those that its link had made when it started (transport/credit.h) */
    int64_t death_seen_at;
    bool is_writing; /* it is in its link's queue */
};

struct tutti_operation {
    struct tutti_backend *backend;
    struct tutti_call call;
    uint32_t sequence; /* the scheduler numbers a send or a receive, unless it has a tag (signature.h) */
    const void *input, *bias;
    void *output;
    /* A pre-multiplied sum's factor is one element. It is read from `scalar_at` at the start, or else is `scalar`. */
    const void *scalar_at;
    uint64_t scalar;
    /* May be null. It is called once the communicator's earlier collectives have ended. */
    void (*prepare)(void *argument);
    void *argument;
    hipStream_t stream;
    hipEvent_t launch_event; /* may be null. It is recorded just before the kernel. */
    uint64_t profiler_tag;
    struct tutti_call_profile *profile; /* or null */
    int peer;                           /* of a send or a receive; negative until any source is found */
    bool sends;
    bool skipped;  /* it is empty, and only takes its place in the order of calls */
    bool is_probe; /* it is only placed, to learn where such a call would run */
    /* If its buffers overlap in a way that no plan handles, the back end sends from a copy of the input, or puts the
     * result aside and copies it in the end. Except in an all-to-all-v, that buffer is one block. */
    bool copies_input, copies_output;
    uint8_t given_type; /* the program's, if the call only moves data. `call` then counts bytes, as int8. */
    bool on_gpu, fnuz;  /* for its signature */

    /* These belong to the scheduler, except that the back end sets `finished`. */
    bool is_alone, finished;
    bool is_held; /* see tutti_backend.last_held */
    struct tutti_batch *batch;
    TAILQ_ENTRY(tutti_operation) in_batch, in_scheduler; /* before it runs, a group may use the second */
    struct tutti_operation **queue;                      /* see tutti_backend_table.find_queue */
    struct tutti_operation *successor;                   /* the next in that queue */

    /* These belong to the back end. */
    bool started;
    struct tutti_head_start head_start;
    union {
        struct tutti_transfer transfer;
        struct tutti_match match;
        TAILQ_ENTRY(tutti_operation) in_backend;
    };
};

TAILQ_HEAD(tutti_operations, tutti_operation);

/* The profiler's event for a group that the program's thread still has. All zeros if there is none. */
struct tutti_group_profile {
    struct tutti_profiler *profiler;
    void *handle;
    bool is_ending;
};

struct tutti_batch {
    struct tutti_operations operations; /* in the order of the calls */
    int unfinished;
    ncclResult_t result;
    int64_t start; /* if it is observed, or else 0 */
    struct tutti_group_profile profile;
    /* The first says that the thread which runs the batch must not be held. A back end whose next step could hold it
     * leaves that step, and sets the second. */
    bool is_hurried, needs_thread;
    bool is_launched; /* all its GPU calls are known to have been launched, apart from one-sided ones */
    TAILQ_ENTRY(tutti_batch) node;
};

static inline bool tutti_is_collective(const struct tutti_operation *operation) {
    return !tutti_has_peer(operation->call.collective);
}

static inline bool tutti_is_with_self(const struct tutti_operation *operation, int own_rank) {
    return operation->call.collective == TUTTI_SEND_RECV && operation->peer == own_rank;
}

static inline size_t tutti_count_bytes(const struct tutti_operation *operation) {
    return operation->call.count << tutti_type_log2(operation->call.type);
}

/* For a call that only moves data. */
static inline void tutti_convert_to_bytes(struct tutti_operation *operation) {
    operation->call.count = tutti_count_bytes(operation);
    operation->given_type = (uint8_t)operation->call.type;
    operation->call.type = ncclInt8;
}

/* These two return the type and the count that the program gave. */
static inline ncclDataType_t tutti_given_type(const struct tutti_operation *operation) {
    return operation->given_type ? (ncclDataType_t)operation->given_type : operation->call.type;
}

static inline size_t tutti_given_count(const struct tutti_operation *operation) {
    return operation->call.count >> tutti_type_log2((ncclDataType_t)operation->given_type);
}

static inline struct tutti_call_form tutti_operation_form(const struct tutti_operation *operation) {
    const struct tutti_call *call = &operation->call;
    return (struct tutti_call_form){tutti_given_count(operation), call->collective, tutti_given_type(operation),
                                    call->op, call->root};
}

static inline struct tutti_signature tutti_operation_signature(const struct tutti_operation *operation) {
    const struct tutti_call *call = &operation->call;
    return (struct tutti_signature){.count = call->count,
                                    .selection = call->selection,
                                    .channel_limit = call->channel_limit,
                                    .on_gpu = operation->on_gpu,
                                    .fnuz = operation->fnuz,
                                    .sequence = operation->sequence,
                                    .root = (uint32_t)call->root,
                                    .collective = call->collective,
                                    .type = call->type,
                                    .op = (uint32_t)call->op};
}

/* Returns the operation's signature with the program's count and type, as the call log has it. */
static inline struct tutti_signature tutti_given_signature(const struct tutti_operation *operation,
                                                           struct tutti_signature signature) {
    if (operation->given_type) {
        signature.count = tutti_given_count(operation);
        signature.type = operation->given_type;
    }
    return signature;
}

static inline struct tutti_call_entry tutti_operation_entry(const struct tutti_operation *operation, int peer,
                                                            bool sends) {
    return (struct tutti_call_entry){tutti_given_signature(operation, tutti_operation_signature(operation)), peer,
                                     sends};
}

#endif
