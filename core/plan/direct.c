/* The direct (one-shot) algorithms, and the two-shot ones, which take two such rounds. Each rank goes through its peers
 * starting after itself, so that the ranks do not all send to the same peer first. */
#include "core/plan/algorithms.h"

static void begin_shot(struct tutti_builder *b) {
    tutti_begin_round(b, false);
    tutti_mark_crossing(b);
}

static void reduce_all_inputs(struct tutti_builder *b, struct tutti_block block, struct tutti_range to) {
    tutti_add_reduce(b, to, block.count);
    for (int rank = 0; rank < b->nranks; rank++)
        tutti_add_source(b, rank, tutti_input(block.offset));
}

static void reduce_scatter_round(struct tutti_builder *b, struct tutti_range to) {
    begin_shot(b);
    for (int distance = 1; distance < b->nranks; distance++) {
        int peer = tutti_rank_at(b, distance);
        struct tutti_block block = tutti_block_of(b, peer);
        tutti_add_contribution(b, peer, tutti_input(block.offset), block.count);
    }
    reduce_all_inputs(b, tutti_block_of(b, b->rank), to);
}

/* Pass b->rank as `except` to leave out nobody. */
static void send_to_peers(struct tutti_builder *b, struct tutti_range from, size_t count, int except) {
    for (int distance = 1; distance < b->nranks; distance++)
        if (tutti_rank_at(b, distance) != except)
            tutti_add_send(b, tutti_rank_at(b, distance), from, count);
}

static void receive_peers_blocks(struct tutti_builder *b) {
    for (int distance = 1; distance < b->nranks; distance++) {
        int peer = tutti_rank_at(b, -distance);
        struct tutti_block block = tutti_block_of(b, peer);
        tutti_add_receive(b, peer, tutti_output(block.offset), block.count);
    }
}

static void send_peers_blocks(struct tutti_builder *b) {
    for (int distance = 1; distance < b->nranks; distance++) {
        int peer = tutti_rank_at(b, distance);
        struct tutti_block block = tutti_block_of(b, peer);
        tutti_add_send(b, peer, tutti_input(block.offset), block.count);
    }
}

void tutti_all_reduce_direct(struct tutti_builder *b) {
    tutti_begin_round(b, b->call->in_place);
    for (int distance = 1; distance < b->nranks; distance++)
        tutti_add_contribution(b, tutti_rank_at(b, distance), tutti_input(0), b->call->count);
    reduce_all_inputs(b, tutti_part(b, 0, 1), tutti_output(0));
    tutti_add_bias_round(b, 1);
}

void tutti_reduce_direct(struct tutti_builder *b) {
    tutti_begin_round(b, false);
    if (b->rank == b->call->root)
        reduce_all_inputs(b, tutti_part(b, 0, 1), tutti_output(0));
    else
        tutti_add_contribution(b, b->call->root, tutti_input(0), b->call->count);
}

void tutti_reduce_scatter_direct(struct tutti_builder *b) {
    reduce_scatter_round(b, tutti_output(0));
}

void tutti_all_gather_direct(struct tutti_builder *b) {
    struct tutti_block own = tutti_block_of(b, b->rank);
    tutti_begin_round(b, false);
    send_to_peers(b, tutti_input(0), own.count, b->rank);
    tutti_add_copy(b, tutti_input(0), tutti_output(own.offset), own.count);
    receive_peers_blocks(b);
}

void tutti_broadcast_direct(struct tutti_builder *b) {
    tutti_begin_round(b, false);
    if (b->rank != b->call->root) {
        tutti_add_receive(b, b->call->root, tutti_output(0), b->call->count);
        return;
    }
    send_to_peers(b, tutti_input(0), b->call->count, b->rank);
    tutti_add_copy(b, tutti_input(0), tutti_output(0), b->call->count);
}

void tutti_gather_direct(struct tutti_builder *b) {
    struct tutti_block own = tutti_block_of(b, b->rank);
    tutti_begin_round(b, false);
    if (b->rank != b->call->root) {
        tutti_add_send(b, b->call->root, tutti_input(0), own.count);
        return;
    }
    tutti_add_copy(b, tutti_input(0), tutti_output(own.offset), own.count);
    receive_peers_blocks(b);
}

void tutti_scatter_direct(struct tutti_builder *b) {
    struct tutti_block own = tutti_block_of(b, b->rank);
    tutti_begin_round(b, false);
    if (b->rank != b->call->root) {
        tutti_add_receive(b, b->call->root, tutti_output(0), own.count);
        return;
    }
    send_peers_blocks(b);
    tutti_add_copy(b, tutti_input(own.offset), tutti_output(0), own.count);
}

void tutti_all_reduce_two_shot(struct tutti_builder *b) {
    struct tutti_block own = tutti_block_of(b, b->rank);
    reduce_scatter_round(b, tutti_output(own.offset));
    begin_shot(b);
    send_to_peers(b, tutti_output(own.offset), own.count, b->rank);
    receive_peers_blocks(b);
    tutti_add_bias_round(b, b->nranks);
}

void tutti_reduce_two_shot(struct tutti_builder *b) {
    struct tutti_block own = tutti_block_of(b, b->rank);
    bool is_root = b->rank == b->call->root;
    struct tutti_range result = is_root ? tutti_output(own.offset) : tutti_scratch(0, false);
    reduce_scatter_round(b, result);
    begin_shot(b);
    if (is_root)
        receive_peers_blocks(b);
    else
        tutti_add_send(b, b->call->root, result, own.count);
}

void tutti_broadcast_two_shot(struct tutti_builder *b) {
    struct tutti_block own = tutti_block_of(b, b->rank);
    int root = b->call->root;
    begin_shot(b);
    if (b->rank != root) {
        tutti_add_receive(b, root, tutti_output(own.offset), own.count);
        begin_shot(b);
        send_to_peers(b, tutti_output(own.offset), own.count, root);
        receive_peers_blocks(b);
        return;
    }
    send_peers_blocks(b);
    begin_shot(b);
    send_to_peers(b, tutti_input(own.offset), own.count, root);
    for (int rank = 0; rank < b->nranks; rank++) {
        struct tutti_block block = tutti_block_of(b, rank);
        tutti_add_copy(b, tutti_input(block.offset), tutti_output(block.offset), block.count);
    }
}
