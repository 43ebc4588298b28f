/* A small all-reduce among the caches of one host. Only each cache's first rank talks to the other caches, and only
 * once, since a line takes several times as long to reach another cache as to reach a neighbour. */
#include "core/plan/algorithms.h"

static int leader_of(const struct tutti_builder *b, int cache) {
    return tutti_rank_on_host(b->hosts, cache, 0);
}

static void lead(struct tutti_builder *b, int cache) {
    const struct tutti_hosts *caches = b->hosts;
    const struct tutti_range partial = tutti_scratch(0, true);
    const size_t count = b->call->count;
    tutti_add_reduce(b, partial, count);
    for (int index = 0; index < tutti_host_size(caches, cache); index++)
        tutti_add_source(b, tutti_rank_on_host(caches, cache, index), tutti_input(0));

    tutti_begin_round(b, false);
    for (int distance = 1; distance < caches->count; distance++)
        tutti_add_contribution(b, leader_of(b, (cache + distance) % caches->count), partial, count);
    tutti_add_reduce(b, tutti_output(0), count);
    for (int other = 0; other < caches->count; other++)
        tutti_add_source(b, leader_of(b, other), partial);

    tutti_begin_round(b, false);
    for (int index = 1; index < tutti_host_size(caches, cache); index++)
        tutti_add_send(b, tutti_rank_on_host(caches, cache, index), tutti_output(0), count);
}

void tutti_all_reduce_by_leaders(struct tutti_builder *b) {
    const int cache = b->hosts->host_of[b->rank], leader = leader_of(b, cache);
    tutti_begin_round(b, false);
    if (b->rank == leader) {
        lead(b, cache);
    } else {
        tutti_add_contribution(b, leader, tutti_input(0), b->call->count);
        tutti_begin_round(b, false);
        tutti_add_receive(b, leader, tutti_output(0), b->call->count);
    }
    tutti_add_bias_round(b, 1);
}
