/* Mismatches that no data shows are found by the watchdogs, and a stall names the rank at its root. */
#include "tests/support/job.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LARGE = 1 << 18 };
static _Thread_local int buffer[LARGE];

static ncclResult_t broadcast(struct rank *self, int root) {
    return ncclBcast(buffer, 1, ncclInt32, root, self->comm, NULL);
}

static void assert_both_shown(ncclResult_t result, const char *one, const char *other) {
    assert_error(result, ncclInvalidUsage, one);
    assert_contains(ncclGetLastError(NULL), other);
}

static void name_each_other_as_root(struct rank *self) {
    assert_both_shown(broadcast(self, !self->rank), "Broadcast #1 (count 1, int32, root 0)",
                      "Broadcast #1 (count 1, int32, root 1)");
}

static void ranks_that_wait_for_each_other_are_told_why(void **state) {
    on_both_transports(2, name_each_other_as_root, NULL);
}

static void each_be_the_root(struct rank *self) {
    ncclResult_t result = broadcast(self, self->rank);
    assert_both_shown(result ? result : await_change(self->comm, ncclSuccess), "#1 (count 1, int32, root 0)",
                      "#1 (count 1, int32, root 1)");
    assert_error(broadcast(self, 0), ncclInvalidUsage, "calls differ");
}

static void ranks_that_only_sent_learn_of_it_later(void **state) {
    on_both_transports(2, each_be_the_root, NULL);
}

static void go_on_after_sending(struct rank *self) {
    ncclResult_t result = broadcast(self, self->rank);
    if (!result)
        result = ncclAllReduce(buffer, buffer, 1, ncclInt32, ncclSum, self->comm, NULL);
    assert_both_shown(result, "#1 (count 1, int32, root 0)", "#1 (count 1, int32, root 1)");
}

static void data_from_an_earlier_call_shows_where_the_ranks_parted(void **state) {
    on_both_transports(2, go_on_after_sending, NULL);
}

/* Rank 3's size picks another algorithm, and with it other peers. */
static void differ_in_size(struct rank *self) {
    assert_both_shown(ncclBcast(buffer, self->rank == 3 ? LARGE : 1, ncclInt32, 0, self->comm, NULL)
                          ?: await_change(self->comm, ncclSuccess),
                      "#1 (count 1,", "#1 (count 262144,");
}

static void ranks_that_picked_different_algorithms_are_told(void **state) {
    on_both_transports(7, differ_in_size, NULL);
}

/* Each rank waits for a message from the next, and the last holds them all up. */
static void wait_in_a_chain(struct rank *self) {
    const char *blame = self->argument;
    int last = self->nranks - 1, pid = getpid();
    assert_ok(ncclBcast(&pid, 1, ncclInt32, last, self->comm, NULL));
    meet(self);
    if (self->rank == last && strstr(blame, "stopped"))
        raise(SIGSTOP);
    ncclResult_t result = self->rank == last ? await_change(self->comm, ncclSuccess)
                                             : ncclRecv(buffer, 1, ncclInt32, self->rank + 1, self->comm, NULL);
    assert_error(result, ncclTimeout, "It is held up by rank 3 (");
    assert_contains(ncclGetLastError(NULL), blame);
    assert_lacks(ncclGetLastError(NULL), "and by");
    kill(pid, SIGCONT);
    meet(self); /* a late SIGCONT would hang the leak check's own stop */
}

static void a_stall_is_traced_to_the_rank_that_is_late(void **state) {
    setenv("TUTTI_TIMEOUT", "2", 1);
    setenv("TUTTI_STALL_WARNING", "1", 1);
    const char *warnings =
        run_ranks(4, wait_in_a_chain, .argument = "whose last call was Broadcast #1 (count 1, int32, root 3)");
    assert_contains(warnings, "SendRecv #1 (count 1, int32) made no progress for 1 s (TUTTI_STALL_WARNING), waiting to "
                              "receive from rank 1 (");
}

static void a_stopped_rank_is_blamed_and_not_declared_dead(void **state) {
    setenv("TUTTI_TIMEOUT", "2", 1);
    run_ranks(4, wait_in_a_chain, .argument = "which does not answer, and may be stopped");
}

static void wait_in_a_circle(struct rank *self) {
    assert_error(ncclRecv(buffer, 1, ncclInt32, (self->rank + 1) % self->nranks, self->comm, NULL), ncclTimeout,
                 "perhaps in a circle");
}

static void a_deadlock_blames_nobody(void **state) {
    setenv("TUTTI_TIMEOUT", "2", 1);
    run_ranks(3, wait_in_a_circle);
}

static void be_late(struct rank *self) {
    if (self->rank)
        usleep(1500 * 1000);
    assert_comm_works(self->comm);
}

static void a_warning_ends_nothing(void **state) {
    setenv("TUTTI_STALL_WARNING", "1", 1);
    setenv("TUTTI_TIMEOUT", "0", 1);
    assert_contains(run_ranks(2, be_late), "which has made no call");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(ranks_that_wait_for_each_other_are_told_why),
        TEST(ranks_that_only_sent_learn_of_it_later),
        TEST(data_from_an_earlier_call_shows_where_the_ranks_parted),
        TEST(ranks_that_picked_different_algorithms_are_told),
        TEST(a_stall_is_traced_to_the_rank_that_is_late),
        TEST(a_stopped_rank_is_blamed_and_not_declared_dead),
        TEST(a_deadlock_blames_nobody),
        TEST(a_warning_ends_nothing),
    };
    return RUN_TESTS(tests, argc, argv);
}
