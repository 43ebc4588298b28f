/* This module parses the command line of `tutti perf`. */
#ifndef TUTTI_COMMAND_PERF_OPTIONS_H
#define TUTTI_COMMAND_PERF_OPTIONS_H

#include <stdbool.h>
#include <stddef.h>

enum { PERF_ALL = -1, PERF_MAX_THREADS = 256 };

struct perf_options {
    unsigned collectives; /* a bit for each */
    int type, op, root;   /* each may be PERF_ALL */
    size_t min_bytes, max_bytes;
    size_t step_bytes; /* used if step_factor is 1 */
    int step_factor;
    int iterations, warmups, checks;
    int threads;
    bool json, mapped, help;
    bool on_gpu, graph, registers;
    const char *library; /* to load and drive in place of Tutti, or null */
};

extern const char perf_help[];

/* Returns false after printing a usage error. */
bool parse_perf_options(int argc, char **argv, struct perf_options *options);
/* Returns the sweep's next size, which is above max_bytes once the sweep is over. */
size_t next_size(const struct perf_options *options, size_t bytes);

#endif
