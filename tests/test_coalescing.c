/* Small collectives in a group share network messages, and nothing else about them changes. */
#include "tests/support/job.h"
#include "tests/support/network_trials.h"
#include "tests/support/trial.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { CALLS = 300, MOST_BYTES = 1500, MOST_RANKS = 4 };

static long count_packets_sent(void) {
    long packets = 0;
    for (int fd = 0; fd < 256; fd++) {
        struct tcp_info info;
        if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0)
            packets += info.tcpi_data_segs_out;
    }
    return packets;
}

static size_t size_of(int call) {
    return (size_t)call * 37 % MOST_BYTES;
}

/* Odd sizes, more than a message holds, in place and not, with all-gathers and a few broadcasts among them. */
static void make_calls(struct rank *self, int group_size) {
    static uint8_t in[CALLS][MOST_BYTES], out[CALLS][MOST_RANKS * MOST_BYTES];
    for (int call = 0; call < CALLS; call++) {
        uint8_t *input = memset(call % 2 || call % 3 == 0 ? in[call] : out[call], call + self->rank, MOST_BYTES);
        assert_true(call % group_size || !ncclGroupStart());
        assert_ok(call % 100 == 99 ? ncclBroadcast(input, out[call], size_of(call), ncclUint8, 0, self->comm, NULL)
                  : call % 3 ? ncclAllReduce(input, out[call], size_of(call), ncclUint8, ncclSum, self->comm, NULL)
                             : ncclAllGather(input, out[call], size_of(call), ncclUint8, self->comm, NULL));
        assert_true((call + 1) % group_size || !ncclGroupEnd());
    }
    for (int call = 0; call < CALLS; call++) {
        bool is_broadcast = call % 100 == 99, gathers = !is_broadcast && call % 3 == 0;
        size_t size = size_of(call), nranks = (size_t)self->nranks;
        for (size_t i = 0; i < (gathers ? nranks * size : size); i++)
            assert_int_equal(out[call][i], (uint8_t)(is_broadcast ? (size_t)call
                                                     : gathers    ? call + i / size
                                                                  : nranks * call + nranks * (nranks - 1) / 2));
    }
}

static void count_packets(struct rank *self) {
    assert_comm_works(self->comm);
    long before = count_packets_sent();
    make_calls(self, CALLS);
    assert_in_range(count_packets_sent() - before, 1, CALLS / 5);
    meet(self); /* a socket that the peer closes takes its count with it */
}

static void a_group_takes_few_packets(void **state) {
    use_network("socket", "Socket");
    run_ranks(2, count_packets);
}

static void group_differently(struct rank *self) {
    static const int sizes[] = {CALLS, 1, 20, 3};
    make_calls(self, sizes[self->rank]);
    make_calls(self, sizes[MOST_RANKS - 1 - self->rank]);
}

static void ranks_may_group_differently_within_and_between_nodes(void **state) {
    run_ranks(MOST_RANKS, group_differently, .before = enter_node_of_two);
}

static void feed_each_call_the_last(struct rank *self) {
    int values[11] = {1}, in_place = 1;
    assert_comm_works(self->comm);
    ncclGroupStart();
    for (int i = 0; i < 10; i++) {
        ncclAllReduce(&in_place, &in_place, 1, ncclInt32, ncclSum, self->comm, NULL);
        ncclAllReduce(&values[i], &values[i + 1], 1, ncclInt32, ncclSum, self->comm, NULL);
    }
    assert_ok(ncclGroupEnd());
    assert_int_equal(values[10], 1024);
    assert_int_equal(in_place, 1024);
}

static void a_call_that_reads_an_earlier_result_waits_for_it(void **state) {
    use_network("socket", "Socket");
    run_ranks(2, feed_each_call_the_last);
}

static void differ_in_the_third(struct rank *self) {
    int in[4] = {1, 1, 1, 1}, out[4] = {0};
    assert_comm_works(self->comm);
    ncclGroupStart();
    for (int i = 0; i < 4; i++)
        ncclAllReduce(&in[i], &out[i], 1, ncclInt32, i == 2 && self->rank ? ncclMax : ncclSum, self->comm, NULL);
    assert_error(ncclGroupEnd(), ncclInvalidUsage, "(count 1, int32, max)");
    assert_int_equal(out[2], 0);
}

static void a_mismatch_among_them_is_found(void **state) {
    use_network("socket", "Socket");
    run_ranks(2, differ_in_the_third);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_group_takes_few_packets),
        TEST(ranks_may_group_differently_within_and_between_nodes),
        TEST(a_call_that_reads_an_earlier_result_waits_for_it),
        TEST(a_mismatch_among_them_is_found),
    };
    return RUN_TESTS(tests, argc, argv);
}
