// The state that the threads of an interpreter's block share: a cache of the program, their votes, and the copy jobs.
#pragma once

#include "kernels/hip/program.h"
#include "kernels/hip/waiting.hpp"

constexpr uint32_t CACHE_BYTES = 8192;

// A job is one copy. At most one side is made of LL words, and that side has a nonzero flag.
struct Job {
    tutti_gpu_address to, from;
    uint32_t bytes;
    uint16_t to_flag, from_flag;
    tutti_gpu_address watch; // these two are for reporting a wait for LL words
    uint64_t signature[2];
};

struct Shared {
    Vector cache[CACHE_BYTES / sizeof(Vector)];
    tutti_gpu_work work;
    tutti_gpu_collective collective;
    Job jobs[TUTTI_GPU_MAX_WIDTH];
    // These are indexed by operand, for reductions.
    tutti_gpu_address addresses[TUTTI_GPU_MAX_WIDTH];
    uint64_t scalars[TUTTI_GPU_MAX_WIDTH];
    uint32_t counts[TUTTI_GPU_MAX_WIDTH];
    uint32_t votes[2];
};

// A signature's second word starts with the sequence number.
DEVICE uint64_t add_to_sequence(uint64_t word, uint32_t base) {
    return word >> 32 << 32 | (uint32_t)(word + base);
}

// Each thread has its own Block. Only `gave_up` differs between them.
struct Block : Waiter {
    Shared &shared;
    tutti_gpu_address program;
    uint32_t program_bytes, threads;
    uint32_t collective_sequence, message_sequence;
    uint32_t cache_start = 0, cache_end = 0, ballot = 0;
    uint32_t shot = 0;
    bool may_zero_copy = true;

    // This is a barrier that returns true if any thread passed true.
    DEVICE bool any(bool yes) {
        ballot++;
        if (yes)
            shared.votes[ballot % 2] = ballot;
        barrier();
        return uniform(shared.votes[ballot % 2]) == ballot;
    }

    DEVICE bool has_failed() {
        return any(gave_up);
    }

    // The program may be in host memory, so it is fetched in large pieces. It is polled, since a cache may still hold
    // an earlier program from that place. All threads call this together.
    template <class Record> DEVICE const Record *fetch(uint32_t offset, uint32_t bytes = sizeof(Record)) {
        if (offset < cache_start || offset + bytes > cache_end) {
            cache_start = offset & ~(uint32_t)(sizeof(Vector) - 1);
            cache_end = least(cache_start + CACHE_BYTES, program_bytes);
            const Window window = {program + cache_start, cache_end - cache_start};
            shared_barrier();
            for (uint32_t i = thread_index(); i < window.bytes / sizeof(Vector); i += threads)
                shared.cache[i] = poll_vector(window, i * sizeof(Vector));
            shared_barrier();
        }
        return (const Record *)((const char *)shared.cache + (offset - cache_start));
    }

    // Copies a record out of the cache, which may then move on.
    template <class Record> DEVICE void keep(Record &kept, uint32_t offset) {
        const Vector *record = fetch<Vector>(offset, sizeof kept);
        shared_barrier();
        if (thread_index() < sizeof kept / sizeof(Vector))
            ((Vector *)&kept)[thread_index()] = record[thread_index()];
        shared_barrier();
    }
};
