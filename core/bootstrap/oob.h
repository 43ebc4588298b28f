/* The out-of-band network: a rank's TCP control connections, addressed by rank and opened on demand. The control thread
 * owns the connections. Other threads post messages to a queue, from which the control thread sends them. */
#ifndef TUTTI_BOOTSTRAP_OOB_H
#define TUTTI_BOOTSTRAP_OOB_H

#include "core/bootstrap/event_loop.h"
#include "core/util/health.h"
#include "core/util/system.h"

/* When something breaks because a peer failed, a rank waits this long for the cause to arrive out of band. */
#define TUTTI_WAIT_FOR_CAUSE (200 * TUTTI_MILLISECOND)

struct tutti_oob {
    struct tutti_event_loop loop;
    struct tutti_health *health;
    int rank, nranks;
    struct tutti_peer_info *peer_infos; /* by rank; null until they arrive, then fixed */
    pthread_mutex_t outbox_lock;
    TAILQ_HEAD(, tutti_posted_message) outbox;
};

ncclResult_t tutti_oob_open(struct tutti_oob *oob, const struct tutti_contact *contact, int rank, int nranks,
                            struct tutti_health *health, const struct tutti_loop_handler *handler, void *owner);
/* Call it once no thread can post any more. */
void tutti_oob_close(struct tutti_oob *oob);

/* Any thread may post a message once the peer infos have arrived. A failure is recorded in oob->health. */
void tutti_oob_post(struct tutti_oob *oob, int rank, uint32_t type, const void *payload, size_t size);

/* The next four functions are for the control thread only. */
void tutti_oob_send_posted(struct tutti_oob *oob);
/* Sends a message, and first connects to the rank if there is no connection yet. */
void tutti_oob_send(struct tutti_oob *oob, int rank, uint32_t type, const void *payload, size_t size);
/* Returns a live connection with the rank, or null. It prefers one whose other end has greeted. */
struct tutti_oob_connection *tutti_oob_find(struct tutti_oob *oob, int rank);
void tutti_oob_fail_to_reach(struct tutti_oob *oob, int rank, const struct tutti_address *address, int error);

/* Returns true if the other end is a rank of the communicator, and not a root or an RPC client. */
static inline bool tutti_oob_is_peer(const struct tutti_oob *oob, const struct tutti_oob_connection *connection) {
    return oob->peer_infos && connection->rank >= 0 && connection->rank < oob->nranks;
}

static inline bool tutti_oob_is_live_peer(const struct tutti_oob *oob, const struct tutti_oob_connection *connection) {
    return tutti_oob_is_peer(oob, connection) && tutti_oob_connection_is_live(connection);
}

/* A rank's name in messages is "rank 5 (node7, pid 4321)", once the peer infos have arrived. */
struct tutti_rank_name tutti_oob_name(const struct tutti_oob *oob, int rank);

#endif
