/* Saying that a call needs a rank which has left. */
#ifndef TUTTI_TRANSPORT_DEPARTURE_H
#define TUTTI_TRANSPORT_DEPARTURE_H

#include "core/transport/peers.h"

/* "rank 5 (node7) aborted its communicator". An earlier death is named too, since a rank may have left over it. */
struct tutti_departure_text {
    char text[320];
};
struct tutti_departure_text tutti_departure_describe(const struct tutti_peers *peers, int rank,
                                                     enum tutti_departure how);

/* These fail the communicator. `call` may be null. The second is for a peer whose `has_left` is set. */
__attribute__((cold)) void tutti_departure_fail(const struct tutti_peers *peers, int rank, enum tutti_departure how,
                                                const struct tutti_signature *call);
__attribute__((cold)) void tutti_peer_fail_for_leaving(const struct tutti_peer *peer,
                                                       const struct tutti_signature *call);

#endif
