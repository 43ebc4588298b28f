/* Rings and chains along the rails. At each hop a host adds all its inputs at once, or hands the data round, so the
 * work within a host is spread over the whole call. */
#include "core/plan/algorithms.h"
#include "core/plan/hierarchy.h"

/* Returns the load that belongs to the host at that distance: a layer of its blocks, or its parts of an all-reduce. */
static struct tutti_load load_at(const struct tutti_builder *b, const struct tutti_subgroup *rail, int first,
                                 int distance) {
    int host = tutti_position(rail, rail->index + distance), rails = tutti_rail_count(b);
    return b->call->collective == TUTTI_ALL_REDUCE ? (struct tutti_load){host * rails, rail->size * rails, host}
                                                   : (struct tutti_load){first, 0, host};
}

static void reduce_round_the_ring(struct tutti_builder *b, int first, struct tutti_range result) {
    const struct tutti_subgroup rail = tutti_own_rail(b);
    const int previous = tutti_has_rail(b) ? tutti_member(&rail, rail.index - 1) : TUTTI_LOCAL;
    for (int hop = 0; hop < rail.size; hop++) {
        const struct tutti_load passed = load_at(b, &rail, first, -hop);
        tutti_begin_round(b, false);
        if (hop)
            tutti_mark_crossing(b);
        if (hop && tutti_carries(b, passed))
            tutti_add_contribution(b, tutti_member(&rail, rail.index + 1), tutti_scratch((size_t)(hop - 1) % 2, true),
                                   tutti_own_share(b, passed).count);
        tutti_reduce_in_host(b, load_at(b, &rail, first, -1 - hop), &previous, hop > 0,
                             hop == rail.size - 1 ? result : tutti_scratch((size_t)hop % 2, true));
    }
}

/* A share is handed round the host while it goes on to the next host. */
static void gather_round_the_ring(struct tutti_builder *b, int first, struct tutti_range held) {
    const struct tutti_subgroup rail = tutti_own_rail(b);
    for (int hop = 0;; hop++) {
        const struct tutti_load present = load_at(b, &rail, first, -hop), next = load_at(b, &rail, first, -hop - 1);
        const struct tutti_block own = tutti_own_share(b, present);
        tutti_begin_round(b, false);
        tutti_gather_in_host(b, present, held, -1);
        if (held.buffer == TUTTI_INPUT && tutti_has_rail(b))
            tutti_add_copy(b, held, tutti_output(own.offset), own.count);
        if (hop == rail.size - 1)
            return;
        tutti_mark_crossing(b);
        if (tutti_carries(b, present))
            tutti_add_send(b, tutti_member(&rail, rail.index + 1), held, own.count);
        held = tutti_output(tutti_own_share(b, next).offset);
        if (tutti_carries(b, next))
            tutti_add_receive(b, tutti_member(&rail, rail.index - 1), held, tutti_own_share(b, next).count);
    }
}

static struct tutti_range own_output(const struct tutti_builder *b, int first) {
    const struct tutti_subgroup rail = tutti_own_rail(b);
    return tutti_output(tutti_own_share(b, load_at(b, &rail, first, 0)).offset);
}

void tutti_all_reduce_rail_ring(struct tutti_builder *b) {
    reduce_round_the_ring(b, 0, own_output(b, 0));
    gather_round_the_ring(b, 0, own_output(b, 0));
    tutti_add_bias_round(b, b->hosts->count * tutti_rail_count(b));
}

void tutti_reduce_scatter_rail_ring(struct tutti_builder *b) {
    const struct tutti_range spare = tutti_scratch((size_t)(b->hosts->count - 1) % 2, false);
    int first = 0;
    do {
        reduce_round_the_ring(b, first, first ? spare : tutti_output(0));
        tutti_hand_over(b, first, spare);
    } while ((first = tutti_next_layer(b, first)));
}

void tutti_all_gather_rail_ring(struct tutti_builder *b) {
    int first = 0;
    do {
        tutti_hand_over(b, first, own_output(b, first));
        gather_round_the_ring(b, first, first ? own_output(b, first) : tutti_input(0));
    } while ((first = tutti_next_layer(b, first)));
}

/* All blocks follow each other along the rails from the first host to the last, which sends each result to its owner.
 * So every element is folded in one order. A host is one round behind the one before, so every result arrives in its
 * owner's last round. The hosts must be of one size. */
void tutti_reduce_scatter_chain(struct tutti_builder *b) {
    const struct tutti_subgroup rail = tutti_own_rail(b);
    const int last = rail.size - 1, previous = tutti_member(&rail, rail.index - 1);
    const bool is_last = rail.index == last;
    tutti_begin_round(b, false);
    tutti_mark_crossing(b);
    for (int owner = 0; owner <= last; owner++) {
        const struct tutti_range held = tutti_scratch((size_t)owner % 2, !is_last);
        tutti_reduce_in_host(b, (struct tutti_load){.host = owner}, &previous, rail.index > 0,
                             is_last && owner == last ? tutti_output(0) : held);
        if (is_last && owner == last)
            return;
        tutti_begin_round(b, false);
        tutti_mark_crossing(b);
        if (is_last)
            tutti_add_send(b, tutti_member(&rail, owner), held, b->call->count);
        else
            tutti_add_contribution(b, tutti_member(&rail, rail.index + 1), held, b->call->count);
    }
    tutti_add_receive(b, tutti_member(&rail, last), tutti_output(0), b->call->count);
}

/* Each host continues the sum of the one before, and the last one has the result. Where sends are buffered, this makes
 * the later steps trail by the way to the last host and back, so that no rank waits for that round trip. */
static void reduce_along_chain(struct tutti_builder *b, struct tutti_range result) {
    const struct tutti_subgroup rail = tutti_own_rail(b);
    const struct tutti_load load = {.parts = tutti_rail_count(b)};
    const int ahead = rail.size - 1 - rail.index;
    const int previous = tutti_has_rail(b) ? tutti_member(&rail, rail.index - 1) : TUTTI_LOCAL;
    tutti_begin_round(b, false);
    tutti_reduce_in_host(b, load, &previous, rail.index > 0, ahead ? tutti_scratch(0, true) : result);
    if (ahead && tutti_has_rail(b)) {
        tutti_begin_round(b, false);
        tutti_add_contribution(b, tutti_member(&rail, rail.index + 1), tutti_scratch(0, true),
                               tutti_own_share(b, load).count);
    }
    b->lag = b->plan->depth ? (unsigned)ahead : 0;
}

void tutti_all_reduce_chain(struct tutti_builder *b) {
    const struct tutti_subgroup rail = tutti_own_rail(b);
    const struct tutti_load load = {.parts = tutti_rail_count(b)};
    const struct tutti_portion own = tutti_portion_of(tutti_own_share(b, load));
    reduce_along_chain(b, own.to);
    if (tutti_has_rail(b) && rail.index < rail.size - 1) {
        tutti_begin_round(b, false);
        tutti_add_receive(b, tutti_member(&rail, rail.index + 1), own.to, own.count);
    }
    tutti_begin_round(b, false);
    if (tutti_has_rail(b) && rail.index)
        tutti_add_send(b, tutti_member(&rail, rail.index - 1), own.to, own.count);
    tutti_gather_in_host(b, load, own.to, -1);
    tutti_add_bias_round(b, load.parts);
}

void tutti_reduce_chain(struct tutti_builder *b) {
    const struct tutti_subgroup rail = tutti_own_rail(b);
    const struct tutti_block own = tutti_own_share(b, (struct tutti_load){.parts = tutti_rail_count(b)});
    const int last = rail.size - 1, root_host = b->hosts->host_of[b->call->root];
    const struct tutti_range result = b->rank == b->call->root ? tutti_output(own.offset) : tutti_scratch(1, false);
    reduce_along_chain(b, result);
    if (tutti_has_rail(b) && (rail.index == last) != (rail.index == root_host)) {
        tutti_begin_round(b, false);
        if (rail.index == last)
            tutti_add_send(b, tutti_member(&rail, root_host), result, own.count);
        else
            tutti_add_receive(b, tutti_member(&rail, last), result, own.count);
    }
    tutti_collect_at_root(b, result);
}
