#include "core/topo/rails.h"

#include <stdlib.h>
#include <string.h>

int tutti_nth_rail(uint32_t mask, int index) {
    for (index %= __builtin_popcount(mask); index; index--)
        mask &= mask - 1;
    return __builtin_ctz(mask);
}

uint32_t tutti_near_rails(const struct tutti_peer_info *info, bool on_gpu) {
    return info->nics.near[on_gpu] ? info->nics.near[on_gpu] : info->nics.all | !info->nics.all;
}

/* Returns how many devices the rank has to itself, which is a fraction if it shares one. */
static double deal_devices(struct tutti_rails *rails, const struct tutti_hosts *hosts,
                           const struct tutti_peer_info *infos, int rank, bool on_gpu) {
    const uint32_t near = tutti_near_rails(&infos[rank], on_gpu);
    const int host = hosts->host_of[rank], count = __builtin_popcount(near);
    int place = 0, sharers = 1;
    for (int index = 0; index < tutti_host_size(hosts, host); index++) {
        int other = tutti_rank_on_host(hosts, host, index);
        bool is_alike = other != rank && tutti_near_rails(&infos[other], on_gpu) == near;
        place += is_alike && other < rank;
        sharers += is_alike;
    }
    int device = place * count / sharers;
    do
        rails->devices[rank] |= 1u << tutti_nth_rail(near, device);
    while (++device < (place + 1) * count / sharers);
    return count < sharers ? (double)count / sharers : __builtin_popcount(rails->devices[rank]);
}

/* Each place gets a rank that shares a device with the model host's rank in that place, if there is one to spare. */
static void align_host(struct tutti_rails *rails, const int *model, int host) {
    struct tutti_hosts *hosts = &rails->hosts;
    int *ranks = hosts->ranks + hosts->first[host], size = tutti_host_size(hosts, host);
    for (int place = 0; place < hosts->smallest; place++) {
        for (int step = 0; step < size; step++) {
            int other = (place + step) % size, rank = ranks[other];
            bool is_settled = other < place && rails->devices[rank] & rails->devices[model[other]];
            if (is_settled || !(rails->devices[rank] & rails->devices[model[place]]))
                continue;
            ranks[other] = ranks[place];
            ranks[place] = rank;
            break;
        }
    }
    for (int place = 0; place < size; place++)
        hosts->local_index[ranks[place]] = place;
}

bool tutti_rails_build(struct tutti_rails *rails, const struct tutti_hosts *hosts, const struct tutti_peer_info *infos,
                       bool on_gpu, int most_devices) {
    int nranks = hosts->first[hosts->count], model = 0;
    *rails = (struct tutti_rails){.devices = calloc((size_t)nranks, sizeof *rails->devices)};
    if (!rails->devices || !tutti_hosts_copy(&rails->hosts, hosts))
        return false;
    for (int rank = 0; rank < nranks; rank++) {
        double share = deal_devices(rails, hosts, infos, rank, on_gpu);
        double speed = infos[rank].nics.megabits_per_second * (share < most_devices ? share : most_devices);
        rails->slowest_rank = !rank || speed < rails->slowest_rank ? speed : rails->slowest_rank;
    }
    while (tutti_host_size(hosts, model) > hosts->smallest)
        model++;
    for (int host = 0; host < hosts->count; host++)
        align_host(rails, hosts->ranks + hosts->first[model], host);
    return true;
}

void tutti_rails_free(struct tutti_rails *rails) {
    tutti_hosts_free(&rails->hosts);
    free(rails->devices);
    rails->devices = NULL;
}
