#include "tools/tutti/perf_bench.h"

#include "core/util/log.h"
#include "core/util/system.h"
#include "tools/tutti/perf_library.h"

#include <stdlib.h>
#include <tutti.h>
#include <unistd.h>

/* One rank's part of a measurement. */
struct tally {
    int64_t duration;
    uint64_t wrong;
};

static ncclResult_t join_loaded_library(struct bench *bench) {
    struct call *call = &bench->call;
    ncclUniqueId id;
    ncclComm_t comm = NULL;
    ncclResult_t result = call->rank == 0 ? LIBRARY_CALL(ncclGetUniqueId, &id) : ncclSuccess;
    if (!result)
        result = ncclBroadcast(&id, &id, sizeof id, ncclUint8, 0, bench->control, NULL);
    if (!result)
        result = LIBRARY_CALL(ncclCommInitRank, &comm, call->nranks, id, call->rank);
    if (!result)
        call->comm = comm;
    return result;
}

ncclResult_t join_bench(struct bench *bench, const struct perf_options *options, ncclComm_t comm, int number) {
    *bench = (struct bench){.options = options, .control = comm};
    tuttiOptions_t control_options = TUTTI_OPTIONS_INITIALIZER;
    control_options.hostOnly = library.is_loaded;
    ncclResult_t result = options->on_gpu ? open_gpu(&bench->gpu, number, options->max_bytes) : ncclSuccess;
    if (!result && !comm)
        result = tuttiCommInitFromEnvOptions(&bench->control, &control_options);
    if (!result)
        result = ncclCommUserRank(bench->control, &bench->call.rank);
    if (!result)
        result = ncclCommCount(bench->control, &bench->call.nranks);
    if (library.is_loaded)
        return result ? result : join_loaded_library(bench);
    bench->call.comm = bench->control;
    return result;
}

static ncclResult_t allocate_buffer(const struct perf_options *options, void **buffer) {
    size_t bytes = tutti_max(options->max_bytes, 1);
    if (options->mapped)
        return tuttiMemAllocHost(buffer, bytes);
    if (posix_memalign(buffer, (size_t)getpagesize(), bytes) != 0)
        return TUTTI_FAIL(ncclSystemError, "out of memory for two buffers of %zu bytes. Lower -e", bytes);
    return ncclSuccess;
}

/* Gathering moves bytes only, so the library's kernels have no part in the verdict. */
ncclResult_t share(const struct bench *bench, const void *own, void *all, size_t bytes) {
    return ncclAllGather(own, all, bytes, ncclUint8, bench->control, NULL);
}

static ncclResult_t share_host_names(struct bench *bench) {
    struct host_name own = {""};
    tutti_host_name(own.text, sizeof own.text);
    ncclResult_t result = share(bench, &own, bench->hosts, sizeof own);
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
    for (size_t i = 0; i < TUTTI_LENGTH(bench->buffers) && bench->options->registers && !result; i++)
        result = LIBRARY_CALL(ncclCommRegister, call->comm,
                              bench->options->on_gpu ? bench->gpu.buffers[i] : bench->buffers[i],
                              bench->options->max_bytes, &bench->registrations[i]);
    return result ? result : share_host_names(bench);
}

/* NCCL's communicator waits, as it ends, until the graphs that captured its calls are gone. */
static ncclResult_t leave_loaded_library(struct bench *bench, bool failed) {
    drop_graph(&bench->gpu);
    return failed ? LIBRARY_CALL(ncclCommAbort, bench->call.comm) : LIBRARY_CALL(ncclCommDestroy, bench->call.comm);
}

ncclResult_t leave_bench(struct bench *bench, bool failed) {
    ncclResult_t result = bench->control ? (failed ? ncclCommAbort : ncclCommDestroy)(bench->control) : ncclSuccess;
    if (library.is_loaded && bench->call.comm)
        result = leave_loaded_library(bench, failed) ?: result;
    for (size_t i = 0; i < TUTTI_LENGTH(bench->buffers); i++) {
        if (bench->options->mapped && bench->buffers[i])
            ncclMemFree(bench->buffers[i]);
        else
            free(bench->buffers[i]);
    }
    close_gpu(&bench->gpu);
    free(bench->call.send_counts);
    free(bench->pattern.samples);
    free(bench->tallies);
    free(bench->hosts);
    return result == ncclInProgress ? ncclSuccess : result;
}

ncclResult_t choose_operator(struct bench *bench, int op, bool fnuz) {
    struct call *call = &bench->call;
    struct sample_request request = {call->type, op, fnuz, call->rank, call->nranks};
    for (size_t i = 0; i < count_samples(call->nranks); i++)
        bench->pattern.samples[i] = work_out_sample(&request, i);
    ncclResult_t result =
        call->op >= TUTTI_PRE_MUL_SUM ? LIBRARY_CALL(ncclRedOpDestroy, call->op, call->comm) : ncclSuccess;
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
    return LIBRARY_CALL(ncclRedOpCreatePreMulSum, &call->op, &scalar, call->type, ncclScalarHostImmediate, call->comm);
}

static ncclResult_t fill_anew(struct bench *bench) {
    bench->pattern.seed++;
    fill_buffers(&bench->call, &bench->pattern);
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < (int)TUTTI_LENGTH(bench->buffers) && bench->options->on_gpu && !result; i++)
        result = upload(&bench->gpu, i, bench->buffers[i], call_bytes(&bench->call));
    return result;
}

static ncclResult_t issue_calls(const struct bench *bench, int times) {
    struct call call = bench->call;
    ncclResult_t result = ncclSuccess;
    if (bench->options->on_gpu) {
        call.stream = bench->gpu.stream;
        call.input =
            (char *)bench->gpu.buffers[bench->in_place] + (call.input - (char *)bench->buffers[bench->in_place]);
        call.output = (char *)bench->gpu.buffers[1] + (call.output - (char *)bench->buffers[1]);
    }
    for (int i = 0; i < times && !result; i++)
        result = make_call(&call);
    return result;
}

static ncclResult_t capture_calls(struct bench *bench, int times) {
    ncclResult_t result = bench->options->graph ? begin_graph(&bench->gpu) : ncclSuccess;
    return result || !bench->options->graph ? result : end_graph(&bench->gpu, issue_calls(bench, times));
}

/* With a graph, those that were captured last. */
static ncclResult_t run_calls(struct bench *bench, int times) {
    ncclResult_t result = bench->options->graph ? launch_graph(&bench->gpu) : issue_calls(bench, times);
    return result || !bench->options->on_gpu ? result : await_gpu(&bench->gpu, bench->call.comm);
}

ncclResult_t wait_for_all(const struct bench *bench) {
    uint8_t nothing = 0;
    return ncclAllReduce(&nothing, &nothing, 1, ncclUint8, ncclMax, bench->control, NULL);
}

/* The wait at the end keeps a rank that is through from taking the CPU, with its check, from one that is not. */
static ncclResult_t time_calls(struct bench *bench, int64_t *duration) {
    ncclResult_t result = fill_anew(bench);
    if (!result)
        result = capture_calls(bench, bench->options->iterations);
    if (!result && bench->options->warmups)
        result = run_calls(bench, bench->options->warmups);
    if (!result)
        result = wait_for_all(bench);
    int64_t start = tutti_real_time();
    if (!result)
        result = run_calls(bench, bench->options->iterations);
    *duration = tutti_real_time() - start;
    return result ? result : wait_for_all(bench);
}

static ncclResult_t check_calls(struct bench *bench, uint64_t *wrong) {
    ncclResult_t result = capture_calls(bench, 1);
    for (int i = 0; i < bench->options->checks && !result; i++) {
        result = fill_anew(bench);
        if (!result)
            result = run_calls(bench, 1);
        if (!result && bench->options->on_gpu)
            result = download(&bench->gpu, 1, bench->buffers[1], call_bytes(&bench->call));
        if (!result)
            *wrong += count_wrong(&bench->call, &bench->pattern);
    }
    return result;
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
    bench->in_place = in_place;
    struct tally own = {0};
    ncclResult_t result = time_calls(bench, &own.duration);
    if (!result)
        result = check_calls(bench, &own.wrong);
    bench->own_wrong += own.wrong;
    if (!result)
        result = share(bench, &own, bench->tallies, sizeof own);
    if (!result)
        *measurement = sum_up(bench);
    return result;
}
