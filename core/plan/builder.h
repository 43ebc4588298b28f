/* The plan builder, with which an algorithm appends rounds and steps to a plan that the caller owns. If memory runs
 * out, the builder notes that in the plan, and later calls do nothing. */
#ifndef TUTTI_PLAN_BUILDER_H
#define TUTTI_PLAN_BUILDER_H

#include "core/plan/plan.h"

struct tutti_builder {
    struct tutti_plan *plan;
    const struct tutti_call *call;
    int rank, nranks;

    const struct tutti_hosts *hosts, *rails; /* null unless the algorithm has two levels; see hierarchy.h */
    int turns;                               /* from the slicing */
    bool batch_invariant;
    unsigned lag; /* given to the steps that are added */
};

/* A block is a run of consecutive elements in a buffer. */
struct tutti_block {
    size_t offset, count;
};

void tutti_begin_round(struct tutti_builder *b, bool overwrites_sends);
/* Marks the current round as one in which the ranks exchange data over the network, so that a stage ends there. Ranks
 * of one host must mark the rounds between the same messages. */
void tutti_mark_crossing(struct tutti_builder *b);
/* The peer copies the data of a send, and reduces the data of a contribution. */
void tutti_add_send(struct tutti_builder *b, int peer, struct tutti_range from, size_t count);
void tutti_add_contribution(struct tutti_builder *b, int peer, struct tutti_range from, size_t count);
void tutti_add_receive(struct tutti_builder *b, int peer, struct tutti_range to, size_t count);
void tutti_add_copy(struct tutti_builder *b, struct tutti_range from, struct tutti_range to, size_t count);
/* Adds a reduce step. The calls of tutti_add_source that follow give its sources, in order. */
void tutti_add_reduce(struct tutti_builder *b, struct tutti_range to, size_t count);
void tutti_add_source(struct tutti_builder *b, int peer, struct tutti_range from);
/* Adds a reduce step with its sources. It puts the partial sources first, and otherwise keeps their order. */
void tutti_add_fold(struct tutti_builder *b, struct tutti_range to, size_t count, const struct tutti_source *sources,
                    int source_count);
/* If the call has a bias, this adds a round that folds it into the output, with one step for each of `parts` parts. */
void tutti_add_bias_round(struct tutti_builder *b, int parts);

/* Cuts the call's elements into nearly equal parts, and returns part `index`. The last parts may be empty. */
struct tutti_block tutti_part(const struct tutti_builder *b, int index, int parts);
/* Returns a rank's block. In a collective that has no block per rank, that is the rank's part of the whole buffer. */
struct tutti_block tutti_block_of(const struct tutti_builder *b, int rank);

static inline int tutti_rank_at(const struct tutti_builder *b, int distance) {
    return ((b->rank + distance) % b->nranks + b->nranks) % b->nranks;
}

static inline struct tutti_range tutti_input(size_t offset) {
    return (struct tutti_range){.buffer = TUTTI_INPUT, .offset = offset};
}

static inline struct tutti_range tutti_output(size_t offset) {
    return (struct tutti_range){.buffer = TUTTI_OUTPUT, .offset = offset};
}

static inline struct tutti_range tutti_scratch(size_t offset, bool partial) {
    return (struct tutti_range){.buffer = TUTTI_SCRATCH, .offset = offset, .partial = partial};
}

#endif
