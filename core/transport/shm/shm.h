/* Transports through shared memory. The sender makes the ring, and posts it to the receiver's descriptor socket. */
#ifndef TUTTI_TRANSPORT_SHM_SHM_H
#define TUTTI_TRANSPORT_SHM_SHM_H

#include "core/mem/fd_socket.h"
#include "core/transport/transport.h"
#include "core/util/settings.h"

struct tutti_shm_ends {
    int rank, peer, conn_index;
    bool may_pull, may_map; /* as this end is set */
    const struct tutti_settings *settings;
    const struct tutti_peer_info *peers_info;
    struct tutti_fd_socket *fd_socket;
};

/* Null with errno set on failure. `neighbours` is how many such transports the sender may need. */
struct tutti_transport *tutti_shm_open_sender(struct tutti_shm_ends ends, int neighbours);
/* Null if no ring has come. */
struct tutti_transport *tutti_shm_open_receiver(struct tutti_shm_ends ends);

/* A short message as one frame, between transfers and without their bookkeeping. Where these cannot do it at once they
 * change nothing, and give false or null; a transfer then can, or says why not. */
enum { TUTTI_SHORT_BYTES = 2048 };
bool tutti_shm_send_short(struct tutti_transport *transport, const struct tutti_envelope *envelope, const void *data,
                          size_t size);
bool tutti_shm_has_frame(const struct tutti_transport *transport);
/* The data stays until tutti_shm_release_short. */
const char *tutti_shm_peek_short(struct tutti_transport *transport, const struct tutti_signature *signature,
                                 size_t size);
void tutti_shm_release_short(struct tutti_transport *transport);

/* A hint from the sender, by which the receiver tells whether it is in the sender's way. */
void tutti_shm_set_senders_cpu(struct tutti_transport *transport, int cpu);
int tutti_shm_senders_cpu(const struct tutti_transport *transport);

#endif
