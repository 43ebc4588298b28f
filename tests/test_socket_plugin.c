/* The socket plugin on its own: the ABI's promises, stray callers, and the choice of an interface. */
#include "tests/support/forked.h"
#include "tests/support/harness.h"
#include "tests/support/isolation.h"
#include "tests/support/socket_link.h"

#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void pass_messages(void) {
    enum { LARGE = 9 << 20, COUNT = 5 };
    static const size_t sizes[COUNT] = {1, 0, LARGE, 8193, 7};
    char *sent = malloc(LARGE + COUNT), *received = malloc(LARGE);
    void *sends[COUNT];
    struct socket_link link = socket_link_open();
    for (size_t i = 0; i < LARGE + COUNT; i++)
        sent[i] = (char)(i % 251);
    for (int i = 0; i < COUNT; i++)
        sends[i] = socket_link_send(&link, sent + i, sizes[i]);
    for (int i = 0; i < COUNT; i++) {
        void *receive = socket_link_receive(&link, received, LARGE);
        int size = -1;
        for (int sent_all = 0, arrived = 0; !sent_all || !arrived;) {
            assert_true(sent_all || socket_plugin->test(sends[i], &sent_all, NULL) == ncclSuccess);
            assert_true(arrived || socket_plugin->test(receive, &arrived, &size) == ncclSuccess);
        }
        assert_int_equal(size, sizes[i]);
        assert_true(memcmp(received, sent + i, sizes[i]) == 0);
    }
    socket_link_close(&link);
    free(sent);
    free(received);
}

static void messages_arrive_in_order_with_their_sizes(void **state) {
    int descriptors = count_descriptors();
    pass_messages();
    assert_contains(socket_plugin_log, "lo (127.0.0.1");
    assert_int_equal(count_descriptors(), descriptors);
}

/* The padding before and after the data depends on its size, and on its place in a page. */
static void a_message_from_any_address_arrives_alone_and_whole(void **state) {
    enum { PAGE = 4096, LONGEST = 3 * PAGE };
    static char sent[PAGE + LONGEST], received[LONGEST + 1];
    struct socket_link link = socket_link_open();
    for (size_t i = 0; i < sizeof sent; i++)
        sent[i] = (char)(i % 251 + 1);
    for (size_t offset = 0; offset < PAGE; offset++) {
        const size_t length = PAGE - 40 + offset * 2 + offset / 7 % 2;
        int size = -1;
        memset(received, 0, sizeof received);
        void *send = socket_link_send(&link, sent + offset, length);
        assert_int_equal(wait_for_request(socket_link_receive(&link, received, LONGEST), &size), ncclSuccess);
        assert_int_equal(wait_for_request(send, NULL), ncclSuccess);
        assert_true((size_t)size == length && memcmp(received, sent + offset, length) == 0 && !received[length]);
    }
    socket_link_close(&link);
}

static void pass_messages_over_ipv6(void *argument) {
    assert_true(isolate_network());
    setenv("NCCL_SOCKET_FAMILY", "AF_INET6", 1);
    pass_messages();
    assert_contains(socket_plugin_log, "::1");
}

static void ipv6_works_too(void **state) {
    if (!isolation_available())
        skip();
    run_child(pass_messages_over_ipv6, NULL);
}

static void a_full_queue_says_not_yet_and_requests_may_be_tested_in_any_order(void **state) {
    struct socket_link link = socket_link_open();
    void *receives[NCCL_NET_MAX_REQUESTS];
    int values[NCCL_NET_MAX_REQUESTS];
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS; i++) {
        receives[i] = socket_link_receive(&link, &values[i], sizeof *values);
        assert_int_equal(wait_for_request(socket_link_send(&link, &i, sizeof i), NULL), ncclSuccess);
    }
    assert_null(socket_link_receive(&link, values, sizeof *values));
    for (int i = NCCL_NET_MAX_REQUESTS - 1; i >= 0; i--) {
        assert_int_equal(wait_for_request(receives[i], NULL), ncclSuccess);
        assert_int_equal(values[i], i);
    }
    socket_link_close(&link);
}

static void a_message_that_does_not_fit_is_an_error(void **state) {
    struct socket_link link = socket_link_open();
    char buffer[8] = "";
    assert_int_equal(wait_for_request(socket_link_send(&link, "too long", 8), NULL), ncclSuccess);
    assert_int_equal(wait_for_request(socket_link_receive(&link, buffer, 4), NULL), ncclInvalidUsage);
    assert_contains(socket_plugin_log, "a message of 8 bytes");
    assert_string_equal(buffer, "");
    socket_link_close(&link);
}

static void a_send_is_not_done_while_a_slow_receiver_holds_it_up(void **state) {
    enum { SIZE = 1 << 20 };
    static char buffer[SIZE];
    struct socket_link link = socket_link_open();
    void *send = socket_link_send(&link, buffer, SIZE);
    for (int i = 0, done = 0; i < 100; i++, usleep(100)) {
        assert_int_equal(socket_plugin->test(send, &done, NULL), ncclSuccess);
        assert_false(done);
    }
    socket_plugin->closeRecv(link.receiver);
    link.receiver = NULL;
    assert_int_equal(wait_for_request(send, NULL), ncclRemoteError);
    socket_link_close(&link);
}

static void pass_messages_under(void *algorithm) {
    assert_true(isolate_network());
    configure_network(format_text("ip route replace local 127.0.0.1 dev lo table local congctl %s", (char *)algorithm));
    struct socket_link link = socket_link_open();
    assert_int_equal(wait_for_request(socket_link_send(&link, "x", 1), NULL), ncclSuccess);
    fputs(run_shell("ss -Hti state established").out, stderr);
    socket_link_close(&link);
}

static void only_bbr_gives_way_and_only_on_a_short_path(void **state) {
    if (!isolation_available())
        skip();
    setenv("TUTTI_SOCKET_RENO_US", "1000000", 1);
    assert_lacks(run_child(pass_messages_under, "cubic"), " reno ");
    if (!strstr(read_file("/proc/sys/net/ipv4/tcp_available_congestion_control"), "bbr"))
        return;
    assert_contains(run_child(pass_messages_under, "bbr"), " reno ");
    setenv("TUTTI_SOCKET_RENO_US", "0", 1);
    assert_lacks(run_child(pass_messages_under, "bbr"), " reno ");
}

static void a_closed_peer_is_an_error_and_no_signal(void **state) {
    struct socket_link link = socket_link_open();
    char byte = 0;
    ncclResult_t result = socket_plugin->closeRecv(link.receiver);
    link.receiver = NULL;
    while (!result)
        result = wait_for_request(socket_link_send(&link, &byte, 1), NULL);
    assert_int_equal(result, ncclRemoteError);
    socket_link_close(&link);

    link = socket_link_open();
    socket_plugin->closeSend(link.sender);
    link.sender = NULL;
    assert_int_equal(wait_for_request(socket_link_receive(&link, &byte, 1), NULL), ncclRemoteError);
    assert_contains(socket_plugin_log, "the peer closed the connection");
    socket_link_close(&link);
}

static void send_over_a_cut_link(void *has_two_devices) {
    char byte = 0;
    if (has_two_devices)
        enter_host_with_two_devices();
    else
        assert_true(isolate_network());
    struct socket_link link = socket_link_open();
    drop_on_loopback("");
    void *send = socket_link_send(&link, "x", 1);
    assert_int_equal(is_done_within(send, 200), !has_two_devices);
    pass_packets(NULL);
    assert_true(!has_two_devices || wait_for_request(send, NULL) == ncclSuccess);
    assert_int_equal(wait_for_request(socket_link_receive(&link, &byte, 1), NULL), ncclSuccess);
    assert_int_equal(byte, 'x');
    socket_link_close(&link);
}

static void only_with_several_devices_a_send_waits_for_its_acknowledgement(void **state) {
    require_packet_filter();
    run_child(send_over_a_cut_link, NULL);
    run_child(send_over_a_cut_link, "two");
}

static void read_after_cut_and_close(void *cuts) {
    enum { COUNT = 8, SIZE = 3000 };
    char sent[COUNT + SIZE], received[SIZE];
    void *sends[COUNT];
    enter_host_with_two_devices();
    pass_messages();
    struct socket_link link = socket_link_open();
    for (size_t i = 0; i < sizeof sent; i++)
        sent[i] = (char)(i % 251);
    for (int i = 0; i < COUNT; i++)
        sends[i] = socket_link_send(&link, sent + i, SIZE);
    for (int i = 0; i < COUNT; i++)
        assert_int_equal(wait_for_request(sends[i], NULL), ncclSuccess);
    if (cuts)
        drop_on_loopback("");
    socket_plugin->closeSend(link.sender);
    link.sender = NULL;
    for (int i = 0; i < COUNT; i++) {
        assert_int_equal(wait_for_request(socket_link_receive(&link, received, SIZE), NULL), ncclSuccess);
        assert_memory_equal(received, sent + i, SIZE);
    }
    socket_link_close(&link);
}

static void acknowledged_bytes_outlive_the_link_and_the_sender(void **state) {
    require_packet_filter();
    run_child(read_after_cut_and_close, NULL);
    run_child(read_after_cut_and_close, "cut");
}

/* The acknowledgement that the read sends is lost, so the close must carry another. */
static void receive_and_close(void *argument) {
    char byte = 0;
    enter_host_with_two_devices();
    struct socket_link link = socket_link_open();
    drop_on_loopback(format_text("tcp sport %d tcp flags == ack", socket_link_port(&link)));
    void *send = socket_link_send(&link, "x", 1);
    assert_int_equal(wait_for_request(socket_link_receive(&link, &byte, 1), NULL), ncclSuccess);
    socket_plugin->closeRecv(link.receiver);
    link.receiver = NULL;
    assert_int_equal(wait_for_request(send, NULL), ncclSuccess);
    pass_packets(NULL);
    assert_int_equal(wait_for_request(socket_link_send(&link, "y", 1), NULL), ncclRemoteError);
    socket_link_close(&link);
    for (int i = 0; i < 4; i++)
        pass_messages();
    assert_string_equal(run_shell("ss -Htan").out, "");
}

static void a_receiver_that_closes_still_acknowledges_and_leaves_no_port_taken(void **state) {
    require_packet_filter();
    run_child(receive_and_close, NULL);
}

/* Calls the newest listener of this process, which has the highest descriptor. */
static int call_own_listener(const char *words, size_t size) {
    struct sockaddr_in address = {0};
    for (int fd = 0; fd < 256; fd++) {
        int listens = 0;
        if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) == 0 && listens)
            getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    }
    assert_int_equal(ntohl(address.sin_addr.s_addr), INADDR_LOOPBACK);
    int stray = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(stray, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(write(stray, words, size), size);
    return stray;
}

static void stray_callers_are_passed_over(void **state) {
    struct socket_link link = {0};
    char byte = 0;
    assert_int_equal(init_socket_plugin(&link.context), ncclSuccess);
    socket_link_listen(&link);
    close(call_own_listener("", 0));
    const int strays[] = {call_own_listener("", 0), call_own_listener("GET", 3),
                          call_own_listener("sixteen bytes or more of junk", 29)};
    socket_link_connect(&link);
    socket_link_accept(&link);
    assert_int_equal(wait_for_request(socket_link_send(&link, "x", 1), NULL), ncclSuccess);
    assert_int_equal(wait_for_request(socket_link_receive(&link, &byte, 1), NULL), ncclSuccess);
    assert_int_equal(byte, 'x');
    for (size_t i = 0; i < sizeof strays / sizeof *strays; i++)
        close(strays[i]);
    socket_link_close(&link);
}

static const char *devices_with(const char *filter) {
    void *context;
    int count = 0;
    char *names = "";
    setenv("NCCL_SOCKET_IFNAME", filter, 1);
    assert_int_equal(init_socket_plugin(&context), ncclSuccess);
    assert_int_equal(socket_plugin->devices(&count), ncclSuccess);
    for (int device = 0; device < count; device++) {
        ncclNetProperties_v12_t properties;
        assert_int_equal(socket_plugin->getProperties(device, &properties), ncclSuccess);
        names = format_text("%s%s ", names, properties.name);
    }
    socket_plugin->finalize(context);
    return names;
}

static void choose_among_interfaces(void *argument) {
    assert_true(isolate_network());
    assert_string_equal(devices_with(""), "lo ");
    configure_network("ip link add docker0 type veth peer name veth0 && "
                      "ip link add eth1 type veth peer name eth10 && n=1 && for name in docker0 veth0 eth1 eth10; "
                      "do ip address add 10.0.$n.1/24 dev $name && ip link set $name up && n=$((n + 1)) || exit; done; "
                      "while ip link show | grep -q 'NO-CARRIER\\|state DOWN'; do sleep 0.05; done");
    assert_string_equal(devices_with(""), "eth10 eth1 ");
    assert_string_equal(devices_with("^docker0"), "eth10 eth1 ");
    assert_string_equal(devices_with("=eth1"), "eth1 ");
    assert_string_equal(devices_with("^=eth1,eth10,veth0"), "docker0 ");
    assert_string_equal(devices_with("lo,dock"), "lo docker0 ");
    setenv("NCCL_SOCKET_IFNAME", "nosuch", 1);
    assert_int_equal(init_socket_plugin(&(void *){NULL}), ncclInvalidUsage);
    assert_contains(socket_plugin_log, "NCCL_SOCKET_IFNAME=nosuch");
    assert_contains(socket_plugin_log, "eth1 (10.0.3.1");
}

static void real_interfaces_come_before_virtual_ones_and_a_typo_lists_them(void **state) {
    if (!isolation_available())
        skip();
    run_child(choose_among_interfaces, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(messages_arrive_in_order_with_their_sizes),
        TEST(a_message_from_any_address_arrives_alone_and_whole),
        TEST(ipv6_works_too),
        TEST(a_full_queue_says_not_yet_and_requests_may_be_tested_in_any_order),
        TEST(a_message_that_does_not_fit_is_an_error),
        TEST(a_send_is_not_done_while_a_slow_receiver_holds_it_up),
        TEST(only_bbr_gives_way_and_only_on_a_short_path),
        TEST(a_closed_peer_is_an_error_and_no_signal),
        TEST(only_with_several_devices_a_send_waits_for_its_acknowledgement),
        TEST(acknowledged_bytes_outlive_the_link_and_the_sender),
        TEST(a_receiver_that_closes_still_acknowledges_and_leaves_no_port_taken),
        TEST(stray_callers_are_passed_over),
        TEST(real_interfaces_come_before_virtual_ones_and_a_typo_lists_them),
    };
    return RUN_TESTS(tests, argc, argv);
}
