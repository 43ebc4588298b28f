#include "core/backend/plan_cache.h"

#include "core/util/log.h"

#include <string.h>

void tutti_plan_cache_init(struct tutti_plan_cache *cache, int rank, const struct tutti_topology *topology,
                           const struct tutti_settings *settings) {
    cache->rank = rank;
    cache->policy.deterministic = settings->deterministic;
    memcpy(cache->policy.allowed, settings->algorithms, sizeof settings->algorithms);
    cache->topology = *topology;
    tutti_policy_apply(&cache->policy, &cache->topology);
}

static uint64_t pack_form(const struct tutti_call *call) {
    return (uint64_t)call->root << 32 | (uint64_t)call->op << 24 | (uint64_t)call->type << 16 |
           (uint64_t)call->collective << 8 | (uint64_t)call->selection << 3 | (uint64_t)call->has_bias << 2 |
           (uint64_t)call->in_place << 1 | 1;
}

const struct tutti_plan *tutti_plan_cache_get(struct tutti_plan_cache *cache, const struct tutti_call *call) {
    uint64_t form = pack_form(call);
    struct tutti_cached_plan *entry =
        &cache->entries[(form * TUTTI_HASH_MIXER + call->count) * TUTTI_HASH_MIXER >> (64 - TUTTI_PLAN_CACHE_BITS)];
    if (entry->form == form && entry->count == call->count)
        return &entry->plan;
    entry->form = 0;
    enum tutti_algorithm algorithm = tutti_plan_choose(call, &cache->topology, &cache->policy);
    if (!tutti_plan_build(&entry->plan, call, cache->rank, &cache->topology, algorithm, TUTTI_SLICE_BYTES))
        return NULL;
    if (call->collective == TUTTI_ALL_TO_ALL_V)
        return &entry->plan;
    tutti_log(NCCL_LOG_TRACE, "rank %d plans %s of %zu %s as %s", cache->rank, tutti_collective_names[call->collective],
              call->count, tutti_reduces(call->collective) ? tutti_type_names[call->type] : "bytes",
              tutti_algorithm_names[entry->plan.algorithm]);
    entry->form = form;
    entry->count = call->count;
    return &entry->plan;
}

void tutti_plan_cache_free(struct tutti_plan_cache *cache) {
    cache->generation++;
    for (size_t i = 0; i < TUTTI_LENGTH(cache->entries); i++) {
        tutti_plan_free(&cache->entries[i].plan);
        cache->entries[i].form = 0;
    }
}
