/* Copies for which memcpy is not the fastest way. */
#ifndef TUTTI_KERNELS_CPU_COPY_H
#define TUTTI_KERNELS_CPU_COPY_H

#include <stddef.h>
#include <string.h>

/* Copies and reductions prefetch this far ahead. A CPU's own prefetching is too short for memory or a far cache. They
 * stay within their inputs, since a peer may be about to write what follows. */
enum { TUTTI_PREFETCH_BYTES = 2048 };

/* Copies with non-temporal stores, which need not fetch the destination from memory or from another core's cache. As
 * with memcpy, later stores are ordered after the copy. */
void tutti_copy_past_caches(char *to, const char *from, size_t size);

/* Copies like memcpy, and needs no call for 4 to 16 bytes. */
static inline void tutti_copy_short(char *to, const char *from, size_t size) {
    if (size - 8 <= 8) {
        memcpy(to, from, 8);
        memcpy(to + size - 8, from + size - 8, 8);
    } else if (size - 4 < 4) {
        memcpy(to, from, 4);
        memcpy(to + size - 4, from + size - 4, 4);
    } else if (size) {
        memcpy(to, from, size);
    }
}

static inline void tutti_prefetch_for_writing(const char *start, size_t size) {
    for (const char *line = start; line < start + size; line += 64) {
#if defined(__x86_64__) /* compilers emit it only for a named CPU, and those without it ignore it */
        __asm__("prefetchw %0" : : "m"(*line));
#else
        __builtin_prefetch(line, 1);
#endif
    }
}

#endif
