/* Credit is a sender's right to room in a peer's buffer for tagged messages (host/tagged_link.h). It is counted in
 * bytes from the communicator's start, and returns over the control connection.
 *
 * A receiver gives it back in large parts, and late. So a sender that has run out cannot tell whether the buffer is
 * full, and makes an inquiry. The peer's control thread answers that with all the room that has been freed. */
#ifndef TUTTI_TRANSPORT_CREDIT_H
#define TUTTI_TRANSPORT_CREDIT_H

#include "core/transport/peers.h"

/* This service of the control thread handles credit, inquiries and answers. Its owner is a struct tutti_peers. */
extern const struct tutti_service tutti_credit_service;

/* Returns all the room that the peer is known to have freed. */
static inline uint64_t tutti_credit_of(const struct tutti_peer *peer) {
    return tutti_max(peer->credit, peer->answered_credit);
}

#endif
