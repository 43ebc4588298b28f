#include "core/transport/connection.h"

/* What a rank sent before it died may still be in flight. An RDMA send completes only once it has arrived, but another
 * network may have to send a lost packet again. Some plugins need many polls to deliver anything. */
#define RDMA_DELIVERY_TIME (20 * TUTTI_MILLISECOND)
#define DELIVERY_TIME (250 * TUTTI_MILLISECOND)
enum { DELIVERY_POLLS = 64 };

/* Returns whether the peer has left without finishing its side of the connection's current transfer. If a sender
 * `settles`, that is the last one that it has finished. */
static bool has_peer_closed(const struct tutti_connection *conn, bool settles) {
    const struct tutti_peer *peer = conn->peer;
    return atomic_load_explicit(&peer->has_left, memory_order_acquire) &&
           peer->counts.transfers[conn->conn_index][!conn->sends] + settles <= conn->finished;
}

static bool has_died(const struct tutti_peer *peer) {
    return peer->has_left && peer->departure == TUTTI_DIED;
}

/* A receiver may leave before its last acknowledgement is through, but its goodbye says what it got.  */
static bool finish_if_delivered(struct tutti_transfer *transfer) {
    struct tutti_connection *conn = transfer->conn;
    if (!conn->sends || !conn->transport || conn->via != TUTTI_VIA_NET || !conn->peer->has_left ||
        has_peer_closed(conn, transfer->settles))
        return false;
    transfer->done = transfer->size;
    transfer->finished = true;
    if (!transfer->settles)
        tutti_connection_count_transfer(conn);
    return true;
}

/* Returns whether nothing more can come from a dead peer. The caller's poll began after the death was known, and found
 * nothing. A TCP receive needs no timeout, since the socket reports the end of its stream. */
static bool has_run_dry(struct tutti_connection *conn) {
    const char *network = conn->peer->peers->network->name;
    if ((!conn->has_heard && !conn->transport) || (conn->is_ready && conn->via == TUTTI_VIA_SHM))
        return true;
    if (!conn->sends && conn->transport && !conn->is_connecting && strcmp(network, "Socket") == 0)
        return false;
    if (!conn->silence.polls++)
        conn->silence.since = tutti_now();
    return conn->silence.polls > DELIVERY_POLLS &&
           tutti_now() - conn->silence.since > (strcmp(network, "IB") == 0 ? RDMA_DELIVERY_TIME : DELIVERY_TIME);
}

enum tutti_progress tutti_transfer_advance_alone(struct tutti_transfer *transfer) {
    struct tutti_connection *conn = transfer->conn;
    const bool had_died = has_died(conn->peer);
    if (finish_if_delivered(transfer))
        return TUTTI_MOVED;
    /* A dead rank may have received a send that had begun. */
    if (!has_peer_closed(conn, transfer->settles) || (had_died && (transfer->started || transfer->settles))) {
        enum tutti_progress progress = tutti_transfer_poll(transfer);
        if (progress != TUTTI_IDLE)
            conn->silence.polls = 0;
        if (progress != TUTTI_IDLE || !had_died || !has_run_dry(conn))
            return progress;
    }
    tutti_peer_fail_for_leaving(conn->peer, &transfer->envelope.signature);
    return TUTTI_FAILED;
}

enum tutti_progress tutti_transfer_listen(struct tutti_transfer *transfer, bool *has_ended) {
    struct tutti_connection *conn = transfer->conn;
    const bool had_died = has_died(conn->peer);
    if ((*has_ended = has_peer_closed(conn, false)))
        return TUTTI_IDLE;
    const bool is_open = conn->transport;
    const enum tutti_progress progress =
        is_open ? conn->transport->advance(conn->transport, transfer) : tutti_connection_open(conn);
    if (progress == TUTTI_FAILED && is_open && transfer->probes && !conn->transport->problem) {
        transfer->finished = true; /* no message has a probe's signature, and a transport keeps what does not match */
        return TUTTI_MOVED;
    }
    if (progress == TUTTI_FAILED && is_open) {
        tutti_peers_await_cause(conn->peer->peers, conn->peer->rank);
        *has_ended = has_died(conn->peer) || has_peer_closed(conn, false);
        return *has_ended ? TUTTI_IDLE : tutti_transfer_fail(transfer);
    }
    tutti_increment(progress == TUTTI_MOVED ? &conn->moves : &conn->idle_polls);
    if (transfer->finished)
        tutti_connection_count_transfer(conn);
    if (progress != TUTTI_IDLE)
        conn->silence.polls = 0;
    *has_ended = progress == TUTTI_IDLE && had_died && has_run_dry(conn);
    return progress;
}

static enum tutti_progress report_break(const struct tutti_connection *conn, const struct tutti_signature *call,
                                        const char *problem) {
    const struct tutti_oob *oob = conn->peer->peers->oob;
    if (has_peer_closed(conn, false) || has_died(conn->peer))
        tutti_peer_fail_for_leaving(conn->peer, call);
    else
        tutti_health_fail(oob->health,
                          conn->transport && conn->transport->is_remote_error ? ncclRemoteError : ncclSystemError,
                          "cannot %s %s: %s", conn->sends ? "send to" : "receive from",
                          tutti_oob_name(oob, conn->peer->rank).text, problem);
    return TUTTI_FAILED;
}

enum tutti_progress tutti_connection_break(struct tutti_connection *conn, const char *problem) {
    tutti_peers_await_cause(conn->peer->peers, conn->peer->rank);
    return report_break(conn, NULL, problem);
}

void tutti_connection_break_if_peer_stays(struct tutti_connection *conn, const char *problem) {
    tutti_peers_await_cause(conn->peer->peers, conn->peer->rank);
    if (!conn->peer->has_left)
        report_break(conn, NULL, problem);
}

enum tutti_progress tutti_transfer_fail(struct tutti_transfer *transfer) {
    struct tutti_connection *conn = transfer->conn;
    if (conn->transport->problem) {
        tutti_peers_await_cause(conn->peer->peers, conn->peer->rank);
        return finish_if_delivered(transfer)
                   ? TUTTI_MOVED
                   : report_break(conn, &transfer->envelope.signature, conn->transport->problem);
    }
    conn->peer->peers->report_mismatch(conn->peer->peers, conn->peer->rank, &transfer->envelope.signature,
                                       &conn->transport->heard);
    return TUTTI_FAILED;
}
