#include "core/topo/topology.h"

#include "core/topo/cpus.h"
#include "core/util/system.h"

struct tutti_link_figures tutti_link_figures_from(const struct tutti_link_settings *link) {
    return (struct tutti_link_figures){link->round_ns / 1e3, link->message_ns / 1e3, 1.0 / link->megabytes_per_second};
}

/* A rank that shares no memory is a host of its own. */
static uint64_t host_key(const void *infos, int rank) {
    const struct tutti_peer_info *info = (const struct tutti_peer_info *)infos + rank;
    return info->fd_socket ? tutti_hash(info->sharing, &info->domain, sizeof info->domain) : (uint64_t)rank;
}

bool tutti_topology_build(struct tutti_topology *topology, const struct tutti_peer_info *infos, int nranks,
                          const struct tutti_settings *settings) {
    *topology = (struct tutti_topology){.nranks = nranks,
                                        .ranks_per_cpu = tutti_ranks_per_cpu(infos, nranks, 0),
                                        .shared_memory = tutti_link_figures_from(&settings->shm_link),
                                        .network = tutti_link_figures_from(&settings->net_link)};
    bool is_built = tutti_hosts_build(&topology->hosts, nranks, host_key, infos);
    topology->networked = topology->hosts.count > 1;
    return is_built;
}
