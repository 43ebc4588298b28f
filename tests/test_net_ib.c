/* The IB plugin's choices of ports and addresses, on a mock libibverbs. tests/test_rdma_guest.c has the real one. */
#include "plugins/net-ib/hca_filter.h"
#include "plugins/net-ib/subnet.h"
#include "tests/fixtures/mock_verbs.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"
#include "tests/support/variables.h"

#include <net/if.h>

enum { HDR = 64, NDR = 128, XDR = 256 };
#define ROCE .gids = {"2 ::ffff:192.0.2.1"}
#define INFINIBAND .gids = {"i fe80::1"}

extern const ncclNet_v12_t tutti_net_ib;
static const ncclNet_v12_t *const ib = &tutti_net_ib;

static void set_cards(const struct mock_card *cards, size_t count) {
    mock_reset();
    for (size_t i = 0; i < count; i++)
        mock_add_card(cards[i]);
}
#define SET_CARDS(...)                                                                                                 \
    set_cards((struct mock_card[]){__VA_ARGS__}, sizeof(struct mock_card[]){__VA_ARGS__} / sizeof(struct mock_card))

/* Gives "NAME GBITS" for each device, with its rail if it has one. */
static const char *list_devices(void) {
    const char *list = "";
    void *context;
    int count;
    assert_int_equal(ib->init(&context, 0, NULL, mock_log, NULL), 0);
    assert_int_equal(ib->devices(&count), 0);
    for (int i = 0; i < count; i++) {
        ncclNetProperties_v12_t device;
        assert_int_equal(ib->getProperties(i, &device), 0);
        list = format_text("%s%s%s %d%s", list, i ? ", " : "", device.name, device.speed / 1000,
                           device.railId < 0 ? "" : format_text(" rail %d", device.railId));
    }
    ib->finalize(context);
    return list;
}

/* Connects the first device to itself, if there is one, and gives the warnings and then the rest of the log. */
static const char *log_of_connecting(void) {
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *context, *listener, *sender = NULL, *receiver = NULL;
    if (ib->init(&context, 0, NULL, mock_log, NULL) == ncclSuccess) {
        assert_int_equal(ib->listen(context, 0, handle, &listener), 0);
        while (!receiver) {
            assert_true(sender || !ib->connect(context, 0, handle, &sender, NULL));
            assert_int_equal(ib->accept(listener, &receiver, NULL), 0);
        }
        ib->closeSend(sender);
        ib->closeRecv(receiver);
        ib->closeListen(listener);
        ib->finalize(context);
    }
    return format_text("%s%s", mock_logged(NCCL_LOG_WARN), mock_logged(NCCL_LOG_INFO));
}

static void the_gid_that_reaches_furthest_is_chosen_and_logged(void **state) {
    static const struct {
        const char *entries[MOCK_GIDS];
        int wanted, chosen;
        const char *message;
    } cases[] = {
        {{"1 fe80::1", "2 fe80::1", "1 ::ffff:10.0.0.5", "2 ::ffff:10.0.0.5", "", ""},
         -1,
         3,
         "card port 1 uses GID 3, 10.0.0.5 (RoCE v2)"},
        {{"?", "?", "", "?", "1 ::ffff:10.0.0.5", "2 ::ffff:10.0.0.5"}, -1, 5, "GID 5"},
        {{"1 fe80::1", "2 fe80::1", "1 2001:db8::5", "2 2001:db8::5", "", ""}, -1, 3, "2001:db8::5 (RoCE v2)"},
        {{"2 ::ffff:169.254.0.1", "2 2001:db8::5", "2 ::", "2 ::ffff:10.0.0.5", "2 ::ffff:10.0.0.6", ""},
         -1,
         3,
         "10.0.0.5"},
        {{"1 ::ffff:10.0.0.5", "2 fe80::1", "", "", "", ""}, -1, 1, "(RoCE v2, link-local)"},
        {{"1 fe80::1", "", "", "", "", ""}, -1, 0, "(RoCE v1)"},
        {{"i fe80::2:c903:1", "i fe80::", "i fe80::", "", "", ""}, -1, 0, "(InfiniBand)"},
        {{"1 fe80::1", "2 fe80::1", "2 ::ffff:10.0.0.5", "", "", ""}, 1, 1, "GID 1"},
        {{"i fe80::2:c903:1", "i fe80::", "i fe80::", "i fe80::", "", ""}, 3, 0, "(InfiniBand)"},
        {{"2 ::ffff:10.0.0.5", "", "", "", "", ""}, 4, 0, "NCCL_IB_GID_INDEX=4 is in use on no port, and is ignored"},
        {{"?", "", "2 ::", "", "", ""}, -1, -1, "card port 1 has no GID that can be read"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        mock_reset();
        memcpy(mock_add_card((struct mock_card){.name = "card"})->gids, cases[i].entries, sizeof cases[i].entries);
        setenv("NCCL_IB_GID_INDEX", format_text("%d", cases[i].wanted), 1);
        const char *log = log_of_connecting();
        assert_contains(log, cases[i].message);
        assert_contains(log, cases[i].chosen < 0 ? "no RDMA port can be used"
                                                 : format_text("uses GID %d,", cases[i].chosen));
    }
}

static void the_family_and_the_range_choose_among_addresses(void **state) {
    static const char *const cases[][2] = {
        {"", "uses GID 2,"},
        {"NCCL_IB_ADDR_FAMILY=AF_INET6", "uses GID 1,"},
        {"NCCL_IB_ADDR_RANGE=fd02::/16", "uses GID 5,"},
        {"NCCL_IB_ADDR_RANGE=10.128.0.0/9", "uses GID 3,"},
        {"NCCL_IB_ADDR_FAMILY=AF_INET NCCL_IB_ADDR_RANGE=10.0.0.0/8", "uses GID 2,"},
        {"NCCL_IB_ADDR_RANGE=11.0.0.0/8", "card port 1 has no address in NCCL_IB_ADDR_RANGE, and uses 10.127.0.5"},
        {"NCCL_IB_GID_INDEX=4 NCCL_IB_ADDR_RANGE=10.0.0.0/8", "uses GID 4,"},
    };
    static const char *const malformed[] = {
        "", "/", "10.0.0.0", "10.0.0.0/", "10.0.0.0/-1", "10.0.0/8", "::/129", "::/8x", "::/99999999999999999999"};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        SET_CARDS({"card", .gids = {"2 fe80::1", "2 fd01::5", "2 ::ffff:10.127.0.5", "2 ::ffff:10.128.0.5", "1 fd02::5",
                                    "2 fd02::5"}});
        set_variables(cases[i][0]);
        assert_contains(log_of_connecting(), cases[i][1]);
    }
    for (size_t i = 0; i < sizeof malformed / sizeof *malformed; i++)
        assert_false(ib_subnet_parse(malformed[i], &(struct ib_subnet){.bits = 0}));
}

/* The paths are those of Hyper-V, of a subfunction, and of a card that is not on PCI. */
static void devices_are_in_the_order_of_their_pci_addresses(void **state) {
    SET_CARDS({"soft10", INFINIBAND}, {"soft9", INFINIBAND},
              {"mlx5_0", "VMBUS:01/0aaa/pci0102:00/0102:00:00.0", INFINIBAND},
              {"mlx5_1", "VMBUS:01/fbbb/pci0101:00/0101:00:00.0", INFINIBAND},
              {"mlx5_2", "pci0000:c0/0000:c0:01.1/0000:c1:00.1/mlx5_core.sf.2", INFINIBAND},
              {"mlx5_3", "pci0000:c0/0000:c0:01.1/0000:c1:00.0", INFINIBAND},
              {"mlx5_4", "pci0000:00/0000:00:01.1/0000:1a:00.0", INFINIBAND});
    assert_string_equal(list_devices(),
                        "mlx5_4 100, mlx5_3 100, mlx5_2 100, mlx5_1 100, mlx5_0 100, soft9 100, soft10 100");
}

static void the_fastest_group_of_one_link_layer_is_kept_unless_ports_are_named(void **state) {
    SET_CARDS({"an0", ROCE}, {"ib0", INFINIBAND});
    assert_string_equal(list_devices(), "ib0 100");
    assert_contains(mock_logged(NCCL_LOG_INFO), "an0 port 1 (RoCE, 100000 Mbit/s) is not in the fastest group");
    SET_CARDS({"ib0", INFINIBAND}, {"roce0", ROCE, .lane_speed = NDR}, {"roce1", ROCE},
              {"roce2", ROCE, .lane_speed = NDR});
    assert_string_equal(list_devices(), "roce0 400, roce2 400");
    SET_CARDS({"a", ROCE, .lane_speed = NDR}, {"b", ROCE, .lane_speed = HDR}, {"c", ROCE, .lane_speed = HDR},
              {"d", ROCE, .lane_speed = HDR});
    assert_string_equal(list_devices(), "b 200, c 200, d 200");
    SET_CARDS({"ndr", INFINIBAND, .lane_speed = NDR}, {"roce", ROCE}, {"xdr", INFINIBAND, .lane_speed = XDR});
    assert_string_equal(list_devices(), "xdr 800");
    setenv("NCCL_IB_HCA", "xdr:1:0,ndr::5,roce", 1);
    assert_string_equal(list_devices(), "ndr 400 rail 5, roce 100, xdr 800 rail 0");
}

static void a_port_that_cannot_work_is_no_device_and_outweighs_none(void **state) {
    SET_CARDS({"down", ROCE, .lane_speed = NDR, .is_down = true}, {"hidden", .gids = {"?", "?"}, .lane_speed = NDR},
              {"slow", ROCE});
    assert_string_equal(list_devices(), "slow 100");
    assert_contains(mock_logged(NCCL_LOG_INFO), "hidden port 1 is not used: hidden port 1 has no GID");
}

static void the_fastest_ports_are_found_among_more_than_the_limit(void **state) {
    mock_reset();
    for (int i = 0; i < MOCK_MAX_CARDS; i++)
        mock_add_card((struct mock_card){format_text("card%d", i), INFINIBAND, .lane_speed = i < 36 ? 1 : NDR});
    assert_string_equal(list_devices(), "card36 400, card37 400, card38 400, card39 400");
    setenv("NCCL_IB_HCA", "card", 1);
    assert_int_equal(count_occurrences(list_devices(), "card"), 32);
}

static void infiniband_ports_are_in_the_order_of_their_subnets(void **state) {
    SET_CARDS({"a", .gids = {"i fe80:0:0:2::1"}}, {"b", .gids = {"i fe80:0:0:1::9"}},
              {"c", .gids = {"i fe80:0:0:1::2"}});
    assert_string_equal(list_devices(), "b 100, c 100, a 100");
}

/* By name, a comes first. By subnet, b does. */
static void order_by_routes(void *argument) {
    static const char *const by_name = "a 100, b 100", *const by_subnet = "b 100, a 100";
    static const struct {
        const char *route;
        bool allows_subnets;
    } cases[] = {{"10.2.0.128/25 dev other", true},
                 {"default via 10.9.0.1", true},
                 {"default via 10.2.0.1 table 101", false},
                 {"10.0.0.0/8 via 10.1.0.1", false},
                 {"10.7.0.0/16 dev one", false},
                 {"10.8.0.0/16 nexthop via 10.9.0.1 nexthop via 10.1.0.1", false}};
    assert_true(isolate_network());
    configure_network("ip link add one type veth peer name two && ip link add other type veth peer name end && "
                      "for name in one two other end; do ip link set $name up; done && "
                      "ip address add 10.2.0.5/24 dev one && ip address add 10.1.0.5/24 dev two && "
                      "ip address add fd02::5/64 dev one nodad && ip address add fd01::5/64 dev two nodad && "
                      "ip address add 10.9.0.5/24 dev other");
    SET_CARDS({"a", .gids = {"2 ::ffff:10.2.0.5", "2 fd02::5"}, .interface = if_nametoindex("one")},
              {"b", .gids = {"2 ::ffff:10.1.0.5", "2 fd01::5"}, .interface = if_nametoindex("two")});
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        configure_network(format_text("ip route add %s", cases[i].route));
        assert_string_equal(list_devices(), cases[i].allows_subnets ? by_subnet : by_name);
        configure_network(format_text("ip route delete %s", cases[i].route));
    }
    setenv("NCCL_IB_ADDR_FAMILY", "AF_INET6", 1);
    assert_string_equal(list_devices(), by_subnet);
    configure_network("ip route add fd00::/8 via fe80::1 dev one");
    assert_string_equal(list_devices(), by_name);
}

static void roce_ports_are_in_the_order_of_their_subnets_only_if_no_router_joins_them(void **state) {
    if (!isolation_available())
        skip();
    run_child(order_by_routes, NULL);
}

static const char *ports_with(const char *filter) {
    static const char *const names[] = {"mlx5_1", "mlx5_10", "rxe0"};
    const char *ports = "";
    for (size_t i = 0; i < 2 * sizeof names / sizeof *names; i++) {
        struct ib_placement placement;
        if (ib_hca_filter_accepts(filter, names[i / 2], (int)i % 2 + 1, &placement))
            ports = format_text("%s %s:%zu%s", ports, names[i / 2], i % 2 + 1,
                                placement.rail < 0 ? "" : format_text(":%d:%d", placement.rail, placement.plane));
    }
    return ports;
}

static void the_hca_filter_takes_prefixes_whole_names_ports_and_rails(void **state) {
    static const char *const malformed[] = {"mlx5:one", ":1", "mlx5:1:2:3:4", "mlx5:99999"};
    assert_string_equal(ports_with(NULL), " mlx5_1:1 mlx5_1:2 mlx5_10:1 mlx5_10:2 rxe0:1 rxe0:2");
    assert_string_equal(ports_with("mlx5_1:2"), " mlx5_1:2 mlx5_10:2");
    assert_string_equal(ports_with("=mlx5_1, rxe0:1,"), " mlx5_1:1 mlx5_1:2 rxe0:1");
    assert_string_equal(ports_with("^mlx5"), " rxe0:1 rxe0:2");
    assert_string_equal(ports_with("^=mlx5_1:1,rxe0"), " mlx5_1:2 mlx5_10:1 mlx5_10:2");
    assert_string_equal(ports_with("=mlx5_1:1:3:4,rxe0::5"), " mlx5_1:1:3:4 rxe0:1:5:-1 rxe0:2:5:-1");
    assert_string_equal(ports_with("\"^=mlx5_1,mlx5_10\"\r"), " rxe0:1 rxe0:2");
    assert_string_equal(ports_with(":1,=x,mlx5_10:one,rxe0:2:3:4:5"), " mlx5_10:1 mlx5_10:2 rxe0:2:3:4");
    assert_true(ib_hca_filter_is_valid("^=mlx5_1:1:3:4, rxe0::5,"));
    for (size_t i = 0; i < sizeof malformed / sizeof *malformed; i++)
        assert_false(ib_hca_filter_is_valid(malformed[i]));
}

static void a_gid_index_that_some_port_has_leaves_out_the_others(void **state) {
    SET_CARDS({"front", ROCE}, {"rail", .gids = {"", "", "", "2 ::ffff:192.0.2.2"}});
    setenv("NCCL_IB_GID_INDEX", "3", 1);
    assert_string_equal(list_devices(), "rail 100");
}

static void a_malformed_hca_filter_costs_no_card(void **state) {
    SET_CARDS({"a", ROCE}, {"b", ROCE});
    setenv("NCCL_IB_HCA", "=,", 1);
    assert_string_equal(list_devices(), "a 100, b 100");
    setenv("NCCL_IB_HCA", "b:one", 1);
    assert_string_equal(list_devices(), "b 100");
    assert_contains(log_of_connecting(), "NCCL_IB_HCA=b:one is not");
}

static void a_job_that_does_not_use_the_plugin_hears_nothing_of_it(void **state) {
    const char *example = built_path("examples/all_reduce");
    assert_string_equal(run_shell("NCCL_IB_TIMEOUT=soon NCCL_IB_RETRY_CNT=13 '%s'", example).err, "");
    assert_string_equal(run_shell("NCCL_IB_DISABLE=1 '%s'", example).err, "");
    assert_contains(run_with_tutti("NCCL_IB_DISABLE=1 tutti info").out, "no devices: NCCL_IB_DISABLE is 1");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_gid_that_reaches_furthest_is_chosen_and_logged),
        TEST(the_family_and_the_range_choose_among_addresses),
        TEST(devices_are_in_the_order_of_their_pci_addresses),
        TEST(the_fastest_group_of_one_link_layer_is_kept_unless_ports_are_named),
        TEST(a_port_that_cannot_work_is_no_device_and_outweighs_none),
        TEST(the_fastest_ports_are_found_among_more_than_the_limit),
        TEST(infiniband_ports_are_in_the_order_of_their_subnets),
        TEST(roce_ports_are_in_the_order_of_their_subnets_only_if_no_router_joins_them),
        TEST(the_hca_filter_takes_prefixes_whole_names_ports_and_rails),
        TEST(a_gid_index_that_some_port_has_leaves_out_the_others),
        TEST(a_malformed_hca_filter_costs_no_card),
        TEST(a_job_that_does_not_use_the_plugin_hears_nothing_of_it),
    };
    return RUN_TESTS(tests, argc, argv);
}
