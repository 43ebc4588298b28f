/* Kernels for x86-64 with AVX2 and F16C. */
#define VECTOR_BYTES 32
#include "kernels/cpu/copy.h"
#include "kernels/cpu/vector.h"

#include <immintrin.h>

INLINE vec widen_8(const void *from) {
    return (vec)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}

INLINE vec widen_16(const void *from) {
    return (vec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE __m128i pack_16(vec value) {
    return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)value), _mm256_extracti128_si256((__m256i)value, 1));
}

INLINE void narrow_8(void *to, vec value) {
    _mm_storeu_si64(to, _mm_packus_epi16(pack_16(value), _mm_setzero_si128()));
}

INLINE void narrow_16(void *to, vec value) {
    _mm_storeu_si128(to, pack_16(value));
}

#define HAS_HALF
INLINE vec load_half(const void *from) {
    return (vec)_mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE void store_half(void *to, vec value) {
    _mm_storeu_si128(to, _mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT));
}

/* A vector that is put together in memory cannot be loaded until the stores have retired, so it is built in a register.
 * Narrow elements do without that, to keep the code small. */
#define HAS_SHORT
INLINE vec load_short(const void *from, size_t count, size_t size) {
    vec value = {0};
    if (size >= sizeof(int))
        return (vec)_mm256_maskload_epi32(from, (__m256i)((vec_i32){0, 1, 2, 3, 4, 5, 6, 7} < (int)(count * size / 4)));
    memcpy(&value, from, count * size);
    return value;
}

/* A masked store would be slow on AMD's CPUs. */
INLINE void store_short(void *to, vec value, size_t count, size_t size) {
    if (size < sizeof(int) || count * size > 2 * sizeof(uint64_t))
        memcpy(to, &value, count * size);
    else
        tutti_copy_short(to, (const char *)&value, count * size);
}

#define HAS_ANY_SET
INLINE bool is_any_set(vec mask) {
    return _mm256_movemask_ps((__m256)mask);
}

#define KERNEL_SET tutti_kernels_avx2
#define KERNEL_SET_NAME "avx2"
#include "kernels/cpu/kernel.h"
