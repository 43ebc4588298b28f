/* `tutti stress`: reads the options, and runs rounds until the time is up or a value is wrong. */
#include "core/launcher/job.h"
#include "core/util/system.h"
#include "tools/tutti/arguments.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/output.h"
#include "tools/tutti/perf_control.h"
#include "tools/tutti/stress_run.h"

#include <inttypes.h>
#include <stdlib.h>
#include <tutti.h>

enum { DEFAULT_SECONDS = 60, DEFAULT_MAX_BYTES = 8 << 20, NO_SEED = -1 };

static const char help[] =
    "Usage: tutti stress [OPTION...]\n"
    "\n"
    "Looks for ordering faults between GPUs. It enqueues random collectives back to back, eagerly and\n"
    "in graphs, with new data in every call and with ranks delayed at random, and checks every output.\n"
    "Start one copy per GPU, as in `tutti run -n 8 -- tutti stress`.\n"
    "\n"
    "  -s, --seconds N      stop after this time (60, or no limit with --rounds)\n"
    "      --rounds N       stop after N rounds, each of up to 256 calls\n"
    "      --seed N         repeat an earlier run's calls, data and delays (a new one)\n"
    "  -e, --maxbytes SIZE  the largest call (8M). A rank takes 16 times as much GPU memory\n"
    "  -h, --help           show this text\n"
    "\n"
    "The exit status is 1 if an element is wrong or a call fails.";

struct stress_options {
    int seconds, rounds; /* 0 for no limit */
    int seed;
    size_t max_bytes;
    bool help;
};

/* What each rank tells the others after a round. */
struct vote {
    uint64_t wrong, wants_to_stop;
};

struct totals {
    uint64_t by_size[SIZE_CLASSES], in_graphs, in_place, registered, wrong;
};

enum { OPTION_ROUNDS = OPTION_LONG_ONLY, OPTION_SEED };

static bool take_option(int option, const char *text, struct stress_options *options) {
    switch (option) {
    case 's':
        return parse_number("--seconds", text, 1, INT_MAX, &options->seconds);
    case OPTION_ROUNDS:
        return parse_number("--rounds", text, 1, INT_MAX, &options->rounds);
    case OPTION_SEED:
        return parse_number("--seed", text, 0, INT_MAX, &options->seed);
    case 'e':
        return parse_size("-e", text, 1, &options->max_bytes);
    case OPTION_WORD:
        usage_error("unexpected \"%s\"", text);
        return false;
    default:
        options->help |= option == 'h';
        return option != OPTION_BAD;
    }
}

static bool parse_options(int argc, char **argv, struct stress_options *options) {
    static const struct option table[] = {{"seconds", required_argument, NULL, 's'},
                                          {"rounds", required_argument, NULL, OPTION_ROUNDS},
                                          {"seed", required_argument, NULL, OPTION_SEED},
                                          {"maxbytes", required_argument, NULL, 'e'},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    *options = (struct stress_options){.seed = NO_SEED, .max_bytes = DEFAULT_MAX_BYTES};
    for (int option; (option = next_option(argc, argv, table)) != OPTION_END;)
        if (!take_option(option, optarg, options))
            return false;
    if (!options->seconds && !options->rounds)
        options->seconds = DEFAULT_SECONDS;
    return optind == argc || take_option(OPTION_WORD, argv[optind], options);
}

static ncclResult_t agree_on_seed(struct stress *stress, int given) {
    uint32_t seed = (uint32_t)given;
    ncclResult_t result = given == NO_SEED ? tutti_random(&seed, sizeof seed) : ncclSuccess;
    if (!result)
        result = ncclBroadcast(&seed, &seed, 1, ncclUint32, 0, stress->bench.call.comm, NULL);
    stress->request.seed = seed & INT_MAX;
    return result;
}

static void count_calls(struct stress *stress, struct totals *totals) {
    const struct round *round = &stress->round;
    uint64_t passes = (uint64_t)round->pass_count;
    for (const struct drawn_call *call = round->calls; call < round->calls + round->call_count; call++) {
        totals->by_size[size_class_of(call->bytes)] += passes;
        totals->in_graphs += (uint64_t)__builtin_popcount(round->replays);
        totals->in_place += call->in_place * passes;
        totals->registered += round->registered * passes;
        stress->calls += passes;
    }
}

/* Any rank's clock ends the run for all. */
static ncclResult_t run_rounds(struct stress *stress, const struct stress_options *options, struct totals *totals) {
    struct vote *votes = calloc((size_t)stress->request.nranks, sizeof *votes);
    ncclResult_t result = votes ? ncclSuccess : TUTTI_OUT_OF_MEMORY("the ranks' votes");
    int64_t end = options->seconds ? tutti_real_time() + options->seconds * TUTTI_SECOND : TUTTI_NEVER;
    for (bool stops = false; !stops && !result;) {
        struct vote own = {0};
        draw_round(&stress->request, stress->rounds++, &stress->round);
        result = run_round(stress, &own.wrong);
        count_calls(stress, totals);
        own.wants_to_stop = own.wrong || tutti_real_time() >= end || stress->rounds == (uint64_t)options->rounds;
        if (!result)
            result = share(stress->bench.call.comm, &own, votes, sizeof own);
        /* This rank's own vote need not cross the links under test. */
        votes[stress->request.rank] = own;
        for (int rank = 0; rank < stress->request.nranks && !result; rank++) {
            totals->wrong += votes[rank].wrong;
            stops |= votes[rank].wants_to_stop != 0;
        }
    }
    free(votes);
    return result;
}

static void print_totals(const struct stress *stress, const struct totals *totals) {
    printf("# %" PRIu64 " calls in %" PRIu64 " rounds: %" PRIu64 " in graphs, %" PRIu64 " in place, %" PRIu64
           " on registered buffers\n",
           stress->calls, stress->rounds, totals->in_graphs, totals->in_place, totals->registered);
    printf("# Calls by size: %" PRIu64 " up to %d KiB, %" PRIu64 " up to %d KiB, %" PRIu64 " larger\n",
           totals->by_size[SMALL_CALL], LARGEST_SMALL_CALL >> 10, totals->by_size[MEDIUM_CALL],
           LARGEST_MEDIUM_CALL >> 10, totals->by_size[LARGE_CALL]);
    printf("# Out of bounds values : %" PRIu64 " %s\n", totals->wrong, totals->wrong ? "FAILED" : "OK");
}

static ncclResult_t run_and_report(struct stress *stress, const struct stress_options *options, struct totals *totals) {
    const struct round_request *request = &stress->request;
    if (request->rank != 0)
        return run_rounds(stress, options, totals);
    printf("# Tutti " TUTTI_VERSION ", %d ranks, calls of up to %zu bytes, seed %" PRIu64 "\n", request->nranks,
           request->max_bytes, request->seed);
    flush_output();
    ncclResult_t result = run_rounds(stress, options, totals);
    if (!result)
        print_totals(stress, totals);
    flush_output();
    if (result || totals->wrong)
        complain("to repeat it: tutti run -n %d -- tutti stress --seed %" PRIu64 " --rounds %" PRIu64 " -e %zu",
                 request->nranks, request->seed, stress->rounds, request->max_bytes);
    return result;
}

static int take_part(const struct stress_options *options, const struct tutti_job *job) {
    struct stress stress = {.request = {.max_bytes = options->max_bytes, .rank = job->rank, .nranks = job->nranks}};
    struct perf_options buffers = {.on_gpu = true, .max_bytes = 2 * arena_bytes(&stress.request)};
    struct totals totals = {0};
    ncclResult_t result = open_bench(&stress.bench, &buffers, job->local_rank);
    stress.bench.call.rank = job->rank;
    stress.bench.call.nranks = job->nranks;
    if (!result)
        result = join_launcher(&stress.bench.call.comm, false);
    if (!result)
        result = equip_stress(&stress);
    if (!result)
        result = agree_on_seed(&stress, options->seed);
    if (!result)
        result = run_and_report(&stress, options, &totals);
    int status = result ? library_error() : totals.wrong ? EXIT_FAILURE : EXIT_SUCCESS;
    unequip_stress(&stress);
    if (leave_control(stress.bench.call.comm, result != ncclSuccess) && !status)
        status = library_error();
    close_bench(&stress.bench);
    return status;
}

int stress_command(int argc, char **argv) {
    struct stress_options options;
    struct tutti_settings settings;
    struct tutti_job job;
    if (!parse_options(argc, argv, &options))
        return EXIT_USAGE;
    if (options.help) {
        puts(help);
        return EXIT_SUCCESS;
    }
    if (tutti_settings_load(&settings) != ncclSuccess)
        return library_error();
    bool is_ready = !tutti_job_find(&settings, &job) && !open_gpu_runtime(settings.gpu);
    tutti_settings_free(&settings);
    return is_ready ? take_part(&options, &job) : library_error();
}
