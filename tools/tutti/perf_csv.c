/* The report of `tutti perf` as CSV, with the columns of rccl-tests and a line for each measurement. */
#include "tools/tutti/perf_report.h"

#include <inttypes.h>
#include <string.h>

static void begin(const struct report *report, FILE *file) {
    fputs("numCycle,collective,nodes,ranks,ranksPerNode,gpusPerRank,size,type,redop,inplace,time,algbw,busbw,#wrong\n",
          file);
}

/* Here, as in rccl-tests, a rank is a process. */
static void add_measurement(const struct report *report, const struct row *row, bool in_place, FILE *file) {
    const struct measurement *measurement = in_place ? &row->in_place : &row->out_of_place;
    if (!measurement->made)
        return;
    int process_ranks = report->options->threads * report->options->ranks_per_thread;
    int processes = report->nranks / process_ranks, local_processes = 1;
    for (int process = 1; process < processes; process++)
        local_processes += strcmp(host_of(report, process * process_ranks), host_of(report, 0)) == 0;
    fprintf(file, "%" PRId64 ",%s,%d,%d,%d,%d,%zu,%s,%s,%d,%g,%g,%g,", row->cycle, row->collective,
            processes / local_processes, processes, local_processes, process_ranks, row->bytes, row->type, row->op,
            in_place, measurement->microseconds, measurement->algorithm_bandwidth, measurement->bus_bandwidth);
    if (report->options->checks)
        fprintf(file, "%" PRIu64 "\n", measurement->wrong);
    else
        fputs("N/A\n", file);
}

static void add_row(const struct report *report, const struct row *row, FILE *file) {
    add_measurement(report, row, false, file);
    add_measurement(report, row, true, file);
}

static void end(const struct report *report, const char *error, FILE *file) {
}

const struct report_format csv_format = {begin, add_row, end};
