/* A bench is one rank of `tutti perf` or `tutti stress`. It owns the rank's communicator and buffers, and times the
 * calls.
 *
 * All ranks call these functions together. After a failure, the library's last error has the cause. */
#ifndef TUTTI_COMMAND_PERF_BENCH_H
#define TUTTI_COMMAND_PERF_BENCH_H

#include "tools/tutti/perf_check.h"
#include "tools/tutti/perf_gpu.h"
#include "tools/tutti/perf_report.h"

struct bench {
    const struct perf_options *options;
    ncclComm_t control; /* Tutti's, for barriers and results. It is call.comm too, unless a library is loaded. */
    struct call call;   /* the caller sets its collective, type and root */
    bool in_place;
    struct pattern pattern;
    void *buffers[2]; /* with a GPU, the data is made and checked here */
    struct perf_gpu gpu;
    void *registrations[2];
    struct host_name *hosts;
    struct tally *tallies;
    uint64_t own_wrong; /* kept apart from the total, which has travelled over the links under test */
};

/* Joins the job, and sets call.rank and call.nranks. `comm` is null, or a communicator that is made already. `number`
 * picks the GPU. Call leave_bench even after a failure. */
ncclResult_t join_bench(struct bench *bench, const struct perf_options *options, ncclComm_t comm, int number);
ncclResult_t equip_bench(struct bench *bench);
/* After a failure it aborts the communicator, so that no rank waits for this one. */
ncclResult_t leave_bench(struct bench *bench, bool failed);

/* A barrier, and an all-gather of `bytes` from each rank. Both run on the host. */
ncclResult_t wait_for_all(const struct bench *bench);
ncclResult_t share(const struct bench *bench, const void *own, void *all, size_t bytes);

/* Prepares the operator and the samples for the call's type. `op` goes up to TUTTI_PRE_MUL_SUM. */
ncclResult_t choose_operator(struct bench *bench, int op, bool fnuz);
ncclResult_t measure(struct bench *bench, size_t bytes, bool in_place, struct measurement *measurement);

#endif
