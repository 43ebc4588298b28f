/* VMM memory on the simulated GPU (tests/support/gpu.h), made of several physical allocations of one size. */
#ifndef TUTTI_TESTS_VMM_H
#define TUTTI_TESTS_VMM_H

#include <stdbool.h>
#include <stddef.h>

struct vmm_buffer {
    size_t piece_bytes, pieces; /* a piece is a multiple of 4 KiB */
    bool is_private;            /* it is made without a type of shareable handle, as sleep modes make theirs */
    void *start;
};

/* Puts new memory of the current GPU at the buffer's addresses, which it first reserves if `start` is null. */
void map_vmm(struct vmm_buffer *buffer);
/* The addresses stay reserved. */
void unmap_vmm(const struct vmm_buffer *buffer);

#endif
