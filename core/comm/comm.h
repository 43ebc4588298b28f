/* The communicator, which owns one rank's state in all the lower layers. It is created, joins its peers, is used by one
 * thread at a time, and is closed.
 *
 * A thread can depend on a communicator in three ways. To run calls, it acquires comm->context. To use the peer infos
 * or the control thread, it keeps the communicator open. To keep the struct in memory, it takes a reference. */
#ifndef TUTTI_COMM_COMM_H
#define TUTTI_COMM_COMM_H

#include "core/backend/profile.h"
#include "core/comm/deferral.h"
#include "core/comm/options.h"
#include "core/rma/rma.h"
#include "core/sched/host_queue.h"

#define TUTTI_COMM_MAGIC 0x6d6f436974747554

struct ncclComm {
    _Atomic uint64_t magic;
    int rank, nranks; /* fixed when it begins to join */
    int device;       /* -1 for none */
    unsigned fork_depth;
    struct tutti_backend *host, *gpu; /* the second is null without a GPU */
    struct tutti_rma *rma;
    _Atomic uint32_t sequence; /* of the last collective called */
    atomic_int pending;        /* groups that run in the background. They lower it under TUTTI_LOCK_PENDING. */
    atomic_int references;     /* the program's handle, and each group or request that names it */
    atomic_int keepers;        /* threads that keep it open */
    atomic_bool revoked;
    atomic_bool death_reported;     /* the program has been told of a dead rank, so further calls fail */
    atomic_bool left_peers_waiting; /* a group that was to split it has failed on this rank */
    atomic_bool finalized, suspended;
    _Atomic int64_t timeout_set_at; /* by tuttiCommSetTimeout, which stores it before the next field */
    atomic_int later_timeout;       /* or -1 */
    bool skips_empty_calls;         /* some rank has a GPU, and a call with no buffer does not show where it runs */
    /* If a shrink or a grow makes the communicator in the background, this is its state until the program is told. */
    _Atomic enum tutti_commit_state { TUTTI_COMMIT_KNOWN, TUTTI_UNDECIDED, TUTTI_COMMITTED } commit_state;
    uint32_t splits, revoked_splits; /* made so far, which is the same on all ranks */
    uint64_t id;                     /* the same on all ranks, and no secret */
    void *operators;                 /* a tsearch tree, by id */
    void *ras;                       /* the state of ras/, which options.ras has attached */

    struct tutti_options options;
    struct tutti_settings settings;
    struct tutti_health health;
    struct tutti_control control;
    struct tutti_topology topology, gpu_topology;
    struct tutti_registry registry;
    struct tutti_network network;
    struct tutti_peers peers;
    struct tutti_context context;
    struct tutti_host_queue queue;
    struct tutti_deferral deferral;
    struct tutti_timed_table timed_host_table; /* used if there is a profiler */
};

/* Calls an entry of the GPU back end's table. The value is 0 if there is no GPU, or no such entry. */
#define TUTTI_ON_GPU(comm, entry, ...)                                                                                 \
    ((comm)->gpu && (comm)->gpu->table->entry ? (comm)->gpu->table->entry((comm)->gpu, ##__VA_ARGS__) : 0)

/* Reads the settings and starts the network plugin, which is why the program's own thread must call it. `device` is -1
 * for the current GPU, if there is one. */
ncclResult_t tutti_comm_create(const struct tutti_options *options, uint64_t id, int device, ncclComm_t *created);
/* Starts to join the other ranks. A failure is also recorded in the communicator's health. */
ncclResult_t tutti_comm_join(ncclComm_t comm, const struct tutti_join_args *args);

/* Implements tuttiCommSetNames. The caller keeps the communicator open. */
ncclResult_t tutti_comm_set_names(ncclComm_t comm, const char *given, const int *job_ranks);

/* Returns true if a group that runs in the background uses the communicator. */
bool tutti_comm_is_pending(ncclComm_t comm);
/* Returns ncclSuccess, ncclInProgress or the communicator's failure, and reports nothing. */
ncclResult_t tutti_comm_state(ncclComm_t comm);
/* These report a refusal in the name of `function`. The first checks that `comm` is a communicator of this process. The
 * second also checks that it has joined and has not ended, and the third that it is not suspended either. */
ncclResult_t tutti_comm_check_handle(ncclComm_t comm, const char *function);
ncclResult_t tutti_comm_check_alive(ncclComm_t comm, const char *function);
ncclResult_t tutti_comm_check_ready(ncclComm_t comm, const char *function);
/* The same for a collective. If it is refused because of a deferred call, it still takes its sequence number. */
ncclResult_t tutti_comm_check_collective(ncclComm_t comm, const char *function);

/* Returns true only if tutti_comm_check_collective would succeed. It may return false where that is not plain to see.
 */
static inline bool tutti_comm_is_plainly_ready(ncclComm_t comm) {
    return comm && comm->magic == TUTTI_COMM_MAGIC && comm->fork_depth == tutti_fork_depth && !comm->death_reported &&
           !comm->deferral.is_running && !comm->deferral.needs_poll && !comm->pending && comm->control.joined &&
           !tutti_health_result(&comm->health) && !comm->finalized && !comm->revoked && !comm->suspended;
}

/* Fails the communicator if it is known that a rank has died. */
void tutti_comm_fail_if_any_died(ncclComm_t comm);

/* Any thread may keep open a communicator that has joined, even one that has failed. Closing waits for
 * tutti_comm_allow_close, so the thread must watch context.ended. The second function only checks that the communicator
 * is not ending, and reports nothing. */
ncclResult_t tutti_comm_keep_open(ncclComm_t comm, const char *function);
bool tutti_comm_try_keep_open(ncclComm_t comm);

static inline void tutti_comm_allow_close(ncclComm_t comm) {
    comm->keepers--;
}

/* Evaluates `call`, which gives an ncclResult_t, with the communicator kept open. */
#define TUTTI_KEPT_OPEN(comm, function, call)                                                                          \
    ({                                                                                                                 \
        ncclResult_t outcome = tutti_comm_keep_open(comm, function);                                                   \
        if (!outcome) {                                                                                                \
            outcome = (call);                                                                                          \
            tutti_comm_allow_close(comm);                                                                              \
        }                                                                                                              \
        outcome;                                                                                                       \
    })

/* Returns the timeout that holds now, in seconds, or 0 for none. */
static inline int tutti_comm_timeout(ncclComm_t comm) {
    return comm->later_timeout >= 0 ? comm->later_timeout : comm->settings.timeout;
}

/* Takes the sequence number for the next collective. */
static inline uint32_t tutti_comm_next_sequence(ncclComm_t comm) {
    uint32_t sequence = atomic_load_explicit(&comm->sequence, memory_order_relaxed) + 1;
    atomic_store_explicit(&comm->sequence, sequence, memory_order_relaxed);
    return sequence;
}

/* ---- ending.c implements these API functions. The caller of the first three keeps the communicator open. ---- */

ncclResult_t tutti_comm_test_gpu(ncclComm_t comm);
ncclResult_t tutti_comm_finalize(ncclComm_t comm);
ncclResult_t tutti_comm_revoke(ncclComm_t comm);
ncclResult_t tutti_comm_destroy(ncclComm_t comm);
void tutti_comm_abort(ncclComm_t comm);
/* Gives up a reference. The last one frees the struct. */
void tutti_comm_unref(ncclComm_t comm);

#endif
