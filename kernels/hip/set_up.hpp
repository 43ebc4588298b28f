// The kernel that initialises device memory. See tutti_gpu_setup.
#pragma once

#include "kernels/hip/platform.hpp"

// One block performs the setups, newest first. It stops at one that is done, since all older ones are too.
DEVICE void set_up(tutti_gpu_address setup, uint32_t threads) {
    for (; setup && !uniform((uint32_t)poll(setup, WORD_OF(tutti_gpu_setup, done)));
         setup = uniform_address(poll(setup, WORD_OF(tutti_gpu_setup, older)))) {
        const tutti_gpu_address to = poll(setup, WORD_OF(tutti_gpu_setup, to));
        const uint32_t words = (uint32_t)poll(setup, WORD_OF(tutti_gpu_setup, word_count));
        ROLLED
        for (uint32_t i = thread_index(); i < words; i += threads)
            store<uint64_t>(to + i * sizeof(uint64_t), 0);
        barrier();
        if (thread_index() < poll(setup, WORD_OF(tutti_gpu_setup, given_count))) {
            release(); // a peer that sees its key must see the zeros
            post(to, thread_index(), poll(setup, WORD_OF(tutti_gpu_setup, given) + thread_index()));
        }
        if (thread_index() == 0)
            post(setup, WORD_OF(tutti_gpu_setup, done), 1);
    }
}
