/* What the host and the kernels both know of one-sided calls. It is both C and C++. See core/rma/rma.h. */
#ifndef TUTTI_KERNELS_ONE_SIDED_H
#define TUTTI_KERNELS_ONE_SIDED_H

#include <stdint.h>

enum { TUTTI_GATES = 512, TUTTI_PUT_BLOCKS = 32 };
#define TUTTI_NO_SIGNAL UINT64_MAX

/* This goes ahead of a put's data. A long put from a GPU has several parts, and only the last has the signal. */
struct tutti_put_header {
    uint64_t window, offset, size; /* all 0 for a signal alone */
    uint64_t signal;               /* the context in the high half, and the index in the low */
};

/* These are running totals. Each has one writer, so none needs an atomic addition across PCIe. */
struct tutti_signal {
    uint64_t relayed, direct;
    uint64_t awaited_by_host, awaited_by_gpu;
};

/* A rank's record of one peer. A direct signal must not overtake a relayed one, so the origin's kernel compares its own
 * `sent` with the target's `applied`. */
struct tutti_rma_peer {
    uint64_t sent, applied;             /* relayed signals, to the peer and from it */
    uint64_t writing[TUTTI_PUT_BLOCKS]; /* set by each block of the peer's kernel while it may write to a window */
};

#endif
