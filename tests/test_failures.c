/* A rank that dies, leaves, aborts, is late or disagrees ends its peers' calls with an error that says so. */
#include "tests/support/forked.h"
#include "tests/support/network_trials.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { LARGE = 1 << 20 };
static int buffer[LARGE];

static ncclResult_t sum(struct rank *self, size_t count) {
    return ncclAllReduce(buffer, buffer, count, ncclInt32, ncclSum, self->comm, NULL);
}

static void lose_a_rank(struct rank *self) {
    void *handle;
    assert_ok(ncclCommRegister(self->comm, buffer, sizeof buffer, &handle));
    assert_ok(sum(self, LARGE));
    meet(self);
    if (self->rank == 2)
        die(self);
    assert_error(sum(self, LARGE), ncclRemoteError, "rank 2 (");
    assert_error(sum(self, 1), ncclRemoteError, "died");
    assert_error(await_change(self->comm, ncclSuccess), ncclRemoteError, "rank 2 (");
    assert_ok(ncclCommDeregister(self->comm, handle));
}

static void a_death_is_named_on_every_rank(void **state) {
    on_both_transports(5, lose_a_rank, NULL);
}

static void die_and_leave_a_child(struct rank *self) {
    assert_comm_works(self->comm);
    meet(self);
    if (self->rank == 0) {
        meet(self);
        assert_error(sum(self, 1), ncclRemoteError, "died");
        return;
    }
    if (fork())
        die(self);
    assert_error(sum(self, 1), ncclInvalidUsage, "before a fork");
    assert_ok(ncclCommDestroy(self->comm));
    meet(self);
    pause();
}

static void a_forked_child_does_not_hide_its_parents_death(void **state) {
    on_both_transports(2, die_and_leave_a_child, NULL);
}

static void call_a_stranger_that_has_left(struct rank *self) {
    bool sends = *(const bool *)self->argument;
    if (self->rank == 3) {
        assert_ok(ncclCommDestroy(self->comm));
        self->comm = NULL;
    }
    meet(self);
    if (self->rank == 0)
        assert_error(sends ? ncclSend(buffer, LARGE, ncclInt32, 3, self->comm, NULL)
                           : ncclRecv(buffer, 1, ncclInt32, 3, self->comm, NULL),
                     ncclRemoteError, "rank 3 (");
}

static void a_rank_that_left_is_missed_even_by_one_that_never_knew_it(void **state) {
    on_both_transports(8, call_a_stranger_that_has_left, &(bool){true});
    on_both_transports(8, call_a_stranger_that_has_left, &(bool){false});
}

static void *abort_when_told(void *argument) {
    ncclComm_t comm = ((struct rank *)argument)->comm;
    meet(argument);
    assert_error(ncclCommDestroy(comm), ncclInvalidUsage, "another thread has a call");
    assert_error(ncclSend(buffer, 1, ncclInt32, 1, comm, NULL), ncclInvalidUsage, "two threads");
    assert_ok(ncclCommAbort(comm));
    return NULL;
}

/* Rank 1 takes the message that shows rank 0's call to be running, but never answers it. */
static void abort_a_pending_call(struct rank *self) {
    pthread_t thread;
    if (self->rank) {
        assert_ok(ncclRecv(buffer, 1, ncclInt32, 0, self->comm, NULL));
        meet(self);
        assert_error(await_change(self->comm, ncclSuccess), ncclRemoteError, "rank 0 (");
        return;
    }
    assert_ok(ncclGroupStart());
    assert_ok(ncclSend(buffer, 1, ncclInt32, 1, self->comm, NULL));
    assert_ok(ncclRecv(buffer + 1, 1, ncclInt32, 1, self->comm, NULL));
    assert_int_equal(pthread_create(&thread, NULL, abort_when_told, self), 0);
    assert_error(ncclGroupEnd(), ncclRemoteError, "aborted");
    pthread_join(thread, NULL);
    self->comm = NULL;
}

static void abort_ends_another_threads_call_and_tells_the_peers(void **state) {
    on_both_transports(2, abort_a_pending_call, NULL);
}

static void disagree(struct rank *self) {
    const char *difference = self->argument;
    int which = self->rank ? *difference : '-';
    ncclResult_t result = which == 'k' ? ncclAllGather(buffer + 100, buffer, 100, ncclInt32, self->comm, NULL)
                                       : ncclAllReduce(buffer, buffer,
                                                       which == 'c'   ? LARGE
                                                       : which == 'z' ? 0
                                                                      : 100,
                                                       which == 't' ? ncclUint32 : ncclInt32,
                                                       which == 'o' ? ncclMax : ncclSum, self->comm, NULL);
    assert_error(result, ncclInvalidUsage, "AllReduce #1 (count 100, int32, sum)");
    assert_contains(ncclGetLastError(NULL), difference + 2);
}

static void calls_that_differ_are_shown_side_by_side(void **state) {
    static const char *const differences[] = {"c (count 1048576, int32, sum)", "z (count 0, int32, sum)",
                                              "t (count 100, uint32, sum)", "o (count 100, int32, max)",
                                              "k AllGather #1"};
    for (size_t i = 0; i < sizeof differences / sizeof *differences; i++)
        on_both_transports(2, disagree, differences[i]);
}

static void have_a_call_rejected_on_one_rank(struct rank *self) {
    if (self->rank)
        assert_error(ncclAllReduce(NULL, buffer, 1, ncclInt32, ncclSum, self->comm, NULL), ncclInvalidArgument, "null");
    assert_error(sum(self, 1), ncclInvalidUsage,
                 "called AllReduce #1 (count 1, int32, sum), but this rank's call of that number was rejected");
}

static void a_rejected_call_is_not_replaced_by_the_next(void **state) {
    run_ranks(2, have_a_call_rejected_on_one_rank);
}

static void skip_a_call(struct rank *self) {
    assert_error(self->rank == 2 ? await_change(self->comm, ncclSuccess) : sum(self, 1), ncclTimeout,
                 "AllReduce #1 (count 1, int32, sum) made no progress for 2 s (TUTTI_TIMEOUT), waiting to receive from "
                 "rank 2 (");
}

static void a_timeout_names_the_rank_that_is_late(void **state) {
    setenv("TUTTI_TIMEOUT", "2", 1);
    run_ranks(4, skip_a_call);
}

/* The message on the second communicator shows that rank 0's group is running. */
static void cut_a_group_short(struct rank *self) {
    ncclComm_t other;
    assert_ok(ncclCommSplit(self->comm, 0, 0, &other, NULL));
    if (self->rank) {
        assert_ok(ncclRecv(buffer, 1, ncclInt32, 0, other, NULL));
        assert_ok(ncclCommAbort(other));
        assert_error(await_change(self->comm, ncclSuccess), ncclRemoteError, "a group was cut short");
        return;
    }
    assert_ok(ncclGroupStart());
    assert_ok(ncclRecv(buffer, 1, ncclInt32, 1, self->comm, NULL));
    assert_ok(ncclRecv(buffer + 1, 1, ncclInt32, 1, other, NULL));
    assert_ok(ncclSend(buffer + 2, 1, ncclInt32, 1, other, NULL));
    assert_error(ncclGroupEnd(), ncclRemoteError, "aborted");
    assert_ok(ncclCommDestroy(other));
}

static void a_failure_ends_the_whole_group(void **state) {
    run_ranks(2, cut_a_group_short);
}

static void group_with_a_failed_communicator(struct rank *self) {
    bool fails_before_queueing = *(const bool *)self->argument;
    ncclComm_t other;
    assert_ok(ncclCommSplit(self->comm, 0, 0, &other, NULL));
    if (self->rank) {
        meet(self);
        assert_ok(ncclCommRevoke(other, NCCL_REVOKE_DEFAULT));
        assert_ok(ncclCommAbort(other));
        assert_error(sum(self, 1), ncclRemoteError, "a group was cut short");
        return;
    }
    assert_ok(ncclGroupStart());
    if (!fails_before_queueing)
        assert_ok(ncclRecv(buffer + 1, 1, ncclInt32, 1, other, NULL));
    meet(self);
    await_change(other, ncclSuccess);
    if (fails_before_queueing)
        assert_error(ncclRecv(buffer + 1, 1, ncclInt32, 1, other, NULL), ncclRemoteError, "revoked");
    assert_ok(sum(self, 1));
    assert_error(ncclGroupEnd(), ncclRemoteError, "revoked");
    assert_ok(ncclCommDestroy(other));
}

static void a_group_that_cannot_start_leaves_no_peer_waiting(void **state) {
    run_ranks(2, group_with_a_failed_communicator, .argument = &(bool){true});
    run_ranks(2, group_with_a_failed_communicator, .argument = &(bool){false});
}

static void abort_what_is_done_in_a_stuck_group(struct rank *self) {
    ncclComm_t stuck;
    pthread_t thread;
    assert_ok(ncclCommSplit(self->comm, 0, 0, &stuck, NULL));
    if (self->rank) {
        assert_ok(ncclRecv(buffer, 1, ncclInt32, 0, self->comm, NULL));
        meet(self);
        assert_error(await_change(stuck, ncclSuccess), ncclRemoteError, "aborted");
    } else {
        assert_ok(ncclGroupStart());
        assert_ok(ncclSend(buffer, 1, ncclInt32, 1, self->comm, NULL));
        assert_ok(ncclRecv(buffer + 1, 1, ncclInt32, 1, stuck, NULL));
        assert_int_equal(pthread_create(&thread, NULL, abort_when_told, self), 0);
        assert_error(ncclGroupEnd(), ncclRemoteError, "aborted");
        pthread_join(thread, NULL);
        self->comm = NULL;
    }
    assert_ok(ncclCommDestroy(stuck));
}

static void abort_does_not_wait_behind_another_communicator(void **state) {
    run_ranks(2, abort_what_is_done_in_a_stuck_group);
}

/* Rank 2 runs out after the call has been queued, so that it still takes part in the all-gathers. */
static void split_without_descriptors(struct rank *self) {
    ncclComm_t child;
    assert_comm_works(self->comm);
    assert_ok(ncclGroupStart());
    assert_ok(ncclCommSplit(self->comm, 0, 0, &child, NULL));
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    if (self->rank == 2)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)count_descriptors(), limit.rlim_max});
    while (self->rank == 2 && dup(STDERR_FILENO) >= 0)
        continue;
    ncclResult_t wanted = self->rank == 2 ? ncclSystemError : ncclRemoteError;
    assert_int_equal(ncclGroupEnd(), wanted);
    assert_error(await_change(self->comm, ncclSuccess), wanted, "Too many open files");
    setrlimit(RLIMIT_NOFILE, &limit);
    meet(self);
    assert_ok(ncclCommDestroy(child));
}

static void a_rank_that_cannot_join_its_split_ends_the_others_wait(void **state) {
    run_ranks(3, split_without_descriptors);
}

struct pending_init {
    ncclComm_t comm;
    ncclUniqueId id;
};

static void *init_in_vain(void *argument) {
    struct pending_init *init = argument;
    assert_error(ncclCommInitRank(&init->comm, 2, init->id, 0), ncclRemoteError, "aborted");
    return NULL;
}

/* Nothing but the handle shows that the other thread's init is under way. */
__attribute__((no_sanitize("thread"))) static ncclComm_t await_handle(ncclComm_t volatile *handle) {
    while (!*handle)
        usleep(1000);
    return *handle;
}

static void abort_a_blocking_init(struct rank *self) {
    struct pending_init init = {.id = self->id};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, init_in_vain, &init), 0);
    ncclComm_t comm = await_handle(&init.comm);
    usleep(100000);
    ncclCommInitAll(&self->comm, 1, NULL); /* whose locks order this thread after the other's writes */
    assert_ok(ncclCommAbort(comm));
    pthread_join(thread, NULL);
    assert_null(init.comm);
}

static void another_thread_may_abort_a_blocking_init(void **state) {
    run_ranks(1, abort_a_blocking_init, .joins_by_itself = true);
}

struct bad_init {
    int nranks_of_last, rank_of_last; /* -1 keeps it away */
    const char *setting_of_last;
    ncclResult_t result;
    const char *message;
};

static void init_in_disagreement(struct rank *self) {
    const struct bad_init *bad = self->argument;
    bool is_last = self->rank == self->nranks - 1;
    if (is_last && bad->setting_of_last)
        putenv((char *)bad->setting_of_last);
    if (!is_last || bad->rank_of_last >= 0)
        assert_error(ncclCommInitRank(&self->comm, is_last ? bad->nranks_of_last : self->nranks, self->id,
                                      is_last ? bad->rank_of_last : self->rank),
                     bad->result, bad->message);
    assert_null(self->comm);
    meet(self);
}

static void ranks_that_disagree_at_init_all_hear_why(void **state) {
    static const struct bad_init cases[] = {
        {2, 0, NULL, ncclInvalidUsage, "rank 0"},
        {3, 1, NULL, ncclInvalidUsage, "ranks"},
        {2, 1, "NCCL_ALGO=Ring", ncclInvalidUsage, "different values of NCCL_ALGO"},
        {2, 1, "TUTTI_FP8=fnuz", ncclInvalidUsage, "different values of TUTTI_FP8"},
        {2, -1, NULL, ncclTimeout, "TUTTI_TIMEOUT"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        setenv("TUTTI_TIMEOUT", cases[i].result == ncclTimeout ? "1" : "60", 1);
        run_ranks(2, init_in_disagreement, .argument = &cases[i], .joins_by_itself = true);
    }
}

static void use_an_id_twice(struct rank *self) {
    ncclComm_t second;
    assert_error(ncclCommInitRank(&second, self->nranks, self->id, self->rank), ncclRemoteError, "used already");
    assert_comm_works(self->comm);
}

static void an_id_serves_once(void **state) {
    run_ranks(2, use_an_id_twice);
}

static void sum_until_it_fails(struct rank *self) {
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < 20 && !result; i++) {
        buffer[0] = i;
        result = sum(self, 1);
        assert_true(result || buffer[0] == i * self->nranks);
    }
    assert_true(getenv("FLAKY_FOR_GOOD") ? result == ncclSystemError || result == ncclRemoteError : !result);
    assert_true(!result || strstr(ncclGetLastError(NULL), "the plugin returned error 2"));
}

static void a_link_may_stall_and_one_that_fails_ends_all_ranks(void **state) {
    use_network(built_path("tests/librccl-net-flaky.so"), "Flaky");
    run_ranks(3, sum_until_it_fails);
    setenv("FLAKY_FOR_GOOD", "1", 1);
    run_ranks(3, sum_until_it_fails);
    unsetenv("FLAKY_FOR_GOOD");
}

/* A rank alone never waits, so only a look between its steps can end its long work. */
static void *revoke_soon(void *comm) {
    usleep(500 * 1000);
    assert_ok(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    return NULL;
}

static void be_busy_at_a_failure(struct rank *self) {
    pthread_t thread;
    assert_ok(ncclGroupStart());
    for (int i = 0; i < 100000; i++)
        assert_ok(ncclAllReduce(buffer, buffer + LARGE / 2, LARGE / 2, ncclInt32, ncclSum, self->comm, NULL));
    assert_int_equal(pthread_create(&thread, NULL, revoke_soon, self->comm), 0);
    assert_error(ncclGroupEnd(), ncclRemoteError, "revoked");
    pthread_join(thread, NULL);
}

static void a_call_that_never_waits_ends_too(void **state) {
    run_ranks(1, be_busy_at_a_failure);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_death_is_named_on_every_rank),
        TEST(a_forked_child_does_not_hide_its_parents_death),
        TEST(a_rank_that_left_is_missed_even_by_one_that_never_knew_it),
        TEST(abort_ends_another_threads_call_and_tells_the_peers),
        TEST(calls_that_differ_are_shown_side_by_side),
        TEST(a_rejected_call_is_not_replaced_by_the_next),
        TEST(a_timeout_names_the_rank_that_is_late),
        TEST(a_failure_ends_the_whole_group),
        TEST(a_group_that_cannot_start_leaves_no_peer_waiting),
        TEST(abort_does_not_wait_behind_another_communicator),
        TEST(a_rank_that_cannot_join_its_split_ends_the_others_wait),
        TEST(another_thread_may_abort_a_blocking_init),
        TEST(ranks_that_disagree_at_init_all_hear_why),
        TEST(an_id_serves_once),
        TEST(a_call_that_never_waits_ends_too),
        TEST(a_link_may_stall_and_one_that_fails_ends_all_ranks),
    };
    return RUN_TESTS(tests, argc, argv);
}
