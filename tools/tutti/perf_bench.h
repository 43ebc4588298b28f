/* A bench is one rank of `tutti perf` or `tutti stress`. It owns the rank's buffers and GPU, fills and checks the
 * buffers, and issues the rank's calls. Its user makes and ends the communicator, and sets call.comm, call.rank and
 * call.nranks. After a failure, the library's last error has the cause. */
#ifndef TUTTI_COMMAND_PERF_BENCH_H
#define TUTTI_COMMAND_PERF_BENCH_H

#include "tools/tutti/perf_check.h"
#include "tools/tutti/perf_gpu.h"

struct bench {
    const struct perf_options *options;
    struct call call; /* the caller sets its collective, type and root */
    bool in_place;
    struct pattern pattern;
    void *buffers[2]; /* with a GPU, the data is made and checked here */
    struct perf_gpu gpu;
    void *registrations[2];
    ncclWindow_t windows[2];
    uint64_t wrong; /* in all checks. It is kept apart from the total, which has travelled over the links under test. */
};

/* Makes GPU `number` current, and allocates the buffers. Call close_bench even after a failure, once the communicator
 * has ended. A thread closes its benches in reverse order. */
ncclResult_t open_bench(struct bench *bench, const struct perf_options *options, int number);
/* Allocates what depends on the number of ranks. */
ncclResult_t equip_bench(struct bench *bench);
/* With windows this is collective, so a thread's benches do it in one group. */
ncclResult_t register_buffers(struct bench *bench);
void close_bench(struct bench *bench);

/* Prepares the operator and the samples for the call's type. `op` goes up to TUTTI_PRE_MUL_SUM. */
ncclResult_t choose_operator(struct bench *bench, int op, bool fnuz);
void place_buffers(struct bench *bench, size_t bytes, bool in_place);
ncclResult_t fill_anew(struct bench *bench);
/* Only iteration 0 is sure to use the data that fill_anew made. */
ncclResult_t issue_call(const struct bench *bench, int iteration);
/* Adds the wrong elements of the finished call to bench->wrong. */
ncclResult_t check_output(struct bench *bench);

#endif
