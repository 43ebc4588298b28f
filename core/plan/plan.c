/* The table of algorithms, and building a plan from it. */
#include "core/plan/algorithms.h"
#include "core/plan/pipeline.h"

#include <stdlib.h>

typedef void (*algorithm_table[TUTTI_COLLECTIVE_COUNT][TUTTI_ALGORITHM_COUNT])(struct tutti_builder *);

static const algorithm_table flat = {
    [TUTTI_ALL_REDUCE] = {[TUTTI_DIRECT] = tutti_all_reduce_direct,
                          [TUTTI_TWO_SHOT] = tutti_all_reduce_two_shot,
                          [TUTTI_RING] = tutti_all_reduce_ring,
                          [TUTTI_TREE] = tutti_all_reduce_tree,
                          [TUTTI_RECURSIVE_DOUBLING] = tutti_all_reduce_recursive_doubling,
                          [TUTTI_HALVING_DOUBLING] = tutti_all_reduce_halving_doubling},
    [TUTTI_REDUCE] = {[TUTTI_DIRECT] = tutti_reduce_direct,
                      [TUTTI_TWO_SHOT] = tutti_reduce_two_shot,
                      [TUTTI_RING] = tutti_reduce_ring,
                      [TUTTI_TREE] = tutti_reduce_tree},
    [TUTTI_REDUCE_SCATTER] = {[TUTTI_DIRECT] = tutti_reduce_scatter_direct,
                              [TUTTI_RING] = tutti_reduce_scatter_ring,
                              [TUTTI_BRUCK] = tutti_reduce_scatter_bruck},
    [TUTTI_ALL_GATHER] = {[TUTTI_DIRECT] = tutti_all_gather_direct,
                          [TUTTI_RING] = tutti_all_gather_ring,
                          [TUTTI_BRUCK] = tutti_all_gather_bruck},
    [TUTTI_BROADCAST] = {[TUTTI_DIRECT] = tutti_broadcast_direct,
                         [TUTTI_TWO_SHOT] = tutti_broadcast_two_shot,
                         [TUTTI_RING] = tutti_broadcast_ring,
                         [TUTTI_TREE] = tutti_broadcast_tree},
    [TUTTI_GATHER] = {[TUTTI_DIRECT] = tutti_gather_direct},
    [TUTTI_SCATTER] = {[TUTTI_DIRECT] = tutti_scatter_direct},
    [TUTTI_ALL_TO_ALL] = {[TUTTI_DIRECT] = tutti_all_to_all_direct,
                          [TUTTI_RING] = tutti_all_to_all_pairwise,
                          [TUTTI_BRUCK] = tutti_all_to_all_bruck},
    [TUTTI_ALL_TO_ALL_V] = {[TUTTI_DIRECT] = tutti_all_to_all_direct, [TUTTI_RING] = tutti_all_to_all_pairwise},
};

/* Between hosts, these take the place of the flat algorithms of the same name. */
static const algorithm_table with_levels = {
    [TUTTI_ALL_REDUCE] = {[TUTTI_RING] = tutti_all_reduce_rail_ring,
                          [TUTTI_TREE] = tutti_all_reduce_rail_tree,
                          [TUTTI_TWO_LEVEL] = tutti_all_reduce_two_level,
                          [TUTTI_CHAIN] = tutti_all_reduce_chain},
    [TUTTI_REDUCE] = {[TUTTI_RING] = tutti_reduce_on_rails,
                      [TUTTI_TREE] = tutti_reduce_on_rails,
                      [TUTTI_CHAIN] = tutti_reduce_chain},
    [TUTTI_REDUCE_SCATTER] = {[TUTTI_RING] = tutti_reduce_scatter_rail_ring,
                              [TUTTI_TWO_LEVEL] = tutti_reduce_scatter_two_level,
                              [TUTTI_CHAIN] = tutti_reduce_scatter_chain},
    [TUTTI_ALL_GATHER] = {[TUTTI_RING] = tutti_all_gather_rail_ring, [TUTTI_TWO_LEVEL] = tutti_all_gather_two_level},
    [TUTTI_BROADCAST] = {[TUTTI_RING] = tutti_broadcast_on_rails,
                         [TUTTI_TREE] = tutti_broadcast_on_rails,
                         [TUTTI_TWO_LEVEL] = tutti_broadcast_on_rails},
    [TUTTI_ALL_TO_ALL] =
        {[TUTTI_RING] = tutti_all_to_all_between_hosts, [TUTTI_TWO_LEVEL] = tutti_all_to_all_between_hosts},
    [TUTTI_ALL_TO_ALL_V] = {[TUTTI_RING] = tutti_all_to_all_between_hosts},
};

bool tutti_plan_exists(enum tutti_collective collective, enum tutti_algorithm algorithm) {
    return flat[collective][algorithm] || with_levels[collective][algorithm];
}

/* A chain is in rank order only if the hosts are. */
static bool fits_chain(const struct tutti_call *call, const struct tutti_hosts *hosts) {
    return hosts->are_consecutive && (call->collective != TUTTI_REDUCE_SCATTER || hosts->smallest == hosts->largest);
}

bool tutti_plan_fits(const struct tutti_call *call, const struct tutti_topology *topology,
                     enum tutti_algorithm algorithm) {
    if (!tutti_plan_exists(call->collective, algorithm))
        return false;
    if (algorithm >= TUTTI_TWO_LEVEL)
        return tutti_plan_has_levels(call, topology, algorithm) &&
               (algorithm != TUTTI_CHAIN || fits_chain(call, &topology->hosts));
    if (!tutti_needs_whole_ranges(algorithm))
        return true;
    size_t blocks = algorithm == TUTTI_BRUCK ? (size_t)topology->nranks : 1;
    unsigned widest_log2 =
        tutti_reduces(call->collective) ? tutti_partial_log2(call->type) : tutti_type_log2(call->type);
    return !topology->on_gpu && (call->collective == TUTTI_ALL_GATHER ||
                                 call->count <= ((size_t)TUTTI_LARGEST_UNSLICED_BYTES >> widest_log2) / blocks);
}

static bool uses_scratch(const struct tutti_plan *plan, const struct tutti_step *step) {
    bool uses = step->range.buffer == TUTTI_SCRATCH;
    for (int i = step->first_source; i < step->first_source + step->source_count; i++)
        uses |= plan->sources[i].peer == TUTTI_LOCAL && plan->sources[i].range.buffer == TUTTI_SCRATCH;
    return uses;
}

static bool have_same_data(const struct tutti_step *a, const struct tutti_step *b) {
    return a->count && a->count == b->count && a->range.buffer == b->range.buffer &&
           a->range.offset == b->range.offset && a->lag == b->lag;
}

/* Marks the first run of sends that have the same data. */
static void mark_fan_out(struct tutti_plan *plan, struct tutti_round *round) {
    struct tutti_step *previous = NULL, *steps = &plan->steps[round->first_step];
    for (struct tutti_step *step = steps; step < steps + round->step_count; step++) {
        if (step->action != TUTTI_SEND)
            continue;
        if (previous && have_same_data(previous, step))
            round->fans_out = previous->fans_out = step->fans_out = true;
        else if (round->fans_out)
            return;
        previous = step;
    }
}

static void measure(struct tutti_plan *plan) {
    size_t least_lag = SIZE_MAX, most_lag = 0; /* of the steps that use scratch */
    plan->passes = 1;
    for (struct tutti_round *round = plan->rounds; round < plan->rounds + plan->round_count; round++) {
        int width = round->step_count;
        for (int i = 0; i < round->step_count; i++) {
            const struct tutti_step *step = &plan->steps[round->first_step + i];
            size_t slices = step->count ? (step->count - 1) / plan->slice + 1 : 1;
            plan->passes = tutti_max(plan->passes, (slices - 1) / tutti_plan_turns(plan) + 1 + step->lag);
            if (uses_scratch(plan, step)) {
                least_lag = tutti_min(least_lag, step->lag);
                most_lag = tutti_max(most_lag, step->lag);
            }
            plan->max_lag = (unsigned)tutti_max(plan->max_lag, step->lag);
            if (step->range.buffer == TUTTI_SCRATCH && plan->slice == TUTTI_UNSLICED)
                plan->scratch_elements = tutti_max(plan->scratch_elements, step->range.offset + step->count);
            else if (step->range.buffer == TUTTI_SCRATCH)
                plan->scratch_slots = tutti_max(plan->scratch_slots, step->range.offset + 1);
            plan->largest_step = tutti_max(plan->largest_step, step->count << plan->widest_log2);
            width += step->source_count;
            round->send_count += step->action == TUTTI_SEND;
            for (int source = 0; source < step->source_count; source++)
                round->receive_count += plan->sources[step->first_source + source].peer != TUTTI_LOCAL;
        }
        if (width > plan->widest_round)
            plan->widest_round = width;
    }
    plan->scratch_copies = 1 + most_lag - tutti_min(least_lag, most_lag);
    plan->scratch_elements += plan->scratch_slots * plan->scratch_copies * tutti_plan_turns(plan) * plan->slice;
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
        .type_log2 = tutti_type_log2(call->type),
        .widest_log2 = cut.widest_log2,
        .depth = cut.depth,
    };
    bool has_levels = tutti_plan_has_levels(call, topology, algorithm);
    void (*fill_in)(struct tutti_builder *) = (has_levels ? with_levels : flat)[call->collective][algorithm];
    if (!fill_in)
        return false;
    if (topology->batch_invariant && call->collective == TUTTI_REDUCE_SCATTER &&
        (has_levels || algorithm == TUTTI_RING))
        fill_in = tutti_reduce_scatter_chain;
    if (has_levels && tutti_plan_has_leaders(call, topology, algorithm))
        fill_in = tutti_all_reduce_by_leaders;
    fill_in(&(struct tutti_builder){.plan = plan,
                                    .call = call,
                                    .rank = rank,
                                    .nranks = topology->nranks,

                                    .hosts = has_levels ? &topology->hosts : NULL,
                                    .rails = &topology->rails.hosts,
                                    .turns = cut.turns,
                                    .batch_invariant = topology->batch_invariant});
    for (int i = 0; i < plan->round_count && topology->on_gpu; i++) /* its slices go through each round together */
        plan->rounds[i].ends_stage = true;
    if (!plan->out_of_memory && plan->depth && !topology->on_gpu)
        tutti_plan_form_stages(plan, &topology->hosts, rank);
    if (!plan->out_of_memory)
        measure(plan);
    for (int i = 0; i < plan->round_count && !topology->on_gpu && call->collective < TUTTI_ALL_TO_ALL; i++)
        mark_fan_out(plan, &plan->rounds[i]);
    return !plan->out_of_memory;
}

void tutti_plan_free(struct tutti_plan *plan) {
    free(plan->rounds);
    free(plan->steps);
    free(plan->sources);
    *plan = (struct tutti_plan){0};
}
