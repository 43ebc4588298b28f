#include "core/transport/peers.h"

#include "core/transport/net/connector.h"
#include "core/util/system.h"

#include <stdlib.h>

ncclResult_t tutti_peers_open(struct tutti_peers *peers, struct tutti_peer_info *info) {
    peers->by_rank = calloc((size_t)peers->oob->nranks, sizeof *peers->by_rank);
    if (!peers->by_rank)
        return TUTTI_OUT_OF_MEMORY("the list of peers");
    peers->fd_socket.listener = -1;
    peers->connector = tutti_connector_create(peers);
    if (!peers->connector)
        return TUTTI_OUT_OF_MEMORY("the connector");
    if (!peers->settings->shm_disable)
        tutti_fd_socket_open(&peers->fd_socket, peers->oob->rank, info);
    return ncclSuccess;
}

struct tutti_peer *tutti_peers_add(struct tutti_peers *peers, int rank) {
    struct tutti_peer *peer = calloc(1, sizeof *peer), *earlier = NULL;
    if (!peer) {
        tutti_health_fail(peers->oob->health, ncclSystemError, "out of memory for the channels to rank %d", rank);
        return NULL;
    }
    peer->peers = peers;
    peer->rank = rank;
    for (uint32_t conn_index = 0; conn_index < TUTTI_CONNS_PER_PEER; conn_index++)
        for (int sends = 0; sends < 2; sends++)
            peer->conns[conn_index][sends] =
                (struct tutti_connection){.peer = peer, .conn_index = conn_index, .sends = sends};
    if (atomic_compare_exchange_strong(&peers->by_rank[rank], &earlier, peer))
        return peer;
    free(peer);
    return earlier;
}

static void for_each_connection(struct tutti_peers *peers, int by_index, void (*action)(struct tutti_connection *)) {
    for (int rank = 0; rank < peers->oob->nranks; rank++) {
        struct tutti_peer *peer = peers->by_rank[rank];
        for (int conn_index = 0; peer && conn_index < by_index; conn_index++) {
            action(&peer->conns[conn_index][0]);
            action(&peer->conns[conn_index][1]);
        }
    }
}

static void close_transport(struct tutti_transport **transport) {
    if (*transport)
        (*transport)->close(*transport);
    *transport = NULL;
}

static void close_callers_transports(struct tutti_connection *conn) {
    close_transport(&conn->transport);
    close_transport(&conn->offer);
}

static void close_answers(struct tutti_connection *conn) {
    close_transport(&conn->arrival);
    tutti_net_comms_close(&conn->net_comms, &conn->peer->peers->network->plugin, conn->sends);
    free(conn->problem);
}

void tutti_peers_abandon(struct tutti_peers *peers) {
    for_each_connection(peers, TUTTI_CONN_KINDS, close_callers_transports);
}

void tutti_peers_close(struct tutti_peers *peers) {
    if (!peers->by_rank)
        return;
    if (peers->connector)
        tutti_connector_stop(peers->connector);
    for_each_connection(peers, TUTTI_CONNS_PER_PEER, close_callers_transports);
    for_each_connection(peers, TUTTI_CONNS_PER_PEER, close_answers);
    if (peers->connector)
        tutti_connector_release(peers->connector);
    for (int rank = 0; rank < peers->oob->nranks; rank++)
        free(peers->by_rank[rank]);
    free(peers->by_rank);
    peers->by_rank = NULL;
    tutti_fd_socket_close(&peers->fd_socket);
}

void tutti_peers_set_waits(struct tutti_peers *peers, enum tutti_waiter waiter, const struct tutti_waits *waits) {
    if (tutti_call_log_set_waits(&peers->call_log, waiter, waits))
        tutti_doorbell_ring(peers->oob->loop.doorbell);
}

void tutti_peers_await_cause(struct tutti_peers *peers, int rank) {
    const struct tutti_peer *peer = tutti_peers_get(peers, rank);
    int64_t deadline = tutti_now() + TUTTI_WAIT_FOR_CAUSE;
    while (!tutti_health_result(peers->oob->health) && !peer->has_left && tutti_now() < deadline)
        tutti_sleep(TUTTI_MILLISECOND);
}

void tutti_connection_answer(struct tutti_connection *conn) {
    const struct tutti_peers *peers = conn->peer->peers;
    bool is_news = !conn->sends && conn->conn_index < TUTTI_CONN_KINDS;
    if (is_news && conn->networked)
        tutti_log(NCCL_LOG_INFO, "rank %d receives from rank %d through %s, on %d of its devices", peers->oob->rank,
                  conn->peer->rank, peers->network->name, conn->net_comms.count);
    else if (is_news)
        tutti_log(NCCL_LOG_INFO, "rank %d receives from rank %d through shared memory", peers->oob->rank,
                  conn->peer->rank);
    atomic_store_explicit(&conn->answered, true, memory_order_release);
}

struct tutti_transfer_counts tutti_peers_count_transfers(const struct tutti_peers *peers, int rank) {
    struct tutti_transfer_counts counts = {0};
    const struct tutti_peer *peer = peers->by_rank[rank];
    for (int conn_index = 0; peer && conn_index < TUTTI_CONNS_PER_PEER; conn_index++)
        for (int sends = 0; sends < 2; sends++)
            counts.transfers[conn_index][sends] = peer->conns[conn_index][sends].finished;
    return counts;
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
}
