// All that the kernels need of a GPU, with no vendor's header. Each platform's header defines the same names, and any
// other platform's is named by TUTTI_PLATFORM_HEADER.
//
// Kernels hold addresses as numbers, and reach memory only through these functions:
//   load, store   Plain accesses, which may be cached. Others see a store after release(), and a load sees others'
//                 stores after acquire(). Either fence covers the whole block, if a barrier comes between.
//   poll, post    Atomic words at system scope, in no particular order. A vector of them is two words.
//   push          A store that others see after release_posts(), which writes no cache back if the GPU can avoid it.
//   load_constant A load that is the same in all lanes, of memory that only earlier launches have written.
// A Window is a range that is the same in all lanes. Past its end, loads give zeros and stores do nothing.
//
// barrier() orders all of a block's accesses among its threads, and completes its loads. shared_barrier() orders only
// those to shared memory, and so does not wait for stores to peers. full_fence() also keeps a post ahead of a later
// poll.
#pragma once

#include "kernels/hip/memory.h"

#include <stddef.h>

#if defined(TUTTI_PLATFORM_HEADER)
#include TUTTI_PLATFORM_HEADER
#elif defined(__AMDGCN__)
#include "kernels/hip/platform_amd.hpp"
#elif defined(__CUDACC__)
#include "kernels/hip/platform_nvidia.hpp"
#else
#error "This is compiled as HIP or CUDA device code."
#endif

#define ADDRESS_OF(base, Record, member) ((base) + offsetof(Record, member))
#define LOAD(base, Record, member) load<decltype(Record::member)>(ADDRESS_OF(base, Record, member))
// A word index that is passed apart from the address becomes part of the instruction, and takes no register.
#define WORD_OF(Record, member) (uint32_t)(offsetof(Record, member) / sizeof(uint64_t))

template <class To, class From> DEVICE To bit_cast(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

template <class T> DEVICE T least(T a, T b) {
    return a < b ? a : b;
}

DEVICE tutti_gpu_address uniform_address(tutti_gpu_address address) {
    return (uint64_t)uniform((uint32_t)(address >> 32)) << 32 | uniform((uint32_t)address);
}
