/* ncclAllToAllv, with uneven shares in any order, and buffers that are apart, in place or overlap anyhow. */
#include "tests/support/job.h"
#include "tests/support/random.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_RANKS = 5, ROUNDS = SANITIZED ? 6 : 24, GAP = 3 };
enum layout { APART, IN_PLACE, OVERLAPPING, LAYOUTS };

static size_t share_size(uint64_t seed, int from, int to, enum layout layout) {
    uint64_t state = seed * 100 + (uint64_t)(layout == IN_PLACE && from > to ? to * 10 + from : from * 10 + to);
    size_t limits[] = {1, 30, 5000, 400000};
    size_t limit = limits[random_below(&state, 4)];
    return random_below(&state, limit);
}

static uint32_t value_at(int from, int to, size_t index) {
    return (uint32_t)index * 100 + (uint32_t)(from * 10 + to);
}

/* Lays the shares out from the last peer to the first, with gaps. Returns the end. */
static size_t place(const size_t *counts, size_t *offsets, int nranks) {
    size_t end = GAP;
    for (int peer = nranks - 1; peer >= 0; peer--) {
        offsets[peer] = end;
        end += counts[peer] + GAP;
    }
    return end;
}

static void exchange(struct rank *self, uint64_t seed, enum layout layout) {
    size_t sent[MAX_RANKS] = {0}, sent_at[MAX_RANKS] = {0}, received[MAX_RANKS] = {0}, received_at[MAX_RANKS] = {0};
    for (int peer = 0; peer < self->nranks; peer++) {
        sent[peer] = share_size(seed, self->rank, peer, layout);
        received[peer] = share_size(seed, peer, self->rank, layout);
    }
    size_t input_size = place(sent, sent_at, self->nranks);
    size_t output_at = layout == APART ? input_size : layout == OVERLAPPING;
    size_t bytes = (input_size + place(received, received_at, self->nranks)) * sizeof(uint32_t);
    uint32_t *arena = calloc(1, bytes), *expected = malloc(bytes);
    for (int peer = 0; peer < self->nranks; peer++)
        for (size_t i = 0; i < sent[peer]; i++)
            arena[sent_at[peer] + i] = value_at(self->rank, peer, i);
    memcpy(expected, arena, bytes);
    for (int peer = 0; peer < self->nranks; peer++)
        for (size_t i = 0; i < received[peer]; i++)
            expected[output_at + received_at[peer] + i] = value_at(peer, self->rank, i);

    const bool counts_bytes = (seed + (uint64_t)self->rank) % 3 == 0; /* ranks need not agree on the type */
    for (int peer = 0; peer < self->nranks && counts_bytes; peer++)
        for (int i = 0; i < 4; i++)
            (size_t *[]){sent, sent_at, received, received_at}[i][peer] *= sizeof(uint32_t);
    assert_ok(ncclGroupStart());
    assert_ok((seed % 2 ? ncclAllToAllv : ncclAlltoAllv)(arena, sent, sent_at, arena + output_at, received, received_at,
                                                         counts_bytes ? ncclInt8 : ncclUint32, self->comm, NULL));
    /* The arrays need not outlive the call. */
    memset(sent, 0xff, sizeof sent);
    memset(received_at, 0xff, sizeof received_at);
    assert_ok(ncclGroupEnd());
    assert_true(memcmp(arena, expected, bytes) == 0);
    free(arena);
    free(expected);
}

static void exchange_in_every_layout(struct rank *self) {
    for (uint64_t round = 0; round < ROUNDS; round++)
        exchange(self, test_seed() * ROUNDS + round, (enum layout)(round % LAYOUTS));
}

static void run_on_several_sizes(void) {
    for (int nranks = 1; nranks <= MAX_RANKS; nranks += 2)
        run_ranks(nranks, exchange_in_every_layout);
    setenv("NCCL_ALGO", "Ring", 1);
    run_ranks(4, exchange_in_every_layout);
}

static void over_shared_memory(void **state) {
    run_on_several_sizes();
}

static void over_sockets(void **state) {
    setenv("NCCL_SHM_DISABLE", "1", 1);
    run_on_several_sizes();
}

static void pass_bad_shares(struct rank *self) {
    int input[4] = {0}, output[4] = {0};
    const size_t twos[] = {2, 2}, apart[] = {0, 2}, close[] = {0, 1}, far[] = {0, SIZE_MAX}, none[] = {0, 0};
    assert_error(ncclAllToAllv(input, NULL, apart, output, twos, apart, ncclInt32, self->comm, NULL),
                 ncclInvalidArgument, "is null");
    assert_error(ncclAllToAllv(input, twos, far, output, twos, apart, ncclInt32, self->comm, NULL), ncclInvalidArgument,
                 "sendbuff cannot hold");
    assert_error(ncclAllToAllv(input, twos, apart, NULL, twos, apart, ncclInt32, self->comm, NULL), ncclInvalidArgument,
                 "recvbuff is null");
    assert_error(ncclAllToAllv(input, twos, apart, output, twos, close, ncclInt32, self->comm, NULL),
                 ncclInvalidArgument, "shares of recvbuff overlap");
    assert_error(ncclAllToAllv(input, twos, apart, output, none, apart, ncclInt32, self->comm, NULL),
                 ncclInvalidArgument, "sends itself 2 elements, but expects 0");
    assert_ok(ncclAllToAllv(NULL, none, far, NULL, none, far, ncclInt32, self->comm, NULL));
    assert_comm_works(self->comm);
}

static void bad_shares_are_rejected(void **state) {
    run_ranks(2, pass_bad_shares);
}

static void expect_less_than_is_sent(struct rank *self) {
    int input[4] = {0}, output[4];
    const size_t sent[] = {2, 2}, offsets[] = {0, 2}, received[] = {self->rank ? 1 : 2, 2};
    ncclResult_t result = ncclAllToAllv(input, sent, offsets, output, received, offsets, ncclInt32, self->comm, NULL);
    assert_error(self->rank ? result : await_change(self->comm, ncclSuccess), ncclInvalidUsage,
                 "AllToAllv #1 (count 1, int32)");
}

static void shares_that_differ_between_ranks_are_an_error(void **state) {
    run_ranks(2, expect_less_than_is_sent);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(over_shared_memory), TEST(over_sockets), TEST(bad_shares_are_rejected),
                                       TEST(shares_that_differ_between_ranks_are_an_error)};
    return RUN_TESTS(tests, argc, argv);
}
