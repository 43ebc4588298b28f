/* What a launch costs on the simulated GPU, and how the interpreter frames large calls. */
#include "core/comm/comm.h"
#include "core/gpu/gpu.h"
#include "tests/support/fabric.h"
#include "tests/support/gpu.h"
#include "tests/support/trial.h"

#include <stdlib.h>
#include <unistd.h>

enum { COUNT = 64, FRAME = 8192 /* ints */ };

static struct tutti_gpu *gpu_of(const struct rank *self) {
    return (struct tutti_gpu *)self->comm->gpu;
}

static void *on_bus(tutti_gpu_address address) {
    return simulator(sim_bus_address)((void *)address); /* NOLINT(performance-no-int-to-ptr) */
}

static void use_one_channel(const char *runtime) {
    use_simulator(runtime);
    setenv("NCCL_MAX_CTAS", "1", 1);
}

/* The first turn opens the connections. */
static void count_runtime_calls(struct rank *self) {
    int *input = gpu_ints(COUNT, 1), *output = gpu_ints(COUNT, 0);
    hipStream_t streams[] = {gpu_stream, NULL};
    for (int i = 0; i < 8; i++) {
        const long before = simulator(sim_count)().calls;
        assert_ok(i % 2 ? ncclBroadcast(input, output, 2, ncclInt32, 0, self->comm, streams[i / 4])
                        : ncclAllReduce(input, output, 2, ncclInt32, ncclSum, self->comm, streams[i / 4]));
        if (i % 4 >= 2)
            assert_in_range(simulator(sim_count)().calls - before, 3, 4); /* a broadcast may have one buffer */
    }
    hip(hipStreamSynchronize, NULL);
}

static void a_call_makes_at_most_four_calls_of_hip(void **state) {
    use_one_channel("hip7");
    run_on_gpus(2, count_runtime_calls);
}

/* Returns what a sum adds to the counts of fences and barriers. */
static struct sim_counts count_fences(const struct rank *self, size_t count) {
    int *ints = gpu_ints(count, 1);
    const struct sim_counts before = simulator(sim_count)();
    assert_ok(sum_on(gpu_stream, self->comm, ints, count) ?: await_gpu(self->comm));
    const struct sim_counts after = simulator(sim_count)();
    return (struct sim_counts){.barriers = after.barriers - before.barriers,
                               .write_backs = after.write_backs - before.write_backs,
                               .invalidations = after.invalidations - before.invalidations};
}

static void sum_small_and_large(struct rank *self) {
    count_fences(self, 2);
    const struct sim_counts small = count_fences(self, 2);
    assert_int_equal(small.barriers, 1);
    assert_int_equal(small.write_backs + small.invalidations, 0);
    assert_int_equal(count_fences(self, (size_t)40 * FRAME).write_backs, 2); /* to unlock, and to finish */
}

static void no_frame_writes_a_cache_back(void **state) {
    use_one_channel("hip6");
    setenv("NCCL_ALGO", "TwoShot", 1);
    run_on_gpus(2, sum_small_and_large);
}

/* Both ranks are threads, and so share the counts. Each writes back to unlock, and once for all that it sends in place.
 */
static void replay_in_place(struct rank *self) {
    enum { LARGE = 40 * FRAME };
    int *ints = gpu_ints(LARGE, 1);
    assert_ok(sum_on(gpu_stream, self->comm, gpu_ints(1, 1), 1) ?: await_gpu(self->comm));
    meet(self);
    void *graph = capture_sums(gpu_stream, self->comm, ints, LARGE, 1);
    const long before = simulator(sim_count)().write_backs;
    meet(self);
    hip(hipGraphLaunch, graph, gpu_stream);
    assert_gpu_ints(ints, LARGE, 2);
    meet(self);
    assert_int_equal(simulator(sim_count)().write_backs - before, getenv("NCCL_GRAPH_REGISTER") ? 2 : 4);
    hip(hipGraphDestroy, graph);
}

static void a_graph_that_sends_in_place_writes_back_once_for_that(void **state) {
    use_one_channel("hip7");
    setenv("NCCL_ALGO", "TwoShot", 1);
    run_on_gpus(2, replay_in_place, .threads = true);
    setenv("NCCL_GRAPH_REGISTER", "0", 1);
    run_on_gpus(2, replay_in_place, .threads = true);
}

static uint64_t count_reports(const struct rank *self) {
    const struct tutti_gpu_watch *watches = gpu_of(self)->connections.peers[1].conns[TUTTI_COLLECTIVE_CONN]->watches;
    return tutti_gpu_load(&watches[false].reports) + tutti_gpu_load(&watches[true].reports);
}

/* Rank 0 waits for room, then in the interpreter for a frame, and then in a small kernel. */
static void wait_for_a_late_rank(struct rank *self) {
    int *ints = gpu_ints((size_t)8 * FRAME, 1);
    for (int turn = 0; turn < 3; turn++) {
        atomic_int gate = !self->rank;
        simulator(sim_add_gate)(gpu_stream, &gate);
        assert_ok(turn < 2 ? ncclBcast(ints, (size_t)8 * FRAME, ncclInt32, turn, self->comm, gpu_stream)
                           : sum_on(gpu_stream, self->comm, ints, 1));
        while (!self->rank && !count_reports(self))
            usleep(1000);
        const struct sim_counts before = simulator(sim_count)();
        for (const uint64_t first = self->rank ? 0 : count_reports(self);
             !self->rank && count_reports(self) < first + 2;)
            usleep(1000);
        assert_int_equal(simulator(sim_count)().write_backs, before.write_backs);
        assert_int_equal(simulator(sim_count)().invalidations, before.invalidations);
        meet(self);
        gate = 1;
        assert_ok(await_gpu(self->comm));
    }
}

static void a_waiting_kernel_flushes_no_cache(void **state) {
    use_one_channel("hip6");
    run_on_gpus(2, wait_for_a_late_rank);
}

static void do_nothing(struct rank *self) {
    int *ints = gpu_ints(COUNT, 3), *copy = gpu_ints(COUNT, 0);
    assert_ok(ncclBcast(ints, COUNT, ncclInt32, 0, self->comm, gpu_stream));
    assert_ok(ncclAllGather(ints, ints, COUNT, ncclInt32, self->comm, gpu_stream));
    assert_ok(ncclAllReduce(ints, copy, 0, ncclInt32, ncclSum, self->comm, gpu_stream));
    assert_ok(sum_on(gpu_stream, self->comm, ints, COUNT));
    assert_ok(ncclGroupStart());
    assert_ok(ncclSend(ints, COUNT, ncclInt32, 0, self->comm, gpu_stream));
    assert_ok(ncclRecv(ints, COUNT, ncclInt32, 0, self->comm, gpu_stream));
    assert_ok(ncclGroupEnd());
    assert_gpu_ints(ints, COUNT, 3);
    assert_int_equal(simulator(sim_count)().launches, 0);
    assert_ok(ncclAllReduce(ints, copy, COUNT, ncclInt32, ncclSum, self->comm, gpu_stream));
    assert_gpu_ints(copy, COUNT, 3);
    assert_int_equal(simulator(sim_count)().launches, 1);
}

static void a_call_with_nothing_to_do_launches_nothing(void **state) {
    use_one_channel("hip6");
    run_on_gpus(1, do_nothing);
}

static void do_nothing_beside_work(struct rank *self) {
    int *ints = gpu_ints(COUNT, 3), *copy = gpu_ints(COUNT, 0);
    ncclComm_t other = NULL;
    assert_ok(ncclCommSplit(self->comm, 0, 0, &other, NULL));
    for (int turn = 0; turn < 2; turn++) {
        assert_ok(ncclGroupStart());
        assert_ok(ncclAllReduce(ints, turn ? copy : ints, COUNT, ncclInt32, ncclSum, self->comm, gpu_stream));
        assert_ok(ncclAllReduce(ints, turn ? ints : copy, COUNT, ncclInt32, ncclSum, other, gpu_stream));
        assert_ok(ncclGroupEnd());
        assert_gpu_ints(copy, COUNT, 3);
        assert_ok(tuttiCommTestGpu(self->comm) ?: tuttiCommTestGpu(other));
    }
    assert_ok(ncclCommDestroy(other));
}

static void a_rank_with_nothing_to_do_in_a_joint_launch_finishes(void **state) {
    use_one_channel("hip6");
    run_on_gpus(1, do_nothing_beside_work);
}

static void exchange(struct rank *self, int *input, int *output) {
    assert_ok(ncclGroupStart());
    assert_ok(ncclBcast(input, COUNT, ncclInt32, 0, self->comm, gpu_stream));
    assert_ok(ncclSend(input + COUNT, COUNT, ncclInt32, !self->rank, self->comm, gpu_stream));
    assert_ok(ncclRecv(output, COUNT, ncclInt32, !self->rank, self->comm, gpu_stream));
    assert_ok(ncclGroupEnd());
}

/* Once a kernel has the program on the GPU, the one in host memory may be spoilt. */
static void repeat_a_program(struct rank *self) {
    const struct tutti_program_cache *cache = &gpu_of(self)->programs;
    int *input = gpu_ints((size_t)2 * COUNT, self->rank), *output = gpu_ints(COUNT, -1);
    void *graph = NULL;
    exchange(self, input, output);
    const struct tutti_program_buffer *buffer = TAILQ_FIRST(&cache->buffers);
    const size_t used = buffer->used;
    exchange(self, input, output);
    assert_ok(await_gpu(self->comm));
    atomic_int gate = 0;
    simulator(sim_add_gate)(gpu_stream, &gate);
    hip(hipMemsetD8Async, output, 9, COUNT * sizeof *output, gpu_stream);
    exchange(self, input, output);
    assert_int_equal(buffer->used, used);
    memset(buffer->pinned->pointer, -1, used);
    gate = 1;
    assert_gpu_ints(output, COUNT, !self->rank);

    hip(hipStreamBeginCapture, gpu_stream, 0);
    exchange(self, input, output);
    hip(hipStreamEndCapture, gpu_stream, &graph);
    for (int replay = 0; replay < 2; replay++) {
        hip(hipMemsetD8Async, output, 9, COUNT * sizeof *output, gpu_stream);
        hip(hipGraphLaunch, graph, gpu_stream);
        assert_gpu_ints(output, COUNT, !self->rank);
        memset(cache->captured.pinned->pointer, -1, cache->captured.used);
    }
    hip(hipGraphDestroy, graph);
}

static void a_repeated_program_is_read_on_the_gpu(void **state) {
    use_one_channel("hip6");
    run_on_gpus(2, repeat_a_program);
}

/* Each long program differs from all before it, and comes twice. A short one comes between them all. */
static void run_ever_new_programs(struct rank *self) {
    enum { TURNS = 24, CALLS = 400 };
    int *ints = gpu_ints((size_t)2 * (CALLS + 2 * TURNS), 0);
    long held = 0;
    for (int turn = 0; turn < 4 * TURNS; turn++) {
        int *source = ints + (ptrdiff_t)(turn / 2 * 2);
        held = turn == 2 * TURNS ? simulator(sim_count)().held : held;
        gpu_copy(source, &turn, sizeof turn);
        assert_ok(ncclGroupStart());
        for (int i = 0; i < CALLS; i++)
            assert_ok(ncclBroadcast(source, source + 1 + i, 1, ncclInt32, 0, self->comm, gpu_stream));
        assert_ok(ncclGroupEnd());
        assert_ok(ncclBroadcast(ints + CALLS, ints, 1, ncclInt32, 0, self->comm, gpu_stream));
        assert_gpu_ints(source + 1, CALLS, turn);
    }
    assert_int_equal(simulator(sim_count)().held, held);
}

static void the_memory_for_programs_is_used_again(void **state) {
    use_one_channel("hip6");
    setenv("SIM_GPU_THREADS", "64", 1);
    run_on_gpus(1, run_ever_new_programs);
}

/* Returns the frames that the GPU has sent to the other rank on a channel. */
static uint64_t count_frames(const struct rank *self, int channel) {
    const struct tutti_gpu_state *state = on_bus(gpu_of(self)->kernel.state);
    return tutti_gpu_load(&state->peers[!self->rank].cursors[channel][true].frames);
}

/* Rank 0 sends much, and rank 1 little. */
static void exchange_unevenly(struct rank *self) {
    const size_t sizes[] = {(size_t)6 * FRAME, 1024}, starts[] = {0, 0};
    size_t sent[2] = {0}, received[2] = {0};
    sent[!self->rank] = sizes[self->rank];
    received[!self->rank] = sizes[!self->rank];
    int *input = gpu_ints(sizes[0], self->rank + 5), *output = gpu_ints(sizes[0], 0);
    assert_ok(ncclAllToAllv(input, sent, starts, output, received, starts, ncclInt32, self->comm, gpu_stream));
    assert_gpu_ints(output, received[!self->rank], !self->rank + 5);
    for (int channel = 0; channel < 2; channel++)
        assert_int_equal(count_frames(self, channel), self->rank ? 1 : 3);
}

static void an_all_to_all_v_fills_its_frames_and_spreads_short_shares(void **state) {
    use_simulator("hip6");
    setenv("NCCL_MAX_CTAS", "2", 1);
    run_on_gpus(2, exchange_unevenly);
}

static void send_ahead(struct rank *self) {
    enum { LARGE = 24 * FRAME };
    int *ints = gpu_ints(LARGE, 1);
    assert_ok(sum_on(gpu_stream, self->comm, gpu_ints(1, 1), 1) ?: await_gpu(self->comm));
    const uint64_t before = count_frames(self, 0);
    if (self->rank)
        meet(self);
    assert_ok(sum_on(gpu_stream, self->comm, ints, LARGE));
    while (!self->rank && count_frames(self, 0) < before + 2)
        usleep(1000);
    if (!self->rank)
        meet(self);
    assert_gpu_ints(ints, LARGE, 2);
}

static void a_two_shot_sends_its_next_slice_before_it_reduces(void **state) {
    use_one_channel("hip6");
    setenv("NCCL_ALGO", "TwoShot", 1);
    run_on_gpus(2, send_ahead);
}

/* The last share ends in a slice of a few bytes. */
static void try_long_two_shots(struct rank *self) {
    for (int i = 0; i < 4; i++)
        run_trial(&(struct trial_form){TUTTI_ALL_REDUCE, ncclFloat32, i % 2 ? ncclAvg : TUTTI_PRE_MUL_SUM,
                                       (size_t)33 * FRAME + 35, .in_place = i / 2 ? 5 : 2, .mapped = i ? 3 : 0,
                                       .bias = i == 1, .seed = (uint64_t)i},
                  self->comm);
}

static void a_pipelined_two_shot_is_right_on_every_transport(void **state) {
    use_one_channel("hip6");
    setenv("NCCL_ALGO", "TwoShot", 1);
    run_on_gpus(3, try_long_two_shots, .threads = true);
    assert_contains(run_ranks(3, try_long_two_shots, .before = enter_gpu_with_one_bad_pair),
                    "goes through the network");
}

/* A round has more data than the least staging. Unlike sockets, the model fabric buffers nothing. */
static void sum_many_passes(struct rank *self) {
    enum { LARGE = 384 * FRAME };
    int *ints = gpu_ints(LARGE, 1);
    assert_ok(sum_on(gpu_stream, self->comm, ints, LARGE) ?: await_gpu(self->comm));
    assert_gpu_ints(ints, LARGE, 2);
}

static void a_pipelined_two_shot_has_enough_staging_for_the_network(void **state) {
    use_simulator("hip6");
    create_fabric();
    use_model_network(1, 1);
    setenv("SIM_GPU_UNITS", "64", 1);
    setenv("SIM_GPU_THREADS", "64", 1);
    setenv("NCCL_ALGO", "TwoShot", 1);
    setenv("TUTTI_TIMEOUT", "30", 1);
    run_ranks(2, sum_many_passes, .before = enter_gpu_with_one_bad_pair);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_call_makes_at_most_four_calls_of_hip),
        TEST(no_frame_writes_a_cache_back),
        TEST(a_graph_that_sends_in_place_writes_back_once_for_that),
        TEST(a_waiting_kernel_flushes_no_cache),
        TEST(a_call_with_nothing_to_do_launches_nothing),
        TEST(a_rank_with_nothing_to_do_in_a_joint_launch_finishes),
        TEST(a_repeated_program_is_read_on_the_gpu),
        TEST(the_memory_for_programs_is_used_again),
        TEST(an_all_to_all_v_fills_its_frames_and_spreads_short_shares),
        TEST(a_two_shot_sends_its_next_slice_before_it_reduces),
        TEST(a_pipelined_two_shot_is_right_on_every_transport),
        TEST(a_pipelined_two_shot_has_enough_staging_for_the_network),
    };
    return RUN_TESTS(tests, argc, argv);
}
