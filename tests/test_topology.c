/* topo/, on made-up sysfs trees of a server with 2 sockets, 128 cores with SMT, 8 GPUs and 8 network cards. */
#include "core/topo/cpus.h"
#include "core/topo/nics.h"
#include "core/topo/topology.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/placement.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

/* As Linux numbers them: a core's second thread is CORES higher than its first. */
enum { CORES = 128, CORES_PER_SOCKET = 64, CORES_PER_CACHE = 8, GPUS = 8 };

static const char *sysfs(void) {
    return scratch_path("sys");
}

/* `cores_per_node` is 64 for one NUMA node on each socket, and 16 for four. */
static void make_cpus(int cores_per_node) {
    assert_succeeded(run_shell(
        "set -e; cores=%d per_cache=%d per_node=%d; mkdir -p '%s/devices/system/cpu'; cd '%s/devices/system/cpu'\n"
        "list() { echo $(($1 / $2 * $2))-$(($1 / $2 * $2 + $2 - 1)),$(($1 / $2 * $2 + cores))-$(($1 / $2 * $2 + $2 - 1 "
        "+ cores)); }\n"
        "for cpu in $(seq 0 $((2 * cores - 1))); do for i in 0 1 2 3; do echo cpu$cpu/cache/index$i; done; done | "
        "xargs mkdir -p\n"
        "for cpu in $(seq 0 $((2 * cores - 1))); do\n"
        "    core=$((cpu %% cores)) node=node$((cpu %% cores / per_node))\n"
        "    for i in 0 1 2; do echo $core,$((core + cores)) >cpu$cpu/cache/index$i/shared_cpu_list; done\n"
        "    list $core $per_cache >cpu$cpu/cache/index3/shared_cpu_list\n"
        "    [ -d ../node/$node ] || mkdir -p ../node/$node\n"
        "    list $core $per_node >../node/$node/cpulist\n"
        "    ln -sfn ../../node/$node cpu$cpu/$node\n"
        "done",
        CORES, CORES_PER_CACHE, cores_per_node, sysfs(), sysfs()));
}

static struct tutti_peer_info pinned_to(const char *cpus) {
    struct tutti_peer_info info = {.machine = 1};
    tutti_cpus_parse(cpus, info.cpus);
    return info;
}

static void assert_located(const char *cpus, int numa_node, int cache) {
    struct tutti_peer_info info = pinned_to(cpus);
    tutti_cpus_locate(sysfs(), &info);
    if (info.numa_node != numa_node || info.cache != cache)
        fail_msg("CPUs %s are on NUMA node %d and cache %d", cpus, info.numa_node, info.cache);
}

static void a_mask_is_placed_in_the_cache_and_the_numa_node_that_hold_it(void **state) {
    assert_located("0", -1, -1); /* there is no tree yet */
    make_cpus(CORES_PER_SOCKET);
    assert_located("0,128", 0, 0);
    assert_located("13,141", 0, 8);
    assert_located("255", 1, 120);
    assert_located("64-71,192-199", 1, 64);
    assert_located("64-79,192-207", 1, -1);
    assert_located("0-63,128-191", 0, -1);
    assert_located("63-64", -1, -1);
    assert_located("0-255", -1, -1);
}

static void a_socket_may_have_four_numa_nodes(void **state) {
    make_cpus(CORES_PER_SOCKET / 4);
    assert_located("112-127,240-255", 7, -1);
    assert_located("24,152", 1, 24);
    assert_located("0-63", -1, -1);
}

/* `pin` gives a rank's CPUs. All ranks must get the same answer. */
static void assert_ranks_per_cpu(int nranks, const char *(*pin)(int rank), double wanted) {
    static struct tutti_peer_info infos[4 * CORES];
    for (int rank = 0; rank < nranks; rank++)
        infos[rank] = pinned_to(pin(rank));
    for (int rank = 0; rank < nranks; rank++)
        assert_float_equal(tutti_ranks_per_cpu(infos, nranks, rank), wanted, 1e-6);
}

static const char *to_own_core(int rank) {
    return format_text("%d,%d", rank % CORES, rank % CORES + CORES);
}

static const char *to_own_thread(int rank) {
    return format_text("%d", rank);
}

static const char *to_16_cores(int rank) {
    return format_text("%d-%d,%d-%d", 16 * rank, 16 * rank + 15, CORES + 16 * rank, CORES + 16 * rank + 15);
}

static const char *to_alternate_sockets(int rank) {
    return rank % 2 ? "64-127,192-255" : "0-63,128-191";
}

static const char *to_one_core(int rank) {
    return "5,133";
}

static void only_ranks_whose_masks_meet_compete_for_cpus(void **state) {
    assert_ranks_per_cpu(CORES, to_own_core, 0.5);
    assert_ranks_per_cpu(2 * CORES, to_own_thread, 1);
    assert_ranks_per_cpu(GPUS, to_16_cores, 1.0 / 32);
    assert_ranks_per_cpu(CORES, to_alternate_sockets, 0.5);
    assert_ranks_per_cpu(3 * CORES, to_own_core, 1.5);
    assert_ranks_per_cpu(GPUS, to_one_core, 4);

    struct tutti_peer_info apart[] = {pinned_to("0"), pinned_to("0")};
    apart[1].machine = 2;
    assert_float_equal(tutti_ranks_per_cpu(apart, 2, 0), 1, 1e-6);
}

/* Makes a PCI device at the end of a path of bridges, and returns that path. */
static const char *add_device(int numa_node, const char *path) {
    const char *folder = format_text("%s/devices/%s", sysfs(), path);
    assert_succeeded(
        run_shell("mkdir -p '%s' '%s/bus/pci/devices' && echo %d >'%s/numa_node' && ln -s '%s' '%s/bus/pci/devices/'",
                  folder, sysfs(), numa_node, folder, format_text("../../../devices/%s", path), sysfs()));
    return folder;
}

/* Both devices are under the PCI switch that `place` numbers. Each socket has half of the places. */
static const char *add_under_switch(int place, int places, int port) {
    int bus = 0x10 + 0x18 * place;
    return add_device(2 * place / places,
                      format_text("pci0000:%02x/0000:%02x:01.1/0000:%02x:00.0/0000:%02x:%02x.0/0000:%02x:00.0", bus,
                                  bus, bus + 1, bus + 2, port, bus + 3 + port));
}

static struct tutti_nic_affinity nearest(const char *gpu_path, int gpu, const struct tutti_nic *nics, int count) {
    return tutti_nics_nearest(sysfs(), getenv("NCCL_TOPO_FILE"), strrchr(gpu_path, '/') + 1, gpu, nics, count);
}

/* The plugin lists the cards in another order than the runtime does the GPUs, as it often does. */
static void each_gpu_gets_the_card_on_its_own_switch(void **state) {
    static const int card_of[GPUS] = {3, 2, 0, 1, 7, 6, 4, 5};
    struct tutti_nic nics[GPUS];
    const char *gpus[GPUS];
    for (int gpu = 0; gpu < GPUS; gpu++) {
        gpus[gpu] = add_under_switch(gpu, GPUS, 0);
        nics[card_of[gpu]] = (struct tutti_nic){add_under_switch(gpu, GPUS, 1), -1};
    }
    for (int has_rails = 0; has_rails < 2; has_rails++) {
        for (int gpu = 0; gpu < GPUS; gpu++) {
            nics[card_of[gpu]].rail = has_rails ? 100 + gpu : -1;
            struct tutti_nic_affinity found = nearest(gpus[gpu], gpu, nics, GPUS);
            assert_int_equal(found.count, 1);
            assert_int_equal(found.nics[0], card_of[gpu]);
            assert_int_equal(found.level, TUTTI_PIX);
            assert_int_equal(found.rail, has_rails ? 100 + gpu : card_of[gpu]);
        }
    }
}

static void gpus_that_share_a_switch_start_with_different_cards(void **state) {
    struct tutti_nic nics[GPUS];
    const char *gpus[GPUS];
    unsigned taken = 0;
    for (int i = 0; i < GPUS; i++) {
        gpus[i] = add_under_switch(i / 2, GPUS / 2, i % 2);
        nics[i] = (struct tutti_nic){add_under_switch(i / 2, GPUS / 2, 2 + i % 2), -1};
    }
    for (int shift = 0; shift < GPUS; shift += 2, taken = 0) { /* the GPUs' numbers need not follow the cards' */
        for (int gpu = 0; gpu < GPUS; gpu++) {
            struct tutti_nic_affinity found = nearest(gpus[gpu], (gpu + shift) % GPUS, nics, GPUS);
            assert_int_equal(found.count, 2);
            assert_true(found.nics[0] / 2 == gpu / 2 && found.nics[1] / 2 == gpu / 2);
            taken |= 1u << found.nics[0];
        }
        assert_int_equal(taken, 0xff);
    }
}

static void without_a_switch_a_gpu_gets_the_cards_of_its_socket(void **state) {
    const char *gpus[] = {add_under_switch(0, GPUS, 0), add_under_switch(7, GPUS, 0)};
    const struct tutti_nic nics[] = {{add_device(1, "pci0000:e0/0000:e0:01.1/0000:e1:00.0"), -1},
                                     {add_device(0, "pci0000:00/0000:00:01.1/0000:01:00.0"), -1},
                                     {NULL, -1}};
    for (int gpu = 0; gpu < 2; gpu++) {
        struct tutti_nic_affinity found = nearest(gpus[gpu], gpu, nics, 3);
        assert_true(found.count == 1 && found.nics[0] == !gpu);
        assert_int_equal(found.level, TUTTI_PHB);
    }
    assert_int_equal(nearest(gpus[0], 0, nics, 1).level, TUTTI_SYS);
    assert_int_equal(nearest("/0000:ff:00.0", 0, nics + 2, 1).level, TUTTI_SYS);
    assert_int_equal(nearest(gpus[0], 0, nics, 0).rail, -1);
}

/* As in a virtual machine, each device has a PCI domain to itself, and no NUMA node. */
static const char *add_flat(const char *bus_id) {
    return add_device(-1, format_text("pci%.7s/%s", bus_id, bus_id));
}

static void use_topo_file(const char *text) {
    write_file(scratch_path("topo.xml"), text);
    setenv("NCCL_TOPO_FILE", scratch_path("topo.xml"), 1);
}

static const char *levels_from(const char *bus_id, const struct tutti_nic *nics, int count) {
    const char *levels = "";
    for (int i = 0; i < count; i++)
        levels =
            format_text("%s%s ", levels,
                        tutti_pci_level_names[tutti_nic_level(sysfs(), getenv("NCCL_TOPO_FILE"), bus_id, &nics[i])]);
    return levels;
}

static void the_nesting_in_a_topology_file_replaces_a_flat_tree(void **state) {
    const char *gpu = add_flat("0001:00:00.0");
    const struct tutti_nic nics[] = {
        {add_flat("0104:00:00.0"), -1},
        {add_flat("0103:00:00.0"), -1},
        {add_flat("0102:00:00.0"), -1},
        {add_flat("010a:00:00.1"), -1},                                            /* the file has its first function */
        {add_device(-1, "pci0200:00/0200:01:00.0/0200:02:01.0/0200:03:00.0"), -1}, /* the file has its switch */
        {add_device(0, "pci0300:00/0300:00:00.0"), -1}, /* the file lacks this and the next */
        {add_flat("0301:00:00.0"), -1},
        {NULL, -1}};
    assert_string_equal(levels_from("0001:00:00.0", nics, 8), "SYS SYS SYS SYS SYS SYS SYS SYS ");
    use_topo_file("\xef\xbb\xbf<?xml version=\"1.0\"?>\r\n<!DOCTYPE system>\n<system version=\"1\">\n"
                  "<!-- <cpu numaid=\"9\"><pci busid=\"0001:00:00.0\"/> -->\n"
                  "<cpu affinity=\"ff\" numaid=\"0\">\n"
                  "  <pci busid=\"ffff:ff:01.0\" link_speed=\"16 GT/s\" note=\"a > b\">\n"
                  "    <pci busid=\"00000001:00:00.0\"><gpu dev=\"0\"><nvlink target=\"0104:00:00.0\"/></gpu></pci>\n"
                  "    <pci class='0x020700' busid = '010A:00:00.0' />\n"
                  "    <pci busid=\"ffff:ff:02.0\"><pci busid=\"0102:00:00.0\"/></pci>\n"
                  "    <pci busid=\"0200:01:00.0\"/>\n"
                  "  </pci >\n"
                  "  <pci busid=\"0103:00:00.0\"/><nic><net name=\"eth0\"/></nic>\n"
                  "</cpu>\n"
                  "<cpu numaid=\"1\"><pci busid=\"0104:00:00.0\"/><pci busid=\"0002:00:00.0\"/></cpu></system>");
    assert_string_equal(levels_from("0001:00:00.0", nics, 8), "SYS PHB PXB PIX PXB PHB SYS SYS ");
    assert_string_equal(levels_from("0002:00:00.0", nics, 4), "PHB SYS SYS SYS ");
    struct tutti_nic_affinity found = nearest(gpu, 0, nics, 4);
    assert_true(found.count == 1 && found.nics[0] == 3);
    assert_int_equal(found.level, TUTTI_PIX);
}

static void find_card_twice(void *nic) {
    for (int i = 0; i < 2; i++)
        assert_string_equal(levels_from("0000:13:00.0", nic, 1), "PIX ");
}

static void a_bad_topology_file_gives_one_warning_and_sysfs(void **state) {
#define APART "<cpu numaid='0'><pci busid='0000:13:00.0'/></cpu><cpu numaid='1'><pci busid='0000:14:00.0'/></cpu>"
    const char *deep = "<system>";
    for (int i = 0; i < 40; i++)
        deep = format_text("%s<a>", deep);
    const char *const cases[][2] = {
        {"", "it has no <pci> element inside a <cpu>"},
        {"<system>" APART, "line 1: <system> is not closed"},
        {"<system>\n" APART "\n</cpu>", "line 3: </cpu> closes nothing that is open"},
        {APART "<!-- ", "line 1: a comment or declaration is not closed"},
        {APART "<cpu numaid=1/>", "line 1: a tag is malformed"},
        {APART "<cpu numaid='1", "line 1: a tag is malformed"},
        {APART "<cpu numaid='one'/>", "line 1: a numaid is not a number"},
        {APART "<cpu><pci busid='13:00.0'/></cpu>", "line 1: a <pci> has no busid like 0000:c1:00.0"},
        {APART "<pci busid='0000:15:00.0'/>", "line 1: a <pci> is outside every <cpu>"},
        {deep, "line 1: elements are nested too deeply"},
        {"<cpu><pci busid='0000:14:00.0'/></cpu>", "does not list the GPU 0000:13:00.0"},
        {"/nonexistent", "No such file or directory"},
        {"/", "Is a directory"},
        {"/dev/zero", "File too large"},
    };
    add_under_switch(0, GPUS, 0);
    struct tutti_nic nic = {add_under_switch(0, GPUS, 1), -1};
    use_topo_file(APART);
    assert_string_equal(levels_from("0000:13:00.0", &nic, 1), "SYS ");
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        if (*cases[i][0] == '/')
            setenv("NCCL_TOPO_FILE", cases[i][0], 1);
        else
            use_topo_file(cases[i][0]);
        const char *log = run_child(find_card_twice, &nic);
        assert_contains(log, cases[i][1]);
        assert_int_equal(count_occurrences(log, "WARN: NCCL_TOPO_FILE="), 1);
    }
}

/* A letter for each rank's host. Ranks with a capital letter share no memory. */
static struct tutti_topology topology_of(const char *placement) {
    struct tutti_peer_info infos[32] = {0};
    struct tutti_topology topology;
    for (size_t rank = 0; placement[rank]; rank++)
        infos[rank] = (struct tutti_peer_info){
            .fd_socket = placement[rank] >= 'a', .domain = (uint64_t)(placement[rank] | 0x20), .cpus = {1}};
    assert_true(tutti_topology_build(&topology, infos, (int)strlen(placement), &(struct tutti_settings){0}, false));
    return topology;
}

static void the_table_of_hosts_follows_any_placement(void **state) {
    static const struct {
        const char *placement, *hosts;
        int smallest, largest;
    } cases[] = {{"aaaa", "0 1 2 3 | ", 4, 4},
                 {"aabb", "0 1 | 2 3 | ", 2, 2},
                 {"zyxzyx", "0 3 | 1 4 | 2 5 | ", 2, 2},
                 {"aaabbccc", "0 1 2 | 3 4 | 5 6 7 | ", 2, 3},
                 {"baAab", "0 4 | 1 3 | 2 | ", 1, 2}};
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        struct tutti_topology topology = topology_of(cases[i].placement);
        const struct tutti_hosts *hosts = &topology.hosts;
        const char *listing = "";
        for (int host = 0; host < hosts->count; host++, listing = format_text("%s| ", listing)) {
            for (int index = 0; index < tutti_host_size(hosts, host); index++) {
                int rank = tutti_rank_on_host(hosts, host, index);
                assert_true(hosts->host_of[rank] == host && hosts->local_index[rank] == index);
                listing = format_text("%s%d ", listing, rank);
            }
        }
        assert_string_equal(listing, cases[i].hosts);
        assert_true(hosts->smallest == cases[i].smallest && hosts->largest == cases[i].largest);
        assert_int_equal(topology.networked, i > 0);
        tutti_topology_free(&topology);
    }
}

/* `near` has a mask of devices for each rank. All ranks have eight devices of 400 Gbit/s. */
static struct tutti_topology railed(const char *placement, const uint32_t *near, bool on_gpu) {
    struct tutti_peer_info infos[32] = {0};
    struct tutti_topology topology;
    for (size_t rank = 0; placement[rank]; rank++) {
        infos[rank] = (struct tutti_peer_info){.fd_socket = 1, .domain = (uint64_t)placement[rank], .cpus = {1}};
        infos[rank].nics = (struct tutti_nic_info){.all = 0xff, .most_devices = 8, .megabits_per_second = 400000};
        infos[rank].nics.near[on_gpu] = near[rank];
    }
    assert_true(tutti_topology_build(&topology, infos, (int)strlen(placement), &(struct tutti_settings){0}, on_gpu));
    return topology;
}

static void ranks_divide_the_cards_that_are_near_them(void **state) {
    static const struct {
        const char *placement;
        uint32_t near[6], wanted[6];
        double slowest;
    } cases[] = {{"ab", {0}, {0xff, 0xff}, 8},
                 {"aaab", {0}, {0x03, 0x1c, 0xe0, 0xff}, 2},
                 {"abab", {0xf0, 0x0f, 0x0f, 0x0f}, {0xf0, 0x03, 0x0f, 0x0c}, 2},
                 {"aaaab", {6, 6, 6, 6, 1}, {2, 2, 4, 4, 1}, 0.5}};
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        struct tutti_topology topology = railed(cases[i].placement, cases[i].near, false);
        assert_memory_equal(topology.rails.devices, cases[i].wanted, strlen(cases[i].placement) * sizeof(uint32_t));
        assert_float_equal(topology.rails.slowest_rank, 400000 * cases[i].slowest, 1);
        tutti_topology_free(&topology);
    }
}

/* As after a shrink with new keys: the hosts' ranks have their GPUs in different orders, and one host has lost one. */
static void ranks_in_the_same_place_share_a_rail(void **state) {
    static const uint32_t near[] = {1, 8, 4, 2, 4, 1, 4, 2, 8, 8, 1};
    struct tutti_topology topology = railed("abcabcabcab", near, true);
    const struct tutti_hosts *hosts = &topology.rails.hosts;
    for (int place = 0; place < 3; place++)
        for (int host = 0; host < 2; host++)
            assert_int_equal(near[tutti_rank_on_host(hosts, host, place)], near[tutti_rank_on_host(hosts, 2, place)]);
    tutti_topology_free(&topology);
}

static void the_window_and_the_prices_follow_what_the_plugin_reports(void **state) {
    static const double links[][2] = {{100e3, 2}, {400e3, 5}, {400e3, 15}, {800e3, 5}};
    for (size_t i = 0; i < TUTTI_LENGTH(links); i++) {
        struct tutti_topology topology = {.nranks = 16};
        const double bytes_per_us = links[i][0] / 8, round_trip = 2 * links[i][1] * bytes_per_us;
        tutti_topology_price(&topology, &(struct tutti_settings){0}, links[i][0], links[i][1]);
        const size_t window = topology.sizes.piece * (size_t)topology.sizes.window;
        assert_in_range(window, 2 * round_trip, 12 * round_trip);
        assert_float_equal(topology.network.byte * bytes_per_us, 1, 1e-6);
        assert_in_range(topology.network.round, links[i][1], links[i][1] + 3);
    }
}

static void move_near_a_card(void *argument) {
    struct tutti_peer_info info = {0};
    cpu_set_t allowed;
    int last = CPU_SETSIZE;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    while (!CPU_ISSET(--last, &allowed)) {
    }
    const struct tutti_nic nics[] = {{scratch_path("far"), 0}, {scratch_path("near"), 2}};
    assert_succeeded(
        run_shell("mkdir '%1$s' '%2$s' && echo %3$d >'%1$s/local_cpulist' && echo %4$d >'%2$s/local_cpulist'",
                  nics[0].pci_path, nics[1].pci_path, last + 1, last));
    tutti_cpus_parse(format_text("%d", last), info.cpus);
    assert_int_equal(tutti_cpus_near_rails(nics, 2, &info), 1 << 2);
    for (int i = 0, count = CPU_COUNT(&allowed); i < 2; i++) {
        tutti_cpus_move_near(&nics[i]);
        assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
        assert_true(CPU_ISSET(last, &allowed) && CPU_COUNT(&allowed) == (i ? 1 : count));
    }
}

static void a_thread_moves_near_a_card_only_within_its_own_cpus(void **state) {
    run_child(move_near_a_card, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_mask_is_placed_in_the_cache_and_the_numa_node_that_hold_it),
        TEST(a_socket_may_have_four_numa_nodes),
        TEST(only_ranks_whose_masks_meet_compete_for_cpus),
        TEST(each_gpu_gets_the_card_on_its_own_switch),
        TEST(gpus_that_share_a_switch_start_with_different_cards),
        TEST(without_a_switch_a_gpu_gets_the_cards_of_its_socket),
        TEST(the_nesting_in_a_topology_file_replaces_a_flat_tree),
        TEST(a_bad_topology_file_gives_one_warning_and_sysfs),
        TEST(the_table_of_hosts_follows_any_placement),
        TEST(ranks_divide_the_cards_that_are_near_them),
        TEST(ranks_in_the_same_place_share_a_rail),
        TEST(a_thread_moves_near_a_card_only_within_its_own_cpus),
        TEST(the_window_and_the_prices_follow_what_the_plugin_reports),
    };
    return RUN_TESTS(tests, argc, argv);
}
