/* The state machine with which a rank joins a communicator. The control thread owns it and drives it.
 *
 * The rank checks in with a root, connects to the parent that the root names, receives all peer infos, and forwards
 * them to its children. It ends with a dissemination barrier. The barrier's connections, to the ranks 1, 2, 4... ahead,
 * stay open as the graph over which failures spread. A failure to join is recorded in oob->health. */
#ifndef TUTTI_BOOTSTRAP_JOIN_H
#define TUTTI_BOOTSTRAP_JOIN_H

#include "core/bootstrap/oob.h"
#include "core/bootstrap/unique_id.h"

struct tutti_join_args {
    int rank, nranks;
    const struct tutti_rendezvous *rendezvous_list; /* one for each root */
    int rendezvous_count;
    struct tutti_root *root;             /* one that this rank started, and hands over; or null */
    const struct tutti_address *address; /* to listen on; or null to choose one */
    uint32_t terms;                      /* see struct tutti_check_in */
};

/* Returns the index in `rendezvous_list` of the rank's root. Each root gathers a range of consecutive ranks. */
static inline int tutti_join_own_root(const struct tutti_join_args *args) {
    return (int)((int64_t)args->rank * args->rendezvous_count / args->nranks);
}

struct tutti_join {
    struct tutti_oob *oob;
    struct tutti_rendezvous rendezvous;
    struct tutti_check_in check_in;
    struct tutti_peer_info info;
    struct tutti_oob_connection *root, *parent;
    bool placed;
    int parent_rank; /* TUTTI_NO_RANK for the root */
    int64_t deadline, retry_time;
    uint32_t barrier_heard; /* a bit per round */
    int barrier_sent;       /* rounds */
    bool done;
};

void tutti_join_begin(struct tutti_join *join, struct tutti_oob *oob, const struct tutti_peer_info *info,
                      const struct tutti_join_args *args, int timeout);
/* Call it after every poll until join->done. Returns when it next needs to be called. */
int64_t tutti_join_advance(struct tutti_join *join);
/* After a failed join, this connects to the ranks that the barrier has not reached, so that they too learn why. */
void tutti_join_reach_the_rest(struct tutti_join *join);
/* These two functions return true if the event belonged to the join. */
bool tutti_join_on_message(struct tutti_join *join, struct tutti_oob_connection *from, uint32_t type,
                           const void *payload, size_t size);
bool tutti_join_on_closed(struct tutti_join *join, struct tutti_oob_connection *connection, int error);

#endif
