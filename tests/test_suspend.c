/* Suspending gives memory back, as the kernel and the simulated GPU count it, and resuming makes everything work again,
 * captured graphs included. The simulator never gives out the same address twice, and faults on a freed one. */
#include "tests/support/fabric.h"
#include "tests/support/gpu.h"
#include "tests/support/network_trials.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SMALL = 64, LARGE = 40000, MOST_RANKS = 4 };

static ncclResult_t suspend(ncclComm_t comm) {
    return ncclCommSuspend(comm, NCCL_SUSPEND_MEM);
}

static long statistic(ncclComm_t comm, ncclCommMemStat_t stat) {
    uint64_t value = UINT64_MAX;
    assert_ok(ncclCommMemStats(comm, stat, &value));
    return (long)value;
}

/* ---- Host buffers ---- */

/* Adds up the resident KiB of the mappings whose line has `name`. Unlike /proc/self/status, this is exact. */
static long resident(const char *name) {
    FILE *file = fopen("/proc/self/smaps", "re");
    char line[512];
    long sum = 0;
    for (bool counts = false; fgets(line, sizeof line, file);) {
        if (strchr(line, '-') && strchr(line, '-') < strchr(line, ' '))
            counts = strstr(line, name);
        if (counts && strncmp(line, "Rss:", 4) == 0)
            sum += strtol(line + 4, NULL, 10);
    }
    fclose(file);
    return sum;
}

static void sum_on_host(const struct rank *self, int *ints, size_t count) {
    for (size_t i = 0; i < count; i++)
        ints[i] = (int)i + self->rank;
    assert_ok(sum_on(NULL, self->comm, ints, count));
    for (size_t i = 0; i < count; i++)
        assert_int_equal(ints[i], self->nranks * (int)i + self->nranks * (self->nranks - 1) / 2);
}

static void cycle_on_host(struct rank *self) {
    enum { COUNT = 1 << 20 };
    const bool has_rings = !getenv("NCCL_SHM_DISABLE");
    int *ints = malloc(COUNT * sizeof *ints);
    for (int cycle = 0; cycle < 2; cycle++) {
        for (int turn = 0; turn < 64; turn++) /* these use the cells' annexes */
            sum_on_host(self, ints, 256);
        sum_on_host(self, ints, COUNT);
        const long before = resident(has_rings ? "tutti-ring" : " 00:00 0");
        assert_ok(suspend(self->comm));
        const long after = resident(has_rings ? "tutti-ring" : " 00:00 0");
        if (has_rings) /* two rings, each with its cells, 128 KiB of annexes and 512 KiB of stage */
            assert_true(before >= 1280 && after <= 32);
        else if (!SANITIZED) /* the pools' slots */
            assert_true(before - after >= 256);
        assert_int_equal(statistic(self->comm, ncclStatGpuMemSuspended), 1);
        assert_int_equal(statistic(self->comm, ncclStatGpuMemTotal), 0);
        assert_ok(ncclCommResume(self->comm));
        assert_int_equal(statistic(self->comm, ncclStatGpuMemSuspended), 0);
    }
    sum_on_host(self, ints, COUNT);
    free(ints);
}

static void the_host_gives_its_rings_and_slots_back(void **state) {
    setenv("NCCL_ALGO", "Direct", 1); /* in place, it copies all that it sends */
    setenv("TUTTI_SHM_PULL", "0", 1);
    on_both_transports(2, cycle_on_host, NULL);
}

/* The second message wraps around the stage's end, and the third lies in an annex. */
static void send_across_suspension(struct rank *self) {
    static char bytes[384 * KIB];
    for (int message = 1; message <= 3; message++) {
        const size_t size = message < 3 ? sizeof bytes : KIB;
        memset(bytes, self->rank ? 0 : message, size);
        if (!self->rank)
            assert_ok(ncclSend(bytes, size, ncclChar, 1, self->comm, NULL));
        assert_ok(suspend(self->comm));
        assert_ok(ncclCommResume(self->comm));
        if (self->rank)
            assert_ok(ncclRecv(bytes, size, ncclChar, 0, self->comm, NULL));
        for (size_t i = 0; i < size; i++)
            assert_int_equal(bytes[i], message);
    }
}

static void suspend_with_a_tiny_message_unread(struct rank *self) {
    char bytes[KIB] = {0};
    for (int turn = 0; turn < 64; turn++)
        assert_ok(self->rank ? ncclRecv(bytes, KIB, ncclChar, 0, self->comm, NULL)
                             : ncclSend(bytes, KIB, ncclChar, 1, self->comm, NULL));
    meet(self);
    if (!self->rank)
        assert_ok(ncclSend(bytes, 1, ncclChar, 1, self->comm, NULL));
    assert_ok(suspend(self->comm));
    meet(self);
    assert_in_range(resident("tutti-ring"), 1, 64);
    assert_ok(ncclCommResume(self->comm));
    if (self->rank)
        assert_ok(ncclRecv(bytes, 1, ncclChar, 0, self->comm, NULL));
}

static void an_unread_message_in_a_cell_holds_no_annex(void **state) {
    run_ranks(2, suspend_with_a_tiny_message_unread);
}

static void a_host_message_that_is_not_yet_received_survives(void **state) {
    setenv("TUTTI_SHM_PULL", "0", 1);
    run_ranks(2, send_across_suspension);
}

static void misuse(struct rank *self) {
    ncclComm_t comm = self->comm, child = NULL;
    uint64_t value;
    int one = 1;
    assert_error(suspend(NULL), ncclInvalidArgument, "the communicator is null");
    assert_error(ncclCommResume(NULL), ncclInvalidArgument, "the communicator is null");
    assert_error(ncclCommMemStats(NULL, ncclStatGpuMemTotal, &value), ncclInvalidArgument, "the communicator is null");
    assert_error(ncclCommMemStats(comm, ncclStatGpuMemTotal, NULL), ncclInvalidArgument, "value is null");
    assert_error(ncclCommMemStats(comm, (ncclCommMemStat_t)4, &value), ncclInvalidArgument, "stat 4");
    assert_ok(ncclCommSuspend(comm, 0));
    assert_error(ncclCommResume(comm), ncclInvalidUsage, "is not suspended");

    assert_ok(suspend(comm));
    assert_error(suspend(comm), ncclInvalidUsage, "suspended already");
    assert_error(ncclCommSplit(comm, 0, 0, &child, NULL), ncclInvalidUsage, "is suspended");
    assert_error(ncclSend(&one, 1, ncclInt32, !self->rank, comm, NULL), ncclInvalidUsage, "is suspended");
    if (self->rank) /* a refused call does not put the ranks out of step */
        assert_error(sum_on(NULL, comm, &one, 1), ncclInvalidUsage, "is suspended");
    assert_ok(ncclCommResume(comm));
    assert_comm_works(comm);

    assert_ok(ncclGroupStart());
    assert_ok(suspend(comm));
    assert_ok(ncclCommResume(comm));
    assert_ok(suspend(comm));
    assert_ok(ncclGroupEnd());
    assert_int_equal(statistic(comm, ncclStatGpuMemSuspended), 1);
    assert_ok(ncclCommFinalize(comm));
}

static void misuse_is_refused_and_harms_nothing(void **state) {
    run_ranks(2, misuse);
}

static void make_another_call(struct rank *self) {
    char bytes[2] = {0};
    assert_error(self->rank ? suspend(self->comm) : ncclAllGather(bytes, bytes, 1, ncclInt8, self->comm, NULL),
                 ncclInvalidUsage, "CommSuspend #1");
}

static void never_resume(struct rank *self) {
    assert_ok(suspend(self->comm));
    if (self->rank)
        assert_error(ncclCommResume(self->comm), ncclTimeout, "CommResume");
    meet(self);
}

static void a_rank_that_makes_another_call_or_none_is_an_error(void **state) {
    run_ranks(2, make_another_call);
    setenv("TUTTI_TIMEOUT", "2", 1);
    run_ranks(2, never_resume);
}

/* Rank 1 makes each call only once rank 0's has returned, and never makes the last. */
static void go_on_without_blocking(struct rank *self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NULL;
    config.blocking = 0;
    ncclCommInitRankConfig(&comm, self->nranks, self->id, self->rank, &config);
    assert_ok(await_change(comm, ncclInProgress));
    for (int call = 0; call < 2; call++) {
        if (self->rank)
            meet(self);
        assert_int_equal(call ? ncclCommResume(comm) : suspend(comm), ncclInProgress);
        if (!self->rank)
            meet(self);
        assert_ok(await_change(comm, ncclInProgress));
        assert_int_equal(statistic(comm, ncclStatGpuMemSuspended), !call);
    }
    meet(self);
    if (!self->rank) {
        assert_int_equal(suspend(comm), ncclInProgress);
        assert_ok(ncclCommAbort(comm));
    }
    meet(self);
    if (self->rank)
        assert_ok(ncclCommAbort(comm));
}

static void a_non_blocking_communicator_does_not_hold_the_thread(void **state) {
    run_ranks(2, go_on_without_blocking, .joins_by_itself = true);
}

/* ---- GPU buffers ---- */

static void use_small_gpus(const char *runtime) {
    use_simulator(runtime);
    setenv("SIM_GPU_THREADS", "128", 1);
    setenv("NCCL_MAX_CTAS", "2", 1);
}

/* These calls use all the kinds of memory that move. The large sum is in a group and not aligned, and so needs a
 * workspace. The all-to-all-v's buffers overlap, so that it sends from a copy. */
struct calls {
    int rank, nranks;
    ncclComm_t comm;
    hipStream_t stream;
    int *small, *large, *sent, *received, *swapped;
};

static struct calls prepare(int rank, int nranks, ncclComm_t comm) {
    return (struct calls){rank,
                          nranks,
                          comm,
                          gpu_stream,
                          gpu_ints(SMALL, 0),
                          gpu_ints(LARGE + 1, 0) + 1,
                          gpu_ints(LARGE, 0),
                          gpu_ints(LARGE, 0),
                          gpu_ints((size_t)(nranks + 1) * SMALL, 0)};
}

static void make_calls(const struct calls *calls) {
    const size_t counts[MOST_RANKS] = {SMALL, SMALL, SMALL, SMALL};
    const size_t from[MOST_RANKS] = {SMALL, 2ul * SMALL, 3ul * SMALL, 4ul * SMALL};
    const size_t to[MOST_RANKS] = {0, SMALL, 2ul * SMALL, 3ul * SMALL};
    assert_ok(sum_on(calls->stream, calls->comm, calls->small, SMALL));
    assert_ok(
        ncclAllToAllv(calls->swapped, counts, from, calls->swapped, counts, to, ncclInt32, calls->comm, calls->stream));
    assert_ok(ncclGroupStart());
    assert_ok(sum_on(calls->stream, calls->comm, calls->large, LARGE));
    assert_ok(ncclSend(calls->sent, LARGE, ncclInt32, (calls->rank + 1) % calls->nranks, calls->comm, calls->stream));
    assert_ok(ncclRecv(calls->received, LARGE, ncclInt32, (calls->rank + calls->nranks - 1) % calls->nranks,
                       calls->comm, calls->stream));
    assert_ok(ncclGroupEnd());
}

static void *capture_calls(const struct calls *calls) {
    void *graph = NULL;
    hip(hipStreamBeginCapture, calls->stream, 2); /* relaxed, since other ranks may be threads of this process */
    make_calls(calls);
    hip(hipStreamEndCapture, calls->stream, &graph);
    return graph;
}

static void fill(int *ints, size_t count, int value) {
    int *values = malloc(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = value;
    gpu_copy(ints, values, count * sizeof *values);
    free(values);
}

static void fill_inputs(const struct calls *calls, int base) {
    fill(calls->small, SMALL, base + calls->rank);
    fill(calls->large, LARGE, base + calls->rank);
    fill(calls->sent, LARGE, base + calls->rank);
    fill(calls->swapped, (size_t)(calls->nranks + 1) * SMALL, base + calls->rank);
}

static void check_outputs(const struct calls *calls, int base) {
    const int nranks = calls->nranks, sum = nranks * base + nranks * (nranks - 1) / 2;
    assert_ok(await_gpu(calls->comm));
    assert_gpu_ints(calls->small, SMALL, sum);
    assert_gpu_ints(calls->large, LARGE, sum);
    assert_gpu_ints(calls->received, LARGE, base + (calls->rank + nranks - 1) % nranks);
    for (int rank = 0; rank < nranks; rank++)
        assert_gpu_ints(calls->swapped + (size_t)rank * SMALL, SMALL, base + rank);
}

/* Replays the graph, or makes the calls anew if it is null. */
static void run_and_check(const struct calls *calls, void *graph, int base) {
    fill_inputs(calls, base);
    if (graph)
        hip(hipGraphLaunch, graph, calls->stream);
    else
        make_calls(calls);
    check_outputs(calls, base);
}

/* The simulator counts for the whole process, whose ranks must all be idle meanwhile. */
static struct sim_counts count(struct rank *self) {
    meet(self);
    const struct sim_counts counts = simulator(sim_count)();
    meet(self);
    return counts;
}

struct scene {
    int sharers;      /* ranks in a process, which all hold the same amounts */
    long least_bytes; /* of device memory that a rank gives back */
    long least_pinned_bytes;
};

/* The first suspension comes before any replay, and the last while one is under way. */
static void cycle_on_gpu(struct rank *self) {
    const struct scene *scene = self->argument;
    const struct calls calls = prepare(self->rank, self->nranks, self->comm);
    const long programs_own = count(self).device_bytes;
    assert_int_equal(statistic(self->comm, ncclStatGpuMemTotal), 0);
    void *graph = capture_calls(&calls);
    for (int cycle = 0; cycle < 3; cycle++) {
        const struct sim_counts before = count(self);
        const long releasable = statistic(self->comm, ncclStatGpuMemSuspend);
        const long lasting = statistic(self->comm, ncclStatGpuMemPersist);
        assert_in_range(releasable, scene->least_bytes, LONG_MAX);
        assert_in_range(lasting, 1, 600 * KIB);
        assert_int_equal(statistic(self->comm, ncclStatGpuMemTotal), releasable + lasting);
        assert_int_equal(before.device_bytes - programs_own, scene->sharers * (releasable + lasting));
        fill_inputs(&calls, -cycle);
        if (cycle == 2)
            hip(hipGraphLaunch, graph, gpu_stream);

        assert_ok(suspend(self->comm));
        const struct sim_counts after = count(self);
        assert_int_equal(after.device_bytes - programs_own, scene->sharers * lasting);
        assert_true(before.pinned_bytes - after.pinned_bytes >= scene->sharers * (scene->least_pinned_bytes - KIB));
        assert_int_equal(after.imports, 0);
        assert_int_equal(after.early_frees, 0);
        assert_int_equal(resident("tutti-gpu-shm"), 0);
        assert_int_equal(statistic(self->comm, ncclStatGpuMemSuspend), releasable);
        assert_error(sum_on(gpu_stream, self->comm, calls.small, SMALL), ncclInvalidUsage, "is suspended");
        if (cycle == 2)
            check_outputs(&calls, -cycle);

        assert_ok(ncclCommResume(self->comm));
        assert_int_equal(count(self).device_bytes, before.device_bytes);
        run_and_check(&calls, graph, 10 * cycle + 1);
        if (cycle == 1)
            run_and_check(&calls, NULL, 10 * cycle + 2);
    }
    hip(hipGraphDestroy, graph);
}

/* Peers keep the mappings of a graph's own buffers, which would hide those that are counted here. */
static void use_graphs_that_copy(const char *runtime) {
    use_small_gpus(runtime);
    setenv("NCCL_GRAPH_REGISTER", "0", 1);
}

static void a_graph_replays_over_peer_memory(void **state) {
    use_graphs_that_copy("hip7");
    run_on_gpus(3, cycle_on_gpu, .argument = &(struct scene){1, .least_bytes = 1024 * KIB});
    use_graphs_that_copy("hip5");
    setenv("SIM_GPU_WEAK", "1", 1);
    run_on_gpus(2, cycle_on_gpu, .argument = &(struct scene){2, .least_bytes = 512 * KIB}, .threads = true);
}

static void a_graph_replays_over_pinned_memory(void **state) {
    use_graphs_that_copy(SANITIZED ? "hip7" : "cuda");
    setenv("NCCL_P2P_DISABLE", "1", 1);
    run_on_gpus(2, cycle_on_gpu, .argument = &(struct scene){1, 128 * KIB, 1024 * KIB});
}

static void a_graph_replays_over_the_network(void **state) {
    use_graphs_that_copy("hip6");
    setenv("NCCL_P2P_DISABLE", "1", 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    run_on_gpus(2, cycle_on_gpu, .argument = &(struct scene){2, 128 * KIB, 2048 * KIB}, .threads = true);
    use_network(built_path("tests/librccl-net-direct.so"), "Direct");
    setenv("NCCL_NET_GDR_LEVEL", "SYS", 1);
    const char *log = run_on_gpus(2, cycle_on_gpu, .argument = &(struct scene){1, 2048 * KIB, 2048 * KIB});
    assert_contains(log, "deregisters");
}

static void keep_registration(struct rank *self) {
    const struct calls calls = prepare(self->rank, self->nranks, self->comm);
    void *handle = NULL;
    assert_ok(ncclCommRegister(self->comm, calls.sent, LARGE * sizeof *calls.sent, &handle));
    void *graph = capture_calls(&calls);
    run_and_check(&calls, graph, 1);
    assert_ok(suspend(self->comm));
    while (simulator(sim_count)().imports != 1)
        usleep(1000);
    assert_ok(ncclCommResume(self->comm));
    run_and_check(&calls, graph, 2);
    hip(hipGraphDestroy, graph);
}

static void a_registered_buffer_stays_mapped_and_works(void **state) {
    use_small_gpus("hip6");
    run_on_gpus(2, keep_registration);
}

/* Two ranks on one GPU share each launch, whose program is in the memory of one of them. */
static void drive_two_ranks(struct rank *self) {
    ncclComm_t comms[2];
    struct calls calls[2];
    void *graph = NULL;
    assert_ok(ncclCommInitAll(comms, 2, (int[]){0, 0}));
    for (int rank = 0; rank < 2; rank++)
        calls[rank] = prepare(rank, 2, comms[rank]);
    hip(hipStreamBeginCapture, gpu_stream, 0);
    assert_ok(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++)
        make_calls(&calls[rank]);
    assert_ok(ncclGroupEnd());
    hip(hipStreamEndCapture, gpu_stream, &graph);
    for (int call = 0; call < 4; call++) {
        assert_ok(ncclGroupStart());
        for (int rank = 0; rank < 2; rank++)
            assert_ok(call % 2 ? ncclCommResume(comms[rank]) : suspend(comms[rank]));
        assert_ok(ncclGroupEnd());
        for (int rank = 0; rank < 2; rank++)
            fill_inputs(&calls[rank], call);
        if (call % 2)
            hip(hipGraphLaunch, graph, gpu_stream);
        for (int rank = 0; rank < 2 && call % 2; rank++)
            check_outputs(&calls[rank], call);
    }
    hip(hipGraphDestroy, graph);
    for (int rank = 0; rank < 2; rank++)
        assert_ok(ncclCommDestroy(comms[rank]));
}

static void one_thread_suspends_several_ranks_in_a_group(void **state) {
    use_small_gpus("hip6");
    run_on_gpus(1, drive_two_ranks, .joins_by_itself = true);
}

/* The argument lists functions that fail on rank 1, in their first call and then in their second. */
static void resume_without_memory(struct rank *self) {
    const struct calls calls = prepare(self->rank, self->nranks, self->comm);
    void *graph = capture_calls(&calls);
    int refusals = 0;
    for (const char *const *function = self->argument; *function; function++) {
        assert_ok(suspend(self->comm));
        const struct sim_counts before = count(self);
        for (int skipped = 0; skipped < 2; skipped++, refusals++) {
            if (self->rank)
                simulator(sim_fail)(*function, skipped);
            assert_error(ncclCommResume(self->comm), self->rank ? ncclUnhandledCudaError : ncclRemoteError,
                         self->rank ? "failed with" : "failed on rank 1");
            assert_int_equal(statistic(self->comm, ncclStatGpuMemSuspended), 1);
            assert_int_equal(count(self).held, before.held);
        }
        assert_ok(ncclCommResume(self->comm));
    }
    run_and_check(&calls, graph, refusals);
    assert_int_equal(count(self).early_frees, 0);
    hip(hipGraphDestroy, graph);
}

static void a_resume_that_gets_no_memory_can_be_tried_again(void **state) {
    use_small_gpus("hip6");
    run_on_gpus(2, resume_without_memory,
                .argument = (const char *[]){"hipExtMallocWithFlags", "hipIpcOpenMemHandle", "hipMalloc", NULL});
    setenv("NCCL_P2P_DISABLE", "1", 1);
    run_on_gpus(2, resume_without_memory, .argument = (const char *[]){"hipHostRegister", NULL});
}

static void suspend_with_a_message_under_way(struct rank *self) {
    int *ints = gpu_ints(LARGE, self->rank + 1);
    for (int message = 0; message < 2; message++) { /* the first opens the connection */
        if (!self->rank)
            assert_ok(ncclSend(ints, LARGE, ncclInt32, 1, self->comm, gpu_stream));
        if (message)
            assert_error(suspend(self->comm), self->rank ? ncclInvalidUsage : ncclRemoteError,
                         self->rank ? "has yet to receive" : "stays active");
        if (self->rank) {
            fill(ints, LARGE, 0);
            assert_ok(ncclRecv(ints, LARGE, ncclInt32, 0, self->comm, gpu_stream));
        }
        assert_gpu_ints(ints, LARGE, 1);
    }
    assert_ok(suspend(self->comm));
}

static void a_gpu_message_that_would_be_lost_prevents_suspending(void **state) {
    use_small_gpus("hip6");
    run_on_gpus(2, suspend_with_a_message_under_way);
    /* Here the receiver's proxy has taken the message into its pool. */
    run_on_fabric("01", .devices = 1, .latency_us = 1, .buffers = GPU_BUFFERS_DIRECT,
                  .body = suspend_with_a_message_under_way);
}

/* The argument is the sum's count, which chooses the kernel. */
static void replay_while_suspended(struct rank *self) {
    const size_t length = *(const size_t *)self->argument;
    int *ints = gpu_ints(length, 1);
    void *graph = capture_sums(gpu_stream, self->comm, ints, length, 1);
    hip(hipGraphLaunch, graph, gpu_stream);
    assert_ok(suspend(self->comm));
    meet(self);
    if (self->rank)
        hip(hipGraphLaunch, graph, gpu_stream);
    meet(self);
    assert_error(ncclCommResume(self->comm), ncclInvalidUsage, "replayed while the communicator was suspended");
    assert_gpu_ints(ints, length, self->nranks);
    hip(hipGraphDestroy, graph);
}

static void a_replay_while_suspended_fails_and_touches_nothing(void **state) {
    use_small_gpus("hip6");
    run_on_gpus(2, replay_while_suspended, .argument = &(size_t){SMALL});
    setenv("NCCL_P2P_DISABLE", "1", 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    run_on_gpus(2, replay_while_suspended, .argument = &(size_t){LARGE});
}

/* Rank 2 dies, rank 0 finds that out and aborts, and rank 1 destroys its communicator while that is suspended. */
static void end_while_suspended(struct rank *self) {
    int *ints = gpu_ints(LARGE, 1);
    const long held = count(self).held;
    assert_ok(sum_on(gpu_stream, self->comm, ints, LARGE));
    assert_ok(suspend(self->comm));
    meet(self);
    if (self->rank == 2)
        die(self);
    if (!self->rank)
        assert_error(ncclCommResume(self->comm), ncclRemoteError, "CommResume");
    assert_ok((self->rank ? ncclCommDestroy : ncclCommAbort)(self->comm));
    self->comm = NULL;
    while (simulator(sim_count)().held != held)
        usleep(1000);
}

/* The abort comes while the suspension waits for the device. */
static void abort_behind_other_work(struct rank *self) {
    static _Atomic int gate;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = NULL;
    int *ints = gpu_ints(SMALL, 1);
    const long held = count(self).held;
    config.blocking = 0;
    ncclCommInitRankConfig(&comm, self->nranks, self->id, self->rank, &config);
    assert_ok(await_change(comm, ncclInProgress));
    sum_on(gpu_stream, comm, ints, SMALL);
    assert_ok(await_change(comm, ncclInProgress));
    assert_gpu_ints(ints, SMALL, self->nranks);
    simulator(sim_add_gate)(gpu_stream, &gate);
    assert_int_equal(suspend(comm), ncclInProgress);
    while (!simulator(sim_count)().device_waits)
        usleep(1000);
    meet(self);
    assert_ok(ncclCommAbort(comm));
    gate = 1;
    while (simulator(sim_count)().held != held)
        usleep(1000);
}

static void endings_free_everything(void **state) {
    use_small_gpus("hip6");
    run_on_gpus(3, end_while_suspended);
    run_on_gpus(2, abort_behind_other_work, .joins_by_itself = true);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_host_gives_its_rings_and_slots_back),
        TEST(an_unread_message_in_a_cell_holds_no_annex),
        TEST(a_host_message_that_is_not_yet_received_survives),
        TEST(misuse_is_refused_and_harms_nothing),
        TEST(a_rank_that_makes_another_call_or_none_is_an_error),
        TEST(a_non_blocking_communicator_does_not_hold_the_thread),
        TEST(a_graph_replays_over_peer_memory),
        TEST(a_graph_replays_over_pinned_memory),
        TEST(a_graph_replays_over_the_network),
        TEST(a_registered_buffer_stays_mapped_and_works),
        TEST(one_thread_suspends_several_ranks_in_a_group),
        TEST(a_resume_that_gets_no_memory_can_be_tried_again),
        TEST(a_gpu_message_that_would_be_lost_prevents_suspending),
        TEST(a_replay_while_suspended_fails_and_touches_nothing),
        TEST(endings_free_everything),
    };
    return RUN_TESTS(tests, argc, argv);
}
