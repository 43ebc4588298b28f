/* The building blocks of plans for several hosts. The ranks of a host share its data out, and each takes its share over
 * the network along its own rail. So an element leaves a host once, and every network device has work.
 *
 * There are as many rails as the smallest host has ranks. A rank's place on its host comes from topo/rails.h. A rank in
 * a later place has no rail: it sends its data to the ranks of its host that have one, and gets its results from them.
 * Without a table of hosts, each rank counts as a host of its own. */
#ifndef TUTTI_PLAN_HIERARCHY_H
#define TUTTI_PLAN_HIERARCHY_H

#include "core/plan/subgroup.h"

static inline int tutti_own_host(const struct tutti_builder *b) {
    return b->hosts ? b->hosts->host_of[b->rank] : b->rank;
}

static inline int tutti_own_place(const struct tutti_builder *b) {
    return b->hosts ? b->rails->local_index[b->rank] : 0;
}

static inline int tutti_rail_count(const struct tutti_builder *b) {
    return b->hosts ? b->hosts->smallest : 1;
}

static inline bool tutti_has_rail(const struct tutti_builder *b) {
    return tutti_own_place(b) < tutti_rail_count(b);
}

static inline int tutti_ranks_on(const struct tutti_builder *b, int host) {
    return b->hosts ? tutti_host_size(b->hosts, host) : 1;
}

static inline int tutti_rank_in_place(const struct tutti_builder *b, int host, int place) {
    return b->hosts ? tutti_rank_on_host(b->rails, host, place) : host;
}

/* For a rank that has no rail, only the size and the index mean anything. */
struct tutti_subgroup tutti_own_rail(const struct tutti_builder *b);

/* A load says what the rails carry. Rail r has part first + r of the call's `parts`. If `parts` is 0, the load is a
 * layer of blocks: rail r has the block of the rank in place first + r on `host`, if there is such a rank. The last few
 * places, which are too few for all rails, make a layer each, whose one block is split among the rails. */
struct tutti_load {
    int first, parts, host;
};

/* Returns the first place of the layer after that one, or 0 after the last. */
int tutti_next_layer(const struct tutti_builder *b, int first);
/* These two describe this rank's share of the load. The share is empty if the rank carries none. */
bool tutti_carries(const struct tutti_builder *b, struct tutti_load load);
struct tutti_block tutti_own_share(const struct tutti_builder *b, struct tutti_load load);

/* These add steps to the current round. The reduction starts with the partial results that `carriers` send. */
void tutti_reduce_in_host(struct tutti_builder *b, struct tutti_load load, const int *carriers, int carrier_count,
                          struct tutti_range to);
/* The rank `informed` needs nothing. It is -1 if there is no such rank. */
void tutti_gather_in_host(struct tutti_builder *b, struct tutti_load load, struct tutti_range own, int informed);
/* In a layer after the first, a block's owner has no rail. This adds a round in which the block goes from the owner's
 * input to `held` at its carriers, or in a reduce-scatter from there to the owner's output. */
void tutti_hand_over(struct tutti_builder *b, int first, struct tutti_range held);
/* On the root's host, this adds a round in which the rails' results of a reduce go to the root. */
void tutti_collect_at_root(struct tutti_builder *b, struct tutti_range result);

#endif
