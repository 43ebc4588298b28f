/* Chooses the network devices that have a route to a peer. The socket plugin has a device for each likely interface,
 * and unless the user named them, some may lead nowhere: a link to the host's BMC, say, has the same address on every
 * host. So a sender offers its addresses, and the receiver listens only where it has a route to one of them.
 *
 * On any other network, devices pair up by their number. */
#ifndef TUTTI_TRANSPORT_NET_ROUTES_H
#define TUTTI_TRANSPORT_NET_ROUTES_H

#include "core/transport/peers.h"

struct tutti_device_list {
    int count, devices[TUTTI_MAX_NET_DEVICES];
};

/* Returns the devices on which to listen for that sender: at least one, and no more than the sender has. */
struct tutti_device_list tutti_routes_choose(const struct tutti_peers *peers, int peer,
                                             const struct tutti_net_details *request);
/* Returns the device from which a handle is reached, or `otherwise` if devices pair up by number. */
int tutti_routes_device_towards(const struct tutti_network *network, const void *handle, int otherwise);

#endif
