/* A relay moves the pieces of a job between the kernel and the network, in their order. One relay has all the job's
 * collectives, and each queue of messages has its own, so that messages match in any order. Only the proxy calls these
 * functions, and a failure goes to the communicator's health. */
#ifndef TUTTI_GPU_RELAY_H
#define TUTTI_GPU_RELAY_H

#include "core/gpu/job.h"

struct tutti_piece {
    const struct tutti_flow *flow;
    struct tutti_transfer transfer;
    /* A send is handed to the kernel and then to the network, and a receive the other way round. */
    enum {
        TUTTI_PIECE_NEW,
        TUTTI_PIECE_IN_KERNEL,
        TUTTI_PIECE_IN_NETWORK,
        TUTTI_PIECE_ARRIVED,
        TUTTI_PIECE_DONE
    } state;
    tutti_gpu_address address;
    uint32_t handoff, first_channel, channel_count;
    size_t *user;                  /* what it counts in, of the ring or the pool that it lies in; or null */
    size_t space;                  /* that it adds there */
    struct tutti_net_memory *slab; /* if it has a slot */
};

/* The counters number the pieces. Those from `oldest` to `admitted` have their memory, and those before `claimed` have
 * their handoffs too. */
struct tutti_relay {
    TAILQ_ENTRY(tutti_relay) node;
    struct tutti_gpu *gpu;
    const struct tutti_job *job;
    uint64_t launch;                   /* counts the times that jobs have run, from 1 */
    const struct tutti_run *run, *end; /* the next piece's, and the one after the relay's last */
    struct tutti_piece *pieces;
    size_t capacity, oldest, claimed, admitted;
    size_t unfinished; /* pieces that the network has yet to send or to deliver */
    /* The next piece is at this flow, of the round that starts at `round`. A message's is at `offset`. */
    uint32_t pass, round, flow, channel;
    size_t offset;
    bool is_placed; /* the next piece has its memory, and waits to be announced */
    size_t ring_ends[2][2], ring_used[2][2];
    size_t slots, small_pieces;
    uint64_t busy[]; /* for each handoff, a bit for each channel that has a piece there */
};

/* Returns null if memory ran out. The caller frees the relay. */
struct tutti_relay *tutti_relay_create(struct tutti_gpu *gpu, const struct tutti_job *job, uint64_t launch,
                                       const struct tutti_run *first, size_t run_count);

/* Returns whether anything moved. */
bool tutti_relay_advance(struct tutti_relay *relay, int64_t now);
/* Advances a transfer on a connection, and keeps the time for which it has waited. */
enum tutti_progress tutti_relay_poll(struct tutti_gpu_network *network, struct tutti_transfer *transfer, int64_t now);
/* Posts a receive for one more piece of a sender that is stuck, if there is room. Returns whether it did. */
bool tutti_relay_receive_early(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn);

static inline bool tutti_relay_has_network_work(const struct tutti_relay *relay) {
    return relay->run < relay->end || relay->unfinished;
}

static inline bool tutti_relay_is_over(const struct tutti_relay *relay) {
    return relay->run == relay->end && relay->oldest == relay->admitted;
}

#endif
