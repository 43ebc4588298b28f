#include "kernels/cpu/copy.h"

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>

void tutti_copy_past_caches(char *to, const char *from, size_t size) {
    enum { LINE = 64, PER_LINE = LINE / sizeof(__m128i) };
    size_t head = -(uintptr_t)to % LINE, done = head < size ? head : size;
    memcpy(to, from, done);
    for (; size - done >= LINE; done += LINE) {
#pragma GCC unroll 4
        for (int i = 0; i < PER_LINE; i++)
            _mm_stream_si128((__m128i *)(to + done) + i, _mm_loadu_si128((const __m128i *)(from + done) + i));
    }
    _mm_sfence();
    memcpy(to + done, from + done, size - done);
}

#else

/* Arm's cores detect a stream of stores to whole cache lines themselves. */
void tutti_copy_past_caches(char *to, const char *from, size_t size) {
    memcpy(to, from, size);
}

#endif
