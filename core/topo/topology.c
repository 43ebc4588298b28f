#include "core/topo/topology.h"

#include "core/topo/cpus.h"
#include "core/util/system.h"

enum { KIB = 1024, MIB = 1024 * KIB };
/* In microseconds: the latency of a plugin that reports none, and what software adds to a round and to a message. */
static const double usual_latency = 5, round_overhead = 2, message_overhead = 0.5;

struct tutti_link_figures tutti_link_figures_from(const struct tutti_link_settings *link) {
    return (struct tutti_link_figures){link->round_ns / 1e3, link->message_ns / 1e3, 1.0 / link->megabytes_per_second};
}

/* Rounds down to a power of two within the bounds. */
static size_t fit(double bytes, size_t least, size_t most) {
    while (most > least && (double)most > bytes)
        most /= 2;
    return most;
}

void tutti_topology_price(struct tutti_topology *topology, const struct tutti_settings *settings,
                          double megabits_per_second, double latency_us) {
    struct tutti_link_figures *network = &topology->network;
    struct tutti_net_sizes *sizes = &topology->sizes;
    topology->shared_memory = tutti_link_figures_from(&settings->shm_link);
    *network = tutti_link_figures_from(&settings->net_link);
    sizes->piece = (size_t)256 * KIB;
    sizes->window =
        (int)fit(TUTTI_FULL_WINDOW * network->round / network->byte / (double)sizes->piece, 1, TUTTI_FULL_WINDOW);
    topology->knows_speed = megabits_per_second > 0;
    if (topology->knows_speed) {
        struct tutti_link_figures wire = {(latency_us ? latency_us : usual_latency) + round_overhead, message_overhead,
                                          8 / megabits_per_second};
        sizes->piece = fit(wire.round / wire.byte, (size_t)64 * KIB, MIB);
        sizes->window = TUTTI_FULL_WINDOW;
        if (!tutti_settings_find(settings, "TUTTI_NET_ROUND_NS"))
            network->round = wire.round;
        if (!tutti_settings_find(settings, "TUTTI_NET_MESSAGE_NS"))
            network->message = wire.message;
        if ((topology->prices_the_wire = !tutti_settings_find(settings, "TUTTI_NET_MB_PER_S")))
            network->byte = wire.byte;
    }
    sizes->message_piece = fit(128.0 * MIB / topology->nranks, (size_t)32 * KIB, sizes->piece);
    sizes->eager = fit(32.0 * MIB / topology->nranks, (size_t)8 * KIB, (size_t)128 * KIB);
}

/* A rank that shares no memory is a host of its own. */
static uint64_t host_key(const void *infos, int rank) {
    const struct tutti_peer_info *info = (const struct tutti_peer_info *)infos + rank;
    return info->fd_socket ? tutti_hash(info->sharing, &info->domain, sizeof info->domain) : (uint64_t)rank;
}

static uint64_t node_key(const void *infos, int rank) {
    return (uint64_t)((const struct tutti_peer_info *)infos)[rank].numa_node;
}

static uint64_t cache_key(const void *infos, int rank) {
    return node_key(infos, rank) << 16 | (uint16_t)((const struct tutti_peer_info *)infos)[rank].cache;
}

static bool find_caches(struct tutti_topology *topology, const struct tutti_peer_info *infos) {
    bool knows_caches = true, knows_nodes = true;
    for (const struct tutti_peer_info *info = infos; info < infos + topology->nranks; info++) {
        knows_caches &= info->cache >= 0;
        knows_nodes &= info->numa_node >= 0;
    }
    return topology->on_gpu || topology->networked || !(knows_caches || knows_nodes) ||
           tutti_hosts_build_in_key_order(&topology->caches, topology->nranks, knows_caches ? cache_key : node_key,
                                          infos);
}

void tutti_topology_group_by_cache(struct tutti_topology *topology) {
    topology->hosts = topology->rails.hosts = topology->caches;
    topology->sizes.window = 1; /* shared memory does not buffer a pipeline's slices */
    topology->knows_speed = topology->prices_the_wire = topology->keeps_to_rails = false;
    topology->networked = topology->hosts_are_caches = true;
}

bool tutti_topology_build(struct tutti_topology *topology, const struct tutti_peer_info *infos, int nranks,
                          const struct tutti_settings *settings, bool on_gpu) {
    size_t latency_us = 0, most_devices = SIZE_MAX;
    *topology = (struct tutti_topology){
        .nranks = nranks, .ranks_per_cpu = tutti_ranks_per_cpu(infos, nranks, 0), .on_gpu = on_gpu};
    for (const struct tutti_peer_info *info = infos; info < infos + nranks; info++) {
        latency_us = tutti_max(latency_us, info->nics.latency_us);
        most_devices = tutti_min(most_devices, info->nics.most_devices);
        topology->keeps_to_rails |= info->nics.keeps_to_rails;
    }
    if (!tutti_hosts_build(&topology->hosts, nranks, host_key, infos) ||
        !tutti_rails_build(&topology->rails, &topology->hosts, infos, on_gpu, (int)most_devices))
        return false;
    topology->networked = topology->hosts.count > 1;
    tutti_topology_price(topology, settings, topology->rails.slowest_rank, (double)latency_us);
    return find_caches(topology, infos);
}

void tutti_topology_free(struct tutti_topology *topology) {
    tutti_hosts_free(&topology->hosts);
    tutti_hosts_free(&topology->caches);
    tutti_rails_free(&topology->rails);
}
