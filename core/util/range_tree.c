/* A treap: a search tree by start and serial, and a heap by a hash of the serial. */
#include "core/util/range_tree.h"

#include "core/util/system.h"
#include "core/util/terms.h"

/* Returns the index of the child of `parent` under which the node belongs. */
static bool side_for(const struct tutti_range_node *parent, const struct tutti_range_node *node) {
    return node->start != parent->start ? node->start > parent->start : node->serial > parent->serial;
}

static struct tutti_range_node *summarize(struct tutti_range_node *node) {
    node->highest_end = node->end;
    node->highest_serial = node->serial;
    for (int side = 0; side < 2; side++) {
        const struct tutti_range_node *child = node->children[side];
        if (child) {
            node->highest_end = tutti_max(node->highest_end, child->highest_end);
            node->highest_serial = tutti_max(node->highest_serial, child->highest_serial);
        }
    }
    return node;
}

/* NOLINTBEGIN(misc-no-recursion): the depth is logarithmic */
static struct tutti_range_node *insert(struct tutti_range_node *root, struct tutti_range_node *node) {
    if (!root)
        return summarize(node);
    bool side = side_for(root, node);
    struct tutti_range_node *child = root->children[side] = insert(root->children[side], node);
    if (child != node || child->priority <= root->priority)
        return summarize(root);
    root->children[side] = child->children[!side];
    child->children[!side] = summarize(root);
    return summarize(child);
}

static struct tutti_range_node *merge(struct tutti_range_node *left, struct tutti_range_node *right) {
    if (!left || !right)
        return left ? left : right;
    if (left->priority > right->priority) {
        left->children[1] = merge(left->children[1], right);
        return summarize(left);
    }
    right->children[0] = merge(left, right->children[0]);
    return summarize(right);
}

static struct tutti_range_node *take_out(struct tutti_range_node *root, const struct tutti_range_node *node) {
    if (root == node)
        return merge(root->children[0], root->children[1]);
    bool side = side_for(root, node);
    root->children[side] = take_out(root->children[side], node);
    return summarize(root);
}

/* The subtree with the newest node is searched first, since a match there prunes the other subtree. */
static struct tutti_range_node *search(struct tutti_range_node *root, uintptr_t start, uintptr_t end,
                                       struct tutti_range_node *best) {
    if (!root || root->highest_end < end || (best && root->highest_serial <= best->serial))
        return best;
    if (root->start > start)
        return search(root->children[0], start, end, best);
    if (root->end >= end && (!best || root->serial > best->serial))
        best = root;
    bool first = root->children[1] && root->children[1]->highest_serial == root->highest_serial;
    return search(root->children[!first], start, end, search(root->children[first], start, end, best));
}
/* NOLINTEND(misc-no-recursion) */

void tutti_range_tree_add(struct tutti_range_tree *tree, struct tutti_range_node *node, const void *start,
                          size_t size) {
    uintptr_t end = (uintptr_t)start + tutti_min(size, UINTPTR_MAX - (uintptr_t)start);
    *node = (struct tutti_range_node){.start = (uintptr_t)start, .end = end, .serial = ++tree->last_serial};
    node->priority = tutti_hash(0, &node->serial, sizeof node->serial);
    tree->root = insert(tree->root, node);
}

void tutti_range_tree_remove(struct tutti_range_tree *tree, const struct tutti_range_node *node) {
    tree->root = take_out(tree->root, node);
}

struct tutti_range_node *tutti_range_tree_find(const struct tutti_range_tree *tree, const void *start, size_t size) {
    return search(tree->root, (uintptr_t)start, (uintptr_t)start + size, NULL);
}
