/* Ranks on the simulated GPU that leave: with their work done, with work undone, and by exit. */
#include "core/comm/comm.h"
#include "core/gpu/exit.h"
#include "kernels/hip/memory.h"
#include "tests/support/command.h"
#include "tests/support/gpu.h"
#include "tests/support/network_trials.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum { COUNT = 16, NOT_READY = 600, TIME_TO_RUN_ON = 30 * 1000 };

static void use_small_gpus(void) {
    use_simulator("hip7");
    setenv("SIM_GPU_THREADS", "64", 1);
    setenv("NCCL_MAX_CTAS", "2", 1);
}

static void on_each_way(void (*body)(struct rank *), const void *argument) {
    use_small_gpus();
    unsetenv("NCCL_P2P_DISABLE");
    unsetenv("NCCL_SHM_DISABLE");
    run_on_gpus(2, body, .argument = argument);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    run_on_gpus(2, body, .argument = argument);
    use_network("socket", "Socket");
    run_on_gpus(2, body, .argument = argument);
}

/* From rank 1 to rank 0. */
static ncclResult_t pass(struct rank *self, bool as_message, int *ints, size_t count) {
    return !as_message  ? ncclBcast(ints, count, ncclInt32, 1, self->comm, gpu_stream)
           : self->rank ? ncclSend(ints, count, ncclInt32, 0, self->comm, gpu_stream)
                        : ncclRecv(ints, count, ncclInt32, 1, self->comm, gpu_stream);
}

static int *open_connections(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1);
    assert_ok(pass(self, false, ints, 1) ?: pass(self, true, ints, 1) ?: await_gpu(self->comm));
    meet(self);
    return ints;
}

static bool is_stopped(int pid) {
    return strstr(read_file(format_text("/proc/%d/stat", pid)), ") T ");
}

/* A process that is stopped sends no more than one that has ended. */
static void stop_when_done(struct rank *self) {
    enum { MANY = 100000 };
    int pid = getpid();
    assert_ok(ncclBcast(&pid, 1, ncclInt32, 1, self->comm, NULL));
    open_connections(self);
    for (int as_message = 0; as_message < 2; as_message++) {
        int *ints = gpu_ints(MANY, self->rank);
        while (!self->rank && !is_stopped(pid))
            usleep(1000);
        assert_ok(pass(self, as_message, ints, MANY));
        hip(hipStreamSynchronize, gpu_stream);
        if (self->rank)
            raise(SIGSTOP);
        assert_gpu_ints(ints, MANY, 1);
        kill(pid, SIGCONT);
        meet(self);
    }
}

static void a_stream_goes_on_only_when_its_data_has_been_sent(void **state) {
    use_small_gpus();
    use_network(built_path("tests/librccl-net-quirky.so"), "Quirky");
    setenv("QUIRKS", "not-yet", 1);
    run_on_gpus(2, stop_when_done);
}

/* The messages and the broadcast fill the slots of two channels, which is more than a new socket takes. */
static void all_send_first(struct rank *self) {
    enum { FULL = 1 << 18 };
    int *own = gpu_ints(FULL, self->rank), *received = gpu_ints(FULL, -1), other = !self->rank;
    open_connections(self);
    assert_ok(ncclSend(own, FULL, ncclInt32, other, self->comm, gpu_stream));
    assert_ok(ncclRecv(received, FULL, ncclInt32, other, self->comm, gpu_stream));
    assert_gpu_ints(received, FULL, other);
    assert_ok(pass(self, !self->rank, own, self->rank ? FULL : 1));
    assert_ok(pass(self, self->rank, own, self->rank ? 1 : FULL));
    assert_gpu_ints(own, FULL, 1);
}

/* The socket takes the short messages, so they stand between the receiver and the frame that stalls. */
static void all_send_many_first(struct rank *self) {
    enum { LONG = 1 << 17 };
    int shorts = *(const int *)self->argument, other = !self->rank;
    int *own = gpu_ints(LONG, self->rank), *received = gpu_ints(LONG + (size_t)shorts, -1);
    open_connections(self);
    for (int i = 0; i <= shorts; i++)
        assert_ok(ncclSend(own, i < shorts ? 1 : LONG, ncclInt32, other, self->comm, gpu_stream));
    for (int i = 0; i <= shorts; i++)
        assert_ok(ncclRecv(received + i, i < shorts ? 1 : LONG, ncclInt32, other, self->comm, gpu_stream));
    assert_gpu_ints(received, LONG + (size_t)shorts, other);
}

static void sends_that_fit_the_slots_do_not_wait_for_their_receives(void **state) {
    use_small_gpus();
    use_network("socket", "Socket");
    run_on_gpus(2, all_send_first);
    run_on_gpus(2, all_send_many_first, .argument = &(int){1});
    run_on_gpus(2, all_send_many_first, .argument = &(int){9});
}

static void pass_much(struct rank *self) {
    enum { MANY = 50000 };
    int *ints = gpu_ints(MANY, self->rank);
    assert_ok(pass(self, true, ints, MANY));
    assert_gpu_ints(ints, MANY, 1);
}

static void a_goodbye_stands_in_for_a_lost_acknowledgement(void **state) {
    use_small_gpus();
    use_network(built_path("tests/librccl-net-quirky.so"), "Quirky");
    setenv("QUIRKS", "loses-acks", 1);
    run_on_gpus(2, pass_much);
}

static void enter_gpu_behind_a_gate(struct rank *self) {
    if (self->rank)
        unsetenv("QUIRKS");
    enter_gpu(self);
}

struct late_receiver {
    bool as_message, stays_late;
    const char *error; /* or null */
};

/* Rank 0's call cannot open its connection, and so returns only once rank 1 has sent and left. */
static void receive_from_the_departed(struct rank *self) {
    const struct late_receiver *how = self->argument;
    int *ints = gpu_ints(COUNT, self->rank);
    assert_ok(pass(self, how->as_message, ints, COUNT));
    if (!self->rank && !how->stays_late)
        assert_int_equal(unlink(scratch_path("gate")), 0);
    if (!self->rank && how->error) {
        assert_error(await_gpu(self->comm), ncclSystemError, how->error);
        return;
    }
    assert_ok(await_gpu(self->comm));
    assert_gpu_ints(ints, COUNT, 1);
}

static void run_late_receiver(const char *quirks, struct late_receiver how) {
    use_small_gpus();
    use_network(built_path("tests/librccl-net-quirky.so"), "Quirky");
    setenv("QUIRKS", quirks, 1);
    setenv("QUIRKY_GATE", scratch_path("gate"), 1);
    write_file(scratch_path("gate"), "");
    run_ranks(2, receive_from_the_departed, .before = enter_gpu_behind_a_gate, .argument = &how);
}

static void a_sender_may_leave_while_its_receiver_is_still_connecting(void **state) {
    static const char *const quirks[] = {"accepts-late", "connects-late", "accepts-late connects-late"};
    for (size_t i = 0; i < 2 * TUTTI_LENGTH(quirks); i++)
        run_late_receiver(quirks[i / 2], (struct late_receiver){.as_message = i % 2});
}

static void a_receive_fails_if_that_connection_is_never_made(void **state) {
    setenv("QUIRKY_DEVICES", "2", 1);
    run_late_receiver("accepts-late then-fails", (struct late_receiver){.error = "cannot make a connection"});
    setenv("QUIRKY_DEVICES", "1", 1);
    setenv("TUTTI_HOST_TIMEOUT", "3", 1);
    run_late_receiver("accepts-late", (struct late_receiver){.stays_late = true, .error = "has not arrived"});
}

/* This imitates a goodbye that has overtaken the handshake on a second control connection. A real one comes after the
 * sender's kernel, so the receiver's is held back until then. */
static void say_goodbye_early(struct rank *self) {
    static _Atomic int gate;
    int *ints = gpu_ints(COUNT, self->rank);
    if (self->rank) {
        tutti_oob_post(&self->comm->control.oob, 0, TUTTI_GOODBYE, &(struct tutti_transfer_counts){0},
                       sizeof(struct tutti_transfer_counts));
    } else {
        await_departure(self->comm, !self->rank);
        simulator(sim_add_gate)(gpu_stream, &gate);
    }
    assert_ok(pass(self, true, ints, COUNT));
    if (self->rank)
        assert_ok(await_gpu(self->comm));
    meet(self);
    gate = 1;
    assert_ok(await_gpu(self->comm));
    assert_gpu_ints(ints, COUNT, 1);
}

static void receive_from_one_that_never_called(struct rank *self) {
    if (!self->rank)
        assert_error(pass(self, true, gpu_ints(COUNT, 0), COUNT), ncclRemoteError, "destroyed its communicator");
}

static void a_handshake_fails_only_once_its_peer_can_send_no_more(void **state) {
    use_small_gpus();
    run_on_gpus(2, say_goodbye_early);
    on_each_way(receive_from_one_that_never_called, NULL);
}

static void send_to_the_departed(struct rank *self) {
    int *ints = open_connections(self);
    if (!self->rank)
        return;
    await_departure(self->comm, !self->rank);
    assert_error(pass(self, self->argument, ints, 1), ncclRemoteError, "rank 0 (");
}

static void a_send_to_a_rank_that_has_left_fails(void **state) {
    on_each_way(send_to_the_departed, NULL);
    on_each_way(send_to_the_departed, "as a message");
}

static void replay_without_the_peer(struct rank *self) {
    void *graph = capture_sums(gpu_stream, self->comm, open_connections(self), COUNT, 1);
    meet(self);
    if (!self->rank) {
        hip(hipGraphLaunch, graph, gpu_stream);
        assert_error(await_gpu(self->comm), ncclRemoteError, "rank 1 (");
    }
    hip(hipGraphDestroy, graph);
}

static void a_replay_notices_that_a_rank_has_left(void **state) {
    on_each_way(replay_without_the_peer, NULL);
}

static void end_now(void) {
    _exit(0);
}

/* Its handler runs after the runtime's, and keeps the test program's own from running. */
static void enter_gpu_to_exit(struct rank *self) {
    atexit(end_now);
    enter_gpu(self);
}

static void stop_after_a_header(struct rank *self) {
    int *ints = open_connections(self);
    if (self->rank)
        simulator(sim_freeze_after_posts)(TUTTI_GPU_HEADER_WORDS);
    assert_ok(pass(self, false, ints, 1));
    if (self->rank) {
        while (!simulator(sim_count)().frozen)
            usleep(1000);
        tutti_control_stop(&self->comm->control); /* which says goodbye */
        end_now();
    }
    assert_error(await_gpu(self->comm), ncclRemoteError, "Broadcast #2");
}

static void a_kernel_notices_a_rank_that_left_in_mid_frame(void **state) {
    use_small_gpus();
    run_on_gpus(2, stop_after_a_header);
}

/* As a HIP library that is loaded late does. */
static hipStream_t stream_at_exit;
static int *ints_at_exit;

static void synchronize(void) {
    hip(hipStreamSynchronize, stream_at_exit);
}

/* How rank 0 exits. Its stream is held if rank 1 has left, and otherwise its kernel waits. */
struct exit_case {
    bool peer_leaves, on_another_thread, beside_a_caller;
};

static void *call_and_exit(void *argument) {
    struct rank *self = argument;
    const struct exit_case *how = self->argument;
    assert_ok(sum_on(stream_at_exit, self->comm, gpu_ints(COUNT, 1), COUNT));
    meet(self);
    while (how->peer_leaves && !kernel_gave_up(self->comm))
        usleep(1000);
    exit(0);
}

static void *call_during_the_exit(void *argument) {
    struct rank *self = argument;
    while (!tutti_exit_time())
        usleep(1000);
    sum_on(stream_at_exit, self->comm, ints_at_exit, COUNT);
    return NULL;
}

static void exit_with_work_undone(struct rank *self) {
    const struct exit_case *how = self->argument;
    pthread_t thread;
    ints_at_exit = open_connections(self);
    stream_at_exit = gpu_stream;
    if (self->rank) {
        meet(self);
        if (!how->peer_leaves)
            assert_error(await_change(self->comm, ncclSuccess), ncclRemoteError, "exited while a call");
        return;
    }
    atexit(synchronize);
    if (how->beside_a_caller)
        assert_int_equal(pthread_create(&thread, NULL, call_during_the_exit, self) ?: pthread_detach(thread), 0);
    if (!how->on_another_thread)
        call_and_exit(self);
    assert_int_equal(pthread_create(&thread, NULL, call_and_exit, self), 0);
    pthread_join(thread, NULL);
}

static const char *run_exit(struct exit_case how) {
    return run_ranks(2, exit_with_work_undone, .before = enter_gpu_to_exit, .argument = &how);
}

static void exit_ends_a_held_stream_and_a_waiting_kernel(void **state) {
    use_small_gpus();
    assert_contains(run_exit((struct exit_case){.peer_leaves = true, .on_another_thread = true}), "rank 1 (");
    run_exit((struct exit_case){0});
    run_exit((struct exit_case){.on_another_thread = true});
    run_exit((struct exit_case){.beside_a_caller = true});
}

/* One thread has three ranks: two that share a GPU and a launch, and one on a GPU of its own. */
enum { RANKS = 3 };
struct team {
    ncclComm_t comms[RANKS];
    hipStream_t streams[RANKS];
    int *ints[RANKS];
};

static ncclResult_t sum_in_team(const struct team *team, int ranks) {
    assert_ok(ncclGroupStart());
    for (int rank = 0; rank < ranks; rank++)
        assert_ok(sum_on(team->streams[rank], team->comms[rank], team->ints[rank], COUNT));
    return ncclGroupEnd();
}

static void fail_in_a_team(struct rank *self) {
    static const int devices[RANKS] = {0, 0, 1};
    struct team team;
    for (int rank = 0; rank < RANKS; rank++) {
        hip(hipSetDevice, devices[rank]);
        team.streams[rank] = new_stream();
        team.ints[rank] = gpu_allocate(COUNT * sizeof(int));
    }
    assert_ok(ncclCommInitAll(team.comms, RANKS, devices));
    assert_ok(sum_in_team(&team, RANKS));
    for (int rank = 0; rank < RANKS; rank++)
        hip(hipStreamSynchronize, team.streams[rank]);
    if (self->argument) {
        simulator(sim_fail)("hipExtModuleLaunchKernel", 2); /* the second GPU's, after the first's two */
        assert_int_not_equal(sum_in_team(&team, RANKS), ncclSuccess);
    } else {
        assert_ok(sum_in_team(&team, RANKS - 1));
        assert_ok(ncclCommDestroy(team.comms[RANKS - 1]));
        team.comms[RANKS - 1] = NULL;
        for (int rank = 0; rank < RANKS - 1; rank++) {
            while (!kernel_gave_up(team.comms[rank]))
                usleep(1000);
            usleep(TIME_TO_RUN_ON);
            assert_int_equal(try_hip(hipStreamQuery, team.streams[rank]), NOT_READY);
            assert_int_equal(await_change(team.comms[rank], ncclSuccess), ncclRemoteError);
        }
    }
    for (int rank = 0; rank < RANKS; rank++)
        hip(hipStreamSynchronize, team.streams[rank]);
    for (int rank = 0; rank < RANKS; rank++)
        assert_ok(ncclCommAbort(team.comms[rank]));
}

static void a_shared_launch_holds_each_stream_until_its_rank_knows(void **state) {
    use_small_gpus();
    run_on_gpus(1, fail_in_a_team, .joins_by_itself = true);
}

static void a_groups_error_releases_the_members_that_had_launched(void **state) {
    use_small_gpus();
    run_on_gpus(1, fail_in_a_team, .joins_by_itself = true, .argument = "at the launch");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_stream_goes_on_only_when_its_data_has_been_sent),
        TEST(sends_that_fit_the_slots_do_not_wait_for_their_receives),
        TEST(a_goodbye_stands_in_for_a_lost_acknowledgement),
        TEST(a_sender_may_leave_while_its_receiver_is_still_connecting),
        TEST(a_receive_fails_if_that_connection_is_never_made),
        TEST(a_handshake_fails_only_once_its_peer_can_send_no_more),
        TEST(a_send_to_a_rank_that_has_left_fails),
        TEST(a_replay_notices_that_a_rank_has_left),
        TEST(a_kernel_notices_a_rank_that_left_in_mid_frame),
        TEST(exit_ends_a_held_stream_and_a_waiting_kernel),
        TEST(a_shared_launch_holds_each_stream_until_its_rank_knows),
        TEST(a_groups_error_releases_the_members_that_had_launched),
    };
    return RUN_TESTS(tests, argc, argv);
}
