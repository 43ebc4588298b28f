/* This module parses the command line of `tutti perf`, which has the flags of nccl-tests and rccl-tests. */
#ifndef TUTTI_COMMAND_PERF_OPTIONS_H
#define TUTTI_COMMAND_PERF_OPTIONS_H

#include <stdbool.h>
#include <stddef.h>

enum { PERF_ALL = -1, PERF_UNSET = -2, PERF_MAX_THREADS = 256, PERF_MAX_GPUS = 64 };

/* The values of -a, -z, -R and -O are nccl-tests' and rccl-tests'. */
enum { TIME_OF_RANK_0, MEAN_TIME, SHORTEST_TIME, LONGEST_TIME };
enum { NO_WAIT, WAIT_AND_BARRIER, WAIT_ONLY, WAIT_AND_UNTIMED_BARRIER };
enum { UNREGISTERED, REGISTERED, SYMMETRIC };
enum { ONLY_IN_PLACE, ONLY_OUT_OF_PLACE };
enum { COARSE_MEMORY, FINE_MEMORY, PINNED_MEMORY, MANAGED_MEMORY };
enum { ON_HOST, ON_GPU };
enum { CSV_OUTPUT, JSON_OUTPUT };

struct perf_options {
    unsigned collectives; /* a bit for each */
    int type, op, root;   /* each may be PERF_ALL */
    size_t min_bytes, max_bytes;
    size_t step_bytes; /* used if step_factor is 1 */
    int step_factor;
    int iterations, warmups, checks;
    int calls_per_iteration;
    int cycles; /* 0 for no end */
    int threads, ranks_per_thread;
    int average, waiting, registration, memory;
    int placement, cta_policy, device, output_format; /* each may be PERF_UNSET */
    int graph_launches;
    int first_element;      /* that the calls use in each buffer */
    int skipped_iterations; /* of those that are timed one by one */
    int timeout;            /* in seconds, or 0 */
    int delay;              /* in microseconds, before the calls in place */
    /* These are on if they are not 0. */
    int null_stream, rotates, times_iterations, reports_cpu_time, reports_timestamps, reports_memory, reports_algorithm;
    int device_implementation, flushes_cache, without_effect;
    bool json, mapped, help;
    bool on_gpu;
    bool prefers_gpu;    /* -g was given, and --device was not */
    const char *library; /* to load and drive in place of Tutti, or null */
    const char *json_file, *output_file;
};

extern const char perf_help[];

/* Returns false after printing a usage error. */
bool parse_perf_options(int argc, char **argv, struct perf_options *options);
/* Returns the sweep's next size, which is above max_bytes once the sweep is over. */
size_t next_size(const struct perf_options *options, size_t bytes);

#endif
