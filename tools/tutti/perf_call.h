/* This module tells `tutti perf` how to call each collective, lay out its buffers, and trace its output to inputs. */
#ifndef TUTTI_COMMAND_PERF_CALL_H
#define TUTTI_COMMAND_PERF_CALL_H

#include "core/util/terms.h"

/* This describes one rank's call. It does not own the arrays. */
struct call {
    ncclComm_t comm;
    hipStream_t stream;
    int rank, nranks;
    enum tutti_collective collective;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root;
    size_t count; /* as the function takes it: per rank, where a buffer has a block for each */
    char *input, *output;
    size_t *send_counts, *send_offsets, *receive_counts, *receive_offsets; /* per rank, for all-to-all-v */
};

/* A piece is a range of the output, with the range of an input that it comes from. Both are counted in elements. */
enum { ALL_RANKS = -1 };
struct piece {
    int source; /* a rank, or ALL_RANKS for a reduction */
    size_t source_offset, offset, count;
};

bool can_run_in_place(enum tutti_collective collective);
/* Returns how many times the larger buffer holds the call's count. */
size_t count_blocks(enum tutti_collective collective, int nranks);
/* Sets the count and the buffers for a call whose larger buffer has up to `bytes`. In place, both are in `second`. */
void lay_out_call(struct call *call, size_t bytes, char *first, char *second, bool in_place);
ncclResult_t make_call(const struct call *call);

struct algorithm {
    const char *name; /* null if RCCL's query has no number for the collective */
    const char *protocol;
    int channels;
};
ncclResult_t find_algorithm(const struct call *call, struct algorithm *algorithm);

size_t input_count(const struct call *call);
/* Returns the size of the larger buffer. */
size_t call_bytes(const struct call *call);
/* Returns the ratio of bus bandwidth to algorithm bandwidth, as nccl-tests defines it. */
double bus_factor(const struct call *call);

int count_pieces(const struct call *call);
struct piece find_piece(const struct call *call, int index);

#endif
