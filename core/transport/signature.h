/* A signature identifies a call by its number, collective, count, type, operator and root. Every transfer carries one
 * in its envelope, so that ranks that disagree get an error instead of wrong data.
 *
 * Ranks may give different types to a call that only moves data, so its transfers' signatures count bytes, as int8. The
 * call log keeps the program's own count and type, for messages. */
#ifndef TUTTI_TRANSPORT_SIGNATURE_H
#define TUTTI_TRANSPORT_SIGNATURE_H

#include "core/bootstrap/oob.h"
#include "core/util/terms.h"

#include <stdio.h>
#include <string.h>

/* These values of `op` mark the exchanges inside calls that change a communicator. */
enum { TUTTI_SUSPEND_MARK = 10, TUTTI_RESUME_MARK, TUTTI_WINDOW_MARK, TUTTI_SPLIT_MARK };
/* These values of a message's `op` mark one with a tag other than 0, and a receive that has yet to find its source.
 * Such a message has no number, and its `sequence` is one more than its tag. */
enum { TUTTI_TAGGED_MARK = 1, TUTTI_ANY_SOURCE_MARK };
#define TUTTI_MAX_COUNT (((size_t)1 << 48) - 1)
enum { TUTTI_HIGHEST_CHANNEL_LIMIT = 63 };

/* A signature has no padding, so that it compares as bytes. */
struct tutti_signature {
    uint64_t count : 48, algorithm : 4;
    uint64_t selection : 4, channel_limit : 6; /* as in struct tutti_call */
    uint64_t on_gpu : 1, fnuz : 1;             /* the second only where a GPU reduces 8-bit floats */
    uint32_t sequence; /* numbers from 1 a communicator's collectives, or one rank's messages to another */
    uint32_t root : 20, collective : 4, type : 4, op : 4;
};

struct tutti_envelope {
    struct tutti_signature signature;
    /* The sender's factor in a pre-multiplied sum, as a partial result. If a call on the host only moves data, this is
     * the type that the sender's program gave. */
    uint64_t scalar;
};
_Static_assert(sizeof(struct tutti_envelope) == 24, "the envelope has padding");

/* Sequence numbers wrap round. */
static inline bool tutti_is_before(uint32_t sequence, uint32_t other) {
    return (int32_t)(sequence - other) < 0;
}

static inline bool tutti_signatures_match(const struct tutti_signature *a, const struct tutti_signature *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

static inline bool tutti_signature_has_tag(const struct tutti_signature *signature) {
    return signature->collective == TUTTI_SEND_RECV && signature->op;
}

/* Such a receive lists a wait for each rank that could send, and any one of them would end it. */
static inline bool tutti_signature_is_any_source(const struct tutti_signature *signature) {
    return signature->collective == TUTTI_SEND_RECV && signature->op == TUTTI_ANY_SOURCE_MARK;
}

/* Expresses the bytes of a call that only moves data as elements of `type`, which a peer may have sent. Any other
 * signature stays as it is. */
struct tutti_signature tutti_signature_with_type(struct tutti_signature signature, uint64_t type);
/* Compares signatures of which either may be from a call log. */
bool tutti_calls_match(const struct tutti_signature *a, const struct tutti_signature *b);

/* Clears the fields that describe one transfer rather than the whole call. */
static inline struct tutti_signature tutti_signature_of_call(struct tutti_signature signature) {
    signature.algorithm = 0;
    if (signature.collective == TUTTI_ALL_TO_ALL_V)
        signature.count = 0;
    return signature;
}

/* The text reads "AllReduce #7 (count 1024, float, sum)", or "Broadcast #8 (4096 bytes, root 0)". */
struct tutti_call_text {
    char text[160];
};
struct tutti_call_text tutti_signature_describe(const struct tutti_signature *signature);
/* The same, with the root's number in the job. */
struct tutti_call_text tutti_call_describe(const struct tutti_oob *oob, const struct tutti_signature *signature);
const char *tutti_signature_name(const struct tutti_signature *signature);
/* Writes the signature as members of a JSON object, without the braces. */
void tutti_signature_write_json(FILE *file, const struct tutti_signature *signature);

#endif
