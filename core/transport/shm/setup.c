/* The handshake for shared memory. The sender makes the ring and passes its descriptor, and the receiver maps it. */
#include "core/transport/setup.h"

#include "core/bootstrap/peer_info.h"
#include "core/transport/shm/shm.h"
#include "plugins/common/descriptor.h"

#include <errno.h>

static struct tutti_shm_ends describe_ends(const struct tutti_connection *conn) {
    struct tutti_peers *peers = conn->peer->peers;
    return (struct tutti_shm_ends){
        .rank = peers->oob->rank,
        .peer = conn->peer->rank,
        .conn_index = (int)conn->conn_index,
        .neighbours = tutti_host_size(peers->hosts, peers->hosts->host_of[peers->oob->rank]) - 1,
        .is_collective = conn->conn_index == TUTTI_COLLECTIVE_CONN,
        .common = &peers->shm,
        .own_info = &peers->oob->peer_infos[peers->oob->rank],
        .may_pull = peers->settings->shm_pull && !peers->settings->p2p_disable,
        .may_map = peers->settings->shm_map && !peers->settings->p2p_disable,
        .settings = peers->settings,
        .peer_info = &peers->oob->peer_infos[conn->peer->rank],
        .fd_socket = &peers->fd_socket,
    };
}

static bool offer(void *context, struct tutti_connection *conn, void *details) {
    const struct tutti_shm_ends ends = describe_ends(conn);
    if (tutti_connection_is_gpus(conn) || !tutti_peers_may_share_memory(ends.own_info, ends.peer_info))
        return false;
    conn->prepared = tutti_shm_open_sender(ends);
    /* ECONNREFUSED means that the peer is on another host, or has gone. */
    if (!conn->prepared && errno != ECONNREFUSED)
        tutti_warn_once("rank %d cannot share memory, and uses the network instead: %s",
                        tutti_health_rank(conn->peer->peers->oob->health), tutti_errno_text(errno));
    return conn->prepared;
}

static enum tutti_outcome accept_offer(void *context, struct tutti_connection *conn, const struct tutti_setup *offer,
                                       void *details) {
    const struct tutti_shm_ends ends = describe_ends(conn);
    if (ends.fd_socket->listener >= 0 && !tutti_connection_is_gpus(conn) &&
        (conn->prepared = tutti_shm_open_receiver(ends))) {
        tutti_connection_set_ready(conn, TUTTI_VIA_SHM);
        return TUTTI_ACCEPTED;
    }
    tutti_warn_once("rank %d cannot map a peer's memory, and uses the network instead. Check its limits on open "
                    "files and address space",
                    tutti_health_rank(conn->peer->peers->oob->health));
    return TUTTI_REFUSED;
}

static bool complete(void *context, struct tutti_connection *conn, const struct tutti_setup *answer) {
    if (answer->works)
        tutti_connection_set_ready(conn, TUTTI_VIA_SHM);
    else
        tutti_transport_close(&conn->prepared);
    return answer->works;
}

const struct tutti_handshake_table tutti_shm_handshake = {TUTTI_VIA_SHM, true, offer, accept_offer, complete};
