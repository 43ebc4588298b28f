/* A worker is one thread of `tutti perf`. It drives a bench for each of its ranks, and owns their communicators.
 *
 * All workers of a job call these functions together. After a failure, the library's last error has the cause. */
#ifndef TUTTI_COMMAND_PERF_WORKER_H
#define TUTTI_COMMAND_PERF_WORKER_H

#include "tools/tutti/perf_bench.h"
#include "tools/tutti/perf_report.h"
#include "tools/tutti/perf_variables.h"

struct worker {
    /* The caller sets these. `control` is null, or made already by join_threads. */
    const struct perf_options *options;
    const struct perf_variables *variables;
    ncclComm_t control; /* It has a rank for each worker. In the simplest job it also carries the calls under test. */
    int first_gpu;

    int number, count; /* among the job's workers */
    struct bench *benches;
    int bench_count;
    struct host_name *hosts; /* of each worker */
    int smallest_group;      /* in ranks */
};

#define FOR_EACH_BENCH(bench, worker)                                                                                  \
    for (struct bench * (bench) = (worker)->benches; (bench) < (worker)->benches + (worker)->bench_count; (bench)++)

/* Call leave_job even after a failure. It then aborts the communicators, so that no rank waits for these ones. */
ncclResult_t join_job(struct worker *worker);
ncclResult_t leave_job(struct worker *worker, bool failed);

#endif
