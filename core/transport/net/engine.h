/* An engine owns the network connections of one back end, with their pools. One thread at a time works in it.
 *
 * A buffered send outlives its call, and a peer's note may come while the program computes. So the engine keeps a list
 * of busy streams, which the back end sweeps while it runs. At other times the host's engine has a thread of its own
 * for that, and the GPU's has the proxy. */
#ifndef TUTTI_TRANSPORT_NET_ENGINE_H
#define TUTTI_TRANSPORT_NET_ENGINE_H

#include "core/transport/net/net.h"
#include "core/transport/net/stream.h"

/* These are the pieces of a transfer that have yet to be queued. */
struct tutti_pieces {
    char *data; /* of the next piece; null once it is known that the pieces land in slots */
    size_t left, piece;
    struct tutti_net_memory *memory;
    bool is_placed; /* where the pieces lie has been decided */
    struct tutti_signature signature;
};

/* This is the net transport's state for one connection. */
struct tutti_net {
    struct tutti_transport transport;
    struct tutti_engine *engine;
    TAILQ_ENTRY(tutti_net) node, in_stuck;
    bool is_stuck;
    struct tutti_stream streams[2]; /* eager, then bulk */
    struct tutti_stream *awaited;   /* by the last receive that found nothing */
    struct tutti_envelope last;     /* of the last record */

    struct tutti_net_memory slots; /* of the eager stream */
    char *slot;                    /* a sender's that is being filled */
    size_t offset; /* of the last record in that slot; or of the next in a receiver's oldest, and 0 at its start */
    bool is_last_record;        /* a receiver has read its oldest slot to the end */
    const char *seen;           /* the message that the fast path has found through the bypass; or null */
    struct tutti_stream *shown; /* the receive is viewing this stream's oldest message */

    struct tutti_pool_user pool_user;
    uint64_t through_bulk;                            /* the number of transfers up to and with the last large send */
    struct tutti_pieces current;                      /* of the send in progress */
    struct tutti_pieces expected[TUTTI_STREAM_DEPTH]; /* of the receives that have been announced */
    uint64_t expected_count, expected_done;
};

struct tutti_engine {
    atomic_bool has_work; /* first, for tutti_engine_has_work. It may be read without the lock. */
    struct tutti_peers *peers;
    const struct tutti_topology *topology;
    bool is_for_gpu;
    bool is_sockets;        /* the receiver's kernel buffers, so receives are not posted far ahead */
    bool completes_locally; /* a send needs no trip to complete, so the call waits for that */
    bool can_bypass;        /* that, and the sockets are the built-in ones; see stream.h */

    pthread_mutex_t lock;         /* of what follows, and of all its connections */
    TAILQ_HEAD(, tutti_net) nets; /* they stay until the engine is freed, even if it is closed */
    TAILQ_HEAD(, tutti_stream) busy;
    struct tutti_pool pools[TUTTI_CONN_KINDS][2];
    struct tutti_handle_cache buffers; /* under the registry's lock */
    bool is_closed, is_awake;
    _Atomic uint64_t sleeps; /* that calls have ended. Only the thread that runs calls writes it, without the lock. */
    TAILQ_HEAD(, tutti_net) stuck; /* the receiving connections whose senders may be stuck with pieces */
    atomic_bool has_stuck;

    pthread_mutex_t mail_lock; /* of the rest */
    pthread_cond_t woken;
    TAILQ_HEAD(, tutti_mail) mail;
    atomic_bool has_mail, is_woken;
    atomic_bool is_stopping;
    bool has_thread;
    pthread_t thread;
};

static inline struct tutti_engine *tutti_engine_of(const struct tutti_connection *conn) {
    return conn->peer->peers->engines[conn->engine];
}

static inline uint32_t tutti_common_rails(const struct tutti_connection *conn) {
    const struct tutti_peers *peers = conn->peer->peers;
    return peers->network->rails & peers->oob->peer_infos[conn->peer->rank].nics.all;
}

/* A sender gives up on a receiver that has left, unless a call must still learn that its large send was not taken. */
static inline bool tutti_stream_is_forsaken(const struct tutti_stream *stream) {
    const struct tutti_connection *conn = stream->conn;
    return conn->peer->has_left &&
           (!stream->is_bulk || conn->peer->counts.transfers[conn->conn_index][false] >= conn->net->through_bulk);
}

/* These two are for a look that changes nothing. */
void tutti_engine_lock(struct tutti_engine *engine);
void tutti_engine_unlock(struct tutti_engine *engine);
/* Puts the stream on the busy list if it has work that no transfer will do, and else takes it off. */
void tutti_engine_watch(struct tutti_stream *stream);
/* Adds a receiving stream's wakers. The engine's thread then leaves the stream alone until the sleep has ended, since a
 * socket that it emptied would wake nobody. */
void tutti_engine_sleep_on(struct tutti_stream *stream, struct tutti_wakers *wakers);
/* Any thread may hand the engine a note for one of its connections. */
void tutti_engine_post(struct tutti_connection *conn, struct tutti_note *note);

/* ---- net.c, eager.c and bulk.c. The caller holds the lock. ---- */

/* Returns the connection's state, which it makes at first use. Returns null if the communicator has failed. */
struct tutti_net *tutti_net_get(struct tutti_connection *conn);
void tutti_net_close(struct tutti_net *net);
/* Drives a stream for a transfer that waits on it. */
enum tutti_progress tutti_net_await(struct tutti_net *net, struct tutti_stream *stream);
/* Hands data to a receive, which finishes if that was all. The stream's oldest message stays while it is viewed. */
enum tutti_progress tutti_net_deliver(struct tutti_net *net, struct tutti_stream *stream,
                                      struct tutti_transfer *transfer, const char *data, size_t bytes);

/* Returns how many bytes of data an eager slot takes, and how many it has in all. */
size_t tutti_eager_payload(const struct tutti_engine *engine);
size_t tutti_eager_slot_bytes(const struct tutti_engine *engine);
/* Writes a record of up to `bytes`, for a transfer of `size`. Returns how many it took, or -1 if there is no room. */
ssize_t tutti_eager_write(struct tutti_net *net, const struct tutti_envelope *envelope, size_t size, const char *data,
                          size_t bytes);
/* Sends a whole transfer as one message through the bypass. Returns false if it cannot take that. */
bool tutti_eager_bypass(struct tutti_net *net, const struct tutti_envelope *envelope, const char *data, size_t size);
/* Queues the slot that is being filled, if there is one. */
void tutti_eager_flush(struct tutti_net *net);
/* Checks the next record, which has arrived, against the transfer, of which *bytes are to come in records. Returns its
 * data and sets *bytes to their number, or returns null after a failure. */
const char *tutti_eager_read(struct tutti_net *net, struct tutti_transfer *transfer, size_t *bytes);
/* These two do that in steps, for a transfer of one record. The first returns null where reading would fail. */
const char *tutti_eager_peek(struct tutti_net *net, const struct tutti_signature *signature, size_t size);
const char *tutti_eager_take(struct tutti_net *net);
/* These two read such a transfer through the bypass, if it is a message by itself. */
enum tutti_socket_sight tutti_eager_peek_bypass(struct tutti_net *net, const struct tutti_signature *signature,
                                                size_t size, const char **data);
void tutti_eager_skip(struct tutti_net *net);
/* Lets go of the record that was read, and keeps receives posted. */
void tutti_eager_refill(struct tutti_net *net);

size_t tutti_bulk_slot_bytes(const struct tutti_engine *engine, uint32_t conn_index);
/* Queues at most one piece. With the last, it sets the transfer's `ticket`. */
enum tutti_progress tutti_bulk_send(struct tutti_net *net, struct tutti_transfer *transfer);
bool tutti_bulk_expect(struct tutti_net *net, struct tutti_transfer *transfer);
/* Queues and posts receives for the expected transfers. Returns false if memory ran out. */
bool tutti_bulk_refill(struct tutti_net *net);
enum tutti_progress tutti_bulk_receive(struct tutti_net *net, struct tutti_transfer *transfer);

#endif
