/* Measured costs of copying. Whether CMA's one copy beats staging's two depends on the CPU, and on whether the ranks
 * share a cache just now. So the shm transport times both on a few transfers, and uses the cheaper one. */
#ifndef TUTTI_TRANSPORT_SHM_COSTS_H
#define TUTTI_TRANSPORT_SHM_COSTS_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum { TUTTI_SIZE_CLASSES = 3 };

/* A cost is the nanoseconds that 64 KiB take, or 0 if that is not known. One thread writes it. */
struct tutti_copy_cost {
    _Atomic uint32_t by_class[TUTTI_SIZE_CLASSES];
};

static inline int tutti_size_class(size_t size) {
    return (size >= 512 << 10) + (size >= 4 << 20);
}

static inline uint64_t tutti_copy_cost_of(const struct tutti_copy_cost *cost, size_t size) {
    return atomic_load_explicit(&cost->by_class[tutti_size_class(size)], memory_order_relaxed);
}

/* A cost at most doubles with each sample, since the copy may just have been interrupted. */
static inline void tutti_copy_cost_record(struct tutti_copy_cost *cost, size_t size, int64_t nanoseconds) {
    uint64_t seen = (uint64_t)nanoseconds * 65536 / size + 1, earlier = tutti_copy_cost_of(cost, size);
    uint64_t most = earlier && earlier < UINT32_MAX / 2 ? 2 * earlier : UINT32_MAX;
    atomic_store_explicit(&cost->by_class[tutti_size_class(size)], (uint32_t)(seen < most ? seen : most),
                          memory_order_relaxed);
}

#endif
