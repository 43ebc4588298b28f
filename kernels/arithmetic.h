/* The constants and formats that the CPU's and the GPU's reduce kernels share, so that both give the same bits. */
#ifndef TUTTI_KERNELS_ARITHMETIC_H
#define TUTTI_KERNELS_ARITHMETIC_H

#include <stdint.h>

/* A fold is a reduction operator. The folds have the values of ncclRedOp_t, and the scaled sum that of ncclNumOps. */
enum tutti_fold {
    TUTTI_FOLD_SUM,
    TUTTI_FOLD_PRODUCT,
    TUTTI_FOLD_MAX,
    TUTTI_FOLD_MIN,
    TUTTI_FOLD_AVERAGE,
    TUTTI_FOLD_SCALED_SUM,
    TUTTI_FOLD_COUNT
};

/* An average is a sum and then a division. For float32, float64 and bfloat16 that sum can overflow where the average
 * would not. So each input is first multiplied by this power of two, and so is the divisor. The rounded sum of the
 * largest values then stays finite in any order, and no bit of the result changes unless a scaled input is
 * subnormal. */
static inline float tutti_average_scale(int ranks) {
    float scale = 1;
    for (int rest = ranks - 1; rest; rest /= 2)
        scale /= 2;
    return scale;
}

/* A reduction that has the inputs of all ranks at once first tries without scaling, and repeats only the elements whose
 * sums are not finite. That keeps the tiniest values. It is limited to as many ranks as a GPU always folds at once. */
enum { TUTTI_MOST_UNSCALED_RANKS = 16 };

enum tutti_fp8_encoding { TUTTI_FP8_OCP, TUTTI_FP8_FNUZ };

#define F32_SIGN 0x80000000u
#define F32_INFINITY 0x7f800000u
#define F32_NAN 0x7fc00000u
#define F64_NAN 0x7ff8000000000000u
#define F16_NAN 0x7e00u
/* A sum over thousands of ranks can drift upwards, so an average of finite values is capped at these. */
#define F16_LARGEST 0x1.ffcp15f
#define BF16_LARGEST 0x1.fep127f
enum { F32_MANTISSA_BITS = 23, F32_BIAS = 127 };

/* A code is a value's bits; a magnitude is a code without its sign. */
struct small_float {
    uint32_t bits, mantissa_bits, bias;
    uint32_t largest;  /* the greatest finite magnitude */
    uint32_t infinity; /* its magnitude, or `largest` if the format has none */
    uint32_t overflow; /* what a finite value beyond the range becomes */
    uint32_t nan;      /* the code written for every NaN. If it is the sign bit alone, there is no negative zero. */
};

static const struct small_float float16_format = {16, 10, 15, 0x7bff, 0x7c00, 0x7c00, F16_NAN};

/* The table is indexed by encoding (OCP, FNUZ), then by type (E4M3, E5M2). All four saturate, as in HIP. */
static const struct small_float fp8_formats[2][2] = {
    {{8, 3, 7, 0x7e, 0x7e, 0x7e, 0x7f}, {8, 2, 15, 0x7b, 0x7c, 0x7b, 0x7f}},
    {{8, 3, 8, 0x7f, 0x7f, 0x7f, 0x80}, {8, 2, 16, 0x7f, 0x7f, 0x7f, 0x80}},
};

#endif
