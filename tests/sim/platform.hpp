// The kernels' platform on the simulator. See kernels/hip/platform.hpp.
#pragma once

#include "tests/sim/lane.h"

#define DEVICE inline
#define BLOCK_SHARED(Type, name)                                                                                       \
    static_assert(sizeof(Type) <= SIM_SHARED_BYTES);                                                                   \
    Type &name = *(Type *)sim_lane.shared // NOLINT(bugprone-macro-parentheses): a declaration
#define UNROLLED
#define ROLLED
#define KERNEL(name, Arguments, threads) static void name(const Arguments &arguments)

// A poll can take milliseconds here.
constexpr uint32_t POLLS_PER_CHECK = 128;

struct alignas(16) Vector {
    uint32_t words[4];
    uint32_t &operator[](int index) {
        return words[index];
    }
    uint32_t operator[](int index) const {
        return words[index];
    }
};

template <class T> T *reach(uint64_t address) {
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

inline uint32_t zero_here() {
    return 0;
}

inline void need_now(uint64_t &value) {
}

inline bool any_lane(bool value) {
    return value;
}

inline void keep_schedule() {
}

template <class Arguments> Arguments read_again(const Arguments &arguments) {
    return arguments;
}

inline void converge() {
}

inline void doze() {
    sim_doze();
}

inline uint64_t read_clock() {
    return sim_read_clock();
}

// ---- Accesses ----

inline bool is_weak() {
    return __builtin_expect(sim_lane.is_weak, 0);
}

// These two are out of line, so that the normal mode keeps its values in registers.
template <class T> __attribute__((noinline)) T load_weakly(uint64_t address) {
    T value;
    sim_weak_load(reach<T>(address), &value, sizeof value);
    return value;
}

template <class T> __attribute__((noinline)) void write_weakly(uint64_t address, T value, sim_write kind) {
    sim_weak_write(reach<T>(address), &value, sizeof value, kind);
}

template <class T> T load(uint64_t address) {
    return is_weak() ? load_weakly<T>(address) : *reach<T>(address);
}

template <class T> T load_constant(uint64_t address) {
    return load<T>(address);
}

template <class T> void store(uint64_t address, T value, sim_write kind = SIM_STORE) {
    if (is_weak())
        write_weakly(address, value, kind);
    else
        *reach<T>(address) = value;
}

template <class T> void push(uint64_t address, T value) {
    store(address, value, SIM_PUSH);
}

inline uint64_t poll(uint64_t address, uint32_t word = 0) {
    const uint64_t *place = reach<uint64_t>(address) + word;
    return is_weak() ? sim_weak_poll(place) : __atomic_load_n(place, __ATOMIC_ACQUIRE);
}

inline void post(uint64_t address, uint32_t word, uint64_t value) {
    if (is_weak())
        write_weakly(address + word * sizeof value, value, SIM_POST);
    else
        __atomic_store_n(reach<uint64_t>(address) + word, value, __ATOMIC_RELEASE);
    sim_note_post();
}

template <class Change> uint64_t change_at_once(uint64_t address, Change change) {
    uint64_t *place = reach<uint64_t>(address);
    if (is_weak())
        sim_weak_settle(place);
    const uint64_t held = change(place);
    if (is_weak())
        sim_weak_settle(place);
    return held;
}

inline uint64_t fetch_add(uint64_t address, uint64_t value) {
    return change_at_once(address, [&](uint64_t *place) { return __atomic_fetch_add(place, value, __ATOMIC_RELAXED); });
}

inline uint64_t compare_and_swap(uint64_t address, uint64_t expected, uint64_t value) {
    return change_at_once(address,
                          [&](uint64_t *place) { return __sync_val_compare_and_swap(place, expected, value); });
}

struct Window {
    uint64_t start;
    uint32_t bytes;

    // A vector must be aligned, and wholly inside or outside.
    bool holds(uint32_t offset) const {
        if (offset < bytes && ((start + offset) % sizeof(Vector) || bytes - offset < sizeof(Vector)))
            __builtin_trap();
        return offset < bytes;
    }
};

inline Vector load_vector(Window window, uint32_t offset) {
    return window.holds(offset) ? load<Vector>(window.start + offset) : Vector{};
}

inline void push_vector(Window window, uint32_t offset, Vector value) {
    if (window.holds(offset))
        push(window.start + offset, value);
}

inline Vector poll_vector(Window window, uint32_t offset) {
    if (!window.holds(offset))
        return {};
    const uint64_t low = poll(window.start + offset, 0), high = poll(window.start + offset, 1);
    return {{(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)}};
}

inline void post_vector(Window window, uint32_t offset, Vector value) {
    if (!window.holds(offset))
        return;
    post(window.start + offset, 0, (uint64_t)value[1] << 32 | value[0]);
    post(window.start + offset, 1, (uint64_t)value[3] << 32 | value[2]);
}

// ---- Fences ----

// The place in the kernels' source from which a fence is called.
struct Caller {
    const char *file;
    int line;

    Caller(const char *its_file = __builtin_FILE(), int its_line = __builtin_LINE()) : file(its_file), line(its_line) {
    }

    void fence(unsigned effects) const {
        sim_note_fence(effects);
        if (is_weak())
            sim_weak_fence(effects, file, line);
    }
};

inline void barrier(Caller caller = {}) {
    caller.fence(SIM_BARRIER);
    sim_barrier();
}

inline void shared_barrier() {
    sim_barrier();
}

inline void acquire(Caller caller = {}) {
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    caller.fence(SIM_ACQUIRE);
}

inline void release(Caller caller = {}) {
    caller.fence(SIM_RELEASE);
    __atomic_thread_fence(__ATOMIC_RELEASE);
}

inline void release_posts(Caller caller = {}) {
    caller.fence(SIM_RELEASE_POSTS);
    __atomic_thread_fence(__ATOMIC_RELEASE);
}

inline void full_fence(Caller caller = {}) {
    caller.fence(SIM_RELEASE | SIM_ACQUIRE);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

// ---- Arithmetic ----

float half_to_float(uint32_t code);
uint32_t float_to_half(float value);
