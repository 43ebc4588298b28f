/* The cost model, and the choice of algorithm that it drives. They depend on nothing that ranks may differ in. */
#ifndef TUTTI_PLAN_COST_H
#define TUTTI_PLAN_COST_H

#include "core/plan/plan.h"

/* What limits the choice of an algorithm. The same on every rank. */
struct tutti_policy {
    uint16_t allowed[TUTTI_COLLECTIVE_COUNT]; /* a bit per algorithm */
    bool deterministic;
};

/* Whether the policy allows an all-reduce nothing but trees. That is how programs ask that an element's bits depend
 * neither on the count nor on its place. */
bool tutti_policy_pins_trees(const struct tutti_policy *policy);

/* The modelled time in microseconds. It is linear in the links' figures, which lets them be fitted. */
double tutti_plan_cost(const struct tutti_call *call, const struct tutti_topology *topology,
                       enum tutti_algorithm algorithm);
/* A bit for each algorithm that may be chosen: those allowed, or all if none of those fits the call. */
unsigned tutti_plan_candidates(const struct tutti_call *call, const struct tutti_topology *topology,
                               const struct tutti_policy *policy);
/* The cheapest of them. */
enum tutti_algorithm tutti_plan_choose(const struct tutti_call *call, const struct tutti_topology *topology,
                                       const struct tutti_policy *policy);

#endif
