/* A copy with non-temporal stores, for data that is too large to stay in the caches. It saves reading the destination
 * before writing it. */
#ifndef TUTTI_KERNELS_CPU_COPY_H
#define TUTTI_KERNELS_CPU_COPY_H

#include <stddef.h>

/* Copies like memcpy. As with memcpy, later stores are ordered after the copy. */
void tutti_copy_past_caches(char *to, const char *from, size_t size);

#endif
