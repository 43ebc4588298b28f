/* Encodes ranks' operations as the program that one launch of the interpreter runs (kernels/hip/program.h). The
 * operations' connections must be open. In a capture or with a network, the ranks' device must be current. */
#ifndef TUTTI_GPU_PROGRAM_H
#define TUTTI_GPU_PROGRAM_H

#include "core/gpu/connection.h"
#include "core/gpu/submission.h"
#include "kernels/hip/program.h"
#include "plugins/common/array.h"

struct tutti_gpu_bytes {
    char *data;
    size_t size, capacity;
};

/* The layout locates a rank's work records in a program. Each block that handles messages has a record of its own. */
struct tutti_gpu_layout {
    uint32_t collectives, channels;
    bool has_grid_barrier; /* one collective touches another's memory */
    bool runs_at_once;     /* the channels wait for each other, at such a barrier or for their turn on the network */
    uint32_t messages, message_blocks, message_stride;
    uint64_t job; /* as the kernel names it, or 0 */
    tutti_gpu_address lease;
};

/* A rank's memory for encoding. A joint launch uses the first rank's `bytes` and `scratch`. */
struct tutti_gpu_program {
    struct tutti_gpu_bytes bytes, scratch; /* the program, and the encoder's temporary data */
    struct tutti_gpu_layout layout;
    struct tutti_gpu_memory *workspace, *overlap_copy;
    struct tutti_job *job; /* until it is submitted */
};

/* After a failure, which has been reported, the functions that take an encoder do nothing. */
struct tutti_encoder {
    struct tutti_gpu_bytes *program, *scratch;
    struct tutti_gpu_arguments *arguments; /* it fills in what the program's numbers are relative to */
    hipGraph_t graph;                      /* that the launch is captured in, or null */
    uint32_t width;
    ncclResult_t result;
};

/* Encodes the whole program, and returns its number of blocks, which is 0 if there is nothing to do. */
uint32_t tutti_encode_program(struct tutti_encoder *encoder, struct tutti_gpu_list *joint);

/* ---- For the files that encode parts of a program ---- */

/* Appends zeros, and returns their offset. A pointer from TUTTI_RECORD_AT is good until the next addition. */
uint32_t tutti_encoder_add(struct tutti_encoder *encoder, struct tutti_gpu_bytes *list, size_t size);
#define TUTTI_RECORD_AT(type, list, offset) ((type *)((list)->data + (offset)))
/* Appends a work record for the caller to complete, and returns its offset. */
uint32_t tutti_encoder_add_work(struct tutti_encoder *encoder, const struct tutti_gpu *gpu);

/* This says how a transfer is cut into frames. It depends only on values that are the same on all ranks. */
struct tutti_framing {
    uint32_t channels, frame_bytes;
};
struct tutti_framing tutti_cut_into_frames(size_t bytes, uint32_t channels, uint32_t slot_bytes);

/* Returns how many of a plan's first rounds may send zero-copy. Shots and forwarded results never do. */
int tutti_count_zero_copy_rounds(const struct tutti_gpu *gpu, const struct tutti_call *call,
                                 const struct tutti_plan *plan);
/* Encodes a rank's collectives and its messages to itself. Returns whether the rank also has messages for peers. */
bool tutti_encode_collectives(struct tutti_encoder *encoder, struct tutti_gpu *gpu, struct tutti_gpu_layout *layout);
/* Encodes a rank's sends and receives. It takes more blocks than `wanted` only if the messages need them. */
void tutti_encode_messages(struct tutti_encoder *encoder, struct tutti_gpu *gpu, uint32_t wanted,
                           struct tutti_gpu_layout *layout);

#endif
