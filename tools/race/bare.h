/* The floors: collectives of floats between two ranks, with no library around it. Each bare_*.c is linked with bare.c,
 * and has the parts of library.h that differ. */
#ifndef TUTTI_RACE_BARE_H
#define TUTTI_RACE_BARE_H

#include "tools/race/library.h"
#include "tools/race/pair.h"

enum { BARE_CACHE_LINE = 128 };

extern int bare_rank;

/* Each floor has its own. It runs before the process becomes two. */
void bare_prepare(void);
/* Zeroed memory that both ranks will have at the same address. Only touched pages cost anything. */
void *bare_share(size_t bytes);

/* Between two ranks, every collective is one exchange. A pointer is null if the rank does not have that part. */
struct bare_exchange {
    const float *sent;
    float *target;       /* of what arrives */
    const float *addend; /* which is added to that */
    const float *kept;   /* the rank's own block, and where it goes */
    float *kept_target;
    bool is_huge; /* the output is written past the caches */
};

struct bare_exchange bare_describe(const struct call *call, int rank);
/* These do the exchange's work on `count` floats from `first` on. */
void bare_take(const struct bare_exchange *exchange, const float *arrived, size_t first, size_t count);
void bare_keep(const struct bare_exchange *exchange, size_t first, size_t count);
/* Runs a call through slots in shared memory. */
void bare_stage(const struct call *call);

static inline size_t bare_min(size_t a, size_t b) {
    return a < b ? a : b;
}

#endif
