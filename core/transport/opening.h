/* The steps by which a connection gets its transport. Failures go to the communicator's health. */
#ifndef TUTTI_TRANSPORT_OPENING_H
#define TUTTI_TRANSPORT_OPENING_H

#include "core/transport/peers.h"

/* For the thread that runs calls, until connection->transport is set. */
enum tutti_progress tutti_connection_open(struct tutti_connection *conn);

/* For the control thread: a TUTTI_LINK_* message. False if it makes no sense. */
bool tutti_peers_on_note(struct tutti_peers *peers, int from, enum tutti_message type,
                         const struct tutti_connection_note *note);

#endif
