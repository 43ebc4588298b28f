/* The control thread, of which each communicator has one. It serves the rank's control connections: it joins, floods
 * failures to the peers, notices peers that have gone, and says goodbye. Otherwise it sleeps.
 *
 * Higher layers run on this thread as services. A service brings its own message types and its own periodic work. */
#ifndef TUTTI_BOOTSTRAP_CONTROL_H
#define TUTTI_BOOTSTRAP_CONTROL_H

#include "core/bootstrap/join.h"

#define TUTTI_ANY_SIZE SIZE_MAX

struct tutti_handler {
    uint32_t type;
    bool is_rpc; /* the message comes from an RPC client, and not from a peer's control thread */
    size_t size; /* of the payload, or TUTTI_ANY_SIZE */
    /* Returns false if the message makes no sense. That fails the communicator, or cuts an RPC client off. */
    bool (*handle)(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size);
};

enum tutti_leave { TUTTI_LEAVES_DONE, TUTTI_LEAVES_ABORTED, TUTTI_LEAVES_FAILED };

/* Any member may be null. The first two hooks reach the oldest service first, and the others reach it last. */
struct tutti_service {
    const struct tutti_handler *handlers; /* ends with an entry of zeros */
    /* All peer infos have arrived. If this hook fails the communicator, init fails on all ranks. */
    void (*on_peer_infos)(void *owner);
    /* Runs before every poll, once the rank has joined or if `runs_in_init`. Returns when it must run next. */
    int64_t (*advance)(void *owner);
    bool runs_in_init;
    /* A peer has `died`, or else it was gone before it answered a new connection. */
    void (*on_peer_gone)(void *owner, int rank, bool died);
    /* The thread is about to hang up. */
    void (*on_leave)(void *owner, enum tutti_leave how);
    /* Runs on the thread that exits the process, while the control thread still runs. */
    void (*at_exit)(void *owner);
};

enum { TUTTI_MAX_SERVICES = 14 };

/* The communicator owns this struct, which starts as all zeros. */
struct tutti_control {
    struct tutti_oob oob;
    struct tutti_join join;
    struct tutti_root *root; /* this rank's own, until it has served; or null */
    struct {
        const struct tutti_service *table;
        void *owner;
    } services[TUTTI_MAX_SERVICES];
    int service_count;
    /* lost[rank] is set once a connection with that rank has ended. This rank's own entry says that its control thread
     * had to give up. The owner frees the array after tutti_control_close. */
    atomic_bool *lost;
    atomic_bool saw_silence;              /* a rank that looks gone may be running behind a broken link */
    TAILQ_HEAD(, tutti_absence) absences; /* oldest first */
    pthread_t thread;
    bool is_open, running; /* the second is under TUTTI_LOCK_CONTROLS */
    TAILQ_ENTRY(tutti_control) node;
    unsigned fork_depth;
    atomic_bool joined; /* its store publishes the peer infos, and what the services have made of them */
    atomic_bool has_peer_infos, leaving, aborts;
};

/* Call it before the thread starts. The service's hooks and handlers get `owner`. */
void tutti_control_add_service(struct tutti_control *control, const struct tutti_service *service, void *owner);
/* Opens the rank's listener at the contact. */
ncclResult_t tutti_control_open(struct tutti_control *control, const struct tutti_contact *contact, int rank,
                                int nranks, struct tutti_health *health);
/* Starts the thread, once tutti_join_begin has prepared control->join. */
ncclResult_t tutti_control_start(struct tutti_control *control);
/* Tells the peers of the communicator's failure or else says goodbye, and ends the thread. It may be called again. */
void tutti_control_stop(struct tutti_control *control);
/* Call it once the thread has stopped and no other thread can post a message. */
void tutti_control_close(struct tutti_control *control);

#endif
