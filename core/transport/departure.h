/* Builds the error for a call that needs a rank which has died, aborted or destroyed its communicator. */
#ifndef TUTTI_TRANSPORT_DEPARTURE_H
#define TUTTI_TRANSPORT_DEPARTURE_H

#include "core/transport/peers.h"

/* The text reads "rank 5 (node7) aborted its communicator". It also names an earlier death, which may be the cause. */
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
