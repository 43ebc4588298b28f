/* An interval tree of address ranges, which may overlap. Each call takes logarithmic time. The caller owns the nodes,
 * and does the locking. */
#ifndef TUTTI_UTIL_RANGE_TREE_H
#define TUTTI_UTIL_RANGE_TREE_H

#include <stddef.h>
#include <stdint.h>

struct tutti_range_node {
    uintptr_t start, end;
    uint64_t serial, priority;
    struct tutti_range_node *children[2];
    uintptr_t highest_end; /* this and the next are maxima over the subtree */
    uint64_t highest_serial;
};

/* A tree of all zeros is empty. */
struct tutti_range_tree {
    struct tutti_range_node *root;
    uint64_t last_serial;
};

void tutti_range_tree_add(struct tutti_range_tree *tree, struct tutti_range_node *node, const void *start, size_t size);
void tutti_range_tree_remove(struct tutti_range_tree *tree, const struct tutti_range_node *node);
/* Returns the most recently added node that contains the whole range, or null. */
struct tutti_range_node *tutti_range_tree_find(const struct tutti_range_tree *tree, const void *start, size_t size);

#endif
