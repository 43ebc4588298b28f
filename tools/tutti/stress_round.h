/* Draws the rounds of `tutti stress`. A round is a pure function of the seed and its number, so that the ranks agree on
 * it without a message, and so that the seed repeats it.
 *
 * A round is a list of calls, each with buffers of its own in an arena. The list runs in several passes. Each pass has
 * new data in the same buffers, and either makes the calls or replays a graph of them. */
#ifndef TUTTI_COMMAND_STRESS_ROUND_H
#define TUTTI_COMMAND_STRESS_ROUND_H

#include "tools/tutti/perf_call.h"

enum { MOST_CALLS = 64, MOST_PASSES = 32 };

/* The library's kernels change near these sizes. */
enum size_class { SMALL_CALL, MEDIUM_CALL, LARGE_CALL, SIZE_CLASSES };
enum { LARGEST_SMALL_CALL = 32 << 10, LARGEST_MEDIUM_CALL = 1 << 20 };

struct round_request {
    uint64_t seed;
    size_t max_bytes;
    int rank, nranks;
};

struct drawn_call {
    enum tutti_collective collective;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root;
    size_t bytes; /* of the larger buffer */
    bool in_place;
    size_t offsets[2]; /* of its buffers in the arena; their alignment differs between ranks */
};

struct round {
    struct drawn_call calls[MOST_CALLS];
    int call_count, pass_count;
    uint32_t replays; /* a bit for each pass that replays the graph */
    bool registered;  /* the arena is */
    size_t bytes;     /* of the arena that the calls use; all passes together have at most two arenas' worth */
    uint64_t data_seed;
    /* These differ between ranks. A rate is the number of chances in SKEW_CHANCES that a call is delayed. */
    uint64_t skew_seed;
    unsigned host_skew_rate, gpu_skew_rate;
};
enum { SKEW_CHANCES = 32 };

size_t arena_bytes(const struct round_request *request);
void draw_round(const struct round_request *request, uint64_t number, struct round *round);
enum size_class size_class_of(size_t bytes);

/* These advance the state. The second makes each power of two equally likely, and includes both ends. */
uint64_t draw_below(uint64_t *state, uint64_t limit);
size_t draw_magnitude(uint64_t *state, size_t least, size_t most);

#endif
