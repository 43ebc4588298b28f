/* The table from ranks to hosts. Here a host is a set of ranks that expect to share memory. Hosts are numbered in the
 * order of their lowest ranks, and a rank's local index is its place among the ranks of its host. Hosts may differ in
 * size, and their ranks need not be consecutive. */
#ifndef TUTTI_TOPO_HOSTS_H
#define TUTTI_TOPO_HOSTS_H

#include <stdbool.h>
#include <stdint.h>

struct tutti_hosts {
    int count, smallest, largest; /* the number of hosts, and the fewest and the most ranks on one */
    bool are_consecutive;         /* each host has a run of consecutive ranks */
    int *host_of, *local_index;   /* by rank */
    int *ranks;                   /* host after host, each in rising order */
    int *first;                   /* by host, where its ranks start in `ranks`. A last entry marks the end. */
};

/* Ranks for which `key_of` gives the same value share a host. Returns false if memory ran out. */
bool tutti_hosts_build(struct tutti_hosts *hosts, int nranks, uint64_t (*key_of)(const void *context, int rank),
                       const void *context);
/* Does the same, but numbers the hosts in the order of their keys. */
bool tutti_hosts_build_in_key_order(struct tutti_hosts *hosts, int nranks,
                                    uint64_t (*key_of)(const void *context, int rank), const void *context);
bool tutti_hosts_copy(struct tutti_hosts *copy, const struct tutti_hosts *hosts);
void tutti_hosts_free(struct tutti_hosts *hosts);

static inline int tutti_host_size(const struct tutti_hosts *hosts, int host) {
    return hosts->first[host + 1] - hosts->first[host];
}

static inline bool tutti_hosts_share(const struct tutti_hosts *hosts, int rank, int other) {
    return hosts->host_of[rank] == hosts->host_of[other];
}

static inline int tutti_rank_on_host(const struct tutti_hosts *hosts, int host, int local_index) {
    return hosts->ranks[hosts->first[host] + local_index];
}

#endif
