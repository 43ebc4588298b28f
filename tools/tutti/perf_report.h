/* Rank 0 of `tutti perf` prints its report a row at a time, as nccl-tests' table or as one JSON object. */
#ifndef TUTTI_COMMAND_PERF_REPORT_H
#define TUTTI_COMMAND_PERF_REPORT_H

#include "core/util/settings.h"
#include "tools/tutti/perf_options.h"

struct host_name {
    char text[HOST_NAME_MAX + 1];
};

struct measurement {
    bool made;
    double microseconds;                       /* per call, averaged over the ranks */
    double algorithm_bandwidth, bus_bandwidth; /* GB/s */
    uint64_t wrong;                            /* elements, on all ranks and in all checks */
};

struct row {
    const char *collective, *type, *op;
    int root;
    size_t bytes, count;
    struct measurement out_of_place, in_place;
};

struct report {
    const struct perf_options *options;
    const struct tutti_settings *settings;
    int nranks;
    const struct host_name *hosts; /* of each rank */
    const char *gpu;               /* rank 0's target, or null */
    double copy_bandwidth;         /* within that GPU, in GB/s */
    /* The rest sums up the rows that have been printed. */
    const char *last_collective;
    uint64_t wrong;
    double mean_bus_bandwidth, measurements;
};

struct report_format {
    void (*begin)(const struct report *report);
    void (*add_row)(const struct report *report, const struct row *row);
    /* `error` is null unless a failure has cut the sweep short. */
    void (*end)(const struct report *report, const char *error);
};

extern const struct report_format table_format, json_format;

#endif
