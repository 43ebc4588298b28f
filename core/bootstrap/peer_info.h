/* Filling in a rank's peer info, and what the peer infos of all peer infos tells. */
#ifndef TUTTI_BOOTSTRAP_PEER_INFO_H
#define TUTTI_BOOTSTRAP_PEER_INFO_H

#include "core/bootstrap/protocol.h"
#include "core/util/health.h"
#include "core/util/settings.h"

/* Describes the calling thread and its host. The contact and the descriptor socket are left to the caller. */
void tutti_peer_info_fill(struct tutti_peer_info *info, const struct tutti_settings *settings, const char *network);

/* Fails `health` if two ranks differ in something that all must agree on. */
void tutti_peer_infos_check(const struct tutti_peer_info *peer_infos, int nranks, struct tutti_health *health);

static inline bool tutti_peers_may_share_memory(const struct tutti_peer_info *a, const struct tutti_peer_info *b) {
    return a->fd_socket && b->fd_socket && a->sharing == b->sharing;
}

/* How many other ranks this one is expected to share memory with. */
int tutti_peer_infos_neighbours(const struct tutti_peer_info *peer_infos, int nranks, int rank);
/* How many ranks each node has, if they are consecutive and the same number; otherwise 0. */
int tutti_peer_infos_node_size(const struct tutti_peer_info *peer_infos, int nranks);
/* How many ranks may run on each of this one's CPUs. */
double tutti_peer_infos_ranks_per_cpu(const struct tutti_peer_info *peer_infos, int nranks, int rank);

#endif
