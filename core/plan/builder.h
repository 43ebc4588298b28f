/* What algorithms are written with. Running out of memory is noted in the plan, and later calls do nothing. */
#ifndef TUTTI_PLAN_BUILDER_H
#define TUTTI_PLAN_BUILDER_H

#include "core/plan/plan.h"

struct tutti_builder {
    struct tutti_plan *plan;
    const struct tutti_call *call;
    int rank, nranks;
    const struct tutti_hosts *hosts; /* null unless the algorithm has two levels */
    bool batch_invariant;
    unsigned lag; /* given to the steps that are added */
};

/* Consecutive elements of a buffer. */
struct tutti_block {
    size_t offset, count;
};

void tutti_begin_round(struct tutti_builder *b, bool overwrites_sends);
/* For data that the peer copies, and for data that it reduces. */
void tutti_add_send(struct tutti_builder *b, int peer, struct tutti_range from, size_t count);
void tutti_add_contribution(struct tutti_builder *b, int peer, struct tutti_range from, size_t count);
void tutti_add_receive(struct tutti_builder *b, int peer, struct tutti_range to, size_t count);
void tutti_add_copy(struct tutti_builder *b, struct tutti_range from, struct tutti_range to, size_t count);
/* Its sources follow, in order. */
void tutti_add_reduce(struct tutti_builder *b, struct tutti_range to, size_t count);
void tutti_add_source(struct tutti_builder *b, int peer, struct tutti_range from);
/* Both in one. It takes the partial sources first, and otherwise keeps their order. */
void tutti_add_fold(struct tutti_builder *b, struct tutti_range to, size_t count, const struct tutti_source *sources,
                    int source_count);
/* Folds the bias into part of the output, if the call has one. */
void tutti_add_bias_round(struct tutti_builder *b, int parts);

/* Part `index` of the call's elements, when they are cut into nearly equal parts. Late parts may be empty. */
struct tutti_block tutti_part(const struct tutti_builder *b, int index, int parts);
/* A rank's block: for a collective that has one per rank, that; otherwise its part of the whole. */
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
