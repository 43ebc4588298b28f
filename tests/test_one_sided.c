/* Windows, puts and signals, on the host and on the simulated GPU. */
#include "core/comm/window.h"
#include "kernels/hip/mailboxes.h"
#include "tests/support/puts.h"
#include "tests/support/variables.h"

#include <nccl_device.h>
#include <unistd.h>

#define NETWORK "NCCL_SHM_DISABLE=1 NCCL_P2P_DISABLE=1"

enum { SMALL = 4096, LARGE = 3 << 20, MANAGED_ATTACH_GLOBAL = 1 };
enum way { HOST_SHM = 1, HOST_TCP = 2, GPU_DIRECT = 4, GPU_SHM = 8, GPU_TCP = 16, ALL_WAYS = 31 };

static void run_each_way(int ways, int nranks, void (*body)(struct rank *)) {
    for (int way = 1; way <= ways; way *= 2) {
        if (!(way & ways))
            continue;
        set_variables(way & (HOST_TCP | GPU_TCP) ? NETWORK
                      : way == GPU_SHM           ? "NCCL_SHM_DISABLE=0 NCCL_P2P_DISABLE=1"
                                                 : "NCCL_SHM_DISABLE=0 NCCL_P2P_DISABLE=0");
        if (way >= GPU_DIRECT)
            use_simulator("hip6");
        run_ranks(nranks, body, .before = way >= GPU_DIRECT ? enter_gpu : NULL);
    }
}

static struct test_window new_window(struct rank *self, size_t size) {
    struct test_window window;
    assert_ok(open_test_window(&window, self->comm, size));
    return window;
}

static uint64_t count_relayed(ncclComm_t comm, int origin) {
    return *tutti_shared_word(&tutti_signal_at(comm->rma, (size_t)origin)->relayed);
}

/* ---- Puts ---- */

static void put_at_random(struct rank *self) {
    struct test_window window = new_window(self, on_gpu ? LARGE / 4 : LARGE);
    for (uint64_t round = 0; round < (on_gpu ? 6 : 16); round++)
        assert_ok(try_puts(&window, test_seed() + round));
    free_test_window(&window);
}

static void puts_of_any_size_and_alignment_land_and_touch_nothing_else(void **state) {
    run_each_way(ALL_WAYS, 3, put_at_random);
    run_each_way(GPU_DIRECT, 1, put_at_random);
    run_on_gpus(2, put_at_random, .threads = true);
}

static void a_rank_puts_to_itself(void **state) {
    run_ranks(1, put_at_random);
}

/* The target only watches its board, which is no call of the library. */
static void put_to_an_idle_rank(struct rank *self) {
    struct test_window window = new_window(self, LARGE);
    const struct tutti_signal *signal = tutti_signal_at(self->comm->rma, 0);
    if (self->rank == 0)
        assert_ok(put_bytes(&window, 1, 0, LARGE, 7));
    meet(self);
    while (self->rank && !*(const _Atomic uint64_t *)&signal->relayed && !*(const _Atomic uint64_t *)&signal->direct)
        usleep(1000);
    memset(window.expected, 7 * self->rank, LARGE);
    check_test_window(&window);
    if (self->rank)
        assert_int_equal(count_relayed(self->comm, 0), !on_gpu || self->comm->settings.p2p_disable);
    meet(self);
    free_test_window(&window);
}

static void data_lands_with_no_call_by_the_target(void **state) {
    run_each_way(ALL_WAYS, 2, put_to_an_idle_rank);
}

/* The target's only queue has a collective that the origin joins after its put, which exceeds the inbox. */
static void put_behind_a_collective(struct rank *self) {
    struct test_window window = new_window(self, 2 * (size_t)LARGE);
    int *ints = gpu_ints(1, 1);
    assert_ok(sum_on(gpu_stream, self->comm, ints, 1) ?: await_gpu(self->comm));
    if (self->rank)
        assert_ok(sum_on(gpu_stream, self->comm, ints, 1));
    meet(self);
    if (self->rank) {
        assert_ok(wait_for_signals(self->comm, 0, 1));
        memset(window.expected, 5, window.size);
    } else {
        assert_ok(put_bytes(&window, 1, 0, window.size, 5) ?: sum_on(gpu_stream, self->comm, ints, 1));
    }
    check_test_window(&window);
    assert_gpu_ints(ints, 1, 4);
    free_test_window(&window);
}

/* The wait blocks the only queue, so it must land the data itself. */
static void put_behind_a_wait(struct rank *self) {
    struct test_window window = new_window(self, SMALL);
    if (self->rank)
        assert_ok(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1}, self->comm, gpu_stream));
    meet(self);
    assert_ok(self->rank ? await_gpu(self->comm) : put_bytes(&window, 1, 0, SMALL, 1));
    memset(window.expected, self->rank, SMALL);
    check_test_window(&window);
    free_test_window(&window);
}

static void a_busy_gpu_holds_up_no_put(void **state) {
    setenv("SIM_GPU_QUEUES", "1", 1);
    run_each_way(GPU_SHM, 2, put_behind_a_collective);
    run_each_way(GPU_SHM, 2, put_behind_a_wait);
}

static void replay_puts(struct rank *self) {
    struct test_window window = new_window(self, SMALL);
    const int peer = !self->rank;
    ncclWaitSignalDesc_t one = {.opCnt = 1, .peer = peer};
    void *graph = NULL;
    hip(hipStreamBeginCapture, gpu_stream, 0);
    assert_ok(
        ncclPutSignal(window.source, SMALL / 4, ncclFloat, peer, window.handle, 0, 0, 0, 0, self->comm, gpu_stream));
    assert_ok(ncclWaitSignal(1, &one, self->comm, gpu_stream));
    hip(hipStreamEndCapture, gpu_stream, &graph);
    for (int round = 1; round <= 4; round++) {
        hip(hipMemsetD8Async, window.source, round + self->rank, SMALL, gpu_stream);
        hip(hipGraphLaunch, graph, gpu_stream);
        assert_ok(await_gpu(self->comm));
        memset(window.expected, round + peer, SMALL);
        check_test_window(&window);
        assert_ok(round == 2 ? ncclCommSuspend(self->comm, NCCL_SUSPEND_MEM) ?: ncclCommResume(self->comm)
                             : ncclSuccess);
        meet(self);
    }
    hip(hipGraphDestroy, graph);
    free_test_window(&window);
}

static void a_graph_puts_and_waits_anew_in_each_replay_and_after_a_resume(void **state) {
    run_each_way(GPU_DIRECT | GPU_TCP, 2, replay_puts);
}

/* Rank 0 has ordinary memory, rank 1 the GPU's and rank 2 managed memory. Each puts to all, with the null stream. */
static void put_between_kinds_of_memory(struct rank *self) {
    int *ints = self->rank ? gpu_ints(4, -1) : calloc(4, sizeof *ints), found[3];
    ncclWaitSignalDesc_t all[] = {{.opCnt = 1, .peer = 0}, {.opCnt = 1, .peer = 1}, {.opCnt = 1, .peer = 2}};
    ncclWindow_t window;
    if (self->rank == 2)
        hip(hipMallocManaged, &ints, 4 * sizeof *ints, MANAGED_ATTACH_GLOBAL);
    gpu_copy(ints + 3, &(int){10 + self->rank}, sizeof *ints);
    assert_ok(ncclCommWindowRegister(self->comm, ints, sizeof found, &window, NCCL_WIN_DEFAULT));
    for (int peer = 0; peer < 3; peer++)
        assert_ok(ncclPutSignal(ints + 3, 1, ncclInt32, peer, window, sizeof *ints * (size_t)self->rank, 0, 0, 0,
                                self->comm, NULL));
    assert_ok(ncclWaitSignal(3, all, self->comm, NULL));
    if (self->rank)
        hip(hipStreamSynchronize, NULL);
    gpu_copy(found, ints, sizeof found);
    assert_memory_equal(found, ((int[]){10, 11, 12}), sizeof found);
    assert_ok(ncclCommWindowDeregister(self->comm, window));
    if (!self->rank)
        free(ints);
}

static void ranks_may_have_different_kinds_of_memory(void **state) {
    run_each_way(GPU_DIRECT, 3, put_between_kinds_of_memory);
}

/* ---- Signals ---- */

/* With the target's RMA thread held up, a direct signal must queue behind a put to its ordinary memory. */
static void signal_behind_a_relayed_put(struct rank *self) {
    struct test_window on_device = new_window(self, SMALL);
    struct tutti_rma *rma = self->comm->rma;
    char byte = 0;
    ncclWindow_t on_host;
    assert_ok(ncclCommWindowRegister(self->comm, &byte, 1, &on_host, NCCL_WIN_DEFAULT));
    if (self->rank)
        pthread_mutex_lock(&rma->lock);
    meet(self);
    if (self->rank == 0) {
        assert_ok(ncclPutSignal(&(char){9}, 1, ncclInt8, 1, on_host, 0, 0, 0, 0, self->comm, NULL));
        assert_ok(put_bytes(&on_device, 1, 0, SMALL, 1));
    }
    meet(self);
    if (self->rank) {
        assert_int_equal(*tutti_shared_word(&tutti_signal_at(rma, 0)->direct), 0);
        pthread_mutex_unlock(&rma->lock);
        assert_ok(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 2}, self->comm, NULL));
        assert_int_equal(byte, 9);
    }
    assert_ok(ncclCommWindowDeregister(self->comm, on_host));
    free_test_window(&on_device);
}

static void *open_gate_later(void *gate) {
    usleep(50 * 1000); /* only so that a signal which does not wait gets ahead */
    *(atomic_int *)gate = 1;
    return NULL;
}

/* The put from the GPU is held on its stream, and the signal runs on the host. */
static void signal_behind_a_kernel(struct rank *self) {
    int number = 0, *source = gpu_ints(1, 9);
    static atomic_int gate;
    pthread_t opener;
    ncclWindow_t window;
    assert_ok(ncclCommWindowRegister(self->comm, &number, sizeof number, &window, NCCL_WIN_DEFAULT));
    if (self->rank == 0) {
        simulator(sim_add_gate)(gpu_stream, &gate);
        assert_ok(ncclPutSignal(source, 1, ncclInt32, 1, window, 0, 0, 0, 0, self->comm, gpu_stream));
        assert_int_equal(pthread_create(&opener, NULL, open_gate_later, &gate), 0);
        assert_ok(ncclSignal(1, 0, 0, 0, self->comm, NULL));
        pthread_join(opener, NULL);
    }
    for (int i = 0; i < 2 && self->rank; i++) {
        assert_ok(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1}, self->comm, NULL));
        assert_int_equal(number, 9);
    }
    assert_ok(ncclCommWindowDeregister(self->comm, window));
}

static void a_signal_does_not_overtake_an_earlier_put(void **state) {
    run_each_way(GPU_DIRECT, 2, signal_behind_a_kernel);
    run_each_way(GPU_DIRECT, 2, signal_behind_a_relayed_put);
}

static void join_with_signals(struct rank *self, int contexts, int signals) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.numRmaCtx = contexts;
    config.numRmaSig = signals;
    assert_ok(ncclCommInitRankConfig(&self->comm, self->nranks, self->id, self->rank, &config));
}

/* Each signal is sent as often as its number says, and there is no window. One more wait then gets no signal. */
static void use_many_signals(struct rank *self) {
    enum { CONTEXTS = 2, SIGNALS = 5, ALL = CONTEXTS * SIGNALS };
    ncclWaitSignalDesc_t all[ALL];
    join_with_signals(self, CONTEXTS, SIGNALS);
    for (int number = 0; number < ALL; number++) {
        all[number] = (ncclWaitSignalDesc_t){number + 1, 0, number % SIGNALS, number / SIGNALS};
        for (int i = 0; i <= number && self->rank == 0; i++)
            assert_ok(ncclSignal(1, number % SIGNALS, number / SIGNALS, 0, self->comm, gpu_stream));
    }
    if (self->rank == 0)
        return;
    assert_ok(ncclWaitSignal(ALL, all, self->comm, gpu_stream) ?: on_gpu ? await_gpu(self->comm) : ncclSuccess);
    all[ALL - 1].opCnt = 1;
    assert_error(ncclWaitSignal(1, &all[ALL - 1], self->comm, gpu_stream) ?: await_gpu(self->comm), ncclRemoteError,
                 "WaitSignal");
}

static void a_wait_uses_up_its_own_signals(void **state) {
    run_ranks(2, use_many_signals, .joins_by_itself = true);
    use_simulator("hip6");
    run_on_gpus(2, use_many_signals, .joins_by_itself = true);
}

/* The peer has yet to call, so the wait goes on in the background. On a GPU, so does the put behind a first sum. */
static void put_without_blocking(struct rank *self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclWindow_t window = NULL;
    int on_host[] = {1, 1}, *ints = on_gpu ? gpu_ints(2, 1) : on_host, two = 2, found = 0;
    config.blocking = 0;
    ncclCommInitRankConfig(&self->comm, self->nranks, self->id, self->rank, &config);
    assert_ok(await_change(self->comm, ncclInProgress));
    assert_int_equal(ncclCommWindowRegister(self->comm, ints + 1, sizeof *ints, &window, 0), ncclInProgress);
    assert_ok(await_change(self->comm, ncclInProgress));
    if (self->rank)
        meet(self);
    assert_ok(ncclGroupStart() ?: sum_on(gpu_stream, self->comm, ints, 1));
    assert_ok(
        ncclPutSignal(on_gpu ? ints : &two, 1, ncclInt32, !self->rank, window, 0, 0, 0, 0, self->comm, gpu_stream));
    assert_ok(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = !self->rank}, self->comm, gpu_stream));
    const ncclResult_t result = ncclGroupEnd();
    if (self->rank == 0) {
        assert_int_equal(result, ncclInProgress);
        meet(self);
    }
    assert_ok(await_change(self->comm, ncclInProgress));
    if (on_gpu)
        gpu_copy(&found, ints + 1, sizeof found);
    assert_int_equal(on_gpu ? found : ints[1], 2);
    assert_ok(ncclCommWindowDeregister(self->comm, window));
}

static void no_call_holds_the_thread_of_a_non_blocking_communicator(void **state) {
    run_ranks(2, put_without_blocking, .joins_by_itself = true);
    use_simulator("hip6");
    run_on_gpus(2, put_without_blocking, .joins_by_itself = true);
}

static void differ_in_signals(struct rank *self) {
    join_with_signals(self, 1, 2 - self->rank);
    if (*(const bool *)self->argument) {
        assert_error(ncclCommWindowRegister(self->comm, NULL, 0, &(ncclWindow_t){0}, 0), ncclInvalidUsage,
                     "numRmaSig are 1 and");
        return;
    }
    if (self->rank == 0)
        ncclSignal(1, 1, 0, 0, self->comm, NULL); /* the error may come later */
    assert_error(await_change(self->comm, ncclSuccess), ncclInvalidUsage, "signal 1 of context 0, but");
}

static void ranks_must_have_the_same_signals(void **state) {
    run_ranks(2, differ_in_signals, .joins_by_itself = true, .argument = &(bool){true});
    run_ranks(2, differ_in_signals, .joins_by_itself = true, .argument = &(bool){false});
}

/* ---- Misuse and failures ---- */

#define assert_invalid(call, text) assert_error(call, ncclInvalidArgument, text)

static void pass_bad_arguments(struct rank *self) {
    struct test_window window = new_window(self, SMALL + (size_t)self->rank), gone = new_window(self, 1);
    ncclComm_t comm = self->comm, other;
    ncclWindow_t win = window.handle;
    const char *data = window.source;
    void *pointer;
    free_test_window(&gone);
    assert_ok(ncclCommSplit(comm, 0, 0, &other, NULL));
    assert_invalid(ncclPutSignal(data, 1, ncclInt8, 0, win, SMALL, 0, 0, 0, comm, NULL),
                   "rank 0's window, which has 4096");
    assert_invalid(ncclPutSignal(data, 1, ncclInt32, 1, win, SMALL - 2, 0, 0, 0, comm, NULL), "4 bytes at offset 4094");
    assert_invalid(ncclPutSignal(data, 2, ncclInt8, 1, win, SIZE_MAX, 0, 0, 0, comm, NULL), "do not fit");
    assert_invalid(ncclPutSignal(data, SIZE_MAX, ncclInt64, 1, win, 0, 0, 0, 0, comm, NULL), "more than localbuff");
    assert_invalid(ncclPutSignal(NULL, 1, ncclInt8, 1, win, 0, 0, 0, 0, comm, NULL), "localbuff is null");
    assert_invalid(ncclPutSignal(data, 1, ncclInt8, 1, NULL, 0, 0, 0, 0, comm, NULL), "the window is null");
    assert_invalid(ncclPutSignal(data, 1, ncclInt8, 1, gone.handle, 0, 0, 0, 0, comm, NULL), "no longer");
    assert_invalid(ncclPutSignal(data, 1, ncclInt8, 1, win, 0, 0, 0, 0, other, NULL), "another communicator");
    assert_invalid(ncclSignal(2, 0, 0, 0, comm, NULL), "peer 2 is not");
    assert_invalid(ncclSignal(1, 1, 0, 0, comm, NULL), "numRmaSig is 1");
    assert_invalid(ncclSignal(1, 0, -1, 0, comm, NULL), "numRmaCtx is 1");
    assert_invalid(ncclSignal(1, 0, 0, 1, comm, NULL), "flags");
    assert_invalid(ncclWaitSignal(1, NULL, comm, NULL), "signalDescs is null");
    assert_invalid(ncclWaitSignal(0, &(ncclWaitSignalDesc_t){.opCnt = 1}, comm, NULL), "nDesc is 0");
    assert_invalid(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){0}, comm, NULL), "opCnt is 0");
    assert_invalid(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = -1}, comm, NULL), "peer -1");
    assert_invalid(ncclCommWindowRegister(other, NULL, 1, &(ncclWindow_t){0}, 0), "buff is null");
    assert_invalid(ncclWinGetUserPtr(comm, gone.handle, &pointer), "no longer");
    assert_invalid(ncclGetPeerDevicePointer(gone.handle, 0, 0, &pointer), "no longer");
    assert_invalid(ncclGetPeerDevicePointer(win, 0, 2, &pointer), "2 is not one of the ranks");
    assert_invalid(ncclGetPeerDevicePointer(win, SMALL + 1, 0, &pointer), "past the end");
    assert_error(ncclCommWindowDeregister(comm, gone.handle), ncclInvalidUsage, "no longer");
    assert_ok(ncclCommDestroy(other));
    assert_ok(self->rank ? wait_for_signals(comm, 0, 1) : put_bytes(&window, 1, SMALL, 1, 3));
    window.expected[SMALL] = (char)(3 * self->rank);
    check_test_window(&window);
    free_test_window(&window);
}

static void a_bad_argument_is_refused_and_harms_nothing(void **state) {
    run_each_way(HOST_SHM, 2, pass_bad_arguments);
}

static void expect_refusal(struct rank *self, struct test_window *window, size_t offset, const char *reason) {
    meet(self);
    if (self->rank == 0)
        put_bytes(window, 1, offset, SMALL, 1); /* the error may come later */
    assert_error(await_change(self->comm, ncclSuccess), ncclInvalidUsage, reason);
    meet(self);
    check_test_window(window);
    free_test_window(window);
}

static void put_to_a_freed_window(struct rank *self) {
    struct test_window window = new_window(self, SMALL);
    if (self->rank) {
        assert_ok(ncclCommWindowDeregister(self->comm, window.handle));
        window.handle = NULL;
    }
    expect_refusal(self, &window, 0, "has deregistered");
}

static void a_put_to_a_deregistered_window_fails_and_writes_nothing(void **state) {
    run_each_way(ALL_WAYS, 2, put_to_a_freed_window);
}

static void put_past_the_end(struct rank *self) {
    struct test_window window = new_window(self, SMALL);
    if (self->rank == 0)
        tutti_window_of(window.handle)->parts[1].size++;
    expect_refusal(self, &window, 1, "4096 bytes at offset 1 of window 1, past its end");
}

static void the_target_checks_the_bounds_too(void **state) {
    run_each_way(HOST_SHM | GPU_TCP, 2, put_past_the_end);
}

enum ending { DEREGISTER, DESTROY };
static struct test_window last_window;

/* The puts are in the target's ring before the meeting ends, and outnumber the inbox's letters. The target's RMA thread
 * is kept off them until the last moment. */
static void end_after_puts(struct rank *self, enum ending ending) {
    enum { PUTS = TUTTI_GPU_LETTERS + 4 };
    struct test_window *window = &last_window;
    if (self->rank)
        pthread_mutex_lock(&self->comm->rma->lock);
    meet(self);
    for (size_t i = 0; i < PUTS && !self->rank; i++)
        assert_ok(put_bytes(window, 1, i, 1, 1));
    meet(self);
    if (self->rank)
        pthread_mutex_unlock(&self->comm->rma->lock);
    assert_ok(ending == DESTROY && self->rank ? ncclCommDestroy(self->comm)
                                              : ncclCommWindowDeregister(self->comm, window->handle));
    self->comm = ending == DESTROY && self->rank ? NULL : self->comm;
    window->handle = NULL;
    memset(window->expected, self->rank, PUTS);
    check_test_window(window);
    free_test_window(window);
}

static void open_and_connect(struct rank *self) {
    last_window = new_window(self, SMALL);
    assert_ok(self->rank ? wait_for_signals(self->comm, 0, 1) : put_bytes(&last_window, 1, 0, 0, 0));
}

static void deregister_after_puts(struct rank *self) {
    open_and_connect(self);
    end_after_puts(self, DEREGISTER);
    assert_comm_works(self->comm);
}

static void destroy_after_puts(struct rank *self) {
    open_and_connect(self);
    end_after_puts(self, DESTROY);
}

static struct rank *exiting;

static void deregister_in_the_handler(void) {
    end_after_puts(exiting, DEREGISTER);
    assert_ok(ncclCommDestroy(exiting->comm));
}

static void exit_after_puts(struct rank *self) {
    open_and_connect(self);
    exiting = self;
    atexit(deregister_in_the_handler);
    exit(0);
}

static void a_windows_end_takes_in_what_has_arrived(void **state) {
    run_each_way(HOST_SHM | GPU_SHM, 2, deregister_after_puts);
    run_each_way(HOST_SHM | GPU_SHM, 2, destroy_after_puts);
    run_each_way(GPU_SHM, 2, exit_after_puts);
}

/* A rank that is killed in the middle of a direct put leaves these marks. */
static void leave_marks(struct rank *self) {
    struct test_window window = new_window(self, SMALL);
    uint64_t *marks = self->comm->rma->board->peers[0].writing;
    meet(self);
    if (self->rank == 0)
        die(self);
    for (int block = 0; block < TUTTI_PUT_BLOCKS; block++)
        *tutti_shared_word(&marks[block]) = 1;
    const double start = seconds_now();
    free_test_window(&window);
    assert_true(seconds_now() - start > 1);
    for (int block = 0; block < TUTTI_PUT_BLOCKS; block++)
        assert_int_equal(*tutti_shared_word(&marks[block]), 0);
}

static void deregistering_waits_for_a_writer_but_only_once_for_a_dead_one(void **state) {
    run_each_way(GPU_DIRECT, 2, leave_marks);
}

static void lose_the_origin(struct rank *self) {
    struct test_window window = new_window(self, SMALL);
    assert_ok(self->rank ? wait_for_signals(self->comm, 0, 1) : put_bytes(&window, 1, 0, SMALL, 1));
    meet(self);
    if (self->rank == 0)
        die(self);
    assert_error(wait_for_signals(self->comm, 0, 1), ncclRemoteError, "rank 0 (");
    free_test_window(&window);
}

static void lose_the_target(struct rank *self) {
    struct test_window window = new_window(self, SMALL);
    assert_ok(self->rank ? wait_for_signals(self->comm, 0, 1) : put_bytes(&window, 1, 0, SMALL, 1));
    meet(self);
    if (self->rank)
        die(self);
    await_departure(self->comm, 1);
    assert_error(put_bytes(&window, 1, 0, SMALL, 1), ncclRemoteError, "rank 1 (");
    free_test_window(&window);
}

static void a_death_is_an_error_at_the_other_end(void **state) {
    run_each_way(ALL_WAYS, 2, lose_the_origin);
    run_each_way(HOST_TCP | GPU_DIRECT, 2, lose_the_target);
}

static void put_and_leave(struct rank *self) {
    struct test_window window = new_window(self, LARGE / 4);
    if (self->rank == 0) {
        assert_ok(put_bytes(&window, 1, 0, window.size, 1));
        free_test_window(&window);
        return;
    }
    await_departure(self->comm, 0);
    assert_ok(wait_for_signals(self->comm, 0, 1));
    memset(window.expected, 1, window.size);
    check_test_window(&window);
    free_test_window(&window);
}

static void a_put_outlives_its_origin(void **state) {
    run_each_way(ALL_WAYS, 2, put_and_leave);
}

static void wait_in_vain(struct rank *self) {
    if (self->rank) {
        assert_error(wait_for_signals(self->comm, 0, 1), ncclTimeout, "WaitSignal made no progress");
        assert_contains(ncclGetLastError(NULL), "from rank 0 (");
    }
    meet(self);
}

static void a_long_wait_names_its_peer(void **state) {
    setenv("TUTTI_TIMEOUT", "2", 1);
    run_each_way(HOST_SHM | GPU_DIRECT, 2, wait_in_vain);
}

static void register_beside_a_collective(struct rank *self) {
    int number = 1;
    assert_error(self->rank ? ncclCommWindowRegister(self->comm, &number, sizeof number, &(ncclWindow_t){0}, 0)
                            : sum_on(NULL, self->comm, &number, 1),
                 ncclInvalidUsage, "CommWindowRegister #1");
}

static void a_registration_that_peers_do_not_make_is_a_mismatch(void **state) {
    run_ranks(2, register_beside_a_collective);
}

/* ---- Windows ---- */

static void one_thread_registers_and_puts_for_all_its_ranks(void **state) {
    ncclComm_t comms[2];
    ncclWindow_t windows[2] = {0};
    int numbers[2] = {0};
    void *pointer;
    assert_ok(ncclCommInitAll(comms, 2, NULL));
    assert_ok(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++)
        assert_ok(ncclCommWindowRegister(comms[rank], &numbers[rank], sizeof *numbers, &windows[rank],
                                         NCCL_WIN_STRICT_ORDERING));
    assert_null(windows[1]);
    assert_ok(ncclGroupEnd());
    assert_ok(ncclWinGetUserPtr(comms[1], windows[1], &pointer));
    assert_ptr_equal(pointer, &numbers[1]);
    assert_ok(ncclGetPeerDevicePointer(windows[0], 0, 1, &pointer));
    assert_ptr_equal(pointer, &numbers[1]);
    assert_ok(ncclGroupStart());
    assert_ok(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1}, comms[1], NULL));
    assert_ok(ncclPutSignal(&(int){-42}, 1, ncclInt32, 1, windows[0], 0, 0, 0, 0, comms[0], NULL));
    assert_ok(ncclGroupEnd());
    assert_int_equal(numbers[1], -42);
    assert_ok(ncclCommDestroy(comms[0]) ?: ncclCommDestroy(comms[1]));
    assert_invalid(ncclGetPeerDevicePointer(windows[0], 0, 1, &pointer), "no longer");
}

static void enter_host(struct rank *self) {
    setenv("NCCL_HOSTID", self->rank < 2 ? "first" : "second", 1);
    if (self->argument)
        enter_gpu(self);
}

/* A send to itself copies the peer's number with a load of this rank's own. */
static void follow_peer_pointers(struct rank *self) {
    int *ints, *pointer, *same, found = -1;
    ncclWindow_t window;
    const int neighbour = self->rank ^ 1;
    assert_ok(ncclMemAlloc((void **)&ints, SMALL));
    if (on_gpu)
        gpu_copy(ints + 3, &self->rank, sizeof *ints);
    else
        ints[3] = self->rank;
    assert_ok(ncclCommWindowRegister(self->comm, ints + 1, 4 * sizeof *ints, &window, NCCL_WIN_COLL_SYMMETRIC));
    const ncclTeam_t lsa = ncclTeamLsa(self->comm), rail = ncclTeamRail(self->comm);
    assert_memory_equal(&lsa, (&(ncclTeam_t){2, self->rank % 2, 1}), sizeof lsa);
    assert_memory_equal(&rail, (&(ncclTeam_t){2, self->rank / 2, 2}), sizeof rail);
    assert_int_equal(ncclTeamRankToWorld(self->comm, rail, !rail.rank), self->rank ^ 2);
    assert_int_equal(ncclTeamRankToLsa(self->comm, ncclTeamWorld(self->comm), neighbour), !lsa.rank);
    assert_ok(ncclGetPeerDevicePointer(window, 0, self->rank ^ 2, (void **)&pointer));
    assert_null(pointer);
    assert_ok(ncclGetPeerDevicePointer(window, 2 * sizeof *ints, neighbour, (void **)&pointer));
    assert_ok(ncclGetLsaDevicePointer(window, 2 * sizeof *ints, !lsa.rank, (void **)&same));
    assert_ptr_equal(pointer, same);
    assert_ok(ncclGroupStart() ?: ncclSend(pointer, 1, ncclInt32, self->rank, self->comm, gpu_stream));
    assert_ok(ncclRecv(on_gpu ? ints : &found, 1, ncclInt32, self->rank, self->comm, gpu_stream) ?: ncclGroupEnd());
    if (on_gpu)
        gpu_copy(&found, ints, sizeof found);
    assert_int_equal(found, neighbour);
    meet(self);
    assert_ok(ncclCommWindowDeregister(self->comm, window) ?: ncclMemFree(ints));
}

static void peers_on_the_host_are_reached_by_pointer(void **state) {
    run_ranks(4, follow_peer_pointers, .before = enter_host);
    use_simulator("hip6");
    run_ranks(4, follow_peer_pointers, .before = enter_host, .argument = "on GPUs");
}

static void run_out_of_gates(struct rank *self) {
    struct test_window first = new_window(self, SMALL);
    pthread_mutex_lock(&self->comm->rma->lock);
    self->comm->rma->last_window = TUTTI_GATES;
    pthread_mutex_unlock(&self->comm->rma->lock);
    struct test_window second = new_window(self, SMALL);
    assert_ok(try_puts(&first, test_seed()));
    assert_int_equal(count_relayed(self->comm, !self->rank), 0);
    meet(self);
    assert_ok(try_puts(&second, test_seed()));
    assert_int_not_equal(count_relayed(self->comm, !self->rank), 0);
    free_test_window(&second);
    assert_ok(try_puts(&first, test_seed() + 1));
    free_test_window(&first);
}

static void a_window_whose_gate_is_taken_still_works(void **state) {
    run_each_way(GPU_DIRECT, 2, run_out_of_gates);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(puts_of_any_size_and_alignment_land_and_touch_nothing_else),
        TEST(a_rank_puts_to_itself),
        TEST(data_lands_with_no_call_by_the_target),
        TEST(a_busy_gpu_holds_up_no_put),
        TEST(a_graph_puts_and_waits_anew_in_each_replay_and_after_a_resume),
        TEST(ranks_may_have_different_kinds_of_memory),
        TEST(a_signal_does_not_overtake_an_earlier_put),
        TEST(a_wait_uses_up_its_own_signals),
        TEST(no_call_holds_the_thread_of_a_non_blocking_communicator),
        TEST(ranks_must_have_the_same_signals),
        TEST(a_bad_argument_is_refused_and_harms_nothing),
        TEST(a_put_to_a_deregistered_window_fails_and_writes_nothing),
        TEST(the_target_checks_the_bounds_too),
        TEST(a_windows_end_takes_in_what_has_arrived),
        TEST(deregistering_waits_for_a_writer_but_only_once_for_a_dead_one),
        TEST(a_death_is_an_error_at_the_other_end),
        TEST(a_put_outlives_its_origin),
        TEST(a_long_wait_names_its_peer),
        TEST(a_registration_that_peers_do_not_make_is_a_mismatch),
        TEST(one_thread_registers_and_puts_for_all_its_ranks),
        TEST(peers_on_the_host_are_reached_by_pointer),
        TEST(a_window_whose_gate_is_taken_still_works),
    };
    return RUN_TESTS(tests, argc, argv);
}
