// The state that the threads of a block share: a cache of the program, their votes, and the current copy jobs.
#pragma once

#include "kernels/hip/platform.hpp"
#include "kernels/hip/program.h"

constexpr uint32_t CACHE_BYTES = 8192;
// Reading the stop flag crosses PCIe, so a wait does it only this often.
constexpr uint32_t POLLS_PER_CHECK = 128;

// A job is one copy. At most one side is made of LL words, and that side has a nonzero flag.
struct Job {
    tutti_gpu_address to, from;
    uint32_t bytes;
    uint16_t to_flag, from_flag;
    tutti_gpu_address watch; // for reporting a wait for LL words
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

// Each thread has its own Block. Only `gave_up` differs between them.
struct Block {
    Shared &shared;
    tutti_gpu_address program;
    uint32_t program_bytes, threads;
    uint32_t cache_start = 0, cache_end = 0, ballot = 0;
    bool gave_up = false, may_zero_copy = true;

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

    // The program may be in host memory, so it is fetched in large pieces. All threads call this together.
    template <class Record> DEVICE const Record *fetch(uint32_t offset, uint32_t bytes = sizeof(Record)) {
        if (offset < cache_start || offset + bytes > cache_end) {
            cache_start = offset & ~(uint32_t)(sizeof(Vector) - 1);
            cache_end = least(cache_start + CACHE_BYTES, program_bytes);
            barrier();
            for (uint32_t i = thread_index(); i < (cache_end - cache_start) / sizeof(Vector); i += threads)
                shared.cache[i] = at<Vector>(program + cache_start)[i];
            barrier();
        }
        return (const Record *)((const char *)shared.cache + (offset - cache_start));
    }

    // Copies a record out of the cache, which may then move on.
    template <class Record> DEVICE void keep(Record &kept, uint32_t offset) {
        const Vector *record = fetch<Vector>(offset, sizeof kept);
        barrier();
        if (thread_index() < sizeof kept / sizeof(Vector))
            ((Vector *)&kept)[thread_index()] = record[thread_index()];
        barrier();
    }

    // Call it after each poll that found nothing. Returns false if the wait must end.
    DEVICE bool persists(uint32_t &polls) {
        doze();
        if (++polls % POLLS_PER_CHECK == 0 && poll(shared.work.status, WORD_OF(tutti_gpu_status, stop)))
            gave_up = true;
        return !gave_up;
    }
};

// A lock keeps launches that the program left unordered from mixing their frames. A failed launch never unlocks.
DEVICE bool try_lock(tutti_gpu_address lock) {
    if (fetch_add(lock, 1))
        return false;
    acquire();
    return true;
}

DEVICE void unlock(tutti_gpu_address lock) {
    release();
    post(lock, 0, 0);
}
