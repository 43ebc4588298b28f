/* Real jobs whose ranks are placed unevenly or in turn on hosts, or pinned to CPUs. NCCL_HOSTID makes up the hosts. */
#include "tests/support/command.h"
#include "tests/support/gpu.h"
#include "tests/support/trial.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

/* The argument has a letter for each rank's host. */
static void enter_host(struct rank *self) {
    setenv("NCCL_HOSTID", format_text("%c", ((const char *)self->argument)[self->rank]), 1);
}

static void enter_host_and_gpu(struct rank *self) {
    enter_host(self);
    enter_gpu(self);
}

static const enum tutti_collective two_level_collectives[] = {TUTTI_ALL_REDUCE, TUTTI_REDUCE_SCATTER, TUTTI_ALL_GATHER,
                                                              TUTTI_BROADCAST};

static void try_two_levels(ncclComm_t comm, int nranks) {
    for (int i = 0; i < 4 * 4; i++)
        run_trial(&(struct trial_form){two_level_collectives[i % 4], i < 8 ? ncclFloat16 : ncclInt32, ncclSum,
                                       i / 4 % 2 ? 70001 : 211, .root = i % 4 == 3 ? i % nranks : 0,
                                       .in_place = i % 3 ? 0 : UINT64_MAX, .seed = (uint64_t)i, .exact = true},
                  comm);
}

static void try_two_levels_on_all(struct rank *self) {
    try_two_levels(self->comm, self->nranks);
}

static void assert_two_levels(const char *algorithm, const char *placement, void (*before)(struct rank *),
                              void (*body)(struct rank *)) {
    setenv("NCCL_DEBUG", "TRACE", 1);
    setenv("NCCL_ALGO", algorithm, 1);
    const char *log = run_ranks((int)strlen(placement), body, .before = before, .argument = placement);
    for (size_t i = 0; i < (strcmp(algorithm, "Tree") ? TUTTI_LENGTH(two_level_collectives) : 1); i++) {
        const enum tutti_collective collective = two_level_collectives[i];
        assert_contains(log, format_text("%s of %s as %s\n", tutti_collective_names[collective],
                                         tutti_reduces(collective) ? "211 half" : "422 bytes", algorithm));
    }
}

static void two_level_plans_run_on_uneven_and_cyclic_hosts(void **state) {
    static const char *const algorithms[] = {"TwoLevel", "Tree", "Ring"};
    static const char *const placements[] = {"abab", "aaabb", "abcaba", "abbbbb"};
    for (size_t i = 0; i < 3 * TUTTI_LENGTH(placements); i++)
        assert_two_levels(algorithms[i % 3], placements[i / 3], enter_host, try_two_levels_on_all);
}

static void two_level_plans_run_on_such_hosts_with_gpus(void **state) {
    use_simulator("hip6");
    setenv("NCCL_MAX_CTAS", "2", 1);
    assert_two_levels("TwoLevel", "ababa", enter_host_and_gpu, try_two_levels_on_all);
    assert_two_levels("Tree", "abbb", enter_host_and_gpu, try_two_levels_on_all);
    assert_two_levels("Ring", "abcab", enter_host_and_gpu, try_two_levels_on_all);
}

static void try_two_levels_without_rank_1(struct rank *self) {
    ncclComm_t smaller;
    if (self->rank != 1) {
        assert_ok(ncclCommShrink(self->comm, (int[]){1}, 1, &smaller, NULL, NCCL_SHRINK_DEFAULT));
        try_two_levels(smaller, self->nranks - 1);
        assert_ok(ncclCommDestroy(smaller));
    }
    meet(self);
}

static void a_shrunken_communicator_keeps_its_two_level_plans(void **state) {
    assert_two_levels("TwoLevel", "aaabbb", enter_host, try_two_levels_without_rank_1);
}

static void reduce_a_little(struct rank *self) {
    assert_comm_works(self->comm);
}

static void small_messages_of_two_level_plans_use_every_device(void **state) {
    setenv("NCCL_NET_PLUGIN", built_path("tests/librccl-net-quirky.so"), 1);
    setenv("QUIRKY_DEVICES", "2", 1);
    setenv("NCCL_ALGO", "TwoLevel", 1);
    setenv("NCCL_DEBUG", "INFO", 1);
    const char *log = run_ranks(4, reduce_a_little, .before = enter_host, .argument = "aabb");
    assert_int_equal(count_occurrences(log, "quirky: device 0 sends"), 2);
    assert_int_equal(count_occurrences(log, "quirky: device 1 sends"), 2);
}

/* The argument has a digit for each rank: which of the CPUs that the test may use it gets. */
static void pin(struct rank *self) {
    cpu_set_t allowed, own;
    int cpu = -1;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    for (int left = ((const char *)self->argument)[self->rank] - '0'; left >= 0; left -= CPU_ISSET(cpu, &allowed) != 0)
        cpu++;
    CPU_ZERO(&own);
    CPU_SET(cpu, &own);
    assert_int_equal(sched_setaffinity(0, sizeof own, &own), 0);
}

static void only_ranks_on_the_same_cpu_are_oversubscribed(void **state) {
    if (strtol(run_shell("nproc").out, NULL, 10) < 2)
        skip();
    setenv("NCCL_DEBUG", "INFO", 1);
    const char *log = run_ranks(3, reduce_a_little, .before = pin, .argument = "010");
    assert_contains(log, "rank 0 is local rank 0 on host 0 of 1, with 1 oversubscribed CPUs");
    assert_contains(log, "rank 1 is local rank 1 on host 0 of 1, with 1 CPUs");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(two_level_plans_run_on_uneven_and_cyclic_hosts),
        TEST(two_level_plans_run_on_such_hosts_with_gpus),
        TEST(a_shrunken_communicator_keeps_its_two_level_plans),
        TEST(small_messages_of_two_level_plans_use_every_device),
        TEST(only_ranks_on_the_same_cpu_are_oversubscribed),
    };
    return RUN_TESTS(tests, argc, argv);
}
