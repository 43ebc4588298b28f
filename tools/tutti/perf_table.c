/* The report of `tutti perf` as a table. Scripts that parse nccl-tests rely on the columns and the last two lines.
 * It always goes to stdout. */
#include "tools/tutti/output.h"
#include "tools/tutti/perf_library.h"
#include "tools/tutti/perf_report.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define CALL_COLUMNS "#%11s  %12s  %8s  %6s  %6s"
#define MEASUREMENT_COLUMNS "  %9s  %6s  %6s  %6s"
#define SPREAD_COLUMNS "  %9s  %9s  %9s  %6s"
#define ALGORITHM_COLUMNS "  %17s  %6s  %9s"

static void print_hosts(const struct report *report) {
    for (int first = 0, end = 1; end <= report->nranks; end++) {
        if (end < report->nranks && strcmp(host_of(report, end), host_of(report, first)) == 0)
            continue;
        if (end - first == 1)
            print_escaped_line("# Rank %d on %s", first, host_of(report, first));
        else
            print_escaped_line("# Ranks %d-%d on %s", first, end - 1, host_of(report, first));
        first = end;
    }
}

static void begin(const struct report *report, FILE *file) {
    const struct perf_options *options = report->options;
    printf("# %s, %s buffers; calls per size: %d to warm up, %d timed, %d checked\n", library.name,
           options->on_gpu   ? "GPU"
           : options->mapped ? "mapped"
                             : "ordinary",
           options->warmups, options->iterations, options->checks);
    if (options->calls_per_iteration > 1)
        printf("# Each call to warm up or to time is a group of %d\n", options->calls_per_iteration);
    if (options->graph_launches)
        printf("# Launches of the timed calls' graph: %d\n", options->graph_launches);
    print_hosts(report);
    if (report->group_ranks < report->nranks)
        printf("# The ranks work in groups. Sizes and bandwidths are for rank 0's, which has %d\n",
               report->group_ranks);
    if (report->gpu)
        print_escaped_line("# Rank 0's GPU is a %s, which copies %zu bytes within its memory at %.1f GB/s", report->gpu,
                           options->max_bytes, report->copy_bandwidth);
}

static void print_heading(const struct perf_options *options, const char *collective) {
    int more = options->times_iterations ? 41 : 0;
    printf("#\n# %-50s%*s%*s\n", collective, 26 + more, "out-of-place", 33 + more, "in-place");
    printf(CALL_COLUMNS, "size", "count", "type", "redop", "root");
    for (int half = 0; half < 2; half++) {
        printf(MEASUREMENT_COLUMNS, options->reports_cpu_time ? "cputime" : "time", "algbw", "busbw", "#wrong");
        if (options->times_iterations)
            printf(SPREAD_COLUMNS, "i_min", "i_max", "i_p99", "i_cv%");
    }
    if (options->reports_algorithm)
        printf(ALGORITHM_COLUMNS, "algo", "proto", "nchannels");
    if (options->reports_timestamps)
        printf("  %19s", "timestamp");
    printf("\n" CALL_COLUMNS, "(B)", "(elements)", "", "", "");
    printf(MEASUREMENT_COLUMNS "%*s  %9s  %6s  %6s\n", "(us)", "(GB/s)", "(GB/s)", "", more, "", "(us)", "(GB/s)",
           "(GB/s)");
}

static void print_spread(const struct measurement *measurement) {
    const struct spread *spread = &measurement->spread;
    if (measurement->made)
        printf("  %9.2f  %9.2f  %9.2f  %6.1f", spread->shortest, spread->longest, spread->percentile_99,
               spread->variation);
    else
        printf(SPREAD_COLUMNS, "N/A", "N/A", "N/A", "N/A");
}

static void print_algorithm(const struct algorithm *algorithm) {
    if (algorithm->name)
        printf("  %17s  %6s  %9d", algorithm->name, algorithm->protocol, algorithm->channels);
    else
        printf(ALGORITHM_COLUMNS, "N/A", "N/A", "N/A");
}

static void print_timestamp(void) {
    char text[32];
    strftime(text, sizeof text, "%F %T", localtime_r(&(time_t){time(NULL)}, &(struct tm){0}));
    printf("  %s", text);
}

static void print_measurement(const struct report *report, const struct measurement *measurement) {
    if (!measurement->made) {
        printf(MEASUREMENT_COLUMNS, "N/A", "N/A", "N/A", "N/A");
        return;
    }
    printf("  %9.2f  %6.2f  %6.2f", measurement->microseconds, measurement->algorithm_bandwidth,
           measurement->bus_bandwidth);
    if (report->options->checks)
        printf("  %6" PRIu64, measurement->wrong);
    else
        printf("  %6s", "N/A");
}

static void add_row(const struct report *report, const struct row *row, FILE *file) {
    if (row->collective != report->last_collective)
        print_heading(report->options, row->collective);
    printf("%12zu  %12zu  %8s  %6s  %6d", row->bytes, row->count, row->type, row->op, row->root);
    for (int half = 0; half < 2; half++) {
        print_measurement(report, half ? &row->in_place : &row->out_of_place);
        if (report->options->times_iterations)
            print_spread(half ? &row->in_place : &row->out_of_place);
    }
    if (report->options->reports_algorithm)
        print_algorithm(&row->algorithm);
    if (report->options->reports_timestamps)
        print_timestamp();
    putchar('\n');
}

static void end(const struct report *report, const char *error, FILE *file) {
    if (error)
        return;
    if (report->options->reports_memory)
        printf("# Memory of rank 0: at most %" PRIu64 " bytes resident in its process, and %" PRIu64
               " bytes of GPU memory in its communicator\n",
               report->peak_host_bytes, report->gpu_bytes);
    const char *verdict = !report->options->checks ? "NOT CHECKED" : report->wrong ? "FAILED" : "OK";
    printf("# Out of bounds values : %" PRIu64 " %s\n", report->wrong, verdict);
    printf("# Avg bus bandwidth    : %g\n", report->mean_bus_bandwidth);
}

const struct report_format table_format = {begin, add_row, end};
