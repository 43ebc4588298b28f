/* The algorithms. Each fills in a plan for b->rank. */
#ifndef TUTTI_PLAN_ALGORITHMS_H
#define TUTTI_PLAN_ALGORITHMS_H

#include "core/plan/builder.h"

/* direct.c: every rank talks to every rank that it needs, and reductions are in rank order. */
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

/* ring.c: a rank talks to its two neighbours. They need at least two ranks. */
void tutti_all_reduce_ring(struct tutti_builder *b);
void tutti_reduce_ring(struct tutti_builder *b);
void tutti_reduce_scatter_ring(struct tutti_builder *b);
void tutti_all_gather_ring(struct tutti_builder *b);
void tutti_broadcast_ring(struct tutti_builder *b);

/* tree.c: a rank talks to its parent and two children. These and the rest need at least two ranks too. */
void tutti_all_reduce_tree(struct tutti_builder *b);
void tutti_reduce_tree(struct tutti_builder *b);
void tutti_broadcast_tree(struct tutti_builder *b);

/* doubling.c and bruck.c: a rank talks to log N others, one at a time. */
void tutti_all_reduce_recursive_doubling(struct tutti_builder *b);
void tutti_all_reduce_halving_doubling(struct tutti_builder *b);
void tutti_reduce_scatter_bruck(struct tutti_builder *b);
void tutti_all_gather_bruck(struct tutti_builder *b);
void tutti_all_to_all_bruck(struct tutti_builder *b);

/* two_level.c: they need at least two nodes, of at least two ranks. */
void tutti_all_reduce_two_level(struct tutti_builder *b);
void tutti_all_reduce_two_level_tree(struct tutti_builder *b);
void tutti_reduce_scatter_two_level(struct tutti_builder *b);
void tutti_all_gather_two_level(struct tutti_builder *b);
void tutti_broadcast_two_level(struct tutti_builder *b);
/* The batch-invariant form of both rings. Its nodes may have one rank. */
void tutti_reduce_scatter_chain(struct tutti_builder *b);

/* all_to_all.c: they serve all-to-all-v too. */
void tutti_all_to_all_direct(struct tutti_builder *b);
void tutti_all_to_all_pairwise(struct tutti_builder *b);

#endif
