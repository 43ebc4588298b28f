#include "tests/support/placement.h"

#include "tests/support/harness.h"
#include "tests/support/random.h"

struct placement {
    int nranks, per_host;
    uint64_t seed;
};

static uint64_t host_of(const void *context, int rank) {
    const struct placement *placement = context;
    uint64_t chance = placement->seed * 1000003 + (uint64_t)rank;
    int host_count = (placement->nranks - 1) / placement->per_host + 1;
    return placement->seed ? random_below(&chance, (uint64_t)host_count) : (uint64_t)(rank / placement->per_host);
}

struct tutti_hosts place_ranks(int nranks, int per_host, uint64_t seed) {
    static struct placement last;
    static struct tutti_hosts hosts;
    const struct placement wanted = {nranks, per_host ? per_host : 1, seed};
    if (last.nranks != nranks || last.per_host != wanted.per_host || last.seed != seed) {
        last = wanted;
        tutti_hosts_free(&hosts);
        assert_true(tutti_hosts_build(&hosts, nranks, host_of, &last));
    }
    return hosts;
}

struct tutti_hosts shuffle_places(const struct tutti_hosts *hosts) {
    static struct tutti_hosts shuffled;
    tutti_hosts_free(&shuffled);
    assert_true(tutti_hosts_copy(&shuffled, hosts));
    for (int rank = 0; rank < hosts->first[hosts->count]; rank++) {
        int host = hosts->host_of[rank], size = tutti_host_size(hosts, host);
        shuffled.local_index[rank] = (size - 1 - hosts->local_index[rank] + host) % size;
        shuffled.ranks[hosts->first[host] + shuffled.local_index[rank]] = rank;
    }
    return shuffled;
}
