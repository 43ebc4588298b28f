/* All-to-all. In place, the block for a peer is overwritten by that peer's, so both go in the same round. */
#include "core/plan/algorithms.h"

struct tutti_block tutti_share_with(const struct tutti_builder *b, const struct tutti_shares *shares, int peer) {
    if (b->call->collective == TUTTI_ALL_TO_ALL)
        return tutti_block_of(b, peer);
    size_t count = shares->counts[peer];
    return (struct tutti_block){count ? shares->offsets[peer] : 0, count};
}

void tutti_add_exchange(struct tutti_builder *b, int peer) {
    struct tutti_block sent = tutti_share_with(b, &b->call->sent, peer),
                       received = tutti_share_with(b, &b->call->received, peer);
    if (peer == b->rank) {
        tutti_add_copy(b, tutti_input(sent.offset), tutti_output(received.offset), sent.count);
        return;
    }
    tutti_add_send(b, peer, tutti_input(sent.offset), sent.count);
    tutti_add_receive(b, peer, tutti_output(received.offset), received.count);
}

void tutti_all_to_all_direct(struct tutti_builder *b) {
    tutti_begin_round(b, b->call->in_place);
    for (int distance = 1; distance <= b->nranks; distance++)
        tutti_add_exchange(b, tutti_rank_at(b, distance));
}

/* In each round, two ranks pair up if their sum is the round's number, modulo the number of ranks. */
void tutti_all_to_all_pairwise(struct tutti_builder *b) {
    for (int round = 0; round < b->nranks; round++) {
        tutti_begin_round(b, b->call->in_place);
        tutti_add_exchange(b, (round + b->nranks - b->rank) % b->nranks);
    }
}
