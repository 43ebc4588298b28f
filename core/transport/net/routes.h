/* Chooses the network devices at the two ends of a connection. A lane joins devices of the same rail, except between
 * GPUs that are near no common rail, unless NCCL_CROSS_NIC=0 forbids even that.
 *
 * The socket plugin has a device for each likely interface, and unless the user named them, some may lead nowhere: a
 * link to the host's BMC, say, has the same address on every host. So a sender offers its addresses, and the receiver
 * listens only where it has a route to one of them. */
#ifndef TUTTI_TRANSPORT_NET_ROUTES_H
#define TUTTI_TRANSPORT_NET_ROUTES_H

#include "core/transport/net/note.h"

/* These are the rails at the sender's end and at the receiver's, while no device has failed. */
struct tutti_route {
    uint32_t sender, receiver;
};
struct tutti_route tutti_routes_usual(const struct tutti_connection *conn);

/* The receiver fills in the lanes of an offer: at least one. */
void tutti_routes_choose(const struct tutti_connection *conn, struct tutti_note *offer);
/* Returns the sender's device for a lane of an answer. */
int tutti_routes_device_towards(const struct tutti_network *network, const struct tutti_note *answer, uint32_t lane);

#endif
