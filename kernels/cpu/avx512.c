/* Kernels for x86-64 with AVX-512 F, BW, DQ and VL. */
#define VECTOR_BYTES 64
#include "kernels/cpu/vector.h"

#include <immintrin.h>

INLINE vec widen_8(const void *from) {
    return (vec)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE vec widen_16(const void *from) {
    return (vec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE void narrow_8(void *to, vec value) {
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)value));
}

INLINE void narrow_16(void *to, vec value) {
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)value));
}

#define HAS_HALF
INLINE vec load_half(const void *from) {
    return (vec)_mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE void store_half(void *to, vec value) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE __mmask64 mask_of(size_t bytes) {
    return ~(uint64_t)0 >> (VECTOR_BYTES - bytes);
}

#define HAS_SHORT
INLINE vec load_short(const void *from, size_t count, size_t size) {
    return (vec)_mm512_maskz_loadu_epi8(mask_of(count * size), from);
}

INLINE void store_short(void *to, vec value, size_t count, size_t size) {
    _mm512_mask_storeu_epi8(to, mask_of(count * size), (__m512i)value);
}

#define HAS_ANY_SET
INLINE bool is_any_set(vec mask) {
    return _mm512_movepi32_mask((__m512i)mask);
}

#define KERNEL_SET tutti_kernels_avx512
#define KERNEL_SET_NAME "avx512"
#include "kernels/cpu/kernel.h"
