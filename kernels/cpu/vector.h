/* Vector types of VECTOR_BYTES bytes, which the including file defines.
 *
 * An instruction set's file includes this, then defines the primitives below, then includes kernel.h. Those marked
 * optional have a portable form, which HAS_* turns off.
 *
 *   widen_8, widen_16        load unsigned integers of that width, one for each 32-bit lane
 *   narrow_8, narrow_16      store lanes, which fit, at that width
 *   load_half, store_half    optional (HAS_HALF): the same between float16 and float32
 *   is_any_set               optional (HAS_ANY_SET): whether a comparison held in any lane
 *   load_short, store_short  optional (HAS_SHORT): move `count` elements of `size` bytes, from 1 to a vector of them.
 *                            The rest of a loaded vector is zeros. */
#ifndef TUTTI_KERNELS_CPU_VECTOR_H
#define TUTTI_KERNELS_CPU_VECTOR_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

typedef int8_t vec_i8 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t vec_u8 __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vec_i32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vec_u32 __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t vec_i64 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vec_u64 __attribute__((vector_size(VECTOR_BYTES)));
typedef float vec_f32 __attribute__((vector_size(VECTOR_BYTES)));
typedef double vec_f64 __attribute__((vector_size(VECTOR_BYTES)));

/* A vec holds lanes of any type between operations. */
typedef vec_u32 vec;

/* mask is a comparison's result: each lane all ones or all zeros. */
INLINE vec pick(vec mask, vec when_set, vec otherwise) {
    return (mask & when_set) | (~mask & otherwise);
}

INLINE vec splat(uint32_t value) {
    return (vec){0} + value;
}

#endif
