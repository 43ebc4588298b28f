#include "tools/tutti/perf_bench.h"

#include "core/base/log.h"
#include "core/base/system.h"

#include <stdlib.h>
#include <tutti.h>
#include <unistd.h>

/* One rank's part of a measurement. */
struct tally {
    int64_t duration;
    uint64_t wrong;
};

ncclResult_t join_bench(struct bench *bench, const struct perf_options *options) {
    *bench = (struct bench){.options = options};
    struct call *call = &bench->call;
    ncclResult_t result = tuttiCommInitFromEnv(&call->comm);
    /* Under NCCL_COMM_BLOCKING=0. */
    while (result == ncclInProgress && ncclCommGetAsyncError(call->comm, &result) == ncclSuccess)
        tutti_sleep(TUTTI_MILLISECOND);
    if (!result)
        result = ncclCommUserRank(call->comm, &call->rank);
    return result ? result : ncclCommCount(call->comm, &call->nranks);
}

static ncclResult_t allocate_buffer(const struct perf_options *options, void **buffer) {
    size_t bytes = tutti_max(options->max_bytes, 1);
    if (options->mapped)
        return ncclMemAlloc(buffer, bytes);
    if (posix_memalign(buffer, (size_t)getpagesize(), bytes) != 0)
        return TUTTI_FAIL(ncclSystemError, "out of memory for two buffers of %zu bytes. Lower -e", bytes);
    return ncclSuccess;
}

/* Gathering moves bytes only, so the library's kernels have no part in the verdict. */
static ncclResult_t share(const struct call *call, const void *own, void *all, size_t bytes) {
    return ncclAllGather(own, all, bytes, ncclUint8, call->comm, NULL);
}

static ncclResult_t share_host_names(struct bench *bench) {
    struct host_name own = {""};
    tutti_host_name(own.text, sizeof own.text);
    ncclResult_t result = share(&bench->call, &own, bench->hosts, sizeof own);
    for (int rank = 0; rank < bench->call.nranks; rank++)
        bench->hosts[rank].text[sizeof own.text - 1] = '\0';
    return result;
}

ncclResult_t equip_bench(struct bench *bench) {
    struct call *call = &bench->call;
    size_t nranks = (size_t)call->nranks;
    bench->hosts = calloc(nranks, sizeof *bench->hosts);
    bench->tallies = calloc(nranks, sizeof *bench->tallies);
    bench->pattern.samples = calloc(count_samples(call->nranks), sizeof *bench->pattern.samples);
    call->send_counts = calloc(4 * nranks, sizeof *call->send_counts);
    if (!bench->hosts || !bench->tallies || !bench->pattern.samples || !call->send_counts)
        return TUTTI_OUT_OF_MEMORY("the tables of a sweep");
    call->send_offsets = call->send_counts + nranks;
    call->receive_counts = call->send_offsets + nranks;
    call->receive_offsets = call->receive_counts + nranks;
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < TUTTI_LENGTH(bench->buffers) && !result; i++)
        result = allocate_buffer(bench->options, &bench->buffers[i]);
    return result ? result : share_host_names(bench);
}

void leave_bench(struct bench *bench, bool failed) {
    if (bench->call.comm)
        (failed ? ncclCommAbort : ncclCommDestroy)(bench->call.comm);
    for (size_t i = 0; i < TUTTI_LENGTH(bench->buffers); i++) {
        if (bench->options->mapped && bench->buffers[i])
            ncclMemFree(bench->buffers[i]);
        else
            free(bench->buffers[i]);
    }
    free(bench->call.send_counts);
    free(bench->pattern.samples);
    free(bench->tallies);
    free(bench->hosts);
}

ncclResult_t choose_operator(struct bench *bench, int op, bool fnuz) {
    struct call *call = &bench->call;
    struct sample_request request = {call->type, op, fnuz, call->rank, call->nranks};
    for (size_t i = 0; i < count_samples(call->nranks); i++)
        bench->pattern.samples[i] = work_out_sample(&request, i);
    ncclResult_t result = call->op >= TUTTI_PRE_MUL_SUM ? ncclRedOpDestroy(call->op, call->comm) : ncclSuccess;
    call->op = (ncclRedOp_t)op;
    if (result || op != TUTTI_PRE_MUL_SUM)
        return result;
    union {
        uint8_t bits_8;
        uint16_t bits_16;
        uint32_t bits_32;
        uint64_t bits_64;
    } scalar;
    store_element(call->type, sample_scalar(&request), &scalar);
    return ncclRedOpCreatePreMulSum(&call->op, &scalar, call->type, ncclScalarHostImmediate, call->comm);
}

static void fill_anew(struct bench *bench) {
    bench->pattern.seed++;
    fill_buffers(&bench->call, &bench->pattern);
}

static ncclResult_t repeat_call(const struct call *call, int times) {
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < times && !result; i++)
        result = make_call(call);
    return result;
}

static ncclResult_t wait_for_all(const struct call *call) {
    uint8_t nothing = 0;
    return ncclAllReduce(&nothing, &nothing, 1, ncclUint8, ncclMax, call->comm, NULL);
}

/* The wait at the end keeps a rank that is through from taking the CPU, with its check, from one that is not. */
static ncclResult_t time_calls(struct bench *bench, int64_t *duration) {
    fill_anew(bench);
    ncclResult_t result = repeat_call(&bench->call, bench->options->warmups);
    if (!result)
        result = wait_for_all(&bench->call);
    int64_t start = tutti_now();
    if (!result)
        result = repeat_call(&bench->call, bench->options->iterations);
    *duration = tutti_now() - start;
    return result ? result : wait_for_all(&bench->call);
}

static ncclResult_t check_calls(struct bench *bench, uint64_t *wrong) {
    for (int i = 0; i < bench->options->checks; i++) {
        fill_anew(bench);
        ncclResult_t result = make_call(&bench->call);
        if (result)
            return result;
        *wrong += count_wrong(&bench->call, &bench->pattern);
    }
    return ncclSuccess;
}

static struct measurement sum_up(const struct bench *bench) {
    const struct call *call = &bench->call;
    struct measurement sum = {.made = true};
    double duration = 0;
    for (int rank = 0; rank < call->nranks; rank++) {
        duration += (double)bench->tallies[rank].duration / bench->options->iterations / call->nranks;
        sum.wrong += bench->tallies[rank].wrong;
    }
    sum.microseconds = duration / TUTTI_MICROSECOND;
    /* A byte per nanosecond is a GB/s. */
    sum.algorithm_bandwidth = duration > 0 ? (double)call_bytes(call) / duration : 0;
    sum.bus_bandwidth = sum.algorithm_bandwidth * bus_factor(call);
    return sum;
}

ncclResult_t measure(struct bench *bench, size_t bytes, bool in_place, struct measurement *measurement) {
    lay_out_call(&bench->call, bytes, bench->buffers[0], bench->buffers[1], in_place);
    struct tally own = {0};
    ncclResult_t result = time_calls(bench, &own.duration);
    if (!result)
        result = check_calls(bench, &own.wrong);
    bench->own_wrong += own.wrong;
    if (!result)
        result = share(&bench->call, &own, bench->tallies, sizeof own);
    if (!result)
        *measurement = sum_up(bench);
    return result;
}
