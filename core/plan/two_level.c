/* Plans for several hosts. The ranks of a host share its data out, and each takes its share over the network along its
 * own rail: to the ranks with the same local index on the other hosts. So an element leaves a host once.
 *
 * There are as many rails as the smallest host has ranks. A rank with a higher local index has no rail. It sends its
 * data to the ranks of its host that have one, and gets its results from them. */
#include "core/plan/algorithms.h"
#include "core/plan/subgroup.h"

/* Without a table of hosts, each rank is a host of its own. */
static int own_host(const struct tutti_builder *b) {
    return b->hosts ? b->hosts->host_of[b->rank] : b->rank;
}

static int own_index(const struct tutti_builder *b) {
    return b->hosts ? b->hosts->local_index[b->rank] : 0;
}

static int rail_count(const struct tutti_builder *b) {
    return b->hosts ? b->hosts->smallest : 1;
}

static int size_of(const struct tutti_builder *b, int host) {
    return b->hosts ? tutti_host_size(b->hosts, host) : 1;
}

static int rank_on(const struct tutti_builder *b, int host, int local_index) {
    return b->hosts ? tutti_rank_on_host(b->hosts, host, local_index) : host;
}

/* For a rank that has no rail, only the size and the index mean anything. */
static struct tutti_subgroup own_rail(const struct tutti_builder *b) {
    return (struct tutti_subgroup){0, 1, b->hosts ? b->hosts->count : b->nranks, own_host(b), b->hosts, own_index(b)};
}

/* This says what the rails carry. Rail r has part first + r of the call's `parts`. If `parts` is 0, rail r has the
 * block of the rank with the local index first + r on `host`, if there is such a rank. */
struct shares {
    int first, parts, host;
};

static bool has_share(const struct tutti_builder *b, struct shares shares, int rail) {
    return rail < rail_count(b) && (shares.parts || shares.first + rail < size_of(b, shares.host));
}

static struct tutti_block share_of(const struct tutti_builder *b, struct shares shares, int rail) {
    return shares.parts ? tutti_part(b, shares.first + rail, shares.parts)
                        : tutti_block_of(b, rank_on(b, shares.host, shares.first + rail));
}

/* `carrier` sends a partial result to start from, unless it is TUTTI_LOCAL. */
static void reduce_in_host(struct tutti_builder *b, struct shares shares, int carrier, struct tutti_range to) {
    const int host = own_host(b), size = size_of(b, host);
    for (int distance = 1; distance < size; distance++) {
        int other = (own_index(b) + distance) % size;
        if (has_share(b, shares, other))
            tutti_add_contribution(b, rank_on(b, host, other), tutti_input(share_of(b, shares, other).offset),
                                   share_of(b, shares, other).count);
    }
    if (!has_share(b, shares, own_index(b)))
        return;
    struct tutti_block own = share_of(b, shares, own_index(b));
    tutti_add_reduce(b, to, own.count);
    if (carrier != TUTTI_LOCAL)
        tutti_add_source(b, carrier, tutti_scratch(0, true));
    for (int other = 0; other < size; other++)
        tutti_add_source(b, rank_on(b, host, other), tutti_input(own.offset));
}

/* The rank `informed` needs nothing. It is -1 if there is no such rank. */
static void gather_in_host(struct tutti_builder *b, struct shares shares, struct tutti_range own, int informed) {
    const int host = own_host(b), size = size_of(b, host);
    for (int distance = 1; distance < size; distance++) {
        int other = (own_index(b) + distance) % size, peer = rank_on(b, host, other);
        if (peer != informed && has_share(b, shares, own_index(b)))
            tutti_add_send(b, peer, own, share_of(b, shares, own_index(b)).count);
        if (b->rank != informed && has_share(b, shares, other))
            tutti_add_receive(b, peer, tutti_output(share_of(b, shares, other).offset),
                              share_of(b, shares, other).count);
    }
}

/* Each rail has one portion for recursive doubling, or two for the trees. */
static void all_reduce(struct tutti_builder *b, int portion_count) {
    const struct tutti_subgroup rail = own_rail(b);
    const int rails = rail_count(b);
    const struct shares shares[] = {{.parts = portion_count * rails}, {.first = rails, .parts = 2 * rails}};
    struct tutti_portion portions[2];
    for (int i = 0; i < portion_count; i++) {
        portions[i] = tutti_portion_of(share_of(b, shares[i], own_index(b)));
        portions[i].from = tutti_scratch((size_t)i, true);
        tutti_begin_round(b, false);
        reduce_in_host(b, shares[i], TUTTI_LOCAL, portions[i].from);
    }
    if (own_index(b) >= rails)
        b->lag = portion_count == 1 ? 0 : tutti_double_tree_lag(b, rail.size);
    else if (portion_count == 1)
        tutti_add_recursive_doubling(b, &rail, portions[0]);
    else
        tutti_add_double_tree(b, &rail, portions);
    for (int i = 0; i < portion_count; i++) {
        tutti_begin_round(b, false);
        gather_in_host(b, shares[i], portions[i].to, -1);
    }
    tutti_add_bias_round(b, shares->parts);
}

void tutti_all_reduce_two_level(struct tutti_builder *b) {
    all_reduce(b, 1);
}

void tutti_all_reduce_two_level_tree(struct tutti_builder *b) {
    all_reduce(b, 2);
}

/* All blocks follow each other along the rails from the first host to the last, which sends each result to its owner.
 * So every element is folded in one order. A host is one round behind the one before, so every result arrives in its
 * owner's last round. The hosts must be of one size. */
void tutti_reduce_scatter_chain(struct tutti_builder *b) {
    const struct tutti_subgroup rail = own_rail(b);
    const int last = rail.size - 1;
    const bool is_last = rail.index == last;
    tutti_begin_round(b, false);
    for (int owner = 0; owner <= last; owner++) {
        const struct tutti_range held = tutti_scratch((size_t)owner % 2, !is_last);
        reduce_in_host(b, (struct shares){.host = owner},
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

/* The two rings below take the blocks in layers, one for each rail: those of the local indices from `first` on. */
static struct shares layer_of(const struct tutti_subgroup *rail, int first, int distance) {
    return (struct shares){.first = first, .host = tutti_position(rail, rail->index + distance)};
}

/* In a layer after the first, a block's owner has no rail. It deals with the rank whose rail carries the block. This
 * returns the other of those two ranks, or -1 if this rank is neither. */
static int find_partner(const struct tutti_builder *b, int first) {
    int host = own_host(b), index = own_index(b);
    if (index >= first && index < first + rail_count(b))
        return rank_on(b, host, index - first);
    return has_share(b, (struct shares){.first = first, .host = host}, index) ? rank_on(b, host, first + index) : -1;
}

/* A ring along each rail, to which every host adds all its inputs at once. */
void tutti_reduce_scatter_two_level(struct tutti_builder *b) {
    const struct tutti_subgroup rail = own_rail(b);
    const bool has_rail = own_index(b) < rail_count(b);
    for (int first = 0; first < b->hosts->largest; first += rail_count(b)) {
        struct tutti_range held = {0};
        for (int round = 0; round < rail.size; round++) {
            bool is_last = round == rail.size - 1;
            tutti_begin_round(b, false);
            if (round && has_share(b, layer_of(&rail, first, -round), own_index(b)))
                tutti_add_contribution(b, tutti_member(&rail, rail.index + 1), held, b->call->count);
            held = is_last && !first ? tutti_output(0) : tutti_scratch((size_t)round % 2, !is_last);
            reduce_in_host(b, layer_of(&rail, first, -1 - round),
                           round && has_rail ? tutti_member(&rail, rail.index - 1) : TUTTI_LOCAL, held);
        }
        if (first && find_partner(b, first) >= 0) {
            tutti_begin_round(b, false);
            (has_rail ? tutti_add_send : tutti_add_receive)(b, find_partner(b, first),
                                                            has_rail ? held : tutti_output(0), b->call->count);
        }
    }
}

static struct tutti_range place_in_output(const struct tutti_builder *b, struct shares shares) {
    return tutti_output(has_share(b, shares, own_index(b)) ? share_of(b, shares, own_index(b)).offset : 0);
}

/* A ring along each rail. A block is handed round the host while it goes on to the next host. */
void tutti_all_gather_two_level(struct tutti_builder *b) {
    const struct tutti_subgroup rail = own_rail(b);
    const bool has_rail = own_index(b) < rail_count(b);
    for (int first = 0; first < b->hosts->largest; first += rail_count(b)) {
        struct tutti_range held = first ? place_in_output(b, layer_of(&rail, first, 0)) : tutti_input(0);
        if (first && find_partner(b, first) >= 0) {
            tutti_begin_round(b, false);
            (has_rail ? tutti_add_receive : tutti_add_send)(b, find_partner(b, first), has_rail ? held : tutti_input(0),
                                                            b->call->count);
        }
        for (int round = 0; round < rail.size; round++) {
            const struct shares present = layer_of(&rail, first, -round), next = layer_of(&rail, first, -round - 1);
            tutti_begin_round(b, false);
            gather_in_host(b, present, held, -1);
            if (!round && !first && has_rail)
                tutti_add_copy(b, held, place_in_output(b, present), b->call->count);
            if (round == rail.size - 1)
                break;
            if (has_share(b, present, own_index(b)))
                tutti_add_send(b, tutti_member(&rail, rail.index + 1), held, b->call->count);
            held = place_in_output(b, next);
            if (has_share(b, next, own_index(b)))
                tutti_add_receive(b, tutti_member(&rail, rail.index - 1), held, b->call->count);
        }
    }
}

/* The root scatters within its host, each rail has a tree, and each host gathers. */
void tutti_broadcast_two_level(struct tutti_builder *b) {
    const struct tutti_subgroup rail = own_rail(b);
    const struct shares shares = {.parts = rail_count(b)};
    const int root = b->call->root, root_host = b->hosts->host_of[root];
    const bool has_rail = own_index(b) < rail_count(b);
    struct tutti_portion own = tutti_portion_of(share_of(b, shares, own_index(b)));
    if (b->rank != root)
        own.from = own.to;
    tutti_begin_round(b, false);
    if (b->rank != root && rail.index == root_host && has_rail)
        tutti_add_receive(b, root, own.to, own.count);
    for (int other = 0; b->rank == root && other < shares.parts; other++) {
        struct tutti_block block = share_of(b, shares, other);
        if (other != own_index(b))
            tutti_add_send(b, rank_on(b, root_host, other), tutti_input(block.offset), block.count);
        tutti_add_copy(b, tutti_input(block.offset), tutti_output(block.offset), block.count);
    }
    if (has_rail)
        tutti_add_tree_broadcast(b, &rail, root_host, own);
    tutti_begin_round(b, false);
    gather_in_host(b, shares, own.from, root);
}
