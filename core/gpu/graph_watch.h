/* Tells when a graph and all its instances have been destroyed, through the runtime's user objects.
 *
 * That is only a hint. On HIP, an instance that has been updated from a graph still runs that graph's kernels. */
#ifndef TUTTI_GPU_GRAPH_WATCH_H
#define TUTTI_GPU_GRAPH_WATCH_H

#include "core/gpu/runtime/runtime.h"

#include <stdatomic.h>

struct tutti_graph_watch;

/* This counts the watches in the process whose graphs have ended. */
extern _Atomic uint64_t tutti_ended_graph_watches;

/* Returns null if the runtime cannot tell. The graph's device must be current. */
struct tutti_graph_watch *tutti_graph_watch_create(hipGraph_t graph);
bool tutti_graph_has_ended(const struct tutti_graph_watch *watch);
/* The watch may be null, and its graph may live on. */
void tutti_graph_watch_free(struct tutti_graph_watch *watch);

#endif
