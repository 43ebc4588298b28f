/* Makes a communicator's network connections, in the background.
 *
 * Some plugins keep their state by thread, so one thread does it all. Some block in accept, so a second takes over
 * connecting when the first is stuck, and the communicator may end without waiting for either. */
#ifndef TUTTI_TRANSPORT_NET_CONNECTOR_H
#define TUTTI_TRANSPORT_NET_CONNECTOR_H

#include "core/transport/net/routes.h"

/* Null if memory ran out. No thread starts until there is work. */
struct tutti_connector *tutti_connector_create(struct tutti_peers *peers);
/* After this it touches the communicator no more. */
void tutti_connector_stop(struct tutti_connector *connector);
/* Call it once all connections are closed. If a thread was stuck in the plugin, the network is closed when that is over
 * too, and links->network is not. */
void tutti_connector_release(struct tutti_connector *connector);

/* Listens for a receiving connection and sends the handles, or connects a sending one to the note's. It ends by
 * answering the connection, or by failing the communicator. `devices` are those that a receiver may listen on, and null
 * for a sender. */
void tutti_connector_add(struct tutti_connector *connector, struct tutti_connection *conn,
                         const struct tutti_net_details *details, const struct tutti_device_list *devices);
/* For a thread that waits for a sending connection. */
void tutti_connector_check(struct tutti_connector *connector);

#endif
