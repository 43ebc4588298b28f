/* Transports over a plugin's connections: one per device, called its NICs.
 *
 * A transfer's first message is a header, with the data if that is small. Larger data follows in bare pieces, which
 * take the NICs in turn. They go through buffers of the transport's own, unless the plugin can use the program's at no
 * cost, and promises that closing a connection ends its requests: the ABI has no other way to take a buffer back. */
#ifndef TUTTI_TRANSPORT_NET_NET_H
#define TUTTI_TRANSPORT_NET_NET_H

#include "core/bootstrap/protocol.h"
#include "core/mem/registry.h"
#include "core/transport/plugin/plugin.h"
#include "core/transport/transport.h"

enum { TUTTI_MAX_NICS_PER_CONNECTION = 8 };

/* The details of an offer or an answer in the set-up. An offer has no handles, and carries addresses in their place. */
struct tutti_net_details {
    uint32_t device_count, nic_count; /* what the sender could use, and in the answer what both ends will */
    char handles[TUTTI_MAX_NICS_PER_CONNECTION][NCCL_NET_HANDLE_MAXSIZE];
};

struct tutti_net_comms {
    int count;
    void *comms[TUTTI_MAX_NICS_PER_CONNECTION];
};

/* Closes those that are not null, and leaves none. */
void tutti_net_comms_close(struct tutti_net_comms *net_comms, const struct tutti_plugin *plugin, bool sends);

/* Takes the connections out of `net_comms`. `secret` is the receiver's, which every header shows. Null, with the cause
 * in *problem, on failure.
 *
 * Unless `unbuffered_above` is 0 the transport is bare: it has one NIC, and no buffers for a transfer that is larger
 * than that. Such a transfer is one piece, in the memory that has been set. */
struct tutti_transport *tutti_net_transport_open(const struct tutti_plugin *plugin, struct tutti_registry *registry,
                                                 struct tutti_net_comms *net_comms, bool sends, size_t unbuffered_above,
                                                 const struct tutti_secret *secret, const char **problem);
struct tutti_net_memory {
    void *start;
    size_t size;
    bool on_device;
    int dma_buf;     /* or -1 */
    uint64_t offset; /* in the dma-buf */
};

/* Null, or the plugin's reason for refusing it. It replaces any earlier. */
const char *tutti_net_transport_set_memory(struct tutti_transport *transport, const struct tutti_net_memory *memory);

/* Puts a later transfer into the message of `carrier`, a send that has not started. False if there is no room. */
bool tutti_net_transport_add_coalesced(struct tutti_transport *transport, const struct tutti_transfer *carrier,
                                       const struct tutti_envelope *envelope, const void *data, size_t size);

#endif
