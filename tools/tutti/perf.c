/* `tutti perf`: goes through the collectives, types, operators, roots and sizes that the options ask for. */
#include "core/launcher/job.h"
#include "core/util/system.h"
#include "kernels/cpu/reduce.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/output.h"
#include "tools/tutti/perf_control.h"
#include "tools/tutti/perf_library.h"
#include "tools/tutti/perf_measure.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

/* One for each thread. Only the first of the job begins its report. */
struct sweep {
    struct worker worker;
    struct report report;
    struct row row;
    pthread_t thread;
    int status;
};

struct range {
    int first, end;
};

static struct range range_of(int choice, int count) {
    return choice == PERF_ALL ? (struct range){0, count} : (struct range){choice, choice + 1};
}

static ncclResult_t measure_row(struct sweep *sweep, size_t bytes) {
    const struct perf_options *options = sweep->worker.options;
    const struct call *call = &sweep->worker.benches->call;
    struct row row = sweep->row;
    ncclResult_t result = ncclSuccess;
    if (options->placement != ONLY_IN_PLACE || !can_run_in_place(call->collective))
        result = measure(&sweep->worker, bytes, false, &row.out_of_place);
    if (!result && options->placement != ONLY_OUT_OF_PLACE && can_run_in_place(call->collective)) {
        if (options->delay)
            tutti_sleep(options->delay * TUTTI_MICROSECOND);
        result = measure(&sweep->worker, bytes, true, &row.in_place);
    }
    if (!result && options->reports_algorithm && sweep->worker.number == 0)
        result = find_algorithm(call, &row.algorithm);
    row.bytes = call_bytes(call);
    row.count = call->count;
    if (!result)
        report_row(&sweep->report, &row);
    return result;
}

static ncclResult_t sweep_sizes(struct sweep *sweep) {
    const struct perf_options *options = sweep->worker.options;
    ncclResult_t result = ncclSuccess;
    for (int64_t cycle = 0; (!options->cycles || cycle < options->cycles) && !result; cycle++) {
        sweep->row.cycle = cycle;
        for (size_t bytes = options->min_bytes; bytes <= options->max_bytes && !result;
             bytes = next_size(options, bytes))
            result = measure_row(sweep, bytes);
    }
    return result;
}

static ncclResult_t sweep_roots(struct sweep *sweep) {
    struct worker *worker = &sweep->worker;
    struct range roots = tutti_has_root(worker->benches->call.collective)
                             ? range_of(worker->options->root, worker->smallest_group)
                             : (struct range){-1, 0};
    ncclResult_t result = ncclSuccess;
    for (int root = roots.first; root < roots.end && !result; root++) {
        sweep->row.root = root;
        FOR_EACH_BENCH (bench, worker)
            bench->call.root = root;
        result = sweep_sizes(sweep);
    }
    return result;
}

static ncclResult_t sweep_operators(struct sweep *sweep) {
    struct worker *worker = &sweep->worker;
    sweep->row.op = "none";
    if (!tutti_reduces(worker->benches->call.collective))
        return sweep_roots(sweep);
    struct range ops = range_of(worker->options->op, TUTTI_LENGTH(tutti_op_names));
    bool host_is_fnuz = sweep->report.settings->fp8 == TUTTI_FP8_FNUZ;
    ncclResult_t result = ncclSuccess;
    for (int op = ops.first; op < ops.end && !result; op++) {
        sweep->row.op = tutti_op_names[op];
        FOR_EACH_BENCH (bench, worker)
            result =
                result ?: choose_operator(bench, op, worker->options->on_gpu ? bench->gpu.device.fnuz : host_is_fnuz);
        result = result ?: sweep_roots(sweep);
    }
    return result;
}

static ncclResult_t sweep_collectives_and_types(struct sweep *sweep) {
    struct range types = range_of(sweep->worker.options->type, ncclNumTypes);
    ncclResult_t result = ncclSuccess;
    for (int collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        if (!(sweep->worker.options->collectives >> collective & 1))
            continue;
        for (int type = types.first; type < types.end && !result; type++) {
            sweep->row = (struct row){.collective = tutti_collective_names[collective], .type = tutti_type_names[type]};
            FOR_EACH_BENCH (bench, &sweep->worker) {
                bench->call.collective = (enum tutti_collective)collective;
                bench->call.type = (ncclDataType_t)type;
            }
            result = sweep_operators(sweep);
        }
    }
    return result;
}

static ncclResult_t measure_memory(const struct bench *bench, struct report *report) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    report->peak_host_bytes = (uint64_t)usage.ru_maxrss << 10;
    return bench->options->on_gpu
               ? LIBRARY_CALL(ncclCommMemStats, bench->call.comm, ncclStatGpuMemTotal, &report->gpu_bytes)
               : ncclSuccess;
}

static ncclResult_t sweep_and_report(struct sweep *sweep) {
    const struct worker *worker = &sweep->worker;
    const struct perf_options *options = worker->options;
    struct report *report = &sweep->report;
    if (worker->number != 0)
        return sweep_collectives_and_types(sweep);
    report->nranks = worker->count * worker->bench_count;
    report->group_ranks = worker->benches->call.nranks;
    report->hosts = worker->hosts;
    report->gpu = options->on_gpu ? worker->benches->gpu.device.target : NULL;
    ncclResult_t result = options->on_gpu
                              ? measure_copy(&worker->benches->gpu, options->max_bytes, &report->copy_bandwidth)
                              : ncclSuccess;
    ncclResult_t beginning = begin_report(report);
    result = result ?: beginning ?: sweep_collectives_and_types(sweep);
    if (!result && options->reports_memory)
        result = measure_memory(worker->benches, report);
    if (!end_report(report, result ? tutti_last_error() : NULL))
        sweep->status = EXIT_FAILURE;
    return result;
}

static int give_verdict(const struct sweep *sweep) {
    const struct worker *worker = &sweep->worker;
    bool failed = sweep->status || sweep->report.wrong;
    for (int i = 0; i < worker->bench_count; i++) {
        uint64_t wrong = worker->benches[i].wrong;
        if (wrong)
            complain("wrong elements on rank %d: %" PRIu64, worker->number * worker->bench_count + i, wrong);
        failed |= wrong != 0;
    }
    /* nccl-tests allows this margin. */
    bool is_slow = sweep->report.mean_bus_bandwidth < 0.9 * worker->variables->least_bus_bandwidth;
    if (is_slow && worker->number == 0)
        complain("the mean bus bandwidth of %g GB/s is below 90%% of NCCL_TESTS_MIN_BW, which is %g",
                 sweep->report.mean_bus_bandwidth, worker->variables->least_bus_bandwidth);
    return failed || is_slow ? EXIT_FAILURE : EXIT_SUCCESS;
}

static void *take_part(void *argument) {
    struct sweep *sweep = argument;
    struct worker *worker = &sweep->worker;
    ncclResult_t result = join_job(worker);
    if (!result && worker->options->root >= worker->smallest_group) {
        sweep->status =
            usage_error("-r %d is not a rank: the last is %d", worker->options->root, worker->smallest_group - 1);
    } else {
        result = result ?: sweep_and_report(sweep);
        sweep->status = result ? library_error() : give_verdict(sweep);
    }
    if (leave_job(worker, result != ncclSuccess) && !sweep->status)
        sweep->status = library_error();
    return NULL;
}

static int run_threads(const struct sweep *model) {
    static struct sweep sweeps[PERF_MAX_THREADS];
    ncclComm_t controls[PERF_MAX_THREADS] = {NULL};
    const struct perf_options *options = model->worker.options;
    int started = 0, status = join_threads(controls, options->threads) ? library_error() : EXIT_SUCCESS;
    while (started < options->threads && !status) {
        struct sweep *sweep = &sweeps[started];
        *sweep = *model;
        sweep->worker.control = controls[started];
        sweep->worker.first_gpu += started * options->ranks_per_thread;
        const int error = pthread_create(&sweep->thread, NULL, take_part, sweep); /* as a program's own thread */
        if (error)
            complain("cannot start a thread: %s", strerror(error));
        status = error ? EXIT_FAILURE : EXIT_SUCCESS;
        started += !error;
    }
    for (int i = started; i < options->threads; i++)
        leave_control(controls[i], true);
    for (int i = 0; i < started; i++) {
        pthread_join(sweeps[i].thread, NULL);
        status = status ?: sweeps[i].status;
    }
    return status;
}

static ncclResult_t open_libraries(struct perf_options *options, enum tutti_gpu_choice choice) {
    ncclResult_t result = options->library ? load_library(options->library) : ncclSuccess;
    if (!result && options->prefers_gpu && !options->on_gpu)
        result = tutti_runtime_choose(choice, &options->on_gpu);
    return result || !options->on_gpu ? result : open_gpu_runtime(choice);
}

static int run_sweeps(struct perf_options *options, const struct perf_variables *variables,
                      const struct tutti_settings *settings) {
    struct tutti_job job;
    if (tutti_job_find(settings, &job) || open_libraries(options, (enum tutti_gpu_choice)settings->gpu))
        return library_error();
    int first_gpu = variables->first_gpu >= 0 ? variables->first_gpu
                                              : job.local_rank * options->threads * options->ranks_per_thread;
    struct sweep sweep = {.worker = {options, variables, .first_gpu = first_gpu},
                          .report = {.options = options, .settings = settings}};
    if (options->flushes_cache && job.rank == 0)
        complain("-F has no effect: the GPU's instruction cache is not flushed");
    if (options->threads > 1)
        return run_threads(&sweep);
    take_part(&sweep);
    return sweep.status;
}

int perf_command(int argc, char **argv) {
    struct perf_options options;
    struct perf_variables variables;
    struct tutti_settings settings;
    if (!parse_perf_options(argc, argv, &options))
        return EXIT_USAGE;
    if (options.help) {
        puts(perf_help);
        return EXIT_SUCCESS;
    }
    if (!read_perf_variables(&variables))
        return EXIT_USAGE;
    char seconds[16];
    snprintf(seconds, sizeof seconds, "%d", options.timeout);
    if (options.timeout)
        setenv("TUTTI_TIMEOUT", seconds, 1);
    if (tutti_settings_load(&settings) != ncclSuccess)
        return library_error();
    int status = run_sweeps(&options, &variables, &settings);
    tutti_settings_free(&settings);
    return status;
}
