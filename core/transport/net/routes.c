#include "core/transport/net/routes.h"

#include "plugins/common/handshake.h"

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

static void judge_devices(const struct tutti_peers *peers, const struct tutti_net_details *request,
                          enum prospect prospects[ADDRESSES]) {
    struct tutti_address remotes[ADDRESSES];
    memcpy(remotes, request->handles, sizeof remotes);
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

struct tutti_device_list tutti_routes_choose(const struct tutti_peers *peers, int peer,
                                             const struct tutti_net_details *request) {
    const struct tutti_network *network = peers->network;
    const struct tutti_peer_info *peer_infos = peers->oob->peer_infos;
    enum prospect prospects[TUTTI_MAX_NET_DEVICES] = {0}, best = OWN_ADDRESS_TOO;
    struct tutti_device_list chosen = {0};
    if (network->addresses->family && network->usable_count > 1 &&
        peer_infos[peer].domain != peer_infos[peers->oob->rank].domain)
        judge_devices(peers, request, prospects);
    for (int i = 0; i < network->usable_count; i++)
        best = prospects[i] > best ? prospects[i] : best;
    for (int i = 0; i < network->usable_count && (uint32_t)chosen.count < request->device_count; i++)
        if (prospects[i] == best)
            chosen.devices[chosen.count++] = network->usable[i];
    return chosen;
}

int tutti_routes_device_towards(const struct tutti_network *network, const void *handle, int otherwise) {
    struct tutti_address remote;
    bool has_choice = network->addresses->family && network->usable_count > 1;
    int found = has_choice && tutti_handle_address(handle, "TuttiS", &remote) ? find_route(network, &remote) : -1;
    return found < 0 ? otherwise : network->usable[found];
}
