/* Every collective on the simulated GPU, by every way between ranks, checked bit for bit. */
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/gpu.h"
#include "tests/support/isolation.h"
#include "tests/support/network_trials.h"
#include "tests/support/reference.h"
#include "tests/support/trial.h"

#include <stdlib.h>

enum { LARGE = 1 << 19 };

static void try_a_few(struct rank *self) {
    run_random_trials(self->comm, 12, LARGE / 4);
    run_trial(&(struct trial_form){TUTTI_ALL_REDUCE, ncclBfloat16, ncclAvg, LARGE / 2 + 3, .exact = true}, self->comm);
}

static void try_many(struct rank *self) {
    run_random_trials(self->comm, 80, LARGE);
}

static void try_the_matrix(struct rank *self) {
    for (int type = 0; type < ncclNumTypes; type++)
        for (int op = 0; op <= TUTTI_PRE_MUL_SUM; op++)
            for (int collective = 0; collective <= (op ? TUTTI_REDUCE_SCATTER : TUTTI_ALL_TO_ALL); collective++)
                run_trial(&(struct trial_form){collective, type, op, (type + op + collective) % 3 ? 211 : 4999,
                                               .root = 1, .in_place = op % 2 ? 0 : UINT64_MAX, .seed = (uint64_t)type,
                                               .bias = collective == TUTTI_ALL_REDUCE && type % 2},
                          self->comm);
}

static void the_matrix_passes_within_a_node_and_across_sockets(void **state) {
    use_simulator("hip6");
    setenv("TUTTI_DETERMINISTIC", "1", 1);
    setenv("NCCL_MAX_CTAS", "2", 1);
    assert_string_equal(run_on_gpus(3, try_the_matrix), "");
    use_network("socket", "Socket");
    assert_string_equal(run_on_gpus(3, try_the_matrix), "");
}

static void each_algorithm_passes_with_jitter(void **state) {
    static const char *const algorithms[] = {"Direct", "TwoShot", "Ring"};
    use_simulator("hip6");
    setenv("SIM_GPU_SEED", format_text("%d", (int)(test_seed() % 1000 + 1)), 1);
    setenv("NCCL_MAX_CTAS", "3", 1);
    for (int i = 0; i < 3; i++) {
        setenv("NCCL_ALGO", algorithms[i], 1);
        run_on_gpus(2 + i, try_many);
    }
}

static void all_reduce_every_way(struct rank *self) {
    for (int i = 0; i < 2 * ncclNumTypes; i++)
        run_trial(&(struct trial_form){TUTTI_ALL_REDUCE, i / 2, i % 2 ? TUTTI_PRE_MUL_SUM : i / 2 % TUTTI_PRE_MUL_SUM,
                                       i % 5 ? 211 : 70001, .in_place = i % 3 ? 0 : UINT64_MAX, .seed = (uint64_t)i,
                                       .exact = true},
                  self->comm);
    try_a_few(self);
}

static void enter_gpu_in_node_of_two(struct rank *self) {
    enter_node_of_two(self);
    enter_gpu(self);
}

static void the_algorithms_for_large_jobs_pass(void **state) {
    static const char *const algorithms[] = {"Tree", "RecursiveDoubling", "TwoLevel", "Tree"};
    use_simulator("hip6");
    setenv("NCCL_MAX_CTAS", "2", 1);
    setenv("NCCL_DEBUG", "TRACE", 1);
    for (int i = 0; i < 4; i++) {
        setenv("NCCL_ALGO", algorithms[i], 1);
        assert_contains(run_ranks(4, all_reduce_every_way, .before = i < 2 ? enter_gpu : enter_gpu_in_node_of_two),
                        format_text("AllReduce of 211 half as %s\n", algorithms[i]));
    }
}

static void one_rank_is_a_job_too(void **state) {
    use_simulator("hip6");
    run_on_gpus(1, try_many);
}

static void assert_goes(const char *way, int nranks, bool threads) {
    setenv("NCCL_DEBUG", "INFO", 1);
    const char *log = run_on_gpus(nranks, try_a_few, .threads = threads);
    assert_contains(log, format_text("rank 0's GPU reaches rank 1 %s,", way));
    assert_lacks(log, "WARN");
}

static void each_runtime_passes(void **state) {
    static const char *const runtimes[] = {"hip5", "hip7", "cuda"};
    for (int i = 0; i < (SANITIZED ? 2 : 3); i++) {
        use_simulator(runtimes[i]);
        unsetenv("NCCL_P2P_DISABLE");
        assert_goes("through peer memory", 2, false);
        assert_goes("through peer memory", 2, true);
        setenv("NCCL_P2P_DISABLE", "1", 1);
        assert_goes("through pinned host memory", 2, false);
    }
}

static void the_way_depends_on_the_gpus_and_their_link(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPU_LINK", "none", 1);
    assert_goes("through pinned host memory", 3, false);
    assert_goes("through pinned host memory", 2, true);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    assert_goes("over the network, staged", 2, false);
    unsetenv("NCCL_SHM_DISABLE");
    setenv("SIM_GPUS", "gfx1201,gfx1201", 1);
    setenv("SIM_GPU_LINK", "pcie", 1);
    assert_contains(run_on_gpus(2, try_a_few), "rank 0's GPU reaches rank 1 through pinned host memory");
    setenv("SIM_GPU_LINK", "xgmi", 1);
    assert_goes("through peer memory", 2, false);
}

static void see_one_gpu_of_a_host(struct rank *self) {
    setenv("SIM_GPU_VISIBLE", format_text("%d", self->rank % 2), 1);
    setenv("NCCL_HOSTID", self->rank < 2 ? "a" : "b", 1);
    enter_gpu(self);
}

static void two_hosts_mix_the_ways_with_one_gpu_visible_to_each_rank(void **state) {
    use_simulator("hip6");
    setenv("NCCL_DEBUG", "INFO", 1);
    const char *log = run_ranks(4, try_a_few, .before = see_one_gpu_of_a_host);
    assert_contains(log, "rank 0's GPU reaches rank 1 through peer memory");
    assert_contains(log, "rank 0's GPU reaches rank 3 over the network, staged");
}

/* With 32 threads a round holds 16 sends, or a reduction of 31 terms. */
static void try_wide_rounds(struct rank *self) {
    run_trial(&(struct trial_form){TUTTI_REDUCE, ncclBfloat16, TUTTI_PRE_MUL_SUM, 700, .mapped = UINT64_MAX},
              self->comm);
    run_trial(&(struct trial_form){TUTTI_REDUCE, ncclInt8, ncclAvg, 3000, .seed = 1}, self->comm);
    run_trial(&(struct trial_form){TUTTI_SCATTER, ncclInt32, .count = 1000, .mapped = UINT64_MAX}, self->comm);
}

static void rounds_wider_than_a_block_are_split(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPUS", "gfx1201", 1);
    setenv("SIM_GPU_THREADS", "32", 1);
    setenv("NCCL_ALGO", "Direct", 1);
    run_on_gpus(34, try_wide_rounds);
}

static void full_sized_blocks_pass(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPU_THREADS", "1024", 1);
    setenv("SIM_GPU_UNITS", "64", 1);
    setenv("NCCL_DEBUG", "INFO", 1);
    assert_contains(run_on_gpus(2, try_a_few), "with 32 blocks of 512 threads");
}

/* Rank 0 has every code once for each of rank 1's. */
static void compare_all_codes(struct rank *self) {
    enum { COUNT = 256 * 256 };
    static unsigned char input[COUNT], on_host[COUNT], from_gpu[COUNT];
    unsigned char *buffers = gpu_allocate((size_t)2 * COUNT + 1), scalar = 0x43 + self->rank;
    for (int i = 0; i < COUNT; i++)
        input[i] = (unsigned char)(self->rank ? i / 256 : i);
    gpu_copy(buffers, input, COUNT);
    gpu_copy(buffers + (size_t)2 * COUNT, &scalar, 1);
    for (ncclDataType_t type = ncclFloat8e4m3; type <= ncclFloat8e5m2; type++) {
        ncclRedOp_t host_ops[] = {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, 0}, gpu_op;
        assert_ok(ncclRedOpCreatePreMulSum(&host_ops[5], &scalar, type, ncclScalarHostImmediate, self->comm));
        assert_ok(ncclRedOpCreatePreMulSum(&gpu_op, buffers + (size_t)2 * COUNT, type, ncclScalarDevice, self->comm));
        for (int i = 0; i < 6; i++) {
            assert_ok(ncclAllReduce(buffers, buffers + COUNT, COUNT, type, i < 5 ? host_ops[i] : gpu_op, self->comm,
                                    gpu_stream));
            assert_ok(ncclAllReduce(input, on_host, COUNT, type, host_ops[i], self->comm, NULL));
            gpu_copy(from_gpu, buffers + COUNT, COUNT);
            assert_memory_equal(from_gpu, on_host, COUNT);
        }
    }
}

static void each_target_has_rccls_fp8_and_the_hosts_bits(void **state) {
    static const char *const targets[][2] = {
        {"gfx906", "fnuz"},  {"gfx908", "fnuz"},  {"gfx90a", "fnuz"},  {"gfx942", "fnuz"},  {"gfx950", "ocp"},
        {"gfx1030", "fnuz"}, {"gfx1100", "fnuz"}, {"gfx1101", "fnuz"}, {"gfx1102", "fnuz"}, {"gfx1150", "fnuz"},
        {"gfx1151", "fnuz"}, {"gfx1200", "ocp"},  {"gfx1201", "ocp"}};
    use_simulator("hip6");
    for (size_t i = 0; i < TUTTI_LENGTH(targets); i++) {
        setenv("SIM_GPUS", targets[i][0], 1);
        setenv("TUTTI_FP8", targets[i][1], 1);
        if (has_gpu_kernel(targets[i][0]))
            run_on_gpus(2, compare_all_codes);
    }
}

static void a_plugin_that_takes_gpu_memory_is_given_it(void **state) {
    use_simulator("hip6");
    use_network(built_path("tests/librccl-net-direct.so"), "Direct");
    setenv("NCCL_NET_GDR_LEVEL", "SYS", 1);
    setenv("NCCL_DEBUG", "INFO", 1);
    assert_contains(run_on_gpus(2, try_a_few), "over the network, straight from GPU memory");
    setenv("NCCL_NET_GDR_LEVEL", "LOC", 1);
    assert_goes("over the network, staged", 2, false);
    setenv("NCCL_NET_GDR_LEVEL", "SYS", 1);
    setenv("DIRECT_REFUSES", "1", 1);
    assert_contains(run_on_gpus(2, try_a_few), "does not take GPU memory after all");
}

/* GPU 0 shares a switch with card 2, a bridge with card 1, and nothing with the others. */
static void use_the_tree(void *sys) {
    assert_true(isolate_network() && isolate_folder("/sys", sys));
    const char *log = run_on_gpus(2, try_a_few);
    assert_contains(log, "listens on card 2");
    assert_contains(log, "connects from card 2");
    assert_int_equal(count_occurrences(log, "card 2"), count_occurrences(log, " card "));
}

static void the_nearest_network_device_is_used(void **state) {
    use_simulator("hip6");
    if (!isolation_available())
        skip();
    assert_succeeded(
        run_shell("cd '%s' && a=devices/pci0000:c0/0000:c0:01.1 b=devices/pci0000:10 &&"
                  "mkdir -p bus/pci/devices $a/up/down0/gpu $a/up/down1/card2 $a/../port/card1 $b/card0 $b/card3 &&"
                  "ln -s /sys/$a/up/down0/gpu bus/pci/devices/0000:c0:00.0 &&"
                  "find devices -name 'card?' -exec ln -s /sys/{} . ';'",
                  scratch_path(".")));
    use_network(built_path("tests/librccl-net-direct.so"), "Direct");
    setenv("DIRECT_PCI", "/sys", 1);
    setenv("SIM_GPUS", "gfx942", 1);
    run_child(use_the_tree, scratch_path("."));
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_matrix_passes_within_a_node_and_across_sockets),
        TEST(each_algorithm_passes_with_jitter),
        TEST(the_algorithms_for_large_jobs_pass),
        TEST(one_rank_is_a_job_too),
        TEST(each_runtime_passes),
        TEST(the_way_depends_on_the_gpus_and_their_link),
        TEST(two_hosts_mix_the_ways_with_one_gpu_visible_to_each_rank),
        TEST(rounds_wider_than_a_block_are_split),
        TEST(full_sized_blocks_pass),
        TEST(each_target_has_rccls_fp8_and_the_hosts_bits),
        TEST(a_plugin_that_takes_gpu_memory_is_given_it),
        TEST(the_nearest_network_device_is_used),
    };
    return RUN_TESTS(tests, argc, argv);
}
