/* The net transport carries a connection's transfers over a network plugin. It owns one plugin comm for each NIC.
 *
 * A transfer's first message is a header, which includes small data (eager). Larger data follows in pieces without
 * headers, striped over the NICs. Pieces use bounce buffers, since the ABI cannot cancel a request. Zero-copy needs
 * both memory that is registered (or need not be) and a plugin whose close ends its requests. */
#ifndef TUTTI_TRANSPORT_NET_NET_H
#define TUTTI_TRANSPORT_NET_NET_H

#include "core/bootstrap/protocol.h"
#include "core/mem/registry.h"
#include "core/transport/plugin/plugin.h"
#include "core/transport/transport.h"

enum { TUTTI_MAX_NICS_PER_CONNECTION = 8 };

/* These are the details of an offer or an answer. An offer has no handles, and carries addresses in their place. */
struct tutti_net_details {
    uint32_t device_count, nic_count; /* what the sender could use, and in the answer what both ends will */
    char handles[TUTTI_MAX_NICS_PER_CONNECTION][NCCL_NET_HANDLE_MAXSIZE];
};

struct tutti_net_comms {
    int count;
    void *comms[TUTTI_MAX_NICS_PER_CONNECTION];
};

/* Closes the comms that are not null, and sets the count to 0. */
void tutti_net_comms_close(struct tutti_net_comms *net_comms, const struct tutti_plugin *plugin, bool sends);

/* Takes over the comms in `net_comms`. Every header carries `secret`, which is the receiver's. Returns null on failure,
 * with the cause in *problem.
 *
 * Unless `unbuffered_above` is 0, the transport has one NIC, and no bounce buffers for transfers above that size. Such
 * a transfer is one piece, in the memory given to tutti_net_transport_set_memory. */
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

/* Registers the memory for unbuffered transfers, in place of any earlier. Returns null, or why the plugin refused. */
const char *tutti_net_transport_set_memory(struct tutti_transport *transport, const struct tutti_net_memory *memory);

/* Puts a later transfer into the message of `carrier`, a send that has not started. Returns whether it fitted. */
bool tutti_net_transport_add_coalesced(struct tutti_transport *transport, const struct tutti_transfer *carrier,
                                       const struct tutti_envelope *envelope, const void *data, size_t size);

#endif
