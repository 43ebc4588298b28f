/* The kernels and their arguments. It is both C and C++. */
#ifndef TUTTI_KERNELS_HIP_KERNELS_H
#define TUTTI_KERNELS_HIP_KERNELS_H

#include "kernels/arithmetic.h"
#include "kernels/hip/mailboxes.h"

#if defined(__AMDGCN__) || defined(__CUDACC__)
#define TUTTI_GPU_ANYWHERE __attribute__((host, device))
#else
#define TUTTI_GPU_ANYWHERE
#endif

/* Each line has a kernel's number, its name and its arguments. */
#define TUTTI_GPU_KERNELS(X)                                                                                           \
    X(TUTTI_GPU_SET_UP, tutti_set_up, tutti_gpu_setups)                                                                \
    X(TUTTI_GPU_STAMP, tutti_stamp, tutti_gpu_stamping)                                                                \
    X(TUTTI_GPU_INTERPRETER, tutti_interpreter, tutti_gpu_arguments)                                                   \
    X(TUTTI_GPU_PUT, tutti_put_signal, tutti_gpu_put)                                                                  \
    X(TUTTI_GPU_WAIT_SIGNAL, tutti_wait_signal, tutti_gpu_wait_signal)                                                 \
    X(TUTTI_GPU_ONE_SHOT, tutti_one_shot, tutti_gpu_small_call)                                                        \
    X(TUTTI_GPU_TWO_SHOT, tutti_two_shot, tutti_gpu_small_call)                                                        \
    X(TUTTI_GPU_ALL_GATHER, tutti_all_gather, tutti_gpu_small_call)

#define TUTTI_GPU_KERNEL_NUMBER(number, name, arguments) number,
enum tutti_gpu_kernel_number { TUTTI_GPU_KERNELS(TUTTI_GPU_KERNEL_NUMBER) TUTTI_GPU_KERNEL_COUNT };

enum {
    TUTTI_GPU_MAX_THREADS = 512,
    TUTTI_GPU_MAX_SMALL_THREADS = 1024,
    TUTTI_GPU_HEADER_THREADS =
        TUTTI_GPU_SHOT_RANKS * TUTTI_GPU_HEADER_WORDS / 2, /* that have work, in a small kernel */
};

enum tutti_gpu_element {
    TUTTI_GPU_INT8,
    TUTTI_GPU_INT32,
    TUTTI_GPU_INT64,
    TUTTI_GPU_FLOAT8,
    TUTTI_GPU_FLOAT16,
    TUTTI_GPU_BFLOAT16,
    TUTTI_GPU_FLOAT32,
    TUTTI_GPU_FLOAT64
};

struct tutti_gpu_setups {
    tutti_gpu_address newest; /* struct tutti_gpu_setup, or 0 */
    uint32_t threads;
};

/* One thread writes the next struct tutti_gpu_stamp of the ring, which is in pinned memory. */
struct tutti_gpu_stamping {
    tutti_gpu_address ring, count; /* of the stamps so far, in device memory */
    uint32_t label;
};

/* The program (program.h) is in pinned memory. If there is room for a copy on the GPU, each block makes one, and then
 * writes the key into its word before the copy. A block of a later launch that finds its key reads the copy. */
struct tutti_gpu_arguments {
    tutti_gpu_address program, copy; /* the second may be 0 */
    uint64_t key;
    uint64_t ticket, job;
    uint32_t collective_sequence, message_sequence;
    uint32_t program_bytes, threads;
};

/* Rank r's share starts at r * stride, and has `share` bytes or what is left of `total`. Block k takes the frame at
 * k * frame_bytes of each share. The buffers and the stride are multiples of 4.
 *
 * A block's threads are the receivers, then a sender's group for each peer, and then two groups for headers. In an
 * all-gather the receivers are a group for each peer too. On a GPU, no wave may have parts of two groups. */
struct tutti_gpu_small_call {
    tutti_gpu_address state, status;
    tutti_gpu_address input, output;
    uint64_t signature[2];
    uint32_t rank, nranks;
    uint32_t share, stride, total;
    uint32_t frame_bytes, shot_buffer_bytes;
    uint32_t receivers, group_log2, header_threads;
    uint64_t scale; /* of an average, as an element */
    uint8_t element, fold, is_signed;
    uint8_t locks;             /* the program, and not Tutti, orders this rank's launches */
    struct small_float format; /* of an 8-bit float */
};

#endif
