/* With the simulator's weak memory, the kernels work with all their fences, and go wrong without any one of them. */
#include "core/comm/comm.h"
#include "core/gpu/gpu.h"
#include "kernels/hip/images.h"
#include "tests/support/fences.h"
#include "tests/support/puts.h"
#include "tests/support/trial.h"

#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#define PINNED "NCCL_P2P_DISABLE=1"
#define NETWORK PINNED " NCCL_SHM_DISABLE=1 NCCL_NET_PLUGIN=none NCCL_NET=Socket"
#define UNORDERED "NCCL_GRAPH_MIXING_SUPPORT=0"

/* These are counts of ints: for LL frames, for two channels of Simple ones, and for more frames than there are slots.
 */
enum { FEW = 64, SOME = 2000, MANY = 90000 };

static void finish(ncclComm_t comm, ncclResult_t result) {
    assert_ok(result ?: await_gpu(comm));
}

static void fill(int *ints, size_t count, int value) {
    int *filled = gpu_ints(count, value);
    gpu_copy(ints, filled, count * sizeof *ints);
    hip(hipFree, filled);
}

/* Waits until the process has made this many launches. The pause, for their blocks to start, only makes a race
 * likelier. */
static void let_launches_start(long launches) {
    while (simulator(sim_count)().launches < launches)
        usleep(200);
    usleep(10 * 1000);
}

/* ---- Scenarios that need a given fence ---- */

static void swap_with_neighbours(struct rank *self, const int *sent, int *received, size_t count) {
    const int next = (self->rank + 1) % self->nranks, previous = (self->rank + self->nranks - 1) % self->nranks;
    assert_ok(ncclGroupStart());
    assert_ok(ncclSend(sent, count, ncclInt32, next, self->comm, gpu_stream));
    assert_ok(ncclRecv(received, count, ncclInt32, previous, self->comm, gpu_stream));
    assert_ok(ncclGroupEnd());
}

static void pass_messages_from(struct rank *self, int *sent) {
    static const size_t counts[] = {FEW, SOME, MANY, SOME, FEW};
    int *received = gpu_ints(MANY, 0);
    for (int i = 0; i < (int)TUTTI_LENGTH(counts); i++) {
        fill(sent, counts[i], 10 * i + self->rank + 1);
        swap_with_neighbours(self, sent, received, counts[i]);
        assert_ok(await_gpu(self->comm));
        expect_gpu_ints(received, counts[i], 10 * i + (self->rank ?: self->nranks));
    }
}

static void pass_messages(struct rank *self) {
    pass_messages_from(self, gpu_ints(MANY, 0));
}

/* Rank 0's kernel starts while its end of the connection still holds junk, which rank 1 then clears. */
static void use_new_connections(struct rank *self) {
    for (int round = 0; round < 8; round++) {
        int *ints = gpu_ints(FEW, round + 1);
        const long launches = simulator(sim_count)().launches;
        atomic_int gate = !self->rank;
        ncclComm_t comm;
        assert_ok(ncclCommSplit(self->comm, 0, 0, &comm, NULL));
        simulator(sim_add_gate)(gpu_stream, &gate);
        assert_ok(round % 4 < 3 ? sum_on(gpu_stream, comm, ints, FEW)
                                : ncclBcast(ints, FEW, ncclInt32, 1, comm, gpu_stream));
        if (!self->rank)
            let_launches_start(launches + 1);
        meet(self);
        gate = 1;
        assert_ok(await_gpu(comm));
        expect_gpu_ints(ints, FEW, (round + 1) * (round % 4 < 3 ? 2 : 1));
        meet(self);
        assert_ok(ncclCommDestroy(comm));
    }
}

/* Rank 0's two replays both start before rank 1's first. If they differ, the second must start only once `lock` is
 * held. */
static void replay_at_once(struct rank *self, void *const graphs[2], hipStream_t other, const uint64_t *lock) {
    const long launches = simulator(sim_count)().launches;
    hipStream_t streams[] = {self->rank ? gpu_stream : other, gpu_stream};
    if (self->rank)
        meet(self);
    hip(hipGraphLaunch, graphs[0], streams[0]);
    while (!self->rank && graphs[0] != graphs[1] && !tutti_gpu_load(lock))
        usleep(200);
    hip(hipGraphLaunch, graphs[1], streams[1]);
    if (!self->rank) {
        let_launches_start(launches + 2);
        meet(self);
    }
    for (int i = 0; i < 2; i++) {
        gpu_stream = streams[i];
        assert_ok(await_gpu(self->comm));
    }
}

/* A lone call runs as a small kernel, and a group in the interpreter. Each waits for the other's lock in turn. */
static void contend_for_a_channel(struct rank *self) {
    const struct tutti_gpu *gpu = (const struct tutti_gpu *)self->comm->gpu;
    int *ints[] = {gpu_ints(FEW, 1), gpu_ints(FEW, 1)};
    hipStream_t other = new_stream();
    void *graphs[3];
    finish(self->comm, sum_on(gpu_stream, self->comm, gpu_ints(1, 1), 1));
    graphs[0] = graphs[2] = capture_sums(gpu_stream, self->comm, ints[0], FEW, 1);
    hip(hipStreamBeginCapture, gpu_stream, 0);
    assert_ok(ncclGroupStart());
    for (int start = 0; start < FEW; start += FEW / 2)
        assert_ok(sum_on(gpu_stream, self->comm, ints[1] + start, FEW / 2));
    assert_ok(ncclGroupEnd());
    hip(hipStreamEndCapture, gpu_stream, &graphs[1]);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    const struct tutti_gpu_state *state = simulator(sim_bus_address)((const void *)gpu->kernel.state);
    for (int round = 1; round <= 20; round++) {
        replay_at_once(self, &graphs[round % 2], other, state->locks);
        for (int i = 0; i < 2; i++)
            expect_gpu_ints(ints[i], FEW, 1 << round);
    }
    for (int i = 0; i < 2; i++)
        hip(hipGraphDestroy, graphs[i]);
}

/* In a ring, a rank sends on what it has just reduced. */
static void sum_registered_buffers(struct rank *self) {
    int *input = gpu_ints((size_t)2 * SOME, 0), *output = input + SOME;
    void *handle;
    assert_ok(ncclCommRegister(self->comm, input, sizeof(int[2 * SOME]), &handle));
    for (int round = 1; round <= 4; round++) {
        fill(input, SOME, round);
        finish(self->comm, ncclAllReduce(input, output, SOME, ncclInt32, ncclSum, self->comm, gpu_stream));
        expect_gpu_ints(output, SOME, round * self->nranks);
    }
}

/* The second sum's first block reads what the first sum's second block wrote. The group's program repeats. */
static void chain_sums_in_a_group(struct rank *self) {
    int *first = gpu_ints(SOME, 0), *second = gpu_ints(SOME, 0), *third = gpu_ints(SOME, 0);
    for (int round = 1; round <= 6; round++) {
        fill(first, SOME, round);
        assert_ok(ncclGroupStart());
        assert_ok(ncclAllReduce(first, second, SOME, ncclInt32, ncclSum, self->comm, gpu_stream));
        assert_ok(ncclAllReduce(second + SOME / 2, third, SOME / 2, ncclInt32, ncclSum, self->comm, gpu_stream));
        finish(self->comm, ncclGroupEnd());
        expect_gpu_ints(third, SOME / 2, round * self->nranks * self->nranks);
    }
}

#define DONE_TOO_EARLY "tuttiCommTestGpu said done before the output could be seen"

/* Rank 0 has a block for each peer. Over the network they take no locks, whose release would cover their output. */
static void read_output_once_done(struct rank *self) {
    int *input = gpu_ints(FEW, 0), (*outputs)[FEW] = NULL;
    hip(hipHostMalloc, &outputs, (size_t)self->nranks * sizeof *outputs, 0);
    for (int round = 1; round <= 20; round++) {
        ncclResult_t state;
        fill(input, FEW, round);
        assert_ok(ncclGroupStart());
        for (int peer = 1; peer < self->nranks && !self->rank; peer++)
            assert_ok(ncclRecv(outputs[peer], FEW, ncclInt32, peer, self->comm, gpu_stream));
        assert_ok(self->rank ? ncclSend(input, FEW, ncclInt32, 0, self->comm, gpu_stream) : ncclSuccess);
        assert_ok(ncclGroupEnd());
        while ((state = tuttiCommTestGpu(self->comm)) == ncclInProgress)
            usleep(50);
        assert_ok(state);
        for (int peer = 1; peer < self->nranks && !self->rank; peer++)
            if (outputs[peer][0] != round)
                fail_msg(DONE_TOO_EARLY);
    }
}

static void differ_in_count(struct rank *self) {
    int *ints = gpu_ints(FEW, 1);
    finish(self->comm, sum_on(gpu_stream, self->comm, ints, FEW));
    meet(self);
    assert_error(sum_on(gpu_stream, self->comm, ints, 20 + (size_t)self->rank) ?: await_gpu(self->comm),
                 ncclInvalidUsage, "AllReduce #2 (count 20,");
    assert_contains(ncclGetLastError(NULL), "AllReduce #2 (count 21,");
}

#define ENDED_TOO_EARLY "the stream went on before the proxy had sent everything"

/* Each of rank 0's sends has a block, and needs no handoff. So its blocks acquire nothing before the job's end. */
static void send_without_handoffs(struct rank *self) {
    const struct tutti_gpu *gpu = (const struct tutti_gpu *)self->comm->gpu;
    int *ints = gpu_ints(FEW, self->rank);
    for (int round = 0; round < 250; round++) {
        assert_ok(ncclGroupStart());
        for (int peer = 1; peer < self->nranks && !self->rank; peer++)
            assert_ok(ncclSend(ints, FEW, ncclInt32, peer, self->comm, gpu_stream));
        assert_ok(self->rank ? ncclRecv(ints, FEW, ncclInt32, 0, self->comm, gpu_stream) : ncclSuccess);
        assert_ok(ncclGroupEnd());
        hip(hipStreamSynchronize, gpu_stream);
        if (tutti_gpu_load(&gpu->kernel.status->job))
            fail_msg(ENDED_TOO_EARLY);
    }
    expect_gpu_ints(ints, FEW, 0);
}

/* Rank 0's second graph starts while its first has yet to take a frame from the handoff that both use. */
static void contend_for_the_proxy(struct rank *self) {
    const struct tutti_gpu *gpu = (const struct tutti_gpu *)self->comm->gpu;
    hipStream_t streams[] = {self->rank ? gpu_stream : new_stream(), gpu_stream};
    int *ints[] = {gpu_ints(FEW, 0), gpu_ints(FEW, 0)};
    void *graphs[2];
    for (int i = 0; i < 2; i++) {
        hip(hipStreamBeginCapture, gpu_stream, 0);
        assert_ok(self->rank ? ncclSend(ints[i], FEW, ncclInt32, 0, self->comm, gpu_stream)
                             : ncclRecv(ints[i], FEW, ncclInt32, 1, self->comm, gpu_stream));
        hip(hipStreamEndCapture, gpu_stream, &graphs[i]);
    }
    for (int round = 1; round <= 30; round++) {
        for (int i = 0; i < 2 && self->rank; i++)
            fill(ints[i], FEW, 2 * round + i);
        if (!self->rank) {
            hip(hipGraphLaunch, graphs[0], streams[0]);
            while (!tutti_gpu_load(&gpu->kernel.status->job))
                usleep(200);
            usleep(10 * 1000); /* for the block to poll less often */
        }
        meet(self);
        if (self->rank) {
            hip(hipGraphLaunch, graphs[0], streams[0]);
        } else {
            const struct tutti_gpu_handoff *handoff = gpu->connections.open[0]->network->handoffs[false];
            while (tutti_gpu_load(&handoff->place) <= TUTTI_GPU_FILLED && try_hip(hipStreamQuery, streams[0]))
                usleep(20);
        }
        hip(hipGraphLaunch, graphs[1], streams[1]);
        for (int i = 0; i < 2; i++) {
            gpu_stream = streams[i];
            assert_ok(await_gpu(self->comm));
            expect_gpu_ints(ints[i], FEW, 2 * round + i);
        }
    }
    for (int i = 0; i < 2; i++)
        hip(hipGraphDestroy, graphs[i]);
}

/* The library revokes a lease once in a graph's life, and at a time of its own. That is too seldom for a race, so the
 * test plays the host and the peer for a program of its own, which has one zero-copy send. */
struct leased_send {
    struct {
        struct tutti_gpu_work work;
        struct tutti_gpu_strand strand;
        struct tutti_gpu_message message;
        struct tutti_gpu_assignment assignments[2];
    } program;
    _Atomic uint64_t revoked, is_held;
    struct tutti_gpu_status status;
    struct tutti_gpu_state state;
    struct tutti_gpu_watch watches[2];
    struct tutti_gpu_channel own, peer;
    _Alignas(TUTTI_GPU_VECTOR_BYTES) char data[2 * TUTTI_GPU_SMALL_BYTES], slot[2 * TUTTI_GPU_SMALL_BYTES];
};

static void launch_leased_send(void *interpreter, struct leased_send *send) {
    int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, hipStream_t, void **,
                  void **) = find_in_simulator("hipModuleLaunchKernel");
    *send = (struct leased_send){
        .program = {{(uintptr_t)&send->state, (uintptr_t)&send->status, .strand_count = 1,
                     .largest_frame = sizeof send->data, .lease = (uintptr_t)&send->revoked, .blocks = 1},
                    {(uintptr_t)send->state.peers, offsetof(struct leased_send, program.message), 1, .sends = true},
                    {.address = (uintptr_t)send->data, (uintptr_t)send->data, sizeof send->data, sizeof send->data, 1},
                    .assignments = {{0}}},
        .state.peers = {{(uintptr_t)&send->own, (uintptr_t)&send->peer, .peer_data = (uintptr_t)send->slot,
                         .watches = (uintptr_t)send->watches}}};
    struct tutti_gpu_arguments arguments = {(uintptr_t)send, .program_bytes = sizeof send->program, .threads = 64};
    assert_int_equal(launch(interpreter, 1, 1, 1, arguments.threads, 1, 1, 0, gpu_stream, (void *[]){&arguments}, NULL),
                     0);
}

#define READ_WITHOUT_LEASE "a block sent in place, though the host had found its revoked lease free"

/* The delay homes in on the moment at which the block takes the lease. */
static void revoke_leases(struct rank *self) {
    const struct tutti_gpu_image *image = tutti_gpu_images;
    struct leased_send *send = NULL;
    void *module, *interpreter;
    while (strcmp(image->target, "gfx942") != 0)
        image++;
    hip(hipModuleLoadData, &module, image->code);
    hip(hipModuleGetFunction, &interpreter, module, "tutti_interpreter");
    hip(hipHostMalloc, &send, sizeof *send, 0);
    for (unsigned copied = 0, in_place = 0, delay = 0; copied < 50 || in_place < 50;) {
        launch_leased_send(interpreter, send);
        if (delay)
            usleep(delay);
        send->revoked = 1;
        const bool is_held = send->is_held;
        tutti_gpu_store(&send->own.acknowledged, 1);
        hip(hipStreamSynchronize, gpu_stream);
        const uint64_t *detail = &send->peer.slots[0].header[offsetof(struct tutti_gpu_header, detail) / 4];
        const bool is_in_place = (uint32_t)(detail[0] | detail[1]);
        if (is_in_place && !is_held)
            fail_msg(READ_WITHOUT_LEASE);
        ++*(is_in_place ? &in_place : &copied);
        delay = is_in_place ? delay * 3 / 4 : delay * 5 / 4 + 10;
    }
}

/* ---- More of the kernels' paths ---- */

static void try_ints(struct rank *self, enum tutti_collective collective, size_t count, bool in_place) {
    run_trial(&(struct trial_form){collective, ncclInt32, ncclSum, count, .in_place = in_place ? UINT64_MAX : 0},
              self->comm);
}

/* The broadcasts put the interpreter's frames between shots. */
static void run_small_kernels(struct rank *self) {
    static const enum tutti_collective collectives[] = {TUTTI_ALL_GATHER, TUTTI_ALL_REDUCE, TUTTI_BROADCAST,
                                                        TUTTI_REDUCE_SCATTER};
    for (int i = 0; i < 8; i++)
        try_ints(self, collectives[i % 4], i < 4 ? FEW : SOME, i % 3);
    assert_int_equal(simulator(sim_count)().small_launches, 6);
}

static void pass_registered_messages(struct rank *self) {
    int *sent = gpu_ints(MANY, 0);
    void *handle;
    assert_ok(ncclCommRegister(self->comm, sent, sizeof(int[MANY]), &handle));
    pass_messages_from(self, sent);
}

/* This is too large for shots, and takes the pipelined two-shot through several passes. */
static void sum_in_passes(struct rank *self) {
    for (int in_place = 0; in_place < 2; in_place++)
        try_ints(self, TUTTI_ALL_REDUCE, 140001, in_place);
}

static void run_any_collectives(struct rank *self) {
    run_random_trials(self->comm, 16, 1 << 16);
}

/* The replays contend for the connections' locks. */
static void contend_for_connections(struct rank *self) {
    int *sent = gpu_ints(SOME, self->rank), *received = gpu_ints(SOME, -1);
    hipStream_t other = new_stream();
    void *graph;
    hip(hipStreamBeginCapture, gpu_stream, 0);
    swap_with_neighbours(self, sent, received, SOME);
    hip(hipStreamEndCapture, gpu_stream, &graph);
    hip(hipGraphLaunch, graph, gpu_stream);
    for (int round = 1; round <= 4; round++) {
        fill(sent, SOME, round);
        replay_at_once(self, (void *[]){graph, graph}, other, NULL);
        expect_gpu_ints(received, SOME, round);
    }
    hip(hipGraphDestroy, graph);
}

/* The peer reads the graph's buffer in place, until the lease is revoked under a replay. */
static void outlive_a_lease(struct rank *self) {
    int *sent = gpu_ints(MANY, 0), *received = gpu_ints(MANY, 0);
    void *graph;
    hip(hipStreamBeginCapture, gpu_stream, 0);
    swap_with_neighbours(self, sent, received, MANY);
    hip(hipStreamEndCapture, gpu_stream, &graph);
    for (int round = 1; round <= 8; round++) {
        fill(sent, MANY, round);
        hip(hipGraphLaunch, graph, gpu_stream);
        if (round == 3)
            simulator(sim_release_user_objects)(graph);
        assert_ok(await_gpu(self->comm));
        expect_gpu_ints(received, MANY, round);
    }
    hip(hipGraphDestroy, graph);
}

static void lose_the_peer(struct rank *self) {
    int *ints = gpu_ints(SOME, 1);
    finish(self->comm, sum_on(gpu_stream, self->comm, ints, SOME));
    assert_ok(self->rank ? ncclSuccess : sum_on(gpu_stream, self->comm, ints, SOME));
    meet(self);
    if (self->rank)
        die(self);
    assert_error(await_gpu(self->comm), ncclRemoteError, "rank 1 (");
}

static void put_around(struct rank *self) {
    struct test_window window;
    assert_ok(open_test_window(&window, self->comm, (size_t)2 * TUTTI_GPU_LETTER_BYTES));
    for (uint64_t round = 0; round < 3; round++)
        assert_ok(try_puts(&window, test_seed() + round));
    free_test_window(&window);
}

static void the_kernels_other_paths_pass(void **state) {
    const char *gpudirect = format_text(NETWORK " NCCL_NET_PLUGIN=%s NCCL_NET=Direct NCCL_NET_GDR_LEVEL=SYS",
                                        built_path("tests/librccl-net-direct.so"));
    const struct scenario scenarios[] = {
        {run_small_kernels, "NCCL_ALGO=Direct", .nranks = 3},
        {run_small_kernels, "NCCL_ALGO=TwoShot", .nranks = 3},
        {run_small_kernels, "NCCL_ALGO=Direct " UNORDERED " " PINNED, .nranks = 3},
        {run_small_kernels, "NCCL_ALGO=TwoShot " UNORDERED " " PINNED, .nranks = 3},
        {use_new_connections, "NCCL_ALGO=TwoShot", .nranks = 2},
        {pass_registered_messages, .nranks = 3, .threads = true},
        {sum_in_passes, "NCCL_ALGO=TwoShot", .nranks = 2},
        {sum_registered_buffers, "NCCL_ALGO=Ring", .nranks = 3},
        {run_any_collectives, .nranks = 3, .threads = true},
        {run_any_collectives, "NCCL_ALGO=Ring", .nranks = 3, .threads = true},
        {run_any_collectives, PINNED, .nranks = 2},
        {run_any_collectives, NETWORK, .nranks = 2},
        {run_any_collectives, gpudirect, .nranks = 2},
        {chain_sums_in_a_group, NETWORK, .nranks = 2},
        {contend_for_connections, UNORDERED, .nranks = 2},
        {outlive_a_lease, "SIM_HIP_MINOR=2", .nranks = 2},
        {put_around, .nranks = 2},
        {lose_the_peer, .nranks = 2},
        {lose_the_peer, NETWORK, .nranks = 2},
    };
    for (size_t i = 0; i < (SANITIZED ? 1 : TUTTI_LENGTH(scenarios)); i++)
        assert_passes_weakly(scenarios[i]);
}

/* ---- The fences ---- */

/* The scenario goes wrong without any one of the fences in that function of the kernels. */
struct need {
    const char *function, *symptom;
    struct scenario scenario;
};

static const struct need fence_needs[] = {
    {"set_up", "calls differ", {use_new_connections, .nranks = 2}},
    {"is_cleared", "calls differ", {use_new_connections, .nranks = 2}},
    {"publish", WRONG_VALUE, {pass_messages, .nranks = 2}},
    {"publish", WRONG_VALUE, {pass_messages, NETWORK, .nranks = 2}},
    {"try_receive", WRONG_VALUE, {pass_messages, PINNED, .nranks = 2}},
    {"is_handed_over", WRONG_VALUE, {pass_messages, NETWORK, .nranks = 2}},
    {"expose", "other data in its send buffer", {sum_registered_buffers, "NCCL_ALGO=Ring", 2, .threads = true}},
    {"try_lock", "calls differ", {contend_for_a_channel, UNORDERED, .nranks = 2}},
    {"unlock", "calls differ", {contend_for_a_channel, UNORDERED, .nranks = 2}},
    {"give_lock_back", "calls differ", {contend_for_a_channel, UNORDERED, .nranks = 2}},
    {"arrives_last", WRONG_VALUE, {chain_sums_in_a_group, .nranks = 2}},
    {"arrives_last", DONE_TOO_EARLY, {read_output_once_done, NETWORK, .nranks = 3}},
    {"grid_barrier", WRONG_VALUE, {chain_sums_in_a_group, .nranks = 2}},
    {"fail", "is missing from", {differ_in_count, .nranks = 2}},
    {"begin_job", WRONG_VALUE, {contend_for_the_proxy, UNORDERED " " NETWORK, .nranks = 2}},
    {"end_job", ENDED_TOO_EARLY, {send_without_handoffs, NETWORK, .nranks = 3}},
    {"count_letter", WRONG_VALUE, {put_around, PINNED, .nranks = 2}},
    {"take_lease", READ_WITHOUT_LEASE, {revoke_leases, .nranks = 1}},
    {0},
};

/* These functions need a barrier(), and not just a shared_barrier(). */
static const struct need barrier_needs[] = {
    {"set_up", "calls differ", {use_new_connections, .nranks = 2}},
    {"pass_barrier", WRONG_VALUE, {use_new_connections, .nranks = 2}},
    {"any", WRONG_VALUE, {pass_messages, .nranks = 2}},
    {0},
};

/* Under a sanitizer, only the first row runs. */
static const struct need *next_need(const struct need *need) {
    return need[1].function && !SANITIZED ? need + 1 : NULL;
}

static void the_scenarios_pass_with_every_fence(void **state) {
    for (const struct need *need = fence_needs; need; need = next_need(need))
        assert_passes_weakly(need->scenario);
    for (const struct need *need = barrier_needs; need; need = next_need(need))
        assert_passes_weakly(need->scenario);
}

static void assert_needed(const struct fence *fences, const struct need *needs) {
    for (const struct need *need = needs; need; need = next_need(need)) {
        int found = 0;
        for (const struct fence *fence = fences; fence->place; fence++) {
            if (strcmp(fence->function, need->function) == 0) {
                assert_needs_fence(need->scenario, *fence, need->symptom);
                found++;
            }
        }
        if (!found)
            fail_msg("%s has lost its fence", need->function);
    }
}

static void a_scenario_goes_wrong_without_each_fence(void **state) {
    const struct fence *fences = find_fences("acquire|release|release_posts|full_fence");
    for (const struct fence *fence = fences; fence->place; fence++) {
        const struct need *need = fence_needs;
        while (need->function && strcmp(need->function, fence->function) != 0)
            need++;
        if (!need->function)
            fail_msg("the fence at %s, in %s, has no scenario that needs it", fence->place, fence->function);
    }
    assert_needed(fences, fence_needs);
}

static void a_shared_barrier_does_not_pass_for_a_barrier(void **state) {
    assert_needed(find_fences("barrier"), barrier_needs);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_scenarios_pass_with_every_fence),
        TEST(the_kernels_other_paths_pass),
        TEST(a_scenario_goes_wrong_without_each_fence),
        TEST(a_shared_barrier_does_not_pass_for_a_barrier),
    };
    return RUN_TESTS(tests, argc, argv);
}
