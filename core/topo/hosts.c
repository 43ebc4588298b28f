#include "core/topo/hosts.h"

#include <stdlib.h>

struct keyed_rank {
    uint64_t key;
    int rank;
};

static int compare_keyed_ranks(const void *first, const void *second) {
    const struct keyed_rank *a = first, *b = second;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->rank - b->rank;
}

bool tutti_hosts_build(struct tutti_hosts *hosts, int nranks, uint64_t (*key_of)(const void *context, int rank),
                       const void *context) {
    size_t count = (size_t)nranks;
    struct keyed_rank *sorted = malloc(count * sizeof *sorted);
    int *tables = sorted ? calloc(4 * count + 1, sizeof *tables) : NULL;
    if (!tables) {
        free(sorted);
        return false;
    }
    *hosts = (struct tutti_hosts){.smallest = nranks,
                                  .host_of = tables,
                                  .local_index = tables + count,
                                  .ranks = tables + 2 * count,
                                  .first = tables + 3 * count};
    for (int rank = 0; rank < nranks; rank++)
        sorted[rank] = (struct keyed_rank){key_of(context, rank), rank};
    qsort(sorted, count, sizeof *sorted, compare_keyed_ranks);
    /* At first host_of holds the lowest rank of each rank's host. */
    for (int i = 0, start = 0; i < nranks; i++) {
        start = sorted[i].key == sorted[start].key ? start : i;
        hosts->host_of[sorted[i].rank] = sorted[start].rank;
        hosts->local_index[sorted[i].rank] = i - start;
    }
    free(sorted);
    for (int rank = 0; rank < nranks; rank++) {
        hosts->host_of[rank] = hosts->local_index[rank] ? hosts->host_of[hosts->host_of[rank]] : hosts->count++;
        hosts->first[hosts->host_of[rank] + 1]++;
    }
    for (int host = 0; host < hosts->count; host++) {
        int size = hosts->first[host + 1];
        hosts->smallest = size < hosts->smallest ? size : hosts->smallest;
        hosts->largest = size > hosts->largest ? size : hosts->largest;
        hosts->first[host + 1] += hosts->first[host];
    }
    for (int rank = 0; rank < nranks; rank++)
        hosts->ranks[hosts->first[hosts->host_of[rank]] + hosts->local_index[rank]] = rank;
    return true;
}

void tutti_hosts_free(struct tutti_hosts *hosts) {
    free(hosts->host_of);
    *hosts = (struct tutti_hosts){0};
}

/* The sender's host deals its devices out to its ranks in order. A rank that gets several varies them by the peer. */
int tutti_hosts_first_device(const struct tutti_hosts *hosts, int sender, int receiver, int device_count) {
    int host = hosts->host_of[sender], variation = (host + hosts->host_of[receiver]) % device_count;
    return (hosts->local_index[sender] * device_count + variation) / tutti_host_size(hosts, host);
}
