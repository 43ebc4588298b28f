/* All ranks' calls and plans for one collective, and what the API promises about their buffers. */
#ifndef TUTTI_TESTS_PLAN_TEAM_H
#define TUTTI_TESTS_PLAN_TEAM_H

#include "core/plan/plan.h"
#include "tests/support/plan_symbol.h"

struct plan_case {
    struct tutti_call call; /* an all-to-all-v gets random shares of up to `count` elements */
    enum tutti_algorithm algorithm;
    int nranks, node_size;
    uint64_t placement;   /* the seed of place_ranks */
    bool batch_invariant; /* all elements must then be folded in the same order */
    uint64_t in_place;    /* a bit per rank, modulo 64, since ranks may differ in this */
    size_t slice_bytes;
    enum { UNPIPELINED, PIPELINED, ON_GPU } way; /* in the last two, slice_bytes is the network's piece */
    bool narrow_partials, nodes_are_caches;
    bool rails_are_shuffled; /* a rank's place on its host is not its local index */
    uint64_t seed;
};

/* Where a buffer lies in its rank's memory, in elements. One that the rank does not use is empty. */
struct extent {
    size_t start, length;
};

struct share_table {
    size_t counts[SYMBOL_MAX_RANKS], offsets[SYMBOL_MAX_RANKS];
};

struct plan_member {
    struct tutti_call call;
    struct tutti_plan plan;
    struct extent buffers[TUTTI_SCRATCH + 1]; /* scratch is the last in memory */
    struct share_table sent, received;
};

/* Start from zeros. Building again reuses the plans' memory. */
struct plan_team {
    struct plan_case spec;
    const int *host_of;
    uint64_t everyone; /* the sum of the ranks' weights */
    struct plan_member members[SYMBOL_MAX_RANKS];
};

struct tutti_topology plan_topology(const struct plan_case *spec);
/* False if memory ran out. */
bool plan_team_build(struct plan_team *team, const struct plan_case *spec);
void plan_team_free(struct plan_team *team);

/* What an element of a rank's output must hold after the call. */
struct symbol plan_team_promise(const struct plan_team *team, int rank, size_t element);

#endif
