/* Small calls that are repeated, and so take shortcuts. */
#include "core/comm/comm.h"
#include "core/host/fast_path.h"
#include "tests/support/job.h"
#include "tests/support/random.h"
#include "tests/support/trial.h"

#include <stdlib.h>
#include <unistd.h>

enum { MANY_RANKS = 20, COUNT = 8, MEDIUM_COUNT = 4096 };

/* The executor counts its moves, and the fast path does not. */
static uint64_t count_moves(struct rank *self) {
    uint64_t moves = 0;
    for (int peer = 0; peer < self->nranks; peer++)
        for (int sends = 0; sends < 2; sends++)
            moves += tutti_peers_get(&self->comm->peers, peer)->conns[TUTTI_COLLECTIVE_CONN][sends].moves;
    return moves;
}

/* The kernel may still be delivering a message, so not every turn need be fast. */
static void gather_what_has_come(struct rank *self) {
    static int all[2 * MEDIUM_COUNT], own[MEDIUM_COUNT];
    const size_t count = *(const size_t *)self->argument;
    int fast_turns = 0;
    for (int turn = 0; turn < 20; turn++) {
        const uint64_t before = count_moves(self);
        own[count - 1] = turn + self->rank;
        if (turn && !self->rank)
            meet(self);
        assert_ok(ncclGather(own, all, count, ncclInt32, 0, self->comm, NULL));
        if (turn && self->rank)
            meet(self);
        for (int rank = 0; rank < self->nranks && !self->rank; rank++)
            assert_int_equal(all[(rank + 1) * count - 1], turn + rank);
        assert_true(turn || count_moves(self) > before);
        fast_turns += count_moves(self) == before;
        meet(self);
    }
    assert_true(fast_turns > 0);
}

static void the_fast_path_takes_many_ranks_and_the_network(void **state) {
    on_both_transports(MANY_RANKS, gather_what_has_come, &(size_t){1});
}

static void the_fast_path_takes_longer_messages_over_the_network(void **state) {
    setenv("NCCL_SHM_DISABLE", "1", 1);
    run_ranks(2, gather_what_has_come, .argument = &(size_t){MEDIUM_COUNT});
}

static void repeat_with_late_ranks(struct rank *self) {
    uint64_t state = test_seed();
    for (int i = 0; i < (SANITIZED ? 6 : 25); i++) {
        struct trial_form form = draw_trial(&state, self->nranks, 1024);
        form.exact = true;
        for (int turn = 0; turn < 4; turn++, form.seed++) {
            if ((int)random_below(&state, 2 * (uint64_t)self->nranks) == self->rank)
                usleep(300);
            form.in_place = turn == 3 ? ~form.in_place : form.in_place;
            run_trial(&form, self->comm);
        }
    }
}

static void the_executor_goes_on_from_any_round_of_a_shortcut(void **state) {
    static const char *const algorithms[] = {"Direct", "TwoShot", "Ring", "Tree", "RecursiveDoubling,Bruck"};
    for (size_t i = 0; i < TUTTI_LENGTH(algorithms); i++) {
        setenv("NCCL_ALGO", algorithms[i], 1);
        run_ranks(2, repeat_with_late_ranks);
        run_ranks(5, repeat_with_late_ranks);
        run_ranks(5, repeat_with_late_ranks, .before = enter_node_of_two);
    }
}

static ncclResult_t sum(struct rank *self, const void *input, void *output) {
    return ncclAllReduce(input, output, COUNT, ncclInt32, ncclSum, self->comm, NULL);
}

static void make_shortcut(struct rank *self, int *input, int *output) {
    for (int turn = 0; turn < 3; turn++) {
        input[COUNT - 1] = turn;
        assert_ok(sum(self, input, output));
        assert_int_equal(output[COUNT - 1], turn * self->nranks);
    }
}

static int count_shortcuts(struct rank *self) {
    const struct tutti_shortcut *shortcuts = ((struct tutti_executor *)self->comm->host)->shortcuts;
    int count = 0;
    for (int i = 0; i < TUTTI_DRAFT_SHORTCUT; i++)
        count += shortcuts[i].form.count != 0;
    return count;
}

/* These calls are short enough for the network, and too long for shared memory. Some have the shortcut's slot. */
static void make_calls_without_shortcuts(struct rank *self) {
    static int input[MEDIUM_COUNT], output[MEDIUM_COUNT];
    make_shortcut(self, input, output);
    assert_int_equal(count_shortcuts(self), 1);
    for (size_t count = MEDIUM_COUNT - 4 * TUTTI_DRAFT_SHORTCUT; count < MEDIUM_COUNT; count++)
        assert_ok(ncclAllReduce(input, output, count, ncclInt32, ncclSum, self->comm, NULL));
    assert_int_equal(count_shortcuts(self), 1);
}

static void a_call_that_gets_no_shortcut_evicts_none(void **state) {
    setenv("NCCL_ALGO", "Direct", 1);
    run_ranks(4, make_calls_without_shortcuts, .before = enter_node_of_two);
}

static void repeat_wrongly(struct rank *self) {
    int memory[3 * COUNT] = {0}, *input = memory + COUNT, *output = input + COUNT;
    for (int in_place = 0; in_place < 2; in_place++) {
        make_shortcut(self, input, in_place ? input : output);
        assert_error(sum(self, NULL, NULL), ncclInvalidArgument, "sendbuff is null");
        assert_error(sum(self, input, NULL), ncclInvalidArgument, "recvbuff is null");
        assert_error(sum(self, input, output - 1), ncclInvalidArgument, "overlap");
        assert_error(sum(self, input, memory + 1), ncclInvalidArgument, "overlap");
        assert_error(sum(self, (char *)memory + 1, in_place ? (char *)memory + 1 : (char *)output), ncclInvalidArgument,
                     "not aligned");
        assert_error(ncclAllReduce(input, output, COUNT, ncclInt32, ncclSum, self->comm, (hipStream_t)memory),
                     ncclInvalidArgument, "the stream must be null");
    }
    input[0] = 1;
    assert_ok(ncclGroupStart());
    assert_ok(sum(self, input, input));
    assert_int_equal(input[0], 1);
    assert_ok(ncclGroupEnd());
    assert_int_equal(input[0], self->nranks);

    assert_ok(ncclCommSuspend(self->comm, NCCL_SUSPEND_MEM));
    assert_error(sum(self, input, input), ncclInvalidUsage, "suspended");
    assert_ok(ncclCommResume(self->comm));
    make_shortcut(self, input, input);
    assert_ok(ncclCommFinalize(self->comm));
    assert_error(sum(self, input, input), ncclInvalidUsage, "finalized");
}

static void a_repeated_call_is_checked_like_a_first_one(void **state) {
    on_both_transports(2, repeat_wrongly, NULL);
}

static void repeat_different_calls(struct rank *self) {
    int input[COUNT] = {0}, output[COUNT];
    make_shortcut(self, input, output);
    for (int turn = 0; turn < 2; turn++)
        assert_ok(ncclAllReduce(input, output, COUNT, ncclInt32, ncclMax, self->comm, NULL));
    assert_error(ncclAllReduce(input, output, COUNT, ncclInt32, self->rank ? ncclMax : ncclSum, self->comm, NULL),
                 ncclInvalidUsage, "AllReduce #6 (count 8, int32, max)");
}

static void two_shortcuts_that_do_not_match_are_an_error(void **state) {
    on_both_transports(2, repeat_different_calls, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_fast_path_takes_many_ranks_and_the_network),
        TEST(the_fast_path_takes_longer_messages_over_the_network),
        TEST(a_call_that_gets_no_shortcut_evicts_none),
        TEST(the_executor_goes_on_from_any_round_of_a_shortcut),
        TEST(a_repeated_call_is_checked_like_a_first_one),
        TEST(two_shortcuts_that_do_not_match_are_an_error),
    };
    return RUN_TESTS(tests, argc, argv);
}
