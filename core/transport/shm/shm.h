/* The shm transport carries a connection's transfers through a ring in shared memory (ring.h). The sender creates the
 * ring, and posts it to the receiver's descriptor socket. Each end owns its own mapping. */
#ifndef TUTTI_TRANSPORT_SHM_SHM_H
#define TUTTI_TRANSPORT_SHM_SHM_H

#include "core/mem/fd_socket.h"
#include "core/transport/transport.h"
#include "core/util/settings.h"

/* In the name of a descriptor, this block is the sender's fan-out stage. */
#define TUTTI_FAN_STAGE_BLOCK UINT64_MAX

/* This is what all the shm senders of a communicator share. It starts as zeros. */
struct tutti_shm_common {
    atomic_size_t widened_bytes; /* that stages use beyond their shares */
    struct tutti_fan *fan;       /* it belongs to the thread that runs collectives; null until it is needed */
};

struct tutti_shm_ends {
    int rank, peer, conn_index;
    int neighbours;         /* the peers that this rank may need a ring for */
    bool may_pull, may_map; /* by this end's settings: CMA, and mapped blocks */
    bool is_collective;
    const struct tutti_settings *settings;
    const struct tutti_peer_info *own_info, *peer_info;
    struct tutti_fd_socket *fd_socket;
    struct tutti_shm_common *common;
};

/* Returns null with errno set on failure. */
struct tutti_transport *tutti_shm_open_sender(struct tutti_shm_ends ends);
/* Returns null if no ring has come. */
struct tutti_transport *tutti_shm_open_receiver(struct tutti_shm_ends ends);

#endif
