/* Closes a connection without harming the others of its endpoint. libfabric cannot cancel a send, or a receive that has
 * begun, except by closing the whole endpoint. So that is the last resort:
 *
 * - A closed connection whose posted requests use only the plugin's memory lingers until they end. The endpoint owns
 * it.
 * - A sender that closes with messages outstanding sends a farewell. If the receiver has closed too, its endpoint
 *   discards those messages, which lets the sends end. An open receiver may still want them, and ignores the farewell.
 *
 * Farewells are used only where a failover is possible. */
#ifndef TUTTI_NET_OFI_CLOSING_H
#define TUTTI_NET_OFI_CLOSING_H

#include "plugins/net-ofi/connection.h"

/* Has the ABI's signature. When it returns, the provider is done with the caller's buffers. */
ncclResult_t ofi_connection_close(void *comm);

/* The caller of these holds the endpoint's lock. The first begins to listen for farewells, unless it has. */
ncclResult_t ofi_closing_prepare(struct ofi_endpoint *endpoint);
/* Acts on farewells, and advances the connections that linger. Once the endpoint is broken off, it frees everything. */
void ofi_closing_advance(struct ofi_endpoint *endpoint);

#endif
