/* `tutti status` names the cause of each kind of hang in its first lines. In the patterns, * stands for any text. */
#include "core/comm/comm.h"
#include "tests/support/gpu.h"
#include "tests/support/isolation.h"
#include "tests/support/stuck_job.h"

#include <netinet/in.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#define SUM "(count 1, int32, sum)"
#define GPU_SUM "(count 1, int32, sum, on a GPU)"

static ncclResult_t sum(ncclComm_t comm) {
    int value = 1;
    return ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL);
}

static ncclComm_t split(struct rank *self, const char *name, int color) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm;
    config.commName = name;
    assert_ok(ncclCommSplit(self->comm, color, 0, &comm, &config));
    return comm;
}

static void receive_from(ncclComm_t comm, int peer) {
    int value;
    ncclRecv(&value, 1, ncclInt32, peer, comm, NULL);
}

/* The argument is the signal that rank 2 gets in place of its second call, or null. */
static void leave_out_a_call(struct rank *self) {
    const int *signal_number = self->argument;
    assert_ok(tuttiCommSetNames(self->comm, "world", NULL));
    assert_ok(sum(self->comm));
    meet(self);
    if (self->rank != 2)
        sum(self->comm);
    else if (signal_number && *signal_number == SIGKILL)
        die(self);
    else if (signal_number)
        raise(*signal_number);
}

static void a_rank_that_leaves_out_a_call(void **state) {
    start_stuck_ranks(5, leave_out_a_call);
    await_status("Rank %s holds up ranks 0-1, 3-4: it has not called AllReduce #2 " SUM " of 'world'.\n"
                 "  Its last call was AllReduce #1 " SUM " of 'world', * s ago.\n"
                 "  Its main thread is asleep.\n"
                 "Blocked:\n"
                 "  ranks 0-1, 3-4 have waited [1-9]* s in AllReduce #2 " SUM " of 'world' for rank 2\n"
                 "Seen: 5 ranks on 1 host, with 1 communicator.\n",
                 place_of(2));
}

static void a_stopped_rank_even_when_it_is_the_one_asked(void **state) {
    start_stuck_ranks(4, leave_out_a_call, .argument = &(int){SIGSTOP});
    await_output(format_text("tutti status %d", pid_of(2)),
                 format_text("Rank %s is stopped, and holds up ranks 0-1, 3.\n"
                             "  Its last known call was AllReduce #1 " SUM " of 'world'.\n"
                             "Blocked:\n  ranks 0-1, 3 have waited * for rank 2\nSeen: 4 ranks *",
                             place_of(2)));
    for (int rank = 0; rank < 4; rank++)
        kill(pid_of(rank), SIGSTOP);
    await_status("Ranks 0-3 (rank 0 on *, pid %d) are stopped.\n*", pid_of(0));
    /* The questions that they could not answer have done them no harm. */
    for (int rank = 0; rank < 4; rank++)
        kill(pid_of(rank), SIGCONT);
    assert_lacks(await_status("Rank %s holds up ranks 0-1, 3: it has not called *", place_of(2)), "failed");
}

static void stop_after_a_call(struct rank *self) {
    assert_ok(sum(self->comm));
    if (self->rank)
        raise(SIGSTOP);
}

static void a_stopped_rank_that_nobody_waits_for(void **state) {
    start_stuck_ranks(2, stop_after_a_call);
    await_status("Rank %s is stopped.\n  Its last known call was AllReduce #1 *\nNo rank is blocked. *", place_of(1));
}

static void a_dead_rank(void **state) {
    start_stuck_ranks(3, leave_out_a_call, .argument = &(int){SIGKILL});
    await_status("Rank %s has died or left.\n  Its last known call was AllReduce #1 " SUM " of 'world'.\n"
                 "A communicator has failed on rank*: rank %s died*",
                 place_of(2), place_of(2));
}

/* Rank 3 holds up rank 2 in their pair, and so the others in the world. */
static void wait_through_a_subgroup(struct rank *self) {
    ncclComm_t pair = split(self, "pair", self->rank / 2);
    int value;
    if (self->rank != 3 && !ncclBcast(&value, 1, ncclInt32, 1, pair, NULL))
        receive_from(self->comm, 2);
}

static void waits_are_followed_across_communicators(void **state) {
    start_stuck_ranks(4, wait_through_a_subgroup);
    const char *text =
        await_status("Rank %s holds up ranks 0-2: it has not called Broadcast #1 (count 1, int32, root 3) "
                     "of 'pair'.\n  Its last call was CommSplit #2 of communicator 1, *",
                     place_of(3));
    assert_contains(text, "in SendRecv #1 (count 1, int32) of communicator 1 to receive from rank 2\n");
    assert_contains(text, "with 3 communicators");
}

static void stop_calling_after_two_groups(struct rank *self) {
    ncclComm_t other = split(self, "other", 0);
    assert_ok(sum(other) ?: sum(self->comm));
    if (self->rank == 0)
        sum(other);
}

static void calls_that_may_each_be_the_last_are_all_shown(void **state) {
    start_stuck_ranks(2, stop_calling_after_two_groups);
    await_status("Rank 1 *\n  Its last calls, by communicator:\n    AllReduce #1 " SUM " of 'other', *\n"
                 "    AllReduce #3 " SUM " of communicator 1, *");
}

/* Rank 4 is in the first group and makes no call, which must not hide the deadlock. */
static void call_in_opposite_orders(struct rank *self) {
    ncclComm_t first = split(self, "first", 0), second = split(self, "second", self->rank / 4);
    if (self->rank < 4)
        sum(self->rank % 2 ? second : first);
}

static void two_groups_in_opposite_orders(void **state) {
    for (int nranks = 4; nranks <= 5; nranks++) {
        start_stuck_ranks(nranks, call_in_opposite_orders);
        await_status("Deadlock: ranks 0, 2 in 'first' -> ranks 1, 3 in 'second' -> ranks 0, 2\n"
                     "  ranks 0, 2 have waited * s in AllReduce #1 " SUM " of 'first' for ranks 1, 3*\n"
                     "  ranks 1, 3 have waited * s in AllReduce #1 " SUM " of 'second' for ranks 0, 2\n%s",
                     nranks == 4 ? "Seen: *" : "Rank 4 (*) holds up ranks 0-3*");
    }
}

static void receive_in_a_circle(struct rank *self) {
    const bool *queues = self->argument;
    static _Thread_local int value;
    ncclGroupStart();
    ncclRecv(&value, 1, ncclInt32, (self->rank + 1) % self->nranks, self->comm, NULL);
    assert_ok(*queues ? tuttiGroupEndQueued(NULL, NULL, NULL) : ncclGroupEnd());
}

static void a_circle_of_receives_fits_on_a_screen(void **state) {
    start_stuck_ranks(24, receive_in_a_circle, .argument = &(bool){false}, .threads = true);
    const char *text = await_status("Deadlock: rank 0 in communicator 1 -> rank 1 in * -> 18 more -> rank 0\n*"
                                    "Also blocked:\n  ranks 6-23 have waited * and 17 like it to receive from ranks 0, "
                                    "7-23\nSeen: 24 ranks *");
    assert_int_equal(count_occurrences(text, "\n"), 10);
    assert_lacks(text, "may yet");
}

static void a_circle_of_queued_calls_may_yet_be_broken(void **state) {
    start_stuck_ranks(2, receive_in_a_circle, .argument = &(bool){true});
    await_status("Deadlock: *, which is queued, to receive from rank 0\n  A program * may yet make the call*");
}

static void exchange_unevenly(struct rank *self) {
    static char large[1 << 24], small[100];
    if (self->rank)
        return;
    ncclGroupStart();
    ncclSend(large, sizeof large, ncclInt8, 1, self->comm, NULL);
    ncclRecv(small, sizeof small, ncclInt8, 2, self->comm, NULL);
    ncclGroupEnd();
}

static void each_peer_of_a_group_owes_its_own_message(void **state) {
    start_stuck_ranks(3, exchange_unevenly);
    await_status("Rank 1 (*: it has not made the receive for SendRecv #1 (16777216 bytes) *\n"
                 "Rank 2 (*: it has not made the send for SendRecv #1 (100 bytes) *");
}

/* Rank 1 waits for rank 0, but rank 2 could still end rank 0's wait. */
static void receive_from_any(struct rank *self) {
    int value;
    if (self->rank == 0)
        tuttiRecvTagged(&value, 1, ncclInt32, TUTTI_ANY_SOURCE, 7, NULL, self->comm);
    if (self->rank == 1)
        receive_from(self->comm, 0);
}

static void a_receive_from_any_rank_is_stuck_only_if_all_are(void **state) {
    start_stuck_ranks(3, receive_from_any);
    await_status("Rank 2 (*) holds up ranks 0-1: it has not made the send for SendRecv from any rank with tag 7 *");
    start_stuck_ranks(2, receive_from_any);
    await_status("Deadlock: rank 0 in communicator 1 -> rank 1 in communicator 1 -> rank 0\n*");
}

/* Threads 1 and 2 make a communicator of their own, in which they are ranks 0 and 1. */
static void number_threads_differently(struct rank *self) {
    const ncclUniqueId id = share_new_id(self, 1);
    ncclComm_t pair = self->comm;
    if (self->rank)
        assert_ok(ncclCommInitRank(&pair, 2, id, self->rank - 1));
    if (self->rank != 1)
        sum(pair);
}

static void a_thread_is_one_rank_in_unrelated_communicators(void **state) {
    start_stuck_ranks(3, number_threads_differently, .threads = true);
    await_status("Rank 1 (*) holds up ranks 0, 2: *Seen: 3 ranks *");
}

static void sleep_after_starting_an_init(struct rank *self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    const ncclUniqueId id = share_new_id(self, 0);
    ncclComm_t other;
    config.blocking = 0;
    if (self->rank == 0)
        ncclCommInitRankConfig(&other, 2, id, 0, &config);
    else
        sum(self->comm);
}

static void an_init_in_the_background_excuses_no_rank(void **state) {
    start_stuck_ranks(2, sleep_after_starting_an_init);
    await_status("Rank %s holds up rank 1: *The init of communicator 2 lacks its rank 1 of 2.\n*", place_of(0));
}

static void join_without_a_root(struct rank *self) {
    ncclUniqueId id;
    assert_ok(ncclGetUniqueId(&id));
    ncclCommInitRank(&self->comm, 4, id, self->rank + 1);
}

/* The port is bound and does not listen, so it stays nobody's. */
static void ranks_whose_root_never_comes_are_one_job(void **state) {
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_int_equal(bind(holder, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(getsockname(holder, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    setenv("NCCL_COMM_ID", format_text("127.0.0.1:%d", ntohs(address.sin_port)), 1);
    start_stuck_ranks(3, join_without_a_root, .joins_by_itself = true, .makes_no_id = true);
    await_output(format_text("tutti status %d", pid_of(2)),
                 "The init of communicator 1 lacks its rank 0 of 4, as far as can be seen from this host.\n*");
    close(holder);
}

static void join_without_rank_one(struct rank *self) {
    if (self->rank != 1)
        ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank);
}

static void a_rank_that_never_comes_to_init(void **state) {
    start_stuck_ranks(4, join_without_rank_one, .joins_by_itself = true);
    await_output(
        format_text("tutti status %d", pid_of(3)),
        "The init of communicator 1 lacks its rank 1 of 4.\nBlocked:\n  ranks 0, 2-3 have waited * in init of *");
}

static void recover_without_rank_one(struct rank *self) {
    int failed[4], count;
    if (self->rank == 3)
        die(self);
    if (self->rank != 1)
        tuttiCommGetFailedRanks(self->comm, failed, &count);
}

static void a_rank_that_stays_away_from_a_recovery(void **state) {
    start_stuck_ranks(4, recover_without_rank_one);
    await_status("Rank %s holds up ranks 0, 2: it has not called tuttiCommGetFailedRanks of communicator 1.\n*"
                 "Rank 3 (*) has died or left.\n*",
                 place_of(1));
}

/* Rank 1 is left out, so rank 3 would be the new communicator's rank 2. */
static void shrink_without_rank_three(struct rank *self) {
    ncclComm_t shrunk;
    if (self->rank % 2 == 0)
        ncclCommShrink(self->comm, (int[]){1}, 1, &shrunk, NULL, NCCL_SHRINK_DEFAULT);
}

static void a_rank_that_stays_away_from_a_shrink(void **state) {
    start_stuck_ranks(4, shrink_without_rank_three);
    await_status("Rank %s holds up ranks 0, 2: it has not called init of a shrunk communicator.\n*", place_of(3));
}

/* Each eighth rank is late for its group of eight, which has its own communicator. */
static void be_late_in_each_group(struct rank *self) {
    ncclComm_t group = split(self, "tensor", self->rank / 8);
    if (self->rank % 8 != 1)
        sum(group);
}

static void like_ranks_are_folded(void **state) {
    start_stuck_ranks(72, be_late_in_each_group, .threads = true);
    const char *text =
        await_status("Rank 1 (*) holds up ranks 0, 2-7: *\nAlso late or missing: ranks 25, 33, ..., 65.\n"
                     "Blocked:\n  ranks 0, 2-8, 10-16, * and 8 like it for ranks 1, 9, ..., 65\n"
                     "Seen: 72 ranks on 1 host, with 10 communicators.\n");
    assert_in_range(count_occurrences(text, "\n"), 1, 16);
}

static void sum_on_gpus(struct rank *self) {
    ncclComm_t other = split(self, "other", 0);
    const bool *swaps = self->argument;
    int *ints = gpu_ints(1, 1);
    assert_ok(sum_on(gpu_stream, self->comm, ints, 1) ?: sum_on(gpu_stream, other, ints, 1) ?: await_gpu(other));
    if (self->rank == 1 && !*swaps)
        return;
    assert_ok(sum_on(gpu_stream, self->rank == 1 ? self->comm : other, ints, 1));
    if (*swaps)
        assert_ok(sum_on(gpu_stream, self->rank == 1 ? other : self->comm, ints, 1));
}

static void kernels_that_wait_for_a_rank(void **state) {
    use_simulator("hip6");
    start_stuck_ranks(3, sum_on_gpus, .before = enter_gpu, .argument = &(bool){false});
    await_status("Rank %s holds up ranks 0, 2: it has not called AllReduce #2 " GPU_SUM " of 'other'.\n*", place_of(1));
}

static void queue_behind_other_work(struct rank *self) {
    static _Atomic int closed_gate;
    int *ints = gpu_ints(1, 1);
    assert_ok(sum_on(gpu_stream, self->comm, ints, 1) ?: await_gpu(self->comm));
    if (self->rank == 1)
        simulator(sim_add_gate)(gpu_stream, &closed_gate);
    assert_ok(sum_on(gpu_stream, self->comm, ints, 1));
}

static void a_gpu_that_has_not_reached_the_call(void **state) {
    use_simulator("hip6");
    start_stuck_ranks(2, queue_behind_other_work, .before = enter_gpu);
    await_status("Rank %s holds up rank 0: it has queued AllReduce #2 *, but other work comes before that on the GPU.*",
                 place_of(1));
}

/* Both ranks have made both calls, so only the kernels know the order. */
static void kernels_in_opposite_orders(void **state) {
    use_simulator("hip6");
    start_stuck_ranks(2, sum_on_gpus, .before = enter_gpu, .argument = &(bool){true});
    await_status("Deadlock: rank 0 in 'other' -> rank 1 in communicator 1 -> rank 0\n"
                 "  rank 0 has waited * in AllReduce #2 " GPU_SUM " of 'other' for rank 1\n*");
}

static struct network_pair pair;

static void enter_a_host(struct rank *self) {
    network_pair_enter_as_host(&pair, self->rank > 0);
}

/* Rank 0 is alone on its host, and shares no communicator with rank 2, which is stopped. */
static void wait_on_another_host(struct rank *self) {
    ncclComm_t near = split(self, "near", self->rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR);
    ncclComm_t far = split(self, "far", self->rank > 0 ? 0 : NCCL_SPLIT_NOCOLOR);
    assert_ok(sum(self->comm));
    meet(self);
    assert_ok(ncclCommDestroy(self->comm));
    meet(self);
    if (self->rank == 2)
        raise(SIGSTOP);
    sum(self->rank ? far : near);
}

static void waits_are_followed_across_hosts(void **state) {
    if (!isolation_available())
        skip();
    pair = network_pair_create();
    start_stuck_ranks(3, wait_on_another_host, .before = enter_a_host);
    await_output(format_text("%s tutti status %d", network_pair_prefix(&pair, 0), pid_of(0)),
                 format_text("Rank %s is stopped or frozen, and holds up ranks 0-1.\n*of 'near' for rank 1\n*"
                             "of 'far' for rank 2\n*",
                             place_of(2)));
    network_pair_destroy(&pair);
}

static void exchange_over_a_cut_link(struct rank *self) {
    assert_ok(sum(self->comm));
    meet(self);
    if (self->rank == 0)
        drop_packets(&pair, "");
    meet(self);
    sum(self->comm);
}

static void a_host_that_cannot_be_reached(void **state) {
    require_packet_filter();
    pair = network_pair_create();
    setenv("TUTTI_HOST_TIMEOUT", "600", 1);
    start_stuck_ranks(2, exchange_over_a_cut_link, .before = enter_a_host);
    await_output(format_text("%s tutti status %d", network_pair_prefix(&pair, 0), pid_of(0)),
                 format_text("Rank %s cannot be reached from this host, and holds up rank 0.\n*", place_of(1)));
    network_pair_destroy(&pair);
}

/* The control connections go on working. */
static void lose_the_data(struct rank *self) {
    const int own_port = self->comm->control.oob.peer_infos[0].contact.address.port;
    const int peer_port = self->comm->control.oob.peer_infos[1].contact.address.port;
    const bool *is_message = self->argument;
    static int values[1 << 22];
    assert_ok(sum(self->comm));
    meet(self);
    if (self->rank == 0)
        drop_packets(&pair, format_text("tcp sport != { %d, %d } tcp dport != { %d, %d }", own_port, peer_port,
                                        own_port, peer_port));
    meet(self);
    if (!*is_message)
        sum(self->comm);
    else if (self->rank)
        ncclRecv(values, TUTTI_LENGTH(values), ncclInt32, 0, self->comm, NULL);
    else
        ncclSend(values, TUTTI_LENGTH(values), ncclInt32, 1, self->comm, NULL);
}

static void lost_data_is_no_deadlock(void **state) {
    require_packet_filter();
    setenv("TUTTI_HOST_TIMEOUT", "600", 1);
    for (int is_message = 0; is_message < 2; is_message++) {
        pair = network_pair_create();
        start_stuck_ranks(2, lose_the_data, .before = enter_a_host, .argument = &(bool){is_message});
        await_output(format_text("%s tutti status %d", network_pair_prefix(&pair, 0), pid_of(0)),
                     format_text("No rank is missing from %s #*, but no data moves for rank*. Check the network.\n*",
                                 is_message ? "SendRecv" : "AllReduce"));
        network_pair_destroy(&pair);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_rank_that_leaves_out_a_call),
        TEST(a_stopped_rank_even_when_it_is_the_one_asked),
        TEST(a_stopped_rank_that_nobody_waits_for),
        TEST(a_dead_rank),
        TEST(waits_are_followed_across_communicators),
        TEST(calls_that_may_each_be_the_last_are_all_shown),
        TEST(two_groups_in_opposite_orders),
        TEST(a_circle_of_receives_fits_on_a_screen),
        TEST(a_circle_of_queued_calls_may_yet_be_broken),
        TEST(each_peer_of_a_group_owes_its_own_message),
        TEST(a_receive_from_any_rank_is_stuck_only_if_all_are),
        TEST(a_thread_is_one_rank_in_unrelated_communicators),
        TEST(an_init_in_the_background_excuses_no_rank),
        TEST(ranks_whose_root_never_comes_are_one_job),
        TEST(a_rank_that_never_comes_to_init),
        TEST(a_rank_that_stays_away_from_a_recovery),
        TEST(a_rank_that_stays_away_from_a_shrink),
        TEST(like_ranks_are_folded),
        TEST(kernels_that_wait_for_a_rank),
        TEST(a_gpu_that_has_not_reached_the_call),
        TEST(kernels_in_opposite_orders),
        TEST(waits_are_followed_across_hosts),
        TEST(a_host_that_cannot_be_reached),
        TEST(lost_data_is_no_deadlock),
    };
    return RUN_TESTS(tests, argc, argv);
}
