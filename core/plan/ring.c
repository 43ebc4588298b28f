/* Rings, and for rooted collectives pipelined chains. Partial results travel in the accumulator's type, so narrow
 * floats are still rounded only once. */
#include "core/plan/algorithms.h"

/* Adds this rank's input to what the previous rank sends: its input if it starts the chain, else a partial result. */
static void reduce_with_previous(struct tutti_builder *b, bool previous_starts, struct tutti_block block,
                                 struct tutti_range to) {
    tutti_add_reduce(b, to, block.count);
    tutti_add_source(b, tutti_rank_at(b, -1), previous_starts ? tutti_input(block.offset) : tutti_scratch(0, true));
    tutti_add_source(b, TUTTI_LOCAL, tutti_input(block.offset));
}

/* Each block starts at the rank after its owner, and goes once round. */
static void reduce_scatter_rounds(struct tutti_builder *b, struct tutti_range result) {
    struct tutti_block block = tutti_block_of(b, tutti_rank_at(b, -1));
    struct tutti_range held = tutti_input(block.offset);
    for (int round = 0; round < b->nranks - 1; round++) {
        tutti_begin_round(b, false);
        tutti_add_contribution(b, tutti_rank_at(b, 1), held, block.count);
        block = tutti_block_of(b, tutti_rank_at(b, -round - 2));
        held = round == b->nranks - 2 ? result : tutti_scratch((size_t)round % 2, true);
        reduce_with_previous(b, round == 0, block, held);
    }
}

static void all_gather_rounds(struct tutti_builder *b, struct tutti_range own) {
    struct tutti_block block = tutti_block_of(b, b->rank);
    struct tutti_range held = own;
    for (int round = 0; round < b->nranks - 1; round++) {
        tutti_begin_round(b, false);
        tutti_add_send(b, tutti_rank_at(b, 1), held, block.count);
        if (held.buffer == TUTTI_INPUT)
            tutti_add_copy(b, held, tutti_output(block.offset), block.count);
        block = tutti_block_of(b, tutti_rank_at(b, -round - 1));
        held = tutti_output(block.offset);
        tutti_add_receive(b, tutti_rank_at(b, -1), held, block.count);
    }
}

void tutti_all_reduce_ring(struct tutti_builder *b) {
    struct tutti_range own = tutti_output(tutti_block_of(b, b->rank).offset);
    reduce_scatter_rounds(b, own);
    all_gather_rounds(b, own);
    tutti_add_bias_round(b, b->nranks);
}

void tutti_reduce_scatter_ring(struct tutti_builder *b) {
    reduce_scatter_rounds(b, tutti_output(0));
}

void tutti_all_gather_ring(struct tutti_builder *b) {
    all_gather_rounds(b, tutti_input(0));
}

void tutti_reduce_ring(struct tutti_builder *b) {
    struct tutti_block all = tutti_part(b, 0, 1);
    bool is_root = b->rank == b->call->root;
    struct tutti_range held = tutti_input(0);
    tutti_begin_round(b, false);
    if (tutti_rank_at(b, -1) != b->call->root) {
        held = is_root ? tutti_output(0) : tutti_scratch(0, true);
        reduce_with_previous(b, tutti_rank_at(b, -2) == b->call->root, all, held);
        b->lag = 1;
    }
    if (!is_root)
        tutti_add_contribution(b, tutti_rank_at(b, 1), held, all.count);
}

void tutti_broadcast_ring(struct tutti_builder *b) {
    size_t count = b->call->count;
    int next = tutti_rank_at(b, 1);
    tutti_begin_round(b, false);
    if (b->rank == b->call->root) {
        tutti_add_send(b, next, tutti_input(0), count);
        tutti_add_copy(b, tutti_input(0), tutti_output(0), count);
        return;
    }
    tutti_add_receive(b, tutti_rank_at(b, -1), tutti_output(0), count);
    b->lag = 1;
    if (next != b->call->root)
        tutti_add_send(b, next, tutti_output(0), count);
}
