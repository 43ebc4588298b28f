/* The thread that every communicator has. It joins, answers peers that open connections, learns of failures and passes
 * them on, audits calls, and says goodbye. Otherwise it sleeps. */
#ifndef TUTTI_COMM_WATCHER_H
#define TUTTI_COMM_WATCHER_H

#include "core/bootstrap/join.h"
#include "core/comm/auditor.h"
#include "core/comm/bulletin.h"
#include "core/comm/departures.h"
#include "core/comm/link_check.h"

struct tutti_watcher {
    struct tutti_mesh mesh;
    struct tutti_join join;
    struct tutti_auditor auditor;
    struct tutti_departures departures;
    struct tutti_link_check link_check;
    struct tutti_bulletin bulletin;
    atomic_bool *lost;       /* by rank: a connection with it has ended; this rank, if its watcher had to give up */
    atomic_bool saw_silence; /* a rank that looks gone may be running behind a broken link */
    atomic_int successor;    /* a rank that has recovered without this one, or TUTTI_NO_RANK */
    struct tutti_absence *absences; /* oldest first */
    struct tutti_executor *executor;
    struct tutti_root *root; /* this rank's own, until it has served; or null */
    pthread_t thread;
    bool running;                       /* under TUTTI_LOCK_WATCHERS */
    struct tutti_watcher *next, **link; /* in the list of those that run */
    unsigned fork_depth;
    atomic_bool joined; /* its store publishes the roster and the topology */
    atomic_bool has_roster, leaving, aborts;
};

extern const struct tutti_hub_handler tutti_watcher_handler;

/* `sequence` and `busy` are the communicator's. */
void tutti_watcher_init(struct tutti_watcher *watcher, struct tutti_executor *executor,
                        const _Atomic uint32_t *sequence, const atomic_bool *busy);
/* The mesh is open with tutti_watcher_handler and the watcher as its owner, and the join has begun. */
ncclResult_t tutti_watcher_start(struct tutti_watcher *watcher);
/* Tells the peers of the communicator's failure, or else says goodbye. It may be called again. */
void tutti_watcher_stop(struct tutti_watcher *watcher);

#endif
