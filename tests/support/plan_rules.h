/* The rules that one rank's round must keep, whatever the other ranks do. */
#ifndef TUTTI_TESTS_PLAN_RULES_H
#define TUTTI_TESTS_PLAN_RULES_H

#include "tests/support/plan_team.h"

/* Null, or the rule that the round breaks in this pass. If null, all its windows lie within the member's buffers. */
const char *plan_round_fault(const struct plan_team *team, int rank, const struct tutti_round *round,
                             const struct tutti_plan_cursor *at);

/* Where a range's slice starts in the member's memory. */
static inline size_t plan_address(const struct plan_member *member, const struct tutti_range *range,
                                  const struct tutti_slice *slice) {
    return member->buffers[range->buffer].start + tutti_plan_locate(&member->plan, range, slice);
}

#endif
