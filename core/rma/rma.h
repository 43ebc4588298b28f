/* One-sided calls (remote memory access): windows, puts and signals. The communicator owns one struct tutti_rma, which
 * takes no thread and no buffers until it is first used.
 *
 * A put is *relayed*: it travels on a connection of its own, and the target's RMA thread checks it and writes it. So a
 * window that has been closed gets no write, whatever the origin believes. The exception is a *direct* put, which a
 * kernel writes into a peer GPU's memory. That passes the window's gate in the target's *board*, a piece of shared
 * memory that also has the counters of signals. */
#ifndef TUTTI_RMA_RMA_H
#define TUTTI_RMA_RMA_H

#include "core/backend/backend.h"
#include "kernels/one_sided.h"

/* A put that is to be relayed. Its owner keeps it and its data until `is_sent`, or until a failure has been heeded. */
struct tutti_put {
    struct tutti_put_header header;
    const char *data;
    atomic_bool is_sent;
    TAILQ_ENTRY(tutti_put) node;
};

/* This is the `argument` of a one-sided operation. A wait has descriptors, and a put or a signal has the rest. */
struct tutti_rma_call {
    struct tutti_put put;
    uint64_t direct_address; /* where a kernel may write the data; or 0 */
    bool awaits_gpu;         /* the program may take it for a call on the host, so it ends only when its kernel has */
    bool is_deferred;        /* to a background thread, and then `capture` is that of its stream at the call */
    uint64_t ticket, capture;
    int descriptor_count, satisfied;
    ncclWaitSignalDesc_t descriptors[];
};

/* A link has both directions with one peer, which may be the rank itself. It starts as zeros. */
struct tutti_link {
    atomic_bool is_announced; /* the peer has said that it will send */
    atomic_bool has_greeted, shares_board;

    /* The rest is under the RMA lock. */
    TAILQ_ENTRY(tutti_link) node;
    bool is_active, has_announced, has_ended;
    TAILQ_HEAD(, tutti_put) puts;
    struct tutti_transfer sending, receiving;
    bool sends_data, receives_data; /* and not a header */
    struct tutti_put_header heard;
};

struct tutti_deferred_signal {
    TAILQ_ENTRY(tutti_deferred_signal) node;
    uint64_t letters; /* that must have landed */
    size_t number;
};

struct tutti_board {
    uint64_t gates[TUTTI_GATES];   /* a window is open to kernels while its id is here, at the id's remainder */
    struct tutti_rma_peer peers[]; /* by rank. The signals follow, by rank, context and index. */
};

struct tutti_rma {
    struct tutti_backend backend;
    struct tutti_peers *peers;
    struct tutti_health *health;
    int contexts, signals; /* the second in each context */
    /* The rank's GPU, or null. The device is null until a window or a call has needed it. */
    struct tutti_backend *gpu;
    const struct tutti_rma_device_table *device_table;
    struct tutti_rma_device *_Atomic device;
    struct tutti_operation *last_call; /* the scheduler's queue */
    uint64_t last_ticket;              /* of the calls that it has launched outside graphs */
    atomic_int landing_waiters;        /* threads of the program that wait for letters to land */

    /* The control thread takes this lock, so no holder waits for anything. It guards starting and stopping. */
    pthread_mutex_t wake_lock;
    pthread_cond_t woken;
    pthread_t thread;
    atomic_bool is_started, is_stopped, is_woken, has_announcements;
    struct tutti_link *links; /* by rank. This and the board are fixed once it has started. */
    struct tutti_board *board;
    size_t board_bytes;
    int board_fd;

    /* Whoever holds this lock may move data: the RMA thread, or a thread that waits for a call. */
    pthread_mutex_t lock;
    bool is_abandoned;
    bool is_taking_in; /* a window is about to close, so no data may be left waiting */
    TAILQ_HEAD(, tutti_link) active;
    TAILQ_HEAD(, tutti_deferred_signal) deferred; /* their data has yet to land */
    uint64_t letters;                             /* that have been handed to the device */
    void *windows;                                /* a tsearch tree, by id */
    uint64_t last_window;
    atomic_int window_counts[2]; /* in ordinary host memory, and in memory that the GPU knows */
};

/* ---- backend.c ---- */

/* `gpu` and its table may be null. */
ncclResult_t tutti_rma_create(struct tutti_context *context, int contexts, int signals, struct tutti_backend *gpu,
                              const struct tutti_rma_device_table *device_table, struct tutti_rma **created);
/* Makes this the back end of an operation that has been placed. One that has neither a buffer nor a stream runs where
 * the rank's windows are. */
void tutti_rma_adopt(struct tutti_rma *rma, struct tutti_operation *operation);

/* ---- thread.c ---- */

extern const struct tutti_service tutti_rma_service;

/* Any thread may call the first, again and again. The second also starts the device, and is for the thread that runs
 * calls. Both fail the communicator if they return false. */
bool tutti_rma_start(struct tutti_rma *rma);
bool tutti_rma_start_device(struct tutti_rma *rma);
void tutti_rma_wake(struct tutti_rma *rma);
/* Ends the thread, and closes all windows. */
void tutti_rma_stop(struct tutti_rma *rma);
/* Tells the peer's RMA thread to receive from this rank. */
void tutti_rma_announce(struct tutti_rma *rma, int rank);

/* ---- links.c. The caller holds the lock. ---- */

void tutti_rma_send(struct tutti_rma *rma, int rank, struct tutti_put *put);
/* Returns whether anything moved. After a failure it only ends the connections' use of the puts and their data. */
bool tutti_rma_advance(struct tutti_rma *rma);
/* Fails the communicator if a signal is awaited that can no longer come. */
void tutti_rma_check_wait(struct tutti_rma *rma, size_t signal);

/* ---- The board ---- */

/* Kernels and other processes use the board's words too. */
static inline _Atomic uint64_t *tutti_shared_word(uint64_t *word) {
    return (_Atomic uint64_t *)word;
}

static inline size_t tutti_signal_number(const struct tutti_rma *rma, int origin, int context, int index) {
    return ((size_t)origin * (size_t)rma->contexts + (size_t)context) * (size_t)rma->signals + (size_t)index;
}

static inline int tutti_signal_origin(const struct tutti_rma *rma, size_t number) {
    return (int)(number / (size_t)rma->contexts / (size_t)rma->signals);
}

static inline struct tutti_signal *tutti_signal_at(const struct tutti_rma *rma, size_t number) {
    return (struct tutti_signal *)&rma->board->peers[rma->peers->oob->nranks] + number;
}

static inline bool tutti_signal_is_awaited(struct tutti_signal *signal) {
    const uint64_t awaited = *tutti_shared_word(&signal->awaited_by_host) + *tutti_shared_word(&signal->awaited_by_gpu);
    return *tutti_shared_word(&signal->relayed) + *tutti_shared_word(&signal->direct) < awaited;
}

#endif
