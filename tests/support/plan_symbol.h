/* What the plan checker computes with in place of numbers: a record of where an element came from. */
#ifndef TUTTI_TESTS_PLAN_SYMBOL_H
#define TUTTI_TESTS_PLAN_SYMBOL_H

#include "tests/support/random.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SYMBOL_MAX_RANKS = 1024, EXACT_RANKS = 64 };

enum symbol_kind {
    SYMBOL_UNWRITTEN,
    SYMBOL_INPUT,
    SYMBOL_BIAS,
    SYMBOL_PARTIAL,
    SYMBOL_RESULT, /* divided and rounded, so it must not be reduced again */
};

struct symbol {
    uint64_t ranks; /* the sum of the weights of those that have contributed */
    int highest;
    size_t element; /* which element of those ranks' buffers */
    enum symbol_kind kind;
    bool has_inputs;   /* a total into which some have been folded */
    bool out_of_order; /* not folded from the lowest rank up */
    uint64_t biased_by;
    uint64_t association; /* a hash of what was folded into what */
};

/* A bit for each of the first ranks. The rest get scattered numbers, so that two sets of ranks have the same sum only
 * by a chance of one in 2^64. */
static inline uint64_t rank_weight(int rank) {
    return rank < EXACT_RANKS ? (uint64_t)1 << rank : random_bits(&(uint64_t){(uint64_t)rank});
}

/* These give null, or what is wrong. */

/* Folds what `rank` supplied into a total, which starts as zeros and becomes a partial result. */
const char *symbol_fold(struct symbol *total, struct symbol next, int rank);
const char *symbol_add_bias(struct symbol *result, struct symbol bias);
/* Order counts unless `wanted` is out of order. */
const char *symbol_compare(struct symbol found, struct symbol wanted);

#endif
