/* Pipelining keeps the network busy while a rank works: slices, their depth, and the stages that overlap them.
 *
 * A pipelined plan has `depth` slices under way at once. On a GPU each has blocks of its own. On the host, one thread
 * takes them in turn through a *stage*: the rounds from one wait for the network up to the next sends. Those sends are
 * buffered, so by the time that the first slice needs its data, the others have covered the way. */
#ifndef TUTTI_PLAN_PIPELINE_H
#define TUTTI_PLAN_PIPELINE_H

#include "core/plan/plan.h"

enum { TUTTI_MOST_TURNS = 64 };

/* These members of a plan can be computed without building it, and are the same on every rank. */
struct tutti_slicing {
    size_t slice, span;
    unsigned widest_log2;
    int depth;
    int fan;   /* the most sends, and the most receives, that a round has over the network */
    int turns; /* in each round of an all-to-all between hosts */
};

/* Returns true if the algorithm takes the hosts into account on this topology. */
bool tutti_plan_has_levels(const struct tutti_call *call, const struct tutti_topology *topology,
                           enum tutti_algorithm algorithm);
bool tutti_plan_has_leaders(const struct tutti_call *call, const struct tutti_topology *topology,
                            enum tutti_algorithm algorithm);
struct tutti_slicing tutti_plan_slicing(const struct tutti_call *call, const struct tutti_topology *topology,
                                        enum tutti_algorithm algorithm, size_t slice_bytes);
/* Rearranges a host plan's rounds into stages. */
void tutti_plan_form_stages(struct tutti_plan *plan, const struct tutti_hosts *hosts, int rank);

#endif
