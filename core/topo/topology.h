/* The topology is what plans and the cost model know about the hosts and their links. Every rank derives the same one
 * from the peer infos, and its communicator owns it. */
#ifndef TUTTI_TOPO_TOPOLOGY_H
#define TUTTI_TOPO_TOPOLOGY_H

#include "core/bootstrap/protocol.h"
#include "core/topo/hosts.h"
#include "core/util/settings.h"

/* These are the costs of a round, of a message and of a byte, in microseconds. */
struct tutti_link_figures {
    double round, message, byte;
};

struct tutti_topology {
    int nranks;
    struct tutti_hosts hosts; /* a copy of the topology shares these tables */
    double ranks_per_cpu;     /* at rank 0 */
    struct tutti_link_figures shared_memory, network;
    bool networked; /* there is more than one host */
    /* A plan cache sets these two in its own copy. */
    bool on_gpu;
    bool batch_invariant; /* a reduction must fold all its elements in the same order */
};

/* Returns false if memory ran out. To free the topology, call tutti_hosts_free on its `hosts`. */
bool tutti_topology_build(struct tutti_topology *topology, const struct tutti_peer_info *infos, int nranks,
                          const struct tutti_settings *settings);
struct tutti_link_figures tutti_link_figures_from(const struct tutti_link_settings *link);

#endif
