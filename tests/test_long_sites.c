/* The settings that sites publish for their libfabric and vendors' networks, and which network then carries the bytes.
 * tests/test_long_rdma.c has the sites that use verbs.
 *
 * Each job has two ranks that count as two hosts, in a namespace with the site's interfaces. A folder in sysfs stands
 * in for an EFA or Slingshot card, libfabric's tcp provider for the card's, and plugin_vendor.c for a vendor's plugin.
 */
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"

#include <unistd.h>

#define EFA                                                                                                            \
    "mkdir -p /sys/class/infiniband/rdmap16s27/device && ln -s ../efa /sys/class/infiniband/rdmap16s27/device/driver"
#define SLINGSHOT "mkdir -p /sys/class/cxi/cxi0"

#define AWS                                                                                                            \
    "FI_EFA_USE_DEVICE_RDMA=1 FI_EFA_FORK_SAFE=1 NCCL_SOCKET_IFNAME=^docker,lo,hsn,cxi,rdmap NCCL_BUFFSIZE=8388608 "
#define HPE                                                                                                            \
    "NCCL_NET='AWS Libfabric' NCCL_SOCKET_IFNAME=hsn0,hsn1,hsn2,hsn3 NCCL_CROSS_NIC=1 NCCL_NET_GDR_LEVEL=PHB "         \
    "FI_CXI_RX_MATCH_MODE=hybrid FI_CXI_DISABLE_HOST_REGISTER=1 "
#define FRONTIER "NCCL_SOCKET_IFNAME=hsn0 NCCL_NET_GDR_LEVEL=3 NCCL_ALGO=TREE NCCL_CROSS_NIC=1 "
#define LUMI "NCCL_SOCKET_IFNAME=hsn0,hsn1,hsn2,hsn3 NCCL_NET_GDR_LEVEL=PHB "
#define TCPXO                                                                                                          \
    "NCCL_FASTRAK_CTRL_DEV=eth0 NCCL_SOCKET_IFNAME=eth0 NCCL_CROSS_NIC=0 NCCL_ALGO=Ring,Tree NCCL_PROTO=Simple "       \
    "NCCL_MIN_NCHANNELS=4 NCCL_NET_GDR_LEVEL=PIX NCCL_TUNER_PLUGIN=libnccl-tuner.so "
#define PROVIDER "FI_PROVIDER='tcp;ofi_rxm' "
#define OWN_FIRST "LD_LIBRARY_PATH=$OWN:$LD_LIBRARY_PATH "

struct site {
    const char *cards;       /* a command that makes them, or null */
    const char *vendor_file; /* on the dynamic linker's path, or null */
    const char *settings;
    const char *network;
    const char *warning; /* null if there must be none */
};

static bool is_vendors(const struct site *site) {
    return strcmp(site->network, "OFI") != 0 && strcmp(site->network, "Socket") != 0;
}

static void assert_site_works(const struct site *site) {
    assert_succeeded(
        run_shell("cd && rm -rf /sys/class/* vendor && mkdir vendor && %s", site->cards ? site->cards : ":"));
    if (site->vendor_file)
        assert_succeeded(
            run_shell("cd && cp '%s' vendor/%s", built_path("tests/librccl-net-vendor.so"), site->vendor_file));
    struct outcome job =
        run_with_tutti("export OWN='%s' LD_LIBRARY_PATH=$HOME/vendor NCCL_DEBUG=INFO && %s tutti run -n 2 -- "
                       "sh -c 'NCCL_HOSTID=$TUTTI_RANK exec \"$0\"' '%s'",
                       built_path("lib/tutti"), site->settings, built_path("examples/all_reduce"));
    assert_succeeded(job);
    assert_contains(job.out, "rank 1 of 2: summed 1048576 floats, 0 wrong");
    assert_contains(job.err, format_text("rank 1 receives from rank 0 through %s", site->network));
    /* Each rank of an all-reduce of two sends as much as its buffer has. */
    if (site->vendor_file)
        assert_int_equal(count_occurrences(job.err, format_text("/vendor/%s has sent 4 MiB", site->vendor_file)),
                         is_vendors(site) ? 2 : 0);
    if (site->warning)
        assert_int_equal(count_occurrences(job.err, site->warning), 2);
    else
        assert_lacks(job.err, "WARN");
}

static void run_sites(void *sites) {
    assert_true(isolate_network() && isolate_folder("/sys/class", NULL));
    configure_network(
        "ip link add eth0 type veth peer name hsn0 && ip link add cxi0 type veth peer name rdmap16s27-rdm && "
        "n=0 && for name in eth0 hsn0 cxi0 rdmap16s27-rdm; do n=$((n + 1)) && "
        "ip address add 192.0.2.$n/32 dev $name && ip link set $name up; done");
    for (const struct site *site = sites; site->settings; site++)
        assert_site_works(site);
}

static void assert_sites_work(struct site *sites) {
    if (!isolation_available() || access(built_path("lib/tutti/librccl-net-ofi.so"), F_OK) != 0)
        skip();
    run_child(run_sites, sites);
}
#define ASSERT_SITES_WORK(...) assert_sites_work((struct site[]){__VA_ARGS__, {0}})

static void a_vendors_plugin_is_found_under_either_default_name(void **state) {
    ASSERT_SITES_WORK({SLINGSHOT, "librccl-net.so", FRONTIER "VENDOR_NETWORK='AWS Libfabric'", "AWS Libfabric", NULL},
                      {SLINGSHOT, "librccl-net.so", HPE "VENDOR_NETWORK='AWS Libfabric'", "AWS Libfabric", NULL},
                      {SLINGSHOT, "libnccl-net.so", HPE "VENDOR_NETWORK='AWS Libfabric'", "AWS Libfabric", NULL},
                      {EFA, "libnccl-net.so", AWS "VENDOR_NETWORK=Libfabric", "Libfabric", NULL},
                      {NULL, "libnccl-net.so", TCPXO "VENDOR_NETWORK=FasTrak", "FasTrak", NULL});
}

static void a_vendors_plugin_beats_tuttis_own_of_the_same_name(void **state) {
    ASSERT_SITES_WORK(
        {EFA, "libnccl-net-ofi.so", AWS "NCCL_NET_PLUGIN=ofi VENDOR_NETWORK=Libfabric", "Libfabric", NULL},
        {EFA, "libnccl-net-ofi.so", AWS OWN_FIRST "VENDOR_NETWORK=Libfabric", "Libfabric", NULL},
        {EFA, "librccl-net-ofi.so", AWS OWN_FIRST "NCCL_NET_PLUGIN=ofi VENDOR_NETWORK=Libfabric", "Libfabric", NULL},
        {EFA, "librccl-net-ofi.so", AWS PROVIDER "NCCL_NET_PLUGIN=ofi", "OFI", "the network plugin ofi is not used"});
}

/* The first is AWS's health check, whose plugin has since been renamed. */
static void a_network_answers_to_each_of_its_names(void **state) {
    ASSERT_SITES_WORK(
        {EFA, "libnccl-net.so", AWS "NCCL_NET='AWS Libfabric' VENDOR_NETWORK=Libfabric", "Libfabric", NULL},
        {EFA, "libnccl-net.so", AWS "NCCL_NET=ofi VENDOR_NETWORK='AWS Libfabric'", "AWS Libfabric", NULL},
        {NULL, "libnccl-net.so", "NCCL_NET=IBext_v8 VENDOR_NETWORK=IBext_v10", "IBext_v10", NULL},
        {SLINGSHOT, NULL, HPE PROVIDER, "OFI", NULL},
        {SLINGSHOT, NULL, HPE PROVIDER "NCCL_NET='\"Libfabric\"'", "OFI", NULL});
}

/* Without FI_PROVIDER, an interface has the name that the card's provider gives to its device. */
static void libfabric_is_the_default_on_efa_and_slingshot(void **state) {
    ASSERT_SITES_WORK(
        {SLINGSHOT, NULL, LUMI PROVIDER "NCCL_IB_DISABLE=1", "OFI", NULL},
        {EFA, NULL, AWS PROVIDER "NCCL_NET_PLUGIN=aws-ofi", "OFI", "the network plugin aws-ofi is not used: no such"},
        {SLINGSHOT, NULL, "NCCL_SOCKET_IFNAME=cxi0", "OFI", "the best provider that libfabric offers is"},
        {EFA, NULL, "NCCL_SOCKET_IFNAME=rdmap", "OFI", "the best provider that libfabric offers is"},
        {NULL, NULL, LUMI PROVIDER, "Socket", NULL});
}

static void sockets_beside_such_cards_get_a_warning_with_the_reason(void **state) {
    ASSERT_SITES_WORK(
        {SLINGSHOT, NULL, LUMI, "Socket", "RDMA devices: [ofi: libfabric offers neither the provider efa"},
        {EFA, NULL, AWS PROVIDER "NCCL_NET_PLUGIN=none", "Socket",
         "RDMA devices: [ofi: NCCL_NET_PLUGIN=none leaves it out] [ib: "},
        {NULL, "libnccl-net.so", TCPXO, "Socket", "over TCP, although a network plugin is installed"});
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_vendors_plugin_is_found_under_either_default_name),
        TEST(a_vendors_plugin_beats_tuttis_own_of_the_same_name),
        TEST(a_network_answers_to_each_of_its_names),
        TEST(libfabric_is_the_default_on_efa_and_slingshot),
        TEST(sockets_beside_such_cards_get_a_warning_with_the_reason),
    };
    return RUN_TESTS(tests, argc, argv);
}
