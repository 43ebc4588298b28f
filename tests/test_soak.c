/* Rounds of random traffic on one host or two, each with one mishap at a random moment. SOAK_ROUNDS sets how many.
 * Ranks that finish their traffic end in a random way, without waiting for each other. */
#include "core/comm/comm.h"
#include "tests/support/fabric.h"
#include "tests/support/forked.h"
#include "tests/support/gpu.h"
#include "tests/support/isolation.h"
#include "tests/support/puts.h"
#include "tests/support/random.h"
#include "tests/support/trial.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_RANKS = 6, LARGEST = 1 << 19, LARGEST_UNDER_LOSS = 1 << 14, REPLAYED = 64, FROZEN_TIMEOUT = 4 };
enum mishap { NONE, KILL, TWO_KILLS, STOP, ABORT_PAST_A_STOP, FREEZE, LOSS, FLAP, CUT, DEVICE_CUT, MISHAPS };
enum transport { SOCKETS, LIBFABRIC, GPUS, TRANSPORTS };
enum ending { DESTROY, ABORT, EXIT, VANISH, ENDINGS };

static const char *const mishap_names[] = {"clean endings",
                                           "kills",
                                           "kills with another in the recovery",
                                           "stops",
                                           "aborts past a stopped rank",
                                           "frozen jobs",
                                           "with 2% of packets lost",
                                           "flaps",
                                           "cuts",
                                           "model devices cut and restored"};

/* Shared by all processes. */
static struct round {
    uint64_t seed;
    enum mishap mishap;
    enum transport transport;
    int nranks, victim, second_victim, delay;
    int devices, latency_us; /* of the model fabric */
    bool awaits_probe, has_one_host;
    int cpu_threads;
    enum ending endings[MOST_RANKS];
    struct network_pair pair;
    _Atomic double struck_at, slowest;
    atomic_int pids[MOST_RANKS], ready, recovering, over, aborted;
    atomic_long calls, replays, puts;
} * now;

static bool kills(void) {
    return now->mishap == KILL || now->mishap == TWO_KILLS;
}

static void signal_all(int number) {
    for (int rank = 0; rank < now->nranks; rank++)
        kill(now->pids[rank], number);
}

static void begin_mishap(void) {
    if (now->mishap == FLAP || now->mishap == CUT)
        drop_packets(&now->pair, "");
    now->struck_at = seconds_now();
    if (now->mishap == FREEZE)
        signal_all(SIGSTOP);
    else if (kills() || now->mishap == STOP || now->mishap == ABORT_PAST_A_STOP)
        kill(now->pids[now->victim], kills() ? SIGKILL : SIGSTOP);
}

/* The cut comes at once, or with the device's next message, which arrives or not. Some rounds go on until the first
 * probe of the restored device is due. */
static void cut_and_restore_device(void) {
    uint64_t state = now->seed;
    struct model_device *device = fabric_device(now->victim % 2, (int)random_below(&state, (uint64_t)now->devices));
    device->cut_spares_message = (int64_t)random_below(&state, 2);
    if (random_below(&state, 3))
        device->cut_after = device->bytes + 1;
    else
        model_cut(device);
    for (long calls = now->calls; now->calls < calls + 4L * now->nranks;)
        usleep(1000);
    usleep((unsigned)now->delay);
    device->cut_after = 0;
    model_restore(device);
    usleep(now->awaits_probe ? 1500 * 1000 : (unsigned)now->delay);
}

/* A process of its own, outside the job. */
static void strike(void *argument) {
    while (!now->ready)
        usleep(200);
    usleep((unsigned)now->delay);
    begin_mishap();
    if (now->mishap == DEVICE_CUT)
        cut_and_restore_device();
    if (now->mishap == STOP || now->mishap == FLAP)
        usleep((unsigned)now->delay * 5);
    if (now->mishap == FREEZE)
        usleep((FROZEN_TIMEOUT * 1000 + 200) * 1000);
    while ((now->mishap == ABORT_PAST_A_STOP && now->aborted < now->nranks - 1) ||
           (now->mishap == TWO_KILLS && now->recovering < now->nranks - 1))
        usleep(100);
    if (now->mishap == TWO_KILLS) {
        usleep((unsigned)now->delay / 10);
        kill(now->pids[now->second_victim], SIGKILL);
    } else if (now->mishap == FLAP) {
        pass_packets(&now->pair);
    } else if (now->mishap == STOP || now->mishap == ABORT_PAST_A_STOP || now->mishap == FREEZE) {
        signal_all(SIGCONT);
    }
    now->over = true;
}

static void note_time(double seconds) {
    for (double slowest = now->slowest;
         seconds > slowest && !atomic_compare_exchange_weak(&now->slowest, &slowest, seconds);) {
    }
}

static void enter_host(struct rank *self) {
    network_pair_enter_as_host(&now->pair, now->has_one_host ? 0 : self->rank % 2);
    setenv("TUTTI_CPU_THREADS", format_text("%d", now->cpu_threads), 1);
    setenv("TUTTI_HOST_TIMEOUT", now->mishap == LOSS ? "30" : "4", 1);
    if (now->mishap == FREEZE)
        setenv("TUTTI_TIMEOUT", format_text("%d", FROZEN_TIMEOUT), 1);
    if (now->mishap == DEVICE_CUT) {
        use_model_network(now->devices, now->latency_us);
        setenv("NCCL_HOSTID", format_text("host%d", self->rank % 2), 1);
    }
    if (now->transport == LIBFABRIC) {
        setenv("NCCL_NET", "OFI", 1);
        setenv("NCCL_NET_PLUGIN", "ofi", 1);
        setenv("FI_PROVIDER", "tcp", 1);
    }
    if (now->transport == GPUS)
        enter_gpu(self);
}

struct graph {
    void *handle;
    int *ones, *sums;
};

static ncclResult_t replay(struct graph *graph, ncclComm_t comm, int nranks) {
    ncclResult_t result = ncclSuccess;
    if (!graph->handle) {
        graph->ones = gpu_ints(REPLAYED, 1);
        graph->sums = gpu_ints(REPLAYED, 0);
        hip(hipStreamBeginCapture, gpu_stream, 0);
        result = ncclAllReduce(graph->ones, graph->sums, REPLAYED, ncclInt32, ncclSum, comm, gpu_stream);
        hip(hipStreamEndCapture, gpu_stream, &graph->handle);
    }
    if (result)
        return result;
    hip(hipMemsetD8Async, graph->sums, 0, REPLAYED * sizeof(int), gpu_stream);
    hip(hipGraphLaunch, graph->handle, gpu_stream);
    result = await_gpu(comm);
    if (!result && comm->revoked) /* which shows no error, though its kernels were stopped */
        result = ncclInvalidUsage;
    if (!result)
        assert_gpu_ints(graph->sums, REPLAYED, nranks);
    now->replays += !result;
    return result;
}

static ncclResult_t agree_on_end(ncclComm_t comm, int *over, bool is_queued) {
    tuttiRequest_t request;
    if (!is_queued)
        return ncclAllReduce(over, over, 1, ncclInt32, ncclMin, comm, NULL);
    assert_ok(ncclGroupStart());
    ncclAllReduce(over, over, 1, ncclInt32, ncclMin, comm, NULL);
    return tuttiGroupEndQueued(&request, NULL, NULL) ?: tuttiRequestWait(request);
}

/* Until it fails, or all have heard that the mishap is over. The last call is a random one. */
static ncclResult_t make_traffic(ncclComm_t comm, bool ends) {
    uint64_t state = now->seed;
    struct graph graph = {0};
    int nranks = 0;
    struct test_window window;
    assert_ok(ncclCommCount(comm, &nranks));
    ncclResult_t result = open_test_window(&window, comm, now->mishap == LOSS ? LARGEST_UNDER_LOSS : LARGEST);
    for (int over = 0; !result && !(over && ends); now->calls++) {
        struct trial_form form = draw_trial(&state, nranks, now->mishap == LOSS ? LARGEST_UNDER_LOSS : LARGEST);
        form.exact = true;
        over = now->over;
        if ((int)random_below(&state, 30) == comm->rank) /* long enough for the others to fall asleep */
            usleep(15000);
        result = agree_on_end(comm, &over, !random_below(&state, 3));
        if (!result && on_gpu && random_below(&state, 2))
            result = replay(&graph, comm, nranks);
        if (!result && random_below(&state, 2))
            now->puts += !(result = try_puts(&window, random_bits(&state)));
        result = result ?: try_trial(&form, comm);
    }
    free_test_window(&window);
    if (graph.handle) {
        hip(hipGraphDestroy, graph.handle);
        hip(hipFree, graph.ones);
        hip(hipFree, graph.sums);
    }
    return result;
}

/* Gives the communicator in which the survivors have finished. All must be in the same one. */
static ncclComm_t recover(struct rank *self, ncclComm_t comm) {
    int failed[MOST_RANKS], count = 0, nranks = 0;
    now->recovering++;
    do {
        ncclComm_t smaller = NULL;
        do
            assert_ok(tuttiCommGetFailedRanks(comm, failed, &count));
        while (ncclCommShrink(comm, failed, count, &smaller, NULL, NCCL_SHRINK_ABORT) && now->mishap == TWO_KILLS);
        assert_true(now->mishap == TWO_KILLS || (count == 1 && failed[0] == now->victim));
        assert_ok(ncclCommDestroy(comm));
        comm = smaller;
    } while (make_traffic(comm, true) && now->mishap == TWO_KILLS);
    assert_ok(ncclCommCount(comm, &nranks));
    assert_int_equal(nranks, self->nranks - 1 - (now->mishap == TWO_KILLS));
    assert_comm_works(comm);
    return comm;
}

static void *revoke_later(void *comm) {
    while (!now->struck_at)
        usleep(1000);
    usleep(20 * 1000);
    double start = seconds_now();
    assert_ok(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    note_time(seconds_now() - start);
    return NULL;
}

static void check_outcome(ncclResult_t result) {
    if (kills() || now->mishap == CUT) {
        note_time(seconds_now() - now->struck_at);
        assert_error(result, ncclRemoteError, kills() ? format_text("rank %d (", now->victim) : "rank ");
        assert_true(kills() || strstr(ncclGetLastError(NULL), "went silent") ||
                    strstr(ncclGetLastError(NULL), "cannot connect to"));
    } else if (now->mishap == ABORT_PAST_A_STOP) {
        assert_true(result == ncclRemoteError || result == ncclInvalidUsage);
    } else {
        assert_ok(result);
    }
}

static void play(struct rank *self) {
    ncclComm_t comm = NULL;
    pthread_t revoker;
    bool is_victim = self->rank == now->victim, aborts = now->mishap == ABORT_PAST_A_STOP && !is_victim;
    bool ends = !kills() && now->mishap != ABORT_PAST_A_STOP && now->mishap != CUT;
    enum ending ending = ends || kills() ? now->endings[self->rank] : ABORT;
    int descriptors = count_descriptors();
    assert_ok(ncclCommInitRank(&comm, self->nranks, share_new_id(self, 0), self->rank));
    if ((is_victim && kills()) || (self->rank == now->second_victim && now->mishap == TWO_KILLS))
        expect_death(self);
    now->pids[self->rank] = getpid();
    meet(self);
    now->ready = true;
    assert_true(!aborts || pthread_create(&revoker, NULL, revoke_later, comm) == 0);
    check_outcome(make_traffic(comm, ends));
    if (kills())
        comm = recover(self, comm);
    if (aborts)
        pthread_join(revoker, NULL);
    if (ending == EXIT)
        overlook_leaks(), exit(0);
    if (ending == VANISH)
        _exit(0);
    double start = seconds_now();
    assert_ok((ending == ABORT ? ncclCommAbort : ncclCommDestroy)(comm));
    if (aborts)
        note_time(seconds_now() - start);
    now->aborted += aborts;
    while (now->mishap == ABORT_PAST_A_STOP && !now->over) /* a SIGCONT would hang the leak check's own stop */
        usleep(1000);
    /* The roots end in their own time, and libfabric keeps some of its own. */
    while (now->transport != LIBFABRIC && count_descriptors() > descriptors)
        usleep(1000);
}

/* The first rounds have every mishap, and a GPU. Those that take seconds are rare. */
static void draw_round(uint64_t *state, int number) {
    static const enum mishap common[] = {KILL, NONE,       TWO_KILLS, STOP,      LOSS, ABORT_PAST_A_STOP, FLAP, KILL,
                                         NONE, DEVICE_CUT, LOSS,      TWO_KILLS, NONE};
    uint64_t way = random_below(state, 8);
    *now = (struct round){.seed = random_bits(state), .pair = now->pair};
    now->mishap = number % 50 == 7 ? CUT : number % 50 == 8 ? FREEZE : common[number % TUTTI_LENGTH(common)];
    now->transport = number == 0 ? GPUS : way == 0 && now->mishap != DEVICE_CUT ? LIBFABRIC : way < 3 ? GPUS : SOCKETS;
    int fewest = now->mishap == TWO_KILLS ? 3 : 2;
    now->nranks =
        fewest + (int)random_below(state, now->transport == SOCKETS ? (uint64_t)(MOST_RANKS + 1 - fewest) : 2);
    now->victim = (int)random_below(state, (uint64_t)now->nranks);
    now->second_victim = (now->victim + 1 + (int)random_below(state, (uint64_t)now->nranks - 1)) % now->nranks;
    now->delay = (int)random_below(state, 50000);
    for (int rank = 0; rank < now->nranks; rank++)
        now->endings[rank] = (enum ending)random_below(state, ENDINGS);
    now->cpu_threads = 1 + (int)random_below(state, 3);
    now->has_one_host = now->mishap <= FREEZE && !random_below(state, 3);
    if (now->mishap != DEVICE_CUT)
        return;
    now->devices = 2 + (int)random_below(state, 3);
    now->latency_us = random_below(state, 2) ? 0 : 200;
    now->awaits_probe = number % 4 == 2;
    create_fabric();
}

static void no_mishap_brings_a_hang_a_wrong_result_or_a_leak(void **state) {
    const char *wanted = getenv("SOAK_ROUNDS");
    int rounds = wanted ? (int)strtol(wanted, NULL, 10) : 10, counts[MISHAPS] = {0};
    uint64_t chance = test_seed();
    double slowest[MISHAPS] = {0};
    long calls = 0, replays = 0, puts = 0;
    require_packet_filter();
    use_simulator("hip6");
    setenv("NCCL_MAX_CTAS", "2", 1);
    now = mmap(NULL, sizeof *now, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    now->pair = network_pair_create();
    for (int number = 0; number < rounds; number++) {
        alarm(TEST_SECONDS);
        draw_round(&chance, number);
        if (wanted)
            print_message("round %d: %s, on %d ranks, by transport %d\n", number, mishap_names[now->mishap],
                          now->nranks, (int)now->transport);
        if (now->mishap == LOSS)
            drop_packets(&now->pair, "meta l4proto tcp numgen random mod 50 0");
        pid_t striker = start_child(strike, NULL);
        run_ranks(now->nranks, play, .before = enter_host, .joins_by_itself = true, .makes_no_id = true);
        finish_child(striker);
        if (now->mishap == CUT || now->mishap == LOSS)
            pass_packets(&now->pair);
        counts[now->mishap]++;
        calls += now->calls;
        replays += now->replays;
        puts += now->puts;
        slowest[now->mishap] = now->slowest > slowest[now->mishap] ? now->slowest : slowest[now->mishap];
    }
    network_pair_destroy(&now->pair);
    print_message("%d rounds, with %ld checked calls, %ld graph replays and %ld rounds of puts\n", rounds, calls,
                  replays, puts);
    for (int mishap = 0; mishap < MISHAPS; mishap++)
        print_message(slowest[mishap] ? "%d %s, the slowest end in %.3f s\n" : "%d %s\n", counts[mishap],
                      mishap_names[mishap], slowest[mishap]);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(no_mishap_brings_a_hang_a_wrong_result_or_a_leak)};
    return RUN_TESTS(tests, argc, argv);
}
