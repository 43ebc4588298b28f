/* A connection is a rank's end of the kernels' link with one peer, on one connection index, both ways.
 *
 * Both ranks open it in the first call that needs it. They try the ways in order: each offers the memory that the other
 * will write, and then says whether it could map the other's. */
#ifndef TUTTI_GPU_CONNECTION_H
#define TUTTI_GPU_CONNECTION_H

#include "core/gpu/gpu.h"

enum tutti_gpu_transport { TUTTI_GPU_P2P, TUTTI_GPU_SHM, TUTTI_GPU_NET };

/* A frame that the network has not taken, since its receive has not begun. */
struct tutti_stall {
    uint64_t number, channel;
    struct tutti_frame_head {
        struct tutti_envelope envelope;
        uint64_t size;
    } frames[TUTTI_GPU_SLOTS]; /* it and those before it, by slot */
};

struct tutti_gpu_connection_note {
    uint32_t conn_index, step; /* an offer and then a verdict, for each way before the network; or one of a stall */
    uint16_t yes, p2p_disable;
    uint32_t coherent_bus;
    uint64_t identity;  /* of its GPU */
    uint64_t key;       /* to write into the memory on offer, once it has been cleared */
    uint64_t memory_id; /* for a rank of the same process */
    uint64_t resources; /* their name; it and the handle are for another process */
    hipIpcMemHandle_t handle;
    struct tutti_refusal refusal;
    struct tutti_stall stall;
};
enum {
    TUTTI_GPU_CONNECTION_STEPS = 2 * TUTTI_GPU_NET,
    TUTTI_GPU_CONNECTION_STALL = TUTTI_GPU_CONNECTION_STEPS,
    TUTTI_GPU_CONNECTION_NO_ROOM
};

/* The proxy's hold on one direction of a channel. */
struct tutti_relay {
    struct tutti_connection *net_conn;
    struct tutti_transfer transfer;
    bool busy;
    uint64_t frames;
    int64_t stalls_at;        /* of a send: when to tell the receiver of it; 0 until it has been idle */
    struct tutti_stall stall; /* of a receive: the sender's last, under the GPU's lock */
    _Atomic uint64_t stalled_frames,
        refused_frames; /* one more than its number; and than the last that found no room */
    /* Of the kernel's wait there. */
    struct tutti_signature awaited_call;
    uint64_t awaited_frame, polls_at_goodbye;
    int64_t waiting_since;
};

struct tutti_gpu_connection {
    struct tutti_gpu_connection *next, *next_opening, *next_opened, *next_queued;
    struct tutti_peer *peer;
    enum tutti_conn_index conn_index;
    struct tutti_gpu_connection_note notes[TUTTI_GPU_CONNECTION_STEPS];
    atomic_uint heard; /* a bit per note, whose release store publishes it */

    /* For the thread that runs calls, and fixed once it is open. */
    bool requested, open;
    unsigned told; /* a bit per note */
    enum tutti_gpu_transport transport;
    bool attached, zero_copy;
    struct tutti_refusal refusals[TUTTI_GPU_NET]; /* this end's */
    uint32_t channels;
    struct tutti_gpu_memory *own, *other; /* on the network: the channels of both ends, and their data */
    tutti_gpu_address info;
    struct tutti_gpu_watch *watches;
    struct tutti_gpu_connection_info record;
    struct tutti_queue {
        uint32_t count, channels, first, filled;
    } queues[2]; /* of the messages being translated */

    struct tutti_relay relays[][2]; /* by channel, then received (0) or sent (1) */
};

/* Null if memory ran out, which fails the communicator. */
struct tutti_gpu_connection *tutti_gpu_connection_find(struct tutti_gpu *gpu, int rank,
                                                       enum tutti_conn_index conn_index);
bool tutti_gpu_connection_on_note(struct tutti_gpu *gpu, int from, const struct tutti_gpu_connection_note *note);
/* Fails the communicator if the peer has left. A short send would fit the slots, and seem to succeed. */
void tutti_gpu_connection_require_peer(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn);

/* For a visit, until it is open. Failures go to the communicator's health. */
enum tutti_progress tutti_gpu_connection_advance(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn);

static inline bool tutti_in_same_process(const struct tutti_oob *oob, int rank) {
    return oob->peer_infos[rank].machine == oob->peer_infos[oob->rank].machine &&
           oob->peer_infos[rank].process == oob->peer_infos[oob->rank].process;
}

static inline size_t tutti_gpu_connection_data_bytes(const struct tutti_gpu *gpu,
                                                     const struct tutti_gpu_connection *conn) {
    return (size_t)conn->channels * TUTTI_GPU_SLOTS * gpu->slot_bytes;
}

/* On the network, the channels that the kernel reads and then those that it writes; and the same for the data. */
static inline struct tutti_gpu_channel *tutti_gpu_connection_channel(const struct tutti_gpu_connection *conn,
                                                                     bool written, uint32_t channel) {
    return (struct tutti_gpu_channel *)conn->own->pointer + (written ? conn->channels : 0) + channel;
}

static inline char *tutti_gpu_connection_data(const struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn,
                                              bool written, uint32_t channel) {
    return (char *)conn->other->pointer + (written ? tutti_gpu_connection_data_bytes(gpu, conn) : 0) +
           (size_t)channel * TUTTI_GPU_SLOTS * gpu->slot_bytes;
}

#endif
