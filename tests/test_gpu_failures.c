/* On the simulated GPU, every failure ends the kernels and says why. */
#include "tests/support/gpu.h"
#include "tests/support/network_trials.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { COUNT = 50000 };

static void on_both_gpu_transports(int nranks, void (*body)(struct rank *), const void *argument) {
    use_simulator("hip6");
    unsetenv("NCCL_P2P_DISABLE");
    unsetenv("NCCL_SHM_DISABLE");
    run_on_gpus(nranks, body, .argument = argument);
    use_network("socket", "Socket");
    run_on_gpus(nranks, body, .argument = argument);
}

static ncclResult_t sum(ncclComm_t comm, int *ints, size_t count) {
    return ncclAllReduce(ints, ints, count, ncclInt32, ncclSum, comm, gpu_stream) ?: await_gpu(comm);
}

/* Opens the connections, and gives a buffer of ones. */
static int *warm_up(struct rank *self, ncclComm_t comm) {
    assert_ok(sum(comm, gpu_ints(1, 1), 1));
    int *ints = gpu_ints(COUNT, 1);
    meet(self);
    return ints;
}

static void lose_a_rank(struct rank *self) {
    int *ints = warm_up(self, self->comm);
    if (self->rank == 2)
        die(self);
    assert_error(sum(self->comm, ints, COUNT), ncclRemoteError, "rank 2 (");
}

static void a_death_ends_the_kernels(void **state) {
    on_both_gpu_transports(3, lose_a_rank, NULL);
}

static void fail_to_locate_pinned_memory(struct rank *self) {
    int *ints = warm_up(self, self->comm);
    if (!self->rank) {
        hip(hipHostMalloc, &ints, sizeof *ints, 0);
        simulator(sim_fail)("hipHostGetDevicePointer", 0);
    }
    assert_error(sum(self->comm, ints, 1), self->rank ? ncclRemoteError : ncclUnhandledCudaError,
                 "hipHostGetDevicePointer");
    meet(self);
}

static void a_runtime_failure_before_the_launch_reaches_the_peers(void **state) {
    use_simulator("hip6");
    setenv("TUTTI_TIMEOUT", "30", 1);
    run_on_gpus(2, fail_to_locate_pinned_memory);
}

static void leave_early(struct rank *self) {
    int *ints = self->argument ? warm_up(self, self->comm) : gpu_ints(COUNT, 1);
    if (!self->rank)
        assert_error(sum(self->comm, ints, 1), ncclRemoteError, "rank 1 (");
}

static void a_rank_that_left_is_missed(void **state) {
    on_both_gpu_transports(2, leave_early, NULL);
    on_both_gpu_transports(2, leave_early, "after a call");
}

static void differ_in_count(struct rank *self) {
    int *ints = warm_up(self, self->comm);
    assert_error(sum(self->comm, ints, self->rank ? COUNT : 100), ncclInvalidUsage,
                 "AllReduce #2 (count 100, int32, sum, on a GPU)");
    assert_contains(ncclGetLastError(NULL), "AllReduce #2 (count 50000, int32, sum, on a GPU)");
    assert_gpu_ints(ints, COUNT, 1);
}

/* By then the journals have long moved on. */
static void differ_in_root_and_run_far_ahead(struct rank *self) {
    int *ints = warm_up(self, self->comm);
    assert_ok(ncclGroupStart());
    for (int i = 0; i < 300; i++)
        assert_ok(ncclBcast(ints + i, 1, ncclInt32, i ? 0 : !self->rank, self->comm, gpu_stream));
    assert_error(ncclGroupEnd() ?: await_gpu(self->comm), ncclInvalidUsage, "#2 (4 bytes, root 0, on a GPU)");
    assert_contains(ncclGetLastError(NULL), "#2 (4 bytes, root 1, on a GPU)");
}

static void replay_different_graphs(struct rank *self) {
    int *ints = warm_up(self, self->comm);
    void *graphs[2];
    for (int i = 0; i < 2; i++) {
        hip(hipStreamBeginCapture, gpu_stream, 0);
        assert_ok(ncclAllReduce(ints, ints, 1, ncclInt32, ncclSum, self->comm, gpu_stream));
        hip(hipStreamEndCapture, gpu_stream, &graphs[i]);
    }
    meet(self);
    hip(hipGraphLaunch, graphs[self->rank], gpu_stream);
    assert_error(await_gpu(self->comm), ncclInvalidUsage, "AllReduce #3");
    for (int i = 0; i < 2; i++)
        hip(hipGraphDestroy, graphs[i]);
}

static void calls_that_differ_are_shown_and_take_in_nothing(void **state) {
    on_both_gpu_transports(2, differ_in_count, NULL);
    on_both_gpu_transports(2, differ_in_root_and_run_far_ahead, NULL);
    on_both_gpu_transports(2, replay_different_graphs, NULL);
}

static void differ_in_memory(struct rank *self) {
    const char *when = self->argument;
    int on_host = 0, *ints = *when == 'f' ? gpu_ints(1, 1) : warm_up(self, self->comm);
    ncclResult_t result = *when == 'm' ? self->rank ? ncclSend(&on_host, 1, ncclInt32, 0, self->comm, NULL)
                                                    : ncclRecv(ints, 1, ncclInt32, 1, self->comm, gpu_stream)
                          : self->rank ? ncclAllReduce(&on_host, &on_host, 1, ncclInt32, ncclSum, self->comm, NULL)
                                       : sum(self->comm, ints, 1);
    assert_error(result ?: await_change(self->comm, ncclSuccess), ncclInvalidUsage,
                 "One has host buffers, and the other GPU buffers");
}

static void enter_gpu_on_rank_0(struct rank *self) {
    if (self->rank)
        setenv("TUTTI_GPU", "none", 1);
    enter_gpu(self);
}

static void host_buffers_against_gpu_buffers_are_an_error(void **state) {
    use_simulator("hip6");
    run_on_gpus(2, differ_in_memory, .argument = "later");
    run_on_gpus(2, differ_in_memory, .argument = "message");
    run_ranks(2, differ_in_memory, .argument = "first", .before = enter_gpu_on_rank_0);
}

static void differ_in_encoding(struct rank *self) {
    int *ints = warm_up(self, self->comm);
    assert_error(ncclAllReduce(ints, ints, 4, ncclFloat8e4m3, ncclSum, self->comm, gpu_stream) ?: await_gpu(self->comm),
                 ncclInvalidUsage, "on a GPU with FNUZ");
}

static void gpus_with_different_fp8_do_not_mix_them(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPUS", "gfx942,gfx1201", 1);
    run_on_gpus(2, differ_in_encoding);
}

static void pass_bad_buffers(struct rank *self) {
    int plain = 0, *ints = gpu_ints(1, 1);
    ncclComm_t comm = self->comm;
    assert_error(ncclAllReduce(&plain, &plain, 1, ncclInt32, ncclSum, comm, gpu_stream), ncclInvalidArgument,
                 "sendbuff is ordinary host memory, so the stream must be null");
    assert_error(ncclAllReduce(ints, &plain, 1, ncclInt32, ncclSum, comm, NULL), ncclInvalidArgument,
                 "sendbuff is memory that the GPU knows, but recvbuff is ordinary");
    hip(hipSetDevice, 1);
    assert_error(ncclAllReduce(ints, gpu_allocate(4), 1, ncclInt32, ncclSum, comm, NULL), ncclInvalidArgument,
                 "recvbuff is on GPU 1, which the communicator's GPU 0 cannot reach");
    assert_error(ncclCommInitAll(&comm, 1, &(int){8}), ncclInvalidArgument, "there is no GPU 8: this process sees 8");
    assert_error(ncclMemFree(&plain), ncclInvalidArgument, "did not come from ncclMemAlloc");
    assert_ok(sum(self->comm, ints, 1));
}

static void bad_buffers_are_named(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPU_LINK", "none", 1);
    run_on_gpus(1, pass_bad_buffers);
}

static void meet_an_unknown_gpu(struct rank *self) {
    assert_comm_works(self->comm);
    meet(self);
    assert_error(sum(self->comm, gpu_ints(1, 1), 1), self->rank ? ncclUnhandledCudaError : ncclRemoteError,
                 "GPU 1 is a gfx803, but this build of Tutti has kernels for: ");
}

static void an_unsupported_gpu_is_named_on_all_ranks(void **state) {
    use_simulator("hip6");
    setenv("SIM_GPUS", "gfx942,gfx803", 1);
    run_on_gpus(2, meet_an_unknown_gpu);
}

/* A call that fails either has a way round it, or is named. */
static void fail_each_call(struct rank *self) {
    int *ints = gpu_ints(COUNT, 0), failed = 1, named = 0;
    long held = simulator(sim_count)().held;
    for (int skipped = 0; failed; skipped++) {
        ncclComm_t comm = NULL;
        long failures = simulator(sim_count)().failures;
        ncclUniqueId id = share_new_id(self, 0);
        assert_ok(ncclCommInitRank(&comm, self->nranks, id, self->rank));
        meet(self);
        if (!self->rank)
            simulator(sim_fail)(NULL, skipped);
        ncclResult_t result = sum(comm, ints, COUNT);
        simulator(sim_fail)(NULL, -1);
        failed = simulator(sim_count)().failures > failures;
        if (result && !self->rank) {
            assert_error(result, ncclUnhandledCudaError, "hipErrorUnknown");
            assert_contains(ncclGetLastError(NULL),
                            strstr(ncclGetLastError(NULL), "hipHostRegister") ? "" : simulator(sim_failed_call)());
            named++;
        }
        assert_ok(ncclCommDestroy(comm));
        while (simulator(sim_count)().held != held)
            usleep(1000);
        assert_ok(ncclBcast(&failed, 1, ncclInt32, 0, self->comm, NULL));
    }
    assert_true(self->rank || named > 10);
}

static void each_failed_hip_call_is_named_and_leaks_nothing(void **state) {
    setenv("NCCL_MAX_CTAS", "1", 1);
    on_both_gpu_transports(2, fail_each_call, NULL);
}

static void abort_behind_another(struct rank *self) {
    ncclComm_t other;
    assert_ok(ncclCommSplit(self->comm, 0, 0, &other, NULL));
    int *ints = warm_up(self, self->comm), *more = warm_up(self, other);
    hipStream_t stream = new_stream();
    if (!self->rank) {
        assert_ok(ncclAllReduce(ints, ints, COUNT, ncclInt32, ncclSum, self->comm, stream));
        for (int i = 0; i < 3; i++)
            assert_ok(ncclAllReduce(more, more, COUNT, ncclInt32, ncclSum, other, gpu_stream));
        assert_ok(ncclCommAbort(other));
        hip(hipStreamSynchronize, gpu_stream);
    }
    meet(self);
    if (self->rank) {
        assert_error(await_change(other, ncclSuccess), ncclRemoteError, "aborted");
        assert_ok(ncclCommDestroy(other));
        assert_ok(ncclAllReduce(ints, ints, COUNT, ncclInt32, ncclSum, self->comm, stream));
    }
    hip(hipStreamSynchronize, stream);
    assert_gpu_ints(ints, COUNT, 2);
}

static void abort_ends_its_kernels_and_does_not_wait_for_others(void **state) {
    setenv("SIM_GPU_QUEUES", "8", 1);
    on_both_gpu_transports(2, abort_behind_another, NULL);
}

/* The importer's kernel is queued behind one that waits until the exporter has freed its buffer. */
static void free_what_was_exported(struct rank *self) {
    ncclComm_t other;
    void *handle;
    assert_ok(ncclCommSplit(self->comm, 0, 0, &other, NULL));
    int *ints = warm_up(self, self->comm), *exported = warm_up(self, other);
    assert_ok(ncclCommRegister(other, exported, COUNT * sizeof *exported, &handle));
    if (self->rank)
        assert_ok(ncclAllReduce(ints, ints, 1, ncclInt32, ncclSum, self->comm, gpu_stream));
    assert_ok(ncclBcast(exported, COUNT, ncclInt32, 0, other, gpu_stream));
    meet(self);
    if (self->rank) {
        assert_error(await_gpu(other), ncclRemoteError, "rank 0 (");
        assert_ok(ncclCommDestroy(other));
        return;
    }
    usleep(50 * 1000);
    assert_ok(ncclCommAbort(other));
    hip(hipFree, exported);
    assert_ok(sum(self->comm, ints, 1));
}

static void a_buffer_may_be_freed_after_an_abort(void **state) {
    use_simulator("hip6");
    run_on_gpus(2, free_what_was_exported, .threads = true);
}

static void be_late(struct rank *self) {
    int *ints = warm_up(self, self->comm);
    assert_error(self->rank == 1 ? await_change(self->comm, ncclSuccess) : sum(self->comm, ints, 1), ncclTimeout,
                 "AllReduce #2 (count 1, int32, sum, on a GPU) made no progress for 2 s");
    assert_contains(ncclGetLastError(NULL), "held up by rank 1 (");
}

static void a_kernel_that_waits_too_long_names_the_late_rank(void **state) {
    use_simulator("hip6");
    setenv("TUTTI_TIMEOUT", "2", 1);
    run_on_gpus(3, be_late);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_death_ends_the_kernels),
        TEST(a_runtime_failure_before_the_launch_reaches_the_peers),
        TEST(a_rank_that_left_is_missed),
        TEST(calls_that_differ_are_shown_and_take_in_nothing),
        TEST(host_buffers_against_gpu_buffers_are_an_error),
        TEST(gpus_with_different_fp8_do_not_mix_them),
        TEST(bad_buffers_are_named),
        TEST(an_unsupported_gpu_is_named_on_all_ranks),
        TEST(each_failed_hip_call_is_named_and_leaks_nothing),
        TEST(abort_ends_its_kernels_and_does_not_wait_for_others),
        TEST(a_buffer_may_be_freed_after_an_abort),
        TEST(a_kernel_that_waits_too_long_names_the_late_rank),
    };
    return RUN_TESTS(tests, argc, argv);
}
