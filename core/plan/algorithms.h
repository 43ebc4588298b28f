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

/* The hierarchical algorithms in two_level.c need at least two hosts, one of which has at least two ranks. */
void tutti_all_reduce_two_level(struct tutti_builder *b);
void tutti_all_reduce_two_level_tree(struct tutti_builder *b);
void tutti_reduce_scatter_two_level(struct tutti_builder *b);
void tutti_all_gather_two_level(struct tutti_builder *b);
void tutti_broadcast_two_level(struct tutti_builder *b);
/* The chain replaces both reduce-scatter rings when results must be batch-invariant. Its hosts may have one rank. */
void tutti_reduce_scatter_chain(struct tutti_builder *b);

/* The algorithms in all_to_all.c serve all-to-all-v too. */
void tutti_all_to_all_direct(struct tutti_builder *b);
void tutti_all_to_all_pairwise(struct tutti_builder *b);

#endif
