#include "core/plan/hierarchy.h"

struct tutti_subgroup tutti_own_rail(const struct tutti_builder *b) {
    return (struct tutti_subgroup){0,
                                   1,
                                   b->hosts ? b->hosts->count : b->nranks,
                                   tutti_own_host(b),
                                   b->hosts ? b->rails : NULL,
                                   tutti_own_place(b)};
}

static bool is_split(const struct tutti_builder *b, int first) {
    return first && b->hosts->largest / b->hosts->smallest * b->hosts->smallest <= first;
}

int tutti_next_layer(const struct tutti_builder *b, int first) {
    int next = first + (is_split(b, first) ? 1 : b->hosts->smallest);
    return next < b->hosts->largest ? next : 0;
}

static int owners_place(const struct tutti_builder *b, int first, int rail) {
    return is_split(b, first) ? first : first + rail;
}

static bool has_share(const struct tutti_builder *b, struct tutti_load load, int rail) {
    return rail < tutti_rail_count(b) &&
           (load.parts || owners_place(b, load.first, rail) < tutti_ranks_on(b, load.host));
}

static struct tutti_block part_of_block(const struct tutti_builder *b, int first, int rail) {
    return is_split(b, first) ? tutti_part(b, rail, tutti_rail_count(b)) : tutti_part(b, 0, 1);
}

static struct tutti_block share_of(const struct tutti_builder *b, struct tutti_load load, int rail) {
    if (load.parts)
        return tutti_part(b, load.first + rail, load.parts);
    struct tutti_block part = part_of_block(b, load.first, rail);
    part.offset += tutti_block_of(b, tutti_rank_in_place(b, load.host, owners_place(b, load.first, rail))).offset;
    return part;
}

bool tutti_carries(const struct tutti_builder *b, struct tutti_load load) {
    return has_share(b, load, tutti_own_place(b));
}

struct tutti_block tutti_own_share(const struct tutti_builder *b, struct tutti_load load) {
    return tutti_carries(b, load) ? share_of(b, load, tutti_own_place(b)) : (struct tutti_block){0};
}

void tutti_reduce_in_host(struct tutti_builder *b, struct tutti_load load, const int *carriers, int carrier_count,
                          struct tutti_range to) {
    const int host = tutti_own_host(b), size = tutti_ranks_on(b, host);
    for (int distance = 1; distance < size; distance++) {
        int other = (tutti_own_place(b) + distance) % size;
        if (!has_share(b, load, other))
            continue;
        struct tutti_block share = share_of(b, load, other);
        tutti_add_contribution(b, tutti_rank_in_place(b, host, other), tutti_input(share.offset), share.count);
    }
    if (!tutti_carries(b, load))
        return;
    struct tutti_block own = tutti_own_share(b, load);
    tutti_add_reduce(b, to, own.count);
    for (int i = 0; i < carrier_count; i++)
        tutti_add_source(b, carriers[i], tutti_scratch(0, true));
    for (int index = 0; index < size; index++) /* in rank order, whatever the ranks' places */
        tutti_add_source(b, b->hosts ? tutti_rank_on_host(b->hosts, host, index) : host, tutti_input(own.offset));
}

void tutti_gather_in_host(struct tutti_builder *b, struct tutti_load load, struct tutti_range own, int informed) {
    const int host = tutti_own_host(b), size = tutti_ranks_on(b, host);
    for (int distance = 1; distance < size; distance++) {
        int other = (tutti_own_place(b) + distance) % size, peer = tutti_rank_in_place(b, host, other);
        if (peer != informed && tutti_carries(b, load))
            tutti_add_send(b, peer, own, tutti_own_share(b, load).count);
        if (b->rank == informed || !has_share(b, load, other))
            continue;
        struct tutti_block share = share_of(b, load, other);
        tutti_add_receive(b, peer, tutti_output(share.offset), share.count);
    }
}

void tutti_hand_over(struct tutti_builder *b, int first, struct tutti_range held) {
    const struct tutti_load load = {.first = first, .host = tutti_own_host(b)};
    const bool reduces = tutti_reduces(b->call->collective);
    if (!first)
        return;
    tutti_begin_round(b, false);
    for (int rail = 0; has_share(b, load, rail); rail++) {
        const int owner = tutti_rank_in_place(b, load.host, owners_place(b, first, rail)),
                  carrier = tutti_rank_in_place(b, load.host, rail);
        const struct tutti_block part = part_of_block(b, first, rail);
        if (b->rank == carrier)
            (reduces ? tutti_add_send : tutti_add_receive)(b, owner, held, part.count);
        else if (b->rank == owner && reduces)
            tutti_add_receive(b, carrier, tutti_output(part.offset), part.count);
        else if (b->rank == owner)
            tutti_add_send(b, carrier, tutti_input(part.offset), part.count);
    }
}

void tutti_collect_at_root(struct tutti_builder *b, struct tutti_range result) {
    const int root = b->call->root, host = tutti_own_host(b), rails = tutti_rail_count(b);
    if (b->hosts->host_of[root] != host)
        return;
    tutti_begin_round(b, false);
    for (int rail = 0; rail < rails; rail++) {
        const int carrier = tutti_rank_in_place(b, host, rail);
        const struct tutti_block part = tutti_part(b, rail, rails);
        if (b->rank == root && carrier != root)
            tutti_add_receive(b, carrier, tutti_output(part.offset), part.count);
        else if (b->rank == carrier && carrier != root)
            tutti_add_send(b, root, result, part.count);
    }
}
