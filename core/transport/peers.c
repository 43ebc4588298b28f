#include "core/transport/peers.h"

#include "core/transport/net/connector.h"
#include "core/transport/net/net.h"
#include "core/transport/setup.h"
#include "core/transport/shm/fan_out.h"

ncclResult_t tutti_peers_open(struct tutti_peers *peers, const struct tutti_topology *const topologies[2],
                              struct tutti_peer_info *info) {
    TAILQ_INIT(&peers->leaving);
    peers->by_rank = calloc((size_t)peers->oob->nranks, sizeof *peers->by_rank);
    if (!peers->by_rank)
        return TUTTI_OUT_OF_MEMORY("the list of peers");
    peers->fd_socket.listener = -1;
    peers->connector = tutti_connector_create(peers);
    if (!peers->connector)
        return TUTTI_OUT_OF_MEMORY("the connector");
    for (int i = 0; i < TUTTI_ENGINES; i++) {
        const bool is_for_gpu = i == TUTTI_GPU_ENGINE;
        if (topologies[is_for_gpu] &&
            !(peers->engines[i] = tutti_engine_create(peers, topologies[is_for_gpu], is_for_gpu)))
            return TUTTI_OUT_OF_MEMORY("the network's connections");
    }
    tutti_network_describe(peers->network, peers->settings, info);
    if (!peers->settings->shm_disable)
        tutti_fd_socket_open(&peers->fd_socket, peers->oob->rank, info);
    return ncclSuccess;
}

struct tutti_peer *tutti_peers_add(struct tutti_peers *peers, int rank) {
    struct tutti_peer *peer = calloc(1, sizeof *peer), *earlier = NULL;
    if (!peer) {
        tutti_health_fail(peers->oob->health, ncclSystemError, "out of memory for the connections to %s",
                          tutti_oob_name(peers->oob, rank).text);
        return NULL;
    }
    peer->peers = peers;
    peer->rank = rank;
    for (uint32_t i = 0; i < 2 * TUTTI_CONNS_PER_PEER; i++) {
        const uint8_t engine = (uint8_t)(i / 2 == TUTTI_TAGGED_CONN ? TUTTI_HOST_ENGINE : i / 2 / TUTTI_CONN_KINDS);
        peer->conns[i / 2][i % 2] =
            (struct tutti_connection){.peer = peer, .conn_index = i / 2, .sends = i % 2, .engine = engine};
    }
    if (atomic_compare_exchange_strong(&peers->by_rank[rank], &earlier, peer))
        return peer;
    free(peer);
    return earlier;
}

static void for_each_connection(struct tutti_peers *peers, enum tutti_engine_number engine,
                                void (*action)(struct tutti_connection *)) {
    for (int rank = 0; rank < peers->oob->nranks; rank++) {
        struct tutti_peer *peer = peers->by_rank[rank];
        for (int i = 0; peer && i < 2 * TUTTI_CONNS_PER_PEER; i++)
            if (peer->conns[i / 2][i % 2].engine == engine)
                action(&peer->conns[i / 2][i % 2]);
    }
}

/* The control thread may still be using a receiver's prepared transport. */
static void close_own_transports(struct tutti_connection *conn) {
    tutti_transport_close(&conn->transport);
    if (conn->sends)
        tutti_transport_close(&conn->prepared);
}

static void close_connection(struct tutti_connection *conn) {
    tutti_transport_close(&conn->transport);
    tutti_transport_close(&conn->prepared);

    for (int i = 0; i < TUTTI_HANDSHAKES; i++)
        free(conn->handshakes[i].incoming);
}

void tutti_peers_abandon(struct tutti_peers *peers, enum tutti_engine_number number) {
    tutti_engine_close(peers->engines[number]);
    for_each_connection(peers, number, close_own_transports);
}

static void trim_connection(struct tutti_connection *conn) {
    if (conn->transport && conn->transport->trim)
        conn->transport->trim(conn->transport);
}

void tutti_peers_trim(struct tutti_peers *peers) {
    for_each_connection(peers, TUTTI_HOST_ENGINE, trim_connection);
    tutti_fan_trim(peers->shm.fan);
    tutti_engine_trim(peers->engines[TUTTI_HOST_ENGINE]);
}

bool tutti_peers_drain(struct tutti_peers *peers, int64_t deadline) {
    for (int i = 0; i < TUTTI_ENGINES; i++) {
        if (!peers->engines[i] || tutti_engine_drain(peers->engines[i], deadline))
            continue;
        tutti_health_fail(peers->oob->health, ncclSystemError,
                          "left before the network %s had delivered what it had sent", peers->network->name);
        return false;
    }
    return true;
}

static void drain_at_exit(void *owner) {
    struct tutti_peers *peers = owner;
    tutti_peers_drain(peers, tutti_deadline(peers->oob->loop.host_timeout));
}

void tutti_peers_close(struct tutti_peers *peers) {
    if (!peers->by_rank)
        return;
    if (peers->connector)
        tutti_connector_stop(peers->connector);
    for (enum tutti_engine_number engine = 0; engine < TUTTI_ENGINES; engine++)
        for_each_connection(peers, engine, close_connection);
    tutti_fan_free(peers->shm.fan);
    for (int i = 0; i < TUTTI_ENGINES; i++) {
        if (peers->engines[i])
            tutti_engine_free(peers->engines[i]);
        peers->engines[i] = NULL;
    }

    if (peers->connector)
        tutti_connector_release(peers->connector);
    for (int rank = 0; rank < peers->oob->nranks; rank++)
        free(peers->by_rank[rank]);
    free(peers->by_rank);
    peers->by_rank = NULL;
    tutti_fd_socket_close(&peers->fd_socket);
}

void tutti_peers_await_cause(struct tutti_peers *peers, int rank) {
    const struct tutti_peer *peer = tutti_peers_get(peers, rank);
    int64_t deadline = tutti_now() + TUTTI_WAIT_FOR_CAUSE;
    while (!tutti_health_result(peers->oob->health) && !peer->has_left && tutti_now() < deadline)
        tutti_sleep(TUTTI_MILLISECOND);
}

void tutti_peers_note_departure(struct tutti_peers *peers, int rank, const struct tutti_transfer_counts *counts) {
    struct tutti_peer *peer = tutti_peers_get(peers, rank);
    if (!peer || peer->has_left)
        return;
    peer->departure = !counts ? TUTTI_DIED : counts->aborts ? TUTTI_ABORTED : TUTTI_DESTROYED;
    if (counts)
        peer->counts = *counts;
    for (int conn_index = 0; !counts && conn_index < TUTTI_CONNS_PER_PEER; conn_index++)
        peer->counts.transfers[conn_index][true] = UINT64_MAX;
    atomic_store_explicit(&peer->has_left, true, memory_order_release);
    TAILQ_INSERT_TAIL(&peers->leaving, peer, in_leaving);
}

static int64_t note_hang_ups(void *owner) {
    struct tutti_peers *peers = owner;
    TUTTI_FOR_EACH_SAFE (peer, &peers->leaving, in_leaving) {
        if (tutti_oob_find(peers->oob, peer->rank))
            continue;
        peer->has_hung_up = true;
        TAILQ_REMOVE(&peers->leaving, peer, in_leaving);
    }
    return TUTTI_NEVER;
}

static bool on_goodbye(void *peers, struct tutti_oob_connection *from, const void *counts, size_t size) {
    from->said_goodbye = true;
    tutti_peers_note_departure(peers, from->rank, counts);
    return true;
}

static void on_peer_gone(void *peers, int rank, bool died) {
    tutti_peers_note_departure(peers, rank, died ? NULL : &(struct tutti_transfer_counts){0});
}

static void say_goodbye(void *owner, enum tutti_leave how) {
    const struct tutti_peers *peers = owner;
    TUTTI_FOR_EACH (to, &peers->oob->loop.connections, node) {
        if (how == TUTTI_LEAVES_FAILED || !tutti_oob_is_live_peer(peers->oob, to))
            continue;
        struct tutti_transfer_counts counts = {.aborts = how == TUTTI_LEAVES_ABORTED};
        const struct tutti_peer *peer = peers->by_rank[to->rank];
        for (int i = 0; peer && i < 2 * TUTTI_CONNS_PER_PEER; i++)
            counts.transfers[i / 2][i % 2] = peer->conns[i / 2][i % 2].finished;
        tutti_loop_send(to, TUTTI_GOODBYE, &counts, sizeof counts);
    }
}

const struct tutti_service tutti_peers_service = {
    .handlers = (const struct tutti_handler[]){{TUTTI_SETUP, false, sizeof(struct tutti_setup), tutti_setup_on_message},
                                               {TUTTI_GOODBYE, false, sizeof(struct tutti_transfer_counts), on_goodbye},
                                               {TUTTI_NOTE, false, sizeof(struct tutti_note), tutti_note_on_message},
                                               {0}},
    .advance = note_hang_ups,
    .on_peer_gone = on_peer_gone,
    .on_leave = say_goodbye,
    .at_exit = drain_at_exit,
};
