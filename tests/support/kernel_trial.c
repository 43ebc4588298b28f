#include "tests/support/kernel_trial.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

static const unsigned mode_bits[FLOAT_MODE_COUNT] = {0x1f80, 0x9fc0, 0x5f80, 0x7f80, 0};

static unsigned swap_mode_bits(unsigned bits) {
    unsigned before = _mm_getcsr() & ~(unsigned)_MM_EXCEPT_MASK;
    _mm_setcsr(bits);
    return before;
}
#elif defined(__aarch64__)
static const unsigned mode_bits[FLOAT_MODE_COUNT] = {0, 1 << 24, 1 << 22, 3 << 22, 1 << 26};

static unsigned swap_mode_bits(unsigned bits) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr; msr fpcr, %1" : "=&r"(before) : "r"((uint64_t)bits));
    return (unsigned)before;
}
#else
#include <fenv.h>

static const unsigned mode_bits[FLOAT_MODE_COUNT] = {FE_TONEAREST, FE_TONEAREST, FE_UPWARD, FE_TOWARDZERO, FE_DOWNWARD};

static unsigned swap_mode_bits(unsigned bits) {
    unsigned before = (unsigned)fegetround();
    fesetround((int)bits);
    return before;
}
#endif

/* An area lies between two guard pages. GUARD_BYTES is the largest page size in use. */
enum { GUARD_BYTES = 65536, AREA_BYTES = TRIAL_MAX_COUNT * sizeof(double) + GUARD_BYTES };
enum { OUTPUT_AREA = TRIAL_MAX_INPUTS, PARTIAL_AREA, AREA_COUNT };
enum { MARGIN = 320, FILLER = 0xa5 };

/* The margins are [low, data) and [data + bytes, high). */
struct buffer {
    unsigned char *low, *data, *high;
    size_t bytes;
};

static unsigned char *area_at(int index) {
    static unsigned char *areas[AREA_COUNT];
    if (!areas[index]) {
        unsigned char *map = mmap(NULL, AREA_BYTES + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (map == MAP_FAILED || mprotect(map + GUARD_BYTES, AREA_BYTES, PROT_READ | PROT_WRITE))
            abort();
        areas[index] = map + GUARD_BYTES;
    }
    return areas[index];
}

static struct buffer place_buffer(const struct kernel_trial *trial, int area, size_t element_size) {
    struct buffer buffer = {.bytes = trial->job.count * element_size};
    size_t offset = MARGIN + (2 * (size_t)area + 1) * element_size;
    if (trial->placement != OFF_VECTOR_ALIGNMENT)
        offset = trial->placement == AFTER_GUARD_PAGE ? 0 : AREA_BYTES - buffer.bytes;
    buffer.data = area_at(area) + offset;
    buffer.low = buffer.data - (trial->placement == AFTER_GUARD_PAGE ? 0 : MARGIN);
    buffer.high = buffer.data + buffer.bytes + (trial->placement == BEFORE_GUARD_PAGE ? 0 : MARGIN);
    memset(buffer.low, FILLER, (size_t)(buffer.high - buffer.low));
    return buffer;
}

static bool holds_only_filler(const unsigned char *from, const unsigned char *to) {
    return from == to || (*from == FILLER && memcmp(from, from + 1, (size_t)(to - from) - 1) == 0);
}

static bool margins_intact(const struct buffer *buffer) {
    return holds_only_filler(buffer->low, buffer->data) &&
           holds_only_filler(buffer->data + buffer->bytes, buffer->high);
}

static bool accumulates_in_float32(ncclDataType_t type) {
    return type >= ncclFloat16 && type != ncclFloat64;
}

static uint64_t scalar_as_partial(const struct reference_job *job, int input) {
    uint64_t bits = 0;
    if (job->op != ncclNumOps)
        return bits;
    if (accumulates_in_float32(job->type))
        memcpy(&bits, &(float){(float)reference_decode(job->type, job->fnuz, job->scalars[input])}, sizeof(float));
    else
        memcpy(&bits, job->scalars[input], reference_size(job->type));
    return bits;
}

/* Folds inputs [first, end) into the partial result, or into the output if they are the last. */
static void call_kernel(const struct tutti_cpu_kernels *kernels, const struct reference_job *job,
                        const struct buffer *buffers, const uint64_t *scalars, int first, int end) {
    const void *sources[TRIAL_MAX_INPUTS];
    int start = first ? first - 1 : 0;
    for (int input = start; input < end; input++)
        sources[input] = buffers[input < first ? PARTIAL_AREA : input].data;
    bool is_last = end == job->input_count;
    struct tutti_reduction reduction = {
        .type = job->type,
        .fold = (enum tutti_fold)job->op,
        .fp8 = job->fnuz ? TUTTI_FP8_FNUZ : TUTTI_FP8_OCP,
        .count = job->count,
        .output = buffers[is_last ? OUTPUT_AREA : PARTIAL_AREA].data,
        .inputs = sources + start,
        .input_count = end - start,
        .scalars = job->op == ncclNumOps ? scalars + start : NULL,
        .ranks = job->input_count,
        .first_is_partial = first > 0,
        .output_is_partial = !is_last,
    };
    tutti_cpu_reduce(kernels, &reduction);
}

/* False if the floating-point mode was not put back. */
static bool run_kernels(const struct tutti_cpu_kernels *kernels, const struct kernel_trial *trial,
                        const struct buffer *buffers) {
    int inputs = trial->job.input_count, batch = trial->inputs_per_call ? trial->inputs_per_call : inputs;
    uint64_t scalars[TRIAL_MAX_INPUTS];
    for (int input = 0; input < inputs; input++)
        scalars[input] = scalar_as_partial(&trial->job, input);
    swap_mode_bits(mode_bits[trial->float_mode]);
    for (int first = 0; first < inputs; first += batch)
        call_kernel(kernels, &trial->job, buffers, scalars, first, first + batch < inputs ? first + batch : inputs);
    return swap_mode_bits(mode_bits[USUAL_MODE]) == mode_bits[trial->float_mode];
}

/* The reference copies a lone input, but a kernel unifies its NaNs, as the maximum with itself does. */
static const unsigned char *expected_output(const struct kernel_trial *trial) {
    struct reference_job job = trial->job;
    static _Alignas(double) unsigned char expected[AREA_BYTES];
    const void *twice[] = {job.inputs[0], job.inputs[0]};
    if (job.input_count == 1 && job.op != ncclNumOps) {
        job.op = ncclMax;
        job.inputs = twice;
        job.input_count = 2;
    }
    (trial->inputs_per_call ? reference_reduce_in_steps : reference_reduce)(&job, expected);
    return expected;
}

static bool output_is_right(const struct kernel_trial *trial, const struct buffer *output) {
    const struct reference_job *job = &trial->job;
    const unsigned char *expected = expected_output(trial);
    if (memcmp(output->data, expected, output->bytes) == 0)
        return true;
    size_t size = reference_size(job->type), offset = 0;
    while (memcmp(output->data + offset, expected + offset, size) == 0)
        offset += size;
    fprintf(stderr, "element %zu is %a, not %a\n", offset / size,
            reference_decode(job->type, job->fnuz, output->data + offset),
            reference_decode(job->type, job->fnuz, expected + offset));
    return false;
}

static const char *find_fault(const struct tutti_cpu_kernels *kernels, const struct kernel_trial *trial) {
    const struct reference_job *job = &trial->job;
    size_t size = reference_size(job->type);
    struct buffer buffers[AREA_COUNT], *output = &buffers[OUTPUT_AREA];
    for (int input = 0; input < job->input_count; input++) {
        buffers[input] = place_buffer(trial, input, size);
        memcpy(buffers[input].data, job->inputs[input], buffers[input].bytes);
    }
    *output = trial->in_place ? buffers[trial->overwritten_input] : place_buffer(trial, OUTPUT_AREA, size);
    buffers[PARTIAL_AREA] = place_buffer(trial, PARTIAL_AREA, accumulates_in_float32(job->type) ? sizeof(float) : size);

    if (!run_kernels(kernels, trial, buffers))
        return "the floating-point mode changed";
    if (!margins_intact(output) || !margins_intact(&buffers[PARTIAL_AREA]))
        return "bytes beside the result changed";
    for (int input = 0; input < job->input_count; input++)
        if (buffers[input].data != output->data && memcmp(buffers[input].data, job->inputs[input], output->bytes) != 0)
            return "an input changed";
    return output_is_right(trial, output) ? NULL : "the result is wrong";
}

bool kernel_trial_passes(const struct tutti_cpu_kernels *kernels, const struct kernel_trial *trial) {
    const struct reference_job *job = &trial->job;
    const char *fault = find_fault(kernels, trial);
    if (fault)
        fprintf(stderr,
                "%s: %s: type %d, fnuz %d, op %d, count %zu, %d inputs, %d per call, in place %d, placement %d, "
                "float mode %d\n",
                kernels->name, fault, job->type, job->fnuz, job->op, job->count, job->input_count,
                trial->inputs_per_call, trial->in_place, trial->placement, trial->float_mode);
    return !fault;
}
