/* Groups, and send and receive. */
#include "tests/support/forked.h"
#include "tests/support/job.h"
#include "tests/support/random.h"
#include "tests/support/trial.h"

#include <stdlib.h>
#include <string.h>

enum { LARGE = 700001, MESSAGES = 6 };

static int *make_message(int from, int to, int number, size_t count) {
    int *message = malloc(count * sizeof *message + 1);
    for (size_t i = 0; i < count; i++)
        message[i] = (int)i * 1000 + from * 100 + to * 10 + number;
    return message;
}

static void check_message(int *message, int from, int to, int number, size_t count) {
    int *expected = make_message(from, to, number, count);
    assert_true(memcmp(message, expected, count * sizeof *message) == 0);
    free(expected);
    free(message);
}

static void send_all_before_receiving(struct rank *self) {
    static const size_t counts[MESSAGES] = {LARGE, 0, 1, 25, 30000, LARGE};
    int *sent[3][MESSAGES], *received[3][MESSAGES];
    assert_ok(ncclGroupStart());
    for (int i = 0; i < 3 * MESSAGES; i++) {
        int peer = i % 3, number = i / 3;
        sent[peer][number] = make_message(self->rank, peer, number, counts[number]);
        assert_ok(ncclSend(sent[peer][number], counts[number], ncclInt32, peer, self->comm, NULL));
    }
    for (int i = 0; i < 3 * MESSAGES; i++) {
        int peer = i / MESSAGES, number = i % MESSAGES;
        received[peer][number] = make_message(9, 9, 9, counts[number]);
        assert_ok(ncclRecv(received[peer][number], counts[number], ncclInt32, peer, self->comm, NULL));
    }
    assert_ok(ncclGroupEnd());
    for (int i = 0; i < 3 * MESSAGES; i++) {
        int peer = i % 3, number = i / 3;
        check_message(sent[peer][number], self->rank, peer, number, counts[number]);
        check_message(received[peer][number], peer, self->rank, number, counts[number]);
    }
}

static void messages_to_every_rank_and_oneself_keep_their_order(void **state) {
    assert_string_equal(on_both_transports(3, send_all_before_receiving, NULL), "");
}

static void stream_messages(struct rank *self) {
    for (int i = 0; i < 3000; i++) {
        size_t count = (size_t)i % 97 * 13;
        int *message = make_message(self->rank, 1, i, count);
        assert_ok(self->rank ? ncclRecv(message, count, ncclInt32, 0, self->comm, NULL)
                             : ncclSend(message, count, ncclInt32, 1, self->comm, NULL));
        check_message(message, 0, 1, i, count);
    }
}

static void a_sender_that_runs_ahead_loses_nothing(void **state) {
    assert_string_equal(on_both_transports(2, stream_messages, NULL), "");
}

static void receive_after_a_collective(struct rank *self) {
    int value = self->rank ? 0 : 42;
    if (!self->rank)
        assert_ok(ncclSend(&value, 1, ncclInt32, 1, self->comm, NULL));
    assert_comm_works(self->comm);
    if (self->rank)
        assert_ok(ncclRecv(&value, 1, ncclInt32, 0, self->comm, NULL));
    assert_int_equal(value, 42);
}

static void collectives_do_not_queue_behind_messages(void **state) {
    assert_string_equal(on_both_transports(2, receive_after_a_collective, NULL), "");
}

static void nest_and_chain(struct rank *self) {
    int first = 1, second = 0, third = 0;
    assert_ok(ncclGroupStart());
    assert_ok(ncclGroupStart());
    assert_ok(ncclAllReduce(&first, &second, 1, ncclInt32, ncclSum, self->comm, NULL));
    assert_ok(ncclGroupEnd());
    assert_int_equal(second, 0);
    assert_ok(ncclAllReduce(&second, &third, 1, ncclInt32, ncclSum, self->comm, NULL));
    assert_ok(ncclGroupEnd());
    assert_int_equal(third, 9);
    assert_ok(ncclGroupStart());
    assert_ok(ncclGroupEnd());
}

static void only_the_outermost_end_runs_the_calls_and_in_order(void **state) {
    assert_string_equal(on_both_transports(3, nest_and_chain, NULL), "");
}

static void interleave_communicators(struct rank *self) {
    enum { CALLS = 8 };
    ncclComm_t comms[2] = {self->comm};
    struct trial *trials[2][CALLS];
    assert_ok(ncclCommInitRank(&comms[1], self->nranks, share_new_id(self, 1), self->nranks - 1 - self->rank));
    assert_ok(ncclGroupStart());
    for (int turn = 0; turn < 2; turn++) {
        int which = (turn + self->rank) % 2;
        uint64_t state = test_seed() + (uint64_t)which;
        for (int i = 0; i < CALLS; i++) {
            struct trial_form form = draw_trial(&state, self->nranks, 1 << 20);
            trials[which][i] = trial_start(&form, comms[which]);
        }
    }
    assert_ok(ncclGroupEnd());
    for (int i = 0; i < 2 * CALLS; i++)
        trial_finish(trials[i % 2][i / 2]);
    assert_ok(ncclCommDestroy(comms[1]));
}

static void ranks_may_name_communicators_in_different_orders(void **state) {
    assert_string_equal(on_both_transports(3, interleave_communicators, NULL), "");
}

static void drive_all_ranks(void *argument) {
    enum { RANKS = 4 };
    ncclComm_t comms[RANKS];
    struct trial *trials[RANKS];
    uint64_t state = test_seed();
    int device = 0;
    assert_ok(ncclCommInitAll(comms, RANKS, (int[]){7, 5, 3, 1}));
    assert_ok(ncclCommCuDevice(comms[1], &device));
    assert_int_equal(device, 5);
    for (int i = 0; i < (SANITIZED ? 10 : 40); i++) {
        struct trial_form form = draw_trial(&state, RANKS, 1 << 20);
        assert_ok(ncclGroupStart());
        for (int rank = 0; rank < RANKS; rank++)
            trials[rank] = trial_start(&form, comms[rank]);
        assert_ok(ncclGroupEnd());
        for (int rank = 0; rank < RANKS; rank++)
            trial_finish(trials[rank]);
    }
    for (int rank = 0; rank < RANKS; rank++)
        assert_ok(ncclCommDestroy(comms[rank]));
}

static void one_thread_can_drive_all_ranks(void **state) {
    run_child(drive_all_ranks, NULL);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    run_child(drive_all_ranks, NULL);
}

static void put_a_bad_call_in_a_group(struct rank *self) {
    int value = 1, sum = 0;
    assert_ok(ncclGroupStart());
    assert_ok(ncclAllReduce(&value, &sum, 1, ncclInt32, ncclSum, self->comm, NULL));
    assert_error(ncclSend(&value, 1, ncclInt32, 5, self->comm, NULL), ncclInvalidArgument, "peer 5");
    assert_error(ncclBcast(&value, 1, ncclInt32, 6, self->comm, NULL), ncclInvalidArgument, "root 6");
    assert_error(ncclGroupEnd(), ncclInvalidArgument, "peer 5");
    assert_int_equal(sum, 0);
    assert_error(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
    assert_comm_works(self->comm);
}

static void a_group_with_a_rejected_call_does_not_run(void **state) {
    run_ranks(2, put_a_bad_call_in_a_group);
}

static void mismatch_own_messages(struct rank *self) {
    static const char *const reasons[] = {"matching ncclRecv", "matching ncclSend",
                                          "(count 1, int32) and SendRecv (count 2, int32)"};
    int sent[2] = {1, 2}, received[2] = {0};
    for (size_t turn = 0; turn < TUTTI_LENGTH(reasons); turn++) {
        ncclComm_t comm, other;
        assert_ok(ncclCommSplit(self->comm, 0, 0, &comm, NULL));
        assert_ok(ncclCommSplit(self->comm, 0, 0, &other, NULL));
        meet(self);
        if (self->rank) {
            assert_error(ncclRecv(received, 1, ncclInt32, 0, turn < 2 ? comm : other, NULL), ncclInvalidUsage,
                         reasons[turn]);
        } else if (turn < 2) {
            assert_error(turn ? ncclRecv(received, 2, ncclInt32, 0, comm, NULL)
                              : ncclSend(sent, 2, ncclInt32, 0, comm, NULL),
                         ncclInvalidUsage, reasons[turn]);
        } else {
            assert_ok(ncclGroupStart());
            assert_ok(ncclSend(sent, 1, ncclInt32, 1, other, NULL));
            assert_ok(ncclRecv(received, 1, ncclInt32, 0, comm, NULL));
            assert_ok(ncclSend(sent, 2, ncclInt32, 0, comm, NULL));
            assert_error(ncclGroupEnd(), ncclInvalidUsage, reasons[turn]);
        }
        assert_int_equal(received[0], 0);
        assert_int_equal(await_change(comm, ncclSuccess), ncclInvalidUsage);
        meet(self);
        assert_ok(ncclCommAbort(comm));
        assert_ok(ncclCommAbort(other));
    }
    assert_comm_works(self->comm);
}

/* Bit i of the pattern says whether call i sends. Two communicators take turns. */
static void pair_in_every_order(struct rank *self) {
    enum { PAIRS = 4 };
    ncclComm_t comms[2] = {self->comm};
    assert_ok(ncclCommSplit(self->comm, 0, 0, &comms[1], NULL));
    for (unsigned pattern = 0; pattern < 1 << 2 * PAIRS; pattern++) {
        int sent[2][PAIRS] = {{1, 2, 3, 4}, {5, 6, 7, 8}}, received[2][PAIRS] = {0}, counts[2][2] = {0};
        if (__builtin_popcount(pattern) != PAIRS)
            continue;
        assert_ok(ncclGroupStart());
        for (int call = 0; call < 4 * PAIRS; call++) {
            int which = call % 2, sends = (int)(pattern >> call / 2 & 1) ^ which, index = counts[which][sends]++;
            assert_ok(sends ? ncclSend(&sent[which][index], 1, ncclInt32, 0, comms[which], NULL)
                            : ncclRecv(&received[which][index], 1, ncclInt32, 0, comms[which], NULL));
        }
        assert_ok(ncclGroupEnd());
        assert_memory_equal(received, sent, sizeof sent);
    }
    assert_ok(ncclCommDestroy(comms[1]));
}

static void messages_to_oneself_pair_up_in_order(void **state) {
    run_ranks(1, pair_in_every_order);
}

static void a_message_to_oneself_without_its_counterpart_ends_the_groups_communicators(void **state) {
    run_ranks(2, mismatch_own_messages);
}

static float simulate_all_reduce(ncclComm_t comm, int *buffer, size_t count) {
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    assert_ok(ncclGroupStart());
    assert_ok(ncclAllReduce(buffer, buffer, count, ncclInt32, ncclSum, comm, NULL));
    assert_ok(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

static void simulate_on_one_rank(struct rank *self) {
    int *message = make_message(1, 2, 3, LARGE);
    if (self->rank) {
        float small = simulate_all_reduce(self->comm, message, 1);
        assert_true(small > 0 && simulate_all_reduce(self->comm, message, LARGE) > 10 * small);
    }
    check_message(message, 1, 2, 3, LARGE);
    assert_ok(ncclGroupStart());
    assert_error(ncclGroupSimulateEnd(&(ncclSimInfo_t){0}), ncclInvalidArgument, "NCCL_SIM_INFO_INITIALIZER");
    assert_comm_works(self->comm);
}

static void a_simulated_group_is_estimated_and_leaves_no_trace(void **state) {
    run_ranks(2, simulate_on_one_rank);
}

static void destroy_before_the_end(struct rank *self) {
    int value = 1;
    assert_ok(ncclGroupStart());
    assert_ok(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, self->comm, NULL));
    assert_ok(ncclCommDestroy(self->comm));
    self->comm = NULL;
    assert_error(ncclGroupEnd(), ncclInvalidUsage, "destroyed before its group ended");
}

static void a_group_survives_the_end_of_its_communicator(void **state) {
    run_ranks(2, destroy_before_the_end);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(messages_to_every_rank_and_oneself_keep_their_order),
        TEST(a_sender_that_runs_ahead_loses_nothing),
        TEST(collectives_do_not_queue_behind_messages),
        TEST(only_the_outermost_end_runs_the_calls_and_in_order),
        TEST(ranks_may_name_communicators_in_different_orders),
        TEST(one_thread_can_drive_all_ranks),
        TEST(a_group_with_a_rejected_call_does_not_run),
        TEST(messages_to_oneself_pair_up_in_order),
        TEST(a_message_to_oneself_without_its_counterpart_ends_the_groups_communicators),
        TEST(a_simulated_group_is_estimated_and_leaves_no_trace),
        TEST(a_group_survives_the_end_of_its_communicator),
    };
    return RUN_TESTS(tests, argc, argv);
}
