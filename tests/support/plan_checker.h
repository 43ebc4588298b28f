/* Runs all ranks' plans on symbols, with no transport, and compares the outputs with what the API promises.
 *
 * It is the least forgiving executor that plan.h allows. A connection holds one element. A send ends only when all of
 * it has been received; in a round that overwrites its sends it ends when all is in the connection, and the other steps
 * stay behind the slowest send. A step takes an element from all its sources at once. Each of these only adds waiting,
 * so plans that end here end with any more buffering too. */
#ifndef TUTTI_TESTS_PLAN_CHECKER_H
#define TUTTI_TESTS_PLAN_CHECKER_H

#include "tests/support/plan_team.h"

/* Null if the plans are right. Otherwise the first fault and its place, in text that lasts until the next call. */
const char *check_plans(const struct plan_team *team);

#endif
