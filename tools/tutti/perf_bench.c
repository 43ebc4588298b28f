#include "tools/tutti/perf_bench.h"

#include "core/util/log.h"
#include "tools/tutti/perf_library.h"

#include <stdlib.h>
#include <tutti.h>
#include <unistd.h>

/* As in rccl-tests, rotating buffers move by more than a GPU's cache. */
enum { ROTATION_BYTES = 192 << 20 };

static size_t buffer_bytes(const struct perf_options *options) {
    size_t unused = (size_t)options->first_element * sizeof(double) + (options->rotates ? ROTATION_BYTES : 0);
    return tutti_max(options->max_bytes + unused, 1);
}

static bool has_mapped_buffers(const struct perf_options *options) {
    return options->mapped || (!options->on_gpu && options->registration == SYMMETRIC);
}

static ncclResult_t allocate_buffer(const struct perf_options *options, void **buffer) {
    size_t bytes = buffer_bytes(options);
    if (has_mapped_buffers(options))
        return tuttiMemAllocHost(buffer, bytes);
    if (posix_memalign(buffer, (size_t)getpagesize(), bytes) != 0)
        return TUTTI_FAIL(ncclSystemError, "out of memory for two buffers of %zu bytes. Lower -e", bytes);
    return ncclSuccess;
}

ncclResult_t open_bench(struct bench *bench, const struct perf_options *options, int number) {
    *bench = (struct bench){.options = options};
    ncclResult_t result = options->on_gpu ? open_gpu(&bench->gpu, options, number, buffer_bytes(options)) : ncclSuccess;
    for (size_t i = 0; i < TUTTI_LENGTH(bench->buffers) && !result; i++)
        result = allocate_buffer(options, &bench->buffers[i]);
    return result;
}

ncclResult_t equip_bench(struct bench *bench) {
    struct call *call = &bench->call;
    size_t nranks = (size_t)call->nranks;
    bench->pattern.samples = calloc(count_samples(call->nranks), sizeof *bench->pattern.samples);
    call->send_counts = calloc(4 * nranks, sizeof *call->send_counts);
    if (!bench->pattern.samples || !call->send_counts)
        return TUTTI_OUT_OF_MEMORY("the tables of a sweep");
    call->send_offsets = call->send_counts + nranks;
    call->receive_counts = call->send_offsets + nranks;
    call->receive_offsets = call->receive_counts + nranks;
    return ncclSuccess;
}

/* Returns the buffer that the calls use. */
static char *buffer_of(const struct bench *bench, int index) {
    return bench->options->on_gpu ? bench->gpu.buffers[index] : bench->buffers[index];
}

ncclResult_t register_buffers(struct bench *bench) {
    size_t bytes = buffer_bytes(bench->options);
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < (int)TUTTI_LENGTH(bench->buffers) && !result; i++) {
        if (bench->options->registration == SYMMETRIC)
            result = LIBRARY_CALL(ncclCommWindowRegister, bench->call.comm, buffer_of(bench, i), bytes,
                                  &bench->windows[i], NCCL_WIN_COLL_SYMMETRIC);
        else
            result =
                LIBRARY_CALL(ncclCommRegister, bench->call.comm, buffer_of(bench, i), bytes, &bench->registrations[i]);
    }
    return result;
}

void close_bench(struct bench *bench) {
    for (size_t i = 0; i < TUTTI_LENGTH(bench->buffers); i++) {
        if (bench->buffers[i] && has_mapped_buffers(bench->options))
            ncclMemFree(bench->buffers[i]);
        else
            free(bench->buffers[i]);
    }
    close_gpu(&bench->gpu);
    free(bench->call.send_counts);
    free(bench->pattern.samples);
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

static size_t first_byte(const struct bench *bench) {
    return (size_t)bench->options->first_element << tutti_type_log2(bench->call.type);
}

void place_buffers(struct bench *bench, size_t bytes, bool in_place) {
    lay_out_call(&bench->call, bytes, (char *)bench->buffers[0] + first_byte(bench),
                 (char *)bench->buffers[1] + first_byte(bench), in_place);
    bench->in_place = in_place;
}

static size_t used_bytes(const struct bench *bench) {
    return first_byte(bench) + call_bytes(&bench->call);
}

ncclResult_t fill_anew(struct bench *bench) {
    bench->pattern.seed++;
    fill_buffers(&bench->call, &bench->pattern);
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < (int)TUTTI_LENGTH(bench->buffers) && bench->options->on_gpu && !result; i++)
        result = upload(&bench->gpu, i, bench->buffers[i], used_bytes(bench));
    return result;
}

ncclResult_t issue_call(const struct bench *bench, int iteration) {
    struct call call = bench->call;
    size_t shift = bench->options->rotates && iteration % 2 ? ROTATION_BYTES : 0;
    call.stream = bench->gpu.stream;
    call.input = buffer_of(bench, bench->in_place) + shift + (call.input - (char *)bench->buffers[bench->in_place]);
    call.output = buffer_of(bench, 1) + shift + (call.output - (char *)bench->buffers[1]);
    return make_call(&call);
}

ncclResult_t check_output(struct bench *bench) {
    ncclResult_t result =
        bench->options->on_gpu ? download(&bench->gpu, 1, bench->buffers[1], used_bytes(bench)) : ncclSuccess;
    if (!result)
        bench->wrong += count_wrong(&bench->call, &bench->pattern);
    return result;
}
