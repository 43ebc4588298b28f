/* A rank's connections: one per peer, connection index and direction, each opened when it is first used.
 *
 * The sender offers shared memory where it can. The receiver's control thread takes that or else has the connector
 * listen, so opening never waits for the receiver's program. Apart from that, connections belong to the thread that
 * runs calls, or once they are open, those of the GPU's connection indices to its proxy. */
#ifndef TUTTI_TRANSPORT_PEERS_H
#define TUTTI_TRANSPORT_PEERS_H

#include "core/bootstrap/oob.h"
#include "core/transport/call_log.h"
#include "core/transport/fd_socket.h"
#include "core/transport/net/net.h"
#include "core/transport/plugin/network.h"

struct tutti_connection {
    struct tutti_transport *transport;  /* null until it is open */
    _Atomic uint64_t finished;          /* transfers */
    _Atomic uint64_t moves, idle_polls; /* tries to advance one, by their outcome */
    struct tutti_peer *peer;
    uint32_t conn_index; /* an enum tutti_conn_index, or from tutti_gpu_conn_index */
    bool sends;
    bool announced;                      /* the peer has been told that this end is in use */
    struct tutti_transport *offer;       /* a sender's shared memory, until the answer; or a transport that is spent */
    struct tutti_operation *last_queued; /* for the runner */
    uint32_t sent_ahead;                 /* transfers that rode with an earlier one */
    uint32_t messages;                   /* numbered so far */
    struct {
        int64_t since;
        unsigned polls;
    } silence; /* how long nothing has come from a peer that has died */

    /* From the control thread or the connector. The release store of `answered` publishes the rest. */
    atomic_bool answered;
    bool networked;
    struct tutti_transport *arrival; /* a receiver's shared memory */
    struct tutti_net_comms net_comms;
    char *problem; /* why a sender has none */

    atomic_bool noted; /* the control thread has had the peer's note */
};

/* A rank that others wait for, and that is not waiting itself. */
struct tutti_blame {
    struct tutti_signature last_call; /* numbered 0 if there was none */
    int32_t rank;
    uint32_t hops : 31, silent : 1;
};

enum { TUTTI_MAX_BLAMES = 4 };
struct tutti_blames {
    uint64_t count;
    struct tutti_blame list[TUTTI_MAX_BLAMES];
};

struct tutti_peer {
    struct tutti_connection conns[TUTTI_CONNS_PER_PEER][2];           /* receiving, then sending */
    struct tutti_gpu_connection *_Atomic gpu_conns[TUTTI_CONN_KINDS]; /* the GPU side's */
    struct tutti_peers *peers;
    int rank;
    atomic_bool has_left; /* its release store publishes the next two */
    enum tutti_departure departure;
    struct tutti_transfer_counts counts; /* of a dead rank: it received nothing, and may have sent anything */
    struct {
        uint64_t claimed;              /* entries of the call log */
        int64_t asked_at, answered_at; /* the first is 0 once there is an answer */
        struct tutti_blames blames;
    } audit; /* the control thread's own */
    struct {
        uint64_t moves, idle_polls; /* of all connections */
        bool is_awaited, is_asked;
        int64_t answered_at;
        struct tutti_receive_check {
            uint64_t moves, idle_polls, senders_polls;
            bool is_stuck;
            int64_t overdue_since;
        } by_index[TUTTI_CONNS_PER_PEER];
    } check; /* likewise */
};

struct tutti_peers {
    struct tutti_oob *oob;
    const struct tutti_settings *settings;
    struct tutti_network *network;
    struct tutti_registry *registry;
    struct tutti_fd_socket fd_socket;
    _Atomic(struct tutti_peer *) *by_rank; /* by rank; null until needed */
    atomic_int first_dead;                 /* the rank whose death was heard of first, or TUTTI_NO_RANK */
    int neighbours;
    int gpu_device_count, gpu_devices[TUTTI_MAX_NET_DEVICES]; /* the network devices nearest to the GPU */
    struct tutti_connector *connector;
    struct tutti_call_log call_log;
};

/* Set the first four members first. Completes the peer info. */
ncclResult_t tutti_peers_open(struct tutti_peers *peers, struct tutti_peer_info *info);
/* After a failure, for the thread that runs calls: it ends every use of the program's buffers. */
void tutti_peers_abandon(struct tutti_peers *peers);
/* Once the control thread has stopped. */
void tutti_peers_close(struct tutti_peers *peers);

/* For any thread. Null if memory ran out, which fails the communicator. */
struct tutti_peer *tutti_peers_add(struct tutti_peers *peers, int rank);

static inline struct tutti_peer *tutti_peers_get(struct tutti_peers *peers, int rank) {
    struct tutti_peer *peer = atomic_load_explicit(&peers->by_rank[rank], memory_order_acquire);
    return peer ? peer : tutti_peers_add(peers, rank);
}

/* Tells the control thread of a wait that has become long; or with null, that it is over. */
void tutti_peers_set_waits(struct tutti_peers *peers, enum tutti_waiter waiter, const struct tutti_waits *waits);
/* When something breaks because a peer failed, the reason is on its way over the control connections. This gives that
 * a moment to arrive. */
void tutti_peers_await_cause(struct tutti_peers *peers, int rank);

/* For the control thread and the connector. */
void tutti_connection_answer(struct tutti_connection *conn);
struct tutti_transfer_counts tutti_peers_count_transfers(const struct tutti_peers *peers, int rank);
/* A null transfer counts is for a rank that has died. */
void tutti_peers_note_departure(struct tutti_peers *peers, int rank, const struct tutti_transfer_counts *counts);

#endif
