/* A communicator's life: it is created, launched, used by one thread at a time, and closed. */
#ifndef TUTTI_COMM_COMM_H
#define TUTTI_COMM_COMM_H

#include "core/comm/control.h"
#include "core/comm/options.h"
#include "core/comm/queue.h"
#include "core/gpu/gpu.h"
#include "core/util/system.h"

#define TUTTI_COMM_MAGIC 0x6d6f436974747554

/* A pre-multiplied sum. */
struct tutti_operator {
    int id;
    ncclDataType_t type;
    const void *scalar_at; /* or null, and then the value is in `scalar` */
    uint64_t scalar;
};

struct ncclComm {
    _Atomic uint64_t magic;
    int rank, nranks; /* fixed at the launch */
    int device;       /* -1 for none */
    unsigned fork_depth;
    _Atomic uint32_t sequence; /* of the last collective called */
    atomic_bool busy;          /* a thread is running calls on it, or it is closed */
    atomic_bool ended;         /* the program's reference is gone, or going */
    atomic_int pending;        /* groups that run in the background. They lower it under TUTTI_LOCK_PENDING. */
    atomic_int references;     /* the program's handle, and each group that names it */
    atomic_int holders;        /* threads that use its peer infos or its control thread, which stay until they let go */
    atomic_bool revoked;
    /* Of a shrink or a grow that makes it in the background, until the program has been told. */
    _Atomic enum tutti_outcome { TUTTI_OUTCOME_KNOWN, TUTTI_UNDECIDED, TUTTI_COMMITTED } outcome;
    atomic_bool left_peers_waiting;            /* a group that was to make a communicator from it has failed here */
    uint32_t regroupings, growths, agreements; /* made so far, which is the same on all ranks */
    /* A shrink is unknown to the ranks that it excludes, so it is counted for each pair, and for each list. */
    uint32_t *shrinks_with, *shrink_terms, shrink_count;
    struct tutti_verdict *verdict; /* of an agreement that has not been settled, for the next try; or null */
    int verdict_leader;
    struct tutti_root *invitation_root; /* for the next grow; or null */
    struct tutti_rendezvous invitation;
    bool finalized, has_oob;
    uint64_t id;     /* the same on all ranks, and no secret */
    void *operators; /* a tsearch tree, by id */

    struct tutti_options options;
    struct tutti_settings settings;
    struct tutti_health health;
    struct tutti_network network;
    struct tutti_registry registry;
    struct tutti_peers peers;
    struct tutti_executor executor;
    struct tutti_control control;
    struct tutti_host_queue queue;
};

/* Reads the settings and starts the network plugin, which is why the program's own thread must call it. `device`
 * is -1 for the current GPU, if there is one. */
ncclResult_t tutti_comm_create(const struct tutti_options *options, uint64_t id, int device, ncclComm_t *created);

struct tutti_join_args {
    int rank, nranks;
    const struct tutti_rendezvous *rendezvous_list;
    int rendezvous_count;
    struct tutti_root *root;             /* one that this rank started, and hands over; or null */
    const struct tutti_address *address; /* to listen on; or null to choose */
    uint32_t terms;                      /* see struct tutti_check_in */
};

/* Which of its rendezvous the rank checks in at. */
static inline int tutti_join_own_root(const struct tutti_join_args *args) {
    return tutti_root_of(args->rank, args->nranks, args->rendezvous_count);
}

/* Starts to join. A failure also goes to the communicator's health. */
ncclResult_t tutti_comm_join(ncclComm_t comm, const struct tutti_join_args *args);

/* ncclSuccess, ncclInProgress or its failure. It reports nothing. */
ncclResult_t tutti_comm_state(ncclComm_t comm);

/* The same for ncclCommGetAsyncError, which also reports it. */
ncclResult_t tutti_comm_poll(ncclComm_t comm);

/* These say why not, in the words of `function`: whether it is a communicator of this process; and whether it can also
 * take a call. */
ncclResult_t tutti_comm_check_handle(ncclComm_t comm, const char *function);
ncclResult_t tutti_comm_check_ready(ncclComm_t comm, const char *function);

/* Gives the calling thread sole use of a communicator that has not failed, until tutti_comm_release. */
ncclResult_t tutti_comm_acquire(ncclComm_t comm);

static inline void tutti_comm_release(ncclComm_t comm) {
    atomic_store_explicit(&comm->busy, false, memory_order_release);
}

/* For any thread, and a communicator that has joined, whether or not it has failed since. Its end waits for the holder,
 * who must therefore watch `ended`. */
ncclResult_t tutti_comm_keep_open(ncclComm_t comm, const char *function);
/* The same, without checks or a message. */
bool tutti_comm_try_keep_open(ncclComm_t comm);
void tutti_comm_allow_close(ncclComm_t comm);
/* Ends all its calls on every rank, and waits for this rank's to return. */
void tutti_comm_revoke(ncclComm_t comm);

/* Numbers the next collective. */
static inline uint32_t tutti_comm_next_sequence(ncclComm_t comm) {
    uint32_t sequence = atomic_load_explicit(&comm->sequence, memory_order_relaxed) + 1;
    atomic_store_explicit(&comm->sequence, sequence, memory_order_relaxed);
    return sequence;
}

/* These end the communicator, and give up the program's reference. The first refuses while a call is running. */
ncclResult_t tutti_comm_destroy(ncclComm_t comm);
void tutti_comm_abort(ncclComm_t comm);
void tutti_comm_unref(ncclComm_t comm);

#endif
