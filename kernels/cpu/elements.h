/* These functions load, combine and store one vector of each element type. The type and the operator are constants
 * wherever the functions are inlined, so each switch compiles to one case. */
#ifndef TUTTI_KERNELS_CPU_ELEMENTS_H
#define TUTTI_KERNELS_CPU_ELEMENTS_H

#include "kernels/cpu/reduce.h"
#include "kernels/cpu/small_float.h"

/* All 8-bit floats share code, and differ in a struct small_float. */
enum element { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, FP8 };

INLINE size_t size_of(enum element element) {
    static const uint8_t sizes[] = {[I8] = 1,  [U8] = 1,  [I32] = 4, [U32] = 4,  [I64] = 8, [U64] = 8,
                                    [F16] = 2, [F32] = 4, [F64] = 8, [BF16] = 2, [FP8] = 1};
    return sizes[element];
}

INLINE enum element accumulator_of(enum element element) {
    return element == F16 || element == BF16 || element == FP8 ? F32 : element;
}

#ifndef HAS_HALF
INLINE vec load_half(const void *from) {
    return decode_small_float(float16_format, widen_16(from));
}

INLINE void store_half(void *to, vec value) {
    narrow_16(to, encode_small_float(float16_format, value));
}
#endif

#ifndef HAS_SHORT
INLINE vec load_short(const void *from, size_t count, size_t size) {
    vec value = {0};
    memcpy(&value, from, count * size);
    return value;
}

INLINE void store_short(void *to, vec value, size_t count, size_t size) {
    memcpy(to, &value, count * size);
}
#endif

#ifndef HAS_ANY_SET
INLINE bool is_any_set(vec mask) {
    uint64_t any = 0;
    for (size_t lane = 0; lane < VECTOR_BYTES / sizeof any; lane++)
        any |= ((vec_u64)mask)[lane];
    return any;
}
#endif

INLINE vec load(enum element element, struct small_float fp8, const void *from) {
    vec value;
    switch (element) {
    case F16:
        return load_half(from);
    case BF16:
        return widen_16(from) << 16;
    case FP8:
        return decode_small_float(fp8, widen_8(from));
    default:
        memcpy(&value, from, sizeof value);
        return value;
    }
}

INLINE void store(enum element element, struct small_float fp8, void *to, vec value) {
    switch (element) {
    case F16:
        store_half(to, value);
        break;
    case BF16:
        narrow_16(to, round_off(value, 16));
        break;
    case FP8:
        narrow_8(to, encode_small_float(fp8, value));
        break;
    default:
        memcpy(to, &value, sizeof value);
    }
}

/* Integers are added and multiplied as unsigned, which wraps. */
#define ARITHMETIC(accumulator, a, operator, b)                                                                        \
    ((accumulator) == F32        ? (vec)((vec_f32)(a) operator(vec_f32)(b))                                            \
     : (accumulator) == F64      ? (vec)((vec_f64)(a) operator(vec_f64)(b))                                            \
     : size_of(accumulator) == 1 ? (vec)((vec_u8)(a) operator(vec_u8)(b))                                              \
     : size_of(accumulator) == 4 ? (vec)((vec_u32)(a) operator(vec_u32)(b))                                            \
                                 : (vec)((vec_u64)(a) operator(vec_u64)(b)))

INLINE vec multiply(enum element accumulator, vec a, vec b) {
    return ARITHMETIC(accumulator, a, *, b);
}

INLINE vec is_less(enum element accumulator, vec a, vec b) {
    switch (accumulator) {
    case I8:
        return (vec)((vec_i8)a < (vec_i8)b);
    case U8:
        return (vec)((vec_u8)a < (vec_u8)b);
    case I32:
        return (vec)((vec_i32)a < (vec_i32)b);
    case U32:
        return (vec)(a < b);
    case I64:
        return (vec)((vec_i64)a < (vec_i64)b);
    case U64:
        return (vec)((vec_u64)a < (vec_u64)b);
    case F64:
        return (vec)((vec_f64)a < (vec_f64)b);
    default:
        return (vec)((vec_f32)a < (vec_f32)b);
    }
}

INLINE vec is_nan(enum element accumulator, vec value) {
    vec same = value;
    if (accumulator == F32)
        return (vec)((vec_f32)value != (vec_f32)same);
    return accumulator == F64 ? (vec)((vec_f64)value != (vec_f64)same) : splat(0);
}

/* Min and max ignore NaN, like fmin and fmax, and keep the earlier of two equal values. */
INLINE vec combine(enum element accumulator, enum tutti_fold fold, vec total, vec next) {
    switch (fold) {
    case TUTTI_FOLD_PRODUCT:
        return multiply(accumulator, total, next);
    case TUTTI_FOLD_MAX:
        return pick(is_less(accumulator, total, next) | is_nan(accumulator, total), next, total);
    case TUTTI_FOLD_MIN:
        return pick(is_less(accumulator, next, total) | is_nan(accumulator, total), next, total);
    default:
        return ARITHMETIC(accumulator, total, +, next);
    }
}

INLINE vec splat_scalar(enum element accumulator, uint64_t bits) {
    if (size_of(accumulator) == 1)
        return (vec)((vec_u8){0} + (uint8_t)bits);
    return size_of(accumulator) == 4 ? splat((uint32_t)bits) : (vec)((vec_u64){0} + bits);
}

INLINE vec splat_float(enum element accumulator, float value) {
    return accumulator == F64 ? (vec)((vec_f64){0} + (double)value) : (vec)((vec_f32){0} + value);
}

INLINE vec divide_floats(enum element accumulator, vec value, vec divisor) {
    return accumulator == F64 ? (vec)((vec_f64)value / (vec_f64)divisor) : (vec)((vec_f32)value / (vec_f32)divisor);
}

INLINE vec is_not_finite(enum element accumulator, vec value) {
    return is_nan(accumulator, multiply(accumulator, value, splat(0)));
}

/* Limits a finite float32 to the range of a 16-bit float. The 8-bit ones saturate anyway. */
INLINE vec cap(enum element element, vec value) {
    if (element != F16 && element != BF16)
        return value;
    vec largest = splat_float(F32, element == F16 ? F16_LARGEST : BF16_LARGEST), absolute = value & ~F32_SIGN;
    vec too_large = is_less(F32, largest, absolute) & is_less(F32, absolute, splat(F32_INFINITY));
    return pick(too_large, largest | (value & F32_SIGN), value);
}

/* Which NaN an operation gives depends on the CPU and on the order of operands, so every NaN is made canonical. */
INLINE vec unify_nans(enum element accumulator, vec value) {
    return pick(is_nan(accumulator, value), splat_scalar(accumulator, accumulator == F64 ? F64_NAN : F32_NAN), value);
}

#endif
