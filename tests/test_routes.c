/* Sockets between hosts whose interfaces do not all lead to each other, or not at all times. */
#include "core/util/terms.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"
#include "tests/support/job.h"
#include "tests/support/socket_link.h"

#include <stdlib.h>

#define AWAIT_CARRIERS "while ip link show | grep -q 'NO-CARRIER\\|state DOWN'; do sleep .01; done"

/* An interface that is up, and leads nowhere. */
static const char *add_dead_end(const char *name, const char *address) {
    return format_text("ip link add %s type veth peer name far-%s && ip address add %s dev %s && ip link set %s up && "
                       "ip link set far-%s up",
                       name, name, address, name, name, name);
}

static void list_devices(void *argument) {
    static const char *const interfaces[][2] = {{"usb0", "16.1.15.2/30"},       {"enx0a", "169.254.3.1/24"},
                                                {"cilium_host", "10.0.1.9/32"}, {"vxlan0", "10.1.0.1/32"},
                                                {"tunl1", "10.2.0.1/32"},       {"eth0", "192.0.2.1/24"}};
    assert_true(isolate_network());
    for (size_t i = 0; i < TUTTI_LENGTH(interfaces); i++)
        configure_network(add_dead_end(interfaces[i][0], interfaces[i][1]));
    configure_network(AWAIT_CARRIERS);
    unsetenv("NCCL_SOCKET_IFNAME");
    struct socket_link link = {0};
    assert_int_equal(init_socket_plugin(&link.context), ncclSuccess);
    assert_contains(socket_plugin_log, "device 0 is eth0");
    assert_lacks(socket_plugin_log, "device 1");
    socket_link_close(&link);
}

static void links_to_the_bmc_and_container_gateways_are_passed_over(void **state) {
    if (!isolation_available())
        skip();
    run_child(list_devices, NULL);
}

static void enter_own_side(struct rank *self) {
    assert_true(network_pair_enter(self->argument, self->rank));
}

static void reduce_much(struct rank *self) {
    static int values[1 << 18];
    values[0] = values[TUTTI_LENGTH(values) - 1] = 1;
    assert_ok(ncclAllReduce(values, values, TUTTI_LENGTH(values), ncclInt32, ncclSum, self->comm, NULL));
    assert_int_equal(values[0] + values[TUTTI_LENGTH(values) - 1], 4);
}

static void on_side(const struct network_pair *pair, int side, const char *commands) {
    configure_network(format_text("%s sh -e 3</proc/%d/fd/%d <<'END'\n%s\nEND\n", network_pair_prefix(pair, side),
                                  pair->holder, pair->sides[1], commands));
}

static void assert_uses_devices(const struct network_pair *pair, int count) {
    for (int side = 0; side < 2; side++)
        on_side(pair, side, AWAIT_CARRIERS);
    const char *log = run_ranks(2, reduce_much, .before = enter_own_side, .argument = pair);
    assert_int_equal(count_occurrences(log, format_text("through Socket, on %d of its devices", count)), 2);
    assert_lacks(log, "WARN");
}

/* No name gives these away. The second real network has another place in each host's list. */
static void only_interfaces_that_lead_to_the_peer_are_used_and_all_of_them(void **state) {
    if (!isolation_available())
        skip();
    struct network_pair pair = network_pair_create();
    unsetenv("NCCL_SOCKET_IFNAME");
    setenv("NCCL_DEBUG", "INFO", 1);
    for (int side = 0; side < 2; side++) {
        on_side(&pair, side, add_dead_end("same", "198.51.100.1/24"));
        on_side(&pair, side, add_dead_end("own", format_text("10.%d.0.1/24", side)));
    }
    assert_uses_devices(&pair, 1);
    on_side(&pair, 0, add_dead_end("extra", "10.9.0.1/24"));
    on_side(&pair, 0, "ip link add eth1 index 40 type veth peer name eth1 index 41 netns /proc/self/fd/3");
    for (int side = 0; side < 2; side++)
        on_side(&pair, side, format_text("ip address add 203.0.113.%d/24 dev eth1; ip link set eth1 up", side + 1));
    assert_uses_devices(&pair, 2);
    network_pair_destroy(&pair);
}

static struct socket_link listen_out_of_reach(void) {
    struct socket_link link = {0};
    assert_true(isolate_network());
    configure_network("ip address add 192.0.2.1/32 dev lo label lo:far");
    setenv("NCCL_SOCKET_IFNAME", "lo:far", 1);
    assert_int_equal(init_socket_plugin(&link.context), ncclSuccess);
    socket_link_listen(&link);
    configure_network("ip address del 192.0.2.1/32 dev lo && ip route add unreachable 192.0.2.1");
    return link;
}

static ncclResult_t try_to_connect(struct socket_link *link) {
    return socket_plugin->connect(link->context, 0, link->handle, &link->sender, NULL);
}

static void connect_once_the_route_is_back(void *argument) {
    struct socket_link link = listen_out_of_reach();
    assert_int_equal(try_to_connect(&link), ncclSuccess);
    assert_null(link.sender);
    assert_contains(socket_plugin_log, "yet: No route to host");
    configure_network("ip address add 192.0.2.1/32 dev lo");
    socket_link_connect(&link);
    socket_link_accept(&link);
    socket_link_close(&link);
}

static void assert_gives_up(struct socket_link *link, ncclResult_t wanted, int retries) {
    ncclResult_t result;
    while (!(result = try_to_connect(link)))
        assert_null(link->sender);
    assert_int_equal(result, wanted);
    assert_int_equal(count_occurrences(socket_plugin_log, " yet: "), retries);
    socket_link_close(link);
}

static void run_out_of_tries(void *argument) {
    setenv("NCCL_SOCKET_RETRY_CNT", "3", 1);
    setenv("NCCL_SOCKET_RETRY_SLEEP_MSEC", "0", 1);
    struct socket_link link = listen_out_of_reach();
    assert_gives_up(&link, ncclSystemError, 3);
    assert_contains(socket_plugin_log, "No route to host. Check NCCL_SOCKET_IFNAME");
}

static void be_refused(void *argument) {
    struct socket_link link = {0};
    assert_true(isolate_network());
    assert_int_equal(init_socket_plugin(&link.context), ncclSuccess);
    socket_link_listen(&link);
    socket_plugin->closeListen(link.listener);
    link.listener = NULL;
    assert_gives_up(&link, ncclRemoteError, 0);
}

static void a_host_out_of_reach_is_tried_again_but_a_refusal_is_final(void **state) {
    if (!isolation_available())
        skip();
    run_child(connect_once_the_route_is_back, NULL);
    run_child(run_out_of_tries, NULL);
    run_child(be_refused, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(links_to_the_bmc_and_container_gateways_are_passed_over),
        TEST(only_interfaces_that_lead_to_the_peer_are_used_and_all_of_them),
        TEST(a_host_out_of_reach_is_tried_again_but_a_refusal_is_final),
    };
    return RUN_TESTS(tests, argc, argv);
}
