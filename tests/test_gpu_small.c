/* The small kernels on the simulated GPU: alone, in graphs, and against ranks that run the interpreter. */
#include "core/comm/comm.h"
#include "core/gpu/gpu.h"
#include "tests/support/command.h"
#include "tests/support/gpu.h"
#include "tests/support/trial.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define KIB (1024 / sizeof(int))

static long count_small(void) {
    return simulator(sim_count)().small_launches;
}

static void use_two_channels(void) {
    use_simulator("hip7");
    setenv("NCCL_MAX_CTAS", "2", 1);
}

/* Rank r's element i is r + 3 i. */
static int *make_input(const struct rank *self, size_t count) {
    int *ints = gpu_allocate((count + 1) * sizeof *ints), *values = malloc(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = self->rank + 3 * (int)i;
    gpu_copy(ints, values, count * sizeof *values);
    free(values);
    return ints;
}

struct call {
    enum tutti_collective collective;
    bool in_place;
    size_t count;
    int *input, *output;
};

static size_t count_output(const struct rank *self, const struct call *call) {
    return call->count * (call->collective == TUTTI_ALL_GATHER ? (size_t)self->nranks : 1);
}

static void allocate(const struct rank *self, struct call *call) {
    const size_t own = (size_t)self->rank * call->count, all = (size_t)self->nranks * call->count;
    call->input = make_input(self, call->collective == TUTTI_REDUCE_SCATTER ? all : call->count);
    call->output = gpu_ints(count_output(self, call) + 1, -1);
    if (call->in_place && call->collective == TUTTI_ALL_GATHER) {
        gpu_copy(call->output + own, call->input, call->count * sizeof(int));
        call->input = call->output + own;
    } else if (call->in_place) {
        call->output = call->input + (call->collective == TUTTI_REDUCE_SCATTER ? own : 0);
    }
}

static void make_call(const struct rank *self, const struct call *call) {
    if (call->collective == TUTTI_ALL_GATHER)
        assert_ok(ncclAllGather(call->input, call->output, call->count, ncclInt32, self->comm, gpu_stream));
    else
        assert_ok((call->collective == TUTTI_ALL_REDUCE ? ncclAllReduce : ncclReduceScatter)(
            call->input, call->output, call->count, ncclInt32, ncclSum, self->comm, gpu_stream));
}

static void check(const struct rank *self, const struct call *call) {
    const int count = (int)call->count, ranks = self->nranks;
    const int first = call->collective == TUTTI_REDUCE_SCATTER ? self->rank * count : 0;
    int *values = calloc(count_output(self, call), sizeof *values);
    gpu_copy(values, call->output, count_output(self, call) * sizeof *values);
    for (int i = 0; i < (int)count_output(self, call); i++)
        if (values[i] != (call->collective == TUTTI_ALL_GATHER ? i / count + 3 * (i % count)
                                                               : ranks * (ranks - 1) / 2 + 3 * ranks * (first + i)))
            fail_msg("element %d of %s of %d is %d", i, tutti_collective_names[call->collective], count, values[i]);
    if (!call->in_place)
        assert_gpu_ints(call->output + count_output(self, call), 1, -1);
    free(values);
}

/* Returns whether a small kernel ran the call. */
static bool run(const struct rank *self, struct call call) {
    const long before = count_small();
    allocate(self, &call);
    make_call(self, &call);
    check(self, &call);
    return count_small() > before;
}

static void try_each_shape(struct rank *self) {
    static const size_t counts[] = {1, 2, 259, 5 * KIB + 1};
    for (size_t i = 0; i < TUTTI_LENGTH(counts); i++) {
        assert_true(run(self, (struct call){TUTTI_ALL_REDUCE, .count = counts[i], .in_place = i % 2}));
        assert_true(run(self, (struct call){TUTTI_REDUCE_SCATTER, .count = counts[i], .in_place = i / 2}));
        assert_true(run(self, (struct call){TUTTI_ALL_GATHER, .count = counts[i], .in_place = !(i % 2)}));
    }
    assert_true(run(self, (struct call){TUTTI_ALL_REDUCE, .count = 75 * KIB + 1, .in_place = self->nranks % 2}));
}

static void they_run_on_two_to_eight_ranks(void **state) {
    use_two_channels();
    setenv("NCCL_DEBUG", "TRACE", 1);
    for (int ranks = 2; ranks <= 8; ranks++)
        assert_contains(run_on_gpus(ranks, try_each_shape),
                        ranks == 2 ? "AllReduce of 19201 int32 as Direct" : "AllReduce of 19201 int32 as TwoShot");
}

static void they_run_through_pinned_memory_on_gpus_without_peer_access(void **state) {
    use_two_channels();
    setenv("SIM_GPUS", "gfx1201,gfx1201,gfx1201", 1);
    setenv("SIM_GPU_LINK", "none", 1);
    setenv("NCCL_DEBUG", "INFO", 1);
    assert_contains(run_on_gpus(3, try_each_shape), "rank 0's GPU reaches rank 1 through pinned host memory");
}

static void try_the_limits(struct rank *self) {
    const size_t largest = self->nranks == 2 ? 512 * KIB : 1024 * KIB, share = largest / (size_t)self->nranks;
    assert_true(run(self, (struct call){TUTTI_ALL_REDUCE, .count = largest}));
    assert_true(run(self, (struct call){TUTTI_ALL_GATHER, .count = share}));
    assert_false(run(self, (struct call){TUTTI_ALL_REDUCE, .count = largest + 1}));
    assert_false(run(self, (struct call){TUTTI_REDUCE_SCATTER, .count = share + 1}));
}

static void full_sized_blocks_take_calls_up_to_the_limit(void **state) {
    use_two_channels();
    setenv("SIM_GPU_THREADS", "1024", 1);
    run_on_gpus(2, try_the_limits);
    run_on_gpus(8, try_the_limits);
}

/* Some shares of these are empty, or end within a word. */
static void try_tiny_two_shots(struct rank *self) {
    for (size_t count = 1; count < 24; count += 2) {
        run(self, (struct call){TUTTI_ALL_REDUCE, .count = count, .in_place = count % 3});
        run_trial(
            &(struct trial_form){TUTTI_ALL_REDUCE, count % 4 == 1 ? ncclInt8 : ncclBfloat16, ncclAvg, .count = count},
            self->comm);
    }
    assert_true(run(self, (struct call){TUTTI_ALL_REDUCE, .count = 5}));
}

static void a_two_shot_may_have_empty_shares(void **state) {
    use_two_channels();
    setenv("NCCL_ALGO", "TwoShot", 1);
    run_on_gpus(4, try_tiny_two_shots);
}

/* Each rank in turn makes its calls as a group. A broadcast's frames come between the shots. */
static void mix_kernels(struct rank *self) {
    int *ints = gpu_ints(KIB, self->rank);
    for (int turn = 0; turn < self->nranks; turn++) {
        struct call calls[] = {{TUTTI_ALL_REDUCE, .count = 3},
                               {TUTTI_ALL_REDUCE, .count = 80 * KIB + 3, .in_place = true},
                               {TUTTI_ALL_GATHER, .count = 700},
                               {TUTTI_REDUCE_SCATTER, .count = 701}};
        const bool groups = self->rank == turn;
        for (size_t i = 0; i < TUTTI_LENGTH(calls); i++)
            allocate(self, &calls[i]);
        const long before = count_small();
        assert_ok(groups ? ncclGroupStart() : ncclSuccess);
        for (size_t i = 0; i < TUTTI_LENGTH(calls); i++) {
            make_call(self, &calls[i]);
            for (size_t frames = 0; frames < 3 * i; frames++)
                assert_ok(ncclBcast(ints, KIB, ncclInt32, 1, self->comm, gpu_stream));
        }
        assert_ok(groups ? ncclGroupEnd() : ncclSuccess);
        for (size_t i = 0; i < TUTTI_LENGTH(calls); i++)
            check(self, &calls[i]);
        const bool has_network = ((const struct tutti_gpu *)self->comm->gpu)->connections.has_network;
        assert_int_equal(count_small() - before, groups || has_network ? 0 : TUTTI_LENGTH(calls));
    }
    assert_gpu_ints(ints, KIB, 1);
}

static void ranks_may_differ_in_the_kernel_that_they_use(void **state) {
    use_two_channels();
    setenv("SIM_GPU_SEED", format_text("%d", (int)(test_seed() % 1000 + 1)), 1);
    run_on_gpus(3, mix_kernels);
}

static void some_pairs_may_use_the_network(void **state) {
    use_two_channels();
    setenv("NCCL_DEBUG", "INFO", 1);
    assert_int_equal(
        count_occurrences(run_ranks(3, mix_kernels, .before = enter_gpu_with_one_bad_pair), "over the network, staged"),
        2);
}

/* The graph holds the communicator's first calls. */
static void replay(struct rank *self) {
    struct call calls[] = {
        {TUTTI_ALL_REDUCE, .count = 2}, {TUTTI_ALL_GATHER, .count = 300}, {TUTTI_ALL_REDUCE, .count = 80 * KIB}};
    void *graph = NULL;
    for (size_t i = 0; i < TUTTI_LENGTH(calls); i++)
        allocate(self, &calls[i]);
    hip(hipStreamBeginCapture, gpu_stream, 0);
    for (size_t i = 0; i < TUTTI_LENGTH(calls); i++)
        make_call(self, &calls[i]);
    hip(hipStreamEndCapture, gpu_stream, &graph);
    for (size_t turn = 1; turn <= 3; turn++) {
        for (size_t i = 0; i < TUTTI_LENGTH(calls); i++)
            hip(hipMemsetD8Async, calls[i].output, 0, calls[i].count * sizeof(int), gpu_stream);
        hip(hipGraphLaunch, graph, gpu_stream);
        for (size_t i = 0; i < TUTTI_LENGTH(calls); i++)
            check(self, &calls[i]);
        assert_true(run(self, (struct call){TUTTI_REDUCE_SCATTER, .count = turn}));
    }
    assert_int_equal(count_small(), 3 * (TUTTI_LENGTH(calls) + 1));
    hip(hipGraphDestroy, graph);
}

static void they_replay_between_other_calls(void **state) {
    use_two_channels();
    run_on_gpus(3, replay);
    setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", 1);
    run_on_gpus(3, replay);
}

/* Nothing orders the two streams' replays of one call. */
static void replay_on_two_streams(struct rank *self) {
    enum { REPLAYS = 12, COUNT = 600 };
    int *ints = gpu_ints(COUNT, 1);
    hipStream_t streams[] = {gpu_stream, new_stream()};
    struct call call = {TUTTI_ALL_REDUCE, .count = COUNT};
    void *graph = NULL;
    assert_ok(sum_on(gpu_stream, self->comm, ints, COUNT) ?: await_gpu(self->comm));
    allocate(self, &call);
    hip(hipStreamBeginCapture, gpu_stream, 0);
    make_call(self, &call);
    hip(hipStreamEndCapture, gpu_stream, &graph);
    usleep(self->rank ? 20 * 1000 : 0); /* so that rank 0's first two meet */
    for (int i = 0; i < REPLAYS; i++)
        hip(hipGraphLaunch, graph, streams[i % 2]);
    assert_ok(await_gpu(self->comm));
    gpu_stream = streams[1];
    assert_ok(await_gpu(self->comm));
    check(self, &call);
    assert_true(run(self, (struct call){TUTTI_ALL_GATHER, .count = COUNT}));
    hip(hipGraphDestroy, graph);
}

static void unordered_replays_take_turns(void **state) {
    use_two_channels();
    setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", 1);
    setenv("TUTTI_TIMEOUT", "20", 1);
    run_on_gpus(2, replay_on_two_streams);
}

static int *warm_up(struct rank *self) {
    int *ints = gpu_ints(KIB, 1);
    assert_ok(sum_on(gpu_stream, self->comm, gpu_ints(1, 1), 1) ?: await_gpu(self->comm));
    meet(self);
    return ints;
}

/* Rank 1's broadcast only sends, or only receives. */
static void differ_in_kind(struct rank *self) {
    const int root = *(const int *)self->argument;
    int *ints = warm_up(self);
    ncclResult_t result = self->rank ? ncclBcast(ints, 4, ncclInt32, root, self->comm, gpu_stream)
                                     : sum_on(gpu_stream, self->comm, ints, 4);
    assert_error(result ?: await_change(self->comm, ncclSuccess), ncclInvalidUsage, "AllReduce #2 (count 4, int32");
    assert_contains(ncclGetLastError(NULL), "Broadcast #2 (count 4, int32");
    assert_gpu_ints(ints, KIB, 1);
}

/* Both broadcasts only send, so the next call is the first to look. */
static void differ_earlier(struct rank *self) {
    int *ints = warm_up(self);
    ncclResult_t result = ncclBcast(ints, 4, ncclInt32, self->rank, self->comm, gpu_stream);
    assert_error(result ?: sum_on(gpu_stream, self->comm, ints, 4) ?: await_gpu(self->comm), ncclInvalidUsage, "Broadcast #2");
    assert_gpu_ints(ints, KIB, 1);
}

/* The data fits, and has the right flags. */
static void differ_in_operator(struct rank *self) {
    int *ints = warm_up(self);
    assert_error(ncclAllReduce(ints, ints, KIB, ncclInt32, self->rank ? ncclMax : ncclSum, self->comm, gpu_stream)
                     ?: await_gpu(self->comm),
                 ncclInvalidUsage, "int32, max");
    assert_gpu_ints(ints, KIB, 1);
}

static void calls_that_differ_are_found_and_take_in_nothing(void **state) {
    use_two_channels();
    for (int root = 0; root < 2; root++)
        run_on_gpus(2, differ_in_kind, .argument = &root);
    run_on_gpus(2, differ_earlier);
    run_on_gpus(2, differ_in_operator);
}

/* Rank 1's GPU stops for good once it has sent a shot of 8 bytes, and before rank 0 begins. */
static int *stop_after_one_shot(struct rank *self, size_t count) {
    int *ints = warm_up(self);
    if (self->rank) {
        simulator(sim_freeze_after_posts)(2 + TUTTI_GPU_HEADER_WORDS);
        assert_ok(sum_on(gpu_stream, self->comm, ints, count));
        while (!simulator(sim_count)().frozen)
            usleep(1000);
    }
    meet(self);
    return ints;
}

static void finish_alone(struct rank *self) {
    int *ints = stop_after_one_shot(self, 2);
    if (!self->rank) {
        assert_ok(sum_on(gpu_stream, self->comm, ints, 2) ?: await_gpu(self->comm));
        assert_gpu_ints(ints, 2, 2);
    }
    meet(self);
    if (self->rank)
        die(self);
}

static void one_shot_needs_one_trip_one_way(void **state) {
    use_two_channels();
    setenv("TUTTI_TIMEOUT", "20", 1);
    run_on_gpus(2, finish_alone);
}

static void leave_between_shots(struct rank *self) {
    int *ints = stop_after_one_shot(self, 4);
    if (!self->rank)
        assert_ok(sum_on(gpu_stream, self->comm, ints, 4));
    meet(self);
    if (self->rank) {
        tutti_control_stop(&self->comm->control); /* which says goodbye */
        _exit(0);
    }
    assert_error(await_gpu(self->comm), ncclRemoteError, "AllReduce #2");
}

static void a_rank_that_leaves_between_two_shots_is_missed(void **state) {
    use_two_channels();
    setenv("NCCL_ALGO", "TwoShot", 1);
    run_on_gpus(2, leave_between_shots);
}

static void ask_while_held_up(struct rank *self) {
    int *ints = warm_up(self);
    atomic_int gate = 0;
    simulator(sim_add_gate)(gpu_stream, &gate);
    assert_ok(sum_on(gpu_stream, self->comm, ints, KIB));
    assert_int_equal(tuttiCommTestGpu(self->comm), ncclInProgress);
    gate = 1;
    while (tuttiCommTestGpu(self->comm) == ncclInProgress)
        usleep(100);
    assert_int_equal(((const int *)simulator(sim_bus_address)(ints))[KIB - 1], 2);
}

static void the_communicator_knows_when_one_has_ended(void **state) {
    use_two_channels();
    run_on_gpus(2, ask_while_held_up);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(they_run_on_two_to_eight_ranks),
        TEST(they_run_through_pinned_memory_on_gpus_without_peer_access),
        TEST(full_sized_blocks_take_calls_up_to_the_limit),
        TEST(a_two_shot_may_have_empty_shares),
        TEST(ranks_may_differ_in_the_kernel_that_they_use),
        TEST(some_pairs_may_use_the_network),
        TEST(they_replay_between_other_calls),
        TEST(unordered_replays_take_turns),
        TEST(calls_that_differ_are_found_and_take_in_nothing),
        TEST(one_shot_needs_one_trip_one_way),
        TEST(a_rank_that_leaves_between_two_shots_is_missed),
        TEST(the_communicator_knows_when_one_has_ended),
    };
    return RUN_TESTS(tests, argc, argv);
}
