/* The connector calls the plugin's listen, connect and accept on a background thread. Each communicator owns one.
 *
 * Some plugins keep their state by thread, so one thread does it all. Some block in accept, so a second thread takes
 * over connecting when the first is stuck, and the communicator may end without waiting for either. */
#ifndef TUTTI_TRANSPORT_NET_CONNECTOR_H
#define TUTTI_TRANSPORT_NET_CONNECTOR_H

#include "core/transport/net/note.h"

/* Returns null if memory ran out. No thread starts until there is work. */
struct tutti_connector *tutti_connector_create(struct tutti_peers *peers);
/* After this call the connector no longer touches the communicator. */
void tutti_connector_stop(struct tutti_connector *connector);
/* Call it once all connections are closed. If a thread was stuck in the plugin, the connector has taken over
 * peers->network, and closes it when that thread has returned. */
void tutti_connector_release(struct tutti_connector *connector);

/* For a receiver, this listens on the lanes of an offer, and answers. For a sender, it connects to those of an answer.
 * The connection's engine then gets a CONNECTED note, unless the peer leaves or a later attempt begins. */
void tutti_connector_add(struct tutti_connector *connector, struct tutti_connection *conn,
                         const struct tutti_note *note);
/* Tells a receiver's attempt which of its lanes a SWITCH note has chosen. */
void tutti_connector_conclude(struct tutti_connector *connector, const struct tutti_connection *conn,
                              const struct tutti_note *note);
/* A thread that waits for a sending connection calls this, to start the second thread if the first is stuck. */
void tutti_connector_check(struct tutti_connector *connector);

#endif
