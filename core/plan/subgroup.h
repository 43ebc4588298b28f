/* The building blocks of the larger algorithms. Each runs on a subgroup, which is either all ranks or the ranks of one
 * rail: those that have the same place on their hosts. */
#ifndef TUTTI_PLAN_SUBGROUP_H
#define TUTTI_PLAN_SUBGROUP_H

#include "core/plan/builder.h"

/* Member i is at the position first + i * stride. Without `hosts`, a position is a rank. With `hosts`, it is a host,
 * and the member is that host's rank on `rail`. */
struct tutti_subgroup {
    int first, stride, size;
    int index; /* of this rank */
    const struct tutti_hosts *hosts;
    int rail;
};

static inline struct tutti_subgroup tutti_everyone(const struct tutti_builder *b) {
    return (struct tutti_subgroup){.stride = 1, .size = b->nranks, .index = b->rank};
}

/* The index may be negative, or past the end. */
static inline int tutti_position(const struct tutti_subgroup *group, int index) {
    return group->first + (index % group->size + group->size) % group->size * group->stride;
}

static inline int tutti_member(const struct tutti_subgroup *group, int index) {
    int position = tutti_position(group, index);
    return group->hosts ? tutti_rank_on_host(group->hosts, position, group->rail) : position;
}

/* A portion is the data that a subgroup reduces. `from` is the input on all members, or a partial result on all. */
struct tutti_portion {
    struct tutti_range from, to;
    size_t count;
};

static inline struct tutti_portion tutti_portion_of(struct tutti_block block) {
    return (struct tutti_portion){tutti_input(block.offset), tutti_output(block.offset), block.count};
}

/* These functions need at least two members. They use scratch slots 0 and 1, in which `from` may lie. */
void tutti_add_recursive_doubling(struct tutti_builder *b, const struct tutti_subgroup *group,
                                  struct tutti_portion portion);
/* Adds a double binary tree, in which each half goes up and down its own tree. Only with b->batch_invariant are both
 * halves folded in the same order. It leaves b->lag at the pass in which every member has its result. */
void tutti_add_double_tree(struct tutti_builder *b, const struct tutti_subgroup *group,
                           const struct tutti_portion halves[2]);
unsigned tutti_double_tree_lag(const struct tutti_builder *b, int size);

/* A node is a rank's place in a binary tree. */
struct tutti_node {
    int parent, children[2]; /* ranks */
    bool child_is_leaf[2];
    int child_count, depth;
};
struct tutti_node tutti_find_node(const struct tutti_subgroup *group, int root_index);

#endif
