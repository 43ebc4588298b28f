/* Going on after a failure: agreeing on who has failed, revoking, shrinking and growing. */
#include "core/comm/comm.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/job.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

enum { MOST_RANKS = 8, CROWD = 64 };

static void assert_is(ncclComm_t comm, int rank, int nranks) {
    int found = -1;
    assert_comm_works(comm);
    assert_ok(ncclCommUserRank(comm, &found));
    assert_int_equal(found, rank);
    assert_ok(ncclCommCount(comm, &found));
    assert_int_equal(found, nranks);
}

static void replace(struct rank *self, ncclComm_t next) {
    assert_ok(ncclCommDestroy(self->comm));
    self->comm = next;
}

/* Rank 0 dies, rank 3 aborts, and rank 4 is stopped for a while. */
static void lose_two(struct rank *self) {
    int failed[MOST_RANKS], count = -1;
    ncclComm_t smaller;
    assert_ok(tuttiCommGetFailedRanks(self->comm, failed, &count));
    assert_int_equal(count, 0);
    meet(self);
    if (self->rank == 0)
        die(self);
    assert_error(await_change(self->comm, ncclSuccess), ncclRemoteError, "rank 0 (");
    if (self->rank == 3)
        return;
    if (self->rank == 4)
        assert_succeeded(run_shell("kill -STOP %d; sleep 0.3; kill -CONT %d", getpid(), getpid()));
    assert_ok(tuttiCommGetFailedRanks(self->comm, failed, &count));
    assert_true(count == 2 && failed[0] == 0 && failed[1] == 3);
    assert_ok(ncclCommShrink(self->comm, (int[]){3, 0}, 2, &smaller, NULL, NCCL_SHRINK_DEFAULT));
    replace(self, smaller);
    assert_is(smaller, self->rank - 1 - (self->rank > 3), 4);
}

static void survivors_agree_and_shrink_past_the_dead(void **state) {
    on_both_transports(6, lose_two, NULL);
}

/* Rank 0 leads, and dies a little later each time: before its verdict, while handing it out, or after. */
static void lose_the_leader(struct rank *self) {
    int lists[MOST_RANKS][MOST_RANKS] = {{0}}, *own = lists[self->rank ? self->rank - 1 : 0];
    ncclComm_t smaller;
    if (self->rank == 0) {
        expect_death(self);
        timer_t timer;
        timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL}, &timer);
        meet(self);
        timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = *(const long *)self->argument}, NULL);
    } else {
        meet(self);
    }
    assert_ok(tuttiCommGetFailedRanks(self->comm, own + 1, own));
    if (self->rank == 0)
        pause();
    assert_ok(ncclCommShrink(self->comm, &(int){0}, 1, &smaller, NULL, NCCL_SHRINK_ABORT));
    replace(self, smaller);
    assert_ok(ncclAllGather(own, lists, MOST_RANKS, ncclInt32, smaller, NULL));
    for (int rank = 1; rank < self->nranks - 1; rank++)
        assert_memory_equal(lists[rank], lists[0], sizeof lists[0]);
}

static void survivors_agree_when_the_leader_dies_meanwhile(void **state) {
    for (long delay = 1; delay < 4000000; delay += 200000)
        run_ranks(6, lose_the_leader, .argument = &delay);
}

static void *revoke_soon(void *comm) {
    usleep(50 * 1000);
    assert_ok(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    return NULL;
}

static void revoke_and_split(struct rank *self) {
    pthread_t thread;
    ncclComm_t half;
    ncclResult_t result = ncclInternalError;
    int value = 0;
    meet(self);
    assert_true(self->rank || pthread_create(&thread, NULL, revoke_soon, self->comm) == 0);
    assert_error(ncclRecv(&value, 1, ncclInt32, (self->rank + 1) % self->nranks, self->comm, NULL), ncclRemoteError,
                 "revoked the communicator");
    assert_true(self->rank || pthread_join(thread, NULL) == 0);
    assert_ok(ncclCommRevoke(self->comm, NCCL_REVOKE_DEFAULT));
    assert_ok(ncclCommGetAsyncError(self->comm, &result));
    assert_ok(result);
    assert_error(ncclBcast(&value, 1, ncclInt32, 0, self->comm, NULL), ncclInvalidUsage, "has been revoked");
    assert_error(ncclCommFinalize(self->comm), ncclInvalidArgument, "has been revoked");
    assert_ok(ncclCommSplit(self->comm, self->rank ? self->rank % 2 : NCCL_SPLIT_NOCOLOR, -self->rank, &half, NULL));
    replace(self, half);
    if (self->rank)
        assert_is(half, self->rank < 3, 2);
}

static void revoking_ends_all_calls_and_leaves_a_communicator_to_split(void **state) {
    on_both_transports(5, revoke_and_split, NULL);
}

/* Rank 2 gives its split up before the others have begun theirs. */
static void abandon_one_color(struct rank *self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t child;
    config.blocking = self->rank != 2;
    assert_int_equal(ncclCommInitRankConfig(&self->comm, 3, self->id, self->rank, &config),
                     config.blocking ? ncclSuccess : ncclInProgress);
    assert_ok(await_change(self->comm, ncclInProgress));
    meet(self);
    assert_ok(ncclCommRevoke(self->comm, NCCL_REVOKE_DEFAULT));
    if (self->rank == 2) {
        assert_int_equal(ncclCommSplit(self->comm, 1, 0, &child, NULL), ncclInProgress);
        assert_ok(ncclCommAbort(child));
    }
    meet(self);
    if (self->rank != 2) {
        assert_ok(ncclCommSplit(self->comm, 0, 0, &child, NULL));
        assert_comm_works(child);
        assert_ok(ncclCommDestroy(child));
    }
    meet(self);
}

static void a_failure_in_one_color_of_a_revoked_split_spares_the_others(void **state) {
    setenv("TUTTI_TIMEOUT", "30", 1);
    run_ranks(3, abandon_one_color, .joins_by_itself = true);
}

static void grow_twice(struct rank *self) {
    ncclUniqueId id = self->id;
    if (self->rank < 2)
        assert_ok(ncclCommInitRank(&self->comm, 2, id, self->rank));
    for (int size = 3; size <= 4; size++) {
        ncclComm_t grown = NULL;
        if (self->rank == size - 2)
            assert_ok(ncclCommGetUniqueId(self->comm, &id));
        id = share_id(self, size - 2, id);
        if (self->rank >= size)
            continue;
        assert_ok(ncclCommGrow(self->comm, size, self->rank >= size - 2 ? &id : NULL, self->comm ? -1 : self->rank,
                               &grown, NULL));
        if (self->comm)
            assert_comm_works(self->comm);
        replace(self, grown);
        assert_is(grown, self->rank, size);
        uint64_t first_ranks_id = grown->id;
        assert_ok(ncclBcast(&first_ranks_id, 1, ncclUint64, 0, grown, NULL));
        assert_int_equal(grown->id, first_ranks_id);
    }
}

static void any_rank_may_invite_newcomers(void **state) {
    run_ranks(4, grow_twice, .joins_by_itself = true);
}

static void shrink_all_in_one_thread(struct rank *self) {
    ncclComm_t comms[3], smaller[3];
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    int values[3] = {0, 1, 2};
    config.blocking = 0;
    assert_ok(ncclCommInitAll(comms, 3, NULL));
    assert_ok(ncclGroupStart());
    for (int rank = 2; rank > 0; rank--)
        assert_ok(ncclCommShrink(comms[rank], &(int){0}, 1, &smaller[rank], &config, NCCL_SHRINK_DEFAULT));
    assert_ok(ncclGroupEnd());
    assert_ok(ncclGroupStart());
    for (int rank = 1; rank < 3; rank++)
        assert_ok(ncclAllReduce(&values[rank], &values[rank], 1, ncclInt32, ncclSum, smaller[rank], NULL));
    assert_ok(await_result(smaller[1], ncclGroupEnd()));
    assert_int_equal(values[1], 3);
    assert_error(ncclCommShrink(smaller[2], &(int){0}, 1, smaller, NULL, NCCL_SHRINK_DEFAULT), ncclInProgress, "");
    assert_ok(await_change(smaller[0], ncclInProgress));
    assert_is(smaller[0], 0, 1);
    for (int rank = 0; rank < 3; rank++)
        assert_true(ncclCommAbort(comms[rank]) == ncclSuccess && ncclCommAbort(smaller[rank]) == ncclSuccess);
}

static void shrinking_works_in_a_group_and_without_blocking(void **state) {
    run_ranks(1, shrink_all_in_one_thread, .joins_by_itself = true);
}

static void lose_one_that_is_needed(struct rank *self) {
    ncclComm_t smaller = self->comm;
    int victim = *(const int *)self->argument;
    meet(self);
    if (self->rank == victim || self->rank == 4)
        die(self);
    assert_error(ncclCommShrink(self->comm, &(int){4}, 1, &smaller, NULL, NCCL_SHRINK_ABORT), ncclRemoteError, "");
    assert_null(smaller);
    assert_ok(ncclCommShrink(self->comm, (int[]){4, victim}, 2, &smaller, NULL, NCCL_SHRINK_ABORT));
    replace(self, smaller);
    assert_comm_works(smaller);
}

static void a_shrink_that_needs_a_dead_rank_fails_and_can_be_tried_again(void **state) {
    for (int victim = 0; victim <= 2; victim += 2)
        assert_contains(run_ranks(5, lose_one_that_is_needed, .argument = &victim), format_text("rank %d ", victim));
}

static void exclude_differently(struct rank *self) {
    ncclComm_t smaller;
    if (self->rank < 2)
        assert_error(ncclCommShrink(self->comm, &(int){2 + self->rank}, 1, &smaller, NULL, NCCL_SHRINK_DEFAULT),
                     ncclInvalidUsage, "different lists of ranks to exclude");
    meet(self);
    assert_error(ncclCommShrink(self->comm, &self->rank, 1, &smaller, NULL, 0), ncclInvalidArgument, "is the caller");
    assert_error(ncclCommShrink(self->comm, &(int){4}, 1, &smaller, NULL, 0), ncclInvalidArgument,
                 "not in the communicator");
    assert_error(ncclCommShrink(self->comm, NULL, 1, &smaller, NULL, 0), ncclInvalidArgument, "the list is null");
    assert_error(ncclCommShrink(self->comm, NULL, 0, &smaller, NULL, 2), ncclInvalidArgument, "shrinkFlags is 2");
    assert_error(ncclCommGrow(self->comm, 4, NULL, -1, &smaller, NULL), ncclInvalidArgument, "must be from 5");
    assert_error(ncclCommGrow(self->comm, 5, NULL, 0, &smaller, NULL), ncclInvalidArgument, "passes rank -1");
    assert_error(ncclCommGrow(NULL, 5, NULL, 4, &smaller, NULL), ncclInvalidArgument, "uniqueId is null");
    assert_error(ncclCommRevoke(self->comm, 1), ncclInvalidArgument, "revokeFlags is 1");
    assert_comm_works(self->comm);
}

static void bad_lists_and_arguments_are_named(void **state) {
    run_ranks(4, exclude_differently);
}

static void exclude_the_leader_on_one_rank(struct rank *self) {
    ncclComm_t smaller;
    assert_error(ncclCommShrink(self->comm, &(int){0}, self->rank == 1, &smaller, NULL, NCCL_SHRINK_DEFAULT),
                 ncclInvalidUsage, "different lists of ranks to exclude");
    meet(self);
}

static void lists_that_give_different_leaders_are_named(void **state) {
    setenv("TUTTI_TIMEOUT", "20", 1);
    run_ranks(3, exclude_the_leader_on_one_rank);
}

static void leave_out_each_in_turn(struct rank *self) {
    for (int turn = 0; turn < 2 * self->nranks; turn++) {
        int absent = self->nranks - 1 - turn % self->nranks;
        ncclComm_t smaller;
        if (self->rank == absent)
            continue;
        assert_ok(ncclCommShrink(self->comm, &absent, 1, &smaller, NULL, NCCL_SHRINK_DEFAULT));
        assert_is(smaller, self->rank - (self->rank > absent), self->nranks - 1);
        assert_ok(ncclCommDestroy(smaller));
    }
}

static void a_rank_that_one_shrink_left_out_may_be_in_the_next(void **state) {
    setenv("TUTTI_TIMEOUT", "20", 1);
    run_ranks(4, leave_out_each_in_turn);
}

static void wait_in_a_crowd(struct rank *self) {
    ncclComm_t smaller = NULL;
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    meet(self);
    if (self->rank == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)count_descriptors() + CROWD - 8, limit.rlim_max});
    meet(self);
    usleep((unsigned)self->rank * 10 * 1000);
    if (self->rank == 0) {
        usleep(900 * 1000);
        setrlimit(RLIMIT_NOFILE, &limit);
    }
    assert_ok(ncclCommShrink(self->comm, NULL, 0, &smaller, NULL, NCCL_SHRINK_DEFAULT));
    replace(self, smaller);
}

static void a_late_leader_needs_no_descriptor_for_each_rank(void **state) {
    run_ranks(CROWD, wait_in_a_crowd);
}

static double held_up_until;

static void hold_up(int number) {
    held_up_until = seconds_now() + 1.6;
    usleep(1600 * 1000);
}

/* Rank 2 has voted, and is held up before rank 1's late vote lets the verdict out. */
static void be_held_up_after_voting(struct rank *self) {
    int failed[MOST_RANKS], count = -1;
    meet(self);
    if (self->rank == 2) {
        sigaction(SIGUSR1, &(struct sigaction){.sa_handler = hold_up}, NULL);
        timer_t timer;
        timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1}, &timer);
        timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 100000000}, NULL);
    }
    usleep(self->rank == 1 ? 300 * 1000 : 0);
    assert_ok(tuttiCommGetFailedRanks(self->comm, failed, &count));
    assert_int_equal(count, 0);
    double returned_at = seconds_now();
    assert_ok(ncclBcast(&held_up_until, 1, ncclDouble, 2, self->comm, NULL));
    assert_true(returned_at >= held_up_until);
}

static void nobody_leaves_an_agreement_before_a_slow_rank_has_the_list(void **state) {
    run_ranks(3, be_held_up_after_voting);
}

static void time_out_and_try_again(struct rank *self) {
    int failed[MOST_RANKS], count = -1;
    if (self->rank)
        assert_error(tuttiCommGetFailedRanks(self->comm, failed, &count), ncclTimeout, "did not make the call");
    meet(self);
    assert_ok(tuttiCommGetFailedRanks(self->comm, failed, &count));
    assert_int_equal(count, 0);
}

/* Rank 0 reaches a verdict from the others' old votes, and times out itself. Rank 2 then dies. */
static void time_out_with_a_verdict(struct rank *self) {
    int failed[MOST_RANKS], count = -1;
    for (int turn = 0; turn < 2; turn++, meet(self))
        if (turn == !self->rank)
            assert_error(tuttiCommGetFailedRanks(self->comm, failed, &count), ncclTimeout, "did not make the call");
    if (self->rank == 2)
        die(self);
    assert_error(await_change(self->comm, ncclSuccess), ncclRemoteError, "rank 2 (");
    assert_ok(tuttiCommGetFailedRanks(self->comm, failed, &count));
    assert_int_equal(count, 0);
    assert_ok(tuttiCommGetFailedRanks(self->comm, failed, &count));
    assert_int_equal(count, 1);
}

static void an_agreement_that_timed_out_can_be_tried_again(void **state) {
    setenv("TUTTI_TIMEOUT", "2", 1);
    run_ranks(3, time_out_and_try_again);
    run_ranks(3, time_out_with_a_verdict);
}

static void abort_a_shrink_that_nobody_leads(struct rank *self) {
    ncclComm_t smaller;
    if (self->rank) {
        assert_error(ncclCommShrink(self->comm, NULL, 0, &smaller, NULL, NCCL_SHRINK_DEFAULT), ncclInProgress, "");
        assert_ok(ncclCommAbort(smaller));
        assert_ok(await_change(self->comm, ncclInProgress));
    }
    meet(self);
}

static void join_in_the_background_and_abort(struct rank *self) {
    ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank);
    assert_ok(await_change(self->comm, ncclInProgress));
    abort_a_shrink_that_nobody_leads(self);
}

static void aborting_the_child_ends_a_shrink(void **state) {
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    run_ranks(2, join_in_the_background_and_abort, .joins_by_itself = true);
}

static void invite_twice(struct rank *self) {
    ncclComm_t comm;
    ncclUniqueId first, second;
    assert_ok(ncclCommInitAll(&comm, 1, NULL));
    assert_ok(ncclCommDestroy(comm));
    int descriptors = count_descriptors();
    assert_ok(ncclCommInitAll(&comm, 1, NULL));
    assert_ok(ncclCommGetUniqueId(comm, &first));
    assert_ok(ncclCommGetUniqueId(comm, &second));
    assert_memory_equal(&first, &second, sizeof first);
    assert_ok(ncclCommAbort(comm));
    assert_int_equal(count_descriptors(), descriptors);
}

static void an_invitation_holds_until_it_is_used_and_leaks_nothing(void **state) {
    run_ranks(1, invite_twice, .joins_by_itself = true, .makes_no_id = true);
}

static void the_example_loses_a_rank_and_ends_with_the_right_sum(void **state) {
    struct outcome outcome = run_shell("'%s'", built_path("examples/recover"));
    assert_succeeded(outcome);
    assert_contains(outcome.out, "rank 1 failed; inviting a replacement");
    assert_int_equal(count_occurrences(outcome.out, "the total is 19800\n"), 4);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_failure_in_one_color_of_a_revoked_split_spares_the_others),
        TEST(survivors_agree_and_shrink_past_the_dead),
        TEST(survivors_agree_when_the_leader_dies_meanwhile),
        TEST(revoking_ends_all_calls_and_leaves_a_communicator_to_split),
        TEST(any_rank_may_invite_newcomers),
        TEST(shrinking_works_in_a_group_and_without_blocking),
        TEST(a_shrink_that_needs_a_dead_rank_fails_and_can_be_tried_again),
        TEST(bad_lists_and_arguments_are_named),
        TEST(lists_that_give_different_leaders_are_named),
        TEST(a_rank_that_one_shrink_left_out_may_be_in_the_next),
        TEST(a_late_leader_needs_no_descriptor_for_each_rank),
        TEST(nobody_leaves_an_agreement_before_a_slow_rank_has_the_list),
        TEST(an_agreement_that_timed_out_can_be_tried_again),
        TEST(aborting_the_child_ends_a_shrink),
        TEST(an_invitation_holds_until_it_is_used_and_leaks_nothing),
        TEST(the_example_loses_a_rank_and_ends_with_the_right_sum),
    };
    return RUN_TESTS(tests, argc, argv);
}
