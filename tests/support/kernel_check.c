#include "tests/support/kernel_check.h"

#include "tests/support/kernel_trial.h"
#include "tests/support/random.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static const struct encoding {
    ncclDataType_t type;
    bool fnuz;
} encodings[] = {{ncclFloat8e4m3, false}, {ncclFloat8e4m3, true}, {ncclFloat8e5m2, false}, {ncclFloat8e5m2, true},
                 {ncclFloat16, false},    {ncclBfloat16, false},  {ncclFloat32, false},    {ncclFloat64, false},
                 {ncclInt8, false},       {ncclUint8, false},     {ncclInt32, false},      {ncclUint32, false},
                 {ncclInt64, false},      {ncclUint64, false}};
enum { NARROW_ENCODINGS = 6, ALL_ENCODINGS = sizeof encodings / sizeof *encodings };

/* The widest set handles 256 bytes in one turn of its loop, and 64 narrow floats. */
enum { OVER_ONE_TURN = 331, SEVERAL_TURNS = 1031, POOL_COUNT = 2 * SEVERAL_TURNS };

static _Alignas(double) unsigned char pools[TRIAL_MAX_INPUTS][TRIAL_MAX_COUNT * sizeof(uint16_t)];

struct sweep {
    const struct tutti_cpu_kernels *kernels;
    struct reference_job job; /* its type, encoding and operator */
    uint64_t random;
};

/* Runs the trial on random parts of the pools, at a random placement, and in place or not. */
static bool passes_on_random_data(struct sweep *sweep, size_t count, int input_count, struct kernel_trial trial) {
    size_t size = reference_size(sweep->job.type);
    const void *inputs[TRIAL_MAX_INPUTS], *scalars[TRIAL_MAX_INPUTS];
    for (int input = 0; input < input_count; input++) {
        inputs[input] = pools[input] + random_below(&sweep->random, POOL_COUNT - count) * size;
        scalars[input] = pools[input] + random_below(&sweep->random, POOL_COUNT) * size;
    }
    trial.job = sweep->job;
    trial.job.count = count;
    trial.job.input_count = input_count;
    trial.job.inputs = inputs;
    trial.job.scalars = scalars;
    trial.placement = (enum placement)random_below(&sweep->random, PLACEMENT_COUNT);
    trial.in_place = random_below(&sweep->random, 2);
    trial.overwritten_input = (int)random_below(&sweep->random, (uint64_t)input_count);
    return kernel_trial_passes(sweep->kernels, &trial);
}

static bool for_each_operator(const struct tutti_cpu_kernels *kernels, uint64_t seed, int encoding_count,
                              bool (*passes)(struct sweep *)) {
    struct sweep sweep = {.kernels = kernels, .random = seed};
    for (const struct encoding *encoding = encodings; encoding < encodings + encoding_count; encoding++) {
        for (int pool = 0; pool < TRIAL_MAX_INPUTS; pool++)
            reference_fill(pools[pool], POOL_COUNT, encoding->type, encoding->fnuz, false, random_bits(&sweep.random));
        for (int op = 0; op <= ncclNumOps; op++) {
            sweep.job = (struct reference_job){.type = encoding->type, .fnuz = encoding->fnuz, .op = op};
            if (!passes(&sweep))
                return false;
        }
    }
    return true;
}

static bool sweep_counts(struct sweep *sweep) {
    size_t limit = sweep->job.type <= ncclUint8 ? OVER_ONE_TURN : OVER_ONE_TURN / 2;
    for (size_t count = 0; count <= limit; count++)
        if (!passes_on_random_data(sweep, count, 2 + (int)random_below(&sweep->random, 2), (struct kernel_trial){0}))
            return false;
    return true;
}

bool check_every_count(const struct tutti_cpu_kernels *kernels, uint64_t seed) {
    return for_each_operator(kernels, seed, ALL_ENCODINGS, sweep_counts);
}

static bool sweep_input_counts(struct sweep *sweep) {
    for (int inputs = 1; inputs <= TRIAL_MAX_INPUTS; inputs++)
        if (!passes_on_random_data(sweep, SEVERAL_TURNS, inputs, (struct kernel_trial){0}))
            return false;
    return true;
}

bool check_every_input_count(const struct tutti_cpu_kernels *kernels, uint64_t seed) {
    return for_each_operator(kernels, seed, ALL_ENCODINGS, sweep_input_counts);
}

static bool sweep_batches(struct sweep *sweep) {
    for (int inputs = 2; inputs <= 5; inputs++)
        for (int batch = 1; batch < inputs; batch++)
            if (!passes_on_random_data(sweep, OVER_ONE_TURN, inputs, (struct kernel_trial){.inputs_per_call = batch}))
                return false;
    return true;
}

bool check_partial_results(const struct tutti_cpu_kernels *kernels, uint64_t seed) {
    return for_each_operator(kernels, seed, ALL_ENCODINGS, sweep_batches);
}

static bool sweep_float_modes(struct sweep *sweep) {
    for (enum float_mode mode = FLUSH_SUBNORMALS; mode < FLOAT_MODE_COUNT; mode++)
        if (!passes_on_random_data(sweep, SEVERAL_TURNS, 3, (struct kernel_trial){.float_mode = mode}))
            return false;
    return true;
}

bool check_float_modes(const struct tutti_cpu_kernels *kernels, uint64_t seed) {
    return for_each_operator(kernels, seed, ALL_ENCODINGS, sweep_float_modes);
}

static bool sweep_extremes(struct sweep *sweep) {
    const struct reference_job *job = &sweep->job;
    size_t size = reference_size(job->type);
    if (job->op != ncclAvg || job->type < ncclFloat16)
        return true;
    for (int pool = 0; pool < TRIAL_MAX_INPUTS; pool++) {
        for (size_t i = 0; i < POOL_COUNT; i++) {
            uint64_t bits = random_bits(&sweep->random), subnormal = bits >> 62;
            double large = reference_largest(job->type, job->fnuz) * (bits & 3 ? 1 : -0.75);
            if (bits & 4)
                memcpy(pools[pool] + i * size, &subnormal, size);
            else
                reference_encode(job->type, job->fnuz, large, pools[pool] + i * size);
        }
    }
    return sweep_input_counts(sweep) && sweep_batches(sweep);
}

bool check_extreme_averages(const struct tutti_cpu_kernels *kernels, uint64_t seed) {
    return for_each_operator(kernels, seed, ALL_ENCODINGS, sweep_extremes);
}

static void store_code(void *buffer, size_t index, ncclDataType_t type, uint64_t code) {
    if (reference_size(type) == 1)
        ((uint8_t *)buffer)[index] = (uint8_t)code;
    else
        ((uint16_t *)buffer)[index] = (uint16_t)code;
}

static bool sweep_narrow_values(struct sweep *sweep) {
    struct kernel_trial trial = {.job = sweep->job};
    struct reference_job *job = &trial.job;
    bool is_8_bit = reference_size(job->type) == 1;
    for (size_t i = 0; i < TRIAL_MAX_COUNT; i++) {
        store_code(pools[0], i, job->type, i);
        store_code(pools[1], i, job->type, is_8_bit ? i >> 8 : random_bits(&sweep->random));
    }
    reference_fill(pools[2], 2, job->type, job->fnuz, true, random_bits(&sweep->random));
    job->count = TRIAL_MAX_COUNT;
    job->inputs = (const void *[]){pools[0], pools[1]};
    job->scalars = (const void *[]){pools[2], pools[2] + reference_size(job->type)};
    for (job->input_count = job->op == ncclSum ? 1 : 2; job->input_count <= 2; job->input_count++)
        if (!kernel_trial_passes(sweep->kernels, &trial))
            return false;
    return true;
}

bool check_every_narrow_value(const struct tutti_cpu_kernels *kernels, uint64_t seed) {
    return for_each_operator(kernels, seed, NARROW_ENCODINGS, sweep_narrow_values);
}

static bool rounds_like_reference(const struct tutti_cpu_kernels *kernels, struct encoding encoding, float tie) {
    const float below = nextafterf(tie, 0), above = nextafterf(tie, INFINITY);
    const float values[] = {below, tie, above, -below, -tie, -above};
    enum { COUNT = sizeof values / sizeof *values };
    uint16_t rounded[COUNT] = {0}, expected[COUNT] = {0};
    for (size_t i = 0; i < COUNT; i++)
        reference_encode(encoding.type, encoding.fnuz, values[i], (char *)expected + i * reference_size(encoding.type));
    tutti_cpu_reduce(kernels, &(struct tutti_reduction){.type = encoding.type,
                                                        .fp8 = encoding.fnuz ? TUTTI_FP8_FNUZ : TUTTI_FP8_OCP,
                                                        .count = COUNT,
                                                        .output = rounded,
                                                        .inputs = (const void *[]){values},
                                                        .input_count = 1,
                                                        .first_is_partial = true});
    bool same = memcmp(rounded, expected, sizeof rounded) == 0;
    if (!same)
        fprintf(stderr, "%s: type %d, fnuz %d: wrong rounding near %a\n", kernels->name, encoding.type, encoding.fnuz,
                tie);
    return same;
}

/* The last tie lies beyond the largest value, where overflow begins. */
static bool rounds_all_ties(const struct tutti_cpu_kernels *kernels, struct encoding encoding) {
    double value = 0, step = 0;
    for (uint64_t code = 1; isfinite(value); code++) {
        uint16_t element;
        store_code(&element, 0, encoding.type, code);
        double next = reference_decode(encoding.type, encoding.fnuz, &element);
        if (isfinite(next))
            step = next - value;
        if (!rounds_like_reference(kernels, encoding, (float)(value + step / 2)))
            return false;
        value = next;
    }
    return true;
}

bool check_rounding_ties(const struct tutti_cpu_kernels *kernels, uint64_t seed) {
    for (int i = 0; i < NARROW_ENCODINGS; i++)
        if (!rounds_all_ties(kernels, encodings[i]))
            return false;
    return true;
}
