/* Communicators with blocking = 0. A rank that is stuck elsewhere waits in `meet`, so a call that held its thread would
 * never return. */
#include "core/comm/submit.h"
#include "tests/support/gpu.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

enum { FEW = 16, MANY = 1 << 20, ON_GPU = 3000, PER_THREAD_STREAM = 2 };

static ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state = ncclInternalError;
    assert_ok(ncclCommGetAsyncError(comm, &state));
    return state;
}

static ncclComm_t join(struct rank *self, int blocking) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NULL;
    config.blocking = blocking;
    const ncclResult_t result = ncclCommInitRankConfig(&comm, self->nranks, share_new_id(self, 0), self->rank, &config);
    assert_ok(await_result(comm, result));
    meet(self);
    return comm;
}

struct scene {
    void (*body)(struct rank *);
};

static void join_and_play(struct rank *self) {
    self->comm = join(self, 0);
    ((const struct scene *)self->argument)->body(self);
}

static void run_pair(void (*body)(struct rank *), bool uses_gpus, bool threads) {
    if (uses_gpus) {
        use_simulator("hip7");
        setenv("SIM_GPU_THREADS", "64", 1);
        setenv("NCCL_MAX_CTAS", "2", 1);
    }
    run_ranks(2, join_and_play, .before = uses_gpus ? enter_gpu : NULL, .argument = &(struct scene){body},
              .threads = threads, .joins_by_itself = true, .makes_no_id = true);
}

static void on_host(void (*body)(struct rank *)) {
    run_pair(body, false, false);
}

static void on_gpus(void (*body)(struct rank *)) {
    run_pair(body, true, false);
}

static void everywhere(void (*body)(struct rank *)) {
    on_host(body);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    on_host(body);
    on_gpus(body);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    on_gpus(body);
}

/* A host send of this size is not buffered. */
static size_t large_count(void) {
    return on_gpu ? ON_GPU : MANY;
}

static int *make_ints(size_t count, int value) {
    if (on_gpu)
        return gpu_ints(count, value);
    int *ints = malloc(count * sizeof *ints);
    for (size_t i = 0; i < count; i++)
        ints[i] = value;
    return ints;
}

static void free_ints(int *ints) {
    if (!on_gpu)
        free(ints);
}

/* Frees them too. */
static void check_ints(int *ints, size_t count, int value) {
    if (on_gpu)
        assert_gpu_ints(ints, count, value);
    for (size_t i = 0; i < count && !on_gpu; i++)
        assert_int_equal(ints[i], value);
    free_ints(ints);
}

static ncclResult_t sum(ncclComm_t comm, int *ints, size_t count) {
    return sum_on(gpu_stream, comm, ints, count);
}

static ncclResult_t sum_few(struct rank *self, int *ints) {
    return sum(self->comm, ints, FEW);
}

/* Rank 1 makes the call only when rank 0 has come back from it. The call then ends well on both. */
static void call_with_late_peer(struct rank *self, ncclResult_t (*call)(struct rank *, int *), int *ints) {
    if (self->rank) {
        meet(self);
        assert_ok(await_result(self->comm, call(self, ints)));
        return;
    }
    assert_error(call(self, ints), ncclInProgress, "");
    assert_error(state_of(self->comm), ncclInProgress, "");
    meet(self);
    assert_ok(await_change(self->comm, ncclInProgress));
}

static void abort_own(struct rank *self) {
    assert_ok(ncclCommAbort(self->comm));
    self->comm = NULL;
}

static ncclResult_t sum_many(struct rank *self, int *ints) {
    return sum(self->comm, ints, large_count());
}

static ncclResult_t pass_to_rank_1(struct rank *self, int *ints) {
    return self->rank ? ncclRecv(ints, large_count(), ncclInt32, 0, self->comm, gpu_stream)
                      : ncclSend(ints, large_count(), ncclInt32, 1, self->comm, gpu_stream);
}

static ncclResult_t swap_halves(struct rank *self, int *ints) {
    const size_t half = large_count() / 2;
    assert_ok(ncclGroupStart());
    assert_ok(ncclSend(ints, half, ncclInt32, !self->rank, self->comm, gpu_stream));
    assert_ok(ncclRecv(ints + half, half, ncclInt32, !self->rank, self->comm, gpu_stream));
    return ncclGroupEnd();
}

static void make_first_calls(struct rank *self) {
    int *summed = make_ints(large_count(), self->rank + 1), *passed = make_ints(large_count(), self->rank + 5);
    call_with_late_peer(self, sum_many, summed);
    call_with_late_peer(self, pass_to_rank_1, passed);
    check_ints(summed, large_count(), 3);
    check_ints(passed, large_count(), 5);
}

static void a_call_returns_before_its_peer_comes(void **state) {
    everywhere(make_first_calls);
}

static ncclResult_t swap_and_sum_on_two(struct rank *self, int *ints) {
    assert_ok(ncclGroupStart());
    assert_ok(swap_halves(self, ints));
    assert_ok(sum(*(const ncclComm_t *)self->argument, ints + large_count(), FEW));
    return ncclGroupEnd();
}

static void make_group_of_two(struct rank *self) {
    ncclComm_t second = join(self, 0);
    int *ints = make_ints(large_count() + FEW, self->rank + 1), found[2];
    self->argument = &second;
    call_with_late_peer(self, swap_and_sum_on_two, ints);
    assert_ok(state_of(second));
    for (size_t i = 0; i < 2; i++)
        if (on_gpu)
            gpu_copy(&found[i], ints + large_count() - 1 + i, sizeof *found);
        else
            found[i] = ints[large_count() - 1 + i];
    assert_int_equal(found[0], 2 - self->rank);
    assert_int_equal(found[1], 3);
    assert_ok(ncclCommDestroy(second));
    self->argument = NULL;
    free_ints(ints);
}

static void a_group_ends_for_all_its_communicators_at_once(void **state) {
    on_host(make_group_of_two);
    on_gpus(make_group_of_two);
}

static void group_with_a_blocking_one(struct rank *self) {
    ncclComm_t blocking = join(self, 1);
    int *ints = make_ints(2, 1);
    usleep((unsigned)self->rank * 20000);
    assert_ok(ncclGroupStart());
    assert_ok(sum(self->comm, ints, 1));
    assert_ok(sum(blocking, ints + 1, 1));
    assert_ok(ncclGroupEnd());
    check_ints(ints, 2, 2);
    assert_ok(ncclCommDestroy(blocking));
}

static void a_group_with_a_blocking_communicator_blocks(void **state) {
    on_host(group_with_a_blocking_one);
}

static void abort_a_call(struct rank *self) {
    int *ints = make_ints(large_count(), 1);
    if (!self->rank) {
        assert_error(pass_to_rank_1(self, ints), ncclInProgress, "");
        assert_error(ncclCommDestroy(self->comm), ncclInvalidArgument, "has a call in progress");
        abort_own(self);
    }
    free_ints(ints);
    meet(self);
    if (self->rank)
        assert_error(await_change(self->comm, ncclSuccess), ncclRemoteError, "aborted");
}

static void an_abort_ends_a_call_in_progress(void **state) {
    everywhere(abort_a_call);
}

static void lose_the_peer(struct rank *self) {
    int *ints = make_ints(FEW, 1);
    if (!self->rank)
        assert_error(sum_few(self, ints), ncclInProgress, "");
    meet(self);
    if (self->rank)
        die(self);
    assert_error(await_change(self->comm, ncclInProgress), ncclRemoteError, "rank 1");
    free_ints(ints);
}

static void the_poll_gives_the_failure_of_a_call(void **state) {
    on_host(lose_the_peer);
    on_gpus(lose_the_peer);
}

static void await_end_without_polling(ncclComm_t comm) {
    while (comm->deferral.is_running)
        usleep(1000);
}

static void destroy_without_polling(struct rank *self) {
    int *ints = make_ints(FEW, 1);
    if (!self->rank)
        assert_error(sum_few(self, ints), ncclInProgress, "");
    meet(self);
    if (self->rank)
        die(self);
    await_end_without_polling(self->comm);
    assert_error(ncclCommDestroy(self->comm), ncclRemoteError, "rank 1");
    self->comm = NULL;
    free_ints(ints);
}

static void destroy_gives_a_failure_that_was_never_polled_for(void **state) {
    on_host(destroy_without_polling);
    on_gpus(destroy_without_polling);
}

/* Rank 0's third call must not be paired with rank 1's second. */
static void call_too_early(struct rank *self) {
    int *ints = make_ints(FEW, 1);
    if (!self->rank) {
        assert_error(sum_few(self, ints), ncclInProgress, "");
        assert_error(sum_few(self, ints), ncclInvalidArgument, "last call returned ncclInProgress");
        assert_error(ncclCommFinalize(self->comm), ncclInvalidArgument, "last call returned ncclInProgress");
    }
    meet(self);
    assert_ok(await_result(self->comm, self->rank ? sum_few(self, ints) : ncclInProgress));
    assert_ok(on_gpu ? await_gpu(self->comm) : ncclSuccess);
    meet(self);
    ncclResult_t result = await_result(self->comm, sum_few(self, ints));
    assert_error(on_gpu && !result ? await_gpu(self->comm) : result, ncclInvalidUsage, "");
    free_ints(ints);
}

static void a_call_during_another_is_refused_and_still_counts(void **state) {
    on_host(call_too_early);
    on_gpus(call_too_early);
}

static void go_on_without_polling(struct rank *self) {
    int value = self->rank;
    if (self->rank) {
        meet(self);
        assert_ok(await_result(self->comm, ncclSend(&value, 1, ncclInt32, 0, self->comm, NULL)));
        assert_ok(await_result(self->comm, ncclRecv(&value, 1, ncclInt32, 0, self->comm, NULL)));
        assert_int_equal(value, 2);
        return;
    }
    assert_error(ncclRecv(&value, 1, ncclInt32, 1, self->comm, NULL), ncclInProgress, "");
    meet(self);
    await_end_without_polling(self->comm);
    assert_error(ncclSend(&value, 1, ncclInt32, 1, self->comm, NULL), ncclInvalidArgument, "ncclInProgress");
    assert_ok(state_of(self->comm));
    value++;
    assert_ok(await_result(self->comm, ncclSend(&value, 1, ncclInt32, 1, self->comm, NULL)));
}

static void a_host_call_must_be_polled_for_even_if_it_has_ended(void **state) {
    on_host(go_on_without_polling);
}

/* Rank 0 has a receive in its queue, which rank 1 serves last. */
static void call_beside_the_queue(struct rank *self) {
    int *ints = make_ints(FEW, 1), message = self->rank;
    tuttiRequest_t request = NULL;
    if (!self->rank) {
        assert_ok(ncclGroupStart());
        assert_ok(ncclRecv(&message, 1, ncclInt32, 1, self->comm, NULL));
        assert_ok(tuttiGroupEndQueued(&request, NULL, NULL));
    }
    call_with_late_peer(self, sum_few, ints);
    check_ints(ints, FEW, 2);
    if (!self->rank)
        assert_error(ncclCommFinalize(self->comm), ncclInProgress, "");
    meet(self);
    assert_ok(
        await_result(self->comm, self->rank ? ncclSend(&message, 1, ncclInt32, 0, self->comm, NULL) : ncclInProgress));
    assert_ok(request ? tuttiRequestWait(request) : ncclSuccess);
    assert_int_equal(message, 1);
}

static void a_call_joins_the_host_queue_and_finalize_awaits_it(void **state) {
    on_host(call_beside_the_queue);
}

static void *revoke_comm(void *comm) {
    const ncclResult_t result = ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT);
    assert_ok(await_result(comm, result));
    return NULL;
}

static void revoke_calls(struct rank *self) {
    ncclComm_t second = join(self, 0), child = NULL;
    int *ints = make_ints(FEW, 1);
    pthread_t thread;
    if (!self->rank) {
        assert_error(sum(second, ints, FEW), ncclInProgress, "");
        assert_int_equal(pthread_create(&thread, NULL, revoke_comm, second), 0);
        pthread_join(thread, NULL);
        assert_error(state_of(second), ncclRemoteError, "revoked");
        assert_ok(state_of(second));
        assert_error(sum_few(self, ints), ncclInProgress, "");
    }
    meet(self);
    revoke_comm(self->comm);
    assert_ok(state_of(self->comm));
    assert_error(ncclCommSplit(self->comm, 0, 0, &child, NULL), ncclInProgress, "");
    assert_ok(await_change(child, ncclInProgress));
    assert_ok(await_result(child, sum(child, ints, FEW)));
    check_ints(ints, FEW, 2);
    assert_ok(ncclCommDestroy(child) ?: ncclCommDestroy(second));
}

static void a_revoke_ends_a_call_and_only_its_own_thread_sees_success(void **state) {
    on_host(revoke_calls);
    on_gpus(revoke_calls);
}

static int *open_gpu_connections(struct rank *self) {
    int *ints = make_ints(FEW, 1);
    assert_ok(await_result(self->comm, sum_few(self, ints)) ?: await_gpu(self->comm));
    meet(self);
    return ints;
}

static void count_runtime_calls(struct rank *self) {
    ncclComm_t comms[] = {join(self, 1), self->comm};
    int *ints = make_ints(FEW, 0);
    long calls[2];
    for (int i = 0; i < 2; i++) {
        assert_ok(await_result(comms[i], sum(comms[i], ints, FEW)) ?: sum(comms[i], ints, FEW) ?: await_gpu(comms[i]));
        if (self->rank)
            meet(self);
        calls[i] = -simulator(sim_count)().calls;
        assert_ok(sum(comms[i], ints, FEW));
        calls[i] += simulator(sim_count)().calls;
        if (!self->rank)
            meet(self);
        assert_ok(await_gpu(comms[i]));
    }
    assert_int_equal(calls[1], calls[0]);
    assert_ok(ncclCommDestroy(*comms));
}

static void a_connected_gpu_call_launches_as_a_blocking_one_does(void **state) {
    on_gpus(count_runtime_calls);
}

static ncclResult_t sum_and_finalize(struct rank *self, int *ints) {
    assert_ok(sum_few(self, ints));
    assert_ok(ncclGroupStart());
    assert_ok(ncclCommFinalize(self->comm));
    return ncclGroupEnd();
}

static void finalize_with_a_kernel_waiting(struct rank *self) {
    int *ints = open_gpu_connections(self);
    call_with_late_peer(self, sum_and_finalize, ints);
    assert_ok(tuttiCommTestGpu(self->comm));
    assert_error(sum_few(self, ints), ncclInvalidUsage, "finalized");
    check_ints(ints, FEW, 4);
}

static void abort_a_finalize(struct rank *self) {
    int *ints = open_gpu_connections(self);
    if (!self->rank) {
        assert_ok(sum_few(self, ints));
        assert_error(ncclCommFinalize(self->comm), ncclInProgress, "");
        abort_own(self);
        hip(hipStreamSynchronize, gpu_stream);
    }
    meet(self);
}

static void finalize_when_idle(struct rank *self) {
    assert_ok(ncclCommFinalize(self->comm));
}

static void finalize_waits_in_the_background(void **state) {
    on_host(finalize_when_idle);
    on_gpus(finalize_with_a_kernel_waiting);
    on_gpus(abort_a_finalize);
}

static void capture_a_first_call(struct rank *self) {
    int *ints = make_ints(FEW, 1);
    void *graph = NULL;
    hip(hipStreamBeginCapture, gpu_stream, 0);
    call_with_late_peer(self, sum_few, ints);
    hip(hipStreamEndCapture, gpu_stream, &graph);
    for (int replay = 0; replay < 2; replay++)
        hip(hipGraphLaunch, graph, gpu_stream);
    check_ints(ints, FEW, 4);
    hip(hipGraphDestroy, graph);
}

static void end_a_capture_too_early(struct rank *self) {
    int *ints = make_ints(FEW, 1);
    void *graph = NULL;
    if (!self->rank) {
        hip(hipStreamBeginCapture, gpu_stream, 0);
        assert_error(sum_few(self, ints), ncclInProgress, "");
        hip(hipStreamEndCapture, gpu_stream, &graph);
        hip(hipGraphDestroy, graph);
    }
    meet(self);
    const ncclResult_t result = await_result(self->comm, self->rank ? sum_few(self, ints) : ncclInProgress);
    assert_error(result ?: await_gpu(self->comm), ncclInvalidUsage, "capture began or ended");
}

static void a_call_in_progress_goes_into_its_capture_or_fails(void **state) {
    on_gpus(capture_a_first_call);
    on_gpus(end_a_capture_too_early);
}

static void *poll_once(void *comm) {
    assert_error(state_of(comm), ncclInProgress, "");
    return NULL;
}

/* The sum must wait behind a gate in the caller's own stream. */
static void use_the_per_thread_stream(struct rank *self) {
    static _Atomic int gate;
    int *ints = make_ints(FEW, 0), *ones = make_ints(FEW, 1);
    pthread_t thread;
    gpu_stream = (hipStream_t)PER_THREAD_STREAM; /* NOLINT(performance-no-int-to-ptr): HIP defines it so */
    simulator(sim_add_gate)(gpu_stream, &gate);
    hip(hipMemcpyDtoDAsync, ints, ones, FEW * sizeof *ints, gpu_stream);
    assert_error(sum_few(self, ints), ncclInProgress, "");
    assert_int_equal(pthread_create(&thread, NULL, poll_once, self->comm), 0);
    pthread_join(thread, NULL);
    assert_ok(await_change(self->comm, ncclInProgress));
    meet(self);
    usleep(50000); /* a kernel on another stream would use this time to add zeros */
    gate = 1;
    check_ints(ints, FEW, 2);
}

static void a_call_on_the_per_thread_stream_stays_in_its_order(void **state) {
    on_gpus(use_the_per_thread_stream);
}

/* The second call finds its connections open, and waits only for the other thread. */
static void call_twice_with_late_peer(struct rank *self) {
    int *ints = make_ints(FEW, 1);
    gpu_stream = NULL;
    for (int i = 0; i < 2; i++)
        call_with_late_peer(self, sum_few, ints);
    check_ints(ints, FEW, 4);
}

static void a_call_does_not_wait_for_a_colocated_rank(void **state) {
    setenv("SIM_GPUS", "gfx942", 1);
    run_pair(call_twice_with_late_peer, true, true);
}

static void drive_two_gpus(struct rank *self) {
    ncclComm_t comms[2];
    int *ints[2], device = -1;
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    assert_error(ncclCommInitAll(comms, 2, NULL), ncclInProgress, "");
    gpu_stream = NULL;
    for (int i = 0; i < 2; i++) {
        hip(hipSetDevice, i);
        ints[i] = make_ints(FEW, 1);
        assert_ok(await_change(comms[i], ncclInProgress));
    }
    for (int i = 0; i < 2; i++)
        assert_error(sum(comms[i], ints[i], FEW), ncclInProgress, "");
    for (int i = 0; i < 2; i++)
        assert_ok(await_change(comms[i], ncclInProgress));
    hip(hipGetDevice, &device);
    assert_int_equal(device, 1);
    for (int i = 0; i < 2; i++) {
        hip(hipSetDevice, i);
        check_ints(ints[i], FEW, 2);
    }
    assert_ok(ncclCommDestroy(comms[0]) ?: ncclCommDestroy(comms[1]));
}

static void one_thread_may_call_for_two_gpus_without_a_group(void **state) {
    use_simulator("hip7");
    run_on_gpus(1, drive_two_gpus, .joins_by_itself = true, .makes_no_id = true);
}

static void exit_with_a_call_in_progress(struct rank *self) {
    if (!self->rank) {
        assert_error(sum_few(self, make_ints(FEW, 1)), ncclInProgress, "");
        exit(0);
    }
    await_departure(self->comm, 0);
}

static void a_program_may_exit_with_a_call_in_progress(void **state) {
    on_gpus(exit_with_a_call_in_progress);
}

static _Thread_local bool refuses_threads;

__typeof__(pthread_create) real_create __asm__("__real_pthread_create"), create __asm__("__wrap_pthread_create");
int create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
    return refuses_threads ? EAGAIN : real_create(thread, attributes, run, argument);
}

static void call_with_no_thread_to_be_had(struct rank *self) {
    int *ints = make_ints(FEW, 1);
    refuses_threads = !self->rank;
    if (!self->rank)
        assert_error(sum_few(self, ints), ncclSystemError, "cannot start the thread tutti-group");
    assert_error(await_change(self->comm, ncclSuccess), self->rank ? ncclRemoteError : ncclSystemError, "tutti-group");
    free_ints(ints);
    meet(self);
}

static void a_call_that_gets_no_thread_ends_the_communicator(void **state) {
    on_host(call_with_no_thread_to_be_had);
    on_gpus(call_with_no_thread_to_be_had);
}

static void join_with_options(struct rank *self) {
    tuttiOptions_t options = TUTTI_OPTIONS_INITIALIZER;
    ncclComm_t older = NULL;
    options.blocking = 2;
    assert_error(tuttiCommInitRank(&self->comm, 1, self->id, 0, &options), ncclInvalidArgument, "a blocking of 0 or 1");
    options.blocking = 1;
    assert_ok(tuttiCommInitRank(&self->comm, 1, self->id, 0, &options));
    options.size = offsetof(tuttiOptions_t, blocking); /* as in the previous release */
    assert_error(tuttiCommInitRank(&older, 1, share_new_id(self, 0), 0, &options), ncclInProgress, "");
    assert_ok(await_change(older, ncclInProgress) ?: ncclCommDestroy(older));
}

static void an_option_overrides_the_variable(void **state) {
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    run_ranks(1, join_with_options, .joins_by_itself = true);
}

struct probe {
    struct tutti_group_task task;
    const int *sum;
    int *seen;
    ncclResult_t verdict;
};

static void finish_probe(struct tutti_group_task *task, ncclResult_t *result) {
    const struct probe *probe = (struct probe *)task;
    *probe->seen = *result ? -(int)*result : *probe->sum;
    if (probe->verdict)
        *result = TUTTI_FAIL(probe->verdict, "the probe has failed");
}

static void begin_probe(ncclComm_t comm, int *ints, ncclResult_t verdict) {
    struct tutti_group *group = tutti_group_enter();
    struct probe *probe = tutti_group_allocate(group, sizeof *probe);
    *probe = (struct probe){{.comm = comm, .finish = finish_probe}, ints, ints + 1, verdict};
    assert_ok(sum(comm, ints, 1));
    assert_ok(tutti_group_add_task(group, &probe->task));
}

static ncclResult_t sum_with_probe(struct rank *self, int *ints) {
    begin_probe(self->comm, ints, ncclSuccess);
    return ncclGroupEnd();
}

static void run_tasks(struct rank *self) {
    int ints[] = {1, 0};
    call_with_late_peer(self, sum_with_probe, ints);
    assert_int_equal(ints[1], 2);
    begin_probe(self->comm, ints, ncclSuccess);
    assert_error(tuttiGroupEndQueued(NULL, NULL, NULL), ncclInvalidArgument, "changes the communicator");
    assert_int_equal(ints[1], -ncclInvalidArgument);
    meet(self);
    begin_probe(self->comm, ints, self->rank ? ncclSuccess : ncclSystemError);
    assert_error(await_result(self->comm, ncclGroupEnd()) ?: await_change(self->comm, ncclSuccess),
                 self->rank ? ncclRemoteError : ncclSystemError, "the probe has failed");
}

static void a_task_finishes_after_its_group_and_may_fail_it(void **state) {
    on_host(run_tasks);
}

static void abort_grouped_suspensions(struct rank *self) {
    ncclComm_t other = join(self, 0);
    if (self->rank == 0) {
        assert_ok(ncclGroupStart() ?: ncclCommSuspend(self->comm, NCCL_SUSPEND_MEM) ?: ncclCommSuspend(other, NCCL_SUSPEND_MEM));
        assert_error(ncclGroupEnd(), ncclInProgress, "");
        while (!other->sequence) /* its suspension has begun */
            usleep(1000);
        abort_own(self);
    }
    meet(self);
    assert_ok(ncclCommAbort(other));
}

static void an_abort_does_not_wait_for_the_groups_other_suspensions(void **state) {
    on_host(abort_grouped_suspensions);
}

static void revoke_a_sum_beside_a_split(struct rank *self) {
    ncclComm_t parent = join(self, 0), child = NULL;
    pthread_t revoker;
    if (self->rank == 0) {
        int *ints = make_ints(FEW, 1);
        assert_ok(ncclGroupStart() ?: sum_few(self, ints) ?: ncclCommSplit(parent, 0, 0, &child, NULL));
        assert_error(ncclGroupEnd(), ncclInProgress, "");
        assert_int_equal(pthread_create(&revoker, NULL, revoke_comm, self->comm), 0);
        pthread_join(revoker, NULL);
        assert_error(await_change(self->comm, ncclInProgress), ncclRemoteError, "revoked");
        free_ints(ints);
    }
    meet(self);
    assert_ok(ncclCommAbort(child) ?: ncclCommAbort(parent));
}

static void a_call_beside_a_split_does_not_pass_for_done_after_a_revoke(void **state) {
    on_host(revoke_a_sum_beside_a_split);
}

/* Only the parent is polled for the shrink. */
static void sum_on_a_shrunk_communicator(struct rank *self) {
    ncclComm_t child = NULL;
    int *ints = gpu_ints(FEW, 1);
    assert_ok(await_result(self->comm, ncclCommShrink(self->comm, NULL, 0, &child, NULL, NCCL_SHRINK_DEFAULT)));
    gpu_stream = (hipStream_t)PER_THREAD_STREAM; /* NOLINT(performance-no-int-to-ptr) */
    assert_ok(await_result(child, sum(child, ints, FEW)));
    check_ints(ints, FEW, 2);
    assert_ok(ncclCommDestroy(child));
}

static void a_shrunk_communicator_launches_on_the_per_thread_stream(void **state) {
    on_gpus(sum_on_a_shrunk_communicator);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_call_returns_before_its_peer_comes),
        TEST(a_group_ends_for_all_its_communicators_at_once),
        TEST(a_group_with_a_blocking_communicator_blocks),
        TEST(an_abort_ends_a_call_in_progress),
        TEST(the_poll_gives_the_failure_of_a_call),
        TEST(destroy_gives_a_failure_that_was_never_polled_for),
        TEST(a_call_during_another_is_refused_and_still_counts),
        TEST(a_host_call_must_be_polled_for_even_if_it_has_ended),
        TEST(a_call_joins_the_host_queue_and_finalize_awaits_it),
        TEST(a_revoke_ends_a_call_and_only_its_own_thread_sees_success),
        TEST(a_connected_gpu_call_launches_as_a_blocking_one_does),
        TEST(finalize_waits_in_the_background),
        TEST(a_call_in_progress_goes_into_its_capture_or_fails),
        TEST(a_call_on_the_per_thread_stream_stays_in_its_order),
        TEST(a_call_does_not_wait_for_a_colocated_rank),
        TEST(one_thread_may_call_for_two_gpus_without_a_group),
        TEST(a_program_may_exit_with_a_call_in_progress),
        TEST(a_call_that_gets_no_thread_ends_the_communicator),
        TEST(an_option_overrides_the_variable),
        TEST(an_abort_does_not_wait_for_the_groups_other_suspensions),
        TEST(a_call_beside_a_split_does_not_pass_for_done_after_a_revoke),
        TEST(a_shrunk_communicator_launches_on_the_per_thread_stream),
        TEST(a_task_finishes_after_its_group_and_may_fail_it),
    };
    return RUN_TESTS(tests, argc, argv);
}
