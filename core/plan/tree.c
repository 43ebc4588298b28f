/* Pipelined binary trees. Places are numbered in order, so odd ones are leaves. Place 0 is the root, with one child. */
#include "core/plan/algorithms.h"
#include "core/plan/subgroup.h"

/* Place p is member first + p * step. */
struct tree {
    const struct tutti_subgroup *group;
    int first, step;
};

static int parent_of(int place, int size) {
    int bit = place & -place, above = (place ^ bit) | bit << 1;
    return above < size ? above : place ^ bit;
}

static int rank_at(struct tree tree, int place) {
    return tutti_member(tree.group, tree.first + place * tree.step);
}

static void add_child(struct tutti_node *node, struct tree tree, int place) {
    node->child_is_leaf[node->child_count] = place % 2;
    node->children[node->child_count++] = rank_at(tree, place);
}

static struct tutti_node find_node(struct tree tree) {
    int size = tree.group->size, place = ((tree.group->index - tree.first) * tree.step + size) % size;
    int reach = place ? (place & -place) / 2 : (1 << tutti_log2_up(size)) / 2;
    struct tutti_node node = {.parent = rank_at(tree, parent_of(place, size))};
    for (int above = place; above; above = parent_of(above, size))
        node.depth++;
    if (place && reach)
        add_child(&node, tree, place - reach);
    while (place + reach >= size)
        reach /= 2;
    if (reach)
        add_child(&node, tree, place + reach);
    return node;
}

struct tutti_node tutti_find_node(const struct tutti_subgroup *group, int root_index) {
    return find_node((struct tree){group, root_index, 1});
}

/* Folds the children's data into this rank's, and sends that up a pass later. */
static void pass_up(struct tutti_builder *b, const struct tutti_node *node, struct tutti_portion portion, size_t slot,
                    unsigned send_lag) {
    struct tutti_source sources[3] = {{TUTTI_LOCAL, portion.from}};
    struct tutti_range held = portion.from;
    for (int i = 0; i < node->child_count; i++)
        sources[i + 1] =
            (struct tutti_source){node->children[i], {.partial = portion.from.partial || !node->child_is_leaf[i]}};
    if (node->child_count) {
        held = node->depth ? tutti_scratch(slot, true) : portion.to;
        b->lag = send_lag - 1;
        tutti_add_fold(b, held, portion.count, sources, node->child_count + 1);
    }
    b->lag = send_lag;
    if (node->depth)
        tutti_add_contribution(b, node->parent, held, portion.count);
}

static void pass_down(struct tutti_builder *b, const struct tutti_node *node, struct tutti_portion portion,
                      unsigned send_lag) {
    if (node->depth) {
        b->lag = send_lag - 1;
        tutti_add_receive(b, node->parent, portion.to, portion.count);
    }
    b->lag = send_lag;
    for (int i = 0; i < node->child_count; i++)
        tutti_add_send(b, node->children[i], node->depth ? portion.to : portion.from, portion.count);
}

/* The second tree's inner nodes are the first one's leaves, so a rank sends and receives its data twice in all. Lags
 * put each send in the same pass as its receive. */
static void add_complementary_trees(struct tutti_builder *b, const struct tutti_subgroup *group,
                                    const struct tutti_portion halves[2]) {
    bool mirrored = group->size % 2 == 0 || group->size == 3;
    const struct tutti_node nodes[] = {
        find_node((struct tree){group, 0, 1}),
        find_node(mirrored ? (struct tree){group, group->size - 1, -1} : (struct tree){group, 1, 1})};
    unsigned height = (unsigned)tutti_log2_up(group->size);
    tutti_begin_round(b, false);
    tutti_mark_crossing(b);
    for (size_t i = 0; i < 2; i++)
        pass_up(b, &nodes[i], halves[i], i, height - (unsigned)nodes[i].depth);
    tutti_begin_round(b, false);
    tutti_mark_crossing(b);
    for (size_t i = 0; i < 2; i++)
        pass_down(b, &nodes[i], (struct tutti_portion){halves[i].to, halves[i].to, halves[i].count},
                  height - 1 + (unsigned)nodes[i].depth);
}

/* The members that share a place in the parallel trees: two, or three at the end of a subgroup of odd size. */
static struct tutti_subgroup find_pair(const struct tutti_subgroup *group) {
    int last = group->size / 2 * 2 - 2, first = group->index < last ? group->index / 2 * 2 : last;
    return (struct tutti_subgroup){tutti_position(group, first), group->stride, first < last ? 2 : group->size - last,
                                   group->index - first,         group->hosts,  group->rail};
}

static void pass_up_in_pair(struct tutti_builder *b, const struct tutti_subgroup *pair, const struct tutti_node *node,
                            const struct tutti_portion halves[2]) {
    for (int half = 0; half < 2; half++)
        if (half != pair->index)
            tutti_add_contribution(b, tutti_member(pair, half), halves[half].from, halves[half].count);
    if (pair->index >= 2)
        return;
    const struct tutti_portion own = halves[pair->index];
    const struct tutti_range held = node->depth ? tutti_scratch((size_t)pair->index, true) : own.to;
    tutti_add_reduce(b, held, own.count);
    for (int i = 0; i < node->child_count; i++)
        tutti_add_source(b, node->children[i], tutti_scratch(0, true));
    for (int i = 0; i < pair->size; i++)
        tutti_add_source(b, tutti_member(pair, i), own.from);
    b->lag++;
    if (node->depth)
        tutti_add_contribution(b, node->parent, held, own.count);
}

static void pass_down_in_pair(struct tutti_builder *b, const struct tutti_subgroup *pair, const struct tutti_node *node,
                              const struct tutti_portion halves[2]) {
    for (int half = 0; half < 2; half++) {
        const struct tutti_portion result = {halves[half].to, halves[half].to, halves[half].count};
        if (half != pair->index) {
            tutti_add_receive(b, tutti_member(pair, half), result.to, result.count);
            continue;
        }
        pass_down(b, node, result, b->lag);
        for (int i = 1; i < pair->size; i++)
            tutti_add_send(b, tutti_member(pair, half + i), result.to, result.count);
    }
}

/* Two trees of the same shape over pairs of members. The first of each pair folds the first half of the pair's data,
 * and the second the other half, so every element is folded in the same order. An inner rank sends and receives its
 * data two and a half times. */
static void add_parallel_trees(struct tutti_builder *b, const struct tutti_subgroup *group,
                               const struct tutti_portion halves[2]) {
    const struct tutti_subgroup pair = find_pair(group);
    const struct tutti_subgroup places = {tutti_position(group, pair.index % 2), 2 * group->stride, group->size / 2,
                                          (group->index - pair.index) / 2,       group->hosts,      group->rail};
    const struct tutti_node node = find_node((struct tree){&places, 0, 1});
    unsigned height = (unsigned)tutti_log2_up(places.size);
    tutti_begin_round(b, false);
    tutti_mark_crossing(b);
    b->lag = height - (unsigned)node.depth;
    pass_up_in_pair(b, &pair, &node, halves);
    tutti_begin_round(b, false);
    tutti_mark_crossing(b);
    b->lag = height + (unsigned)node.depth;
    pass_down_in_pair(b, &pair, &node, halves);
}

unsigned tutti_double_tree_lag(const struct tutti_builder *b, int size) {
    return 2 * (unsigned)(b->batch_invariant ? tutti_log2_up(size / 2) : tutti_log2_up(size) - 1);
}

void tutti_add_double_tree(struct tutti_builder *b, const struct tutti_subgroup *group,
                           const struct tutti_portion halves[2]) {
    (b->batch_invariant ? add_parallel_trees : add_complementary_trees)(b, group, halves);
    b->lag = tutti_double_tree_lag(b, group->size);
}

void tutti_all_reduce_tree(struct tutti_builder *b) {
    struct tutti_subgroup all = tutti_everyone(b);
    tutti_add_double_tree(
        b, &all,
        (struct tutti_portion[]){tutti_portion_of(tutti_part(b, 0, 2)), tutti_portion_of(tutti_part(b, 1, 2))});
    tutti_add_bias_round(b, 2);
}

void tutti_reduce_tree(struct tutti_builder *b) {
    struct tutti_subgroup all = tutti_everyone(b);
    struct tutti_node node = tutti_find_node(&all, b->call->root);
    tutti_begin_round(b, false);
    pass_up(b, &node, tutti_portion_of(tutti_part(b, 0, 1)), 0, node.child_count > 0);
}

void tutti_broadcast_tree(struct tutti_builder *b) {
    struct tutti_subgroup all = tutti_everyone(b);
    struct tutti_node node = tutti_find_node(&all, b->call->root);
    tutti_begin_round(b, false);
    pass_down(b, &node, tutti_portion_of(tutti_part(b, 0, 1)), node.depth > 0);
    b->lag = 0;
    if (b->rank == b->call->root)
        tutti_add_copy(b, tutti_input(0), tutti_output(0), b->call->count);
}
