/* Sharing memory between simulated GPUs keeps the runtime's rules, and says once why it cannot be done. */
#include "core/gpu/graph_watch.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/gpu.h"
#include "tests/support/network_trials.h"

#include <glob.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { COUNT = 4000 };

static void use_small_gpus(const char *runtime) {
    use_simulator(runtime);
    setenv("SIM_GPU_THREADS", "64", 1);
    setenv("NCCL_MAX_CTAS", "1", 1);
}

static int *sum_ones(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1);
    assert_ok(sum_on(gpu_stream, self->comm, ints, COUNT));
    assert_gpu_ints(ints, COUNT, self->nranks);
    return ints;
}

/* The argument names a function that fails once on rank 0. Both kinds of connection are opened. */
static void open_connections(struct rank *self) {
    int *ints = gpu_ints(1, 1);
    for (int kind = 0; kind < 2; kind++) {
        if (self->argument && !self->rank)
            simulator(sim_fail)(self->argument, 0);
        assert_ok(!kind        ? sum_on(gpu_stream, self->comm, ints, 1)
                  : self->rank ? ncclSend(ints, 1, ncclInt32, 0, self->comm, gpu_stream)
                               : ncclRecv(ints, 1, ncclInt32, 1, self->comm, gpu_stream));
        assert_gpu_ints(ints, 1, 2);
    }
}

static void assert_each_warns_once(const char *log, const char *text) {
    assert_int_equal(count_occurrences(log, "WARN"), 2);
    assert_int_equal(count_occurrences(log, text), 2);
}

static void a_slower_transport_gets_one_warning_with_the_reason(void **state) {
    static const char *const functions[] = {"hipExtMallocWithFlags", "hipIpcGetMemHandle", "hipIpcOpenMemHandle"};
    use_small_gpus("hip6");
    for (int i = 0; i < 3; i++)
        assert_each_warns_once(run_on_gpus(2, open_connections, .argument = functions[i]),
                               format_text("host memory, which is several times slower: %s failed with",
                                           i ? functions[i] : "allocating memory that peers can write"));
    setenv("NCCL_SHM_DISABLE", "1", 1);
    assert_each_warns_once(run_on_gpus(2, open_connections, .argument = functions[2]), "through the network");
    unsetenv("NCCL_SHM_DISABLE");
    setenv("SIM_GPUS", "gfx1201,gfx1201", 1);
    setenv("SIM_GPU_LINK", "pcie", 1);
    assert_each_warns_once(run_on_gpus(2, open_connections), "need xGMI");
}

static void disable_p2p_on_rank_0(struct rank *self) {
    if (!self->rank)
        setenv("NCCL_P2P_DISABLE", "1", 1);
    enter_gpu(self);
}

static void a_way_that_was_asked_for_or_is_the_best_gets_none(void **state) {
    use_small_gpus("hip6");
    assert_string_equal(run_on_gpus(2, open_connections), "");
    assert_string_equal(run_ranks(2, open_connections, .before = disable_p2p_on_rank_0), "");
    setenv("SIM_GPU_LINK", "none", 1);
    assert_string_equal(run_on_gpus(2, open_connections), "");
}

/* Rank 1 sends, and waits until it has warned. */
static void fail_to_export(struct rank *self) {
    int *ints = sum_ones(self);
    void *handle;
    if (self->rank == (strcmp(self->argument, "hipIpcGetMemHandle") == 0))
        simulator(sim_fail)(self->argument, 0);
    assert_ok(ncclCommRegister(self->comm, ints, COUNT * sizeof *ints, &handle));
    meet(self);
    for (int i = 0; i < 3; i++)
        assert_ok(ncclBcast(ints, COUNT, ncclInt32, 1, self->comm, gpu_stream) ?: await_gpu(self->comm));
    while (self->rank && !strstr(read_own_stderr(), "WARN"))
        usleep(1000);
    meet(self);
}

static void a_registered_buffer_that_is_copied_gets_one_warning(void **state) {
    static const char *const functions[] = {"hipIpcGetMemHandle", "hipIpcOpenMemHandle"};
    use_small_gpus("hip6");
    for (int i = 0; i < 2; i++) {
        const char *log = run_on_gpus(2, fail_to_export, .argument = functions[i]);
        assert_int_equal(count_occurrences(log, "WARN"), 1);
        assert_contains(log, format_text("cannot read it in place: %s failed with", functions[i]));
    }
}

static void destroy_in_turn(struct rank *self) {
    long held = simulator(sim_count)().held + 1;
    sum_ones(self);
    assert_int_equal(simulator(sim_count)().peers_enabled, 0);
    if (self->rank)
        meet(self);
    assert_ok(ncclCommDestroy(self->comm));
    self->comm = NULL;
    if (!self->rank)
        meet(self);
    while (simulator(sim_count)().held != held)
        usleep(1000);
    assert_int_equal(simulator(sim_count)().early_frees, 0);
}

static void another_process_needs_no_peer_access_and_unmaps_before_the_free(void **state) {
    use_small_gpus("hip6");
    run_on_gpus(2, destroy_in_turn);
}

static void partitions_with_one_bus_id_are_different_gpus(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPU_PARTS", "1", 1);
    setenv("NCCL_DEBUG", "INFO", 1);
    assert_contains(run_on_gpus(2, open_connections, .threads = true), "with 4 blocks");
}

static bool is_proxy_asleep(void) {
    glob_t names;
    bool is_asleep = false;
    assert_int_equal(glob("/proc/self/task/*/comm", 0, NULL, &names), 0);
    for (char **name = names.gl_pathv; *name; name++)
        if (access(*name, F_OK) == 0 && strcmp(read_file(*name), "tutti-proxy\n") == 0)
            is_asleep = strtol(read_file(format_text("%s/syscall", dirname(*name))), NULL, 10) == SYS_futex;
    globfree(&names);
    return is_asleep;
}

/* The proxy may be found waiting for a lock now and then. */
static bool is_proxy_mostly_asleep(void) {
    enum { LOOKS = 100 };
    int asleep = 0;
    for (int i = 0; i < LOOKS; i++, usleep(1000))
        asleep += is_proxy_asleep();
    return asleep > LOOKS / 2;
}

static void await_sleep(void) {
    while (!is_proxy_mostly_asleep())
        continue;
}

/* A replay makes no call that could wake the proxy. */
static void replay_sum(struct rank *self, void *graph, int *ints, int value) {
    hip(hipGraphLaunch, graph, gpu_stream);
    assert_gpu_ints(ints, COUNT, value * self->nranks);
    assert_false(is_proxy_mostly_asleep());
}

static void watch_the_proxy(struct rank *self) {
    int *ints = sum_ones(self);
    await_sleep();
    void *graphs[] = {capture_sums(gpu_stream, self->comm, ints, COUNT, 2),
                      capture_sums(gpu_stream, self->comm, ints, COUNT, 1)};
    hip(hipGraphDestroy, graphs[0]);
    replay_sum(self, graphs[1], ints, 2);
    simulator(sim_release_user_objects)(graphs[1]);
    await_sleep();
    replay_sum(self, graphs[1], ints, 4);
    hip(hipGraphDestroy, graphs[1]);
}

static void the_proxy_sleeps_only_while_no_kernel_can_need_it(void **state) {
    use_network("socket", "Socket");
    use_small_gpus("hip7");
    run_on_gpus(2, watch_the_proxy);
    if (SANITIZED)
        return;
    use_small_gpus("cuda");
    run_on_gpus(2, watch_the_proxy);
}

/* The argument names a function that fails once, or is null for a runtime whose user objects end too early. */
static void replay_an_unwatched_graph(struct rank *self) {
    int *ints = sum_ones(self);
    if (self->argument)
        simulator(sim_fail)(self->argument, 0);
    void *graph = capture_sums(gpu_stream, self->comm, ints, COUNT, 1);
    assert_int_equal(simulator(sim_count)().failures, self->argument != NULL);
    simulator(sim_release_user_objects)(graph);
    assert_false(is_proxy_mostly_asleep());
    replay_sum(self, graph, ints, 2);
    hip(hipGraphDestroy, graph);
}

static void the_proxy_stays_awake_if_a_graphs_end_cannot_be_known(void **state) {
    use_network("socket", "Socket");
    use_small_gpus("hip6");
    run_on_gpus(2, replay_an_unwatched_graph);
    use_small_gpus("hip7");
    run_on_gpus(2, replay_an_unwatched_graph, .argument = "hipUserObjectCreate");
    run_on_gpus(2, replay_an_unwatched_graph, .argument = "hipGraphRetainUserObject");
}

static void outlive_the_communicator(struct rank *self) {
    void *graph = capture_sums(gpu_stream, self->comm, sum_ones(self), COUNT, 1);
    meet(self);
    assert_ok(ncclCommDestroy(self->comm));
    self->comm = NULL;
    uint64_t ended = tutti_ended_graph_watches;
    hip(hipGraphDestroy, graph);
    assert_int_equal(tutti_ended_graph_watches, ended + 1);
}

static void a_graph_may_be_destroyed_after_its_communicator(void **state) {
    use_network("socket", "Socket");
    use_small_gpus("hip7");
    run_on_gpus(2, outlive_the_communicator);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_slower_transport_gets_one_warning_with_the_reason),
        TEST(a_way_that_was_asked_for_or_is_the_best_gets_none),
        TEST(a_registered_buffer_that_is_copied_gets_one_warning),
        TEST(another_process_needs_no_peer_access_and_unmaps_before_the_free),
        TEST(partitions_with_one_bus_id_are_different_gpus),
        TEST(the_proxy_sleeps_only_while_no_kernel_can_need_it),
        TEST(the_proxy_stays_awake_if_a_graphs_end_cannot_be_known),
        TEST(a_graph_may_be_destroyed_after_its_communicator),
    };
    return RUN_TESTS(tests, argc, argv);
}
