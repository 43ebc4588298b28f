/* Finds the collectives of a launch that touch memory which other blocks may still be working on for an earlier one. A
 * grid barrier must precede those. */
#ifndef TUTTI_GPU_HAZARDS_H
#define TUTTI_GPU_HAZARDS_H

#include "core/plan/plan.h"
#include "core/util/range_tree.h"
#include "kernels/hip/memory.h"

/* A touch is the span of one buffer that a collective uses. It starts as zeros. */
struct tutti_touch {
    tutti_gpu_address start, end;
    bool writes;
};
enum { TUTTI_SCALAR_TOUCH = TUTTI_SCRATCH, TUTTI_TOUCH_COUNT };

/* Set `nodes`, with TUTTI_TOUCH_COUNT of them for each collective, and start the rest from zeros. */
struct tutti_hazards {
    struct tutti_range_node *nodes;
    struct tutti_range_tree touched[2]; /* the ranges read, and those written, since the last grid barrier */
};

void tutti_touch_extend(struct tutti_touch *touch, tutti_gpu_address start, size_t bytes, bool writes);
/* Adds the next collective. Returns true if it needs a grid barrier. */
bool tutti_hazards_add(struct tutti_hazards *hazards, const struct tutti_touch touches[TUTTI_TOUCH_COUNT]);

#endif
