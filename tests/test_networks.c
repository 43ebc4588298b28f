/* Choosing a network plugin, keeping to its rules, and crossing real network namespaces. */
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"
#include "tests/support/network_trials.h"
#include "tests/support/trial.h"

#include <stdlib.h>
#include <string.h>

#define STRICT built_path("tests/librccl-net-strict.so")
#define SOCKET built_path("lib/tutti/librccl-net-socket.so")

static void work(struct rank *self) {
    assert_comm_works(self->comm);
}

static const char *log_with_plugin(const char *list) {
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    if (list)
        setenv("NCCL_NET_PLUGIN", list, 1);
    return run_ranks(2, work);
}

static void sockets_are_built_in(void **state) {
    const char *log = log_with_plugin(NULL);
    assert_contains(log, "uses the network Socket (built in)");
    assert_lacks(log, "WARN");
    assert_contains(log_with_plugin(format_text("none,%s", STRICT)), "uses the network Socket (built in)");
}

static void a_plugin_is_named_by_suffix_file_or_path(void **state) {
    const char *const names[] = {"socket", "librccl-net-socket.so", SOCKET};
    for (size_t i = 0; i < TUTTI_LENGTH(names); i++) {
        const char *log = log_with_plugin(names[i]);
        assert_contains(log, "/lib/tutti/librccl-net-socket.so) and the");
        assert_lacks(log, "WARN");
    }
}

static void the_dynamic_linkers_search_finds_both_families_and_the_default(void **state) {
    const char *command = "cd && ln -sf '%s' %s && LD_LIBRARY_PATH=$HOME NCCL_DEBUG=INFO NCCL_NET_PLUGIN=%s '%s'";
    const char *program = built_path("examples/all_reduce");
    struct outcome named = run_shell(command, STRICT, "libnccl-net-vendor.so", "vendor", program);
    assert_succeeded(named);
    assert_contains(named.err, "uses the network Strict");
    assert_contains(run_shell(command, STRICT, "librccl-net.so", "", program).err, "uses the network Strict");
}

static void a_vendors_file_is_preferred_to_tuttis_own_that_comes_first_on_the_path(void **state) {
    const char *command = "cd && ln -sf '%s' librccl-net-socket.so && LD_LIBRARY_PATH='%s':$HOME NCCL_DEBUG=INFO "
                          "NCCL_NET_PLUGIN=socket %s '%s'";
    const char *own = built_path("lib/tutti"), *program = built_path("examples/all_reduce");
    assert_contains(run_shell(command, STRICT, own, "", program).err, "uses the network Strict");
    assert_contains(run_shell(command, STRICT, own, "STRICT_HAS_NO_HARDWARE=1", program).err,
                    format_text("uses the network Socket (%s)", SOCKET));
}

static const char *compile_plugin(const char *name, const char *source, const char *flags) {
    write_file(scratch_path("plugin.c"), source);
    assert_succeeded(run_shell("cd && cc -shared -fPIC plugin.c -o %s %s", name, flags));
    return scratch_path(name);
}

static void assert_warns_and_falls_back(const char *item, const char *reason) {
    const char *log = log_with_plugin(item);
    assert_contains(log, format_text("WARN: the network plugin %s is not used: ", item));
    assert_contains(log, reason);
    assert_contains(log, "uses the network Socket (built in)");
}

static void a_named_plugin_that_does_not_load_gets_a_warning_with_the_reason(void **state) {
    assert_warns_and_falls_back("nosuch", "no such file: librccl-net-nosuch.so: cannot open shared object file");
    compile_plugin("libgone.so", "int gone;", "");
    const char *needy = compile_plugin("needy.so", "extern int gone; int *use = &gone;", "-L. -lgone");
    assert_warns_and_falls_back(needy, "was found but does not load: libgone.so: cannot open");
    assert_warns_and_falls_back(scratch_path("libgone.so"), "exports none of ncclNetPlugin_v6 to _v12\n");
    assert_warns_and_falls_back(compile_plugin("old.so", "int ncclNetPlugin_v4;", ""), "; it has version 4");
    assert_warns_and_falls_back(compile_plugin("hollow.so", "void *ncclNetPlugin_v12[32];", ""), "the member `name`");
    assert_warns_and_falls_back(scratch_path("plugin.c"), "was found but does not load");
    assert_warns_and_falls_back("STATIC_PLUGIN", "the program exports none");
    setenv("STRICT_HAS_NO_HARDWARE", "1", 1);
    assert_warns_and_falls_back(STRICT, "is not used: the card is missing");
    unsetenv("STRICT_HAS_NO_HARDWARE");
}

/* Each is a value with which NCCL runs. The plugin is a file, so it reads the environment for itself. */
static void socket_settings_as_people_type_them_work(void **state) {
    static const char *const cases[][3] = {
        {"NCCL_SOCKET_IFNAME", "\"=lo\"\r", NULL},
        {"NCCL_SOCKET_IFNAME", "lo:1", "NCCL_SOCKET_IFNAME=lo:1 matches no interface, and counts as lo"},
        {"NCCL_SOCKET_IFNAME", "0", "NCCL_SOCKET_IFNAME=0 matches no interface, and is ignored"},
        {"NCCL_SOCKET_IFNAME", "=,", "is ignored"},
        {"NCCL_SOCKET_FAMILY", "IPv4", "NCCL_SOCKET_FAMILY=IPv4 (environment) is ignored"},
        {"NCCL_SOCKET_RETRY_CNT", "-1", "NCCL_SOCKET_RETRY_CNT=-1 (environment) is not a plain number"},
        {"NCCL_SOCKET_FAMILY", "AF_INET6", NULL},
        {"NCCL_COMM_ID", "127.0.0.1:29500/", "(NCCL_COMM_ID) counts as 29500"},
    };
    if (!isolation_available())
        skip();
    struct network_pair pair = network_pair_create();
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        struct outcome job =
            run_shell("%s env NCCL_NET_PLUGIN=socket NCCL_DEBUG=INFO NCCL_SHM_DISABLE=1 NCCL_COMM_ID=127.0.0.1:29500 "
                      "'%s=%s' '%s' run -n 2 -- env -u TUTTI_UNIQUE_ID '%s'",
                      network_pair_prefix(&pair, 0), cases[i][0], cases[i][1], built_path("bin/tutti"),
                      built_path("examples/all_reduce"));
        assert_succeeded(job);
        assert_contains(job.err, "librccl-net-socket.so)");
        check_contains(job.err, cases[i][2] ? cases[i][2] : "WARN", cases[i][2] != NULL, __FILE__, __LINE__);
    }
    network_pair_destroy(&pair);
}

static void the_first_of_a_list_that_works_is_taken(void **state) {
    assert_contains(log_with_plugin(format_text("nosuch, %s ,socket", STRICT)), "uses the network Strict");
}

static void ask_for_a_missing_network(struct rank *self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.netName = "Pigeon";
    assert_error(ncclCommInitRankConfig(&self->comm, 1, self->id, 0, &config), ncclInvalidUsage,
                 "netName asks for the network Pigeon");
    setenv("NCCL_NET", "IB", 1);
    setenv("NCCL_NET_PLUGIN", "nosuch", 1);
    assert_error(ncclCommInitRankConfig(&self->comm, 1, self->id, 0, &config), ncclInvalidUsage,
                 "NCCL_NET asks for the network IB");
    assert_contains(ncclGetLastError(NULL), "[nosuch: no such file");
    assert_contains(ncclGetLastError(NULL), "its name is Socket]");
}

static void nccl_net_allows_one_network_and_no_fallback(void **state) {
    run_ranks(1, ask_for_a_missing_network, .joins_by_itself = true);
    setenv("NCCL_NET", "socket", 1);
    assert_contains(log_with_plugin(STRICT), "uses the network Socket (built in)");
    setenv("NCCL_NET", "STRICT", 1);
    assert_contains(log_with_plugin(format_text("socket,%s", STRICT)), "uses the network Strict");
}

static void init_with_different_networks(struct rank *self) {
    if (self->rank)
        setenv("NCCL_NET_PLUGIN", STRICT, 1);
    assert_error(ncclCommInitRank(&self->comm, 2, self->id, self->rank), ncclInvalidUsage,
                 "uses the network Socket, but rank 1");
    meet(self);
}

static void ranks_on_different_networks_fail_at_init(void **state) {
    run_ranks(2, init_with_different_networks, .joins_by_itself = true);
}

static void a_plugin_may_be_linked_into_the_program(void **state) {
    assert_succeeded(run_shell("cc " SANITIZER_FLAG
                               " -I. -Iinclude docs/examples/all_reduce.c tests/fixtures/plugin_strict.c '%s' -lm -ldl "
                               "-pthread -o \"$HOME/program\"",
                               built_path("lib/libtutti.a")));
    struct outcome outcome =
        run_shell("NCCL_DEBUG=INFO NCCL_SHM_DISABLE=1 NCCL_NET_PLUGIN=STATIC_PLUGIN '%s' run -n 2 -- \"$HOME/program\"",
                  built_path("bin/tutti"));
    assert_succeeded(outcome);
    assert_contains(outcome.err, "uses the network Strict (the program)");
    assert_contains(outcome.err, "finalize after some messages");
}

static void make_two_communicators_in_turn(struct rank *self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.trafficClass = 5;
    run_random_trials(self->comm, 60, 1 << 20);
    assert_ok(ncclCommDestroy(self->comm));
    assert_ok(ncclCommInitRankConfig(&self->comm, self->nranks, share_new_id(self, 0), self->rank, &config));
    assert_comm_works(self->comm);
}

static void a_strict_plugin_is_obeyed_and_gets_its_settings(void **state) {
    write_file(scratch_path(".rccl.conf"),
               format_text("NCCL_NET_PLUGIN=%s\nSTRICT_GREETING=hello\nNCCL_SHM_DISABLE=1\nNCCL_DEBUG=INFO\n", STRICT));
    const char *log = run_ranks(3, make_two_communicators_in_turn);
    assert_contains(log, "init with traffic class -1 and greeting hello");
    assert_contains(log, "init with traffic class 5 and greeting hello");
    assert_contains(log, "finalize after some messages, none of them direct");
    assert_lacks(log, "after no messages");
    assert_lacks(log, "some of them direct");
}

static void broadcast_registered_memory(struct rank *self) {
    enum { BYTES = 3 << 20 };
    char *buffer = malloc(BYTES);
    void *handle;
    ncclWindow_t window;
    assert_ok(ncclCommRegister(self->comm, buffer, BYTES, &handle));
    for (char turn = 1; turn <= 3; turn++) {
        memset(buffer, self->rank ? 0 : turn, BYTES);
        assert_ok(ncclBcast(buffer + 1, BYTES - 1, ncclInt8, 0, self->comm, NULL));
        assert_true(buffer[1] == turn && memcmp(buffer + 1, buffer + 2, BYTES - 2) == 0);
        if (turn == 1)
            assert_ok(ncclCommDeregister(self->comm, handle));
        else if (turn == 2)
            assert_ok(ncclCommWindowRegister(self->comm, buffer, BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
    }
    if (self->rank)
        assert_ok(ncclCommWindowDeregister(self->comm, window));
    assert_ok(ncclCommDestroy(self->comm));
    self->comm = NULL;
    free(buffer);
}

static void registered_buffers_go_to_the_plugin_with_no_copy(void **state) {
    log_with_plugin(STRICT);
    const char *log = run_ranks(2, broadcast_registered_memory);
    assert_contains(log, "some of them direct");
    assert_lacks(log, "none of them direct");
}

static void the_matrix_passes_over_the_loaded_socket_plugin(void **state) {
    use_network("socket", "Socket");
    assert_matrix_passes(3 << 20);
    run_ranks(2, send_from_remapped_memory);
    run_ranks(2, lose_a_peer);
}

static void be_a_host(struct rank *self) {
    setenv("NCCL_HOSTID", self->rank ? "b" : "a", 1);
}

static void work_twice(struct rank *self) {
    ncclComm_t second;
    assert_comm_works(self->comm);
    assert_ok(ncclCommSplit(self->comm, 0, 0, &second, NULL));
    assert_comm_works(second);
    assert_ok(ncclCommDestroy(second));
}

/* With that setting, if any, each of two hosts gives this warning and no other; or with null, none. */
static void assert_hosts_warn(const char *name, const char *value, const char *warning) {
    if (name)
        setenv(name, value, 1);
    const char *log = run_ranks(2, work_twice, .before = be_a_host);
    assert_contains(log, warning ? warning : "");
    assert_int_equal(count_occurrences(log, "WARN"), warning ? 2 : 0);
    if (name)
        unsetenv(name);
}

/* A folder stands in for a card, which the plugin ib does not see. */
static void have_a_card_that_is_not_used(void *argument) {
    assert_true(isolate_network() && isolate_folder("/sys/class", NULL));
    assert_hosts_warn(NULL, NULL, NULL);
    assert_succeeded(run_shell("cd && ln -s '%s' librccl-net.so", STRICT));
    struct outcome broken = run_with_tutti("LD_LIBRARY_PATH=$HOME STRICT_HAS_NO_HARDWARE=1 tutti run -n 2 -- sh -c "
                                           "'NCCL_HOSTID=$TUTTI_RANK exec \"$0\"' '%s'",
                                           built_path("examples/all_reduce"));
    assert_contains(broken.err,
                    "over TCP, although a network plugin is installed: [librccl-net.so: the card is missing]");
    assert_succeeded(run_shell("mkdir -p /sys/class/infiniband/card0"));
    assert_string_equal(run_ranks(2, work), "");
    assert_hosts_warn(NULL, NULL, "over TCP, although this host has RDMA devices: ");
    assert_hosts_warn("NCCL_NET_PLUGIN", "none", "this host has RDMA devices: [ib: ");
    setenv("NCCL_NET_PLUGIN", "nosuch", 1);
    assert_contains(run_ranks(2, work, .before = be_a_host),
                    "although this host has RDMA devices: [nosuch: no such file");
    assert_hosts_warn("NCCL_NET_PLUGIN", "socket", NULL);
    assert_hosts_warn("NCCL_NET", "Socket", NULL);
    assert_hosts_warn("NCCL_IB_DISABLE", "1", NULL);
    if (!SANITIZED && !run_shell("test -e '%s'", built_path("lib/tutti/librccl-net-ofi.so")).status)
        assert_hosts_warn("NCCL_NET_PLUGIN", "ofi", "the best provider that libfabric offers is ");
}

static void tcp_in_place_of_a_faster_network_gets_one_warning_unless_it_was_asked_for(void **state) {
    if (!isolation_available())
        skip();
    run_child(have_a_card_that_is_not_used, NULL);
}

static void set_one_host_id(struct rank *self) {
    if (self->rank)
        be_a_host(self);
}

static void ranks_of_one_host_that_may_not_share_memory_say_so(void **state) {
    setenv("NCCL_NET", "Socket", 1);
    const char *log = run_ranks(2, work_twice, .before = set_one_host_id);
    assert_int_equal(count_occurrences(log, "use the network in place of shared memory"), 1);
}

static void enter_a_side(struct rank *self) {
    assert_true(network_pair_enter(self->argument, self->rank / 2));
}

static void try_calls(struct rank *self) {
    run_random_trials(self->comm, 60, 1 << 20);
}

static void results_are_the_same_across_namespaces(void **state) {
    if (!isolation_available())
        skip();
    struct network_pair pair = network_pair_create();
    unsetenv("NCCL_SOCKET_IFNAME");
    setenv("NCCL_NET_PLUGIN", "socket", 1);
    setenv("NCCL_DEBUG", "INFO", 1);
    for (int ipv6 = 0; ipv6 < 2; ipv6++) {
        setenv("NCCL_SOCKET_FAMILY", ipv6 ? "AF_INET6" : "AF_INET", 1);
        const char *log = run_ranks(4, try_calls, .before = enter_a_side, .argument = &pair);
        assert_contains(log, ipv6 ? PAIR_IPV6(1) : PAIR_IPV4(1));
        assert_contains(log, "librccl-net-socket.so)");
        assert_contains(log, "rank 3 receives from rank 0 through Socket");
        assert_contains(log, "rank 3 receives from rank 2 through shared memory");
        assert_lacks(log, "WARN");
    }
    network_pair_destroy(&pair);
}

static void enter_a_side_and_meet_at_fe80(struct rank *self) {
    enter_a_side(self);
    setenv("NCCL_COMM_ID", self->rank / 2 ? "[fe80::1%west]:29500" : "[fe80::1%east]:29500", 1);
}

static void name_no_interface(void *argument) {
    ncclUniqueId id;
    setenv("NCCL_COMM_ID", "[fe80::1]:29500", 1);
    assert_error(ncclGetUniqueId(&id), ncclInvalidArgument, "a link-local address needs its interface");
}

/* The ends differ in name and index, and each side has a second link that leads nowhere. */
static void link_local_addresses_serve_where_a_setting_points_to_them(void **state) {
    if (!isolation_available())
        skip();
    struct network_pair pair = network_pair_create();
    for (int side = 0; side < 2; side++)
        configure_network(format_text("%s sh -ec 'ip link set eth0 down; ip address flush dev eth0; "
                                      "ip link set eth0 name %s addrgenmode none; "
                                      "ip link add other index 20 type veth peer name end index 21; "
                                      "for name in $0 other; do ip address add fe80::%d/64 dev $name nodad; done; "
                                      "for name in other end $0; do ip link set $name up; done' %s",
                                      network_pair_prefix(&pair, side), side ? "west" : "east", side + 1,
                                      side ? "west" : "east"));
    for (int side = 0; side < 2; side++)
        configure_network(format_text("until %s ip address show dev %s -tentative | grep -A2 'state UP' | "
                                      "grep -q fe80; do sleep .01; done",
                                      network_pair_prefix(&pair, side), side ? "west" : "east"));
    setenv("NCCL_DEBUG", "INFO", 1);
    const char *const plugins[] = {"socket", "none"};
    for (int i = 0; i < 4; i++) {
        setenv("NCCL_NET_PLUGIN", plugins[i % 2], 1);
        setenv("NCCL_SOCKET_IFNAME", "east,west,other", 1);
        if (i / 2)
            unsetenv("NCCL_SOCKET_IFNAME");
        const char *log =
            run_ranks(4, try_calls, .before = i / 2 ? enter_a_side_and_meet_at_fe80 : enter_a_side, .argument = &pair);
        assert_contains(log, "fe80::2");
        assert_contains(log, "rank 3 receives from rank 0 through Socket");
        assert_lacks(log, "WARN");
    }
    network_pair_destroy(&pair);
    run_child(name_no_interface, NULL);
}

static void the_demos_program_runs_across_namespaces(void **state) {
    if (!isolation_available())
        skip();
    struct network_pair pair = network_pair_create();
    const char *program = built_path("examples/all_reduce");
    struct outcome local = run_shell("'%s' run -n 4 -- '%s' | sort", built_path("bin/tutti"), program);
    char *script = format_text("unset NCCL_SOCKET_IFNAME; export NCCL_COMM_ID=%s:29500 TUTTI_NRANKS=4 "
                               "NCCL_NET_PLUGIN=socket NCCL_DEBUG=INFO; {",
                               PAIR_IPV4(0));
    for (int rank = 0; rank < 4; rank++)
        script = format_text("%s TUTTI_RANK=%d %s '%s' &", script, rank, network_pair_prefix(&pair, rank % 2), program);
    struct outcome apart = run_shell("%s wait; } | sort", script);
    assert_contains(local.out, "rank 3 of 4: summed 1048576 floats, 0 wrong");
    assert_string_equal(apart.out, local.out);
    assert_contains(apart.err, "librccl-net-socket.so)");
    assert_contains(apart.err, "rank 1 receives from rank 0 through Socket");
    network_pair_destroy(&pair);
}

/* The rank that works in place cannot take pieces where they belong, and the other does not know that. */
static void exchange_long_pieces(struct rank *self) {
    static const size_t counts[] = {(256 << 10) + 1, 1 << 20, (3 << 20) + 5};
    for (size_t i = 0; i < 2 * TUTTI_LENGTH(counts); i++)
        run_trial(
            &(struct trial_form){TUTTI_ALL_TO_ALL, ncclUint8, .count = counts[i / 2], .in_place = i % 2, .seed = i},
            self->comm);
}

static void long_pieces_arrive_in_place_or_not_over_a_shared_socket(void **state) {
    setenv("NCCL_SHM_DISABLE", "1", 1);
    setenv("NCCL_DEBUG", "INFO", 1);
    assert_contains(run_ranks(2, exchange_long_pieces), "share a socket");
}

/* Unlike the sockets, it fills every receive that has been posted at once. */
static void long_pieces_arrive_through_libfabric(void **state) {
    if (run_shell("test -e '%s'", built_path("lib/tutti/librccl-net-ofi.so")).status)
        skip();
    setenv("NCCL_SHM_DISABLE", "1", 1);
    setenv("NCCL_NET", "ofi", 1);
    setenv("FI_PROVIDER", "tcp;ofi_rxm", 1);
    run_ranks(2, exchange_long_pieces);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(sockets_are_built_in),
        TEST(long_pieces_arrive_in_place_or_not_over_a_shared_socket),
        TEST(long_pieces_arrive_through_libfabric),
        TEST(a_plugin_is_named_by_suffix_file_or_path),
        TEST(the_dynamic_linkers_search_finds_both_families_and_the_default),
        TEST(a_vendors_file_is_preferred_to_tuttis_own_that_comes_first_on_the_path),
        TEST(a_named_plugin_that_does_not_load_gets_a_warning_with_the_reason),
        TEST(socket_settings_as_people_type_them_work),
        TEST(the_first_of_a_list_that_works_is_taken),
        TEST(nccl_net_allows_one_network_and_no_fallback),
        TEST(ranks_on_different_networks_fail_at_init),
        TEST(a_plugin_may_be_linked_into_the_program),
        TEST(a_strict_plugin_is_obeyed_and_gets_its_settings),
        TEST(registered_buffers_go_to_the_plugin_with_no_copy),
        TEST(the_matrix_passes_over_the_loaded_socket_plugin),
        TEST(tcp_in_place_of_a_faster_network_gets_one_warning_unless_it_was_asked_for),
        TEST(ranks_of_one_host_that_may_not_share_memory_say_so),
        TEST(results_are_the_same_across_namespaces),
        TEST(link_local_addresses_serve_where_a_setting_points_to_them),
        TEST(the_demos_program_runs_across_namespaces),
    };
    return RUN_TESTS(tests, argc, argv);
}
