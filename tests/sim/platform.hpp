// The kernels' platform on the simulator. See kernels/hip/platform.hpp.
#pragma once

#include "tests/sim/lane.h"

#define DEVICE inline
#define BLOCK_SHARED(Type, name)                                                                                       \
    static_assert(sizeof(Type) <= SIM_SHARED_BYTES);                                                                   \
    Type &name = *(Type *)sim_lane.shared // NOLINT(bugprone-macro-parentheses): a declaration
#define UNROLLED
#define ROLLED
#define KERNEL(name, Arguments, threads) void sim_kernel()
#define KERNEL_ARGUMENTS sim_lane.arguments

struct alignas(16) Vector {
    uint32_t words[4];
    uint32_t &operator[](int index) {
        return words[index];
    }
};

template <class T> T *at(uint64_t address) {
    if (address % alignof(T))
        __builtin_trap();
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return (T *)(address - sim_span_start < SIM_SPAN ? (void *)(address + sim_lane.view)
                                                     : sim_reach_host_memory(address));
}

inline uint32_t thread_index() {
    return sim_lane.thread;
}

inline uint32_t block_index() {
    return sim_lane.block;
}

inline uint32_t wave_size() {
    return sim_lane.wave_size;
}

inline uint32_t uniform(uint32_t value) {
    return value;
}

inline void barrier() {
    sim_barrier();
}

inline void acquire() {
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
}

inline void release() {
    __atomic_thread_fence(__ATOMIC_RELEASE);
}

inline void converge() {
}

inline uint64_t poll(uint64_t address, uint32_t word = 0) {
    return __atomic_load_n(at<uint64_t>(address) + word, __ATOMIC_ACQUIRE);
}

inline void post(uint64_t address, uint32_t word, uint64_t value) {
    __atomic_store_n(at<uint64_t>(address) + word, value, __ATOMIC_RELEASE);
    sim_note_post();
}

inline uint64_t fetch_add(uint64_t address, uint64_t value) {
    return __atomic_fetch_add(at<uint64_t>(address), value, __ATOMIC_RELAXED);
}

inline uint64_t compare_and_swap(uint64_t address, uint64_t expected, uint64_t value) {
    __atomic_compare_exchange_n(at<uint64_t>(address), &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

inline void doze() {
    sim_doze();
}

float half_to_float(uint32_t code);
uint32_t float_to_half(float value);
