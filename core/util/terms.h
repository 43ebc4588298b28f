/* The definitions that all layers share: the collectives, algorithms, data types and operators, with their names and
 * sizes, and a few arithmetic helpers. */
#ifndef TUTTI_UTIL_TERMS_H
#define TUTTI_UTIL_TERMS_H

#include <rccl/rccl.h>
#include <stdbool.h>

enum { TUTTI_MAX_RANKS = 1 << 19 };

/* Hashes multiply by this, which is 2^64 over the golden ratio. */
#define TUTTI_HASH_MIXER UINT64_C(0x9e3779b97f4a7c15)

enum tutti_collective {
    TUTTI_ALL_REDUCE,
    TUTTI_REDUCE,
    TUTTI_REDUCE_SCATTER,
    TUTTI_ALL_GATHER,
    TUTTI_BROADCAST,
    TUTTI_GATHER,
    TUTTI_SCATTER,
    TUTTI_ALL_TO_ALL,
    TUTTI_ALL_TO_ALL_V,
    TUTTI_SEND_RECV,
    TUTTI_COLLECTIVE_COUNT,
    /* One-sided calls have no plan, and no counterpart on the peer. */
    TUTTI_PUT_SIGNAL = TUTTI_COLLECTIVE_COUNT,
    TUTTI_SIGNAL,
    TUTTI_WAIT_SIGNAL,
    TUTTI_CALL_KINDS
};

enum tutti_algorithm {
    TUTTI_DIRECT,
    TUTTI_TWO_SHOT,
    TUTTI_RING,
    TUTTI_TREE,
    TUTTI_RECURSIVE_DOUBLING,
    TUTTI_HALVING_DOUBLING,
    TUTTI_BRUCK,
    TUTTI_TWO_LEVEL,
    TUTTI_CHAIN,
    TUTTI_ALGORITHM_COUNT
};
/* This mask has a bit for each algorithm that reduces the inputs in rank order. */
enum { TUTTI_IN_RANK_ORDER = 1 << TUTTI_DIRECT | 1 << TUTTI_TWO_SHOT | 1 << TUTTI_CHAIN };

/* Built-in operators have ncclRedOp_t's values. This value stands for every operator that the program creates. */
#define TUTTI_PRE_MUL_SUM ncclNumOps

extern const char *const tutti_collective_names[TUTTI_CALL_KINDS];
extern const char *const tutti_algorithm_names[TUTTI_ALGORITHM_COUNT];
extern const char *const tutti_type_names[ncclNumTypes];
extern const char *const tutti_op_names[TUTTI_PRE_MUL_SUM + 1];

/* Returns the index in `names` of a word of `length` bytes, ignoring case, or -1 if it is not there. */
int tutti_find_name(const char *const *names, int count, const char *word, size_t length);

/* These two functions return log2 of the size in bytes of an element and of a partial result. */
static inline unsigned tutti_type_log2(ncclDataType_t type) {
    static const uint8_t log2_sizes[ncclNumTypes] = {0, 0, 2, 2, 3, 3, 1, 2, 3, 1, 0, 0};
    return log2_sizes[type];
}

static inline unsigned tutti_partial_log2(ncclDataType_t type) {
    return type >= ncclFloat16 && type != ncclFloat64 ? 2 : tutti_type_log2(type);
}

static inline bool tutti_reduces(enum tutti_collective collective) {
    return collective <= TUTTI_REDUCE_SCATTER;
}

static inline bool tutti_has_root(enum tutti_collective collective) {
    return collective == TUTTI_REDUCE || (collective >= TUTTI_BROADCAST && collective <= TUTTI_SCATTER);
}

static inline bool tutti_has_peer(enum tutti_collective collective) {
    return collective >= TUTTI_SEND_RECV;
}

static inline bool tutti_is_one_sided(enum tutti_collective collective) {
    return collective >= TUTTI_PUT_SIGNAL;
}

static inline size_t tutti_min(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline size_t tutti_max(size_t a, size_t b) {
    return a > b ? a : b;
}

/* Rounds a positive number down to a power of two. */
static inline int tutti_power_of_two_up_to(int number) {
    return 1 << (31 - __builtin_clz((unsigned)number));
}

/* Returns log2 of the number, rounded up. */
static inline int tutti_log2_up(int number) {
    return number > 1 ? 32 - __builtin_clz((unsigned)number - 1) : 0;
}

#define TUTTI_LENGTH(array) (sizeof(array) / sizeof *(array))

#endif
