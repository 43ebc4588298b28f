/* A sleeper is woken, not timed. Here a sleep that has all its wakers has no time limit, so a lost wake-up is a hang.
 */
#include "core/comm/comm.h"
#include "core/util/backoff.h"
#include "tests/support/forked.h"
#include "tests/support/job.h"
#include "tests/support/random.h"
#include "tests/support/trial.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_RANKS = 4, LARGE = 48 << 20, FUTEX_WAITV_CALL = 449 };

static struct shared { atomic_int sleeps[MOST_RANKS]; } * shared;
static int own_rank;
static _Atomic pthread_t last_sleeper;
static int64_t *noted_limit; /* if set, a sleep only notes its limit, and so is all CPU time */

void really_sleep(struct tutti_wakers *wakers, int64_t longest) __asm__("__real_tutti_sleep_until_woken");
void sleep_for_good(struct tutti_wakers *wakers, int64_t longest) __asm__("__wrap_tutti_sleep_until_woken");

void sleep_for_good(struct tutti_wakers *wakers, int64_t longest) {
    if (noted_limit) {
        *noted_limit = longest;
        return;
    }
    last_sleeper = pthread_self();
    shared->sleeps[own_rank] += !wakers->is_incomplete;
    really_sleep(wakers, wakers->is_incomplete ? longest : 3600 * TUTTI_SECOND);
}

static void share(void) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(shared != MAP_FAILED);
}

/* All ranks call this before a rank goes to sleep. */
static void begin_night(struct rank *self) {
    own_rank = self->rank;
    shared->sleeps[own_rank] = 0;
    meet(self);
}

static void await_sleep(int rank) {
    while (!shared->sleeps[rank])
        usleep(200);
}

static void broadcast_with_a_late_rank(struct rank *self) {
    static const size_t sizes[] = {4, 50000, LARGE};
    char *buffer = calloc(1, LARGE);
    for (int turn = 0; turn < 2; turn++) /* opens the connections */
        assert_ok(ncclBcast(buffer, LARGE / 16, ncclInt8, turn, self->comm, NULL));
    for (size_t turn = 0; turn <= TUTTI_LENGTH(sizes); turn++) {
        const bool receiver_is_late = turn == TUTTI_LENGTH(sizes);
        const size_t size = receiver_is_late ? LARGE : sizes[turn];
        buffer[size - 1] = (char)(self->rank ? 0 : turn + 1);
        begin_night(self);
        if (self->rank == receiver_is_late)
            await_sleep(!receiver_is_late);
        assert_ok(ncclBcast(buffer, size, ncclInt8, 0, self->comm, NULL));
        assert_int_equal(buffer[size - 1], turn + 1);
    }
    free(buffer);
}

static void a_late_rank_wakes_its_receiver_and_its_sender(void **state) {
    share();
    on_both_transports(2, broadcast_with_a_late_rank, NULL);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    setenv("NCCL_NET_PLUGIN", "socket", 1);
    setenv("NCCL_DEBUG", "INFO", 1);
    assert_contains(run_ranks(2, broadcast_with_a_late_rank), "librccl-net-socket.so)");
}

static void await_several_peers(struct rank *self) {
    const int last = self->nranks - 1;
    int values[MOST_RANKS] = {self->rank};
    for (int turn = 0; turn < 2; turn++) {
        begin_night(self);
        if (turn && self->rank)
            await_sleep(0);
        assert_ok(ncclGroupStart());
        for (int peer = 1; peer <= last && !self->rank; peer++)
            assert_ok(ncclRecv(&values[peer], 1, ncclInt32, peer, self->comm, NULL));
        if (self->rank)
            assert_ok(ncclSend(values, 1, ncclInt32, 0, self->comm, NULL));
        assert_ok(ncclGroupEnd());
        assert_int_equal(values[last], self->rank ? 0 : last);
    }
}

static void forbid_futex_waitv(struct rank *self) {
    forbid_system_call(FUTEX_WAITV_CALL);
}

static void a_rank_sleeps_on_several_peers_with_or_without_futex_waitv(void **state) {
    share();
    on_both_transports(MOST_RANKS, await_several_peers, NULL);
    unsetenv("NCCL_SHM_DISABLE");
    run_ranks(MOST_RANKS, await_several_peers, .before = forbid_futex_waitv);
}

static tuttiRequest_t queue_message(struct rank *self, int *value, bool sends) {
    tuttiRequest_t request;
    assert_ok(ncclGroupStart());
    assert_ok(sends ? ncclSend(value, 1, ncclInt32, !self->rank, self->comm, NULL)
                    : ncclRecv(value, 1, ncclInt32, !self->rank, self->comm, NULL));
    assert_ok(tuttiGroupEndQueued(&request, NULL, NULL));
    return request;
}

/* Rank 1 answers rank 0's question, which must get past a queue that sleeps on the answer. */
static void ask_through_a_sleeping_queue(struct rank *self) {
    for (int turn = 0; turn < 2; turn++) {
        int question = self->rank ? 0 : 20 + turn, answer = 0;
        begin_night(self);
        if (self->rank) {
            assert_ok(ncclRecv(&question, 1, ncclInt32, 0, self->comm, NULL));
            assert_ok(ncclSend(&(int){2 * question}, 1, ncclInt32, 0, self->comm, NULL));
            continue;
        }
        tuttiRequest_t answered = queue_message(self, &answer, false);
        if (turn)
            await_sleep(0);
        tuttiRequest_t asked = queue_message(self, &question, true);
        while (tuttiRequestTest(answered) == ncclInProgress)
            usleep(200);
        assert_ok(tuttiRequestWait(asked));
        assert_ok(tuttiRequestWait(answered));
        assert_int_equal(answer, 2 * question);
    }
}

static void a_new_group_wakes_the_host_queue(void **state) {
    share();
    on_both_transports(2, ask_through_a_sleeping_queue, NULL);
}

/* Rank 0 sleeps on any source, and then rank 1 sleeps until its large message is asked for. */
static void sleep_in_tagged_calls(struct rank *self) {
    enum { SIZE = 100000 };
    static char buffer[SIZE];
    for (int turn = 0; turn < 5; turn++) { /* the first two open the connections */
        const int tag = turn % 2 || turn == 4, sleeper = turn == 4;
        buffer[SIZE - 1] = (char)(self->rank * (turn + 1));
        begin_night(self);
        if (turn >= 2 && self->rank != sleeper)
            await_sleep(sleeper);
        assert_ok(self->rank ? tuttiSendTagged(buffer, SIZE, ncclInt8, 0, tag, self->comm)
                             : tuttiRecvTagged(buffer, SIZE, ncclInt8, TUTTI_ANY_SOURCE, tag, NULL, self->comm));
        assert_int_equal(buffer[SIZE - 1], turn + 1);
    }
}

static void a_tagged_call_is_woken_by_its_peer(void **state) {
    share();
    on_both_transports(2, sleep_in_tagged_calls, NULL);
}

static void wait_in_the_queues_place(struct rank *self) {
    int value = 7 * self->rank;
    assert_ok(tuttiRequestWait(queue_message(self, &value, self->rank)));
    begin_night(self);
    if (self->rank) {
        while (shared->sleeps[0] < 2)
            usleep(200);
        assert_ok(ncclSend(&(int){8}, 1, ncclInt32, 0, self->comm, NULL));
        return;
    }
    tuttiRequest_t request = queue_message(self, &value, false);
    await_sleep(0);
    assert_false(pthread_equal(last_sleeper, pthread_self()));
    assert_ok(tuttiRequestWait(request));
    assert_int_equal(value, 8);
    assert_true(pthread_equal(last_sleeper, pthread_self()));
}

static void a_thread_that_waits_for_a_request_takes_the_queues_place(void **state) {
    share();
    on_both_transports(2, wait_in_the_queues_place, NULL);
}

/* The pauses end at about the moment when the others drop off. */
static void come_as_the_others_fall_asleep(struct rank *self) {
    const struct tutti_backend *host = self->comm->host;
    const int64_t yielding_us =
        tutti_yield_time(host->context->oversubscribed, (int)host->plans.topology.ranks_per_cpu) / TUTTI_MICROSECOND;
    const char *wanted = getenv("SOAK_ROUNDS");
    uint64_t state = test_seed();
    begin_night(self);
    for (long turns = wanted ? 20 * strtol(wanted, NULL, 10) : 60; turns; turns--) {
        const struct trial_form form = draw_trial(&state, self->nranks, random_below(&state, 4) ? 2000 : 1 << 20);
        const double end = seconds_now() + 1e-6 * ((double)yielding_us - 50 + (double)random_below(&state, 400));
        for (bool is_late = (int)random_below(&state, (uint64_t)self->nranks) == self->rank; is_late;)
            is_late = seconds_now() < end;
        run_trial(&form, self->comm);
    }
}

static void no_wake_up_is_lost_in_random_calls(void **state) {
    share();
    for (int nranks = 2; nranks <= MOST_RANKS; nranks += 2)
        on_both_transports(nranks, come_as_the_others_fall_asleep, NULL);
}

static void naps_that_take_too_much_cpu_give_way_to_longer_sleeps(void **state) {
    struct tutti_backoff backoff = {.since = tutti_now() - TUTTI_SECOND};
    int64_t limit = 0;
    noted_limit = &limit;
    tutti_backoff_sleep(&backoff, false, &(struct tutti_wakers){0});
    const int64_t nap = limit;
    for (int turn = 0; turn < 1000000 && limit == nap; turn++)
        tutti_backoff_sleep(&backoff, false, &(struct tutti_wakers){0});
    noted_limit = NULL;
    assert_int_equal(nap, 100 * TUTTI_MICROSECOND);
    assert_int_equal(limit, 10 * TUTTI_MILLISECOND);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_late_rank_wakes_its_receiver_and_its_sender),
        TEST(a_rank_sleeps_on_several_peers_with_or_without_futex_waitv),
        TEST(a_new_group_wakes_the_host_queue),
        TEST(a_tagged_call_is_woken_by_its_peer),
        TEST(a_thread_that_waits_for_a_request_takes_the_queues_place),
        TEST(naps_that_take_too_much_cpu_give_way_to_longer_sleeps),
        TEST(no_wake_up_is_lost_in_random_calls),
    };
    return RUN_TESTS(tests, argc, argv);
}
