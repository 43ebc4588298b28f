/* A sample is a worked example of a reduction, for `tutti perf` to fill buffers with. It uses none of the library's
 * arithmetic.
 *
 * A sample's result has the same bits in whatever order the ranks are combined, and however often it is rounded to the
 * type. A narrow float cannot hold the exact sum of many ranks, so only a range of ranks takes part in each sample, and
 * the others give the operator's neutral value. Every rank is the first of some sample's range. */
#ifndef TUTTI_COMMAND_PERF_SAMPLES_H
#define TUTTI_COMMAND_PERF_SAMPLES_H

#include "core/util/terms.h"

struct sample_request {
    ncclDataType_t type;
    int op;    /* up to TUTTI_PRE_MUL_SUM */
    bool fnuz; /* the encoding of 8-bit floats */
    int rank, nranks;
};

/* An element is the low bytes of a uint64_t. */
struct sample {
    uint64_t input; /* this rank's */
    uint64_t result;
};

size_t count_samples(int nranks);
struct sample work_out_sample(const struct sample_request *request, size_t index);
/* Returns this rank's factor in a pre-multiplied sum. */
uint64_t sample_scalar(const struct sample_request *request);

/* Returns bits that look random, and that differ for each index. This is SplitMix64. */
static inline uint64_t scramble(uint64_t seed, uint64_t index) {
    uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15u;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9u;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebu;
    return bits ^ bits >> 31;
}

#endif
