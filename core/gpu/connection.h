/* A GPU connection carries either collectives or messages between the kernels of two ranks. Unlike a host connection,
 * it covers both directions. Within a host it has a channel for each block. It belongs to the rank's struct tutti_gpu.
 *
 * Both ranks open it in the first call that needs it. They try the transports in order: GPU P2P, shared host memory,
 * and the network. In the handshake of transport/setup.h, each rank offers the memory that the other will write. */
#ifndef TUTTI_GPU_CONNECTION_H
#define TUTTI_GPU_CONNECTION_H

#include "core/bootstrap/peer_info.h"
#include "core/gpu/resources.h"
#include "core/transport/net/memory.h"
#include "core/transport/peers.h"

struct tutti_gpu;

enum tutti_gpu_transport { TUTTI_GPU_P2P, TUTTI_GPU_SHM, TUTTI_GPU_NET };

/* This is a wait on one direction of a channel, for reports.c. */
struct tutti_gpu_wait {
    struct tutti_signature call;
    uint64_t frame, reports_at_goodbye;
    int64_t since; /* 0 if there is none */
};

struct tutti_early_piece {
    char *data;
    struct tutti_net_memory *slab;
};

/* A connection over the network has this in place of channels. The arrays are by direction: received (0) or sent (1).
 */
struct tutti_gpu_network {
    struct tutti_connection *conns[2];
    bool is_direct[2]; /* large transfers use GPU memory */
    /* A connection of messages has handoffs of its own, and room for one small message. */
    struct tutti_gpu_handoff *handoffs[2];
    char *small[2];
    tutti_gpu_address handoffs_address[2], small_address[2];

    /* The rest belongs to the proxy. */
    struct tutti_gpu_wait waits[2];
    bool is_held_up[2][2]; /* in this sweep, an earlier piece has yet to be queued, or to arrive */
    uint64_t launches[2];  /* the last one that had a piece */
    bool is_receiving;     /* the running job has receives of messages that are not posted yet */
    struct tutti_pool_user pool_users[2];
    struct tutti_early_piece early[TUTTI_GPU_MESSAGE_HANDOFFS]; /* posted before a job had asked for them */
    size_t early_count, early_taken;
};

/* The handshake carries this as the details of an offer. In an answer, only `refusal` is set. */
struct tutti_gpu_offer {
    struct tutti_refusal refusal;
    uint32_t p2p_disable, coherent_bus;
    uint64_t identity;  /* of the offering rank's GPU */
    uint64_t key;       /* to write into the memory on offer, once it has been cleared */
    uint64_t memory_id; /* for a rank of the same process */
    uint64_t resources; /* their socket's name. It and the handle are for a rank of another process. */
    hipIpcMemHandle_t handle;
};

/* The two ends of a connection within a host swap this while they are suspended or resumed. */
struct tutti_suspend_note {
    uint32_t conn_index;
    uint32_t has_offer;
    uint64_t frames; /* of messages that the end has sent */
    struct tutti_gpu_offer offer;
};

struct tutti_gpu_connection {
    struct tutti_gpu *gpu;
    struct tutti_peer *peer;
    enum tutti_conn_index conn_index;

    /* The thread that runs calls writes these. Once the connection is open, only `node` and `queues` change, and
     * its memory at a suspension. */
    TAILQ_ENTRY(tutti_gpu_connection)
    node; /* among those that are opening; later, among those with messages to encode */
    atomic_bool open;
    bool has_offered, zero_copy;
    enum tutti_gpu_transport transport;
    unsigned tried;                   /* a bit for each transport */
    struct tutti_gpu_offer peers_p2p; /* the peer's offer of GPU memory */
    struct tutti_refusal refusals[TUTTI_GPU_NET];
    uint32_t channels;
    struct tutti_gpu_memory *own, *other, *pinned;
    struct tutti_gpu_network *network; /* or null */
    struct tutti_gpu_connection_info record;
    tutti_gpu_address info; /* where the kernel has its copy of the record */
    struct tutti_gpu_watch *watches;
    struct tutti_queue {
        uint32_t count, channels, first, filled;
        uint32_t first_flow; /* these two over the network */
        uint64_t frames;
    } queues[2]; /* of the messages that are being encoded */

    struct tutti_suspend_note note; /* the control thread writes it while the next is clear, and then sets that */
    atomic_bool has_note;

    struct tutti_gpu_wait waits[][2]; /* by channel, then received (0) or sent (1) */
};

TAILQ_HEAD(tutti_gpu_connection_list, tutti_gpu_connection);

struct tutti_gpu_peer {
    struct tutti_gpu_connection *_Atomic conns[TUTTI_CONN_KINDS]; /* null until they are needed */
};

struct tutti_gpu_connections {
    struct tutti_gpu_peer *peers; /* by rank */
    struct tutti_gpu_connection_list opening;
    struct tutti_gpu_connection **open; /* for the proxy. The store of the count publishes each new one. */
    atomic_int open_count;
    int shot_count; /* of the open ones that have shot buffers */
    bool has_network;
};

ncclResult_t tutti_gpu_connections_init(struct tutti_gpu *gpu);
void tutti_gpu_connections_free(struct tutti_gpu *gpu);
/* Creates a connection and queues it for opening. This and the next report failures to the communicator's health. */
void tutti_gpu_connection_add(struct tutti_gpu *gpu, int rank, enum tutti_conn_index conn_index);
/* Advances the handshakes of all connections that are opening, without blocking. */
enum tutti_progress tutti_gpu_connections_open(struct tutti_gpu *gpu);

/* ---- For suspending an open connection within a host. The device must be current. ---- */

/* The first has the null stream copy the kernels' cursors to the host, where the second adds them up. */
ncclResult_t tutti_gpu_connection_fetch_cursors(const struct tutti_gpu_connection *conn);
uint64_t tutti_gpu_connection_count_frames(const struct tutti_gpu_connection *conn, bool sends);
/* These two give the connection new ends of the same transport. After a failure, `refusals` has the reason. */
bool tutti_gpu_connection_offer_anew(struct tutti_gpu_connection *conn, struct tutti_gpu_offer *offer);
bool tutti_gpu_connection_attach_anew(struct tutti_gpu_connection *conn, const struct tutti_gpu_offer *offer);
/* Arranges for the kernels' record of the connection to be written, and for the peer's end to be cleared. */
void tutti_gpu_connection_add_setups(struct tutti_gpu_connection *conn);

#endif
