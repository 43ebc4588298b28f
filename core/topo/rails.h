/* Rails: which network devices each rank uses, and which ranks of different hosts work together.
 *
 * A set of devices is a mask with a bit for each rail. The ranks of a host that are near the same devices divide them.
 * Every rank computes the same answer from the peer infos. */
#ifndef TUTTI_TOPO_RAILS_H
#define TUTTI_TOPO_RAILS_H

#include "core/bootstrap/protocol.h"
#include "core/topo/hosts.h"

struct tutti_rails {
    /* These are the same hosts, with their ranks reordered so that equal local indices share a device where they can.
     */
    struct tutti_hosts hosts;
    uint32_t *devices; /* by rank */
    /* This is the bandwidth of the rank that has least, in Mbit/s. It is 0 if some rank's plugin reports none. */
    double slowest_rank;
};

/* Returns false if memory ran out. One transfer is spread over at most `most_devices`. */
bool tutti_rails_build(struct tutti_rails *rails, const struct tutti_hosts *hosts, const struct tutti_peer_info *infos,
                       bool on_gpu, int most_devices);
void tutti_rails_free(struct tutti_rails *rails);

/* Returns the rails that are near the rank's CPUs or its GPU. There is at least one. */
uint32_t tutti_near_rails(const struct tutti_peer_info *info, bool on_gpu);
/* Returns the number of the mask's set bit with that index, counting from the lowest and round again. */
int tutti_nth_rail(uint32_t mask, int index);

#endif
