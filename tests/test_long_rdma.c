/* Every collective through the IB and OFI plugins, and sites' settings, on the real verbs stack. */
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

static void ordinary_settings_keep_the_data_on_rdma(void **state) {
    assert_rdma_carries_the_bytes("NCCL_NET_PLUGIN=none", NULL);
    assert_rdma_carries_the_bytes("NCCL_NET_PLUGIN=sys", "the network plugin sys is not used: no such file");
    assert_rdma_carries_the_bytes("NCCL_IB_TIMEOUT=300", "=300 is not a plain number from 0 to 31, and counts as 31");
    assert_rdma_carries_the_bytes("NCCL_IB_QPS_PER_CONNECTION=32", "and counts as 16");
    assert_rdma_carries_the_bytes("NCCL_DEBUG=ERROR", NULL);
    assert_rdma_carries_the_bytes("NCCL_MAX_CTAS=0", "NCCL_MAX_CTAS=0 (environment) is not a plain number");
}

#define OCI_ROCE                                                                                                       \
    "NCCL_DEBUG=WARN NCCL_IB_GID_INDEX=3 NCCL_IB_TC=41 NCCL_IB_SL=0 NCCL_IB_TIMEOUT=22 NCCL_IB_SPLIT_DATA_ON_QPS=0 "

static void name_the_cards(const char *first, const char *second) {
    assert_succeeded(
        run_shell("cd /sys/class/infiniband && rdma dev set $(dirname $(grep -l rail0 */parent)) name %s && "
                  "rdma dev set $(dirname $(grep -l rail1 */parent)) name %s",
                  first, second));
}

/* The cards and the interfaces get the sites' names, and GID 3. Of each site's block, these are the variables that
 * concern the network. tests/test_long_sites.c has the sites that use other plugins. */
static void sites_settings_keep_the_data_on_rdma(void **state) {
    assert_succeeded(
        run_shell("ip link add eth0 type veth peer name ens9np0 && n=0 && for name in eth0 ens9np0; do "
                  "ip address add 192.0.2.$((n + 1))/32 dev $name && ip link set $name up && "
                  "ip address add 10.78.0.$((n + 1))/24 dev rail$n && "
                  "ip address add 10.79.0.$((n + 1))/24 dev rail$n && "
                  "until grep -qs ffff:0a4f /sys/class/infiniband/rxe$n/ports/1/gids/3; do sleep 0.01; done; "
                  "n=$((n + 1)); done"));
    name_the_cards("mlx5_0", "mlx5_3");
    /* OCI's H200, MI300X and GB200 */
    assert_rdma_carries_the_bytes(OCI_ROCE "NCCL_IB_HCA==mlx5_0,mlx5_3,mlx5_4,mlx5_5 NCCL_SOCKET_IFNAME=eth0", NULL);
    assert_rdma_carries_the_bytes(OCI_ROCE "NCCL_IB_HCA==mlx5_0,mlx5_2,mlx5_3,mlx5_4 NCCL_IB_QPS_PER_CONNECTION=1 "
                                           "NCCL_PXN_DISABLE=0 NCCL_NET_PLUGIN=none",
                                  NULL);
    assert_rdma_carries_the_bytes("NCCL_NET_PLUGIN=sys NCCL_IB_HCA=mlx5_0,mlx5_1,mlx5_3,mlx5_4 NCCL_SOCKET_IFNAME=eth0",
                                  "the network plugin sys is not used");
    /* Crusoe, and JUWELS */
    write_file(scratch_path("topo.xml"), "<system version=\"1\"><cpu numaid=\"0\"/></system>");
    assert_rdma_carries_the_bytes(format_text("NCCL_TOPO_FILE=%s", scratch_path("topo.xml")), NULL);
    assert_rdma_carries_the_bytes("NCCL_IB_TIMEOUT=50 UCX_RC_TIMEOUT=4s", "NCCL_IB_TIMEOUT=50 is not");
    assert_rdma_carries_the_bytes("NCCL_IB_TIMEOUT=20 NCCL_IB_RETRY_CNT=10", "NCCL_IB_RETRY_CNT=10 is not");

    /* CoreWeave, without SHARP and with it */
    name_the_cards("ibp0", "ibp1");
    assert_rdma_carries_the_bytes("NCCL_SOCKET_IFNAME=eth0 NCCL_IB_HCA=ibp NCCL_NET_PLUGIN=none NCCL_NET=IB", NULL);
    assert_rdma_carries_the_bytes("NCCL_SOCKET_IFNAME=eth0 NCCL_IB_HCA=ibp NCCL_COLLNET_ENABLE=1 "
                                  "SHARP_COLL_ENABLE_PCI_RELAXED_ORDERING=1",
                                  NULL);

    /* AMD's MI300X with Thor 2, and under RCCL's other name for its verbs network */
    name_the_cards("bnxt_re0", "bnxt_re1");
    assert_rdma_carries_the_bytes("NCCL_IB_HCA=bnxt_re0,bnxt_re1,bnxt_re2 NCCL_IB_GID_INDEX=3 NCCL_NET_GDR_LEVEL=3 "
                                  "NCCL_IB_PCI_RELAXED_ORDERING=1 NCCL_NET=ROCM-IB",
                                  NULL);

    /* OCI's MI355X, on a host that lacks AMD's plugin */
    name_the_cards("ionic_0", "ionic_2");
    assert_rdma_carries_the_bytes(
        "NCCL_IB_HCA==ionic_0,ionic_2,ionic_3 NCCL_SOCKET_IFNAME=ens9np0 NCCL_GDR_FLUSH_DISABLE=1 NCCL_IB_GID_INDEX=1 "
        "RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING=0 NCCL_IB_QPS_PER_CONNECTION=2 NCCL_IB_TC=41 NCCL_IB_FIFO_TC=185 "
        "NCCL_DMABUF_ENABLE=1 NCCL_IB_USE_INLINE=1 NCCL_NET_PLUGIN=librccl-anp.so",
        "the network plugin librccl-anp.so is not used");

    /* Azure, and then with its slower front-end port, whose name sorts first */
    const char *azure = format_text("NCCL_IB_PCI_RELAXED_ORDERING=1 NCCL_TOPO_FILE=%s", scratch_path("topo.xml"));
    name_the_cards("mlx5_ib0", "mlx5_ib1");
    assert_rdma_carries_the_bytes(azure, NULL);
    assert_succeeded(
        run_shell("ip link add front up type bridge && ip address add 10.80.0.1/24 dev front && "
                  "rdma link add mlx5_an0 type rxe netdev front && cd /sys/class/infiniband/mlx5_an0/ports/1 && "
                  "until grep -q ACTIVE state && grep -qs ffff:0a50 gids/[01]; do sleep 0.01; done"));
    assert_rdma_carries_the_bytes(azure, NULL);
    assert_int_equal(read_number("/sys/class/infiniband/mlx5_an0/ports/1/hw_counters/sent_pkts"), 0);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(the_matrix_passes_with_no_setting_and_is_striped_over_both_devices),
                                       TEST(ofi_works_over_verbs), TEST(ordinary_settings_keep_the_data_on_rdma),
                                       /* This comes last, since it renames the devices. */
                                       TEST(sites_settings_keep_the_data_on_rdma)};
    enter_rdma_guest(argc, argv);
    return RUN_TESTS(tests, argc, argv);
}
