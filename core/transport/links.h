/* A rank's channels: one per peer, lane and direction, each opened when it is first used.
 *
 * The sender offers shared memory where it can. The receiver's watcher takes that or else has the connector listen, so
 * opening never waits for the receiver's program. Apart from that, channels belong to the thread that runs calls, or
 * once they are open, those of the GPU's lanes to its proxy. */
#ifndef TUTTI_TRANSPORT_LINKS_H
#define TUTTI_TRANSPORT_LINKS_H

#include "core/bootstrap/mesh.h"
#include "core/transport/inbox.h"
#include "core/transport/journal.h"
#include "core/transport/net_path.h"
#include "core/transport/network.h"

struct tutti_channel {
    struct tutti_path *path;            /* null until it is open */
    _Atomic uint64_t finished;          /* transfers */
    _Atomic uint64_t moves, idle_polls; /* tries to advance one, by their outcome */
    struct tutti_peer *peer;
    uint32_t lane; /* an enum tutti_lane, or from tutti_gpu_lane */
    bool sends;
    bool announced;                      /* the peer has been told that this end is in use */
    struct tutti_path *offer;            /* a sender's shared memory, until the answer; or a path that is spent */
    struct tutti_operation *last_queued; /* for the runner */
    uint32_t sent_ahead;                 /* transfers that rode with an earlier one */
    uint32_t messages;                   /* numbered so far */
    struct {
        int64_t since;
        unsigned polls;
    } drought; /* how long nothing has come from a peer that has died */

    /* From the watcher or the connector. The release store of `answered` publishes the rest. */
    atomic_bool answered;
    bool networked;
    struct tutti_path *arrival; /* a receiver's shared memory */
    struct tutti_rails rails;
    char *problem; /* why a sender has none */

    atomic_bool noted; /* the watcher has had the peer's note */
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
    struct tutti_channel channels[TUTTI_ALL_LANES][2];  /* receiving, then sending */
    struct tutti_port *_Atomic ports[TUTTI_LANE_COUNT]; /* the GPU side's */
    struct tutti_links *links;
    int rank;
    atomic_bool has_left; /* its release store publishes the next two */
    enum tutti_departure departure;
    struct tutti_tally tally; /* of a dead rank: it received nothing, and may have sent anything */
    struct {
        uint64_t claimed;              /* entries of the journal */
        int64_t asked_at, answered_at; /* the first is 0 once there is an answer */
        struct tutti_blames blames;
    } audit; /* the watcher's own */
    struct {
        uint64_t moves, idle_polls; /* of all channels */
        bool is_awaited, is_asked;
        int64_t answered_at;
        struct tutti_receive_check {
            uint64_t moves, idle_polls, senders_polls;
            bool is_stuck;
            int64_t overdue_since;
        } lanes[TUTTI_ALL_LANES];
    } check; /* likewise */
};

struct tutti_links {
    struct tutti_mesh *mesh;
    const struct tutti_settings *settings;
    struct tutti_network *network;
    struct tutti_registry *registry;
    struct tutti_inbox inbox;
    _Atomic(struct tutti_peer *) *peers; /* by rank; null until needed */
    atomic_int first_dead;               /* the rank whose death was heard of first, or TUTTI_NO_RANK */
    int neighbours;
    int gpu_device_count, gpu_devices[TUTTI_MAX_NET_DEVICES]; /* the network devices nearest to the GPU */
    struct tutti_connector *connector;
    struct tutti_journal journal;
};

/* Set the first four members first. Completes the card. */
ncclResult_t tutti_links_open(struct tutti_links *links, struct tutti_card *card);
/* After a failure, for the thread that runs calls: it ends every use of the program's buffers. */
void tutti_links_abandon(struct tutti_links *links);
/* Once the watcher has stopped. */
void tutti_links_close(struct tutti_links *links);

/* For any thread. Null if memory ran out, which fails the communicator. */
struct tutti_peer *tutti_links_add_peer(struct tutti_links *links, int rank);

static inline struct tutti_peer *tutti_links_peer(struct tutti_links *links, int rank) {
    struct tutti_peer *peer = atomic_load_explicit(&links->peers[rank], memory_order_acquire);
    return peer ? peer : tutti_links_add_peer(links, rank);
}

/* Tells the watcher of a wait that has become long; or with null, that it is over. */
void tutti_links_set_waits(struct tutti_links *links, enum tutti_waiter waiter, const struct tutti_waits *waits);
/* When something breaks because a peer failed, the reason is on its way over the control connections. This gives that
 * a moment to arrive. */
void tutti_links_await_cause(struct tutti_links *links, int rank);

/* For the watcher and the connector. */
void tutti_channel_answer(struct tutti_channel *channel);
struct tutti_tally tutti_links_tally(const struct tutti_links *links, int rank);
/* A null tally is for a rank that has died. */
void tutti_links_note_departure(struct tutti_links *links, int rank, const struct tutti_tally *tally);

#endif
