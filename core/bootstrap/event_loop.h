/* A socket event loop: one thread serves a listener and a set of TCP control connections, and never blocks on one.
 *
 * Both ends start with a greeting that carries the listener's secret. The loop's owner never hears of an incoming
 * connection with a wrong greeting. The loop owns the connections. A pointer to one is valid until the handler's
 * `closed` call or tutti_loop_drop. */
#ifndef TUTTI_BOOTSTRAP_EVENT_LOOP_H
#define TUTTI_BOOTSTRAP_EVENT_LOOP_H

#include "core/bootstrap/protocol.h"
#include "core/util/clock.h"
#include "core/util/list.h"

#include <poll.h>

struct tutti_bytes {
    char *data;
    size_t start, end, capacity;
};

struct tutti_oob_connection {
    TAILQ_ENTRY(tutti_oob_connection) node;
    int fd;                       /* -1 between two tries to connect */
    int rank;                     /* the other end's, or TUTTI_NO_RANK */
    struct tutti_contact contact; /* of the end that listened */
    bool outgoing, greeted, dropped;
    bool is_observer;  /* see observer.h */
    bool is_connected; /* the other host has accepted it */
    bool has_joined;   /* the other end had finished its init when it greeted; the owner may learn of that later */
    enum { TUTTI_CLOSES_AT_ONCE, TUTTI_LINGERS, TUTTI_AWAITS_LAST_ACK } ending;
    int write_error, connect_error;
    int64_t heard_at, redial_at;
    int64_t spared_at;           /* when the owner last saw no need to end it for silence; or 0 */
    bool ended_after_silence;    /* so its reset may only mean that the other end had given this one up */
    char host[TUTTI_HOST_BYTES]; /* the other end's, once it has greeted */
    struct tutti_bytes in, out;
    /* The remaining fields are for the loop's owner. */
    bool wants_peer_infos, said_goodbye, knows_failure, awaits_reply;
    uint32_t request[4]; /* of an RPC that awaits its reply */
    /* An RPC client notes when it first asked this rank, and how many connections in a row ended with no greeting. */
    int64_t first_asked;
    int retries;
};

struct tutti_loop_handler {
    /* The payload is aligned to 8 bytes. */
    void (*message)(void *owner, struct tutti_oob_connection *from, uint32_t type, const void *payload, size_t size);
    void (*closed)(void *owner, struct tutti_oob_connection *connection, int error);
};

struct tutti_event_loop {
    const struct tutti_loop_handler *handler;
    void *owner;
    int rank;
    struct tutti_contact contact;
    int host_timeout; /* seconds, or 0. Set it before there is a connection. */
    int64_t next_silence_check;
    bool has_joined;    /* the addresses have worked, so a missing route is taken for a flap */
    bool out_of_memory; /* a connection was closed for it, so its other end thinks this one gone */
    int listener;
    int spare;    /* the owner's, or -1. If descriptors run out, the loop closes it to accept a connection. */
    int doorbell; /* any thread may ring it to end tutti_loop_poll */
    TAILQ_HEAD(, tutti_oob_connection) connections; /* newest first */
    struct pollfd *polled;
    size_t polled_capacity;
};

/* Listens at `contact`, unless that is null. For a port of 0, loop->contact gets the port that the system chose. On
 * failure there is nothing to close. */
ncclResult_t tutti_loop_open(struct tutti_event_loop *loop, const struct tutti_contact *contact, int rank,
                             const struct tutti_loop_handler *handler, void *owner);
void tutti_loop_stop_listening(struct tutti_event_loop *loop);
/* Closes all connections. It first waits up to `patience` for queued data to be sent, and where `ending` says so, to be
 * acknowledged. It calls no handler. The doorbell may still be rung afterwards. */
void tutti_loop_hang_up(struct tutti_event_loop *loop, int64_t patience);
/* Hangs up, and frees the loop's other resources. */
void tutti_loop_close(struct tutti_event_loop *loop);

/* Starts to connect. Returns null with errno set if that fails at once; a later failure comes through `closed`. A host
 * that cannot be reached is retried until it counts as silent. */
struct tutti_oob_connection *tutti_loop_connect(struct tutti_event_loop *loop, const struct tutti_contact *contact,
                                                int rank);
/* These two functions queue a message, the second with a payload in two parts. A failure comes through `closed`. */
void tutti_loop_send(struct tutti_oob_connection *to, uint32_t type, const void *payload, size_t size);
void tutti_loop_send_parts(struct tutti_oob_connection *to, uint32_t type, const void *head, size_t head_size,
                           const void *body, size_t body_size);
/* Sends a failure on every live connection on which none has been sent or received yet. */
void tutti_loop_spread_failure(struct tutti_event_loop *loop, ncclResult_t result, const char *message);
/* Decodes a TUTTI_FAILURE payload. A malformed payload also yields a failure. */
struct tutti_failure tutti_loop_read_failure(struct tutti_oob_connection *from, const void *payload, size_t size);
/* Closes the connection once its queued data is sent. The owner hears no more of it. */
void tutti_loop_drop(struct tutti_oob_connection *connection);
/* Drops the connection, discards its queued data, and resets it. */
void tutti_loop_cut(struct tutti_oob_connection *connection);

/* Waits for traffic, the doorbell or the deadline, and calls the handler. After a failure the loop stops listening. */
ncclResult_t tutti_loop_poll(struct tutti_event_loop *loop, int64_t deadline);

/* Returns true if the owner may send on the connection, and will be told if it ends. */
static inline bool tutti_oob_connection_is_live(const struct tutti_oob_connection *connection) {
    return !connection->dropped && (connection->outgoing || connection->greeted);
}

#endif
