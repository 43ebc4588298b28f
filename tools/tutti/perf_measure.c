#include "tools/tutti/perf_measure.h"

#include "core/util/system.h"
#include "tools/tutti/perf_control.h"
#include "tools/tutti/perf_library.h"

#include <math.h>
#include <stdlib.h>

/* One worker's part of a measurement. The times are those of all timed calls together. */
struct tally {
    int64_t duration, cpu_duration;
    uint64_t wrong;
};

/* A run of iterations, and what it took. */
struct run {
    int iterations, calls_per_iteration;
    double *microseconds; /* of each iteration, or null */
    int64_t untimed;      /* in barriers */
};

static ncclResult_t await_gpus(const struct worker *worker) {
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < worker->bench_count && worker->options->on_gpu && !result; i++)
        result = await_gpu(&worker->benches[i].gpu, worker->benches[i].call.comm);
    return result;
}

static ncclResult_t issue_iteration(const struct worker *worker, const struct run *run, int iteration) {
    bool grouped = worker->bench_count > 1 || run->calls_per_iteration > 1;
    ncclResult_t result = begin_calls(grouped);
    for (int call = 0; call < run->calls_per_iteration && !result; call++)
        FOR_EACH_BENCH (bench, worker)
            result = result ?: issue_call(bench, iteration);
    return end_calls(grouped, result);
}

static ncclResult_t mark_gpus(const struct worker *worker, size_t mark) {
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < worker->bench_count && worker->options->on_gpu && !result; i++)
        result = mark_time(&worker->benches[i].gpu, mark);
    return result;
}

/* On GPUs, read_marks later replaces the host's time. */
static ncclResult_t time_iteration(const struct worker *worker, struct run *run, int iteration) {
    int64_t start = tutti_real_time();
    ncclResult_t result = mark_gpus(worker, 2 * (size_t)iteration) ?: issue_iteration(worker, run, iteration);
    run->microseconds[iteration] = (double)(tutti_real_time() - start) / TUTTI_MICROSECOND;
    return result ?: mark_gpus(worker, 2 * (size_t)iteration + 1);
}

static ncclResult_t wait_as_asked(const struct worker *worker, struct run *run) {
    int waiting = worker->options->waiting;
    ncclResult_t result = await_gpus(worker);
    if (result || waiting == WAIT_ONLY)
        return result;
    int64_t start = tutti_real_time();
    result = wait_for_all(worker->control);
    run->untimed += waiting == WAIT_AND_UNTIMED_BARRIER ? tutti_real_time() - start : 0;
    return result;
}

static ncclResult_t issue_run(const struct worker *worker, struct run *run) {
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < run->iterations && !result; i++) {
        result = run->microseconds ? time_iteration(worker, run, i) : issue_iteration(worker, run, i);
        if (!result && worker->options->waiting)
            result = wait_as_asked(worker, run);
    }
    return result;
}

/* While a capture is open, ROCm before 6.1 lets no thread of the process wait for a GPU. So all capture together. */
static ncclResult_t capture_run(const struct worker *worker, struct run *run) {
    if (!worker->options->graph_launches)
        return ncclSuccess;
    FOR_EACH_BENCH (bench, worker)
        drop_graph(&bench->gpu);
    ncclResult_t result = wait_for_all(worker->control);
    int begun = 0;
    while (!result && begun < worker->bench_count && !(result = begin_graph(&worker->benches[begun].gpu)))
        begun++;
    result = result ?: issue_run(worker, run);
    for (int i = 0; i < begun; i++)
        result = end_graph(&worker->benches[i].gpu, result);
    return result ?: wait_for_all(worker->control);
}

/* With graphs, it launches those that were captured last. */
static ncclResult_t start_run(const struct worker *worker, struct run *run, int launches) {
    if (!worker->options->graph_launches)
        return issue_run(worker, run);
    ncclResult_t result = ncclSuccess;
    for (int launch = 0; launch < launches && !result; launch++)
        FOR_EACH_BENCH (bench, worker)
            result = result ?: launch_graph(&bench->gpu);
    return result;
}

static ncclResult_t fill_all(const struct worker *worker) {
    ncclResult_t result = ncclSuccess;
    FOR_EACH_BENCH (bench, worker)
        result = result ?: fill_anew(bench);
    return result;
}

/* The wait at the end keeps a rank that is through from taking the CPU, with its check, from one that is not. */
static ncclResult_t time_calls(const struct worker *worker, struct run *run, struct tally *tally) {
    const struct perf_options *options = worker->options;
    struct run warm_up = {options->warmups, .calls_per_iteration = options->calls_per_iteration};
    ncclResult_t result = fill_all(worker) ?: capture_run(worker, run);
    if (!result && options->warmups)
        result = start_run(worker, &warm_up, 1) ?: await_gpus(worker);
    result = result ?: wait_for_all(worker->control);
    int64_t start = tutti_real_time();
    result = result ?: start_run(worker, run, options->graph_launches);
    tally->cpu_duration = tutti_real_time() - start - run->untimed;
    result = result ?: await_gpus(worker);
    tally->duration = tutti_real_time() - start - run->untimed;
    return result ?: wait_for_all(worker->control);
}

static ncclResult_t check_calls(const struct worker *worker, struct tally *tally) {
    struct run run = {.iterations = 1, .calls_per_iteration = 1};
    ncclResult_t result = worker->options->checks ? capture_run(worker, &run) : ncclSuccess;
    for (int i = 0; i < worker->options->checks && !result; i++) {
        result = fill_all(worker) ?: start_run(worker, &run, 1) ?: await_gpus(worker);
        FOR_EACH_BENCH (bench, worker) {
            uint64_t before = bench->wrong;
            result = result ?: check_output(bench);
            tally->wrong += bench->wrong - before;
        }
    }
    return result;
}

static double combine_times(int average, double so_far, double time, int count) {
    if (average == MEAN_TIME)
        return so_far + (time - so_far) / count;
    return count == 1 || (average == SHORTEST_TIME && time < so_far) || (average == LONGEST_TIME && time > so_far)
               ? time
               : so_far;
}

static ncclResult_t sum_up(const struct worker *worker, const struct tally *own, struct measurement *sum) {
    const struct perf_options *options = worker->options;
    struct tally *tallies = calloc((size_t)worker->count, sizeof *tallies);
    ncclResult_t result =
        tallies ? share(worker->control, own, tallies, sizeof *own) : TUTTI_OUT_OF_MEMORY("the ranks' times");
    double calls = (double)options->iterations * options->calls_per_iteration * (options->graph_launches ?: 1);
    double duration = 0, cpu_duration = 0;
    for (int i = 0; i < worker->count && !result; i++) {
        duration = combine_times(options->average, duration, (double)tallies[i].duration / calls, i + 1);
        cpu_duration = combine_times(options->average, cpu_duration, (double)tallies[i].cpu_duration / calls, i + 1);
        sum->wrong += tallies[i].wrong;
    }
    free(tallies);
    sum->microseconds = (options->reports_cpu_time ? cpu_duration : duration) / TUTTI_MICROSECOND;
    /* A byte per nanosecond is a GB/s. */
    sum->algorithm_bandwidth = duration > 0 ? (double)call_bytes(&worker->benches->call) / duration : 0;
    sum->bus_bandwidth = sum->algorithm_bandwidth * bus_factor(&worker->benches->call);
    return result;
}

static ncclResult_t read_marks(const struct worker *worker, const struct run *run) {
    ncclResult_t result = ncclSuccess;
    for (int iteration = 0; iteration < run->iterations && worker->options->on_gpu && !result; iteration++) {
        run->microseconds[iteration] = 0;
        FOR_EACH_BENCH (bench, worker) {
            double microseconds = 0;
            result = result ?: time_after_mark(&bench->gpu, 2 * (size_t)iteration, &microseconds);
            run->microseconds[iteration] = fmax(run->microseconds[iteration], microseconds);
        }
    }
    return result;
}

static int compare_times(const void *first, const void *second) {
    return (*(const double *)first > *(const double *)second) - (*(const double *)first < *(const double *)second);
}

/* An iteration lasts as long as on its slowest rank. */
static ncclResult_t find_spread(const struct worker *worker, const struct run *run, struct spread *spread) {
    double *times = run->microseconds + worker->options->skipped_iterations, mean = 0, variance = 0;
    size_t count = (size_t)(run->iterations - worker->options->skipped_iterations);
    ncclResult_t result = ncclAllReduce(times, times, count, ncclFloat64, ncclMax, worker->control, NULL);
    for (size_t i = 0; i < count; i++) {
        times[i] /= run->calls_per_iteration;
        mean += times[i] / (double)count;
    }
    for (size_t i = 0; i < count; i++)
        variance += (times[i] - mean) * (times[i] - mean) / (double)count;
    qsort(times, count, sizeof *times, compare_times);
    *spread = (struct spread){times[0], times[count - 1], times[count - 1 - count / 100],
                              mean > 0 ? 100 * sqrt(variance) / mean : 0};
    return result;
}

ncclResult_t measure(struct worker *worker, size_t bytes, bool in_place, struct measurement *measurement) {
    const struct perf_options *options = worker->options;
    struct run run = {options->iterations, .calls_per_iteration = options->calls_per_iteration};
    if (options->times_iterations && !(run.microseconds = calloc((size_t)run.iterations, sizeof *run.microseconds)))
        return TUTTI_OUT_OF_MEMORY("the iterations' times");
    FOR_EACH_BENCH (bench, worker)
        place_buffers(bench, bytes, in_place);
    struct tally own = {0};
    *measurement = (struct measurement){.made = true};
    ncclResult_t result = time_calls(worker, &run, &own);
    if (!result && run.microseconds)
        result = read_marks(worker, &run) ?: find_spread(worker, &run, &measurement->spread);
    free(run.microseconds);
    return result ?: check_calls(worker, &own) ?: sum_up(worker, &own, measurement);
}
