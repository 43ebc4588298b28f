/* A GPU connection carries either collectives or messages between the kernels of two ranks. Unlike a host connection,
 * it covers both directions. It has a channel for each block, and belongs to the rank's struct tutti_gpu.
 *
 * Both ranks open it in the first call that needs it. They try the transports in order: GPU P2P, shared host memory,
 * and the network. In the handshake of transport/setup.h, each rank offers the memory that the other will write. */
#ifndef TUTTI_GPU_CONNECTION_H
#define TUTTI_GPU_CONNECTION_H

#include "core/bootstrap/peer_info.h"
#include "core/gpu/resources.h"
#include "core/transport/peers.h"

struct tutti_gpu;

enum tutti_gpu_transport { TUTTI_GPU_P2P, TUTTI_GPU_SHM, TUTTI_GPU_NET };

/* Over the network there are at most this many channels, and each has a pair of connections of its own. */
enum { TUTTI_NET_CHANNELS = 8, TUTTI_NET_MESSAGE_CHANNELS = 2 };
_Static_assert(TUTTI_CONN_KINDS + TUTTI_NET_CHANNELS + TUTTI_NET_MESSAGE_CHANNELS == TUTTI_CONNS_PER_PEER,
               "one index each");

/* This control message (proxy.h) describes a frame that the network has not sent, since its receive is not posted. */
struct tutti_stall {
    uint64_t number;
    uint32_t channel;
    uint16_t conn_index, has_no_room; /* the second marks the receiver's reply */
    struct tutti_frame_head {
        struct tutti_envelope envelope;
        uint64_t size;
    } frames[TUTTI_GPU_SLOTS]; /* that frame and those before it, by slot */
};

/* The proxy's state for one direction of a channel. */
struct tutti_relay {
    struct tutti_connection *net_conn;
    struct tutti_transfer transfer;
    bool busy;
    uint64_t frames;
    int64_t stalls_at;               /* of a send: when to tell the receiver of it; 0 until it has been idle */
    struct tutti_stall stall;        /* of a receive: the sender's last message, under stall_lock */
    _Atomic uint64_t stalled_frames; /* one more than the number in that message */
    _Atomic uint64_t refused_frames; /* one more than the number of the last frame that found no room */
    /* These track the kernel's current wait on this channel, for reports.c. */
    struct tutti_signature awaited_call;
    uint64_t awaited_frame, polls_at_goodbye;
    int64_t waiting_since;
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

struct tutti_gpu_connection {
    struct tutti_gpu *gpu;
    struct tutti_peer *peer;
    enum tutti_conn_index conn_index;

    /* The thread that runs calls writes these. All but `node` and `queues` are fixed once the connection is open. */
    TAILQ_ENTRY(tutti_gpu_connection)
    node; /* among those that are opening; later, among those with messages to encode */
    bool open, has_offered, zero_copy;
    enum tutti_gpu_transport transport;
    unsigned tried;                   /* a bit for each transport */
    struct tutti_gpu_offer peers_p2p; /* the peer's offer of GPU memory */
    struct tutti_refusal refusals[TUTTI_GPU_NET];
    uint32_t channels;
    struct tutti_gpu_memory *own, *other; /* over the network: the channels of both ends, and their data */
    struct tutti_gpu_connection_info record;
    tutti_gpu_address info; /* where the kernel has its copy of the record */
    struct tutti_gpu_watch *watches;
    struct tutti_queue {
        uint32_t count, channels, first, filled;
    } queues[2]; /* of the messages that are being encoded */

    struct tutti_relay relays[][2]; /* by channel, then received (0) or sent (1) */
};

TAILQ_HEAD(tutti_gpu_connection_list, tutti_gpu_connection);

struct tutti_gpu_peer {
    struct tutti_handle_cache imports; /* of exports.c. It is first, so that a handle leads to its peer. */
    struct tutti_gpu *gpu;
    struct tutti_gpu_connection *_Atomic conns[TUTTI_CONN_KINDS]; /* null until they are needed */
};

struct tutti_gpu_connections {
    struct tutti_gpu_peer *peers; /* by rank */
    struct tutti_gpu_connection_list opening;
    struct tutti_gpu_connection **open; /* for the proxy. The store of the count publishes each new one. */
    atomic_int open_count;
    bool has_proxied_collectives;
    pthread_mutex_t stall_lock;
};

ncclResult_t tutti_gpu_connections_init(struct tutti_gpu *gpu);
void tutti_gpu_connections_free(struct tutti_gpu *gpu);
/* Creates a connection and queues it for opening. This and the next report failures to the communicator's health. */
void tutti_gpu_connection_add(struct tutti_gpu *gpu, int rank, enum tutti_conn_index conn_index);
/* Advances the handshakes of all connections that are opening, without blocking. */
enum tutti_progress tutti_gpu_connections_open(struct tutti_gpu *gpu);

static inline size_t tutti_gpu_connection_data_bytes(const struct tutti_gpu_connection *conn) {
    return (size_t)conn->channels * TUTTI_GPU_SLOTS * conn->record.slot_bytes;
}

/* Over the network, the channels that the kernel reads precede those that it writes. Their data has the same order. */
static inline struct tutti_gpu_channel *tutti_gpu_connection_channel(const struct tutti_gpu_connection *conn,
                                                                     bool written, uint32_t channel) {
    return (struct tutti_gpu_channel *)conn->own->pointer + (written ? conn->channels : 0) + channel;
}

static inline char *tutti_gpu_connection_data(const struct tutti_gpu_connection *conn, bool written, uint32_t channel) {
    return (char *)conn->other->pointer +
           (size_t)((written ? conn->channels : 0) + channel) * TUTTI_GPU_SLOTS * conn->record.slot_bytes;
}

#endif
