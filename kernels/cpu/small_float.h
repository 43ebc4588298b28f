/* Conversions between float32 and narrower floats, in integer arithmetic on 32-bit lanes. */
#ifndef TUTTI_KERNELS_CPU_SMALL_FLOAT_H
#define TUTTI_KERNELS_CPU_SMALL_FLOAT_H

#include "kernels/arithmetic.h"
#include "kernels/cpu/vector.h"

/* Inlined, the conversions would be half of a set that is compiled for size. */
#ifdef __OPTIMIZE_SIZE__
#define CONVERSION static __attribute__((noinline))
#else
#define CONVERSION INLINE
#endif

INLINE vec power_of_two(uint32_t biased_exponent) {
    return splat(biased_exponent << F32_MANTISSA_BITS);
}

/* The values must be below 2^31, because signed comparison is the only one that every instruction set has. */
INLINE vec above(vec value, uint32_t limit) {
    return (vec)((vec_i32)value > (int32_t)limit);
}

CONVERSION vec decode_small_float(struct small_float format, vec code) {
    uint32_t sign_bit = 1u << (format.bits - 1);
    uint32_t rebias = F32_BIAS - format.bias;
    vec magnitude = code & (sign_bit - 1);
    vec normal = (magnitude << (F32_MANTISSA_BITS - format.mantissa_bits)) + power_of_two(rebias);
    vec_f32 subnormal =
        __builtin_convertvector((vec_i32)magnitude, vec_f32) * (vec_f32)power_of_two(rebias + 1 - format.mantissa_bits);
    vec value = pick(above(magnitude, (1u << format.mantissa_bits) - 1), normal, (vec)subnormal);
    value = pick(above(magnitude, format.largest), splat(F32_INFINITY), value);
    value = pick(above(magnitude, format.infinity) | (vec)(code == format.nan), splat(F32_NAN), value);
    return value | (code & sign_bit) << (32 - format.bits);
}

/* Drops the low `shift` bits, rounding to nearest and ties to even. */
INLINE vec round_off(vec bits, uint32_t shift) {
    return (bits + ((1u << (shift - 1)) - 1) + (bits >> shift & 1)) >> shift;
}

CONVERSION vec encode_small_float(struct small_float format, vec value) {
    uint32_t shift = F32_MANTISSA_BITS - format.mantissa_bits;
    uint32_t rebias = F32_BIAS - format.bias;
    vec absolute = value & ~F32_SIGN;
    vec normal = round_off(absolute - power_of_two(rebias), shift);
    /* The last place of this addend is one subnormal step, so the addition does the rounding. */
    vec addend = power_of_two(rebias + 1 + shift);
    vec subnormal = (vec)((vec_f32)absolute + (vec_f32)addend) - addend;
    vec magnitude = pick(above(absolute, ((rebias + 1) << F32_MANTISSA_BITS) - 1), normal, subnormal);
    magnitude = pick(above(magnitude, format.largest), splat(format.overflow), magnitude);
    magnitude = pick((vec)(absolute == F32_INFINITY), splat(format.infinity), magnitude);
    vec code = magnitude | (value & F32_SIGN) >> (32 - format.bits);
    /* Where negative zero's code means NaN, zero loses its sign. */
    code &= (vec)(code != format.nan);
    return pick(above(absolute, F32_INFINITY), splat(format.nan), code);
}

#endif
