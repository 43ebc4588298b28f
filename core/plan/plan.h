/* A plan is one rank's part in a collective, as a pure function of the call, the rank and the topology.
 *
 * It is a list of rounds. The steps of a round advance together, and a round starts when the one before has ended.
 * In a round a rank sends to a peer at most once, and receives from a peer at most once.
 *
 * A plan's size does not depend on the count. An executor runs it in passes: in each, a step handles one slice of its
 * range (tutti_plan_slice). So ranges that overlap must start at the same element, unless the plan is not sliced. */
#ifndef TUTTI_PLAN_PLAN_H
#define TUTTI_PLAN_PLAN_H

#include "core/topo/topology.h"

/* The counts and displacements of an all-to-all-v, one per peer. In place, a peer's share is the same range in both
 * directions; plans know no other overlap. A rank's two counts for itself must be equal. */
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

/* Where a step's elements start. In a sliced plan's scratch, offset numbers a slot, which holds one slice. */
struct tutti_range {
    size_t offset;
    enum tutti_buffer buffer;
    bool partial; /* the elements are partial results, in the accumulator's type */
};

static inline unsigned tutti_range_log2(const struct tutti_range *range, ncclDataType_t type) {
    return range->partial ? tutti_partial_log2(type) : tutti_type_log2(type);
}

enum { TUTTI_LOCAL = -1 };

/* Of a peer's range only `partial` means anything. */
struct tutti_source {
    int peer;
    struct tutti_range range;
};

enum tutti_action {
    TUTTI_SEND,
    TUTTI_COPY, /* one onto itself must be skipped, since the round may be sending that range */
    /* Scales the sources that are ranks' inputs, folds all in order, and for an average divides unless the result is
     * partial. Partial sources come first. */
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
    /* Steps overwrite what the round sends. Sends must copy their data out, and the others must stay behind them. */
    bool overwrites_sends;
};

/* Start from zeros. Building again reuses the memory. */
struct tutti_plan {
    struct tutti_round *rounds;
    struct tutti_step *steps;
    struct tutti_source *sources;
    int round_count, step_count, source_count;
    size_t round_capacity, step_capacity, source_capacity;
    bool out_of_memory;

    enum tutti_algorithm algorithm;
    size_t slice; /* elements, or TUTTI_UNSLICED; the same on every rank */
    size_t span;  /* elements in a typical range, and the size of the widest as an exponent; the same on every rank */
    unsigned widest_log2;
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
/* Whether it exists, and can run this call on this topology. */
bool tutti_plan_fits(const struct tutti_call *call, const struct tutti_topology *topology,
                     enum tutti_algorithm algorithm);

/* The members of a plan with these names, for one who needs no more of it. */
struct tutti_cut_up {
    size_t slice, span;
    unsigned widest_log2;
};
struct tutti_cut_up tutti_plan_cut_up(const struct tutti_call *call, const struct tutti_topology *topology,
                                      enum tutti_algorithm algorithm, size_t slice_bytes);

/* The algorithm must fit. slice_bytes bounds a slice where it needs slices. False if memory ran out. */
bool tutti_plan_build(struct tutti_plan *plan, const struct tutti_call *call, int rank,
                      const struct tutti_topology *topology, enum tutti_algorithm algorithm, size_t slice_bytes);
void tutti_plan_free(struct tutti_plan *plan);

enum { TUTTI_SLICE_BYTES = 256 * 1024 };

struct tutti_slice {
    size_t index;
    size_t first, count; /* elements, from the start of the step's ranges */
};

/* False if the step has nothing to do in this pass. An empty step still runs once, so that ranks compare calls. */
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

/* The element at which a range's slice starts. */
static inline size_t tutti_plan_locate(const struct tutti_plan *plan, const struct tutti_range *range,
                                       const struct tutti_slice *slice) {
    if (range->buffer != TUTTI_SCRATCH || plan->slice == TUTTI_UNSLICED)
        return range->offset + slice->first;
    size_t copies = plan->max_lag + 1;
    return (range->offset * copies + slice->index % copies) * plan->slice;
}

#endif
