/* The host queue, and a communicator's own options. */
#include "core/comm/comm.h"
#include "tests/support/forked.h"
#include "tests/support/gpu.h"
#include "tests/support/job.h"
#include "tests/support/random.h"
#include "tests/support/trial.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LARGE = 3 << 20 };

#define QUEUE(call) (ncclGroupStart(), check_result(call, ncclSuccess, "", __FILE__, __LINE__), end_queued())

static tuttiRequest_t end_queued(void) {
    tuttiRequest_t request;
    assert_ok(tuttiGroupEndQueued(&request, NULL, NULL));
    return request;
}

static void count_success(void *count, ncclResult_t result) {
    *(atomic_int *)count += result == ncclSuccess ? 1 : 100;
}

/* Rank 0 is outside the library for as long as rank 1's call takes. */
static void overlap(struct rank *self) {
    int *values = malloc(LARGE * sizeof *values);
    atomic_int called = 0;
    tuttiRequest_t request = NULL;
    for (int i = 0; i < LARGE; i++)
        values[i] = i + self->rank;
    if (self->rank == 0) {
        assert_ok(ncclGroupStart());
        assert_ok(ncclAllReduce(values, values, LARGE, ncclInt32, ncclSum, self->comm, NULL));
        assert_ok(tuttiGroupEndQueued(&request, count_success, &called));
        assert_int_equal(tuttiRequestTest(request), ncclInProgress);
    }
    meet(self);
    if (self->rank == 1)
        assert_ok(ncclAllReduce(values, values, LARGE, ncclInt32, ncclSum, self->comm, NULL));
    meet(self);
    if (self->rank == 0) {
        while (tuttiRequestTest(request) == ncclInProgress)
            usleep(100);
        assert_int_equal(called, 1);
        assert_ok(tuttiRequestWait(request));
    }
    for (int i = 0; i < LARGE; i++)
        assert_true(values[i] == 2 * i + 1);
    free(values);
    assert_comm_works(self->comm);
}

static void a_queued_call_runs_while_the_program_is_elsewhere(void **state) {
    on_both_transports(2, overlap, NULL);
}

static void test_with_patience(struct rank *self) {
    int value = 1;
    tuttiRequest_t request = NULL;
    if (self->rank == 0) {
        request = QUEUE(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, self->comm, NULL));
        const double start = seconds_now();
        assert_int_equal(tuttiRequestTestWithin(request, 30), ncclInProgress);
        assert_true(seconds_now() - start >= 0.03);
    }
    meet(self);
    if (self->rank == 1)
        request = QUEUE(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, self->comm, NULL));
    assert_ok(tuttiRequestTestWithin(request, UINT_MAX));
    assert_int_equal(value, 2);
    assert_ok(tuttiRequestWait(request));
}

static void a_test_can_wait_for_a_while(void **state) {
    on_both_transports(2, test_with_patience, NULL);
}

static void *test_until_ended(void *request) {
    assert_ok(tuttiRequestTestWithin(request, UINT_MAX));
    return NULL;
}

/* The first test gives the threads time to fall asleep. */
static void test_on_several_threads(struct rank *self) {
    int value = 1;
    pthread_t threads[4];
    if (self->rank == 1)
        meet(self);
    tuttiRequest_t request = QUEUE(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, self->comm, NULL));
    for (size_t i = 0; i < sizeof threads / sizeof *threads; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, test_until_ended, request), 0);
    if (self->rank == 0) {
        assert_int_equal(tuttiRequestTestWithin(request, 100), ncclInProgress);
        meet(self);
    }
    for (size_t i = 0; i < sizeof threads / sizeof *threads; i++)
        pthread_join(threads[i], NULL);
    assert_ok(tuttiRequestWait(request));
    assert_int_equal(value, 2);
}

static void all_threads_that_test_a_request_are_woken(void **state) {
    run_ranks(2, test_on_several_threads);
}

/* All draw the same calls, but each rank decides for itself which to queue and when to wait. */
static void mix_ways(struct rank *self) {
    enum { CALLS = 120, MOST_PENDING = 8 };
    uint64_t shared = test_seed(), own = shared + 1 + (uint64_t)self->rank;
    struct trial *trials[MOST_PENDING];
    tuttiRequest_t requests[MOST_PENDING];
    for (int call = 0, pending = 0; call < CALLS; call++) {
        struct trial_form form = draw_trial(&shared, self->nranks, call % 4 ? 500 : 200000);
        bool queues = random_below(&own, 4);
        if (queues)
            assert_ok(ncclGroupStart());
        trials[pending] = trial_start(&form, self->comm);
        requests[pending++] = queues ? end_queued() : NULL;
        if (pending < MOST_PENDING && call < CALLS - 1 && random_below(&own, 6))
            continue;
        while (pending--) {
            assert_ok(requests[pending] ? tuttiRequestWait(requests[pending]) : ncclSuccess);
            trial_finish(trials[pending]);
        }
        pending = 0;
    }
}

static void queued_and_direct_calls_mix_and_keep_their_order(void **state) {
    on_both_transports(3, mix_ways, NULL);
}

static void exchange_in_any_order(struct rank *self) {
    char *buffers = calloc(4, LARGE), *sent = buffers, *first = sent + LARGE, *second = first + LARGE;
    int peer = !self->rank, own = 7, own_copy = 0;
    memset(sent, self->rank + 1, LARGE);
    tuttiRequest_t requests[5] = {QUEUE(ncclSend(sent, LARGE, ncclInt8, peer, self->comm, NULL))};
    requests[1] = QUEUE(ncclRecv(first, LARGE, ncclInt8, peer, self->comm, NULL));
    requests[2] = QUEUE(ncclRecv(second, LARGE / 2, ncclInt8, peer, self->comm, NULL));
    assert_comm_works(self->comm);
    requests[3] = QUEUE(ncclSend(&own, 1, ncclInt32, self->rank, self->comm, NULL) ||
                        ncclRecv(&own_copy, 1, ncclInt32, self->rank, self->comm, NULL));
    requests[4] = QUEUE(ncclSuccess);
    assert_ok(ncclSend(sent, LARGE / 2, ncclInt8, peer, self->comm, NULL));
    for (int i = 0; i < 5; i++)
        assert_ok(tuttiRequestWait(requests[i]));
    assert_true(first[LARGE - 1] == peer + 1 && second[LARGE / 2 - 1] == peer + 1 && !second[LARGE / 2]);
    assert_int_equal(own_copy, 7);
    free(buffers);
}

static void a_pending_message_holds_up_nothing_else(void **state) {
    on_both_transports(2, exchange_in_any_order, NULL);
}

static void end_with_work_pending(struct rank *self) {
    const char *way = self->argument;
    int values[3] = {1, 2, 3};
    tuttiRequest_t requests[3] = {0};
    assert_comm_works(self->comm);
    for (int i = 0; i < 3 && self->rank == 0; i++)
        requests[i] = QUEUE(i == 1 ? ncclRecv(&values[i], 1, ncclInt32, 1, self->comm, NULL)
                                   : ncclAllReduce(&values[i], &values[i], 1, ncclInt32, ncclSum, self->comm, NULL));
    meet(self);
    if (self->rank == 1 && strstr(way, "died"))
        die(self);
    if (self->rank == 1) {
        assert_int_equal(await_change(self->comm, ncclSuccess), ncclRemoteError);
        return;
    }
    if (strstr(way, "aborted")) {
        assert_ok(ncclCommAbort(self->comm));
        self->comm = NULL;
    }
    for (int i = 0; i < 3; i++)
        assert_error(tuttiRequestWait(requests[i]), ncclRemoteError, way);
}

static void a_death_or_an_abort_ends_every_request(void **state) {
    on_both_transports(2, end_with_work_pending, "died");
    on_both_transports(2, end_with_work_pending, "aborted");
}

static void leave_early(struct rank *self) {
    int value = 1;
    atomic_int called = 0;
    ncclComm_t child;
    for (int turn = 0; turn < 2; turn++) {
        usleep(self->rank * 20000);
        assert_ok(ncclGroupStart());
        assert_ok(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, self->comm, NULL));
        assert_ok(tuttiGroupEndQueued(NULL, count_success, &called));
        assert_ok(turn ? ncclCommDestroy(self->comm) : ncclCommSplit(self->comm, 0, 0, &child, NULL));
        assert_int_equal(value, 2 << turn);
    }
    assert_int_equal(called, 2);
    self->comm = child;
    assert_comm_works(child);
}

static void a_split_and_a_destroy_wait_for_the_queue(void **state) {
    run_ranks(2, leave_early);
}

static void *abort_soon(void *comm) {
    while (!((ncclComm_t)comm)->keepers) /* until the other thread's call has begun */
        usleep(1000);
    usleep(50000);
    assert_ok(ncclCommAbort(comm));
    return NULL;
}

static void abort_while_draining(struct rank *self) {
    for (int destroys = 0; destroys < 2; destroys++) {
        ncclComm_t comm;
        pthread_t thread;
        int value;
        assert_ok(ncclCommSplit(self->comm, 0, 0, &comm, NULL));
        meet(self);
        if (self->rank == 0) {
            tuttiRequest_t request = QUEUE(ncclRecv(&value, 1, ncclInt32, 1, comm, NULL));
            assert_int_equal(pthread_create(&thread, NULL, abort_soon, comm), 0);
            assert_int_equal(destroys ? ncclCommDestroy(comm) : ncclCommFinalize(comm), destroys ? 0 : ncclRemoteError);
            assert_error(tuttiRequestWait(request), ncclRemoteError, "aborted");
            pthread_join(thread, NULL);
        }
        meet(self);
        assert_ok(ncclCommAbort(self->rank ? comm : NULL));
    }
}

static void an_abort_ends_the_wait_for_the_queue(void **state) {
    run_ranks(2, abort_while_draining);
}

/* The receiver's goodbye often ends such a send, before the network does. */
static void send_to_one_that_comes_late_and_leaves(struct rank *self) {
    enum { COMMS = 4, BYTES = 200000 };
    static char data[BYTES];
    ncclComm_t comms[COMMS];
    for (int i = 0; i < COMMS; i++) {
        assert_ok(ncclCommSplit(self->comm, 0, 0, &comms[i], NULL));
        usleep(self->rank * 150000);
        if (self->rank)
            assert_ok(ncclRecv(data, BYTES, ncclInt8, 0, comms[i], NULL) || ncclCommDestroy(comms[i]));
        else if (i % 2)
            assert_ok(tuttiRequestWait(QUEUE(ncclSend(data, BYTES, ncclInt8, 1, comms[i], NULL))));
        else
            assert_ok(ncclSend(data, BYTES, ncclInt8, 1, comms[i], NULL));
    }
    for (int i = 0; i < COMMS && self->rank == 0; i++) {
        assert_int_equal(comms[i]->context.call_log.waits[TUTTI_CALLER].count, 0);
        assert_ok(ncclCommDestroy(comms[i]));
    }
}

static void a_call_that_has_ended_waits_for_nobody(void **state) {
    setenv("NCCL_SHM_DISABLE", "1", 1);
    run_ranks(2, send_to_one_that_comes_late_and_leaves);
}

static void queue_badly(struct rank *self) {
    int value = 0;
    ncclComm_t other;
    tuttiRequest_t request = (tuttiRequest_t)&value;
    assert_ok(tuttiCommInitFromEnv(&other));
    assert_error(tuttiGroupEndQueued(&request, NULL, NULL), ncclInvalidUsage, "no group is open");
    assert_null(request);
    assert_error(tuttiRequestWait(NULL), ncclInvalidArgument, "request is null");
    assert_ok(ncclGroupStart() || ncclGroupStart());
    assert_error(tuttiGroupEndQueued(&request, NULL, NULL), ncclInvalidArgument, "is inside another");
    assert_error(ncclGroupEnd(), ncclInvalidArgument, "is inside another");
    assert_ok(ncclGroupStart() || ncclBcast(&value, 1, ncclInt32, 0, self->comm, NULL) ||
              ncclBcast(&value, 1, ncclInt32, 0, other, NULL));
    assert_error(tuttiGroupEndQueued(&request, NULL, NULL), ncclInvalidArgument, "uses more than one");
    assert_ok(ncclGroupStart() || !ncclBcast(&value, 1, ncclInt32, 5, other, NULL));
    assert_error(tuttiGroupEndQueued(&request, NULL, NULL), ncclInvalidArgument, "root");
    assert_comm_works(other);
    assert_ok(ncclGroupStart() || ncclSend(&value, 1, ncclInt32, 0, other, NULL));
    assert_error(tuttiGroupEndQueued(&request, NULL, NULL), ncclInvalidUsage, "needs the matching ncclRecv");
    assert_int_equal(await_change(other, ncclSuccess), ncclInvalidUsage);
    assert_ok(ncclCommAbort(other));
    assert_error(tuttiCommInitFromEnvOptions(&other, &(tuttiOptions_t){0}), ncclInvalidArgument, "INITIALIZER");
}

static void what_cannot_be_queued_is_refused(void **state) {
    run_ranks(1, queue_badly);
}

static void wait_too_long(struct rank *self) {
    tuttiOptions_t options = TUTTI_OPTIONS_INITIALIZER;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t child;
    int value = 0;
    options.timeout = 1;
    assert_ok(tuttiCommInitRank(&self->comm, 2, self->id, self->rank, &options));
    assert_ok(ncclCommSplit(self->comm, 0, 0, &child, &config));
    if (self->rank == 0)
        assert_error(tuttiRequestWait(QUEUE(ncclRecv(&value, 1, ncclInt32, 1, child, NULL))), ncclTimeout, "rank 1");
    meet(self);
    assert_ok(ncclCommAbort(child));
}

static void a_timeout_can_be_a_communicators_own_and_is_inherited(void **state) {
    run_ranks(2, wait_too_long, .joins_by_itself = true);
}

static void wait_with_a_shorter_timeout(struct rank *self) {
    int value = 0;
    assert_error(tuttiCommSetTimeout(self->comm, -1), ncclInvalidArgument, "must be 0 or more");
    if (self->rank == 0) {
        tuttiRequest_t request = QUEUE(ncclRecv(&value, 1, ncclInt32, 1, self->comm, NULL));
        assert_int_equal(tuttiRequestTestWithin(request, 1000), ncclInProgress);
        const int64_t start = tutti_real_time();
        assert_ok(tuttiCommSetTimeout(self->comm, 1));
        assert_error(tuttiRequestWait(request), ncclTimeout, "for 1 s (the timeout that the program set)");
        assert_true(tutti_real_time() - start >= TUTTI_SECOND);
    }
    meet(self);
}

static void a_new_timeout_counts_from_when_it_is_set(void **state) {
    run_ranks(2, wait_with_a_shorter_timeout);
}

/* Rank 1 stays away. Under the default timeout, rank 0 would wait for half an hour. */
static void recover_with_a_shorter_timeout(struct rank *self) {
    int failed[2], count;
    ncclComm_t shrunk;
    assert_ok(tuttiCommSetTimeout(self->comm, 1));
    if (self->rank == 0) {
        assert_error(tuttiCommGetFailedRanks(self->comm, failed, &count), ncclTimeout, "within 1 s");
        assert_error(ncclCommShrink(self->comm, NULL, 0, &shrunk, NULL, 0), ncclTimeout, "");
    }
    meet(self);
}

static void a_new_timeout_holds_in_recovery_and_for_children(void **state) {
    run_ranks(2, recover_with_a_shorter_timeout);
}

static void join_with_and_without_a_gpu(void *argument) {
    tuttiOptions_t options = TUTTI_OPTIONS_INITIALIZER;
    for (; options.hostOnly < 2; options.hostOnly++) {
        ncclComm_t comm;
        int device;
        assert_ok(tuttiCommInitFromEnvOptions(&comm, &options));
        assert_ok(ncclCommCuDevice(comm, &device));
        assert_int_equal(device, options.hostOnly ? -1 : 0);
        if (!options.hostOnly) {
            void *memory;
            assert_ok(ncclMemAlloc(&memory, 4) || ncclGroupStart() || ncclBcast(memory, 4, ncclInt8, 0, comm, NULL));
            assert_error(tuttiGroupEndQueued(NULL, NULL, NULL), ncclInvalidArgument, "that the GPU knows");
            assert_ok(ncclMemFree(memory));
        }
        assert_ok(ncclCommDestroy(comm));
    }
}

static void a_communicator_can_keep_off_the_gpu(void **state) {
    use_simulator("hip6");
    find_in_simulator("hipMalloc");
    run_child(join_with_and_without_a_gpu, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_queued_call_runs_while_the_program_is_elsewhere),
        TEST(a_test_can_wait_for_a_while),
        TEST(queued_and_direct_calls_mix_and_keep_their_order),
        TEST(a_pending_message_holds_up_nothing_else),
        TEST(a_death_or_an_abort_ends_every_request),
        TEST(a_split_and_a_destroy_wait_for_the_queue),
        TEST(an_abort_ends_the_wait_for_the_queue),
        TEST(a_call_that_has_ended_waits_for_nobody),
        TEST(what_cannot_be_queued_is_refused),
        TEST(a_timeout_can_be_a_communicators_own_and_is_inherited),
        TEST(a_new_timeout_counts_from_when_it_is_set),
        TEST(a_new_timeout_holds_in_recovery_and_for_children),
        TEST(all_threads_that_test_a_request_are_woken),
        TEST(a_communicator_can_keep_off_the_gpu),
    };
    return RUN_TESTS(tests, argc, argv);
}
