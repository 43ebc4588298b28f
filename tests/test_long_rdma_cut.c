/* A job outlives a real link under the IB plugin. Traffic within one Soft-RoCE device skips the wire, so each of the
 * two ranks has two devices of its own: rxe0 and rxe1 face rxe2 and rxe3. */
#include "tests/support/failover.h"
#include "tests/support/network_trials.h"
#include "tests/support/rdma_guest.h"

#include <stdlib.h>

static void enter_host(struct rank *self) {
    setenv("NCCL_HOSTID", self->rank ? "b" : "a", 1);
    setenv("NCCL_IB_HCA", self->rank ? "=rxe2,rxe3" : "=rxe0,rxe1", 1);
}

static long bytes_carried(void) {
    return read_number("/sys/class/net/rail1/statistics/rx_bytes");
}

static void unplug(void) {
    assert_succeeded(run_shell("ip link set port1 nomaster"));
}

static void plug_in(void) {
    assert_succeeded(run_shell("ip link set port1 master switch"));
}

/* Soft-RoCE retries for ever at NCCL_IB_RETRY_CNT=7. These settings give up after about two seconds. */
static void a_link_that_is_cut_is_left_and_used_again(void **state) {
    const struct real_link link = {unplug, plug_in, bytes_carried, 2 * MIB};
    use_network("ib", "IB");
    setenv("NCCL_IB_RETRY_CNT", "6", 1);
    setenv("NCCL_IB_TIMEOUT", "16", 1);
    setenv("TUTTI_TIMEOUT", "60", 1);
    assert_warned_once_of_failover(run_ranks(2, lose_and_regain_link, .before = enter_host, .argument = &link));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(a_link_that_is_cut_is_left_and_used_again)};
    setenv("RDMA_GUEST_DEVICES", "4", 1);
    enter_rdma_guest(argc, argv);
    return RUN_TESTS(tests, argc, argv);
}
