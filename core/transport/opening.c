#include "core/transport/opening.h"

#include "core/bootstrap/peer_info.h"
#include "core/transport/connection.h"
#include "core/transport/net/connector.h"
#include "core/transport/net/routes.h"
#include "core/transport/shm/shm.h"
#include "kernels/hip/memory.h"
#include "plugins/common/descriptor.h"

#include <errno.h>

static bool serves_gpu(const struct tutti_connection *conn) {
    return conn->conn_index >= TUTTI_CONN_KINDS;
}

static struct tutti_shm_ends describe_ends(const struct tutti_connection *conn) {
    struct tutti_peers *peers = conn->peer->peers;
    return (struct tutti_shm_ends){
        .rank = peers->oob->rank,
        .peer = conn->peer->rank,
        .conn_index = (int)conn->conn_index,
        .sends = conn->sends,
        .may_pull = peers->settings->shm_pull && !peers->settings->p2p_disable,
        .may_map = peers->settings->shm_map && !peers->settings->p2p_disable,
        .settings = peers->settings,
        .peers_info = &peers->oob->peer_infos[conn->peer->rank],
        .fd_socket = &peers->fd_socket,
    };
}

/* ---- The thread that runs calls ---- */

static void offer_memory(struct tutti_connection *conn) {
    const struct tutti_peers *peers = conn->peer->peers;
    const struct tutti_peer_info *own = &peers->oob->peer_infos[peers->oob->rank];
    const struct tutti_peer_info *other = &peers->oob->peer_infos[conn->peer->rank];
    if (!tutti_peers_may_share_memory(own, other))
        return;
    conn->offer = tutti_shm_open_sender(describe_ends(conn), peers->neighbours);
    /* A refusal means that the peer is elsewhere, or has gone. */
    if (!conn->offer && errno != ECONNREFUSED)
        tutti_warn_once("rank %d cannot share memory, and uses the network instead: %s", peers->oob->rank,
                        tutti_errno_text(errno));
}

static void announce(struct tutti_connection *conn) {
    const struct tutti_peers *peers = conn->peer->peers;
    struct tutti_oob *oob = peers->oob;
    conn->announced = true;
    if (!conn->sends) {
        tutti_oob_post(oob, conn->peer->rank, TUTTI_HELLO, NULL, 0);
        return;
    }
    if (!serves_gpu(conn))
        offer_memory(conn);
    struct tutti_connection_note note = {.conn_index = conn->conn_index,
                                         .offers_memory = conn->offer != NULL,
                                         .device_count = (uint32_t)peers->network->usable_count,
                                         .nic_count = serves_gpu(conn) ? 1 : (uint32_t)peers->settings->net_devices};
    tutti_routes_tell(peers->network, &note);
    tutti_oob_post(oob, conn->peer->rank, TUTTI_CONNECTION_OPEN, &note, sizeof note);
}

/* Not before the network is used: most jobs on one host never do, and lose nothing. */
static void warn_of_slow_way(const struct tutti_peers *peers, int peer) {
    const struct tutti_peer_info *own = &peers->oob->peer_infos[peers->oob->rank],
                                 *other = &peers->oob->peer_infos[peer];
    if (*peers->network->fallback_reason && (own->domain != other->domain || own->sharing != other->sharing))
        tutti_warn_once("data goes between hosts over TCP, although %s. EFA and Slingshot need NCCL_NET_PLUGIN=ofi or "
                        "the vendor's plugin. NCCL_NET=Socket accepts TCP",
                        peers->network->fallback_reason);
    else if (own->fd_socket && other->fd_socket && !peers->settings->host_id && own->domain == other->domain &&
             own->sharing != other->sharing)
        tutti_warn_once("ranks on one host use the network in place of shared memory, since their users or their "
                        "values of NCCL_HOSTID differ");
}

static enum tutti_progress take_net_comms(struct tutti_connection *conn) {
    const struct tutti_peers *peers = conn->peer->peers;
    const struct tutti_peer_info *receiver = &peers->oob->peer_infos[conn->sends ? conn->peer->rank : peers->oob->rank];
    const char *problem = conn->problem;
    if (conn->offer)
        conn->offer->close(conn->offer);
    conn->offer = NULL;
    warn_of_slow_way(peers, conn->peer->rank);
    if (!problem)
        conn->transport =
            tutti_net_transport_open(peers->registry, &conn->net_comms, conn->sends,
                                     serves_gpu(conn) ? TUTTI_GPU_SMALL_BYTES : 0, &receiver->contact.secret, &problem);
    return problem ? tutti_connection_break(conn, problem) : TUTTI_MOVED;
}

enum tutti_progress tutti_connection_open(struct tutti_connection *conn) {
    if (!atomic_load_explicit(&conn->answered, memory_order_acquire)) {
        if (!conn->announced)
            announce(conn);
        else if (conn->sends)
            tutti_connector_check(conn->peer->peers->connector);
        return TUTTI_IDLE;
    }
    if (conn->networked)
        return take_net_comms(conn);
    struct tutti_transport **ready = conn->sends ? &conn->offer : &conn->arrival;
    conn->transport = *ready;
    *ready = NULL;
    return conn->transport ? TUTTI_MOVED : tutti_connection_break(conn, "it accepted memory that was not offered");
}

/* ---- The control thread ---- */

static void answer(struct tutti_connection *conn, const struct tutti_connection_note *request) {
    struct tutti_peers *peers = conn->peer->peers;
    struct tutti_connection_note reply = {.conn_index = conn->conn_index};
    if (request->offers_memory && peers->fd_socket.listener >= 0)
        conn->arrival = tutti_shm_open_receiver(describe_ends(conn));
    if (conn->arrival) {
        tutti_connection_answer(conn);
        tutti_oob_send(peers->oob, conn->peer->rank, TUTTI_CONNECTION_SHARED, &reply, sizeof reply);
        return;
    }
    if (request->offers_memory)
        tutti_warn_once("rank %d cannot map a peer's memory, and uses the network instead. Check its limits on open "
                        "files and address space",
                        peers->oob->rank);
    struct tutti_device_list devices = tutti_routes_choose(peers, conn->peer->rank, request);
    reply.device_count = (uint32_t)devices.count;
    reply.nic_count =
        (uint32_t)tutti_min(reply.device_count, tutti_min(request->nic_count, (size_t)peers->settings->net_devices));
    tutti_connector_add(peers->connector, conn, &reply, &devices);
}

static bool is_sensible(const struct tutti_peers *peers, enum tutti_message type,
                        const struct tutti_connection_note *note) {
    if (type == TUTTI_CONNECTION_HANDLE && note->device_count > (uint32_t)peers->network->usable_count)
        return false;
    if (note->conn_index >= TUTTI_CONN_KINDS &&
        (type == TUTTI_CONNECTION_SHARED || note->offers_memory || note->nic_count != 1))
        return false;
    return note->conn_index < TUTTI_CONNS_PER_PEER &&
           (type == TUTTI_CONNECTION_SHARED ||
            (note->device_count && note->nic_count && note->nic_count <= TUTTI_MAX_NICS_PER_CONNECTION));
}

bool tutti_peers_on_note(struct tutti_peers *peers, int from, enum tutti_message type,
                         const struct tutti_connection_note *note) {
    struct tutti_peer *peer = tutti_peers_get(peers, from);
    if (!peer || !is_sensible(peers, type, note))
        return false;
    struct tutti_connection *conn = &peer->conns[note->conn_index][type != TUTTI_CONNECTION_OPEN];
    if (conn->noted)
        return false;
    conn->noted = true;
    if (type == TUTTI_CONNECTION_OPEN)
        answer(conn, note);
    else if (type == TUTTI_CONNECTION_HANDLE)
        tutti_connector_add(peers->connector, conn, note, NULL);
    else
        tutti_connection_answer(conn);
    return true;
}
