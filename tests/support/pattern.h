/* Calls on data whose results have a closed form, so that large calls on many ranks are cheap to check. They use the
 * public API alone. A thread that has entered a GPU makes the call there. */
#ifndef TUTTI_TESTS_PATTERN_H
#define TUTTI_TESTS_PATTERN_H

#include "tests/support/job.h"

enum call_kind {
    CALL_ALL_REDUCE,
    CALL_ALL_GATHER,
    CALL_REDUCE_SCATTER,
    CALL_BROADCAST,
    CALL_REDUCE,
    CALL_ALL_TO_ALL,
    CALL_GATHER,
    CALL_SCATTER,
    CALL_ALL_TO_ALL_V,
    CALL_SENDS, /* a group with a send to each rank, and a receive from each */
    CALL_KINDS
};
extern const char *const call_names[CALL_KINDS];

struct pattern_call {
    enum call_kind kind;
    size_t bytes; /* of the larger buffer. Where that has a block for each rank, it is rounded up to whole elements */
    int root;
    bool bfloat16; /* in place of float32, on up to 16 ranks */
    bool in_place; /* for the kinds before CALL_ALL_TO_ALL */
    /* If this is set, one range that holds both buffers is registered, and is shown to this before the call. */
    void (*on_registered)(void *start, size_t size);
};

/* Every rank passes the same call, and each call has new data. Gives the error of a call that fails. One that does not
 * must be right. */
ncclResult_t try_pattern(struct rank *self, struct pattern_call call);
#define check_pattern(self, kind, ...) assert_ok(try_pattern(self, (struct pattern_call){kind, .bytes = __VA_ARGS__}))

#endif
