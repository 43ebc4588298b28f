/* Tables of hosts for made-up placements of ranks. */
#ifndef TUTTI_TESTS_PLACEMENT_H
#define TUTTI_TESTS_PLACEMENT_H

#include "core/topo/hosts.h"

/* With a seed of 0, each host in turn gets `per_host` ranks. With another seed, the ranks are dealt at random to that
 * many hosts, which then differ in size. With `per_host` 0, each rank is alone. The next call may free the tables. */
struct tutti_hosts place_ranks(int nranks, int per_host, uint64_t seed);

/* Returns the same hosts, each with its ranks in another order. The tables last until the next call. */
struct tutti_hosts shuffle_places(const struct tutti_hosts *hosts);

#endif
