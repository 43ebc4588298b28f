/* The collective algorithms. Each function adds the rounds of b->rank to the builder's plan; plan.c selects one. */
#ifndef TUTTI_PLAN_ALGORITHMS_H
#define TUTTI_PLAN_ALGORITHMS_H

#include "core/plan/builder.h"

/* In direct.c, a rank talks directly to every rank that it needs, and reductions are in rank order. */
void tutti_all_reduce_direct(struct tutti_builder *b);
void tutti_reduce_direct(struct tutti_builder *b);
void tutti_reduce_scatter_direct(struct tutti_builder *b);
void tutti_all_gather_direct(struct tutti_builder *b);
void tutti_broadcast_direct(struct tutti_builder *b);
void tutti_gather_direct(struct tutti_builder *b);
void tutti_scatter_direct(struct tutti_builder *b);
void tutti_all_reduce_two_shot(struct tutti_builder *b);
void tutti_reduce_two_shot(struct tutti_builder *b);
void tutti_broadcast_two_shot(struct tutti_builder *b);

/* In ring.c, a rank talks to its two neighbours. These algorithms need at least two ranks. */
void tutti_all_reduce_ring(struct tutti_builder *b);
void tutti_reduce_ring(struct tutti_builder *b);
void tutti_reduce_scatter_ring(struct tutti_builder *b);
void tutti_all_gather_ring(struct tutti_builder *b);
void tutti_broadcast_ring(struct tutti_builder *b);

/* In tree.c, a rank talks to its parent and two children. Trees, doubling and Bruck need at least two ranks too. */
void tutti_all_reduce_tree(struct tutti_builder *b);
void tutti_reduce_tree(struct tutti_builder *b);
void tutti_broadcast_tree(struct tutti_builder *b);

/* In doubling.c and bruck.c, a rank talks to log N others, one at a time. */
void tutti_all_reduce_recursive_doubling(struct tutti_builder *b);
void tutti_all_reduce_halving_doubling(struct tutti_builder *b);
void tutti_reduce_scatter_bruck(struct tutti_builder *b);
void tutti_all_gather_bruck(struct tutti_builder *b);
void tutti_all_to_all_bruck(struct tutti_builder *b);

/* The algorithms in rail_rings.c and rail_trees.c have two levels (hierarchy.h), and need at least two hosts. */
void tutti_all_reduce_rail_ring(struct tutti_builder *b);
void tutti_reduce_scatter_rail_ring(struct tutti_builder *b);
void tutti_all_gather_rail_ring(struct tutti_builder *b);
void tutti_all_reduce_rail_tree(struct tutti_builder *b);
void tutti_all_reduce_two_level(struct tutti_builder *b);
void tutti_reduce_scatter_two_level(struct tutti_builder *b);
void tutti_all_gather_two_level(struct tutti_builder *b);
void tutti_broadcast_on_rails(struct tutti_builder *b);
void tutti_reduce_on_rails(struct tutti_builder *b);
/* The chains reduce in the order of the hosts. The last also replaces the other reduce-scatters when results must be
 * batch-invariant, and works without a table of hosts too. */
void tutti_all_reduce_chain(struct tutti_builder *b);
void tutti_reduce_chain(struct tutti_builder *b);
void tutti_reduce_scatter_chain(struct tutti_builder *b);

/* In leaders.c, the hosts are the caches of one host. It takes TwoLevel's place if tutti_plan_has_leaders says so. */
void tutti_all_reduce_by_leaders(struct tutti_builder *b);

/* The algorithms in all_to_all.c and rail_all_to_all.c serve all-to-all-v too, except that it is never forwarded. */
void tutti_all_to_all_direct(struct tutti_builder *b);
void tutti_all_to_all_pairwise(struct tutti_builder *b);
void tutti_all_to_all_between_hosts(struct tutti_builder *b);
/* Returns the block that goes to a peer, or that comes from it. */
struct tutti_block tutti_share_with(const struct tutti_builder *b, const struct tutti_shares *shares, int peer);
/* Adds the steps that swap blocks with a peer, which may be the rank itself. */
void tutti_add_exchange(struct tutti_builder *b, int peer);

#endif
