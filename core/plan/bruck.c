/* Bruck's algorithms: at any rank count, log N exchanges at the distances 1, 2, 4... Each carries many blocks. */
#include "core/plan/algorithms.h"

static size_t elements(const struct tutti_builder *b, int blocks) {
    return (size_t)blocks * b->call->count;
}

static int least(int a, int b) {
    return a < b ? a : b;
}

/* A rank holds the blocks from its own on. Those past the end of the buffer go in a round of their own. */
void tutti_all_gather_bruck(struct tutti_builder *b) {
    for (int held = 1; held < b->nranks; held *= 2) {
        int to = tutti_rank_at(b, -held), from = tutti_rank_at(b, held), blocks = least(held, b->nranks - held);
        int sent = least(blocks, b->nranks - b->rank), received = least(blocks, b->nranks - from);
        struct tutti_range own = tutti_output(elements(b, b->rank));
        tutti_begin_round(b, false);
        tutti_add_send(b, to, held == 1 ? tutti_input(0) : own, elements(b, sent));
        if (held == 1)
            tutti_add_copy(b, tutti_input(0), own, elements(b, 1));
        tutti_add_receive(b, from, tutti_output(elements(b, from)), elements(b, received));
        if (sent < blocks || received < blocks)
            tutti_begin_round(b, false);
        if (sent < blocks)
            tutti_add_send(b, to, tutti_output(0), elements(b, blocks - sent));
        if (received < blocks)
            tutti_add_receive(b, from, tutti_output(0), elements(b, blocks - received));
    }
}

/* Puts the input into scratch, with this rank's block first. */
static void rotate_input(struct tutti_builder *b) {
    const struct {
        int from, to, blocks;
    } runs[] = {{b->rank, 0, b->nranks - b->rank}, {0, b->nranks - b->rank, b->rank}};
    bool reduces = tutti_reduces(b->call->collective);
    tutti_begin_round(b, false);
    for (int i = 0; i < 2 && runs[i].blocks; i++) {
        struct tutti_range from = tutti_input(elements(b, runs[i].from));
        struct tutti_range to = tutti_scratch(elements(b, runs[i].to), reduces);
        if (reduces)
            tutti_add_fold(b, to, elements(b, runs[i].blocks), &(struct tutti_source){TUTTI_LOCAL, from}, 1);
        else
            tutti_add_copy(b, from, to, elements(b, runs[i].blocks));
    }
}

/* The all-gather, run backwards. */
void tutti_reduce_scatter_bruck(struct tutti_builder *b) {
    const struct tutti_range first = tutti_scratch(0, true);
    rotate_input(b);
    for (int kept = tutti_power_of_two_up_to(b->nranks - 1); kept; kept /= 2) {
        size_t count = elements(b, least(kept, b->nranks - kept));
        tutti_begin_round(b, false);
        tutti_add_contribution(b, tutti_rank_at(b, kept), tutti_scratch(elements(b, kept), true), count);
        tutti_add_fold(b, kept == 1 ? tutti_output(0) : first, count,
                       (struct tutti_source[]){{TUTTI_LOCAL, first}, {tutti_rank_at(b, -kept), first}}, 2);
    }
}

/* Copies the blocks whose positions have `bit` set into or out of a packet. Returns how many there are. */
static int pack(struct tutti_builder *b, int bit, int packet, bool unpacks) {
    int packed = 0;
    tutti_begin_round(b, false);
    for (int place = bit; place < b->nranks; place += 2 * bit) {
        int blocks = least(bit, b->nranks - place);
        struct tutti_range loose = tutti_scratch(elements(b, place), false),
                           tight = tutti_scratch(elements(b, packet + packed), false);
        tutti_add_copy(b, unpacks ? tight : loose, unpacks ? loose : tight, elements(b, blocks));
        packed += blocks;
    }
    return packed;
}

/* A block's place in scratch is the distance that it has to go, and it goes one bit of that at a time. */
void tutti_all_to_all_bruck(struct tutti_builder *b) {
    const int outgoing = b->nranks, incoming = outgoing + b->nranks / 2;
    rotate_input(b);
    for (int bit = 1; bit < b->nranks; bit *= 2) {
        size_t count = elements(b, pack(b, bit, outgoing, false));
        tutti_begin_round(b, false);
        tutti_add_send(b, tutti_rank_at(b, bit), tutti_scratch(elements(b, outgoing), false), count);
        tutti_add_receive(b, tutti_rank_at(b, -bit), tutti_scratch(elements(b, incoming), false), count);
        pack(b, bit, incoming, true);
    }
    tutti_begin_round(b, false);
    for (int place = 0; place < b->nranks; place++)
        tutti_add_copy(b, tutti_scratch(elements(b, place), false), tutti_output(elements(b, tutti_rank_at(b, -place))),
                       elements(b, 1));
}
