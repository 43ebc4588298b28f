/* `tutti perf`: goes through the collectives, types, operators, roots and sizes that the options ask for. */
#include "core/launcher/job.h"
#include "core/util/system.h"
#include "kernels/cpu/reduce.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/output.h"
#include "tools/tutti/perf_bench.h"
#include "tools/tutti/perf_library.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

struct sweep {
    struct perf_options options;
    struct tutti_settings settings;
    struct tutti_job job;
    ncclComm_t comm; /* of a thread; null for a process */
    int number;
    int status;
    struct bench bench;
    struct report report;
    const struct report_format *format; /* null on the ranks that print nothing */
};

struct range {
    int first, end;
};

static struct range range_of(int choice, int count) {
    return choice == PERF_ALL ? (struct range){0, count} : (struct range){choice, choice + 1};
}

static void count_in(struct report *report, const struct measurement *measurement) {
    if (!measurement->made)
        return;
    report->wrong += measurement->wrong;
    report->mean_bus_bandwidth += (measurement->bus_bandwidth - report->mean_bus_bandwidth) / ++report->measurements;
}

static ncclResult_t measure_row(struct sweep *sweep, const char *op_name, size_t bytes) {
    const struct call *call = &sweep->bench.call;
    struct row row = {.collective = tutti_collective_names[call->collective],
                      .type = tutti_type_names[call->type],
                      .op = op_name,
                      .root = call->root};
    ncclResult_t result = measure(&sweep->bench, bytes, false, &row.out_of_place);
    if (!result && can_run_in_place(call->collective))
        result = measure(&sweep->bench, bytes, true, &row.in_place);
    if (result)
        return result;
    count_in(&sweep->report, &row.out_of_place);
    count_in(&sweep->report, &row.in_place);
    if (!sweep->format)
        return ncclSuccess;
    row.bytes = call_bytes(call);
    row.count = call->count;
    sweep->format->add_row(&sweep->report, &row);
    flush_output();
    sweep->report.last_collective = row.collective;
    return ncclSuccess;
}

static ncclResult_t sweep_roots_and_sizes(struct sweep *sweep, const char *op_name) {
    const struct perf_options *options = &sweep->options;
    struct call *call = &sweep->bench.call;
    struct range roots =
        tutti_has_root(call->collective) ? range_of(options->root, call->nranks) : (struct range){-1, 0};
    ncclResult_t result = ncclSuccess;
    for (call->root = roots.first; call->root < roots.end && !result; call->root++)
        for (size_t bytes = options->min_bytes; bytes <= options->max_bytes && !result;
             bytes = next_size(options, bytes))
            result = measure_row(sweep, op_name, bytes);
    return result;
}

static ncclResult_t sweep_operators(struct sweep *sweep) {
    if (!tutti_reduces(sweep->bench.call.collective))
        return sweep_roots_and_sizes(sweep, "none");
    struct range ops = range_of(sweep->options.op, TUTTI_LENGTH(tutti_op_names));
    ncclResult_t result = ncclSuccess;
    for (int op = ops.first; op < ops.end && !result; op++) {
        result = choose_operator(&sweep->bench, op,
                                 sweep->options.on_gpu ? sweep->bench.gpu.device.fnuz
                                                       : sweep->settings.fp8 == TUTTI_FP8_FNUZ);
        if (!result)
            result = sweep_roots_and_sizes(sweep, tutti_op_names[op]);
    }
    return result;
}

static ncclResult_t sweep_collectives_and_types(struct sweep *sweep) {
    struct range types = range_of(sweep->options.type, ncclNumTypes);
    ncclResult_t result = ncclSuccess;
    for (int collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++) {
        if (!(sweep->options.collectives >> collective & 1))
            continue;
        for (int type = types.first; type < types.end && !result; type++) {
            sweep->bench.call.collective = (enum tutti_collective)collective;
            sweep->bench.call.type = (ncclDataType_t)type;
            result = sweep_operators(sweep);
        }
    }
    return result;
}

static ncclResult_t sweep_and_report(struct sweep *sweep) {
    const struct bench *bench = &sweep->bench;
    if (bench->call.rank != 0)
        return sweep_collectives_and_types(sweep);
    sweep->format = sweep->options.json ? &json_format : &table_format;
    sweep->report = (struct report){
        .options = &sweep->options, .settings = &sweep->settings, .nranks = bench->call.nranks, .hosts = bench->hosts};
    sweep->report.gpu = sweep->options.on_gpu ? bench->gpu.device.target : NULL;
    ncclResult_t result = sweep->options.on_gpu
                              ? measure_copy(&bench->gpu, sweep->options.max_bytes, &sweep->report.copy_bandwidth)
                              : ncclSuccess;
    sweep->format->begin(&sweep->report);
    if (!result)
        result = sweep_collectives_and_types(sweep);
    sweep->format->end(&sweep->report, result ? tutti_last_error() : NULL);
    flush_output();
    return result;
}

static int give_verdict(const struct sweep *sweep) {
    uint64_t own_wrong = sweep->bench.own_wrong;
    if (own_wrong)
        complain("wrong elements on rank %d: %" PRIu64, sweep->bench.call.rank, own_wrong);
    return own_wrong || sweep->report.wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int take_part(struct sweep *sweep) {
    struct bench *bench = &sweep->bench;
    int status;
    ncclResult_t result = join_bench(bench, &sweep->options, sweep->comm, sweep->number);
    if (!result && sweep->options.root >= bench->call.nranks) {
        status = usage_error("-r %d is not a rank: the last is %d", sweep->options.root, bench->call.nranks - 1);
    } else {
        if (!result)
            result = equip_bench(bench);
        if (!result)
            result = sweep_and_report(sweep);
        status = result ? library_error() : give_verdict(sweep);
    }
    return leave_bench(bench, result != ncclSuccess) && !status ? library_error() : status;
}

static void *take_part_in_thread(void *argument) {
    struct sweep *sweep = argument;
    sweep->status = take_part(sweep);
    return NULL;
}

static int run_threads(const struct sweep *model) {
    static struct sweep sweeps[PERF_MAX_THREADS];
    ncclComm_t comms[PERF_MAX_THREADS] = {NULL};
    pthread_t threads[PERF_MAX_THREADS];
    int devices[PERF_MAX_THREADS], count = model->options.threads, started = 0, status = EXIT_SUCCESS;
    if (model->job.nranks > 1)
        return usage_error("-t makes a job of its own, so it cannot run under a launcher");
    bool has_gpu = false;
    ncclResult_t result = tutti_runtime_choose((enum tutti_gpu_choice)model->settings.gpu, &has_gpu);
    for (int rank = 0; rank < count; rank++)
        devices[rank] = has_gpu ? rank % tutti_runtime.device_count : rank;
    if (!result)
        result = ncclCommInitAll(comms, count, devices);
    if (result)
        return library_error();
    for (; started < count; started++) {
        sweeps[started] = *model;
        sweeps[started].comm = comms[started];
        sweeps[started].number = started;
        if (tutti_thread_start(&threads[started], "tutti-perf", take_part_in_thread, &sweeps[started])) {
            status = library_error();
            break;
        }
    }
    for (int rank = started; rank < count; rank++)
        ncclCommAbort(comms[rank]);
    for (int rank = 0; rank < started; rank++) {
        pthread_join(threads[rank], NULL);
        status = status ? status : sweeps[rank].status;
    }
    return status;
}

int perf_command(int argc, char **argv) {
    struct sweep sweep = {0};
    if (!parse_perf_options(argc, argv, &sweep.options))
        return EXIT_USAGE;
    if (sweep.options.help) {
        puts(perf_help);
        return EXIT_SUCCESS;
    }
    if (tutti_settings_load(&sweep.settings) != ncclSuccess)
        return library_error();
    ncclResult_t result = tutti_job_find(&sweep.settings, &sweep.job);
    sweep.number = sweep.job.local_rank;
    if (!result && sweep.options.library)
        result = load_library(sweep.options.library);
    int status = result || (sweep.options.on_gpu && open_gpu_runtime(sweep.settings.gpu)) ? library_error()
                 : sweep.options.threads > 1                                              ? run_threads(&sweep)
                                                                                          : take_part(&sweep);
    tutti_settings_free(&sweep.settings);
    return status;
}
