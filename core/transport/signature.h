/* A signature identifies a call by its number, collective, count, type, operator and root. Every transfer carries one
 * in its envelope, so that ranks that disagree get an error instead of wrong data. */
#ifndef TUTTI_TRANSPORT_SIGNATURE_H
#define TUTTI_TRANSPORT_SIGNATURE_H

#include "core/util/terms.h"

#include <stdio.h>
#include <string.h>

/* This value of `op` marks the all-gathers inside ncclCommSplit. */
enum { TUTTI_SPLIT_MARK = 15 };
#define TUTTI_MAX_COUNT (((size_t)1 << 56) - 1)

/* A signature has no padding, so that it compares as bytes. */
struct tutti_signature {
    uint64_t count : 56, algorithm : 6;
    uint64_t on_gpu : 1, fnuz : 1; /* the second only where a GPU reduces 8-bit floats */
    uint32_t sequence;             /* numbers from 1 a communicator's collectives, or one rank's messages to another */
    uint32_t root : 20, collective : 4, type : 4, op : 4;
};

struct tutti_envelope {
    struct tutti_signature signature;
    uint64_t scalar; /* the sender's factor in a pre-multiplied sum, as a partial result */
};
_Static_assert(sizeof(struct tutti_envelope) == 24, "the envelope has padding");

static inline bool tutti_signatures_match(const struct tutti_signature *a, const struct tutti_signature *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

/* Clears the fields that describe one transfer rather than the whole call. */
static inline struct tutti_signature tutti_signature_of_call(struct tutti_signature signature) {
    signature.algorithm = 0;
    if (signature.collective == TUTTI_ALL_TO_ALL_V)
        signature.count = 0;
    return signature;
}

/* The text reads "AllReduce #7 (count 1024, float32, sum)". */
struct tutti_call_text {
    char text[128];
};
struct tutti_call_text tutti_signature_describe(const struct tutti_signature *signature);
const char *tutti_signature_name(const struct tutti_signature *signature);
/* Writes the signature as members of a JSON object, without the braces. */
void tutti_signature_write_json(FILE *file, const struct tutti_signature *signature);

#endif
