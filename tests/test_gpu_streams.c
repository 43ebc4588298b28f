/* How calls on the simulated GPU are ordered: streams, groups, graphs, and ranks that share a process or a GPU. */
#include "tests/support/gpu.h"
#include "tests/support/network_trials.h"
#include "tests/support/trial.h"

#include <stdlib.h>
#include <unistd.h>

enum { COUNT = 50000, NOT_READY = 600, RANKS = 6 };

static ncclResult_t sum(ncclComm_t comm, const int *input, int *output, hipStream_t stream) {
    return ncclAllReduce(input, output, COUNT, ncclInt32, ncclSum, comm, stream);
}

static long count_launches(void) {
    return simulator(sim_count)().launches;
}

static void run_ahead(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1), device = -1;
    assert_ok(sum(self->comm, ints, ints, gpu_stream));
    hip(hipSetDevice, 5);
    if (self->rank)
        meet(self);
    for (int i = 0; i < 4; i++)
        assert_ok(sum(self->comm, ints, ints, gpu_stream));
    if (!self->rank) {
        assert_int_equal(try_hip(hipStreamQuery, gpu_stream), NOT_READY);
        meet(self);
    }
    assert_gpu_ints(ints, COUNT, 32);
    assert_int_equal(try_hip(hipGetLastError, 0), 0);
    hip(hipGetDevice, &device);
    assert_int_equal(device, 5);
    assert_ok(ncclCommCuDevice(self->comm, &device));
    assert_int_equal(device, self->rank);
}

static void calls_return_at_once_and_leave_the_current_device(void **state) {
    use_simulator("hip7");
    run_on_gpus(2, run_ahead);
}

static void change_streams(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1);
    hipStream_t streams[] = {new_stream(), NULL, new_stream(), gpu_stream};
    for (int i = 0; i < 12; i++)
        assert_ok(sum(self->comm, ints, ints, streams[i % 4]));
    assert_gpu_ints(ints, COUNT, 1 << 12);
}

static void calls_keep_their_order_across_streams(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPU_SEED", "2", 1);
    run_on_gpus(2, change_streams);
}

/* Each collective takes the last one's output, in slices that belong to other blocks. */
static void chain_in_a_group(struct rank *self) {
    size_t share = COUNT / (size_t)self->nranks;
    int *a = gpu_ints(COUNT, 0), *b = gpu_ints(COUNT, 0), *message = gpu_ints(COUNT, self->rank),
        *copy = gpu_ints(COUNT, 0);
    int *received = gpu_ints(COUNT, -1), next = (self->rank + 1) % self->nranks;
    int previous = (self->rank + self->nranks - 1) % self->nranks;
    hipStream_t other = new_stream();
    long launches = count_launches();
    hip(hipMemsetD8Async, a, 1, COUNT * sizeof *a, other);
    assert_ok(ncclGroupStart());
    assert_ok(ncclRecv(received, COUNT, ncclInt32, previous, self->comm, gpu_stream));
    assert_ok(ncclReduceScatter(a, b + 1, share, ncclInt32, ncclSum, self->comm, other));
    assert_ok(ncclAllGather(b + 1, a, share, ncclInt32, self->comm, gpu_stream));
    assert_ok(sum(self->comm, a, b, other));
    assert_ok(ncclSend(message, COUNT, ncclInt32, next, self->comm, gpu_stream));
    assert_ok(ncclSend(message, COUNT, ncclInt32, self->rank, self->comm, gpu_stream));
    assert_ok(ncclRecv(copy, COUNT, ncclInt32, self->rank, self->comm, gpu_stream));
    assert_ok(ncclGroupEnd());
    gpu_stream = other;
    assert_gpu_ints(b, COUNT, 0x01010101 * self->nranks * self->nranks);
    assert_gpu_ints(received, COUNT, previous);
    assert_gpu_ints(copy, COUNT, self->rank);
    assert_int_equal(count_launches(), launches + 1);
}

static void a_group_is_one_launch_on_all_its_streams(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPU_SEED", "3", 1);
    run_on_gpus(4, chain_in_a_group);
}

static size_t message_count(int from, int to, int number) {
    return (size_t)(from * 7919 + to * 104729 + number * 31337) % (number ? 300 : 150000);
}

/* Rank 0 makes its calls one at a time and backwards, and the others theirs in one group. */
static void exchange_messages(struct rank *self) {
    enum { EACH = 3, ROOM = 150000 };
    int *buffers[RANKS][EACH][2] = {{{NULL}}};
    void *handle;
    for (int i = 0; i < self->nranks * EACH * 2; i++)
        buffers[i / 2 / EACH][i / 2 % EACH][i % 2] = gpu_ints(ROOM, i % 2 ? self->rank * 10 + i / 2 % EACH : -1);
    assert_ok(ncclCommRegister(self->comm, buffers[2][0][1], ROOM * sizeof(int), &handle));
    assert_ok(self->rank ? ncclGroupStart() : ncclSuccess);
    for (int peer = self->nranks - 1; peer >= 0; peer--) {
        for (int i = 0; i < 2 * EACH && peer != self->rank; i++) {
            int number = i % EACH, *buffer = buffers[peer][number][i / EACH];
            if (i / EACH)
                assert_ok(
                    ncclSend(buffer, message_count(self->rank, peer, number), ncclInt32, peer, self->comm, gpu_stream));
            else
                assert_ok(
                    ncclRecv(buffer, message_count(peer, self->rank, number), ncclInt32, peer, self->comm, gpu_stream));
        }
    }
    assert_ok(self->rank ? ncclGroupEnd() : ncclSuccess);
    for (int i = 0; i < self->nranks * EACH; i++) {
        size_t count = i / EACH == self->rank ? 0 : message_count(i / EACH, self->rank, i % EACH);
        assert_gpu_ints(buffers[i / EACH][i % EACH][0], count, i / EACH * 10 + i % EACH);
        assert_gpu_ints(buffers[i / EACH][i % EACH][0] + count, 1, -1);
    }
}

static void messages_match_whatever_their_order(void **state) {
    use_simulator("hip6");
    run_on_gpus(4, exchange_messages);
    use_network("socket", "Socket");
    run_on_gpus(3, exchange_messages);
}

/* Rank r sends some 3000 (r + p) elements to rank p, and receives them one place further on in the same buffer. */
static void exchange_overlapping_shares(struct rank *self) {
    size_t counts[RANKS], sent_at[RANKS], received_at[RANKS], total = 0;
    for (int peer = 0; peer < self->nranks; total += counts[peer++]) {
        counts[peer] = (size_t)(self->rank + peer) * 3001;
        received_at[peer] = (sent_at[peer] = total) + 1;
    }
    int *ints = gpu_ints(total + 1, self->rank);
    assert_ok(ncclAllToAllv(ints, counts, sent_at, ints, counts, received_at, ncclInt32, self->comm, gpu_stream));
    for (int peer = 0; peer < self->nranks; peer++)
        assert_gpu_ints(ints + received_at[peer], counts[peer], peer);
    assert_ok(
        ncclAllReduce(self->rank ? ints : NULL, self->rank ? ints : NULL, 0, ncclInt32, ncclSum, self->comm, NULL));
    ints = gpu_ints(COUNT, 1);
    assert_ok(sum(self->comm, ints, ints, gpu_stream));
    assert_ok(await_gpu(self->comm));
}

static void uneven_overlapping_and_empty_calls_work(void **state) {
    use_simulator("hip6");
    run_on_gpus(3, exchange_overlapping_shares);
}

/* The capture holds the communicator's first use, a second stream, and a long program. */
static void capture_and_replay(struct rank *self) {
    enum { PIECES = 50 };
    int *ints = gpu_ints(COUNT, 1), *received = gpu_ints(COUNT, 0), *factor = gpu_ints(1, 1), expected = 1;
    void *graph, *instance, *event, *handle;
    hipStream_t other = new_stream();
    ncclRedOp_t scaled;
    assert_ok(ncclRedOpCreatePreMulSum(&scaled, factor, ncclInt32, ncclScalarDevice, self->comm));
    assert_ok(ncclCommRegister(self->comm, ints, COUNT * sizeof *ints, &handle));
    hip(hipEventCreateWithFlags, &event, 0);
    hip(hipStreamBeginCapture, gpu_stream, 0);
    hip(hipEventRecord, event, gpu_stream);
    hip(hipStreamWaitEvent, other, event, 0);
    assert_ok(ncclAllReduce(ints, ints, COUNT, ncclInt32, scaled, self->comm, gpu_stream));
    assert_ok(ncclGroupStart());
    for (size_t piece = 0; piece < COUNT; piece += COUNT / PIECES) {
        assert_ok(ncclSend(ints + piece, COUNT / PIECES, ncclInt32, !self->rank, self->comm, other));
        assert_ok(ncclRecv(received + piece, COUNT / PIECES, ncclInt32, !self->rank, self->comm, other));
    }
    assert_ok(ncclGroupEnd());
    hip(hipEventRecord, event, other);
    hip(hipStreamWaitEvent, gpu_stream, event, 0);
    hip(hipStreamEndCapture, gpu_stream, &graph);
    hip(hipGraphInstantiateWithFlags, &instance, graph, 0);
    assert_ok(ncclCommDeregister(self->comm, handle));
    assert_int_equal(count_launches(), 0);
    for (int turn = 1; turn <= 4; turn++) {
        gpu_copy(factor, &turn, sizeof turn);
        hip(hipGraphLaunch, instance, gpu_stream);
        assert_gpu_ints(received, COUNT, expected *= 2 * turn);
        run_trial(&(struct trial_form){TUTTI_ALL_GATHER, .count = 5000}, self->comm);
    }
    hip(hipGraphDestroy, graph);
    hip(hipEventDestroy, event);
}

static void graphs_replay_between_other_calls(void **state) {
    use_simulator("hip6");
    run_on_gpus(2, capture_and_replay);
    use_network("socket", "Socket");
    run_on_gpus(2, capture_and_replay);
    if (SANITIZED)
        return;
    use_simulator("cuda");
    run_on_gpus(2, capture_and_replay);
}

/* Nothing comes between the replays, so each has the signature of the one before. */
static void replay_with_new_factors(struct rank *self) {
    enum { MANY = 1 << 17 };
    int *ones = gpu_ints(MANY, 1), *sums = gpu_ints(MANY, 0), *factor = gpu_ints(1, 1);
    void *graph;
    ncclRedOp_t scaled;
    assert_ok(ncclRedOpCreatePreMulSum(&scaled, factor, ncclInt32, ncclScalarDevice, self->comm));
    hip(hipStreamBeginCapture, gpu_stream, 0);
    assert_ok(ncclAllReduce(ones, sums, MANY, ncclInt32, scaled, self->comm, gpu_stream));
    hip(hipStreamEndCapture, gpu_stream, &graph);
    for (int turn = 1; turn <= 3; turn++) {
        gpu_copy(factor, &turn, sizeof turn);
        hip(hipGraphLaunch, graph, gpu_stream);
        assert_gpu_ints(sums, MANY, 2 * turn);
    }
    hip(hipGraphDestroy, graph);
}

static void each_replay_sends_its_own_factor_over_the_network(void **state) {
    use_simulator("hip6");
    use_network("socket", "Socket");
    setenv("NCCL_ALGO", "Direct", 1);
    setenv("NCCL_MAX_CTAS", "2", 1);
    run_on_gpus(2, replay_with_new_factors);
}

/* Rank 0's first kernel is still waiting when its stream begins a capture. */
static void call_beside_a_capture(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1);
    hipStream_t captured = new_stream();
    void *graph;
    assert_ok(sum(self->comm, ints, ints, gpu_stream));
    if (self->rank)
        usleep(100 * 1000);
    assert_ok(sum(self->comm, ints, ints, captured));
    hip(hipStreamBeginCapture, captured, 0);
    assert_ok(sum(self->comm, ints, ints, gpu_stream));
    assert_ok(ncclCommFinalize(self->comm));
    hip(hipStreamEndCapture, captured, &graph);
    hip(hipGraphDestroy, graph);
    assert_gpu_ints(ints, COUNT, 8);
}

static void a_capture_on_the_last_stream_is_left_alone(void **state) {
    use_simulator("hip6");
    run_on_gpus(2, call_beside_a_capture);
}

static void drive_all(struct rank *self) {
    ncclComm_t comms[RANKS];
    hipStream_t streams[RANKS];
    int *ints[RANKS], *received[RANKS], devices[RANKS];
    for (int rank = 0; rank < RANKS; rank++) {
        hip(hipSetDevice, devices[rank] = rank % 2);
        streams[rank] = rank < 2 ? NULL : new_stream();
        ints[rank] = gpu_ints(COUNT, rank);
        received[rank] = gpu_ints(COUNT, 0);
    }
    assert_ok(ncclCommInitAll(comms, RANKS, devices));
    for (int turn = 0; turn < 2; turn++) {
        assert_ok(ncclGroupStart());
        for (int rank = 0; rank < RANKS; rank++) {
            if (turn) {
                assert_ok(sum(comms[rank], received[rank], ints[rank], streams[rank]));
                continue;
            }
            assert_ok(ncclSend(ints[rank], COUNT, ncclInt32, (rank + 1) % RANKS, comms[rank], streams[rank]));
            assert_ok(
                ncclRecv(received[rank], COUNT, ncclInt32, (rank + RANKS - 1) % RANKS, comms[rank], streams[rank]));
        }
        assert_ok(ncclGroupEnd());
    }
    for (int rank = 0; rank < RANKS; rank++) {
        assert_ok(ncclCommDestroy(comms[rank]));
        assert_gpu_ints(ints[rank], COUNT, RANKS * (RANKS - 1) / 2);
    }
    assert_int_equal(count_launches(), 4);
}

static void one_thread_drives_several_gpus_and_several_ranks_on_each(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPU_QUEUES", "1", 1);
    setenv("SIM_GPU_UNITS", "12", 1);
    run_on_gpus(1, drive_all, .joins_by_itself = true);
}

static void share_a_gpu(struct rank *self) {
    int *ints = gpu_ints(COUNT, self->rank);
    run_random_trials(self->comm, 20, 1 << 16);
    if (self->rank == 0)
        assert_ok(ncclSend(ints, COUNT, ncclInt32, 2, self->comm, gpu_stream));
    if (self->rank == 2)
        assert_ok(ncclRecv(ints, COUNT, ncclInt32, 0, self->comm, gpu_stream));
    assert_gpu_ints(ints, COUNT, self->rank == 1);
}

static void threads_share_a_gpu_that_has_one_queue(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPUS", "gfx942", 1);
    setenv("SIM_GPU_QUEUES", "1", 1);
    setenv("SIM_GPU_UNITS", "12", 1);
    run_on_gpus(3, share_a_gpu, .threads = true);
}

/* One launch for both would hold the second receive behind the kernel that waits for it. */
static void group_differently(struct rank *self) {
    enum { LONG = 1 << 19 };
    int *ints = gpu_ints(LONG, self->rank);
    assert_ok(self->rank ? ncclGroupStart() : ncclSuccess);
    for (int i = 0; i < 2; i++)
        assert_ok(self->rank ? ncclSend(ints, LONG, ncclInt32, 0, self->comm, gpu_stream)
                             : ncclRecv(ints, LONG, ncclInt32, 1, self->comm, gpu_stream));
    assert_ok(self->rank ? ncclGroupEnd() : ncclSuccess);
    assert_gpu_ints(ints, LONG, 1);
}

static void threads_that_group_differently_launch_apart(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPUS", "gfx942", 1);
    setenv("SIM_GPU_QUEUES", "8", 1);
    run_on_gpus(2, group_differently, .threads = true);
}

/* Rank 1 finishes the host call before it begins the GPU's first. */
static void mix_memories(struct rank *self) {
    static int plain[COUNT], registered[COUNT];
    int *pinned = NULL, *managed = NULL, *on_device = NULL;
    hip(hipHostMalloc, &pinned, sizeof plain, 0);
    hip(hipMallocManaged, &managed, sizeof plain, 1);
    hip(hipHostRegister, registered, sizeof registered, 0);
    assert_ok(ncclMemAlloc((void **)&on_device, sizeof plain));
    assert_non_null(simulator(sim_bus_address)(on_device));
    pinned[COUNT - 1] = plain[COUNT - 1] = 1;
    assert_ok(self->rank ? ncclSuccess : ncclGroupStart());
    assert_ok(sum(self->comm, plain, plain, NULL));
    assert_ok(sum(self->comm, pinned, managed, NULL));
    assert_ok(self->rank ? ncclSuccess : ncclGroupEnd());
    assert_ok(sum(self->comm, managed, on_device, NULL));
    assert_ok(sum(self->comm, on_device, registered, NULL));
    hip(hipStreamSynchronize, NULL);
    assert_int_equal(plain[COUNT - 1], 2);
    assert_int_equal(registered[COUNT - 1], 8);
    long held = simulator(sim_count)().held;
    assert_ok(ncclMemFree(on_device));
    assert_ok(ncclMemFree(gpu_allocate(1)));
    assert_ok(ncclMemFree(pinned));
    assert_int_equal(simulator(sim_count)().held, held - 2);
}

static void pinned_managed_and_ordinary_memory_each_run_in_their_place(void **state) {
    use_simulator("hip5");
    run_on_gpus(2, mix_memories);
    use_simulator("hip6");
    run_on_gpus(2, mix_memories);
}

/* A copy fits the receiver's slots, so the sender's kernel ends without it. True if it did within a moment. */
static bool ends_alone(struct rank *self, int *ints, size_t count, void *graph, bool must) {
    int alone = false;
    hip(hipMemsetD8Async, ints, 0, self->rank ? 0 : count * sizeof *ints, gpu_stream);
    if (!self->rank)
        meet(self);
    assert_int_equal(graph ? try_hip(hipGraphLaunch, graph, gpu_stream)
                           : (int)ncclBcast(ints, count, ncclInt32, 1, self->comm, gpu_stream),
                     0);
    for (int i = 0; self->rank && !alone && (must || i < 100); i++, usleep(1000))
        alone = try_hip(hipStreamQuery, gpu_stream) != NOT_READY;
    if (self->rank)
        meet(self);
    assert_gpu_ints(ints, count, 1);
    assert_ok(ncclBcast(&alone, 1, ncclInt32, 1, self->comm, NULL));
    return alone;
}

/* The first use does not wait for the peer to map the buffer, and so copies. */
static void export_a_buffer(struct rank *self) {
    enum { FEW = 4000 };
    int *ints = gpu_ints(FEW + 4, self->rank) + 4;
    void *handle, *graph;
    assert_ok(ncclBcast(ints, 1, ncclInt32, 1, self->comm, gpu_stream));
    assert_ok(ncclCommRegister(self->comm, ints, FEW * sizeof *ints, &handle));
    long held = simulator(sim_count)().held;
    meet(self);
    ends_alone(self, ints, FEW, NULL, true);
    while (!self->rank && simulator(sim_count)().held == held)
        usleep(1000);
    while (ends_alone(self, ints, FEW, NULL, false)) {
    }
    assert_ok(ncclCommDeregister(self->comm, handle));
    while (simulator(sim_count)().held > held)
        usleep(1000);
    meet(self);
    assert_ok(ncclCommRegister(self->comm, ints, FEW * sizeof *ints, &handle));
    for (bool copies = true; copies; hip(hipGraphDestroy, graph)) {
        hip(hipStreamBeginCapture, gpu_stream, 0);
        assert_ok(ncclBcast(ints, FEW, ncclInt32, 1, self->comm, gpu_stream));
        hip(hipStreamEndCapture, gpu_stream, &graph);
        copies = ends_alone(self, ints, FEW, graph, false);
    }
}

static void registered_buffers_are_read_in_place_and_given_back(void **state) {
    use_simulator("hip6");
    setenv("NCCL_DEBUG", "INFO", 1);
    assert_contains(run_on_gpus(2, export_a_buffer), "GPU 0 reads a registered buffer of rank 1 in place");
}

static void send_and_leave(struct rank *self) {
    int *ints = gpu_ints(1000, self->rank);
    assert_ok(ncclBcast(ints, 1, ncclInt32, 0, self->comm, gpu_stream));
    assert_ok(await_gpu(self->comm));
    meet(self);
    if (!self->rank)
        usleep(300 * 1000);
    assert_ok(ncclBcast(ints, 1000, ncclInt32, 1, self->comm, gpu_stream));
    if (!self->rank)
        assert_gpu_ints(ints + 1, 999, 1);
}

static void destroy_waits_for_the_kernel_and_its_data_outlives_it(void **state) {
    use_simulator("hip6");
    run_on_gpus(2, send_and_leave);
    run_on_gpus(2, send_and_leave, .threads = true);
    use_network("socket", "Socket");
    run_on_gpus(2, send_and_leave);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(calls_return_at_once_and_leave_the_current_device),
        TEST(calls_keep_their_order_across_streams),
        TEST(a_group_is_one_launch_on_all_its_streams),
        TEST(messages_match_whatever_their_order),
        TEST(uneven_overlapping_and_empty_calls_work),
        TEST(graphs_replay_between_other_calls),
        TEST(each_replay_sends_its_own_factor_over_the_network),
        TEST(a_capture_on_the_last_stream_is_left_alone),
        TEST(one_thread_drives_several_gpus_and_several_ranks_on_each),
        TEST(threads_share_a_gpu_that_has_one_queue),
        TEST(threads_that_group_differently_launch_apart),
        TEST(pinned_managed_and_ordinary_memory_each_run_in_their_place),
        TEST(registered_buffers_are_read_in_place_and_given_back),
        TEST(destroy_waits_for_the_kernel_and_its_data_outlives_it),
    };
    return RUN_TESTS(tests, argc, argv);
}
