/* Coalesces the small collectives of a group into shared network messages: the first one's send also carries the inputs
 * of those after it. Each keeps its own envelope, so a peer need not group its calls in the same way. */
#ifndef TUTTI_HOST_COALESCE_H
#define TUTTI_HOST_COALESCE_H

#include "core/host/executor.h"

/* Returns how many of the following collectives can be coalesced with the one that is starting. */
int tutti_count_coalesced_calls(const struct tutti_executor *executor);
/* Adds their inputs to a send of that collective. The send is on an open network connection, and has not advanced. */
void tutti_add_coalesced_calls(const struct tutti_executor *executor, const struct tutti_transfer *send, int count);

#endif
