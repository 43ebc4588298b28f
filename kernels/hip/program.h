/* The format of the program that the host encodes and one launch of the kernel interprets. It is both C and C++.
 *
 * A program ends with a table, last block first, that assigns each block a work record and a channel. A work
 * record belongs to one rank, and holds either its collectives or some of its messages. Records are named by their
 * offset in the program. Tickets, jobs and sequence numbers are relative to those in the kernel's arguments, so that a
 * repeated call has the same program. */
#ifndef TUTTI_KERNELS_HIP_PROGRAM_H
#define TUTTI_KERNELS_HIP_PROGRAM_H

#include "kernels/hip/kernels.h"

#define TUTTI_GPU_RECORD __attribute__((aligned(TUTTI_GPU_VECTOR_BYTES)))

enum {
    TUTTI_GPU_MAX_WIDTH = 128, /* operands in a round, or strands in a block: each needs a thread */
    TUTTI_GPU_FRAME_GRAIN = 256,
};

struct tutti_gpu_assignment {
    uint32_t work, channel;
};

/* A work record is followed by its collectives or its strands. */
struct TUTTI_GPU_RECORD tutti_gpu_work {
    tutti_gpu_address state;  /* struct tutti_gpu_state */
    tutti_gpu_address status; /* struct tutti_gpu_status */
    tutti_gpu_address workspace;
    uint64_t workspace_stride; /* from channel to channel */
    uint32_t collective_count, channels;
    uint32_t strand_count, largest_frame;
    uint64_t ticket;               /* 0 in a graph */
    uint64_t job;                  /* the proxy's part in the launch, or 0 */
    tutti_gpu_address handoffs;    /* by channel */
    tutti_gpu_address first_sends; /* where the sends go that need not wait for a handoff */
    tutti_gpu_address lease;       /* or 0 */
    uint32_t blocks;               /* in all of the rank's work records */
};

/* ---- Collectives: a plan's rounds. Channel k of K takes the slices k, k + K, and so on. ---- */

/* Frames stay small enough for LL, which needs no fence, for as long as there are channels to spread them over. The
 * range has at most `channels` frames of the largest size. */
static inline TUTTI_GPU_ANYWHERE uint32_t tutti_gpu_spread(uint32_t bytes, uint32_t channels) {
    const uint32_t frame = (bytes + channels - 1) / channels;
    return frame <= TUTTI_GPU_SMALL_BYTES
               ? (uint32_t)TUTTI_GPU_SMALL_BYTES
               : (frame + TUTTI_GPU_FRAME_GRAIN - 1) / TUTTI_GPU_FRAME_GRAIN * TUTTI_GPU_FRAME_GRAIN;
}

/* A collective is followed by its rounds. */
struct TUTTI_GPU_RECORD tutti_gpu_collective {
    uint64_t signature[2];
    uint64_t scalar;             /* as an element: a scaled sum's factor, or an average's scale if its type needs one */
    tutti_gpu_address scalar_at; /* or 0 */
    struct small_float format;   /* of an 8-bit float */
    uint32_t bytes;              /* of this record and its rounds */
    uint32_t round_count;
    uint32_t slice, slice_count; /* in elements; and in the longest range */
    uint32_t largest_frame;
    uint32_t divisor; /* of an average, or 0 */
    uint32_t max_lag, scratch_copies;
    uint32_t first_handoff, handoff_count; /* the second in each pass */
    uint8_t channels, element, fold, type_log2, partial_log2;
    uint8_t is_signed;
    uint8_t counts_vary;    /* each frame's signature has its own range's count */
    uint8_t slices_vary;    /* a range that is too short to give each channel a slice is spread over them */
    uint8_t follows_hazard; /* it touches memory that other blocks may still be working on */
};

/* Returns the elements in a slice of a range. */
static inline TUTTI_GPU_ANYWHERE uint32_t tutti_gpu_slice(const struct tutti_gpu_collective *collective,
                                                          uint64_t count) {
    if (!collective->slices_vary || count >= (uint64_t)collective->slice * collective->channels)
        return collective->slice;
    return tutti_gpu_spread((uint32_t)count << collective->type_log2, collective->channels) >> collective->type_log2;
}

/* A frame is LL or Simple by its size, unless the round says otherwise. */
enum tutti_gpu_protocol { TUTTI_GPU_BY_SIZE, TUTTI_GPU_SIMPLE, TUTTI_GPU_FIRST_SHOT, TUTTI_GPU_SECOND_SHOT };

/* A round is followed by its operands. A job is one copy. The sends are the first jobs, and precede every receive. */
struct TUTTI_GPU_RECORD tutti_gpu_round {
    uint8_t operand_count;
    uint8_t send_count, job_count;
    uint8_t first_result;  /* among the operands */
    uint8_t forward_count; /* these are the last operands, and the round then has one result */
    uint8_t protocol;
    uint8_t awaits_readers; /* it ends only when the peers have read its zero-copy sends */
    uint8_t sends_results;  /* its sends may read what this collective has written */
};

enum tutti_gpu_place { TUTTI_GPU_IN_BUFFER, TUTTI_GPU_IN_SCRATCH, TUTTI_GPU_ON_CONNECTION, TUTTI_GPU_ON_NETWORK };

/* A reduction is a result followed by its terms. A job first copies any term that is not aligned plain data. A forward
 * is a send of the result, which the reduction stores there from its registers. */
enum tutti_gpu_role {
    TUTTI_GPU_TO,
    TUTTI_GPU_FROM,
    TUTTI_GPU_RESULT,
    TUTTI_GPU_BIASED_RESULT,
    TUTTI_GPU_TERM,
    TUTTI_GPU_FORWARD
};

struct TUTTI_GPU_RECORD tutti_gpu_operand {
    tutti_gpu_address address; /* of the range or the connection; an offset in the workspace; or a handoff's number */
    uint64_t count;
    /* For a term, this is its place in the workspace. For a send it is 0, or else the range as the receiver sees it, or
     * over the network one more than its offset in `first_sends`. */
    uint64_t detail;
    uint16_t lag;
    uint8_t place, role, partial, job, term_count, partial_terms;
};

/* ---- Messages. A strand is one channel's share of the messages to or from a peer. Strands advance together. ---- */

struct TUTTI_GPU_RECORD tutti_gpu_strand {
    tutti_gpu_address info; /* over the network, the handoffs */
    uint32_t first_message, message_count;
    uint32_t channel, sends, on_network;
};

struct TUTTI_GPU_RECORD tutti_gpu_message {
    uint64_t signature[2]; /* over the network, the first is the number of frames before this message */
    tutti_gpu_address address, remote_address; /* over the network, the second is a place that needs no handoff, or 0 */
    uint64_t bytes;
    uint32_t slice, channels; /* the first in bytes */
};

#endif
