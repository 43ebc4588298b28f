/* The handshake for the network. The sender says how many devices it has, the receiver's connector listens and answers
 * with its handles, and the sender's connector connects to those. */

#include "core/transport/connection.h"
#include "core/transport/net/connector.h"

static uint32_t most_nics(const struct tutti_connection *conn) {
    return conn->conn_index < TUTTI_CONN_KINDS ? (uint32_t)conn->peer->peers->settings->net_devices : 1;
}

static bool offer(void *context, struct tutti_connection *conn, void *details) {
    const struct tutti_network *network = conn->peer->peers->network;
    struct tutti_net_details *own = details;
    own->device_count = (uint32_t)network->usable_count;
    own->nic_count = most_nics(conn);
    _Static_assert(sizeof network->addresses <= sizeof own->handles, "the addresses do not fit");
    memcpy(own->handles, network->addresses, sizeof network->addresses);
    return true;
}

static enum tutti_outcome accept_offer(void *context, struct tutti_connection *conn, const struct tutti_setup *offer,
                                       void *details) {
    const struct tutti_net_details *theirs = (const void *)offer->details;
    struct tutti_net_details *own = details;
    if (!theirs->device_count || !theirs->nic_count)
        return TUTTI_REFUSED;
    struct tutti_device_list devices = tutti_routes_choose(conn->peer->peers, conn->peer->rank, theirs);
    own->device_count = (uint32_t)devices.count;
    own->nic_count = (uint32_t)tutti_min(own->device_count, tutti_min(theirs->nic_count, most_nics(conn)));
    tutti_connector_add(conn->peer->peers->connector, conn, own, &devices);
    return TUTTI_PENDING;
}

static bool complete(void *context, struct tutti_connection *conn, const struct tutti_setup *answer) {
    const struct tutti_peers *peers = conn->peer->peers;
    const struct tutti_net_details *theirs = (const void *)answer->details;
    bool works = answer->works && theirs->nic_count && theirs->nic_count <= most_nics(conn) && theirs->device_count &&
                 theirs->device_count <= (uint32_t)peers->network->usable_count;
    if (works)
        tutti_connector_add(peers->connector, conn, theirs, NULL);
    return works;
}

const struct tutti_handshake_table tutti_net_handshake = {TUTTI_VIA_NET, true, offer, accept_offer, complete};

/* The warnings wait until the network is used. Most jobs on one host never use it, and lose nothing. */
static void warn_of_slow_transport(const struct tutti_peers *peers, int peer) {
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

enum tutti_progress tutti_net_finish_setup(struct tutti_connection *conn) {
    const struct tutti_peers *peers = conn->peer->peers;
    const struct tutti_peer_info *receiver = &peers->oob->peer_infos[conn->sends ? conn->peer->rank : peers->oob->rank];
    const char *problem = conn->problem;
    warn_of_slow_transport(peers, conn->peer->rank);
    if (!problem)
        conn->transport = tutti_net_transport_open(&peers->network->plugin, peers->registry, &conn->net_comms,
                                                   conn->sends, peers->options[conn->conn_index].unbuffered_above,
                                                   &receiver->contact.secret, &problem);
    return problem ? tutti_connection_break(conn, problem) : TUTTI_MOVED;
}
