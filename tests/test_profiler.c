/* Profiler plugins: how they are found, and the events that they get on host and GPU buffers. */
#include "core/comm/comm.h"
#include "core/gpu/gpu.h"
#include "tests/fixtures/profiler.h"
#include "tests/support/command.h"
#include "tests/support/gpu.h"
#include "tests/support/trial.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum { WANTS_COLL = 2, COUNT = 10, LARGE = 300000 };

static struct notebook *notebook;
static const char *plugin_path;

/* The test's own reference keeps the notebook after the library has unloaded the plugin. */
static void open_notebook(void) {
    void *library = dlopen(plugin_path, RTLD_NOW);
    assert_non_null(library);
    notebook = dlsym(library, "notebook");
}

static void use_profiler(int version) {
    plugin_path = built_path(format_text("tests/libnccl-profiler-v%d.so", version));
    setenv("NCCL_PROFILER_PLUGIN", plugin_path, 1);
    open_notebook();
}

/* Returns what the plugin has noted since the last time. */
static char *take_notes(void) {
    pthread_mutex_lock(&notebook->lock);
    char *text = format_text("%s", notebook->text);
    notebook->text[notebook->length = 0] = '\0';
    pthread_mutex_unlock(&notebook->lock);
    return text;
}

static int read_count(const int *count) {
    pthread_mutex_lock(&notebook->lock);
    const int value = *count;
    pthread_mutex_unlock(&notebook->lock);
    return value;
}

static void await_count(const int *count, int wanted) {
    while (read_count(count) < wanted)
        usleep(1000);
}

static void destroy(struct rank *self) {
    assert_ok(ncclCommDestroy(self->comm));
    self->comm = NULL;
}

static void assert_run_is_within(int index, double tick, double earliest, double latest) {
    const struct run *run = &notebook->runs[index];
    assert_true(earliest - 1e-6 <= (double)run->start * tick && run->start < run->end &&
                (double)run->end * tick <= latest + 1e-6);
}

static void sum(struct rank *self) {
    int ints[COUNT] = {0};
    assert_ok(sum_on(NULL, self->comm, ints, COUNT));
}

/* ---- Host buffers ---- */

static void sum_and_compare(struct rank *self) {
    const int version = *(const int *)self->argument;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = "tensor";
    assert_ok(ncclCommInitRankConfig(&self->comm, self->nranks, self->id, self->rank, &config));
    assert_string_equal(take_notes(), format_text("init v%d tensor, rank %d of 4 on 2\n", version, self->rank));
    ncclUniqueId first = {0};
    memcpy(&first, &notebook->comm_id, sizeof notebook->comm_id);
    first = share_id(self, 0, first);
    assert_true(notebook->comm_id && memcmp(&first, &notebook->comm_id, sizeof notebook->comm_id) == 0);
    const double start = seconds_now();
    sum(self);
    assert_run_is_within(0, 1e-9, start, seconds_now());
    destroy(self);
    assert_string_equal(take_notes(), version == 4
                                          ? "1<0 Group\n"
                                            "2<1 Coll AllReduce #0 10 ncclInt32 root 0 in place, Ring HOST x1\n"
                                            "stop 2\nstop 1\n"
                                            "3<2 KernelCh 0\nstate 22 of 3\nstop 3\n"
                                            "finalize with 0 open\n"
                                          : "1<0 GroupApi depth 1\nstate 23 of 1\n"
                                            "2<1 CollApi AllReduce 10 ncclInt32 root 0\nstop 2\n"
                                            "state 24 of 1\n"
                                            "3<0 Group\n"
                                            "4<2 Coll AllReduce #0 10 ncclInt32 root 0 in place, Ring HOST x1 in 3\n"
                                            "stop 4\nstop 3\n"
                                            "5<4 KernelCh 0\nstate 22 of 5\nstop 5\n"
                                            "stop 1\n"
                                            "finalize with 0 open\n");
}

static void each_version_gets_a_calls_events_in_its_own_form(void **state) {
    setenv("NCCL_ALGO", "Ring", 1);
    for (int version = 4; version <= 7; version++) {
        use_profiler(version);
        run_ranks(4, sum_and_compare, .argument = &version, .before = enter_node_of_two, .joins_by_itself = true);
    }
}

static void make_a_group(struct rank *self) {
    int ints[COUNT] = {0}, received[COUNT], copy[COUNT];
    const int peer = !self->rank;
    take_notes();
    assert_ok(ncclGroupStart());
    assert_ok(ncclBroadcast(ints, copy, COUNT, ncclInt32, 1, self->comm, NULL));
    assert_string_equal(take_notes(), "1<0 GroupApi depth 2\nstate 23 of 1\n"
                                      "2<1 CollApi Broadcast 10 ncclInt32 root 1\nstop 2\n");
    assert_ok(ncclSend(ints, 3, ncclFloat64, peer, self->comm, NULL));
    assert_ok(ncclRecv(received, 3, ncclFloat64, peer, self->comm, NULL));
    assert_string_equal(take_notes(), "3<1 P2pApi Send 3 ncclFloat64\nstop 3\n4<1 P2pApi Recv 3 ncclFloat64\nstop 4\n");
    assert_ok(ncclGroupEnd());
    const char *notes = take_notes();
    assert_contains(notes,
                    format_text("state 24 of 1\n5<0 Group\n6<2 Coll Broadcast #0 40 ncclInt8 root 1, Direct HOST x1 "
                                "in 5\n7<3 P2p Send 24 ncclInt8 peer %d x1 in 5\n"
                                "8<4 P2p Recv 24 ncclInt8 peer %d x1 in 5\nstop 6\nstop 7\nstop 8\nstop 5\n",
                                peer, peer));
    for (int task = 6; task <= 8; task++)
        assert_contains(notes, format_text("<%d KernelCh 0\n", task));
    assert_int_equal(count_occurrences(notes, "state 22"), 3);
    assert_string_equal(strrchr(notes, 's'), "stop 1\n");

    assert_ok(ncclGroupStart());
    assert_ok(ncclSend(ints, 1, ncclInt8, self->rank, self->comm, NULL));
    assert_ok(ncclRecv(received, 1, ncclInt8, self->rank, self->comm, NULL));
    assert_ok(ncclGroupEnd());
    notes = take_notes();
    assert_contains(notes, format_text("P2p Recv 1 ncclInt8 peer %d x0", self->rank));
    assert_int_equal(count_occurrences(notes, "KernelCh"), 1);

    const size_t counts[] = {2, 2}, offsets[] = {0, 2};
    assert_ok(ncclAllToAllv(ints, counts, offsets, received, counts, offsets, ncclInt32, self->comm, NULL));
    assert_contains(take_notes(), "Coll AlltoAllv #0 16 ncclInt8");
    assert_int_equal(notebook->open_events, 0);
}

static void a_group_reports_each_call_as_it_is_made_and_as_it_runs(void **state) {
    use_profiler(6);
    run_ranks(2, make_a_group);
}

static void tag_a_sum(struct rank *self) {
    int ints[COUNT] = {0};
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.userProfilerTag = 77;
    assert_ok(ncclAllReduceConfig(ints, ints, COUNT, ncclInt32, ncclSum, self->comm, NULL, &config));
    const char *notes = take_notes();
    assert_contains(notes, "root 0 tag 77\n");
    assert_contains(notes, " in 3 tag 77\n");
}

static void a_calls_tag_reaches_version_7(void **state) {
    use_profiler(7);
    run_ranks(2, tag_a_sum);
}

static void make_groups_that_do_not_run(struct rank *self) {
    ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER;
    assert_ok(ncclGroupStart());
    sum(self);
    assert_ok(ncclGroupSimulateEnd(&simulation));
    assert_ok(ncclGroupStart());
    sum(self);
    assert_error(sum_on(NULL, self->comm, NULL, 1), ncclInvalidArgument, "is null");
    assert_error(ncclGroupEnd(), ncclInvalidArgument, "is null");
    assert_lacks(take_notes(), " Coll ");
    assert_int_equal(notebook->events, 4);
    assert_int_equal(notebook->open_events, 0);
}

static void a_group_that_does_not_run_has_only_the_apis_events(void **state) {
    use_profiler(5);
    run_ranks(1, make_groups_that_do_not_run);
}

/* Rank 0's first call cannot end before rank 1 has been told to begin. */
static void queue_two_sums(struct rank *self) {
    int ints[2][COUNT] = {0};
    tuttiRequest_t requests[2];
    if (self->rank)
        meet(self);
    for (int i = 0; i < 2; i++) {
        assert_ok(ncclGroupStart());
        assert_ok(sum_on(NULL, self->comm, ints[i], COUNT));
        assert_ok(tuttiGroupEndQueued(&requests[i], NULL, NULL));
    }
    await_count(&notebook->begun_runs, 1);
    const double released = seconds_now();
    if (!self->rank) {
        assert_int_equal(read_count(&notebook->open_events), 1);
        meet(self);
    }
    for (int i = 0; i < 2; i++)
        assert_ok(tuttiRequestWait(requests[i]));
    assert_true(self->rank || (double)notebook->runs[0].end * 1e-9 > released);
    assert_run_is_within(1, 1e-9, (double)notebook->runs[0].end * 1e-9, seconds_now());
    assert_contains(take_notes(), "Coll AllReduce #1");
    assert_int_equal(notebook->open_events, 0);
}

static void a_queued_call_is_timed_from_its_turn_to_its_end(void **state) {
    use_profiler(7);
    run_ranks(2, queue_two_sums);
}

static void change_the_mask(struct rank *self) {
    ncclComm_t child;
    take_notes();
    sum(self);
    assert_string_equal(take_notes(), "");
    *notebook->mask = WANTS_COLL;
    sum(self);
    const char *notes = take_notes();
    assert_contains(notes, "2<1 CollApi");
    assert_contains(notes, "4<2 Coll AllReduce #1");
    assert_lacks(notes, "KernelCh");
    assert_ok(ncclCommSplit(self->comm, 0, 0, &child, NULL));
    assert_contains(take_notes(), "init v5");
    assert_ok(sum_on(NULL, child, (int[1]){0}, 1));
    assert_contains(take_notes(), "Coll AllReduce #0");
    assert_ok(ncclCommDestroy(child));
}

static void the_mask_is_the_processs_and_may_change_at_any_time(void **state) {
    use_profiler(5);
    setenv("NCCL_NOTEBOOK_MASK", "0", 1);
    run_ranks(2, change_the_mask);
}

static void join_without_blocking(struct rank *self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclCommInitRankConfig(&self->comm, self->nranks, self->id, self->rank, &config);
    assert_ok(await_change(self->comm, ncclInProgress));
    int ints[COUNT] = {0};
    sum_on(NULL, self->comm, ints, COUNT);
    assert_ok(await_change(self->comm, ncclInProgress));
    await_count(&notebook->ended_runs, 1);
    assert_contains(take_notes(), format_text("init v7 unnamed, rank %d of 2 on 1\n1<0 GroupApi", self->rank));
    assert_true(pthread_equal(notebook->starter, pthread_self()));
}

static void init_runs_on_the_programs_thread_without_blocking_too(void **state) {
    use_profiler(7);
    run_ranks(2, join_without_blocking, .joins_by_itself = true);
}

static void sum_with_a_dead_rank(struct rank *self) {
    int *ints = on_gpu ? gpu_ints(LARGE, 0) : (int[LARGE]){0};
    assert_ok(sum_on(gpu_stream, self->comm, ints, LARGE));
    assert_ok(on_gpu ? await_gpu(self->comm) : ncclSuccess);
    await_count(&notebook->ended_runs, 1);
    take_notes();
    meet(self);
    if (self->rank) {
        meet(self);
        die(self);
    }
    if (on_gpu) {
        assert_ok(sum_on(gpu_stream, self->comm, ints, LARGE));
        await_count(&notebook->begun_runs, 2);
    }
    meet(self);
    assert_int_equal(on_gpu ? await_gpu(self->comm) : sum_on(NULL, self->comm, ints, LARGE), ncclRemoteError);
    assert_ok(ncclCommAbort(self->comm));
    self->comm = NULL;
    const char *notes = take_notes();
    assert_contains(notes, "KernelCh");
    assert_lacks(notes, "state 22");
    assert_contains(notes, "finalize with 0 open\n");
}

static void a_call_that_fails_is_stopped_and_given_no_time(void **state) {
    use_profiler(7);
    run_ranks(2, sum_with_a_dead_rank);
    use_simulator("hip7");
    run_on_gpus(2, sum_with_a_dead_rank);
}

static void run_some_trials(struct rank *self) {
    run_random_trials(self->comm, 20, 100000);
    destroy(self);
    assert_true(notebook->begun_runs > 0);
    assert_int_equal(count_occurrences(notebook->text, "state 22"), count_occurrences(notebook->text, " x1"));
    assert_contains(notebook->text, "finalize with 0 open\n");
}

static void profiled_collectives_are_right_and_each_gets_its_time(void **state) {
    use_profiler(7);
    on_both_transports(3, run_some_trials, NULL);
    use_simulator("hip7");
    run_on_gpus(2, run_some_trials);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    run_on_gpus(2, run_some_trials);
}

/* ---- GPU buffers ---- */

/* The launch waits behind a gate, so a time that was taken on the host would be too early. */
static void sum_behind_a_gate(struct rank *self) {
    int *ints = gpu_ints(LARGE, 1);
    atomic_int gate = 0;
    assert_ok(sum_on(gpu_stream, self->comm, ints, COUNT));
    await_count(&notebook->ended_runs, 1);
    assert_contains(take_notes(), "1<0 GroupApi depth 1\nstate 23 of 1\n"
                                  "2<1 CollApi AllReduce 10 ncclInt32 root 0 stream\nstop 2\nstate 24 of 1\n"
                                  "3<0 Group\n4<2 Coll AllReduce #0 10 ncclInt32 root 0 in place, Direct LL x1 in 3\n"
                                  "stop 4\nstop 3\n5<1 KernelLaunch stream\n");
    simulator(sim_add_gate)(gpu_stream, &gate);
    assert_ok(sum_on(gpu_stream, self->comm, ints + COUNT, LARGE - COUNT));
    assert_contains(take_notes(), " SIMPLE x1 in 9\nstop 10\nstop 9\n11<7 KernelLaunch stream\nstop 11\nstop 7\n");
    const double opened = seconds_now();
    gate = 1;
    destroy(self);
    assert_run_is_within(1, *(const double *)self->argument, opened, seconds_now());
    assert_string_equal(take_notes(), "12<10 KernelCh 0\nstate 22 of 12\nstop 12\nfinalize with 0 open\n");
    assert_gpu_ints(ints, LARGE, 2);
}

static void a_gpu_call_is_timed_by_the_gpus_clock(void **state) {
    use_profiler(7);
    use_simulator("hip6");
    run_on_gpus(2, sum_behind_a_gate, .argument = &(double){1e-8});
    if (SANITIZED) /* such a build has no kernels for NVIDIA */
        return;
    use_simulator("cuda");
    run_on_gpus(2, sum_behind_a_gate, .argument = &(double){1e-9});
}

static void replay_twice_and_sum(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1);
    void *graph = capture_sums(gpu_stream, self->comm, ints, COUNT, 1);
    assert_contains(take_notes(), "1<0 GroupApi depth 1 captured\nstate 23 of 1\n"
                                  "2<1 CollApi AllReduce 10 ncclInt32 root 0 stream captured\nstop 2\nstate 24 of 1\n"
                                  "3<1 KernelLaunch stream\nstop 3\nstop 1\n");
    assert_int_equal(read_count(&notebook->events), 3);
    atomic_int gate = 0;
    simulator(sim_add_gate)(gpu_stream, &gate);
    for (int replay = 0; replay < 2; replay++)
        hip(hipGraphLaunch, graph, gpu_stream);
    assert_ok(sum_on(gpu_stream, self->comm, ints, COUNT));
    gate = 1;
    assert_gpu_ints(ints, COUNT, 8);
    await_count(&notebook->ended_runs, 3);
    const char *notes = take_notes();
    for (int call = 0; call < 3; call++) {
        const int group = 7 + 3 * call;
        assert_contains(notes,
                        format_text("%d<%d Coll AllReduce #%d 10 ncclInt32 root 0 in place, Direct LL x1 in %d\n",
                                    group + 1, call < 2 ? 2 : 5, call, group));
        assert_contains(notes, format_text("%d<%d KernelCh 0\nstate 22", group + 2, group + 1));
        assert_run_is_within(call, 1e-8, call ? (double)notebook->runs[call - 1].end * 1e-8 : 0, seconds_now());
    }
    assert_ok(ncclCommSuspend(self->comm, NCCL_SUSPEND_MEM));
    assert_ok(ncclCommResume(self->comm));
    hip(hipGraphLaunch, graph, gpu_stream);
    destroy(self);
    hip(hipGraphDestroy, graph);
    assert_run_is_within(3, 1e-8, (double)notebook->runs[2].end * 1e-8, seconds_now());
}

static void each_replay_is_reported_in_the_streams_order_and_after_a_suspension(void **state) {
    use_profiler(6);
    use_simulator("hip7");
    run_on_gpus(2, replay_twice_and_sum);
}

/* The count of stamps is moved on by a lap for the third replay, which so overwrites the first one's end and the second
 * one's start. */
static void replay_while_the_plugin_is_stuck(struct rank *self) {
    const uint64_t earlier_stamps[] = {0, 2, TUTTI_GPU_STAMPS + 1, 4};
    int *ints = gpu_ints(COUNT, 1);
    void *graph = capture_sums(gpu_stream, self->comm, ints, COUNT, 1);
    const struct tutti_gpu *gpu = (const struct tutti_gpu *)self->comm->gpu;
    uint64_t *count = simulator(sim_bus_address)(gpu->stamps->count->pointer);
    pthread_mutex_lock(&notebook->lock);
    for (size_t replay = 0; replay < TUTTI_LENGTH(earlier_stamps); replay++) {
        *count = earlier_stamps[replay];
        hip(hipGraphLaunch, graph, gpu_stream);
        hip(hipStreamSynchronize, gpu_stream);
    }
    pthread_mutex_unlock(&notebook->lock);
    hip(hipGraphDestroy, graph);
    destroy(self);
    assert_contains(notebook->text, "finalize with 0 open\n");
    assert_int_equal(notebook->begun_runs, 2);
    assert_true(!notebook->runs[0].end && notebook->runs[1].end);
}

static void a_plugin_that_falls_behind_misses_replays_and_gets_no_false_time(void **state) {
    use_profiler(4);
    use_simulator("hip7");
    assert_contains(run_on_gpus(2, replay_while_the_plugin_is_stuck), "has fallen more than 2048 launches behind");
}

static void sum_without_stamps(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1);
    assert_ok(sum_on(gpu_stream, self->comm, ints, COUNT));
    assert_gpu_ints(ints, COUNT, 2);
    assert_int_equal(simulator(sim_count)().launches, 1);
    assert_contains(take_notes(), "Coll AllReduce #0");
}

static void a_plugin_that_wants_no_times_costs_no_launches(void **state) {
    use_profiler(7);
    use_simulator("hip7");
    setenv("NCCL_NOTEBOOK_MASK", format_text("%d", WANTS_COLL), 1);
    run_on_gpus(2, sum_without_stamps);
}

static int devices_in_init;

static void note_device(void) {
    int device = 0;
    hip(hipGetDevice, &device);
    devices_in_init |= 1 << device;
}

static void drive_three_ranks(struct rank *self) {
    enum { RANKS = 3 };
    const int devices[RANKS] = {1, 2, 2};
    ncclComm_t comms[RANKS];
    int *ints[RANKS];
    hipStream_t streams[RANKS];
    for (int rank = 0; rank < RANKS; rank++) {
        hip(hipSetDevice, devices[rank]);
        streams[rank] = gpu_stream = new_stream();
        ints[rank] = gpu_ints(COUNT, 1);
    }
    hip(hipSetDevice, 0);
    notebook->in_init = note_device;
    assert_ok(ncclCommInitAll(comms, RANKS, devices));
    assert_int_equal(devices_in_init, 1 << 1 | 1 << 2);
    assert_ok(ncclGroupStart());
    for (int rank = 0; rank < RANKS; rank++)
        assert_ok(sum_on(streams[rank], comms[rank], ints[rank], COUNT));
    assert_ok(ncclGroupEnd());
    assert_gpu_ints(ints[2], COUNT, RANKS);
    for (int rank = 0; rank < RANKS; rank++)
        assert_ok(ncclCommDestroy(comms[rank]));
    assert_int_equal(count_occurrences(notebook->text, "GroupApi"), 1);
    assert_int_equal(count_occurrences(notebook->text, "Coll AllReduce #0"), RANKS);
    assert_int_equal(count_occurrences(notebook->text, "state 22"), RANKS);
}

static void each_rank_of_one_thread_is_started_on_its_own_device_and_timed(void **state) {
    use_profiler(7);
    use_simulator("hip7");
    run_on_gpus(1, drive_three_ranks, .joins_by_itself = true);
}

/* ---- Loading ---- */

static struct outcome run_example(const char *setup) {
    struct outcome outcome = run_with_tutti("%s LD_LIBRARY_PATH=. NCCL_DEBUG=INFO tutti run -n 1 -- '%s'", setup,
                                            built_path("examples/all_reduce"));
    assert_succeeded(outcome);
    return outcome;
}

static void copy_profiler(int version, const char *name) {
    assert_succeeded(
        run_with_tutti("cp '%s' %s", built_path(format_text("tests/libnccl-profiler-v%d.so", version)), name));
}

static void a_plugin_is_found_by_the_names_of_both_libraries(void **state) {
    const char *log = run_example("").err;
    assert_lacks(log, "profiler");
    copy_profiler(4, "libnccl-profiler.so");
    assert_contains(run_example("").err, "uses the profiler Notebook (./libnccl-profiler.so, version 4)");
    copy_profiler(5, "librccl-profiler.so");
    assert_contains(run_example("").err, "librccl-profiler.so, version 5");
    assert_lacks(run_example("NCCL_PROFILER_PLUGIN=None").err, "uses the profiler");
    copy_profiler(6, "libnccl-profiler-mine.so");
    assert_contains(run_example("NCCL_PROFILER_PLUGIN=mine").err, "libnccl-profiler-mine.so, version 6");
    copy_profiler(7, "librccl-profiler-mine.so");
    assert_contains(run_example("NCCL_PROFILER_PLUGIN=mine").err, "librccl-profiler-mine.so, version 7");
    assert_contains(run_example("NCCL_PROFILER_PLUGIN=libnccl-profiler.so").err, "version 4");
}

static void a_plugin_is_found_in_the_network_plugin_or_in_the_program(void **state) {
    assert_succeeded(run_shell("cc -shared -fPIC -I. -Iinclude docs/examples/plugin/unix.c tests/fixtures/profiler.c "
                               "-o \"$HOME/both.so\""));
    assert_contains(run_example("NCCL_NET_PLUGIN=./both.so").err, "uses the profiler Notebook (./both.so, version 7)");
    assert_contains(
        run_example("NCCL_PROFILER_PLUGIN=STATIC_PLUGIN ASAN_OPTIONS=$ASAN_OPTIONS:verify_asan_link_order=0 "
                    "LD_PRELOAD=./both.so")
            .err,
        "uses the profiler Notebook (the program, version 7)");
}

static void a_plugin_that_cannot_be_used_is_a_warning(void **state) {
    assert_contains(run_example("NCCL_PROFILER_PLUGIN=nosuch").err,
                    "WARN: the profiler plugin nosuch is not used: [nosuch: cannot open");
    assert_contains(run_example("NCCL_PROFILER_PLUGIN=libm.so.6").err,
                    "libm.so.6 exports none of ncclProfiler_v4 to _v7");
    write_file(scratch_path("libnccl-profiler.so"), "text");
    assert_contains(run_example("").err, "WARN: the profiler plugin is not used:");
    copy_profiler(7, "libnccl-profiler.so");
    const char *log = run_example("NCCL_NOTEBOOK_FAILS=1").err;
    assert_contains(log, "WARN: it has no disk\n");
    assert_contains(log, "WARN: the profiler plugin ./libnccl-profiler.so is not used: its init returned error 2");
}

static void sum_in_ticks(struct rank *self) {
    const double start = seconds_now();
    sum(self);
    assert_run_is_within(0, 1e-8, start, seconds_now());
}

static void a_plugin_of_rccls_gets_the_hosts_clock_at_its_own_rate(void **state) {
    copy_profiler(6, "librccl-profiler-mine.so");
    setenv("NCCL_PROFILER_PLUGIN", plugin_path = scratch_path("librccl-profiler-mine.so"), 1);
    open_notebook();
    run_ranks(2, sum_in_ticks);
    use_profiler(6);
    use_simulator("hip7");
    run_on_gpus(2, sum_in_ticks);
}

static void read_a_setting(void) {
    const char *value = NULL;
    assert_ok(ncclParamGetParameter("NCCL_PROFILER_PLUGIN", &value, &(int){0}));
    assert_string_equal(value, plugin_path);
}

static void a_plugin_may_read_settings_as_it_starts(void **state) {
    use_profiler(7);
    notebook->in_init = read_a_setting;
    run_ranks(1, sum);
    notebook->in_init = NULL;
}

static void sum_after_an_unobserved_call(struct rank *self) {
    ncclComm_t plain;
    int ints[2] = {0};
    setenv("NCCL_PROFILER_PLUGIN", "none", 1);
    assert_ok(ncclCommInitAll(&plain, 1, NULL));
    assert_ok(ncclGroupStart() ?: sum_on(NULL, plain, ints, 1) ?: sum_on(NULL, self->comm, ints + 1, 1) ?: ncclGroupEnd());
    assert_contains(take_notes(), "HOST");
    assert_ok(ncclCommDestroy(plain));
}

static void a_group_need_not_begin_with_a_profiled_call(void **state) {
    use_profiler(7);
    run_ranks(1, sum_after_an_unobserved_call);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(each_version_gets_a_calls_events_in_its_own_form),
        TEST(a_group_reports_each_call_as_it_is_made_and_as_it_runs),
        TEST(a_calls_tag_reaches_version_7),
        TEST(a_group_that_does_not_run_has_only_the_apis_events),
        TEST(a_queued_call_is_timed_from_its_turn_to_its_end),
        TEST(the_mask_is_the_processs_and_may_change_at_any_time),
        TEST(init_runs_on_the_programs_thread_without_blocking_too),
        TEST(a_call_that_fails_is_stopped_and_given_no_time),
        TEST(profiled_collectives_are_right_and_each_gets_its_time),
        TEST(a_gpu_call_is_timed_by_the_gpus_clock),
        TEST(each_replay_is_reported_in_the_streams_order_and_after_a_suspension),
        TEST(a_plugin_that_falls_behind_misses_replays_and_gets_no_false_time),
        TEST(a_plugin_that_wants_no_times_costs_no_launches),
        TEST(each_rank_of_one_thread_is_started_on_its_own_device_and_timed),
        TEST(a_plugin_is_found_by_the_names_of_both_libraries),
        TEST(a_plugin_is_found_in_the_network_plugin_or_in_the_program),
        TEST(a_plugin_that_cannot_be_used_is_a_warning),
        TEST(a_plugin_of_rccls_gets_the_hosts_clock_at_its_own_rate),
        TEST(a_plugin_may_read_settings_as_it_starts),
        TEST(a_group_need_not_begin_with_a_profiled_call),
    };
    return RUN_TESTS(tests, argc, argv);
}
