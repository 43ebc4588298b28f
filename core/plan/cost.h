/* The alpha-beta cost model, and the choice of algorithm that it drives. Both depend only on inputs that are the same
 * on all ranks, so all ranks choose alike without communicating. */
#ifndef TUTTI_PLAN_COST_H
#define TUTTI_PLAN_COST_H

#include "core/plan/plan.h"

/* The policy holds the settings that limit the choice of algorithm. It is the same on every rank. */
struct tutti_policy {
    uint16_t allowed[TUTTI_COLLECTIVE_COUNT]; /* a bit per algorithm */
    bool deterministic;
};

/* Returns true if the policy allows only trees for an all-reduce. That is how programs ask for batch invariance: an
 * element's bits then depend neither on the count nor on the element's position. */
bool tutti_policy_pins_trees(const struct tutti_policy *policy);

/* Sets what the policy decides in a topology: batch invariance, grouping by cache, and the width of partial sums. */
void tutti_policy_apply(const struct tutti_policy *policy, struct tutti_topology *topology);

/* Returns the most that a small call on the GPUs of one host sends to a peer in one shot of LL words. Returns 0 if the
 * topology has no such calls. */
size_t tutti_shot_bytes(const struct tutti_topology *topology);

/* Returns the modelled time in microseconds. It is linear in the links' figures, so `tutti tune` can fit them. */
double tutti_plan_cost(const struct tutti_call *call, const struct tutti_topology *topology,
                       enum tutti_algorithm algorithm);
/* Returns a bit for each algorithm that may be chosen: the allowed ones, or all that fit if no allowed one does. */
unsigned tutti_plan_candidates(const struct tutti_call *call, const struct tutti_topology *topology,
                               const struct tutti_policy *policy);
/* Returns the call's own selection, or else the candidate with the lowest cost. */
enum tutti_algorithm tutti_plan_choose(const struct tutti_call *call, const struct tutti_topology *topology,
                                       const struct tutti_policy *policy);

#endif
