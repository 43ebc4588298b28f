/* Peers read a graph's buffers, and VMM memory, in place on the simulated GPU, and give their mappings back. */
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/gpu.h"
#include "tests/support/vmm.h"

#include <glob.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* COUNT ints are large enough to be exported, and too many for a channel's slots. A buffer holds twice as many. */
enum { COUNT = 34000, PIECES = 3, PIECE_BYTES = 96 * 1024, MANY = 100, NOT_READY = 600, MOMENT = 30 * 1000 };

struct variant {
    const char *runtime, *minor;
    bool is_vmm, threads;
};

/* What a rank's captured calls use. */
struct scene {
    struct rank *self;
    struct vmm_buffer vmm;
    int *input, *output;
    size_t count;
    struct sim_counts before;
};

static char *run(struct variant variant, int nranks, void (*body)(struct rank *)) {
    use_simulator(variant.runtime);
    setenv("SIM_HIP_MINOR", variant.minor, 1);
    setenv("SIM_GPU_THREADS", "64", 1);
    setenv("NCCL_MAX_CTAS", "1", 0);
    setenv("NCCL_DEBUG", "INFO", 1);
    return run_on_gpus(nranks, body, .argument = &variant, .threads = variant.threads);
}

static void fill(int *ints, size_t count, int first) {
    int *values = malloc(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = first + (int)i;
    gpu_copy(ints, values, count * sizeof *values);
    free(values);
}

static void assert_filled(const int *ints, size_t count, int first, int step) {
    int *values = calloc(count, sizeof *values);
    gpu_copy(values, ints, count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        if (values[i] != first + step * (int)i)
            fail_msg("element %zu is %d", i, values[i]);
    free(values);
}

/* Opens all connections and makes room for programs, so that those are not counted later. The input does not start
 * where its allocation does. */
static struct scene prepare(struct rank *self) {
    const struct variant *variant = self->argument;
    struct scene scene = {self, {.piece_bytes = PIECE_BYTES, .pieces = PIECES}, .count = COUNT};
    void *graph = NULL;
    if (variant->is_vmm)
        map_vmm(&scene.vmm);
    scene.input = (int *)(variant->is_vmm ? scene.vmm.start : gpu_allocate((size_t)PIECES * PIECE_BYTES)) + 64;
    scene.output = gpu_allocate(sizeof(int[5][COUNT]));
    assert_ok(ncclGroupStart());
    assert_ok(ncclAllToAll(scene.input, scene.output, 1, ncclInt32, self->comm, gpu_stream));
    for (int peer = 0; peer < self->nranks; peer++) {
        assert_ok(ncclSend(scene.input, 1, ncclInt32, peer, self->comm, gpu_stream));
        assert_ok(ncclRecv(scene.output + 8 + peer, 1, ncclInt32, peer, self->comm, gpu_stream));
    }
    assert_ok(ncclGroupEnd() ?: await_gpu(self->comm));
    meet(self);
    hip(hipStreamBeginCapture, gpu_stream, 0);
    assert_ok(ncclAllToAll(scene.input, scene.output, 1, ncclInt32, self->comm, gpu_stream));
    hip(hipStreamEndCapture, gpu_stream, &graph);
    hip(hipGraphDestroy, graph);
    meet(self);
    scene.before = simulator(sim_count)();
    meet(self);
    return scene;
}

static long count_imports(const struct scene *scene) {
    return simulator(sim_count)().imports - scene->before.imports;
}

static void await_imports(const struct scene *scene, long count) {
    while (count_imports(scene) != count)
        usleep(1000);
}

static size_t count_vmm_descriptors(void) {
    glob_t found;
    size_t count = 0;
    assert_int_equal(glob("/proc/self/fd/*", 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char target[64] = "";
        count += readlink(found.gl_pathv[i], target, sizeof target - 1) > 0 && strstr(target, "sim-vmm");
    }
    globfree(&found);
    return count;
}

static int count_late(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* the harness keeps text for one thread at a time */
    pthread_mutex_lock(&lock);
    const int count = (int)count_occurrences(read_own_stderr(), "had not mapped it");
    pthread_mutex_unlock(&lock);
    return count;
}

static void *capture(const struct scene *scene, void (*record)(const struct scene *)) {
    void *graph = NULL;
    hip(hipStreamBeginCapture, gpu_stream, 0);
    record(scene);
    hip(hipStreamEndCapture, gpu_stream, &graph);
    return graph;
}

/* A capture waits only so long for a peer, so on a busy machine all ranks may have to repeat it. */
static void *capture_in_time(const struct scene *scene, void (*record)(const struct scene *)) {
    for (;; usleep(1000)) {
        const int late = count_late();
        void *graph = capture(scene, record);
        int was_late = count_late() > late;
        assert_ok(ncclAllReduce(&was_late, &was_late, 1, ncclInt32, ncclMax, scene->self->comm, NULL));
        if (!was_late)
            return graph;
        hip(hipGraphDestroy, graph);
    }
}

/* Rank 1 is the root. */
static void broadcast(const struct scene *scene) {
    assert_ok(ncclBroadcast(scene->input, scene->output, scene->count, ncclInt32, 1, scene->self->comm, gpu_stream));
}

/* Broadcasts new values, by a replay or, if the graph is null, by a call. */
static void check_broadcast(const struct scene *scene, void *graph, int first) {
    fill(scene->input, scene->count, first);
    if (graph)
        hip(hipGraphLaunch, graph, gpu_stream);
    else
        broadcast(scene);
    assert_filled(scene->output, scene->count, first, 1);
}

static void swap(const struct scene *scene, int *to, size_t count) {
    const struct rank *self = scene->self;
    assert_ok(ncclGroupStart());
    assert_ok(ncclSend(scene->input, count, ncclInt32, !self->rank, self->comm, gpu_stream));
    assert_ok(ncclRecv(to, count, ncclInt32, !self->rank, self->comm, gpu_stream));
    assert_ok(ncclGroupEnd());
}

static void make_three_calls(const struct scene *scene) {
    broadcast(scene); /* from the first two pieces */
    swap(scene, scene->output + COUNT, (size_t)2 * COUNT);
    assert_ok(
        ncclAllToAll(scene->input, scene->output + (size_t)3 * COUNT, COUNT, ncclInt32, scene->self->comm, gpu_stream));
}

static void replay_three_calls(struct rank *self) {
    const struct variant *variant = self->argument;
    const struct scene scene = prepare(self);
    const long of_rank_0 = variant->is_vmm ? PIECES : 1, of_rank_1 = variant->is_vmm ? 2 + PIECES : 1;
    const long imports = variant->threads ? variant->is_vmm * (of_rank_0 + of_rank_1)
                         : self->rank     ? of_rank_0
                                          : of_rank_1;
    const int ranks_here = 1 + variant->threads;
    void *graph = capture_in_time(&scene, make_three_calls);
    meet(self);
    await_imports(&scene, imports);
    for (int turn = 0; turn < 2; turn++) {
        fill(scene.input, (size_t)2 * COUNT, turn + 7 * self->rank);
        hip(hipGraphLaunch, graph, gpu_stream);
        assert_filled(scene.output, COUNT, turn + 7, 1);
        assert_filled(scene.output + COUNT, (size_t)2 * COUNT, turn + 7 * !self->rank, 1);
        assert_filled(scene.output + (size_t)(3 + !self->rank) * COUNT, COUNT,
                      turn + 7 * !self->rank + self->rank * COUNT, 1);
    }
    meet(self);
    hip(hipGraphDestroy, graph);
    while (simulator(sim_count)().held != scene.before.held + (imports ? ranks_here : 0)) /* the leases' memory stays */
        usleep(1000);
    meet(self);
    if (variant->is_vmm)
        unmap_vmm(&scene.vmm);
    meet(self);
    while (count_vmm_descriptors())
        usleep(1000);
}

static void a_graphs_buffers_are_mapped_until_it_is_destroyed(void **state) {
    static const struct variant variants[] = {{"hip6", "2", false, false}, {"hip6", "2", true, false},
                                              {"hip7", "1", true, true},   {"hip7", "12", true, false},
                                              {"hip7", "14", true, false}, {"hip7", "14", false, true},
                                              {"cuda", "0", true, false},  {"cuda", "0", false, false}};
    for (size_t i = 0; i < sizeof variants / sizeof *variants; i++)
        if (!SANITIZED || strcmp(variants[i].runtime, "cuda") != 0)
            assert_lacks(run(variants[i], 2, replay_three_calls), "WARN");
}

static void sum_in_place(const struct scene *scene) {
    assert_ok(sum_on(gpu_stream, scene->self->comm, scene->input, scene->count));
}

/* A rank exports the pieces from the first share that it sends to the last. Shares begin and end inside pieces. */
static void replay_a_sum(struct rank *self) {
    static const long exported[] = {4, 5, 3};
    struct scene scene = prepare(self);
    struct vmm_buffer large = {.piece_bytes = (size_t)256 * 1024, .pieces = 5};
    map_vmm(&large);
    scene.input = large.start;
    scene.count = 270000;
    void *graph = capture_in_time(&scene, sum_in_place);
    meet(self);
    await_imports(&scene, exported[(self->rank + 1) % 3] + exported[(self->rank + 2) % 3]);
    fill(scene.input, scene.count, self->rank);
    hip(hipGraphLaunch, graph, gpu_stream);
    assert_filled(scene.input, scene.count, 3, 3);
    meet(self);
    hip(hipGraphDestroy, graph);
}

static void an_all_reduce_maps_each_allocation_once(void **state) {
    setenv("NCCL_ALGO", "allreduce:TwoShot", 1);
    run((struct variant){"hip7", "0", .is_vmm = true}, 3, replay_a_sum);
}

static void reuse_an_address(struct rank *self) {
    struct scene scene = prepare(self);
    void *old = capture_in_time(&scene, broadcast);
    check_broadcast(&scene, old, 1);
    unmap_vmm(&scene.vmm);
    map_vmm(&scene.vmm);
    check_broadcast(&scene, NULL, 2);
    void *graph = capture_in_time(&scene, broadcast);
    check_broadcast(&scene, graph, 3);
    hip(hipGraphDestroy, old);
    await_imports(&scene, self->rank ? 0 : 2);
    meet(self);
    check_broadcast(&scene, graph, 4);
    hip(hipGraphDestroy, graph);
}

static void a_graphs_export_serves_nothing_else(void **state) {
    run((struct variant){"hip7", "0", .is_vmm = true}, 2, reuse_an_address);
}

/* The root's data would fit the slots, so its kernel waits only because rank 0 is to read the data in place. The root
 * lets go of the buffer in that state, and rank 0 would fault if it had unmapped it by the time that it comes. */
static void let_go_in_flight(const struct scene *scene, void *graph, void *registration) {
    struct rank *self = scene->self;
    if (self->rank) {
        fill(scene->input, COUNT, 5);
        if (graph)
            hip(hipGraphLaunch, graph, gpu_stream);
        else
            broadcast(scene);
        usleep(MOMENT);
        assert_int_equal(try_hip(hipStreamQuery, gpu_stream), NOT_READY);
        if (graph)
            simulator(sim_release_user_objects)(graph);
        else
            assert_ok(ncclCommDeregister(self->comm, registration));
        usleep(MOMENT);
    }
    meet(self);
    if (!self->rank)
        check_broadcast(scene, graph, 5);
    await_imports(scene, 0);
    meet(self);
}

static void replay_after_the_end(struct rank *self) {
    const struct scene scene = prepare(self);
    void *graph = capture_in_time(&scene, broadcast);
    let_go_in_flight(&scene, graph, NULL);
    check_broadcast(&scene, graph, 6);
    hip(hipGraphDestroy, graph);
}

static void a_replay_that_outlives_its_graph_keeps_its_mapping_or_copies(void **state) {
    setenv("NCCL_MAX_CTAS", "2", 1);
    run((struct variant){"hip7", "0", .is_vmm = true}, 2, replay_after_the_end);
}

static void register_vmm(struct rank *self) {
    const struct scene scene = prepare(self);
    void *registration;
    assert_ok(ncclCommRegister(self->comm, scene.input, sizeof(int[2][COUNT]), &registration));
    void *graph = capture_in_time(&scene, broadcast); /* so that the answer has come */
    hip(hipGraphDestroy, graph);
    await_imports(&scene, self->rank ? 0 : PIECES);
    meet(self);
    let_go_in_flight(&scene, NULL, registration);
}

static void registered_vmm_memory_is_read_in_place(void **state) {
    setenv("NCCL_MAX_CTAS", "2", 1);
    run((struct variant){"hip6", "2", .is_vmm = true}, 2, register_vmm);
}

static void deregister_under_a_graph(struct rank *self) {
    const struct scene scene = prepare(self);
    void *registration;
    assert_ok(ncclCommRegister(self->comm, scene.input, sizeof(int[COUNT]), &registration));
    void *graph = capture_in_time(&scene, broadcast);
    assert_ok(ncclCommDeregister(self->comm, registration));
    meet(self);
    usleep(MOMENT);
    assert_int_equal(count_imports(&scene), !self->rank);
    check_broadcast(&scene, graph, 1);
    hip(hipGraphDestroy, graph);
    await_imports(&scene, 0);
    meet(self);
}

static void a_deregistered_buffer_is_unmapped_when_its_graph_ends(void **state) {
    setenv("NCCL_GRAPH_REGISTER", "0", 1);
    run((struct variant){"hip6", "2", .is_vmm = false}, 2, deregister_under_a_graph);
}

static void assert_copied(const struct scene *scene, void (*record)(const struct scene *)) {
    void *graph = capture(scene, record);
    meet(scene->self);
    assert_int_equal(count_imports(scene), 0);
    meet(scene->self);
    hip(hipGraphDestroy, graph);
}

static void expect_no_export(struct rank *self) {
    const struct scene scene = prepare(self);
    assert_copied(&scene, broadcast);
}

static void swap_count(const struct scene *scene) {
    swap(scene, scene->output, scene->count);
}

/* Its buffers overlap, so the library sends a copy of the input. */
static void exchange_overlapping(const struct scene *scene) {
    const size_t counts[] = {COUNT, COUNT}, from[] = {0, COUNT}, to[] = {COUNT + 4, 4};
    assert_ok(ncclAllToAllv(scene->output, counts, from, scene->output, counts, to, ncclInt32, scene->self->comm,
                            gpu_stream));
}

static void make_unsuitable_calls(struct rank *self) {
    struct scene scene = prepare(self);
    assert_copied(&scene, swap_count); /* which the slots of two channels hold */
    assert_copied(&scene, exchange_overlapping);
    scene.count = COUNT / 2;
    assert_copied(&scene, broadcast);
}

static void only_large_calls_are_exported_and_only_if_that_is_allowed_and_can_end(void **state) {
    setenv("NCCL_MAX_CTAS", "2", 1);
    run((struct variant){"hip7", "0", .is_vmm = false}, 2, make_unsuitable_calls);
    run((struct variant){"hip6", "1", .is_vmm = false}, 2, expect_no_export);
    setenv("NCCL_GRAPH_REGISTER", "0", 1);
    run((struct variant){"hip7", "0", .is_vmm = false}, 2, expect_no_export);
}

static void sleep_and_wake(struct rank *self) {
    struct scene scene = prepare(self);
    scene.vmm.is_private = true;
    void *graph = NULL;
    for (int turn = 0; turn < 2; turn++) {
        unmap_vmm(&scene.vmm);
        map_vmm(&scene.vmm);
        meet(self);
        graph = graph ? graph : capture(&scene, broadcast);
        meet(self);
        check_broadcast(&scene, graph, turn);
    }
    hip(hipGraphDestroy, graph);
}

static void memory_that_is_not_shareable_is_copied_and_may_be_replaced(void **state) {
    const char *log = run((struct variant){"hip7", "0", .is_vmm = true, .threads = true}, 2, sleep_and_wake);
    assert_contains(log, "is copied: hipMemExportToShareableHandle failed");
    assert_lacks(log, "WARN");
}

static void replace_what_a_peer_has_mapped(struct rank *self) {
    struct scene scene = prepare(self);
    void *graph = capture_in_time(&scene, broadcast);
    check_broadcast(&scene, graph, 1);
    meet(self);
    unmap_vmm(&scene.vmm);
    map_vmm(&scene.vmm);
    fill(scene.input, scene.count, 2);
    hip(hipGraphLaunch, graph, gpu_stream);
    assert_error(await_gpu(self->comm), ncclInvalidUsage, "NCCL_GRAPH_REGISTER=0");
    hip(hipGraphDestroy, graph);
}

static void a_peer_that_would_read_replaced_memory_fails(void **state) {
    run((struct variant){"hip7", "0", .is_vmm = true}, 2, replace_what_a_peer_has_mapped);
}

/* Each call fails on the side that makes it, for the second of two allocations if it is made for each. */
static void fail_each_vmm_call(struct rank *self) {
    static const struct {
        const char *name;
        int rank, skipped;
    } faults[] = {{"hipMemRetainAllocationHandle", 1, 2},
                  {"hipMemExportToShareableHandle", 1, 2},
                  {"hipMemAddressReserve", 0, 0},
                  {"hipMemImportFromShareableHandle", 0, 1},
                  {"hipMemMap", 0, 1},
                  {"hipMemSetAccess", 0, 1}};
    const struct scene scene = prepare(self);
    for (int i = 0; i < (int)(sizeof faults / sizeof *faults); i++) {
        const char *reason = format_text("is copied: %s failed", faults[i].name);
        for (int is_named = false; !is_named;) { /* the answer may come too late to be logged */
            simulator(sim_fail)(faults[i].name, self->rank == faults[i].rank ? faults[i].skipped : -1);
            meet(self);
            void *graph = capture(&scene, broadcast);
            check_broadcast(&scene, graph, i);
            hip(hipGraphDestroy, graph);
            is_named = strstr(read_own_stderr(), reason) != NULL;
            assert_ok(ncclBcast(&is_named, 1, ncclInt32, 1, self->comm, NULL));
        }
    }
    while ((!self->rank && simulator(sim_count)().held != scene.before.held) || count_vmm_descriptors() != PIECES)
        usleep(1000);
    meet(self);
}

static void a_failed_vmm_call_means_a_copy_and_leaks_nothing(void **state) {
    assert_lacks(run((struct variant){"hip7", "12", .is_vmm = true}, 2, fail_each_vmm_call), "WARN");
}

static void check_a_replay(struct rank *self) {
    const struct scene scene = prepare(self);
    void *graph = capture(&scene, broadcast);
    check_broadcast(&scene, graph, 1);
    while (self->rank && !strstr(read_own_stderr(), "is copied: its descriptor cannot pass"))
        usleep(1000);
    meet(self);
    hip(hipGraphDestroy, graph);
}

static void vmm_memory_is_copied_if_there_is_no_unix_socket(void **state) {
    setenv("NCCL_SHM_DISABLE", "1", 1);
    assert_lacks(run((struct variant){"hip7", "0", .is_vmm = true}, 2, check_a_replay), "WARN");
}

/* Only rank 0 captures these, and nothing replays them. */
static void send_to_both(const struct scene *scene) {
    assert_ok(ncclGroupStart());
    for (int peer = 1; peer <= 2 && !scene->self->rank; peer++)
        assert_ok(ncclSend(scene->input, COUNT, ncclInt32, peer, scene->self->comm, gpu_stream));
    assert_ok(ncclGroupEnd());
}

static void send_many_buffers(const struct scene *scene) {
    for (int i = 0; i < MANY; i++) {
        struct vmm_buffer buffer = {.piece_bytes = (size_t)2 * PIECE_BYTES, .pieces = 1};
        map_vmm(&buffer);
        assert_ok(ncclSend(buffer.start, COUNT, ncclInt32, 1, scene->self->comm, gpu_stream));
    }
}

static atomic_int gate;

/* Has rank 1's IPC thread close a mapping, which waits for its device, and so for the gate. */
static void block_rank_1(const struct scene *scene) {
    void *graph = capture_in_time(scene, send_to_both);
    gate = scene->self->rank != 1;
    simulator(sim_add_gate)(gpu_stream, &gate);
    meet(scene->self);
    hip(hipGraphDestroy, graph);
}

static void open_gate(void) {
    gate = 1;
    hip(hipStreamSynchronize, gpu_stream);
}

static void capture_with_a_stuck_peer(struct rank *self) {
    const struct scene scene = prepare(self);
    block_rank_1(&scene);
    const double start = seconds_now();
    if (!self->rank)
        hip(hipGraphDestroy, capture(&scene, send_many_buffers));
    assert_true(self->rank || (seconds_now() - start < 15 && count_late() >= MANY));
    meet(self);
    open_gate();
    hip(hipGraphDestroy, capture_in_time(&scene, send_to_both));
    meet(self);
}

static void a_stuck_peer_is_awaited_once_and_asked_again_when_it_is_back(void **state) {
    assert_lacks(run((struct variant){"hip7", "0", .is_vmm = false}, 3, capture_with_a_stuck_peer), "WARN");
}

static size_t count_mapped(void) {
    return count_occurrences(read_own_stderr(), "buffer of rank 0 in place");
}

/* Rank 1 cannot answer until rank 2 has been asked. */
static void answer_in_reverse(struct rank *self) {
    const struct scene scene = prepare(self);
    for (int was_late = true; was_late;) {
        block_rank_1(&scene);
        const size_t mapped = count_mapped();
        const int late = count_late();
        meet(self);
        hip(hipGraphDestroy, capture(&scene, send_to_both));
        while (self->rank == 2 && count_mapped() == mapped)
            usleep(1000);
        if (self->rank)
            assert_ok(self->rank == 2 ? ncclSend(&was_late, 1, ncclInt32, 1, self->comm, NULL)
                                      : ncclRecv(&was_late, 1, ncclInt32, 2, self->comm, NULL));
        open_gate();
        was_late = count_late() > late;
        assert_ok(ncclBcast(&was_late, 1, ncclInt32, 0, self->comm, NULL));
    }
}

static void all_peers_are_asked_before_any_is_awaited(void **state) {
    run((struct variant){"hip7", "0", .is_vmm = false}, 3, answer_in_reverse);
}

static void destroy_under_a_graph(struct rank *self) {
    const long held = simulator(sim_count)().held + 1 + 2L * PIECES + 1; /* the buffers */
    const struct scene scene = prepare(self);
    void *graph = capture_in_time(&scene, make_three_calls);
    meet(self);
    assert_ok(ncclCommDestroy(self->comm));
    self->comm = NULL;
    while (simulator(sim_count)().held != held || count_vmm_descriptors() != PIECES)
        usleep(1000);
    assert_int_equal(simulator(sim_count)().early_frees, 0);
    hip(hipGraphDestroy, graph);
}

static void the_communicators_end_unmaps_a_live_graphs_buffers(void **state) {
    run((struct variant){"hip7", "0", .is_vmm = true}, 2, destroy_under_a_graph);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_graphs_buffers_are_mapped_until_it_is_destroyed),
        TEST(an_all_reduce_maps_each_allocation_once),
        TEST(a_graphs_export_serves_nothing_else),
        TEST(a_replay_that_outlives_its_graph_keeps_its_mapping_or_copies),
        TEST(registered_vmm_memory_is_read_in_place),
        TEST(a_deregistered_buffer_is_unmapped_when_its_graph_ends),
        TEST(only_large_calls_are_exported_and_only_if_that_is_allowed_and_can_end),
        TEST(memory_that_is_not_shareable_is_copied_and_may_be_replaced),
        TEST(a_peer_that_would_read_replaced_memory_fails),
        TEST(a_failed_vmm_call_means_a_copy_and_leaks_nothing),
        TEST(vmm_memory_is_copied_if_there_is_no_unix_socket),
        TEST(a_stuck_peer_is_awaited_once_and_asked_again_when_it_is_back),
        TEST(all_peers_are_asked_before_any_is_awaited),
        TEST(the_communicators_end_unmaps_a_live_graphs_buffers),
    };
    return RUN_TESTS(tests, argc, argv);
}
