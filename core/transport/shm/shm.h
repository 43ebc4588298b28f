/* The shm transport carries a connection's transfers through a ring in shared memory (ring.h). The sender creates the
 * ring, and posts it to the receiver's descriptor socket. Each end owns its own mapping. */
#ifndef TUTTI_TRANSPORT_SHM_SHM_H
#define TUTTI_TRANSPORT_SHM_SHM_H

#include "core/mem/fd_socket.h"
#include "core/transport/transport.h"
#include "core/util/settings.h"

struct tutti_shm_ends {
    int rank, peer, conn_index;
    bool may_pull, may_map; /* by this end's settings: CMA, and mapped blocks */
    const struct tutti_settings *settings;
    const struct tutti_peer_info *peer_info;
    struct tutti_fd_socket *fd_socket;
};

/* Returns null with errno set on failure. `neighbours` is the number of peers that the sender may need a ring for. */
struct tutti_transport *tutti_shm_open_sender(struct tutti_shm_ends ends, int neighbours);
/* Returns null if no ring has come. */
struct tutti_transport *tutti_shm_open_receiver(struct tutti_shm_ends ends);

/* The fast path moves a short message as one frame, between transfers. If these functions cannot do that at once, they
 * change nothing and return false or null. An ordinary transfer then does it, or reports the error. */
enum { TUTTI_SHORT_BYTES = 2048 };
bool tutti_shm_send_short(struct tutti_transport *transport, const struct tutti_envelope *envelope, const void *data,
                          size_t size);
bool tutti_shm_has_frame(const struct tutti_transport *transport);
/* The data stays valid until tutti_shm_release_short. */
const char *tutti_shm_peek_short(struct tutti_transport *transport, const struct tutti_signature *signature,
                                 size_t size);
void tutti_shm_release_short(struct tutti_transport *transport);

/* The sender publishes its CPU, so that a receiver on the same CPU knows to yield. */
void tutti_shm_set_senders_cpu(struct tutti_transport *transport, int cpu);
int tutti_shm_senders_cpu(const struct tutti_transport *transport);

#endif
