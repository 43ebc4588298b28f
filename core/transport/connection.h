/* Advances a transfer on its connection, which it opens at first use, and handles peers that have left. Only the thread
 * that owns the connection calls these functions. Every failure goes to the communicator's health. */
#ifndef TUTTI_TRANSPORT_CONNECTION_H
#define TUTTI_TRANSPORT_CONNECTION_H

#include "core/transport/setup.h"

/* These fail the communicator and return TUTTI_FAILED, unless the second finds that its send did arrive. */
__attribute__((cold)) enum tutti_progress tutti_connection_break(struct tutti_connection *conn, const char *problem);
__attribute__((cold)) enum tutti_progress tutti_transfer_fail(struct tutti_transfer *transfer);
/* This is for a stream that no transfer waits on. If its peer has left, none may ever need it. */
__attribute__((cold)) void tutti_connection_break_if_peer_stays(struct tutti_connection *conn, const char *problem);

/* Only the connection's owner writes its counters. */
static inline void tutti_increment(_Atomic uint64_t *counter) {
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + 1, memory_order_relaxed);
}

static inline void tutti_connection_count_transfer(struct tutti_connection *conn) {
    tutti_increment(&conn->finished);
}

static inline enum tutti_progress tutti_transfer_poll(struct tutti_transfer *transfer) {
    struct tutti_connection *conn = transfer->conn;
    if (!conn->transport) {
        tutti_increment(&conn->idle_polls);
        return tutti_connection_open(conn);
    }
    enum tutti_progress progress = conn->transport->advance(conn->transport, transfer);
    if (progress == TUTTI_FAILED)
        return tutti_transfer_fail(transfer);
    tutti_increment(progress == TUTTI_MOVED ? &conn->moves : &conn->idle_polls);
    if (transfer->finished && !transfer->settles)
        tutti_connection_count_transfer(conn);
    return progress;
}

/* Takes what the peer had sent before it left, and fails the communicator if the transfer needs more than that. */
__attribute__((cold)) enum tutti_progress tutti_transfer_advance_alone(struct tutti_transfer *transfer);

static inline enum tutti_progress tutti_transfer_advance(struct tutti_transfer *transfer) {
    return atomic_load_explicit(&transfer->conn->peer->has_left, memory_order_acquire)
               ? tutti_transfer_advance_alone(transfer)
               : tutti_transfer_poll(transfer);
}

static inline void tutti_transfer_list_wakers(const struct tutti_transfer *transfer, struct tutti_wakers *wakers) {
    struct tutti_transport *transport = transfer->conn->transport;
    wakers->is_incomplete |= !transport || transfer->conn->peer->has_left;
    if (transport)
        transport->list_wakers(transport, transfer, wakers);
}

/* Advances a receive that the peer may never send. If the peer has left without sending it, that is no failure, and
 * sets *has_ended. One that `probes` is otherwise zeros, and finishes once any transfer has come, without taking it. */
enum tutti_progress tutti_transfer_listen(struct tutti_transfer *transfer, bool *has_ended);

#endif
