/* Fused reductions on the CPU: any number of inputs are read once, combined in order, and written once.
 *
 * Every kernel set gives the same bits. Floats narrower than 32 bits accumulate in float32; other types in
 * themselves. A partial result is one that is still in the accumulator's type, and so has not been rounded. */
#ifndef TUTTI_KERNELS_CPU_REDUCE_H
#define TUTTI_KERNELS_CPU_REDUCE_H

#include "kernels/arithmetic.h"

#include <rccl/rccl.h>
#include <stdbool.h>

/* Buffers need only their element's alignment. The output may be exactly one of the inputs of its own width. */
struct tutti_reduction {
    ncclDataType_t type;
    enum tutti_fold fold;
    enum tutti_fp8_encoding fp8;
    size_t count;
    void *output;
    const void *const *inputs;
    int input_count;
    const uint64_t *scalars; /* for a scaled sum: one per input, as a partial result in the low bytes */
    int ranks;               /* for an average: how many inputs it has in all. A partial result is not divided. */
    bool first_is_partial;   /* inputs[0] is a partial result, and is not scaled again */
    bool output_is_partial;
};

struct tutti_cpu_kernels {
    const char *name;
    void (*reduce[ncclNumTypes][TUTTI_FOLD_COUNT])(const struct tutti_reduction *);
};

/* Returns the kernel sets that this CPU can run, fastest first. The last is "portable", and past it comes null. */
const struct tutti_cpu_kernels *tutti_cpu_kernels_at(int index);

/* Runs a reduction. It rounds to nearest and keeps subnormals, whatever the calling thread's floating-point mode. */
void tutti_cpu_reduce(const struct tutti_cpu_kernels *kernels, const struct tutti_reduction *reduction);

#endif
