/* The table of algorithms, and building a plan from it. */
#include "core/plan/algorithms.h"

#include <stdlib.h>

static void (*const algorithms[TUTTI_COLLECTIVE_COUNT][TUTTI_ALGORITHM_COUNT])(struct tutti_builder *) = {
    [TUTTI_ALL_REDUCE] = {[TUTTI_DIRECT] = tutti_all_reduce_direct,
                          [TUTTI_TWO_SHOT] = tutti_all_reduce_two_shot,
                          [TUTTI_RING] = tutti_all_reduce_ring,
                          [TUTTI_TREE] = tutti_all_reduce_tree,
                          [TUTTI_RECURSIVE_DOUBLING] = tutti_all_reduce_recursive_doubling,
                          [TUTTI_HALVING_DOUBLING] = tutti_all_reduce_halving_doubling,
                          [TUTTI_TWO_LEVEL] = tutti_all_reduce_two_level,
                          [TUTTI_TWO_LEVEL_TREE] = tutti_all_reduce_two_level_tree},
    [TUTTI_REDUCE] = {[TUTTI_DIRECT] = tutti_reduce_direct,
                      [TUTTI_TWO_SHOT] = tutti_reduce_two_shot,
                      [TUTTI_RING] = tutti_reduce_ring,
                      [TUTTI_TREE] = tutti_reduce_tree},
    [TUTTI_REDUCE_SCATTER] = {[TUTTI_DIRECT] = tutti_reduce_scatter_direct,
                              [TUTTI_RING] = tutti_reduce_scatter_ring,
                              [TUTTI_BRUCK] = tutti_reduce_scatter_bruck,
                              [TUTTI_TWO_LEVEL] = tutti_reduce_scatter_two_level},
    [TUTTI_ALL_GATHER] = {[TUTTI_DIRECT] = tutti_all_gather_direct,
                          [TUTTI_RING] = tutti_all_gather_ring,
                          [TUTTI_BRUCK] = tutti_all_gather_bruck,
                          [TUTTI_TWO_LEVEL] = tutti_all_gather_two_level},
    [TUTTI_BROADCAST] = {[TUTTI_DIRECT] = tutti_broadcast_direct,
                         [TUTTI_TWO_SHOT] = tutti_broadcast_two_shot,
                         [TUTTI_RING] = tutti_broadcast_ring,
                         [TUTTI_TREE] = tutti_broadcast_tree,
                         [TUTTI_TWO_LEVEL] = tutti_broadcast_two_level},
    [TUTTI_GATHER] = {[TUTTI_DIRECT] = tutti_gather_direct},
    [TUTTI_SCATTER] = {[TUTTI_DIRECT] = tutti_scatter_direct},
    [TUTTI_ALL_TO_ALL] = {[TUTTI_DIRECT] = tutti_all_to_all_direct,
                          [TUTTI_RING] = tutti_all_to_all_pairwise,
                          [TUTTI_BRUCK] = tutti_all_to_all_bruck},
    [TUTTI_ALL_TO_ALL_V] = {[TUTTI_DIRECT] = tutti_all_to_all_direct, [TUTTI_RING] = tutti_all_to_all_pairwise},
};

bool tutti_plan_exists(enum tutti_collective collective, enum tutti_algorithm algorithm) {
    return algorithms[collective][algorithm] != NULL;
}

/* These algorithms' ranges overlap at different offsets, so they cannot be sliced. A GPU slices everything. */
static bool needs_whole_ranges(enum tutti_algorithm algorithm) {
    return algorithm == TUTTI_HALVING_DOUBLING || algorithm == TUTTI_BRUCK;
}

static unsigned find_widest_log2(const struct tutti_call *call, enum tutti_algorithm algorithm) {
    bool has_partials = tutti_reduces(call->collective) && !(TUTTI_IN_RANK_ORDER >> algorithm & 1);
    return has_partials ? tutti_partial_log2(call->type) : tutti_type_log2(call->type);
}

static bool fits_two_levels(const struct tutti_call *call, const struct tutti_topology *topology) {
    const struct tutti_hosts *hosts = &topology->hosts;
    bool is_chain = call->collective == TUTTI_REDUCE_SCATTER && topology->batch_invariant;
    return hosts->count > 1 && hosts->largest > 1 && (!is_chain || hosts->smallest == hosts->largest);
}

bool tutti_plan_fits(const struct tutti_call *call, const struct tutti_topology *topology,
                     enum tutti_algorithm algorithm) {
    if (!tutti_plan_exists(call->collective, algorithm))
        return false;
    if (algorithm >= TUTTI_TWO_LEVEL)
        return fits_two_levels(call, topology);
    if (!needs_whole_ranges(algorithm))
        return true;
    size_t blocks = algorithm == TUTTI_BRUCK ? (size_t)topology->nranks : 1;
    size_t largest = ((size_t)TUTTI_LARGEST_UNSLICED_BYTES >> find_widest_log2(call, algorithm)) / blocks;
    return !topology->on_gpu && (call->collective == TUTTI_ALL_GATHER || call->count <= largest);
}

static int count_parts(enum tutti_collective collective, const struct tutti_topology *topology,
                       enum tutti_algorithm algorithm) {
    bool all_reduces = collective == TUTTI_ALL_REDUCE;
    if (algorithm == TUTTI_TWO_SHOT || (algorithm == TUTTI_RING && all_reduces))
        return topology->nranks;
    int per_rank = all_reduces && (algorithm == TUTTI_TREE || algorithm == TUTTI_TWO_LEVEL_TREE) ? 2 : 1;
    bool per_rail = algorithm >= TUTTI_TWO_LEVEL && (all_reduces || collective == TUTTI_BROADCAST);
    return per_rail ? per_rank * topology->hosts.smallest : per_rank;
}

/* Slices matter only where data passes through a rank: they pipeline it, keep it in cache and bound the scratch. A
 * double tree keeps a slice for each of its many lags, so its slices are smaller. */
struct tutti_slicing tutti_plan_slicing(const struct tutti_call *call, const struct tutti_topology *topology,
                                        enum tutti_algorithm algorithm, size_t slice_bytes) {
    struct tutti_slicing cut = {
        .slice = TUTTI_UNSLICED,
        .span = tutti_part(&(struct tutti_builder){.call = call}, 0, count_parts(call->collective, topology, algorithm))
                    .count,
        .widest_log2 = find_widest_log2(call, algorithm),
    };
    if (call->collective == TUTTI_ALL_REDUCE && (algorithm == TUTTI_TREE || algorithm == TUTTI_TWO_LEVEL_TREE))
        slice_bytes /= 2;
    if (algorithm != TUTTI_DIRECT && !needs_whole_ranges(algorithm) && call->collective < TUTTI_ALL_TO_ALL)
        cut.slice = tutti_max(1, tutti_min(slice_bytes >> cut.widest_log2, call->count));
    return cut;
}

static void measure(struct tutti_plan *plan) {
    for (struct tutti_round *round = plan->rounds; round < plan->rounds + plan->round_count; round++) {
        int width = round->step_count;
        for (int i = 0; i < round->step_count; i++) {
            const struct tutti_step *step = &plan->steps[round->first_step + i];
            size_t slices = step->count ? (step->count - 1) / plan->slice + 1 : 1;
            plan->passes = tutti_max(plan->passes, slices + step->lag);
            plan->max_lag = (unsigned)tutti_max(plan->max_lag, step->lag);
            if (step->range.buffer == TUTTI_SCRATCH && plan->slice == TUTTI_UNSLICED)
                plan->scratch_elements = tutti_max(plan->scratch_elements, step->range.offset + step->count);
            else if (step->range.buffer == TUTTI_SCRATCH)
                plan->scratch_slots = tutti_max(plan->scratch_slots, step->range.offset + 1);
            width += step->source_count;
            round->send_count += step->action == TUTTI_SEND;
            for (int source = 0; source < step->source_count; source++)
                round->receive_count += plan->sources[step->first_source + source].peer != TUTTI_LOCAL;
        }
        if (width > plan->widest_round)
            plan->widest_round = width;
    }
    plan->scratch_elements += plan->scratch_slots * (plan->max_lag + 1) * plan->slice;
}

bool tutti_plan_build(struct tutti_plan *plan, const struct tutti_call *call, int rank,
                      const struct tutti_topology *topology, enum tutti_algorithm algorithm, size_t slice_bytes) {
    if (topology->nranks == 1)
        algorithm = TUTTI_DIRECT;
    struct tutti_slicing cut = tutti_plan_slicing(call, topology, algorithm, slice_bytes);
    *plan = (struct tutti_plan){
        .rounds = plan->rounds,
        .steps = plan->steps,
        .sources = plan->sources,
        .round_capacity = plan->round_capacity,
        .step_capacity = plan->step_capacity,
        .source_capacity = plan->source_capacity,
        .algorithm = algorithm,
        .slice = cut.slice,
        .span = cut.span,
        .widest_log2 = cut.widest_log2,
    };
    void (*fill_in)(struct tutti_builder *) = algorithms[call->collective][algorithm];
    if (!fill_in)
        return false;
    if (topology->batch_invariant &&
        (fill_in == tutti_reduce_scatter_ring || fill_in == tutti_reduce_scatter_two_level))
        fill_in = tutti_reduce_scatter_chain;
    fill_in(&(struct tutti_builder){.plan = plan,
                                    .call = call,
                                    .rank = rank,
                                    .nranks = topology->nranks,
                                    .hosts = algorithm >= TUTTI_TWO_LEVEL ? &topology->hosts : NULL,
                                    .batch_invariant = topology->batch_invariant});
    if (!plan->out_of_memory)
        measure(plan);
    return !plan->out_of_memory;
}

void tutti_plan_free(struct tutti_plan *plan) {
    free(plan->rounds);
    free(plan->steps);
    free(plan->sources);
    *plan = (struct tutti_plan){0};
}
