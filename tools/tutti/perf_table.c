/* The report of `tutti perf` as a table. Scripts that parse nccl-tests rely on the columns and the last two lines. */
#include "tools/tutti/output.h"
#include "tools/tutti/perf_library.h"
#include "tools/tutti/perf_report.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define CALL_COLUMNS "#%11s  %12s  %8s  %6s  %6s"
#define MEASUREMENT_COLUMNS "  %9s  %6s  %6s  %6s"

static void print_hosts(const struct report *report) {
    for (int first = 0, end = 1; end <= report->nranks; end++) {
        if (end < report->nranks && strcmp(report->hosts[end].text, report->hosts[first].text) == 0)
            continue;
        if (end - first == 1)
            print_escaped_line("# Rank %d on %s", first, report->hosts[first].text);
        else
            print_escaped_line("# Ranks %d-%d on %s", first, end - 1, report->hosts[first].text);
        first = end;
    }
}

static void begin(const struct report *report) {
    const struct perf_options *options = report->options;
    printf("# %s, %s buffers; calls per size: %d to warm up, %d timed, %d checked\n", library.name,
           options->on_gpu   ? "GPU"
           : options->mapped ? "mapped"
                             : "ordinary",
           options->warmups, options->iterations, options->checks);
    print_hosts(report);
    if (report->gpu)
        print_escaped_line("# Rank 0's GPU is a %s, which copies %zu bytes within its memory at %.1f GB/s", report->gpu,
                           options->max_bytes, report->copy_bandwidth);
}

static void print_heading(const char *collective) {
    printf("#\n# %-50s%26s%33s\n", collective, "out-of-place", "in-place");
    printf(CALL_COLUMNS, "size", "count", "type", "redop", "root");
    for (int half = 0; half < 2; half++)
        printf(MEASUREMENT_COLUMNS, "time", "algbw", "busbw", "#wrong");
    printf("\n" CALL_COLUMNS, "(B)", "(elements)", "", "", "");
    printf(MEASUREMENT_COLUMNS "  %9s  %6s  %6s\n", "(us)", "(GB/s)", "(GB/s)", "", "(us)", "(GB/s)", "(GB/s)");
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

static void add_row(const struct report *report, const struct row *row) {
    if (row->collective != report->last_collective)
        print_heading(row->collective);
    printf("%12zu  %12zu  %8s  %6s  %6d", row->bytes, row->count, row->type, row->op, row->root);
    print_measurement(report, &row->out_of_place);
    print_measurement(report, &row->in_place);
    putchar('\n');
}

static void end(const struct report *report, const char *error) {
    if (error)
        return;
    const char *verdict = !report->options->checks ? "NOT CHECKED" : report->wrong ? "FAILED" : "OK";
    printf("# Out of bounds values : %" PRIu64 " %s\n", report->wrong, verdict);
    printf("# Avg bus bandwidth    : %g\n", report->mean_bus_bandwidth);
}

const struct report_format table_format = {begin, add_row, end};
