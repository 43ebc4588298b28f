#include "kernels/cpu/copy.h"

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>

enum { LINE = 64, BLOCK = 4 * LINE };

/* All loads come first. A load that follows a non-temporal store with the same low address bits waits for that store,
 * which makes a copy four times as slow when the target is just ahead of the source in its page. */
static inline void stream(char *to, const char *from, size_t size) {
    __m128i held[BLOCK / sizeof(__m128i)];
#pragma GCC unroll 16
    for (size_t i = 0; i < size / sizeof *held; i++)
        held[i] = _mm_loadu_si128((const __m128i *)from + i);
#pragma GCC unroll 16
    for (size_t i = 0; i < size / sizeof *held; i++)
        _mm_stream_si128((__m128i *)to + i, held[i]);
}

void tutti_copy_past_caches(char *to, const char *from, size_t size) {
    size_t head = -(uintptr_t)to % LINE, done = head < size ? head : size;
    memcpy(to, from, done);
    for (; size - done >= BLOCK; done += BLOCK) {
        for (size_t line = 0; line < BLOCK && size - done >= BLOCK + TUTTI_PREFETCH_BYTES; line += LINE)
            __builtin_prefetch(from + done + TUTTI_PREFETCH_BYTES + line);
        stream(to + done, from + done, BLOCK);
    }
    for (; size - done >= LINE; done += LINE)
        stream(to + done, from + done, LINE);
    _mm_sfence();
    memcpy(to + done, from + done, size - done);
}

#else

/* Arm's cores detect a stream of stores to whole cache lines themselves. */
void tutti_copy_past_caches(char *to, const char *from, size_t size) {
    memcpy(to, from, size);
}

#endif
