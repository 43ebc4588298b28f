/* The template for all CPU reduce kernels. Each instruction set's file includes it to define the table KERNEL_SET, with
 * the name KERNEL_SET_NAME; see vector.h. */
#ifndef TUTTI_KERNELS_CPU_KERNEL_H
#define TUTTI_KERNELS_CPU_KERNEL_H

#include "kernels/cpu/copy.h"
#include "kernels/cpu/elements.h"

extern const struct tutti_cpu_kernels KERNEL_SET;

enum { UNROLL = 4, LINE_BYTES = 64 };
/* float32 holds the sum of this many of the largest 16-bit floats exactly, so their average needs no cap. */
enum { MOST_RANKS_WITHOUT_DRIFT = 8192 };

/* A span is either UNROLL whole vectors, or the first `tail` lanes of one vector. */
struct span {
    size_t first;
    int vectors;
    size_t tail;
    bool even_and_odd; /* see load_even_or_odd; never set with partial results */
    size_t ahead;      /* how many bytes further on the inputs are prefetched */
};

/* NOLINTNEXTLINE(bugprone-macro-parentheses): v is being declared */
#define FOR_EACH_VECTOR(v, span) _Pragma("GCC unroll 4") for (int v = 0; (v) < (span).vectors; (v)++)

INLINE size_t lanes_of(enum element element) {
    return VECTOR_BYTES / size_of(accumulator_of(element));
}

INLINE struct span whole_span(enum element element, const struct tutti_reduction *job, size_t first,
                              bool even_and_odd) {
    const size_t last = first + UNROLL * lanes_of(element) + TUTTI_PREFETCH_BYTES / size_of(element);
    return (struct span){first, UNROLL, .even_and_odd = even_and_odd,
                         .ahead = last <= job->count ? TUTTI_PREFETCH_BYTES : 0};
}

/* Returns the address of a span's byte, and prefetches once for each line. */
INLINE const char *prefetch_beyond(enum element element, const char *buffer, struct span span, size_t offset) {
    const char *at = buffer + span.first * size_of(element) + offset;
    if (!span.tail && offset % LINE_BYTES == 0)
        __builtin_prefetch(at + span.ahead);
    return at;
}

/* A bfloat16 is the top half of a float32. So two vectors can take the even and the odd elements, with no shuffle. */
INLINE vec load_even_or_odd(const char *buffer, struct span span, int v) {
    vec pairs;
    memcpy(&pairs, prefetch_beyond(BF16, buffer, span, (size_t)(v / 2) * VECTOR_BYTES), sizeof pairs);
    return v % 2 ? pairs & 0xffff0000 : pairs << 16;
}

INLINE void store_even_and_odd(char *buffer, struct span span, int v, vec even, vec odd) {
    vec pairs = round_off(even, 16) | round_off(odd, 16) << 16;
    memcpy(buffer + span.first * size_of(BF16) + (size_t)(v / 2) * VECTOR_BYTES, &pairs, sizeof pairs);
}

INLINE vec load_at(enum element element, struct small_float fp8, const char *buffer, struct span span, int v) {
    if (span.even_and_odd)
        return load_even_or_odd(buffer, span, v);
    const char *from = prefetch_beyond(element, buffer, span, (size_t)v * lanes_of(element) * size_of(element));
    if (!span.tail)
        return load(element, fp8, from);
    const vec padded = load_short(from, span.tail, size_of(element));
    return load(element, fp8, &padded);
}

INLINE void store_at(enum element element, struct small_float fp8, char *buffer, struct span span, int v, vec value) {
    char *to = buffer + (span.first + (size_t)v * lanes_of(element)) * size_of(element);
    vec padded = {0};
    store(element, fp8, span.tail ? (void *)&padded : to, value);
    if (span.tail)
        store_short(to, padded, span.tail, size_of(element));
}

/* `scales` is null, or has an average's factor for each lane. */
INLINE vec load_input(enum element element, enum tutti_fold fold, struct small_float fp8,
                      const struct tutti_reduction *job, int input, struct span span, int v, const vec *scales) {
    enum element accumulator = accumulator_of(element);
    vec value = load_at(element, fp8, job->inputs[input], span, v);
    if (scales)
        return multiply(accumulator, value, scales[v]);
    return fold == TUTTI_FOLD_SCALED_SUM ? multiply(accumulator, value, splat_scalar(accumulator, job->scalars[input]))
                                         : value;
}

INLINE void fold_inputs(enum element element, enum tutti_fold fold, struct small_float fp8,
                        const struct tutti_reduction *job, struct span span, const vec *scales, vec *totals) {
    enum element accumulator = accumulator_of(element);
    if (!span.even_and_odd && job->first_is_partial) {
        FOR_EACH_VECTOR (v, span)
            totals[v] = load_at(accumulator, fp8, job->inputs[0], span, v);
    } else {
        FOR_EACH_VECTOR (v, span)
            totals[v] = load_input(element, fold, fp8, job, 0, span, v, scales);
    }
    for (int input = 1; input < job->input_count; input++) {
        FOR_EACH_VECTOR (v, span)
            totals[v] =
                combine(accumulator, fold, totals[v], load_input(element, fold, fp8, job, input, span, v, scales));
    }
}

/* Computes the sums, and the factor by which each has been scaled; see tutti_average_scale. */
INLINE void sum_without_overflow(enum element element, struct small_float fp8, const struct tutti_reduction *job,
                                 struct span span, float scale, vec *scales, vec *totals) {
    enum element accumulator = accumulator_of(element);
    bool has_headroom = element == F16 || element == FP8;
    bool has_all_inputs = job->input_count == job->ranks && !job->first_is_partial && !job->output_is_partial;
    vec overflows = {0};
    if (has_headroom || (has_all_inputs && job->ranks <= TUTTI_MOST_UNSCALED_RANKS)) {
        fold_inputs(element, TUTTI_FOLD_SUM, fp8, job, span, NULL, totals);
        FOR_EACH_VECTOR (v, span) {
            scales[v] = splat_float(accumulator, 1);
            overflows |= is_not_finite(accumulator, totals[v]);
        }
        if (has_headroom || __builtin_expect(!is_any_set(overflows), 1))
            return;
        FOR_EACH_VECTOR (v, span)
            scales[v] = pick(is_not_finite(accumulator, totals[v]), splat_float(accumulator, scale), scales[v]);
    } else {
        FOR_EACH_VECTOR (v, span)
            scales[v] = splat_float(accumulator, scale);
    }
    fold_inputs(element, TUTTI_FOLD_SUM, fp8, job, span, scales, totals);
}

INLINE void average_floats(enum element element, struct small_float fp8, const struct tutti_reduction *job,
                           struct span span, float scale, vec *totals) {
    enum element accumulator = accumulator_of(element);
    vec scales[UNROLL], ranks = splat_float(accumulator, (float)job->ranks);
    sum_without_overflow(element, fp8, job, span, scale, scales, totals);
    if (job->output_is_partial)
        return;
    FOR_EACH_VECTOR (v, span)
        totals[v] = divide_floats(accumulator, totals[v], multiply(accumulator, ranks, scales[v]));
    if (__builtin_expect(job->ranks > MOST_RANKS_WITHOUT_DRIFT, 0)) {
        FOR_EACH_VECTOR (v, span)
            totals[v] = cap(element, totals[v]);
    }
}

INLINE void reduce_span(enum element element, enum tutti_fold fold, struct small_float fp8,
                        const struct tutti_reduction *job, float scale, struct span span) {
    enum element accumulator = accumulator_of(element);
    vec totals[UNROLL];
    if (fold == TUTTI_FOLD_AVERAGE)
        average_floats(element, fp8, job, span, scale, totals);
    else
        fold_inputs(element, fold, fp8, job, span, NULL, totals);
    if (element != accumulator && !span.even_and_odd && job->output_is_partial) {
        FOR_EACH_VECTOR (v, span)
            store_at(accumulator, fp8, job->output, span, v, totals[v]);
        return;
    }
    vec nans = {0};
    FOR_EACH_VECTOR (v, span)
        nans |= is_nan(accumulator, totals[v]);
    if (__builtin_expect(is_any_set(nans), 0)) {
        FOR_EACH_VECTOR (v, span)
            totals[v] = unify_nans(accumulator, totals[v]);
    }
    FOR_EACH_VECTOR (v, span) {
        if (!span.even_and_odd)
            store_at(element, fp8, job->output, span, v, totals[v]);
        else if (v % 2)
            store_even_and_odd(job->output, span, v, totals[v - 1], totals[v]);
    }
}

#define DIVIDE_EACH(type, quotient_type)                                                                               \
    for (size_t i = 0; i < job->count; i++)                                                                            \
    ((type *)job->output)[i] = (type)(((type *)job->output)[i] / (quotient_type)job->ranks)

/* No supported instruction set has a vector division for integers. */
INLINE void divide_integers(enum element element, const struct tutti_reduction *job) {
    if (element == I8)
        DIVIDE_EACH(int8_t, int32_t);
    if (element == U8)
        DIVIDE_EACH(uint8_t, uint32_t);
    if (element == I32)
        DIVIDE_EACH(int32_t, int32_t);
    if (element == U32)
        DIVIDE_EACH(uint32_t, uint32_t);
    if (element == I64)
        DIVIDE_EACH(int64_t, int64_t);
    if (element == U64)
        DIVIDE_EACH(uint64_t, uint64_t);
}

INLINE void reduce(enum element element, enum tutti_fold fold, const struct tutti_reduction *reduction) {
    /* A local copy cannot be changed by a store to the output, so it stays in registers. */
    const struct tutti_reduction job = *reduction;
    const struct small_float fp8 = fp8_formats[job.fp8][job.type == ncclFloat8e5m2];
    const size_t lanes = lanes_of(element);
    const float scale = fold == TUTTI_FOLD_AVERAGE ? tutti_average_scale(job.ranks) : 1;
    size_t first = 0;
    if (element == BF16 && !job.first_is_partial && !job.output_is_partial)
        for (; job.count - first >= UNROLL * lanes; first += UNROLL * lanes)
            reduce_span(element, fold, fp8, &job, scale, whole_span(element, &job, first, true));
    for (; job.count - first >= UNROLL * lanes; first += UNROLL * lanes)
        reduce_span(element, fold, fp8, &job, scale, whole_span(element, &job, first, false));
    for (; first < job.count; first += lanes)
        reduce_span(element, fold, fp8, &job, scale,
                    (struct span){first, 1, .tail = job.count - first < lanes ? job.count - first : lanes});
}

/* Integers wrap, as in NCCL, so their average is the sum's kernel and then a division. */
INLINE void average_integers(enum element element, const struct tutti_reduction *reduction) {
    const struct tutti_reduction job = *reduction;
    KERNEL_SET.reduce[job.type][TUTTI_FOLD_SUM](reduction);
    if (!job.output_is_partial)
        divide_integers(element, &job);
}

#define DEFINE_KERNEL(element, fold)                                                                                   \
    static void reduce_##element##_##fold(const struct tutti_reduction *reduction) {                                   \
        if (TUTTI_FOLD_##fold == TUTTI_FOLD_AVERAGE && (element) <= U64)                                               \
            average_integers(element, reduction);                                                                      \
        else                                                                                                           \
            reduce(element, TUTTI_FOLD_##fold, reduction);                                                             \
    }
#define NAME_KERNEL(element, fold) [TUTTI_FOLD_##fold] = reduce_##element##_##fold,
#define EACH_FOLD(action, element)                                                                                     \
    action(element, SUM) action(element, PRODUCT) action(element, MAX) action(element, MIN) action(element, AVERAGE)   \
        action(element, SCALED_SUM)

EACH_FOLD(DEFINE_KERNEL, I8)
EACH_FOLD(DEFINE_KERNEL, U8)
EACH_FOLD(DEFINE_KERNEL, I32)
EACH_FOLD(DEFINE_KERNEL, U32)
EACH_FOLD(DEFINE_KERNEL, I64)
EACH_FOLD(DEFINE_KERNEL, U64)
EACH_FOLD(DEFINE_KERNEL, F16)
EACH_FOLD(DEFINE_KERNEL, F32)
EACH_FOLD(DEFINE_KERNEL, F64)
EACH_FOLD(DEFINE_KERNEL, BF16)
EACH_FOLD(DEFINE_KERNEL, FP8)

const struct tutti_cpu_kernels KERNEL_SET = {
    .name = KERNEL_SET_NAME,
    .reduce =
        {
            [ncclInt8] = {EACH_FOLD(NAME_KERNEL, I8)},
            [ncclUint8] = {EACH_FOLD(NAME_KERNEL, U8)},
            [ncclInt32] = {EACH_FOLD(NAME_KERNEL, I32)},
            [ncclUint32] = {EACH_FOLD(NAME_KERNEL, U32)},
            [ncclInt64] = {EACH_FOLD(NAME_KERNEL, I64)},
            [ncclUint64] = {EACH_FOLD(NAME_KERNEL, U64)},
            [ncclFloat16] = {EACH_FOLD(NAME_KERNEL, F16)},
            [ncclFloat32] = {EACH_FOLD(NAME_KERNEL, F32)},
            [ncclFloat64] = {EACH_FOLD(NAME_KERNEL, F64)},
            [ncclBfloat16] = {EACH_FOLD(NAME_KERNEL, BF16)},
            [ncclFloat8e4m3] = {EACH_FOLD(NAME_KERNEL, FP8)},
            [ncclFloat8e5m2] = {EACH_FOLD(NAME_KERNEL, FP8)},
        },
};

#endif
