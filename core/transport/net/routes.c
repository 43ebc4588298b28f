#include "core/transport/net/routes.h"

#include "core/transport/net/engine.h"
#include "plugins/common/handshake.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

enum { ADDRESSES = TUTTI_MAX_INTERFACES };
enum prospect { OWN_ADDRESS_TOO, NO_ROUTE, ROUTED };

/* Returns the index, among the usable devices, of the one with that address, or -1. */
static int find_device(const struct tutti_network *network, const struct tutti_address *address) {
    for (int i = 0; i < ADDRESSES; i++)
        if (address->family && address->family == network->addresses[i].family &&
            memcmp(address->ip, network->addresses[i].ip, sizeof address->ip) == 0)
            return i;
    return -1;
}

/* Returns the index of the device by which the kernel would reach that address, or -1. */
static int find_route(const struct tutti_network *network, const struct tutti_address *remote) {
    struct tutti_address local;
    return remote->family && !tutti_address_towards(remote, &local) ? find_device(network, &local) : -1;
}

static void judge_devices(const struct tutti_peers *peers, const struct tutti_address *remotes,
                          enum prospect prospects[ADDRESSES]) {
    for (int i = 0; i < ADDRESSES; i++)
        prospects[i] = NO_ROUTE;
    for (int i = 0, device; i < ADDRESSES; i++)
        if ((device = find_route(peers->network, &remotes[i])) >= 0)
            prospects[device] = ROUTED;
    /* Peers are known to reach the device on which this rank's control thread listens. */
    int control = find_device(peers->network, &peers->oob->peer_infos[peers->oob->rank].contact.address);
    if (control >= 0)
        prospects[control] = ROUTED;
    for (int i = 0, device; i < ADDRESSES; i++)
        if ((device = find_device(peers->network, &remotes[i])) >= 0)
            prospects[device] = OWN_ADDRESS_TOO;
}

static bool goes_by_routes(const struct tutti_network *network) {
    return network->addresses->family && network->usable_count > 1;
}

/* Returns the rails of the sockets that are likeliest to reach the sender, or 0 if devices pair up by rail. */
static uint32_t find_routed(const struct tutti_connection *conn, const struct tutti_note *offer) {
    const struct tutti_peers *peers = conn->peer->peers;
    const struct tutti_peer_info *infos = peers->oob->peer_infos;
    enum prospect prospects[TUTTI_MAX_NET_DEVICES] = {0}, best = OWN_ADDRESS_TOO;
    uint32_t routed = 0;
    if (!goes_by_routes(peers->network) || infos[conn->peer->rank].domain == infos[peers->oob->rank].domain)
        return 0;
    judge_devices(peers, offer->addresses, prospects);
    for (int i = 0; i < peers->network->usable_count; i++)
        best = prospects[i] > best ? prospects[i] : best;
    for (int i = 0; i < peers->network->usable_count; i++)
        routed |= (uint32_t)(prospects[i] == best) << i;
    return routed;
}

struct tutti_route tutti_routes_usual(const struct tutti_connection *conn) {
    const struct tutti_oob *oob = conn->peer->peers->oob;
    const struct tutti_topology *topology = tutti_engine_of(conn)->topology;
    const int from = conn->sends ? oob->rank : conn->peer->rank, to = conn->sends ? conn->peer->rank : oob->rank;
    const uint32_t senders = topology->rails.devices[from], receivers = topology->rails.devices[to];
    const uint32_t common = topology->on_gpu && !topology->keeps_to_rails ? 0 : tutti_common_rails(conn);
    /* The best rails are both ranks' own. Then come one rank's that are near the other too, and then far ones. */
    const uint32_t choices[] = {senders & receivers,
                                senders & tutti_near_rails(&oob->peer_infos[to], topology->on_gpu),
                                receivers & tutti_near_rails(&oob->peer_infos[from], topology->on_gpu),
                                receivers & common,
                                senders & common,
                                common};
    for (size_t i = 0; i < TUTTI_LENGTH(choices); i++)
        if (choices[i])
            return (struct tutti_route){choices[i], choices[i]};
    return (struct tutti_route){senders, receivers};
}

static uint32_t narrow(uint32_t rails, uint32_t wanted) {
    return rails & wanted ? rails & wanted : rails;
}

/* A process may have many communicators. The lowest free descriptor shows how many it has in use. */
static bool has_descriptors_to_spare(const struct tutti_oob *oob) {
    struct rlimit limit;
    const int lowest_free = fcntl(oob->loop.doorbell, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (lowest_free >= 0)
        close(lowest_free);
    return lowest_free >= 0 && getrlimit(RLIMIT_NOFILE, &limit) == 0 && (rlim_t)lowest_free < limit.rlim_cur / 4;
}

/* A cloud caps each TCP flow. A large job has many flows anyway, and no descriptors to spare. */
static uint32_t count_streams(const struct tutti_connection *conn) {
    const struct tutti_peers *peers = conn->peer->peers;
    const struct tutti_oob *oob = peers->oob;
    if (!tutti_network_is_sockets(peers->network))
        return 1;
    if (peers->settings->socket_streams > 0)
        return (uint32_t)peers->settings->socket_streams;
    if (oob->peer_infos[oob->rank].domain == oob->peer_infos[conn->peer->rank].domain || !has_descriptors_to_spare(oob))
        return 1;
    return oob->nranks <= 16 ? 4 : oob->nranks <= 64 ? 2 : 1;
}

void tutti_routes_choose(const struct tutti_connection *conn, struct tutti_note *offer) {
    const struct tutti_peers *peers = conn->peer->peers;
    const struct tutti_nic_info *theirs = &peers->oob->peer_infos[conn->peer->rank].nics;
    const int *host_of = tutti_engine_of(conn)->topology->hosts.host_of;
    const uint32_t routed = find_routed(conn, offer), spare = routed ? routed : tutti_common_rails(conn);
    struct tutti_route route = tutti_routes_usual(conn);
    size_t most = tutti_min((size_t)peers->settings->net_devices, theirs->most_devices);
    if (offer->attempt && !offer->is_probe && spare) {
        route.sender = route.receiver = narrow(spare, ~offer->mask);
        most = TUTTI_MAX_LANES;
    } else if (routed) {
        route.receiver = narrow(routed, tutti_engine_of(conn)->topology->rails.devices[peers->oob->rank]);
    }
    if (routed) /* the sender goes by its own routes, and this is only for want of one */
        route.sender = narrow(theirs->all | !theirs->all, route.receiver);
    offer->lane_count = (uint32_t)tutti_max(1, tutti_min(most, (size_t)__builtin_popcount(route.receiver)));
    offer->lane_count =
        (uint32_t)tutti_min(offer->lane_count, (size_t)__builtin_popcount(routed ? theirs->all | 1 : route.sender));
    if (!conn->is_ready && !tutti_connection_is_gpus(conn))
        tutti_log(NCCL_LOG_INFO, "rank %d receives from rank %d through %s, on %u of its devices", peers->oob->rank,
                  conn->peer->rank, peers->network->name, offer->lane_count);
    if (!offer->is_bulk && (!offer->attempt || offer->is_probe))
        offer->lane_count = 1;
    else if (offer->is_bulk) /* each device gets equally many */
        offer->lane_count *= (uint32_t)tutti_max(count_streams(conn) / offer->lane_count, 1);
    /* A rank that has several devices starts with another one for each host. */
    for (uint32_t i = 0; i < offer->lane_count; i++) {
        int turn = host_of[peers->oob->rank] + host_of[conn->peer->rank] + (int)i;
        offer->rails[i].sender = (uint8_t)tutti_nth_rail(route.sender, turn);
        offer->rails[i].receiver = (uint8_t)tutti_nth_rail(route.receiver, turn);
    }
}

int tutti_routes_device_towards(const struct tutti_network *network, const struct tutti_note *answer, uint32_t lane) {
    struct tutti_address remote;
    bool has_address = goes_by_routes(network) && tutti_handle_address(answer->handles[lane], "TuttiS", &remote);
    int found = has_address ? find_route(network, &remote) : -1;
    return found < 0 ? network->device_on[answer->rails[lane].sender] : network->usable[found];
}
