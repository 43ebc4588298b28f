#include "core/comm/link_check.h"

#include "core/bootstrap/outage.h"

#include <stdlib.h>

/* An answer that is later than this many checks does not show what happened in between. */
enum { MOST_MISSED_CHECKS = 4 };

static long read_number(const struct tutti_settings *settings, const char *name, long fallback) {
    const struct tutti_assignment *found = tutti_settings_find(settings, name);
    return found ? strtol(found->value, NULL, 10) : fallback;
}

/* Sites raise NCCL_IB_TIMEOUT to ride out flaps, which the default must not undo. */
int tutti_link_check_choose_timeout(const struct tutti_peers *peers) {
    enum { LONGEST = 3600 };
    const struct tutti_settings *settings = peers->settings;
    if (tutti_settings_find(settings, "TUTTI_HOST_TIMEOUT") || strcmp(peers->network->name, "Socket") == 0)
        return settings->host_timeout;
    long exponent = read_number(settings, "NCCL_IB_TIMEOUT", strcmp(peers->network->name, "IB") == 0 ? 20 : 1);
    long tries = 1 + (long)tutti_min((size_t)read_number(settings, "NCCL_IB_RETRY_CNT", 7), 7);
    int64_t outage = exponent < 1 || exponent > 31 ? LONGEST : (4096LL << exponent) * tries / TUTTI_SECOND;
    return (int)tutti_max((size_t)settings->host_timeout, tutti_min((size_t)outage * 5 / 4, LONGEST));
}

static uint64_t read_counter(const _Atomic uint64_t *counter) {
    return atomic_load_explicit(counter, memory_order_relaxed);
}

/* Whether any receive from the peer has been polled in vain, and has not moved, since the last check. */
static bool sample_receives(struct tutti_peer *peer) {
    bool is_any_stuck = false;
    for (int conn_index = 0; conn_index < TUTTI_CONNS_PER_PEER; conn_index++) {
        const struct tutti_connection *conn = &peer->conns[conn_index][false];
        struct tutti_receive_check *seen = &peer->check.by_index[conn_index];
        uint64_t moves = read_counter(&conn->moves), polls = read_counter(&conn->idle_polls);
        seen->is_stuck = moves == seen->moves && polls != seen->idle_polls && conn->answered && conn->networked;
        if (!seen->is_stuck)
            seen->overdue_since = 0;
        seen->moves = moves;
        seen->idle_polls = polls;
        is_any_stuck |= seen->is_stuck;
    }
    return is_any_stuck;
}

static void sample_waits(struct tutti_peer *peer) {
    uint64_t moves = 0, polls = 0;
    for (int i = 0; i < 2 * TUTTI_CONNS_PER_PEER; i++) {
        moves += read_counter(&peer->conns[i / 2][i % 2].moves);
        polls += read_counter(&peer->conns[i / 2][i % 2].idle_polls);
    }
    peer->check.is_awaited = moves == peer->check.moves && polls != peer->check.idle_polls;
    peer->check.moves = moves;
    peer->check.idle_polls = polls;
}

/* Other data must not hide that a peer which is waited for has gone silent. */
static void spare_connections(const struct tutti_peers *peers, int64_t now) {
    for (struct tutti_oob_connection *to = peers->oob->loop.connections; to; to = to->next) {
        const struct tutti_peer *peer =
            to->rank >= 0 && to->rank < peers->oob->nranks ? peers->by_rank[to->rank] : NULL;
        if (!peer || !peer->check.is_awaited)
            to->spared_at = now;
    }
}

static void judge(struct tutti_peer *peer, const struct tutti_sends *sends) {
    const struct tutti_oob *oob = peer->peers->oob;
    int64_t now = tutti_now();
    bool follows_on = now - peer->check.answered_at <= MOST_MISSED_CHECKS * tutti_outage_check_interval(&oob->loop);
    for (int conn_index = 0; conn_index < TUTTI_CONNS_PER_PEER; conn_index++) {
        const struct tutti_connection *conn = &peer->conns[conn_index][false];
        struct tutti_receive_check *seen = &peer->check.by_index[conn_index];
        uint64_t received = read_counter(&conn->finished), sent = sends->by_index[conn_index].finished;
        bool is_due =
            sent > received || (sent == received && sends->by_index[conn_index].idle_polls != seen->senders_polls);
        seen->senders_polls = sends->by_index[conn_index].idle_polls;
        if (!is_due || !seen->is_stuck || read_counter(&conn->moves) != seen->moves)
            seen->overdue_since = 0;
        else if (!seen->overdue_since || !follows_on)
            seen->overdue_since = now;
        else if (now - seen->overdue_since >= tutti_outage_limit(&oob->loop) - tutti_outage_check_interval(&oob->loop))
            tutti_health_fail(
                oob->health, ncclSystemError,
                "what %s has sent over the network %s has not arrived for TUTTI_HOST_TIMEOUT (%d s), so a "
                "link between the two is down",
                tutti_oob_name(oob, peer->rank).text, peer->peers->network->name, oob->loop.host_timeout);
    }
    peer->check.answered_at = now;
}

static void inquire(struct tutti_peer *peer) {
    struct tutti_sends sends = {0};
    if (peer->has_left) {
        for (int conn_index = 0; conn_index < TUTTI_CONNS_PER_PEER; conn_index++)
            sends.by_index[conn_index].finished = peer->counts.transfers[conn_index][true];
        judge(peer, &sends);
    } else if (!peer->check.is_asked) {
        peer->check.is_asked = true;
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

int64_t tutti_link_check_advance(struct tutti_link_check *check) {
    struct tutti_oob *oob = check->peers->oob;
    int64_t now = tutti_now();
    if (!oob->loop.host_timeout || tutti_health_result(oob->health))
        return TUTTI_NEVER;
    if (now < check->next_check)
        return check->next_check;
    struct tutti_traffic traffic = {0};
    for (int rank = 0; rank < oob->nranks; rank++) {
        struct tutti_peer *peer = check->peers->by_rank[rank];
        if (!peer)
            continue;
        add_traffic(&traffic, peer);
        sample_waits(peer);
        if (sample_receives(peer))
            inquire(peer);
    }
    if (has_moved(&check->traffic, &traffic))
        spare_connections(check->peers, now);
    check->traffic = traffic;
    return check->next_check = now + tutti_outage_check_interval(&oob->loop);
}

bool tutti_link_check_on_message(struct tutti_link_check *check, struct tutti_oob_connection *from,
                                 enum tutti_message type, const char *payload, size_t size) {
    struct tutti_peer *peer = tutti_peers_get(check->peers, from->rank);
    struct tutti_sends sends;
    if (!peer || size != (type == TUTTI_SENDS ? sizeof sends : 0))
        return false;
    if (type == TUTTI_SENDS) {
        memcpy(&sends, payload, size);
        peer->check.is_asked = false;
        judge(peer, &sends);
        return true;
    }
    for (int conn_index = 0; conn_index < TUTTI_CONNS_PER_PEER; conn_index++) {
        sends.by_index[conn_index].finished = read_counter(&peer->conns[conn_index][true].finished);
        sends.by_index[conn_index].idle_polls = read_counter(&peer->conns[conn_index][true].idle_polls);
    }
    tutti_loop_send(from, TUTTI_SENDS, &sends, sizeof sends);
    return true;
}
