/* Plans for nodes that each have the same number of consecutive ranks. A node's ranks share its data out, and each
 * takes its share over the network along its own rail. So an element leaves a node once, and all rails are busy. */
#include "core/plan/algorithms.h"
#include "core/plan/subgroup.h"

static struct tutti_subgroup own_node(const struct tutti_builder *b) {
    int place = b->rank % b->node_size;
    return (struct tutti_subgroup){b->rank - place, 1, b->node_size, place};
}

static struct tutti_subgroup own_rail(const struct tutti_builder *b) {
    return (struct tutti_subgroup){b->rank % b->node_size, b->node_size, b->nranks / b->node_size,
                                   b->rank / b->node_size};
}

/* The node's member number i has block first + i of the call's `total`. */
struct shares {
    int first, total;
};

static struct tutti_block share_of(const struct tutti_builder *b, struct shares shares, int place) {
    return shares.total == b->nranks ? tutti_block_of(b, shares.first + place)
                                     : tutti_part(b, shares.first + place, shares.total);
}

/* `carrier` sends a partial result to start from, unless it is TUTTI_LOCAL. */
static void reduce_in_node(struct tutti_builder *b, struct shares shares, int carrier, struct tutti_range to) {
    struct tutti_subgroup node = own_node(b);
    struct tutti_block own = share_of(b, shares, node.index);
    for (int distance = 1; distance < node.size; distance++) {
        int place = (node.index + distance) % node.size;
        struct tutti_block block = share_of(b, shares, place);
        tutti_add_contribution(b, node.first + place, tutti_input(block.offset), block.count);
    }
    tutti_add_reduce(b, to, own.count);
    if (carrier != TUTTI_LOCAL)
        tutti_add_source(b, carrier, tutti_scratch(0, true));
    for (int place = 0; place < node.size; place++)
        tutti_add_source(b, node.first + place, tutti_input(own.offset));
}

/* The rank `informed`, if there is one, needs nothing. */
static void gather_in_node(struct tutti_builder *b, struct shares shares, struct tutti_range own, int informed) {
    struct tutti_subgroup node = own_node(b);
    for (int distance = 1; distance < node.size; distance++) {
        int place = (node.index + distance) % node.size;
        struct tutti_block block = share_of(b, shares, place);
        if (node.first + place != informed)
            tutti_add_send(b, node.first + place, own, share_of(b, shares, node.index).count);
        if (b->rank != informed)
            tutti_add_receive(b, node.first + place, tutti_output(block.offset), block.count);
    }
}

/* Each rank has one portion for recursive doubling, or two for the trees. */
static void all_reduce(struct tutti_builder *b, int portion_count) {
    struct tutti_subgroup rail = own_rail(b);
    struct tutti_portion portions[2];
    const struct shares shares[] = {{0, portion_count * b->node_size}, {b->node_size, 2 * b->node_size}};
    for (int i = 0; i < portion_count; i++) {
        portions[i] = tutti_portion_of(share_of(b, shares[i], own_node(b).index));
        portions[i].from = tutti_scratch((size_t)i, true);
        tutti_begin_round(b, false);
        reduce_in_node(b, shares[i], TUTTI_LOCAL, portions[i].from);
    }
    if (portion_count == 1)
        tutti_add_recursive_doubling(b, &rail, portions[0]);
    else
        tutti_add_double_tree(b, &rail, portions);
    for (int i = 0; i < portion_count; i++) {
        tutti_begin_round(b, false);
        gather_in_node(b, shares[i], portions[i].to, -1);
    }
    tutti_add_bias_round(b, shares->total);
}

void tutti_all_reduce_two_level(struct tutti_builder *b) {
    all_reduce(b, 1);
}

void tutti_all_reduce_two_level_tree(struct tutti_builder *b) {
    all_reduce(b, 2);
}

static struct shares blocks_of_node(const struct tutti_builder *b, const struct tutti_subgroup *rail, int distance) {
    return (struct shares){tutti_member(rail, rail->index + distance) - rail->first, b->nranks};
}

/* All blocks follow each other along the rails from the first node to the last, which sends each result to its owner.
 * That is rank order. A node is one round behind the one before, so every result arrives in its owner's last round. */
void tutti_reduce_scatter_chain(struct tutti_builder *b) {
    const struct tutti_subgroup rail = own_rail(b);
    const int last = rail.size - 1;
    const bool is_last = rail.index == last;
    tutti_begin_round(b, false);
    for (int owner = 0; owner <= last; owner++) {
        const struct tutti_range held = tutti_scratch((size_t)owner % 2, !is_last);
        reduce_in_node(b, (struct shares){owner * b->node_size, b->nranks},
                       rail.index ? tutti_member(&rail, rail.index - 1) : TUTTI_LOCAL,
                       is_last && owner == last ? tutti_output(0) : held);
        if (is_last && owner == last)
            return;
        tutti_begin_round(b, false);
        if (is_last)
            tutti_add_send(b, tutti_member(&rail, owner), held, b->call->count);
        else
            tutti_add_contribution(b, tutti_member(&rail, rail.index + 1), held, b->call->count);
    }
    tutti_add_receive(b, tutti_member(&rail, last), tutti_output(0), b->call->count);
}

/* A ring along each rail, to which every node adds all its inputs at once. */
void tutti_reduce_scatter_two_level(struct tutti_builder *b) {
    struct tutti_subgroup rail = own_rail(b);
    for (int round = 0; round < rail.size; round++) {
        tutti_begin_round(b, false);
        if (round)
            tutti_add_contribution(b, tutti_member(&rail, rail.index + 1), tutti_scratch((size_t)(round - 1) % 2, true),
                                   b->call->count);
        reduce_in_node(b, blocks_of_node(b, &rail, -1 - round),
                       round ? tutti_member(&rail, rail.index - 1) : TUTTI_LOCAL,
                       round == rail.size - 1 ? tutti_output(0) : tutti_scratch((size_t)round % 2, true));
    }
}

/* A ring along each rail. A block is handed round the node while it goes on to the next. */
void tutti_all_gather_two_level(struct tutti_builder *b) {
    struct tutti_subgroup rail = own_rail(b);
    struct tutti_range held = tutti_input(0);
    for (int round = 0; round < rail.size; round++) {
        tutti_begin_round(b, false);
        gather_in_node(b, blocks_of_node(b, &rail, -round), held, -1);
        if (!round)
            tutti_add_copy(b, held, tutti_output(tutti_block_of(b, b->rank).offset), b->call->count);
        if (round == rail.size - 1)
            break;
        tutti_add_send(b, tutti_member(&rail, rail.index + 1), held, b->call->count);
        held = tutti_output(tutti_block_of(b, tutti_member(&rail, rail.index - round - 1)).offset);
        tutti_add_receive(b, tutti_member(&rail, rail.index - 1), held, b->call->count);
    }
}

/* The root scatters within its node, each rail has a tree, and each node gathers. */
void tutti_broadcast_two_level(struct tutti_builder *b) {
    const struct tutti_subgroup node = own_node(b), rail = own_rail(b);
    const struct shares shares = {0, node.size};
    const int root = b->call->root, root_node = root / node.size;
    struct tutti_portion own = tutti_portion_of(share_of(b, shares, node.index));
    if (b->rank != root)
        own.from = own.to;
    tutti_begin_round(b, false);
    if (b->rank != root && rail.index == root_node)
        tutti_add_receive(b, root, own.to, own.count);
    for (int place = 0; b->rank == root && place < node.size; place++) {
        struct tutti_block block = share_of(b, shares, place);
        if (place != node.index)
            tutti_add_send(b, node.first + place, tutti_input(block.offset), block.count);
        tutti_add_copy(b, tutti_input(block.offset), tutti_output(block.offset), block.count);
    }
    tutti_add_tree_broadcast(b, &rail, root_node, own);
    tutti_begin_round(b, false);
    gather_in_node(b, shares, own.from, root);
}
