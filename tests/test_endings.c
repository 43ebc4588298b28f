/* A rank whose calls are complete may end in any way. Its peers' last calls succeed, and those that need more fail. */
#include "core/comm/comm.h"
#include "tests/support/gpu.h"
#include "tests/support/isolation.h"
#include "tests/support/network_trials.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { COUNT = 1000 };
enum ending { DESTROY, ABORT, EXIT, VANISH, ENDINGS };
static const char *const descriptions[] = {"destroyed its communicator or exited", "aborted its communicator",
                                           "destroyed its communicator or exited", "died"};

static void end(struct rank *self, enum ending ending) {
    if (ending == EXIT)
        exit(0);
    if (ending == VANISH)
        die(self);
    assert_ok((ending == ABORT ? ncclCommAbort : ncclCommDestroy)(self->comm));
    self->comm = NULL;
}

static int *make_ints(int value) {
    static int on_host[COUNT];
    for (int i = 0; i < COUNT; i++)
        on_host[i] = value;
    return on_gpu ? gpu_ints(COUNT, value) : on_host;
}

static ncclResult_t broadcast(ncclComm_t comm, int *ints) {
    return ncclBcast(ints, COUNT, ncclInt32, 0, comm, gpu_stream) ?: on_gpu ? await_gpu(comm) : ncclSuccess;
}

/* The others begin their last call only once they know that the root has gone. */
static void broadcast_and_end(struct rank *self) {
    enum ending ending = *(const enum ending *)self->argument;
    int *ints = make_ints(0), last = 0;
    assert_ok(broadcast(self->comm, ints));
    ints = make_ints(self->rank ? 0 : 42);
    if (self->rank)
        await_departure(self->comm, 0);
    assert_ok(ncclBcast(ints, COUNT, ncclInt32, 0, self->comm, gpu_stream));
    if (on_gpu)
        gpu_copy(&last, ints + COUNT - 1, sizeof last);
    assert_int_equal(on_gpu ? last : ints[COUNT - 1], 42);
    end(self, self->rank ? DESTROY : ending);
}

static void a_last_call_succeeds_however_its_peer_has_ended(void **state) {
    for (enum ending ending = 0; ending < ENDINGS; ending++)
        assert_string_equal(on_both_transports(3, broadcast_and_end, &ending), "");
}

static void so_it_does_on_gpus(void **state) {
    use_simulator("hip6");
    setenv("NCCL_MAX_CTAS", "2", 1);
    for (int i = 0; i < 4; i++) {
        if (i == 2)
            use_network("socket", "Socket");
        assert_lacks(run_on_gpus(2, broadcast_and_end, .argument = &(enum ending){i % 2 ? ABORT : VANISH}), "rank 0");
    }
}

static void end_right_after_init(struct rank *self) {
    assert_ok(ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank));
    end(self, *(const enum ending *)self->argument);
}

static void init_may_be_the_last_call(void **state) {
    for (int i = 0; i < 10; i++)
        assert_string_equal(run_ranks(7, end_right_after_init, .argument = &(enum ending){i % 2 ? ABORT : VANISH},
                                      .joins_by_itself = true),
                            "");
}

struct need {
    enum ending ending;
    bool sends;
};

static void need_more(struct rank *self) {
    const struct need *need = self->argument;
    int value = 0;
    assert_ok(ncclGroupStart());
    assert_ok(ncclSend(&self->rank, 1, ncclInt32, !self->rank, self->comm, NULL));
    assert_ok(ncclRecv(&value, 1, ncclInt32, !self->rank, self->comm, NULL));
    assert_ok(ncclGroupEnd());
    if (self->rank) {
        end(self, need->ending);
        return;
    }
    await_departure(self->comm, 1);
    assert_error(need->sends ? ncclSend(&value, 1, ncclInt32, 1, self->comm, NULL)
                             : ncclRecv(&value, 1, ncclInt32, 1, self->comm, NULL),
                 ncclRemoteError, descriptions[need->ending]);
}

static void a_call_that_needs_more_of_it_fails_and_so_does_a_buffered_send(void **state) {
    for (int i = 0; i < 2 * ENDINGS; i++)
        on_both_transports(2, need_more, &(struct need){(enum ending)(i / 2), i % 2});
}

/* In the ring rank 3 waits only for ranks 2 and 4, which stay away until it has its error. */
static void wait_behind_late_ranks(struct rank *self) {
    enum ending ending = *(const enum ending *)self->argument;
    int *ints = make_ints(1);
    ncclComm_t comm = self->comm;
    assert_ok(ncclAllReduce(ints, ints, COUNT, ncclInt32, ncclSum, comm, NULL));
    meet(self);
    if (self->rank == 0)
        end(self, ending);
    else if (self->rank == 3)
        assert_error(ncclAllReduce(ints, ints, COUNT, ncclInt32, ncclSum, comm, NULL), ncclRemoteError,
                     descriptions[ending]);
    while (self->rank && !tutti_health_result(&comm->health))
        usleep(1000);
}

static void a_collective_that_it_cannot_have_made_fails_behind_late_ranks_too(void **state) {
    setenv("NCCL_ALGO", "Ring", 1);
    run_ranks(6, wait_behind_late_ranks, .argument = &(enum ending){ABORT});
    run_ranks(6, wait_behind_late_ranks, .argument = &(enum ending){VANISH});
}

static struct rank *splitter;

/* A child's listener is opened after the split's all-gathers, and before the rank checks in. */
int __real_listen(int fd, int backlog);
int __wrap_listen(int fd, int backlog);
int __wrap_listen(int fd, int backlog) {
    struct rank *self = splitter;
    if (self && !tutti_on_library_thread()) {
        splitter = NULL;
        await_departure(self->comm, 2);
        if (self->argument)
            die(self);
        usleep(700 * 1000);
    }
    return __real_listen(fd, backlog);
}

/* Rank 2 has no color, and leaves at once. Rank 1 is then slow, or dies. */
static void split_beside_a_leaver(struct rank *self) {
    ncclComm_t child = NULL;
    bool fails = !self->rank && self->argument;
    assert_comm_works(self->comm);
    splitter = self->rank == 1 ? self : NULL;
    assert_error(ncclCommSplit(self->comm, self->rank == 2 ? NCCL_SPLIT_NOCOLOR : 0, 0, &child, NULL),
                 fails ? ncclRemoteError : ncclSuccess, fails ? "rank 1 (" : "");
    if (self->rank == 2)
        end(self, VANISH);
    assert_ok(ncclCommDestroy(child));
}

static void a_split_misses_only_the_ranks_of_its_own_color(void **state) {
    run_ranks(3, split_beside_a_leaver);
    run_ranks(3, split_beside_a_leaver, .argument = "dies");
}

static void shrink_past_a_leaver(struct rank *self) {
    int *ints = make_ints(self->rank ? 0 : 5);
    ncclComm_t smaller;
    assert_ok(broadcast(self->comm, ints));
    if (self->rank == 2)
        await_departure(self->comm, 0), usleep(100 * 1000);
    assert_ok(broadcast(self->comm, ints));
    if (self->rank == 0)
        end(self, VANISH);
    await_departure(self->comm, 0);
    assert_ok(ncclCommShrink(self->comm, &(int){0}, 1, &smaller, NULL, NCCL_SHRINK_DEFAULT));
    assert_ok(ncclCommDestroy(smaller));
}

static void a_planned_shrink_waits_for_the_last_calls(void **state) {
    assert_string_equal(run_ranks(3, shrink_past_a_leaver), "");
}

static void stay_idle(struct rank *self) {
    enum ending ending = *(const enum ending *)self->argument;
    ncclResult_t state;
    if (self->rank) {
        end(self, ending);
    } else if (ending == VANISH) {
        assert_error(await_change(self->comm, ncclSuccess), ncclRemoteError, "rank 1 (");
        assert_error(ncclBcast(&state, 0, ncclInt32, 0, self->comm, NULL), ncclRemoteError, "died");
    } else {
        await_departure(self->comm, 1);
        assert_ok(ncclCommGetAsyncError(self->comm, &state));
        assert_ok(state);
    }
}

static void an_idle_rank_hears_of_a_death_and_of_no_goodbye(void **state) {
    for (enum ending ending = 0; ending < ENDINGS; ending++)
        run_ranks(2, stay_idle, .argument = &ending);
}

/* The root's send is buffered, so its call succeeds. */
static void differ_and_destroy(struct rank *self) {
    int *ints = make_ints(0);
    assert_ok(broadcast(self->comm, ints));
    assert_error(ncclBcast(ints, 1 + (size_t)self->rank, ncclInt32, 0, self->comm, NULL),
                 self->rank ? ncclInvalidUsage : ncclSuccess, "");
    while (!tutti_health_result(&self->comm->health))
        usleep(1000);
    assert_error(ncclCommDestroy(self->comm), self->rank ? ncclSuccess : ncclInvalidUsage, "calls differ");
    self->comm = NULL;
}

static void queue_and_forget(struct rank *self) {
    if (self->rank)
        return;
    assert_ok(ncclGroupStart());
    assert_ok(ncclRecv(make_ints(0), 1, ncclInt32, 1, self->comm, NULL));
    assert_ok(tuttiGroupEndQueued(NULL, NULL, NULL));
    assert_error(ncclCommDestroy(self->comm), ncclRemoteError, "rank 1 (");
    self->comm = NULL;
}

static void differ_in_the_queue(struct rank *self) {
    tuttiRequest_t request;
    int *ints = make_ints(0);
    assert_ok(ncclGroupStart());
    ncclAllReduce(ints, ints, 1 + (size_t)self->rank, ncclInt32, ncclSum, self->comm, NULL);
    assert_error(tuttiGroupEndQueued(&request, NULL, NULL) ?: tuttiRequestWait(request), ncclInvalidUsage, "differ");
}

static void destroy_gives_a_failure_that_no_call_has_given(void **state) {
    run_ranks(2, differ_and_destroy);
    run_ranks(2, queue_and_forget);
    run_ranks(2, differ_in_the_queue);
}

static struct network_pair pair;

static void enter_host(struct rank *self) {
    network_pair_enter_as_host(&pair, self->rank);
}

/* The last data and the goodbye are lost. Rank 1 then sends a control message, to which a closed socket answers with a
 * reset. */
static void end_while_packets_are_lost(struct rank *self) {
    enum ending ending = *(const enum ending *)self->argument;
    int *ints = make_ints(42);
    assert_ok(broadcast(self->comm, ints));
    ints[0] = self->rank ? 0 : 7;
    if (self->rank)
        drop_packets(NULL, "");
    meet(self);
    if (!self->rank)
        assert_ok(broadcast(self->comm, ints));
    meet(self);
    if (self->rank) {
        usleep(50 * 1000);
        tutti_oob_post(&self->comm->control.oob, 0, TUTTI_HELLO, NULL, 0);
        pass_packets(NULL);
        await_departure(self->comm, 0);
        assert_true(ending != DESTROY || tutti_peers_get(&self->comm->peers, 0)->departure == TUTTI_DESTROYED);
        assert_ok(broadcast(self->comm, ints));
        assert_int_equal(ints[0], 7);
    }
    end(self, self->rank ? DESTROY : ending);
}

static void lost_packets_do_not_spoil_an_ending(void **state) {
    require_packet_filter();
    pair = network_pair_create();
    for (enum ending ending = 0; ending < ENDINGS; ending++)
        assert_string_equal(run_ranks(2, end_while_packets_are_lost, .argument = &ending, .before = enter_host), "");
    network_pair_destroy(&pair);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_last_call_succeeds_however_its_peer_has_ended),
        TEST(so_it_does_on_gpus),
        TEST(init_may_be_the_last_call),
        TEST(a_call_that_needs_more_of_it_fails_and_so_does_a_buffered_send),
        TEST(a_collective_that_it_cannot_have_made_fails_behind_late_ranks_too),
        TEST(a_split_misses_only_the_ranks_of_its_own_color),
        TEST(a_planned_shrink_waits_for_the_last_calls),
        TEST(an_idle_rank_hears_of_a_death_and_of_no_goodbye),
        TEST(destroy_gives_a_failure_that_no_call_has_given),
        TEST(lost_packets_do_not_spoil_an_ending),
    };
    return RUN_TESTS(tests, argc, argv);
}
