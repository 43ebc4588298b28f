/* Small collectives in a group share network messages: the first one's send carries the inputs of those after it.
 * Each keeps its own envelope, so a peer need not group its calls in the same way. */
#ifndef TUTTI_HOST_COALESCE_H
#define TUTTI_HOST_COALESCE_H

#include "core/host/executor.h"

/* How many of the collectives after the one that is starting can ride with it. */
int tutti_count_coalesced_calls(const struct tutti_executor *executor);
/* For a send of that collective, on an open network connection, before it is first advanced. */
void tutti_add_coalesced_calls(const struct tutti_executor *executor, const struct tutti_transfer *send, int count);

#endif
