#include "core/ras/ras.h"

#include "core/bootstrap/outage.h"
#include "core/transport/net/net.h"

/* An answer that is later than this many checks does not show what happened in between. */
enum { MOST_MISSED_CHECKS = 4 };

static uint64_t read_counter(const _Atomic uint64_t *counter) {
    return atomic_load_explicit(counter, memory_order_relaxed);
}

/* Returns true if any receive from the peer has been polled since the last check, and has not moved. While a stream
 * opens, its sender watches over it, unless that has left. */
static bool sample_receives(const struct tutti_peer *peer, struct tutti_checked_peer *check) {
    bool is_any_stuck = false;
    for (int conn_index = 0; conn_index < TUTTI_CONNS_PER_PEER; conn_index++) {
        const struct tutti_connection *conn = &peer->conns[conn_index][false];
        struct tutti_receive_check *seen = &check->by_index[conn_index];
        uint64_t moves = read_counter(&conn->moves), polls = read_counter(&conn->idle_polls);
        seen->is_stuck = moves == seen->moves && polls != seen->idle_polls && conn->is_ready &&
                         conn->via == TUTTI_VIA_NET && (!conn->is_connecting || peer->has_left);
        if (!seen->is_stuck)
            seen->overdue_since = 0;
        seen->moves = moves;
        seen->idle_polls = polls;
        is_any_stuck |= seen->is_stuck;
    }
    return is_any_stuck;
}

static void sample_waits(const struct tutti_peer *peer, struct tutti_checked_peer *check) {
    uint64_t moves = 0, polls = 0;
    for (int i = 0; i < 2 * TUTTI_CONNS_PER_PEER; i++) {
        moves += read_counter(&peer->conns[i / 2][i % 2].moves);
        polls += read_counter(&peer->conns[i / 2][i % 2].idle_polls);
    }
    check->is_awaited = moves == check->moves && polls != check->idle_polls;
    check->moves = moves;
    check->idle_polls = polls;
}

/* Traffic with other peers must not hide that an awaited peer has gone silent. */
static void spare_connections(const struct tutti_oob *oob, const struct tutti_link_check *check, int64_t now) {
    TUTTI_FOR_EACH (to, &oob->loop.connections, node)
        if (!tutti_oob_is_peer(oob, to) || !check->peers[to->rank].is_awaited)
            to->spared_at = now;
}

static void judge(struct tutti_peer *peer, struct tutti_checked_peer *check, const struct tutti_sends *sends) {
    const struct tutti_oob *oob = peer->peers->oob;
    int64_t now = tutti_now();
    bool follows_on = now - check->answered_at <= MOST_MISSED_CHECKS * tutti_outage_check_interval(&oob->loop);
    for (int conn_index = 0; conn_index < TUTTI_CONNS_PER_PEER; conn_index++) {
        struct tutti_connection *conn = &peer->conns[conn_index][false];
        struct tutti_receive_check *seen = &check->by_index[conn_index];
        uint64_t received = read_counter(&conn->finished), sent = sends->by_index[conn_index].finished;
        bool is_due =
            sent > received || (sent == received && sends->by_index[conn_index].idle_polls != seen->senders_polls);
        seen->senders_polls = sends->by_index[conn_index].idle_polls;
        if (!is_due || !seen->is_stuck || read_counter(&conn->moves) != seen->moves)
            seen->overdue_since = 0;
        else if (!seen->overdue_since || !follows_on)
            seen->reported_at = seen->overdue_since = now;
        else if (now - seen->overdue_since >= tutti_outage_limit(&oob->loop) - tutti_outage_check_interval(&oob->loop))
            tutti_health_fail(
                oob->health, ncclSystemError,
                "what %s has sent over the network %s has not arrived for TUTTI_HOST_TIMEOUT (%d s), so a "
                "link between the two is down",
                tutti_oob_name(oob, peer->rank).text, peer->peers->network->name, oob->loop.host_timeout);
        if (seen->overdue_since && now - seen->reported_at >= tutti_outage_failover_time(&oob->loop)) {
            seen->reported_at = now;
            tutti_net_report_stall(conn);
        }
    }
    check->answered_at = now;
}

static void inquire(struct tutti_peer *peer, struct tutti_checked_peer *check) {
    struct tutti_sends sends = {0};
    if (peer->has_left) {
        for (int conn_index = 0; conn_index < TUTTI_CONNS_PER_PEER; conn_index++)
            sends.by_index[conn_index].finished = peer->counts.transfers[conn_index][true];
        judge(peer, check, &sends);
    } else if (!check->is_asked) {
        check->is_asked = true;
        tutti_oob_send(peer->peers->oob, peer->rank, TUTTI_SHOW_SENDS, NULL, 0);
    }
}

static void add_traffic(struct tutti_traffic *traffic, const struct tutti_peer *peer) {
    for (int conn_index = 0; conn_index < TUTTI_CONNS_PER_PEER; conn_index++) {
        const struct tutti_connection *in = &peer->conns[conn_index][false], *out = &peer->conns[conn_index][true];
        traffic->received += read_counter(&in->moves) + read_counter(&in->finished);
        traffic->sent += read_counter(&out->moves);
        traffic->send_polls += read_counter(&out->idle_polls);
    }
}

/* Sends that never had to wait may only have filled a buffer. */
static bool has_moved(const struct tutti_traffic *before, const struct tutti_traffic *now) {
    return now->received != before->received || (now->sent != before->sent && now->send_polls != before->send_polls);
}

static int64_t advance(void *owner) {
    ncclComm_t comm = owner;
    struct tutti_link_check *check = &tutti_ras_of(comm)->link_check;
    const struct tutti_oob *oob = &comm->control.oob;
    int64_t now = tutti_now();
    if (!oob->loop.host_timeout || tutti_health_result(oob->health))
        return TUTTI_NEVER;
    if (now < check->next_check)
        return check->next_check;
    struct tutti_traffic traffic = {0};
    for (int rank = 0; rank < oob->nranks; rank++) {
        struct tutti_peer *peer = comm->peers.by_rank[rank];
        if (!peer)
            continue;
        add_traffic(&traffic, peer);
        sample_waits(peer, &check->peers[rank]);
        if (sample_receives(peer, &check->peers[rank]))
            inquire(peer, &check->peers[rank]);
    }
    if (has_moved(&check->traffic, &traffic))
        spare_connections(oob, check, now);
    check->traffic = traffic;
    return check->next_check = now + tutti_outage_check_interval(&oob->loop);
}

static bool show_sends(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    const struct tutti_peer *peer = ((ncclComm_t)owner)->peers.by_rank[from->rank];
    struct tutti_sends sends = {0};
    for (int conn_index = 0; peer && conn_index < TUTTI_CONNS_PER_PEER; conn_index++) {
        sends.by_index[conn_index].finished = read_counter(&peer->conns[conn_index][true].finished);
        sends.by_index[conn_index].idle_polls = read_counter(&peer->conns[conn_index][true].idle_polls);
    }
    tutti_loop_send(from, TUTTI_SENDS, &sends, sizeof sends);
    return true;
}

static bool on_sends(void *owner, struct tutti_oob_connection *from, const void *sends, size_t size) {
    struct tutti_peer *peer = ((ncclComm_t)owner)->peers.by_rank[from->rank];
    struct tutti_checked_peer *check = &tutti_ras_of(owner)->link_check.peers[from->rank];
    check->is_asked = false;
    if (peer)
        judge(peer, check, sends);
    return peer;
}

static void allocate_peers(void *owner) {
    ncclComm_t comm = owner;
    struct tutti_link_check *check = &tutti_ras_of(comm)->link_check;
    if (!(check->peers = calloc((size_t)comm->nranks, sizeof *check->peers)))
        tutti_health_fail(&comm->health, ncclSystemError, "out of memory for the link check");
}

const struct tutti_service tutti_link_check_service = {
    .handlers = (const struct tutti_handler[]){{TUTTI_SHOW_SENDS, false, 0, show_sends},
                                               {TUTTI_SENDS, false, sizeof(struct tutti_sends), on_sends},
                                               {0}},
    .on_peer_infos = allocate_peers,
    .advance = advance,
};
