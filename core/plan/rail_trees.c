/* The plans along the rails that take log H trips over the network, and the rooted ones, whose tree may be a chain. */
#include "core/plan/algorithms.h"
#include "core/plan/hierarchy.h"

/* Each rail has one portion for recursive doubling, or two for the trees. */
static void all_reduce(struct tutti_builder *b, int portion_count) {
    const struct tutti_subgroup rail = tutti_own_rail(b);
    const int rails = tutti_rail_count(b);
    const struct tutti_load loads[] = {{.parts = portion_count * rails}, {.first = rails, .parts = 2 * rails}};
    struct tutti_portion portions[2];
    for (int i = 0; i < portion_count; i++) {
        portions[i] = tutti_portion_of(tutti_own_share(b, loads[i]));
        portions[i].from = tutti_scratch((size_t)i, true);
        tutti_begin_round(b, false);
        tutti_reduce_in_host(b, loads[i], NULL, 0, portions[i].from);
    }
    if (!tutti_has_rail(b)) {
        tutti_begin_round(b, false);
        tutti_mark_crossing(b); /* so that its stages are those of its host's other ranks */
        b->lag = portion_count == 1 ? 0 : tutti_double_tree_lag(b, rail.size);
    } else if (portion_count == 1) {
        tutti_add_recursive_doubling(b, &rail, portions[0]);
    } else {
        tutti_add_double_tree(b, &rail, portions);
    }
    for (int i = 0; i < portion_count; i++) {
        tutti_begin_round(b, false);
        tutti_gather_in_host(b, loads[i], portions[i].to, -1);
    }
    tutti_add_bias_round(b, loads->parts);
}

void tutti_all_reduce_two_level(struct tutti_builder *b) {
    all_reduce(b, 1);
}

void tutti_all_reduce_rail_tree(struct tutti_builder *b) {
    all_reduce(b, 2);
}

static struct tutti_load layer_at(const struct tutti_subgroup *rail, int first, int distance) {
    return (struct tutti_load){.first = first, .host = tutti_position(rail, rail->index + distance)};
}

/* This is Bruck's all-gather along each rail, with a step for each block, so that it can be sliced. */
static void gather_layer(struct tutti_builder *b, int first) {
    const struct tutti_subgroup rail = tutti_own_rail(b);
    const struct tutti_block own = tutti_own_share(b, layer_at(&rail, first, 0));
    tutti_hand_over(b, first, tutti_output(own.offset));
    if (!first && tutti_has_rail(b)) {
        tutti_begin_round(b, false);
        tutti_add_copy(b, tutti_input(0), tutti_output(own.offset), own.count);
    }
    for (int held = 1; held < rail.size && tutti_has_rail(b); held *= 2) {
        tutti_begin_round(b, false);
        for (int i = 0; i < held && held + i < rail.size; i++) {
            const struct tutti_load sent = layer_at(&rail, first, i), received = layer_at(&rail, first, held + i);
            const struct tutti_block out = tutti_own_share(b, sent), in = tutti_own_share(b, received);
            if (tutti_carries(b, sent))
                tutti_add_send(b, tutti_member(&rail, rail.index - held), tutti_output(out.offset), out.count);
            if (tutti_carries(b, received))
                tutti_add_receive(b, tutti_member(&rail, rail.index + held), tutti_output(in.offset), in.count);
        }
    }
    for (int i = 0; i < rail.size && tutti_ranks_on(b, rail.index) > 1; i++) {
        const struct tutti_load layer = layer_at(&rail, first, i);
        tutti_begin_round(b, false);
        tutti_gather_in_host(b, layer, tutti_output(tutti_own_share(b, layer).offset), -1);
    }
}

void tutti_all_gather_two_level(struct tutti_builder *b) {
    int first = 0;
    do
        gather_layer(b, first);
    while ((first = tutti_next_layer(b, first)));
}

/* The all-gather, run backwards. Scratch slot i has the sum for the host at distance i. */
static void reduce_layer(struct tutti_builder *b, int first) {
    const struct tutti_subgroup rail = tutti_own_rail(b);
    const struct tutti_range result = first ? tutti_scratch((size_t)rail.size, false) : tutti_output(0);
    for (int i = 0; i < rail.size; i++) {
        if (!i || tutti_ranks_on(b, rail.index) > 1)
            tutti_begin_round(b, false);
        tutti_reduce_in_host(b, layer_at(&rail, first, i), NULL, 0, tutti_scratch((size_t)i, true));
    }
    for (int kept = tutti_power_of_two_up_to(rail.size - 1); kept && tutti_has_rail(b); kept /= 2) {
        tutti_begin_round(b, false);
        for (int i = 0; i < kept && kept + i < rail.size; i++) {
            const struct tutti_load sent = layer_at(&rail, first, kept + i), summed = layer_at(&rail, first, i);
            const struct tutti_range sum = tutti_scratch((size_t)i, true);
            const struct tutti_source sources[] = {{TUTTI_LOCAL, sum}, {tutti_member(&rail, rail.index - kept), sum}};
            if (tutti_carries(b, sent))
                tutti_add_contribution(b, tutti_member(&rail, rail.index + kept),
                                       tutti_scratch((size_t)kept + (size_t)i, true), tutti_own_share(b, sent).count);
            if (tutti_carries(b, summed))
                tutti_add_fold(b, kept == 1 ? result : sum, tutti_own_share(b, summed).count, sources, 2);
        }
    }
    tutti_hand_over(b, first, result);
}

void tutti_reduce_scatter_two_level(struct tutti_builder *b) {
    int first = 0;
    do
        reduce_layer(b, first);
    while ((first = tutti_next_layer(b, first)));
}

/* Returns this rank's place in its rail's tree. Under Ring the tree is a chain, in which no host sends twice. */
static struct tutti_node find_node(const struct tutti_builder *b) {
    const struct tutti_subgroup rail = tutti_own_rail(b);
    const int root_host = b->hosts->host_of[b->call->root], depth = (rail.index - root_host + rail.size) % rail.size;
    if (!tutti_has_rail(b))
        return (struct tutti_node){0};
    if (b->plan->algorithm != TUTTI_RING)
        return tutti_find_node(&rail, root_host);
    return (struct tutti_node){.parent = tutti_member(&rail, rail.index - 1),
                               .children = {tutti_member(&rail, rail.index + 1)},
                               .child_count = depth < rail.size - 1,
                               .depth = depth};
}

/* The root scatters within its host, each rail has a tree, and each host gathers. */
void tutti_broadcast_on_rails(struct tutti_builder *b) {
    const struct tutti_node node = find_node(b);
    const struct tutti_load load = {.parts = tutti_rail_count(b)};
    const int root = b->call->root;
    struct tutti_portion own = tutti_portion_of(tutti_own_share(b, load));
    tutti_begin_round(b, false);
    if (b->rank != root)
        own.from = own.to;
    if (b->rank != root && tutti_has_rail(b))
        tutti_add_receive(b, node.depth ? node.parent : root, own.to, own.count);
    for (int rail = 0; b->rank == root && rail < load.parts; rail++) {
        struct tutti_block part = tutti_part(b, rail, load.parts);
        if (rail != tutti_own_place(b))
            tutti_add_send(b, tutti_rank_in_place(b, tutti_own_host(b), rail), tutti_input(part.offset), part.count);
        tutti_add_copy(b, tutti_input(part.offset), tutti_output(part.offset), part.count);
    }
    tutti_begin_round(b, false);
    for (int i = 0; i < node.child_count; i++)
        tutti_add_send(b, node.children[i], own.from, own.count);
    tutti_gather_in_host(b, load, own.from, root);
}

/* The broadcast, run backwards. */
void tutti_reduce_on_rails(struct tutti_builder *b) {
    const struct tutti_node node = find_node(b);
    const struct tutti_load load = {.parts = tutti_rail_count(b)};
    const struct tutti_block own = tutti_own_share(b, load);
    const struct tutti_range sum =
        b->rank == b->call->root ? tutti_output(own.offset) : tutti_scratch(0, node.depth > 0);
    tutti_begin_round(b, false);
    tutti_reduce_in_host(b, load, node.children, node.child_count, sum);
    if (node.depth) {
        tutti_begin_round(b, false);
        tutti_add_contribution(b, node.parent, sum, own.count);
    }
    tutti_collect_at_root(b, sum);
}
