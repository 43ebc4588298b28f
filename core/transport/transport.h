/* The data interface that the shm and net transports implement. An open connection owns one struct tutti_transport,
 * which carries its transfers one after the other. The caller owns each transfer, and polls it until it is finished. */
#ifndef TUTTI_TRANSPORT_TRANSPORT_H
#define TUTTI_TRANSPORT_TRANSPORT_H

#include "core/transport/signature.h"
#include "core/util/sleep.h"
#include "core/util/workers.h"
#include "kernels/cpu/copy.h"

/* The load says what copying its data would cost a sender. The shm transport uses it to choose CMA or staging. */
enum tutti_sender_load {
    TUTTI_SENDER_FREE,       /* nothing: it has no other transfer */
    TUTTI_SENDER_BUSY,       /* it has data to receive as well */
    TUTTI_SENDER_OVERLOADED, /* it exchanges with several peers, or shares its CPU */
    TUTTI_SENDER_BOTTLENECK, /* it has a CPU of its own, and only sends, to several peers */
};

/* A transfer is one message of any size. An empty one still carries its envelope. It starts as zeros. */
struct tutti_transfer {
    struct tutti_connection *conn;
    /* A receive names the signature that it expects, and is given the scalar. */
    struct tutti_envelope envelope;
    /* A receive without data is shown each piece in `view`, to be taken with tutti_transfer_consume. A piece is a
     * whole number of elements, and the transfer must not be advanced while some of it is left. */
    char *data;
    size_t size;
    size_t done; /* bytes that a send no longer needs, or that a receive has delivered */
    const char *view;
    size_t viewed;
    enum tutti_sender_load load;
    bool must_copy; /* a send whose data is overwritten as `done` grows */
    bool reduced;   /* a send whose receiver reduces it */
    bool idle;      /* a send whose rank has nothing else to do */
    bool uncached;  /* a receive whose data is to be written past the caches */
    bool probes;    /* a receive that only finds out whether anything has come (tutti_transfer_listen) */
    bool finished;

    /* These matter only over shared memory. */
    bool is_fresh;   /* a send to one reader, of data that this call has written and that will stay in the caches */
    bool fans_out;   /* a send whose data goes to other peers too (shm/fan_out.h) */
    bool is_held_up; /* such a send that waits for another of its readers */
    bool is_timed;   /* a receive whose caller adds the time that it spends on `view` to `time_taken` */
    int64_t time_taken;
    struct tutti_workers *workers; /* that may help a receive; or null */

    /* These matter only over the network. There, `reduced` must be set at both ends. */
    bool
        is_slice; /* it is one piece, of a pipelined plan or a GPU. Its receive must be announced (tutti_net_expect). */
    bool detaches; /* a send that ends once it is queued. Unless it must be copied, its data stays until it settles. */
    bool settles;  /* no transfer, but a wait for the detached sends: up to `ticket`, or all of them if that is 0 */
    bool needs_header; /* at both ends: its signature may be that of the last call, which a graph repeats */
    bool more;         /* a send that waits for the connection's next one, so that the two can share a message */
    struct tutti_net_memory *memory;      /* that holds a GPU's slice, which the network then uses in place */
    const struct tutti_transfer *after;   /* for the caller: the connection's previous transfer, which must end first */
    uint64_t ticket;                      /* the transport sets it for a large send */
    bool started, is_queued, is_expected; /* for the transport's use */
};

static inline void tutti_transfer_consume(struct tutti_transfer *transfer, size_t bytes) {
    transfer->view += bytes;
    transfer->viewed -= bytes;
    transfer->done += bytes;
}

static inline void tutti_copy(char *to, const char *from, size_t bytes, bool uncached) {
    if (uncached)
        tutti_copy_past_caches(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

void tutti_copy_with_workers(struct tutti_workers *workers, char *to, const char *from, size_t bytes, bool uncached);

/* Hands a piece that has arrived to the receive. */
static inline void tutti_transfer_deliver(struct tutti_transfer *transfer, const char *piece, size_t bytes) {
    if (transfer->data) {
        tutti_copy_with_workers(transfer->workers, transfer->data + transfer->done, piece, bytes, transfer->uncached);
        transfer->done += bytes;
    } else {
        transfer->view = piece;
        transfer->viewed = bytes;
    }
}

enum tutti_progress { TUTTI_IDLE, TUTTI_MOVED, TUTTI_FAILED };

struct tutti_transport {
    /* Does a bounded amount of work, and never waits. */
    enum tutti_progress (*advance)(struct tutti_transport *transport, struct tutti_transfer *transfer);
    /* Adds what will wake the thread when a transfer that has just been idle can go on. It is called once the
     * wait has become long, and the transport may then also give the transfer more room. */
    void (*list_wakers)(struct tutti_transport *transport, const struct tutti_transfer *transfer,
                        struct tutti_wakers *wakers);
    /* Frees the transport. From then on nothing relies on the data of an unfinished transfer, or writes to it. It is
     * null for the net transport, which its engine closes. */
    void (*close)(struct tutti_transport *transport);
    /* May be null. Between transfers, it gives back the memory that holds no data, which returns when it is used. */
    void (*trim)(struct tutti_transport *transport);
    /* After TUTTI_FAILED this is the cause. It is null if the sender is in another call, whose signature is `heard`. */
    const char *problem;
    bool is_remote_error;
    struct tutti_signature heard;
};

static inline void tutti_transport_close(struct tutti_transport **transport) {
    if (*transport && (*transport)->close)
        (*transport)->close(*transport);
    *transport = NULL;
}

static inline enum tutti_progress tutti_transport_fail(struct tutti_transport *transport, const char *problem) {
    transport->problem = problem;
    return TUTTI_FAILED;
}

/* Returns whether an envelope that has arrived belongs to the receive. */
static inline bool tutti_transport_accept_envelope(struct tutti_transport *transport, struct tutti_transfer *transfer,
                                                   const struct tutti_envelope *envelope) {
    transfer->envelope.scalar = envelope->scalar;
    if (tutti_signatures_match(&envelope->signature, &transfer->envelope.signature))
        return true;
    transport->heard = tutti_signature_with_type(envelope->signature, envelope->scalar);
    return false;
}

#endif
