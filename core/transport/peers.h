/* A communicator's peers, and its connections with them. A connection carries transfers in one direction to or from one
 * peer. There is one for each peer, direction and connection index, and it opens at its first use (setup.h).
 *
 * An open connection belongs to one thread: the thread that runs calls, or the one that a back end has given it to. */
#ifndef TUTTI_TRANSPORT_PEERS_H
#define TUTTI_TRANSPORT_PEERS_H

#include "core/bootstrap/control.h"
#include "core/mem/fd_socket.h"
#include "core/mem/registry.h"
#include "core/topo/topology.h"
#include "core/transport/plugin/network.h"
#include "core/transport/shm/shm.h"

/* The connection index is NCCL's connIndex. Collectives and point-to-point messages have a connection each, so they
 * never queue behind each other. The GPU has the same two from TUTTI_CONN_KINDS on, which always use the network.
 * One-sided calls have the next, and host messages with a tag other than 0 the last. To the network, an odd index is
 * for messages. */
enum tutti_conn_index {
    TUTTI_COLLECTIVE_CONN,
    TUTTI_SEND_RECV_CONN,
    TUTTI_CONN_KINDS,
    TUTTI_RMA_CONN = 2 * TUTTI_CONN_KINDS,
    TUTTI_TAGGED_CONN,
    TUTTI_CONNS_PER_PEER
};
enum tutti_engine_number { TUTTI_HOST_ENGINE, TUTTI_GPU_ENGINE, TUTTI_RMA_ENGINE, TUTTI_ENGINES };

/* The transports, in the order in which a sender tries them. The network is the last resort, and needs no handshake.
 * The GPU back end brings two more handshakes. */
enum tutti_via { TUTTI_VIA_SHM, TUTTI_VIA_NET, TUTTI_VIA_BACKEND, TUTTI_HANDSHAKES = TUTTI_VIA_BACKEND + 2 };
enum tutti_outcome { TUTTI_PENDING, TUTTI_ACCEPTED, TUTTI_REFUSED };

struct tutti_handshake {
    _Atomic(struct tutti_setup *) incoming; /* the peer's offer or answer, until it is taken */
    enum tutti_outcome outcome;
    bool has_offered; /* of a sender */
    bool has_heard;   /* for the control thread */
};

struct tutti_connection {
    struct tutti_transport *transport;  /* null until the connection is open */
    _Atomic uint64_t finished;          /* transfers */
    _Atomic uint64_t moves, idle_polls; /* tries to advance a transfer, by their outcome */
    struct tutti_peer *peer;
    uint32_t conn_index;
    bool sends;
    uint8_t via;         /* enum tutti_via */
    uint8_t engine;      /* enum tutti_engine_number */
    uint32_t sent_ahead; /* transfers that were coalesced into an earlier one's message */
    uint32_t messages;   /* point-to-point messages that have been numbered */
    struct {
        int64_t since;
        unsigned polls;
    } silence; /* how long nothing has come from a peer that has died */

    /* The rest is for the set-up. The release store of is_ready publishes `via` and `prepared`. */
    atomic_bool is_ready;
    struct tutti_transport *prepared; /* a transport that is not in use yet */
    struct tutti_net *net;            /* under its engine's lock. It may be there before the connection is open. */
    _Atomic uint32_t attempts[2];     /* at lanes for each of the net transport's streams */
    atomic_bool is_connecting;        /* the last wait was for a stream that has no lanes yet */
    atomic_bool has_heard;            /* the peer has sent an offer or an answer */
    bool has_greeted;                 /* a receiver has made sure of a control connection */
    struct tutti_handshake handshakes[TUTTI_HANDSHAKES];
};

static inline bool tutti_connection_is_gpus(const struct tutti_connection *conn) {
    return conn->engine == TUTTI_GPU_ENGINE;
}

/* A departure says how a rank has left. A rank that sends no goodbye counts as dead. */
enum tutti_departure { TUTTI_STAYS, TUTTI_DESTROYED, TUTTI_ABORTED, TUTTI_DIED };

/* A goodbye message counts the transfers that the leaving rank has finished with one peer. */
struct tutti_transfer_counts {
    uint64_t transfers[TUTTI_CONNS_PER_PEER][2]; /* received, then sent */
    uint64_t aborts;
};

enum {
    TUTTI_SETUP = TUTTI_MESSAGES_PER_LAYER, /* struct tutti_setup */
    TUTTI_GOODBYE,                          /* struct tutti_transfer_counts */
    TUTTI_NOTE,                             /* struct tutti_note */
    TUTTI_PUTS_FOLLOW,                      /* empty; the sender is about to use its TUTTI_RMA_CONN */
    TUTTI_CREDIT,                           /* uint64_t; more room (credit.h) */
    TUTTI_CREDIT_INQUIRY,                   /* empty */
    TUTTI_CREDIT_ANSWER,                    /* uint64_t; tutti_peer.freed */
};

struct tutti_peer {
    struct tutti_connection conns[TUTTI_CONNS_PER_PEER][2]; /* receiving, then sending */
    struct tutti_peers *peers;
    int rank;
    atomic_bool has_left; /* its release store publishes the next two */
    enum tutti_departure departure;
    struct tutti_transfer_counts counts; /* a dead rank counts as having received nothing, and sent everything */
    /* It has left, and all its control messages have been read. Its goodbye alone does not show that, since two ranks
     * that dial each other at once have two control connections. */
    atomic_bool has_hung_up;
    TAILQ_ENTRY(tutti_peer) in_leaving;

    /* These are for credit.h. */
    _Atomic uint64_t credit;                   /* all the room that the peer has given back unasked */
    _Atomic uint64_t answered_credit, answers; /* its last answer, which the store to the count publishes */
    _Atomic uint64_t freed;                    /* all the room that this rank has freed for the peer */
};

struct tutti_peers {
    struct tutti_oob *oob;
    const struct tutti_settings *settings;
    struct tutti_network *network;
    struct tutti_registry *registry;
    const struct tutti_hosts *hosts;

    struct tutti_fd_socket fd_socket;
    _Atomic(struct tutti_peer *) *by_rank; /* an entry is null until it is needed */
    atomic_int first_dead;                 /* the rank whose death was heard of first, or TUTTI_NO_RANK */
    TAILQ_HEAD(, tutti_peer) leaving;      /* for the control thread: those that have left, but have not hung up */
    struct tutti_shm_common shm;
    struct tutti_connector *connector;
    struct tutti_engine *engines[TUTTI_ENGINES]; /* the GPU's may be null */
    _Atomic uint32_t failed_rails;               /* those that this rank has warned of */
    /* Fails the communicator for data that came with another signature than was expected. */
    void (*report_mismatch)(struct tutti_peers *peers, int rank, const struct tutti_signature *own,
                            const struct tutti_signature *heard);
};

/* This service of the control thread handles set-ups and goodbyes. Its owner is a struct tutti_peers. */
extern const struct tutti_service tutti_peers_service;

/* The caller has set the first five members. This puts the descriptor socket's name and the network devices into the
 * peer info. The topologies, which are the host's and the GPU's or null, are built later. */
ncclResult_t tutti_peers_open(struct tutti_peers *peers, const struct tutti_topology *const topologies[2],
                              struct tutti_peer_info *info);
/* Waits until the buffered sends have arrived. If they have not by the deadline, or a network fails, this fails the
 * communicator and returns false. A failure on another rank only ends the wait. */
bool tutti_peers_drain(struct tutti_peers *peers, int64_t deadline);
/* After a failure, the owner of an engine's connections uses this to end their use of the program's buffers. */
void tutti_peers_abandon(struct tutti_peers *peers, enum tutti_engine_number number);
/* Between calls, the thread that runs them uses this to give back the host connections' idle memory. */
void tutti_peers_trim(struct tutti_peers *peers);
/* Call it once the control thread has stopped. */
void tutti_peers_close(struct tutti_peers *peers);

/* Any thread may call these two. They return null if memory ran out, which fails the communicator. */
struct tutti_peer *tutti_peers_add(struct tutti_peers *peers, int rank);

static inline struct tutti_peer *tutti_peers_get(struct tutti_peers *peers, int rank) {
    struct tutti_peer *peer = atomic_load_explicit(&peers->by_rank[rank], memory_order_acquire);
    return peer ? peer : tutti_peers_add(peers, rank);
}

/* When a connection breaks because a peer failed, the control thread soon hears why. This waits a moment for that. */
void tutti_peers_await_cause(struct tutti_peers *peers, int rank);
/* The control thread records with this that a rank has left. `counts` is null for a rank that has died. */
void tutti_peers_note_departure(struct tutti_peers *peers, int rank, const struct tutti_transfer_counts *counts);

/* The text reads "RANK aborted its communicator". It also names an earlier death, which may be the cause. */
struct tutti_departure_text {
    char text[320];
};
struct tutti_departure_text tutti_departure_describe(const struct tutti_peers *peers, int rank,
                                                     enum tutti_departure how);
/* These fail the communicator. `call` may be null. The second is for a peer whose `has_left` is set. */
__attribute__((cold)) void tutti_departure_fail(const struct tutti_peers *peers, int rank, enum tutti_departure how,
                                                const struct tutti_signature *call);
__attribute__((cold)) void tutti_peer_fail_for_leaving(const struct tutti_peer *peer,
                                                       const struct tutti_signature *call);

#endif
