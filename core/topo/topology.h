/* The topology is what plans, the cost model and the net transport know about the hosts and their links. Every rank
 * derives the same one from the peer infos. A communicator owns one for host buffers, and one for its GPU. */
#ifndef TUTTI_TOPO_TOPOLOGY_H
#define TUTTI_TOPO_TOPOLOGY_H

#include "core/topo/rails.h"
#include "core/util/settings.h"

/* These are the costs of a round, of a message and of a byte, in microseconds. */
struct tutti_link_figures {
    double round, message, byte;
};

/* This many pieces in flight keep a fast network busy, if a piece takes about one latency to leave. */
enum { TUTTI_FULL_WINDOW = 8 };

/* These are the sizes in which data crosses the network. A piece is one message of a large transfer. */
struct tutti_net_sizes {
    size_t piece;         /* of a collective */
    size_t message_piece; /* of a send, which is smaller in a large job, so that memory for all peers stays bounded */
    size_t eager;         /* the largest transfer that goes into receives which are posted in advance */
    int window;           /* the pieces that a collective on host buffers keeps in flight */
};

struct tutti_topology {
    int nranks;
    struct tutti_hosts hosts; /* a copy of the topology shares these tables, and those of the rails */
    struct tutti_rails rails;
    /* On a single host, these are the ranks that share a last-level cache, node after NUMA node. If the ranks are not
     * bound to caches, they are grouped by node. The table is empty if there is nothing to group by. */
    struct tutti_hosts caches;
    double ranks_per_cpu; /* at rank 0 */
    struct tutti_link_figures shared_memory, network;
    struct tutti_net_sizes sizes;
    bool networked;       /* there is more than one host */
    bool knows_speed;     /* the plugin reports it, and is not the sockets */
    bool prices_the_wire; /* the network's figures leave out the copies that a host rank makes at each end */
    bool keeps_to_rails;  /* NCCL_CROSS_NIC=0 */
    bool on_gpu;
    bool hosts_are_caches; /* see tutti_topology_group_by_cache */
    /* tutti_policy_apply sets these two in a plan cache's own copy. */
    bool batch_invariant; /* a reduction must fold all its elements in the same order */
    bool narrow_partials; /* partial sums of 16-bit floats may cross the network in 16 bits */
};

/* Returns false if memory ran out. The topology must be freed even then. */
bool tutti_topology_build(struct tutti_topology *topology, const struct tutti_peer_info *infos, int nranks,
                          const struct tutti_settings *settings, bool on_gpu);
/* In a copy of a topology that has caches, this puts those in the hosts' place. The plans with two levels then take an
 * element out of a cache only once, as they would out of a host. */
void tutti_topology_group_by_cache(struct tutti_topology *topology);
void tutti_topology_free(struct tutti_topology *topology);
struct tutti_link_figures tutti_link_figures_from(const struct tutti_link_settings *link);
/* Sets the figures and the sizes, from a rank's bandwidth and the latency as the plugin reports them, or else 0. */
void tutti_topology_price(struct tutti_topology *topology, const struct tutti_settings *settings,
                          double megabits_per_second, double latency_us);

#endif
