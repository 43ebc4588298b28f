/* What reductions should give, in plain scalar code that shares nothing with the library. It keeps no state, and needs
 * the default floating-point mode. `fnuz` picks the encoding of 8-bit floats: FNUZ, or else OCP. */
#ifndef TUTTI_TESTS_REFERENCE_H
#define TUTTI_TESTS_REFERENCE_H

#include <rccl/rccl.h>
#include <stdbool.h>

struct reference_job {
    ncclDataType_t type;
    int op; /* ncclSum to ncclAvg, or ncclNumOps for a pre-multiplied sum */
    bool fnuz;
    size_t count;
    int input_count;
    const void *const *inputs;
    const void *const *scalars; /* for a pre-multiplied sum: one element of `type` per input */
};

/* Folds the inputs in order. The output may be one of them. A lone input is copied bit for bit, NaNs too, unless it is
 * pre-multiplied. */
void reference_reduce(const struct reference_job *job, void *output);
/* The same for a reduction that passes partial results on. Only an average of tiny values differs. */
void reference_reduce_in_steps(const struct reference_job *job, void *output);

size_t reference_size(ncclDataType_t type);

/* The greatest finite value of a type of floats. */
double reference_largest(ncclDataType_t type, bool fnuz);

/* Arbitrary values: any integer, or floats of moderate size with a few zeros, extremes, infinities and NaNs.
 * Exact values are small and not zero, so that up to 16 of them reduce to the same bits in any order, also with exact
 * values as scalars. */
void reference_fill(void *buffer, size_t count, ncclDataType_t type, bool fnuz, bool exact, uint64_t seed);

double reference_decode(ncclDataType_t type, bool fnuz, const void *element);
/* Floats round to nearest, ties to even. Integers are truncated, then wrap. */
void reference_encode(ncclDataType_t type, bool fnuz, double value, void *element);

#endif
