/* The thread that every communicator has. It joins, answers peers that open connections, learns of failures and passes
 * them on, audits calls, and says goodbye. Otherwise it sleeps. */
#ifndef TUTTI_COMM_CONTROL_H
#define TUTTI_COMM_CONTROL_H

#include "core/bootstrap/join.h"
#include "core/comm/departures.h"
#include "core/comm/kvs.h"
#include "core/comm/link_check.h"
#include "core/comm/watchdog.h"

struct tutti_control {
    struct tutti_oob oob;
    struct tutti_join join;
    struct tutti_watchdog watchdog;
    struct tutti_departures departures;
    struct tutti_link_check link_check;
    struct tutti_kvs kvs;
    atomic_bool *lost; /* by rank: a connection with it has ended; this rank, if its control thread had to give up */
    atomic_bool saw_silence;        /* a rank that looks gone may be running behind a broken link */
    atomic_int successor;           /* a rank that has recovered without this one, or TUTTI_NO_RANK */
    struct tutti_absence *absences; /* oldest first */
    struct tutti_executor *executor;
    struct tutti_root *root; /* this rank's own, until it has served; or null */
    pthread_t thread;
    bool running;                       /* under TUTTI_LOCK_CONTROLS */
    struct tutti_control *next, **link; /* in the list of those that run */
    unsigned fork_depth;
    atomic_bool joined; /* its store publishes the peer infos and the topology */
    atomic_bool has_peer_infos, leaving, aborts;
};

extern const struct tutti_loop_handler tutti_control_handler;

/* `sequence` and `busy` are the communicator's. */
void tutti_control_init(struct tutti_control *control, struct tutti_executor *executor,
                        const _Atomic uint32_t *sequence, const atomic_bool *busy);
/* The out-of-band network is open with tutti_control_handler and the control thread as its owner, and the join has
 * begun. */
ncclResult_t tutti_control_start(struct tutti_control *control);
/* Tells the peers of the communicator's failure, or else says goodbye. It may be called again. */
void tutti_control_stop(struct tutti_control *control);

#endif
