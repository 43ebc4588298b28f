/* A plan is one rank's schedule for a collective. It is a pure function of the call, the rank and the topology.
 *
 * A plan is a list of rounds. The steps of a round advance together, and a round starts when the one before has ended.
 * In a round a rank sends to a peer at most once, and receives from a peer at most once.
 *
 * A plan's size does not depend on the count. An executor pipelines it in passes: in each pass, a step handles one
 * slice of its range (tutti_plan_slice). So ranges that overlap must start at the same element, unless the plan is not
 * sliced. */
#ifndef TUTTI_PLAN_PLAN_H
#define TUTTI_PLAN_PLAN_H

#include "core/topo/topology.h"

/* An all-to-all-v has a count and a displacement for each peer. In place, a peer's share is the same range in both
 * directions; plans allow no other overlap. A rank's two counts for itself must be equal. */
struct tutti_shares {
    const size_t *counts, *offsets;
};

struct tutti_call {
    size_t count; /* per rank, for collectives with a block per rank */
    enum tutti_collective collective;
    ncclDataType_t type;
    int op;   /* 0 unless it reduces */
    int root; /* 0 unless it has one */
    bool in_place, has_bias;
    struct tutti_shares sent, received;
};

enum tutti_buffer { TUTTI_INPUT, TUTTI_OUTPUT, TUTTI_BIAS, TUTTI_SCRATCH };

/* A range says where a step's elements start. In a sliced plan's scratch, `offset` numbers a slot for one slice. */
struct tutti_range {
    size_t offset;
    enum tutti_buffer buffer;
    bool partial; /* the elements are partial results, in the accumulator's type */
};

static inline unsigned tutti_range_log2(const struct tutti_range *range, ncclDataType_t type) {
    return range->partial ? tutti_partial_log2(type) : tutti_type_log2(type);
}

enum { TUTTI_LOCAL = -1 };

/* If the source is a peer, only `partial` in its range has a meaning. */
struct tutti_source {
    int peer;
    struct tutti_range range;
};

enum tutti_action {
    TUTTI_SEND,
    TUTTI_COPY, /* a copy onto itself must be skipped, since the round may be sending that range */
    /* This action scales the sources that are ranks' inputs, and folds all sources in order. For an average it then
     * divides, unless the result is partial. Partial sources come first. */
    TUTTI_REDUCE_SOURCES,
    TUTTI_APPLY_BIAS, /* folds, with no scaling or division */
};

struct tutti_step {
    enum tutti_action action;
    int peer;                 /* of a send */
    struct tutti_range range; /* what a send reads, or what any other step writes */
    size_t count;
    int first_source, source_count;
    unsigned lag; /* passes by which the step trails, so that it can forward what the last pass brought */
    bool reduced; /* a send that the peer reduces rather than copies */
};

struct tutti_round {
    int first_step, step_count;
    int send_count, receive_count; /* messages */
    /* If this is set, steps overwrite what the round sends. The sends must then copy their data out, and the other
     * steps must not overtake them. */
    bool overwrites_sends;
};

/* The caller owns a plan, which starts as all zeros. Building it again reuses its memory. */
struct tutti_plan {
    struct tutti_round *rounds;
    struct tutti_step *steps;
    struct tutti_source *sources;
    int round_count, step_count, source_count;
    size_t round_capacity, step_capacity, source_capacity;
    bool out_of_memory;

    enum tutti_algorithm algorithm;
    size_t slice;         /* elements, or TUTTI_UNSLICED; the same on every rank */
    size_t span;          /* elements in a typical range; the same on every rank */
    unsigned widest_log2; /* log2 of the bytes in the widest element; the same on every rank */
    size_t passes;
    unsigned max_lag;
    size_t scratch_slots;    /* each exists max_lag + 1 times, so that a trailing step finds its slice intact */
    size_t scratch_elements; /* in all, each of the widest size */
    int widest_round;        /* in steps and sources together */
};

#define TUTTI_UNSLICED SIZE_MAX
/* Unsliced plans keep a whole call in scratch, so they take calls only up to this size. */
enum { TUTTI_LARGEST_UNSLICED_BYTES = 4 << 20 };

bool tutti_plan_exists(enum tutti_collective collective, enum tutti_algorithm algorithm);
/* Returns true if the algorithm exists for the collective, and can run this call on this topology. */
bool tutti_plan_fits(const struct tutti_call *call, const struct tutti_topology *topology,
                     enum tutti_algorithm algorithm);

/* The cost model needs only these three members of a plan, which can be computed without building it. */
struct tutti_slicing {
    size_t slice, span;
    unsigned widest_log2;
};
struct tutti_slicing tutti_plan_slicing(const struct tutti_call *call, const struct tutti_topology *topology,
                                        enum tutti_algorithm algorithm, size_t slice_bytes);

/* Builds a plan with an algorithm that fits. A slice has at most `slice_bytes`. Returns false if memory ran out. */
bool tutti_plan_build(struct tutti_plan *plan, const struct tutti_call *call, int rank,
                      const struct tutti_topology *topology, enum tutti_algorithm algorithm, size_t slice_bytes);
void tutti_plan_free(struct tutti_plan *plan);

enum { TUTTI_SLICE_BYTES = 256 * 1024 };

struct tutti_slice {
    size_t index;
    size_t first, count; /* elements, from the start of the step's ranges */
};

/* Returns false if the step is idle in this pass. An empty step still runs once, so that ranks compare their calls. */
static inline bool tutti_plan_slice(const struct tutti_plan *plan, const struct tutti_step *step, size_t pass,
                                    struct tutti_slice *slice) {
    if (pass < step->lag)
        return false;
    slice->index = pass - step->lag;
    slice->first = slice->index * plan->slice;
    if (slice->index && slice->first >= step->count)
        return false;
    slice->count = tutti_min(plan->slice, step->count - slice->first);
    return true;
}

/* Returns the element at which a range's slice starts. */
static inline size_t tutti_plan_locate(const struct tutti_plan *plan, const struct tutti_range *range,
                                       const struct tutti_slice *slice) {
    if (range->buffer != TUTTI_SCRATCH || plan->slice == TUTTI_UNSLICED)
        return range->offset + slice->first;
    size_t copies = plan->max_lag + 1;
    return (range->offset * copies + slice->index % copies) * plan->slice;
}

#endif
