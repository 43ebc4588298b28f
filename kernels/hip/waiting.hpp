// How a kernel waits, tells its host of a wait or a failure, and gives up.
#pragma once

#include "kernels/hip/platform.hpp"

// Each thread has its own Waiter. A wait uses no fence, which would flush caches under other kernels.
struct Waiter {
    tutti_gpu_address status;
    bool gave_up = false;

    // Call it after each poll that found nothing. Returns false if the wait must end.
    DEVICE bool persists(uint32_t &polls) {
        doze();
        if (++polls % POLLS_PER_CHECK == 0 && poll(status, WORD_OF(tutti_gpu_status, stop)))
            gave_up = true;
        return !gave_up;
    }

    DEVICE void fail(tutti_gpu_address watch, tutti_gpu_failure failure, const uint64_t (&signature)[2]) {
        post(watch, WORD_OF(tutti_gpu_watch, own), signature[0]);
        post(watch, WORD_OF(tutti_gpu_watch, own) + 1, signature[1]);
        post(watch, WORD_OF(tutti_gpu_watch, failure), failure);
        release_posts(); // the host reads the cause once it sees `stop`
        post(status, WORD_OF(tutti_gpu_status, stop), 1);
        gave_up = true;
    }

    // Later work on the stream would take a failed kernel's output for a result, so the kernel holds the stream until
    // the program has seen the error. The address is made anew, or clang 22 would lose it (check_hoists.py).
    DEVICE void hold_stream(tutti_gpu_address state) const {
        const tutti_gpu_address fresh = status + zero_here();
        post(state, WORD_OF(tutti_gpu_state, broken), 1);
        post(fresh, WORD_OF(tutti_gpu_status, gave_up), 1);
        while (!poll(fresh, WORD_OF(tutti_gpu_status, release)))
            doze();
    }
};

DEVICE bool is_time_to_report(uint32_t polls) {
    return polls % POLLS_PER_CHECK == 0;
}

DEVICE void report_wait(tutti_gpu_address watch, const uint64_t (&signature)[2], uint64_t frame, uint32_t polls) {
    post(watch, WORD_OF(tutti_gpu_watch, reports), polls / POLLS_PER_CHECK);
    post(watch, WORD_OF(tutti_gpu_watch, frame), frame);
    post(watch, WORD_OF(tutti_gpu_watch, own), signature[0]);
    post(watch, WORD_OF(tutti_gpu_watch, own) + 1, signature[1]);
}

DEVICE void report_end_of_wait(tutti_gpu_address watch) {
    post(watch, WORD_OF(tutti_gpu_watch, reports), 0);
}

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

// Sets the block's mark, and then returns the word through which the host revokes the lease. See tutti_gpu_lease.
DEVICE uint64_t take_lease(tutti_gpu_address marks, tutti_gpu_address word) {
    post(marks, block_index(), 1);
    full_fence();
    return poll(word);
}
