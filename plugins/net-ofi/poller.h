/* One thread for the process, which polls each endpoint that needs manual progress whenever nobody else does: a peer
 * may be waiting for an acknowledgement of something that this rank is done with. It runs while it has an endpoint. */
#ifndef TUTTI_NET_OFI_POLLER_H
#define TUTTI_NET_OFI_POLLER_H

#include "plugins/net-ofi/endpoint.h"

/* Returns an errno value. */
int ofi_poller_add(struct ofi_endpoint *endpoint);
/* The endpoint need not have been added. The thread is done with it on return. */
void ofi_poller_remove(struct ofi_endpoint *endpoint);

#endif
