/* Fills in this rank's peer info, and checks that the settings in all ranks' peer infos agree. */
#ifndef TUTTI_BOOTSTRAP_PEER_INFO_H
#define TUTTI_BOOTSTRAP_PEER_INFO_H

#include "core/bootstrap/protocol.h"
#include "core/util/health.h"
#include "core/util/settings.h"

/* Describes the process, its host and its settings. Higher layers add the CPUs, the Unix socket and the device. */
void tutti_peer_info_fill(struct tutti_peer_info *info, const struct tutti_settings *settings, const char *network);
/* Fails `health` if two ranks differ in something that all must agree on. */
void tutti_peer_infos_check(const struct tutti_peer_info *peer_infos, int nranks, struct tutti_health *health);

static inline bool tutti_peers_may_share_memory(const struct tutti_peer_info *a, const struct tutti_peer_info *b) {
    return a->fd_socket && b->fd_socket && a->sharing == b->sharing;
}

static inline bool tutti_peers_share_process(const struct tutti_peer_info *a, const struct tutti_peer_info *b) {
    return a->machine == b->machine && a->process == b->process;
}

#endif
