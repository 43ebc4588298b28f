#include "core/gpu/elements.h"

#include <string.h>

struct tutti_gpu_type tutti_gpu_describe_type(ncclDataType_t type, bool fnuz) {
    static const uint8_t elements[ncclNumTypes] = {TUTTI_GPU_INT8,     TUTTI_GPU_INT8,    TUTTI_GPU_INT32,
                                                   TUTTI_GPU_INT32,    TUTTI_GPU_INT64,   TUTTI_GPU_INT64,
                                                   TUTTI_GPU_FLOAT16,  TUTTI_GPU_FLOAT32, TUTTI_GPU_FLOAT64,
                                                   TUTTI_GPU_BFLOAT16, TUTTI_GPU_FLOAT8,  TUTTI_GPU_FLOAT8};
    return (struct tutti_gpu_type){elements[type], type == ncclInt8 || type == ncclInt32 || type == ncclInt64,
                                   fp8_formats[fnuz][type == ncclFloat8e5m2]};
}

/* A bfloat16 is the top half of a float32. */
uint64_t tutti_gpu_average_scale(ncclDataType_t type, int ranks, bool has_narrow_partials) {
    const float scale = tutti_average_scale(ranks);
    uint64_t bits = 0;
    if (type == ncclFloat16 && has_narrow_partials) /* its smallest normal number is 2 to the -14 */
        return ranks <= 1 << 14 ? (15u - (unsigned)tutti_log2_up(ranks)) << 10 : 1u << (24 - tutti_log2_up(ranks));
    if (type == ncclFloat64)
        memcpy(&bits, &(double){scale}, sizeof(double));
    else if (type == ncclFloat32 || type == ncclBfloat16)
        memcpy(&bits, &scale, sizeof scale);
    return type == ncclBfloat16 ? bits >> 16 : bits;
}
