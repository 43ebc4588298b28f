#include "core/topo/hosts.h"

#include <stdlib.h>
#include <string.h>

struct keyed_rank {
    uint64_t key;
    int rank;
};

static int compare_keyed_ranks(const void *first, const void *second) {
    const struct keyed_rank *a = first, *b = second;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

static bool allocate_tables(struct tutti_hosts *hosts, size_t nranks) {
    if (!(hosts->host_of = calloc(4 * nranks + 1, sizeof(int))))
        return false;
    hosts->local_index = hosts->host_of + nranks;
    hosts->ranks = hosts->host_of + 2 * nranks;
    hosts->first = hosts->host_of + 3 * nranks;
    return true;
}

static bool build(struct tutti_hosts *hosts, int nranks, uint64_t (*key_of)(const void *context, int rank),
                  const void *context, bool in_key_order) {
    size_t count = (size_t)nranks;
    struct keyed_rank *sorted = malloc(count * sizeof *sorted);
    *hosts = (struct tutti_hosts){.smallest = nranks, .are_consecutive = true};
    if (!sorted || !allocate_tables(hosts, count)) {
        free(sorted);
        return false;
    }
    for (int rank = 0; rank < nranks; rank++)
        sorted[rank] = (struct keyed_rank){key_of(context, rank), rank};
    qsort(sorted, count, sizeof *sorted, compare_keyed_ranks);
    /* At first host_of holds the lowest rank of each rank's host. */
    for (int i = 0, start = 0; i < nranks; i++) {
        start = sorted[i].key == sorted[start].key ? start : i;
        hosts->host_of[sorted[i].rank] = sorted[start].rank;
        hosts->local_index[sorted[i].rank] = i - start;
    }
    for (int i = 0; i < nranks; i++) {
        const int rank = in_key_order ? sorted[i].rank : i;
        hosts->host_of[rank] = hosts->local_index[rank] ? hosts->host_of[hosts->host_of[rank]] : hosts->count++;
        hosts->first[hosts->host_of[rank] + 1]++;
    }
    free(sorted);
    for (int host = 0; host < hosts->count; host++) {
        int size = hosts->first[host + 1];
        hosts->smallest = size < hosts->smallest ? size : hosts->smallest;
        hosts->largest = size > hosts->largest ? size : hosts->largest;
        hosts->first[host + 1] += hosts->first[host];
    }
    for (int rank = 0; rank < nranks; rank++) {
        int place = hosts->first[hosts->host_of[rank]] + hosts->local_index[rank];
        hosts->ranks[place] = rank;
        hosts->are_consecutive &= place == rank;
    }
    return true;
}

bool tutti_hosts_build(struct tutti_hosts *hosts, int nranks, uint64_t (*key_of)(const void *context, int rank),
                       const void *context) {
    return build(hosts, nranks, key_of, context, false);
}

bool tutti_hosts_build_in_key_order(struct tutti_hosts *hosts, int nranks,
                                    uint64_t (*key_of)(const void *context, int rank), const void *context) {
    return build(hosts, nranks, key_of, context, true);
}

bool tutti_hosts_copy(struct tutti_hosts *copy, const struct tutti_hosts *hosts) {
    size_t count = (size_t)hosts->first[hosts->count];
    *copy = *hosts;
    if (!allocate_tables(copy, count))
        return false;
    memcpy(copy->host_of, hosts->host_of, (4 * count + 1) * sizeof(int));
    return true;
}

void tutti_hosts_free(struct tutti_hosts *hosts) {
    free(hosts->host_of);
    *hosts = (struct tutti_hosts){0};
}
