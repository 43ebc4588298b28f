/* Rank 0 of `tutti perf` prints its report a row at a time, as nccl-tests' table, as one JSON object or as CSV. */
#ifndef TUTTI_COMMAND_PERF_REPORT_H
#define TUTTI_COMMAND_PERF_REPORT_H

#include "core/util/settings.h"
#include "tools/tutti/perf_call.h"
#include "tools/tutti/perf_options.h"

#include <stdio.h>

struct host_name {
    char text[HOST_NAME_MAX + 1];
};

/* Of the iterations' times per call. */
struct spread {
    double shortest, longest, percentile_99; /* in microseconds */
    double variation;                        /* the standard deviation, in percent of the mean */
};

struct measurement {
    bool made;
    double microseconds;                       /* per call */
    double algorithm_bandwidth, bus_bandwidth; /* GB/s */
    uint64_t wrong;                            /* elements, on all ranks and in all checks */
    struct spread spread;
};

struct row {
    const char *collective, *type, *op;
    int root;
    int64_t cycle;
    size_t bytes, count;
    struct algorithm algorithm;
    struct measurement out_of_place, in_place;
};

struct output {
    const struct report_format *format;
    FILE *file;
    const char *path; /* null for stdout */
    int error;
};

struct report {
    const struct perf_options *options;
    const struct tutti_settings *settings;
    int nranks, group_ranks;             /* of the job, and of rank 0's group */
    const struct host_name *hosts;       /* of each thread */
    const char *gpu;                     /* rank 0's target, or null */
    double copy_bandwidth;               /* within that GPU, in GB/s */
    uint64_t peak_host_bytes, gpu_bytes; /* of rank 0's process and communicator, at the end */
    struct output outputs[3];
    int output_count;
    /* The rest sums up the rows that have been printed. */
    const char *last_collective;
    uint64_t wrong;
    double mean_bus_bandwidth, measurements;
};

struct report_format {
    void (*begin)(const struct report *report, FILE *file);
    void (*add_row)(const struct report *report, const struct row *row, FILE *file);
    /* `error` is null unless a failure has cut the sweep short. */
    void (*end)(const struct report *report, const char *error, FILE *file);
};

extern const struct report_format table_format, json_format, csv_format;

static inline const char *host_of(const struct report *report, int rank) {
    return report->hosts[rank / report->options->ranks_per_thread].text;
}

/* Opens the outputs that the options ask for. Call end_report even after a failure. */
ncclResult_t begin_report(struct report *report);
/* If the report has not begun, it only sums the row up. */
void report_row(struct report *report, const struct row *row);
/* Returns false, after printing the cause, if a file was not stored. */
bool end_report(struct report *report, const char *error);

#endif
