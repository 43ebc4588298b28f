/* Every collective through the IB and OFI plugins, on the real verbs stack. */
#include "tests/support/command.h"
#include "tests/support/network_trials.h"
#include "tests/support/rdma_guest.h"

#include <stdlib.h>

enum { MIB = 1 << 20 };

/* Ten collectives each move at least the size, in place and out of place, timed and checked. */
static void the_matrix_passes_with_no_setting_and_is_striped_over_both_devices(void **state) {
    const size_t size = MIB / 2;
    const long before[] = {packets_received(0), packets_received(1)}, least = (long)size * 10 * 4 / PACKET_BYTES / 4;
    setenv("NCCL_SHM_DISABLE", "1", 1);
    assert_matrix_passes(size);
    assert_true(packets_received(0) - before[0] > least && packets_received(1) - before[1] > least);
}

static void ofi_works_over_verbs(void **state) {
    use_network("ofi", "OFI");
    setenv("FI_PROVIDER", "verbs;ofi_rxm", 1);
    setenv("FI_UNIVERSE_SIZE", "16", 1);
    setenv("TUTTI_NET_DEVICES", "1", 1);
    setenv("TUTTI_HOST_TIMEOUT", "300", 1); /* an emulated CPU takes long to open an endpoint, which is no failure */
    long before = packets_received(0) + packets_received(1);
    assert_conforms("ofi -r sizes -r order -r requests-in-flight -r closing");
    assert_matrix_passes(MIB / 4);
    run_ranks(2, send_from_remapped_memory);
    assert_true(packets_received(0) + packets_received(1) - before > 4 * MIB / PACKET_BYTES);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(the_matrix_passes_with_no_setting_and_is_striped_over_both_devices),
                                       TEST(ofi_works_over_verbs)};
    enter_rdma_guest(argc, argv);
    return RUN_TESTS(tests, argc, argv);
}
