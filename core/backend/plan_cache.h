/* A direct-mapped cache of recent calls' plans, so that repeating a call allocates nothing. Each back end owns one. */
#ifndef TUTTI_BACKEND_PLAN_CACHE_H
#define TUTTI_BACKEND_PLAN_CACHE_H

#include "core/plan/cost.h"

enum { TUTTI_PLAN_CACHE_BITS = 6 };

struct tutti_plan_cache {
    int rank;
    unsigned generation; /* it rises when the plans are dropped */
    struct tutti_topology topology;
    struct tutti_policy policy;
    struct tutti_cached_plan {
        size_t count;
        uint64_t form; /* the rest of the call; 0 if the plan is not to be used again */
        struct tutti_plan plan;
    } entries[1 << TUTTI_PLAN_CACHE_BITS];
};

/* The cache must be all zeros before this call. */
void tutti_plan_cache_init(struct tutti_plan_cache *cache, int rank, const struct tutti_topology *topology,
                           const struct tutti_settings *settings);
/* Returns the call's plan, which is valid until the next lookup, or null if memory ran out. */
const struct tutti_plan *tutti_plan_cache_get(struct tutti_plan_cache *cache, const struct tutti_call *call);
void tutti_plan_cache_free(struct tutti_plan_cache *cache);

#endif
