/* Describes NCCL's data types to the kernels. */
#ifndef TUTTI_GPU_ELEMENTS_H
#define TUTTI_GPU_ELEMENTS_H

#include "core/util/terms.h"
#include "kernels/hip/kernels.h"

struct tutti_gpu_type {
    uint8_t element; /* enum tutti_gpu_element */
    bool is_signed;
    struct small_float format; /* of an 8-bit float */
};

struct tutti_gpu_type tutti_gpu_describe_type(ncclDataType_t type, bool fnuz);
/* Returns tutti_average_scale as an element, or 0 for a type whose sums wrap or cannot overflow. */
uint64_t tutti_gpu_average_scale(ncclDataType_t type, int ranks, bool has_narrow_partials);

#endif
