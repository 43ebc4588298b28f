/* On the simulated GPU, replays keep their place in the order of calls, and set-up waits behind nothing. */
#include "tests/support/gpu.h"
#include "tests/support/network_trials.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum { COUNT = 64, TIME_TO_OVERTAKE = 20 * 1000 };

static void use_small_gpus(const char *runtime, const char *queues) {
    use_simulator(runtime);
    setenv("SIM_GPU_THREADS", "64", 1);
    setenv("SIM_GPU_QUEUES", queues, 1);
}

/* Null stands for a plain call. */
static void issue(struct rank *self, void *graph, hipStream_t stream, int *ints) {
    assert_int_equal(graph ? try_hip(hipGraphLaunch, graph, stream) : (int)sum_on(stream, self->comm, ints, COUNT), 0);
}

/* Rank 0's first piece of work is held up, so that its second could overtake it. The first capture opens the port. */
static void mix_replays_and_calls(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1), expected = 1;
    hipStream_t side = new_stream();
    void *graphs[] = {NULL, capture_sums(side, self->comm, ints, COUNT, 1),
                      capture_sums(side, self->comm, ints, COUNT, 2)};
    static const int pairs[][2] = {{2, 1}, {1, 0}, {0, 2}};
    for (int i = 0; i < 3; i++) {
        atomic_int gate = self->rank;
        simulator(sim_add_gate)(side, &gate);
        issue(self, graphs[pairs[i][0]], side, ints);
        issue(self, graphs[pairs[i][1]], gpu_stream, ints);
        usleep(TIME_TO_OVERTAKE);
        gate = 1;
        assert_ok(await_gpu(self->comm));
        assert_gpu_ints(ints, COUNT, expected <<= (pairs[i][0] ?: 1) + (pairs[i][1] ?: 1));
    }
    hip(hipGraphDestroy, graphs[1]);
    hip(hipGraphDestroy, graphs[2]);
}

static void replays_and_calls_run_in_the_order_of_issue(void **state) {
    static const char *const runtimes[] = {"hip7", "hip6", "hip5", "cuda"};
    for (int i = 0; i < (SANITIZED ? 3 : 4); i++) {
        use_small_gpus(runtimes[i], "8");
        run_on_gpus(2, mix_replays_and_calls);
    }
}

/* One capture has calls on two streams, with a call of another capture between them. */
static void capture_two_at_once(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1);
    hipStream_t branch = new_stream();
    void *event, *graph;
    hip(hipEventCreateWithFlags, &event, 0);
    hip(hipStreamBeginCapture, gpu_stream, 0);
    hip(hipEventRecord, event, gpu_stream);
    hip(hipStreamWaitEvent, branch, event, 0);
    assert_ok(ncclAllReduce(ints, ints + 1, 1, ncclInt32, ncclSum, self->comm, gpu_stream));
    hip(hipGraphDestroy, capture_sums(new_stream(), self->comm, ints, COUNT, 1));
    assert_ok(ncclAllReduce(ints + 1, ints + 2, 1, ncclInt32, ncclSum, self->comm, branch));
    hip(hipEventRecord, event, branch);
    hip(hipStreamWaitEvent, gpu_stream, event, 0);
    hip(hipStreamEndCapture, gpu_stream, &graph);
    hip(hipGraphLaunch, graph, gpu_stream);
    assert_gpu_ints(ints + 2, 1, 4);
    hip(hipGraphDestroy, graph);
    hip(hipEventDestroy, event);
}

static void captures_that_are_open_together_each_keep_their_order(void **state) {
    use_small_gpus("hip7", "8");
    run_on_gpus(2, capture_two_at_once);
}

static void *open_later(void *gate) {
    usleep(TIME_TO_OVERTAKE);
    *(atomic_int *)gate = 1;
    return NULL;
}

static void destroy_behind_a_replay(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1);
    void *graph = capture_sums(gpu_stream, self->comm, ints, COUNT, 1);
    atomic_int gate = 0;
    pthread_t opener;
    simulator(sim_add_gate)(gpu_stream, &gate);
    hip(hipGraphLaunch, graph, gpu_stream);
    assert_int_equal(pthread_create(&opener, NULL, open_later, &gate), 0);
    assert_ok(ncclCommDestroy(self->comm));
    self->comm = NULL;
    assert_gpu_ints(ints, COUNT, 2);
    pthread_join(opener, NULL);
    hip(hipGraphDestroy, graph);
}

static void destroy_waits_for_a_replay(void **state) {
    use_small_gpus("hip7", "8");
    use_network("socket", "Socket");
    run_on_gpus(2, destroy_behind_a_replay);
}

static void count_events(struct rank *self) {
    enum { CALLS = 5 };
    const bool mixes = !self->argument;
    int *ints = gpu_ints(COUNT, 1);
    for (int i = 0; i < CALLS; i++)
        assert_ok(sum_on(gpu_stream, self->comm, ints, COUNT));
    assert_int_equal(simulator(sim_count)().event_calls, 0);
    hip(hipGraphDestroy, capture_sums(gpu_stream, self->comm, ints, COUNT, CALLS));
    assert_int_equal(simulator(sim_count)().event_nodes, mixes ? 2 + CALLS : 0);
    assert_ok(sum_on(gpu_stream, self->comm, ints, COUNT));
    assert_int_equal(simulator(sim_count)().event_calls, mixes);
}

static void count_events_with_one_graph(struct rank *self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.graphUsageMode = 1;
    assert_ok(ncclCommInitRankConfig(&self->comm, self->nranks, self->id, self->rank, &config));
    count_events(self);
}

static void only_those_that_capture_pay_for_the_order(void **state) {
    use_small_gpus("hip6", "8");
    run_on_gpus(2, count_events);
    run_on_gpus(2, count_events_with_one_graph, .joins_by_itself = true, .argument = "unordered");
    setenv("NCCL_GRAPH_MIXING_SUPPORT", "1", 1);
    run_on_gpus(2, count_events_with_one_graph, .joins_by_itself = true);
    setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", 1);
    run_on_gpus(2, count_events, .argument = "unordered");
}

/* The GPU's only queue is stuck throughout. The graph that opened the collectives' port is never replayed. */
static void set_up_on_a_stuck_gpu(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1), *received = gpu_ints(COUNT, 0);
    atomic_int gate = 0;
    simulator(sim_add_gate)(new_stream(), &gate);
    hip(hipGraphDestroy, capture_sums(gpu_stream, self->comm, ints, COUNT, 1));
    assert_ok(self->rank ? ncclSuccess : ncclGroupStart());
    assert_ok(sum_on(gpu_stream, self->comm, ints, COUNT));
    assert_ok(self->rank ? ncclRecv(received, COUNT, ncclInt32, 0, self->comm, gpu_stream)
                         : ncclSend(received, COUNT, ncclInt32, 1, self->comm, gpu_stream));
    assert_ok(self->rank ? ncclSuccess : ncclGroupEnd());
    meet(self);
    usleep(self->rank ? 0 : TIME_TO_OVERTAKE); /* rank 1 looks at memory that has yet to be cleared */
    gate = 1;
    assert_ok(await_gpu(self->comm));
    assert_gpu_ints(ints, COUNT, 2);
    assert_gpu_ints(received, COUNT, 0);
}

static void set_up_waits_behind_no_kernel(void **state) {
    use_small_gpus("hip7", "1");
    run_on_gpus(2, set_up_on_a_stuck_gpu);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(replays_and_calls_run_in_the_order_of_issue),
        TEST(captures_that_are_open_together_each_keep_their_order),
        TEST(destroy_waits_for_a_replay),
        TEST(only_those_that_capture_pay_for_the_order),
        TEST(set_up_waits_behind_no_kernel),
    };
    return RUN_TESTS(tests, argc, argv);
}
