/* These functions fill a call's buffers, and check its output bit for bit.
 *
 * Data that is only moved is random bits, different for each rank and position. In a reduction each position holds a
 * sample picked at random, the same one on all ranks. Neither pattern repeats, so misplaced data is detected. */
#ifndef TUTTI_COMMAND_PERF_CHECK_H
#define TUTTI_COMMAND_PERF_CHECK_H

#include "tools/tutti/perf_call.h"
#include "tools/tutti/perf_samples.h"

struct pattern {
    struct sample *samples; /* count_samples of them, for the call's type and operator */
    uint64_t seed;          /* the same on all ranks */
};

/* Fills the input. It also makes each element of the output wrong, so that one that is never written is detected. */
void fill_buffers(const struct call *call, const struct pattern *pattern);
uint64_t count_wrong(const struct call *call, const struct pattern *pattern);

struct mismatch {
    size_t element; /* in the output */
    uint64_t found, expected;
};
/* It is slow, so call it only after count_wrong has found one. */
struct mismatch find_first_wrong(const struct call *call, const struct pattern *pattern);

void store_element(ncclDataType_t type, uint64_t bits, void *element);

#endif
