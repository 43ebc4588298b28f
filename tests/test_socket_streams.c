/* A peer's large transfers are spread over several TCP connections. */
#include "tests/support/isolation.h"
#include "tests/support/job.h"
#include "tests/support/trial.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum { BYTES = 8 << 20, MOST_DESCRIPTORS = 256 };

static struct network_pair pair;

static void enter_host(struct rank *self) {
    network_pair_enter_as_host(&pair, self->rank);
}

static void enter_with_few_descriptors(struct rank *self) {
    enter_host(self);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){MOST_DESCRIPTORS, MOST_DESCRIPTORS}), 0);
    while (dup(STDERR_FILENO) < MOST_DESCRIPTORS / 2)
        continue;
}

static void count_flows(struct rank *self) {
    const int expected = *(const int *)self->argument;
    int flows = 0;
    run_trial(&(struct trial_form){TUTTI_BROADCAST, ncclInt8, .count = BYTES}, self->comm);
    for (int fd = 0; fd < MOST_DESCRIPTORS && self->rank; fd++) {
        struct tcp_info info = {0};
        getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
        flows += info.tcpi_bytes_received >= (uint64_t)BYTES / (uint64_t)expected;
    }
    assert_int_equal(flows, self->rank ? expected : 0);
    run_random_trials(self->comm, 8, 3 << 20);
}

static void streams_share_the_data_evenly_between_hosts(void **state) {
    if (!isolation_available())
        skip();
    pair = network_pair_create();
    run_ranks(2, count_flows, .before = enter_host, .argument = &(int){4});
    run_ranks(2, count_flows, .before = enter_with_few_descriptors, .argument = &(int){1});
    setenv("TUTTI_SOCKET_STREAMS", "8", 1);
    run_ranks(2, count_flows, .before = enter_host, .argument = &(int){8});
    setenv("TUTTI_SOCKET_STREAMS", "1", 1);
    run_ranks(2, count_flows, .before = enter_host, .argument = &(int){1});
    network_pair_destroy(&pair);
}

static void loopback_has_one_stream(void **state) {
    setenv("NCCL_SHM_DISABLE", "1", 1);
    run_ranks(2, count_flows, .argument = &(int){1});
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(streams_share_the_data_evenly_between_hosts),
        TEST(loopback_has_one_stream),
    };
    return RUN_TESTS(tests, argc, argv);
}
