/* A job outlives a real link under TCP. Two namespaces are joined by three veth pairs, each of which is a device. The
 * control connections take the one that the kernel lists first, whatever its place in NCCL_SOCKET_IFNAME. */
#include "tests/support/failover.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"
#include "tests/support/network_trials.h"
#include "tests/support/socket_link.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define VICTIM "eth1"

static struct network_pair pair;

static void join_hosts(void) {
    require_packet_filter();
    pair = network_pair_create();
    for (int link = 1; link <= 2; link++) {
        configure_network(format_text("%s ip link add eth%d index %d type veth peer name eth%d index %d "
                                      "netns /proc/self/fd/3 3</proc/%d/fd/%d",
                                      network_pair_prefix(&pair, 0), link, 10 * link, link, 10 * link + 1, pair.holder,
                                      pair.sides[1]));
        for (int side = 0; side < 2; side++)
            configure_network(format_text("%s sh -c 'ip address add 10.0.%d.%d/24 dev eth%d && ip link set eth%d up'",
                                          network_pair_prefix(&pair, side), link, side + 1, link, link));
    }
    for (int side = 0; side < 2; side++)
        configure_network(format_text("while %s ip link show | grep -q 'NO-CARRIER\\|state DOWN'; do sleep .01; done",
                                      network_pair_prefix(&pair, side)));
    /* TCP reports nothing, so a connection is given up after a part of this. */
    setenv("TUTTI_HOST_TIMEOUT", "8", 0);
    setenv("TUTTI_TIMEOUT", "60", 1);
}

static void enter_host(struct rank *self) {
    network_pair_enter_as_host(&pair, self->rank % 2);
    setenv("NCCL_SOCKET_IFNAME", PAIR_INTERFACE "," VICTIM ",eth2", 1);
}

/* The functions of a link run on rank 0, so on side 0. */
static long bytes_carried(void) {
    const char *line = strstr(read_file("/proc/self/net/dev"), VICTIM ":");
    assert_non_null(line);
    return strtol(line + strlen(VICTIM ":"), NULL, 10);
}

/* The link lets a part of the next call through, and then drops everything in both directions. */
static void drop_in_mid_call(void) {
    configure_network("nft 'add table inet cut; add quota inet cut rest { over 500 kbytes; };"
                      "add chain inet cut in { type filter hook input priority 0; };"
                      "add chain inet cut out { type filter hook postrouting priority 0; };"
                      "add rule inet cut in iifname " VICTIM " quota name rest drop;"
                      "add rule inet cut out oifname " VICTIM " quota name rest drop'");
}

static void stop_dropping(void) {
    pass_packets(NULL);
}

static void take_down(void) {
    configure_network("ip link set " VICTIM " down");
}

static void bring_up(void) {
    configure_network("ip link set " VICTIM " up");
}

static void assert_job_outlives(int nranks, void (*cut)(void), void (*restore)(void)) {
    const struct real_link link = {cut, restore, bytes_carried, 12 * MIB};
    join_hosts();
    assert_warned_once_of_failover(run_ranks(nranks, lose_and_regain_link, .before = enter_host, .argument = &link));
    network_pair_destroy(&pair);
}

static void a_link_that_goes_silent_in_mid_call_is_left_and_used_again(void **state) {
    assert_job_outlives(2, drop_in_mid_call, stop_dropping);
}

static void an_interface_that_goes_down_is_left_and_used_again(void **state) {
    assert_job_outlives(6, take_down, bring_up);
}

/* The data arrives, so the receiver has no reason to suspect the link. */
static void send_without_acknowledgements(struct rank *self) {
    static char message[3 * 64 * 1024];
    for (int left = 20; left >= 0; left--) {
        if (!self->rank && !left)
            configure_network("nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; };"
                              "add rule inet cut in iifname " VICTIM " drop'");
        memset(message, self->rank ? 0 : left + 1, sizeof message);
        assert_ok(self->rank ? ncclRecv(message, sizeof message, ncclInt8, 0, self->comm, NULL)
                             : ncclSend(message, sizeof message, ncclInt8, 1, self->comm, NULL));
        for (size_t i = 0; i < sizeof message; i++)
            assert_int_equal(message[i], left + 1);
        meet(self);
    }
    await_failover_warning(self);
}

static void a_sender_leaves_a_link_that_loses_only_its_last_acknowledgement(void **state) {
    join_hosts();
    assert_warned_once_of_failover(run_ranks(2, send_without_acknowledgements, .before = enter_host));
    network_pair_destroy(&pair);
}

static void use_ofi(const char *provider) {
    if (access(built_path("lib/tutti/librccl-net-ofi.so"), F_OK) != 0)
        skip();
    use_network("ofi", "OFI");
    setenv("FI_PROVIDER", provider, 1);
    setenv("TUTTI_HOST_TIMEOUT", "24", 1); /* opening many endpoints on few cores takes seconds */
}

static void ofi_leaves_a_link_that_goes_silent_in_mid_call_and_uses_it_again(void **state) {
    use_ofi("tcp");
    assert_job_outlives(2, drop_in_mid_call, stop_dropping);
}

static void ofi_leaves_an_interface_that_goes_down_and_uses_it_again(void **state) {
    use_ofi("tcp");
    assert_job_outlives(6, take_down, bring_up);
}

/* Each probe of a dead link leaves such an attempt behind, since the ABI cannot cancel it. */
static void abandon_an_attempt(void *argument) {
    struct socket_link dead = {0};
    assert_true(isolate_network());
    assert_int_equal(init_socket_plugin(&dead.context), ncclSuccess);
    socket_link_listen(&dead);
    drop_on_loopback("meta l4proto tcp");
    char other[NCCL_NET_HANDLE_MAXSIZE];
    void *listener;
    assert_int_equal(socket_plugin->listen(dead.context, 0, other, &listener), ncclSuccess);
    assert_int_equal(socket_plugin->connect(dead.context, 0, other, &dead.sender, NULL), ncclSuccess);
    assert_int_equal(socket_plugin->connect(dead.context, 0, dead.handle, &dead.sender, NULL), ncclSuccess);
    for (int descriptors = count_descriptors(); count_descriptors() == descriptors; usleep(100 * 1000))
        assert_int_equal(socket_plugin->connect(dead.context, 0, dead.handle, &dead.sender, NULL), ncclSuccess);
    pass_packets(NULL);
    socket_link_connect(&dead);
    socket_plugin->closeListen(listener);
    socket_link_close(&dead);
}

static void an_abandoned_attempt_to_connect_gives_its_socket_back(void **state) {
    require_packet_filter();
    run_child(abandon_an_attempt, NULL);
}

/* The packet that carries the ticket is dropped, so the attempt is not done when its listener hangs up. */
static void abandon_an_attempt_that_has_sent_its_ticket(void *argument) {
    struct socket_link abandoned = {0};
    assert_true(isolate_network());
    assert_int_equal(init_socket_plugin(&abandoned.context), ncclSuccess);
    struct socket_link polled = {.context = abandoned.context};
    socket_link_listen(&abandoned);
    socket_link_listen(&polled);
    drop_on_loopback("tcp flags psh");
    while (!*run_shell("ss -Htn state established | awk '$2 > 0'").out)
        assert_int_equal(socket_plugin->connect(abandoned.context, 0, abandoned.handle, &abandoned.sender, NULL),
                         ncclSuccess);
    assert_null(abandoned.sender);
    socket_plugin->closeListen(abandoned.listener);
    pass_packets(NULL);
    while (*run_shell("ss -Htn state established").out)
        usleep(10 * 1000);
    drop_on_loopback("meta l4proto tcp");
    assert_int_equal(socket_plugin->connect(polled.context, 0, polled.handle, &polled.sender, NULL), ncclSuccess);
    for (int descriptors = count_descriptors(); count_descriptors() == descriptors; usleep(100 * 1000))
        assert_int_equal(socket_plugin->connect(polled.context, 0, polled.handle, &polled.sender, NULL), ncclSuccess);
    socket_link_close(&polled);
}

static void an_abandoned_attempt_whose_connection_was_reset_gives_its_socket_back(void **state) {
    require_packet_filter();
    run_child(abandon_an_attempt_that_has_sent_its_ticket, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(a_link_that_goes_silent_in_mid_call_is_left_and_used_again),
                                       TEST(an_interface_that_goes_down_is_left_and_used_again),
                                       TEST(a_sender_leaves_a_link_that_loses_only_its_last_acknowledgement),
                                       TEST(ofi_leaves_a_link_that_goes_silent_in_mid_call_and_uses_it_again),
                                       TEST(ofi_leaves_an_interface_that_goes_down_and_uses_it_again),
                                       TEST(an_abandoned_attempt_to_connect_gives_its_socket_back),
                                       TEST(an_abandoned_attempt_whose_connection_was_reset_gives_its_socket_back)};
    return RUN_TESTS(tests, argc, argv);
}
