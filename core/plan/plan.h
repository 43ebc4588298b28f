/* A plan is one rank's schedule for a collective. It is a pure function of the call, the rank and the topology.
 *
 * A plan is a list of rounds. The steps of a round advance together, and a round starts when the one before has ended.
 * In a round a rank sends to a peer of its host at most once, and receives from one at most once. Several transfers
 * with a peer on another host go in the order of their steps.
 *
 * A plan's size does not depend on the count. An executor pipelines it in passes: in each pass, a step handles one
 * slice of its range (tutti_plan_slice), or several in turn (pipeline.h). So ranges that overlap must start at the same
 * element, unless the plan is not sliced. */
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
    uint8_t selection;     /* one more than the algorithm that the call's config has selected, or 0 */
    uint8_t channel_limit; /* the most blocks that it may use on a GPU, or 0 */
    struct tutti_shares sent, received;
};

enum tutti_buffer { TUTTI_INPUT, TUTTI_OUTPUT, TUTTI_BIAS, TUTTI_SCRATCH };

/* A range says where a step's elements start. In a sliced plan's scratch, `offset` numbers a slot for one slice. */
struct tutti_range {
    size_t offset;
    enum tutti_buffer buffer;
    bool partial; /* the elements are partial results, of the plan's widest size */
};

/* Returns whether a range that has been sent is certain not to be written again in the call. */
static inline bool tutti_range_stays(const struct tutti_call *call, const struct tutti_range *range) {
    const bool overwrites_input =
        call->in_place && (tutti_reduces(call->collective) || call->collective >= TUTTI_ALL_TO_ALL);
    return range->buffer == TUTTI_INPUT ? !overwrites_input : range->buffer == TUTTI_OUTPUT && !call->has_bias;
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
    /* A round's sends that have this set have the same data, and may advance together, at the slowest reader's pace. */
    bool fans_out;
};

struct tutti_round {
    int first_step, step_count;
    int send_count, receive_count; /* messages */
    bool fans_out;                 /* some of its sends do */
    /* If this is set, steps overwrite what the round sends. The sends must then copy their data out, and the other
     * steps must not overtake them. */
    bool overwrites_sends;
    bool ends_stage; /* while the plan is being built, this marks a crossing round */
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
    size_t slice;                    /* elements, or TUTTI_UNSLICED; the same on every rank */
    size_t span;                     /* elements in a typical range; the same on every rank */
    unsigned type_log2, widest_log2; /* of the bytes in an element, and in a partial result if there are any */
    int depth;                       /* the slices in a pass, or 0 if it is not pipelined; the same on every rank */
    size_t passes;
    unsigned max_lag;
    size_t scratch_slots;
    size_t scratch_copies; /* the passes for which a slot keeps its slices, so that a trailing step finds them intact */
    size_t scratch_elements; /* in all, each of the widest size */
    size_t largest_step;     /* in bytes, whether it is sliced or not */
    int widest_round;        /* in steps and sources together */
};

static inline unsigned tutti_range_log2(const struct tutti_plan *plan, const struct tutti_range *range) {
    return range->partial ? plan->widest_log2 : plan->type_log2;
}

/* These algorithms' ranges overlap at different offsets, so they cannot be sliced. A GPU slices everything. */
static inline bool tutti_needs_whole_ranges(enum tutti_algorithm algorithm) {
    return algorithm == TUTTI_HALVING_DOUBLING || algorithm == TUTTI_BRUCK;
}

/* A connection to another host takes this many slices of a pipelined plan before their receives have begun. */
enum { TUTTI_BUFFERED_SLICES = 16 };

#define TUTTI_UNSLICED SIZE_MAX
/* Unsliced plans keep a whole call in scratch, so they take calls only up to this size. */
enum { TUTTI_LARGEST_UNSLICED_BYTES = 4 << 20 };

bool tutti_plan_exists(enum tutti_collective collective, enum tutti_algorithm algorithm);
/* Returns true if the algorithm exists for the collective, and can run this call on this topology. */
bool tutti_plan_fits(const struct tutti_call *call, const struct tutti_topology *topology,
                     enum tutti_algorithm algorithm);

/* Builds a plan with an algorithm that fits. A slice has at most `slice_bytes`, unless the plan is pipelined. Returns
 * false if memory ran out. */
bool tutti_plan_build(struct tutti_plan *plan, const struct tutti_call *call, int rank,
                      const struct tutti_topology *topology, enum tutti_algorithm algorithm, size_t slice_bytes);
void tutti_plan_free(struct tutti_plan *plan);

enum { TUTTI_SLICE_BYTES = 256 * 1024 };

struct tutti_slice {
    size_t index;
    size_t first, count; /* elements, from the start of the step's ranges */
};

/* A cursor in a host plan starts as zeros. `turn` counts the slices of a pass, and `stage` is its stage's first round.
 */
struct tutti_plan_cursor {
    size_t pass;
    int round, stage, turn;
};

static inline size_t tutti_plan_turns(const struct tutti_plan *plan) {
    return plan->depth ? (size_t)plan->depth : 1;
}

/* Moves on to the next round. Returns false at the plan's end. */
static inline bool tutti_plan_next(const struct tutti_plan *plan, struct tutti_plan_cursor *at) {
    if (plan->rounds[at->round++].ends_stage) {
        at->turn = at->turn + 1 < plan->depth ? at->turn + 1 : 0;
        at->round = at->stage = at->turn ? at->stage : at->round;
    }
    if (at->round == plan->round_count)
        *at = (struct tutti_plan_cursor){.pass = at->pass + 1};
    return at->pass < plan->passes;
}

/* Returns false if the step is idle there. An empty step still runs once, so that ranks compare their calls. */
static inline bool tutti_plan_slice(const struct tutti_plan *plan, const struct tutti_step *step,
                                    const struct tutti_plan_cursor *at, struct tutti_slice *slice) {
    if (at->pass < step->lag)
        return false;
    slice->index = (at->pass - step->lag) * tutti_plan_turns(plan) + (size_t)at->turn;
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
    size_t copies = plan->scratch_copies * tutti_plan_turns(plan);
    return (range->offset * copies + slice->index % copies) * plan->slice;
}

#endif
