/* `tutti perf`: goes through the collectives, types, operators, roots and sizes that the options ask for. */
#include "kernels/cpu/reduce.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/output.h"
#include "tools/tutti/perf_bench.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

struct sweep {
    struct perf_options options;
    struct tutti_settings settings;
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
    if (result || !sweep->format)
        return result;
    row.bytes = call_bytes(call);
    row.count = call->count;
    sweep->format->add_row(&sweep->report, &row);
    flush_output();
    sweep->report.last_collective = row.collective;
    count_in(&sweep->report, &row.out_of_place);
    count_in(&sweep->report, &row.in_place);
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
        result = choose_operator(&sweep->bench, op, sweep->settings.fp8 == TUTTI_FP8_FNUZ);
        if (!result)
            result = sweep_roots_and_sizes(sweep, tutti_op_names[op]);
    }
    return result;
}

static ncclResult_t sweep_collectives_and_types(struct sweep *sweep) {
    struct range collectives = range_of(sweep->options.collective, TUTTI_COLLECTIVE_COUNT);
    struct range types = range_of(sweep->options.type, ncclNumTypes);
    ncclResult_t result = ncclSuccess;
    for (int collective = collectives.first; collective < collectives.end && !result; collective++) {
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
    sweep->format->begin(&sweep->report);
    ncclResult_t result = sweep_collectives_and_types(sweep);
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
    ncclResult_t result = join_bench(bench, &sweep->options);
    if (!result && sweep->options.root >= bench->call.nranks) {
        status = usage_error("-r %d is not a rank: the last is %d", sweep->options.root, bench->call.nranks - 1);
    } else {
        if (!result)
            result = equip_bench(bench);
        if (!result)
            result = sweep_and_report(sweep);
        status = result ? library_error() : give_verdict(sweep);
    }
    leave_bench(bench, result != ncclSuccess);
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
    int status = take_part(&sweep);
    tutti_settings_free(&sweep.settings);
    return status;
}
