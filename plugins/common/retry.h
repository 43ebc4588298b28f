/* Paces the retries to reach a peer while the network has no route to it, as when a link flaps or a neighbour lookup
 * goes unanswered. Nothing here waits: the caller returns "not yet", and is called again. */
#ifndef TUTTI_COMMON_RETRY_H
#define TUTTI_COMMON_RETRY_H

#include <stdbool.h>

/* As in NCCL, the nth retry comes after n pauses. Tries can be slow themselves, so they also end once as much time has
 * passed as all the pauses add up to. */
struct tutti_retry_policy {
    int count, pause_ms;
};
#define TUTTI_DEFAULT_RETRY_POLICY ((struct tutti_retry_policy){34, 100}) /* a minute */

/* A retry's state starts as zeros. */
struct tutti_retry {
    int failures;
    double first_failure_ms, next_try_ms;
};

bool tutti_retry_is_due(const struct tutti_retry *retry);
/* Counts a try that failed with this errno value. Returns false if no retry is to follow, as after a refusal. */
bool tutti_retry_after(struct tutti_retry *retry, struct tutti_retry_policy policy, int error);

#endif
