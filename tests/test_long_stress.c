/* `tutti stress`: the rounds that it draws, and the faults that it finds on the simulated GPU. */
#include "tests/support/command.h"
#include "tests/support/gpu.h"

/* NOLINTBEGIN(bugprone-suspicious-include): they are in no library. */
#include "tools/dropin/rccl_only.c"
#include "tools/tutti/perf_call.c"
#include "tools/tutti/perf_library.c"
#include "tools/tutti/stress_round.c"
/* NOLINTEND(bugprone-suspicious-include) */

#include <stdlib.h>

enum { ROUNDS = 4000, FAVOURITES = 3 };

static void use_small_gpus(const char *runtime) {
    use_simulator(runtime);
    setenv("TUTTI_GPU", strcmp(runtime, "cuda") == 0 ? "cuda" : "hip", 1);
    setenv("NCCL_MAX_CTAS", "1", 1);
    setenv("SIM_GPU_THREADS", "64", 1);
}

static long number_after(const char *text, const char *words) {
    assert_contains(text, words);
    return strtol(strstr(text, words) + strlen(words), NULL, 10);
}

/* Numbers the pairs of a size class and a collective with kernels of its own. All other calls share the last number. */
static int kernel_of(const struct drawn_call *call) {
    static const int favourites[TUTTI_COLLECTIVE_COUNT] = {[TUTTI_ALL_REDUCE] = 1, [TUTTI_REDUCE_SCATTER] = 2, 3};
    int class = (call->bytes > 32 << 10) + (call->bytes > 1 << 20), favourite = favourites[call->collective];
    return favourite ? (favourite - 1) * SIZE_CLASSES + class : FAVOURITES * SIZE_CLASSES;
}

static void every_kernel_follows_every_other_eagerly_and_in_graphs(void **state) {
    enum { KERNELS = FAVOURITES * SIZE_CLASSES + 1 };
    struct round_request request = {test_seed(), 8 << 20, 0, 8};
    bool follows[2][KERNELS][KERNELS] = {0}, drawn[TUTTI_COLLECTIVE_COUNT][2] = {0};
    size_t smallest = SIZE_MAX, largest = 0;
    for (uint64_t number = 0; number < ROUNDS; number++) {
        struct round round;
        draw_round(&request, number, &round);
        for (const struct drawn_call *call = round.calls + 1; call < round.calls + round.call_count; call++) {
            follows[round.replays & 1][kernel_of(call - 1)][kernel_of(call)] = true;
            drawn[call->collective][call->in_place] = true;
            smallest = tutti_min(smallest, call->bytes);
            largest = tutti_max(largest, call->bytes);
        }
    }
    assert_null(memchr(follows, false, sizeof follows));
    assert_ptr_equal(memchr(drawn, false, sizeof drawn), &drawn[TUTTI_SEND_RECV][true]);
    assert_int_equal(smallest, 1);
    assert_int_equal(largest, request.max_bytes);
}

static void assert_fits(const struct round_request *request, const struct round *round) {
    size_t end = 0;
    for (const struct drawn_call *call = round->calls; call < round->calls + round->call_count; call++) {
        for (int i = call->in_place; i < 2; i++) {
            assert_true(call->offsets[i] >= end);
            assert_int_equal(call->offsets[i] % (1u << tutti_type_log2(call->type)), 0);
            end = call->offsets[i] + call->bytes;
        }
    }
    assert_in_range(round->bytes, end, arena_bytes(request));
    assert_in_range(round->pass_count, 2, 2 * arena_bytes(request) / round->bytes);
}

static void ranks_draw_the_same_calls_and_their_own_delays(void **state) {
    static const size_t limits[] = {1, 1000, 300001, 8 << 20};
    int host_skews = 0, gpu_skews = 0;
    for (uint64_t number = 0; number < ROUNDS; number++) {
        struct round rounds[2];
        for (int rank = 0; rank < 2; rank++) {
            struct round_request request = {test_seed(), limits[number % TUTTI_LENGTH(limits)], rank, 3};
            draw_round(&request, number, &rounds[rank]);
            assert_fits(&request, &rounds[rank]);
        }
        assert_int_equal(rounds[0].bytes, rounds[1].bytes);
        assert_int_equal(rounds[0].pass_count, rounds[1].pass_count);
        assert_int_equal(rounds[0].replays, rounds[1].replays);
        host_skews += rounds[0].host_skew_rate != rounds[1].host_skew_rate;
        gpu_skews += rounds[0].gpu_skew_rate != rounds[1].gpu_skew_rate;
    }
    assert_true(host_skews > ROUNDS / 3 && gpu_skews > ROUNDS / 3);
}

static void a_sound_machine_passes(void **state) {
    static const char *const runtimes[] = {"hip5", "cuda"};
    for (size_t i = 0; i < (SANITIZED ? 1 : TUTTI_LENGTH(runtimes)); i++) {
        use_small_gpus(runtimes[i]);
        struct outcome outcome =
            run_with_tutti("SIM_GPU_SEED=1 tutti run -n 3 -- tutti stress --seed 1 --rounds 8 -e 40K");
        assert_succeeded(outcome);
        assert_string_equal(outcome.err, "");
        assert_contains(outcome.out, "# Out of bounds values : 0 OK\n");
        assert_true(number_after(outcome.out, " in 8 rounds: ") > 0);
    }
}

static void one_ranks_clock_stops_all(void **state) {
    use_small_gpus("hip6");
    struct outcome outcome =
        run_with_tutti("tutti run -n 2 -- sh -c 'tutti stress -e 1K -s $((TUTTI_RANK ? 1 : 999))'");
    assert_succeeded(outcome);
    assert_contains(outcome.out, "# Out of bounds values : 0 OK\n");
}

static void a_wrong_value_is_named_and_its_seed_repeats_it(void **state) {
    use_small_gpus("hip6");
    setenv("NCCL_NET_PLUGIN", built_path("tests/librccl-net-corrupt.so"), 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    setenv("NCCL_P2P_DISABLE", "1", 1);
    struct outcome outcome = run_with_tutti("tutti run -n 2 -- tutti stress -e 16K 2>first");
    assert_status(outcome, 1);
    assert_contains(outcome.out, " FAILED\n");
    assert_contains(read_file(scratch_path("first")),
                    format_text(" of seed %ld is wrong: ", number_after(outcome.out, "seed ")));
    assert_status(run_with_tutti("$(sed -n 's/.*to repeat it: //p' first) 2>second"), 1);
    const char *lines = "grep 'stress: rank' %s | sort", *first = run_with_tutti(lines, "first").out;
    assert_contains(first, ": element ");
    assert_string_equal(run_with_tutti(lines, "second").out, first);
}

/* The first pass's output is a right answer for its own data, so only new data in the second pass can show the fault.
 */
static void stale_data_is_a_wrong_value(void **state) {
    struct round_request request = {.max_bytes = 1024, .nranks = 2};
    struct round round;
    use_small_gpus("hip7");
    assert_succeeded(
        run_shell("cc -shared -fPIC tests/fixtures/stale_runtime.c -o ~/libamdhip64.so.6 -Wl,--no-as-needed "
                  "\"$LD_LIBRARY_PATH\"/*.so.7 \"-Wl,-rpath,$LD_LIBRARY_PATH\""));
    do {
        request.seed++;
        draw_round(&request, 0, &round);
    } while (round.calls->collective != TUTTI_ALL_REDUCE || round.calls->in_place || round.calls->bytes < 256);
    struct outcome outcome = run_with_tutti(
        "LD_LIBRARY_PATH=~ tutti run -n 2 -- tutti stress -e 1K --rounds 1 --seed %d", (int)request.seed);
    assert_status(outcome, 1);
    assert_contains(outcome.err, format_text("rank 1: call %d of seed %d is wrong: AllReduce of %zu bytes of ",
                                             round.call_count, (int)request.seed, round.calls->bytes));
}

static void bad_arguments_name_their_cause(void **state) {
    static const struct misuse cases[] = {
        {"-s 0", "--seconds takes a whole number from 1"},
        {"--rounds x", "--rounds takes a whole number"},
        {"--seed -1", "--seed takes a whole number from 0"},
        {"-e 0", "-e takes a size from 1"},
        {"all", "unexpected \"all\""},
        {"-- -s", "unexpected \"-s\""},
    };
    assert_usage_errors("stress", cases, TUTTI_LENGTH(cases));
    struct outcome outcome = run_with_tutti("TUTTI_GPU=none tutti stress");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "there is no GPU: TUTTI_GPU is none");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(every_kernel_follows_every_other_eagerly_and_in_graphs),
        TEST(ranks_draw_the_same_calls_and_their_own_delays),
        TEST(a_sound_machine_passes),
        TEST(one_ranks_clock_stops_all),
        TEST(a_wrong_value_is_named_and_its_seed_repeats_it),
        TEST(stale_data_is_a_wrong_value),
        TEST(bad_arguments_name_their_cause),
    };
    return RUN_TESTS(tests, argc, argv);
}
