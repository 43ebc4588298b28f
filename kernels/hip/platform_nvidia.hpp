// The kernels' platform on NVIDIA's GPUs. See platform.hpp.
#pragma once

#define DEVICE __device__ __forceinline__
#define BLOCK_SHARED(Type, name) __shared__ Type name
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define KERNEL(name, Arguments, threads)                                                                               \
    extern "C" __global__ __launch_bounds__(threads, 1) void name(const __grid_constant__ Arguments arguments)

// A poll takes about a microsecond, so a wait turns to the host every few milliseconds.
constexpr uint32_t POLLS_PER_CHECK = 4096;

struct alignas(16) Vector {
    uint32_t words[4];
    DEVICE uint32_t &operator[](int index) {
        return words[index];
    }
    DEVICE uint32_t operator[](int index) const {
        return words[index];
    }
};

DEVICE uint32_t thread_index() {
    uint32_t index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

DEVICE uint32_t block_index() {
    return blockIdx.x;
}

DEVICE uint32_t wave_size() {
    return 32;
}

DEVICE uint32_t uniform(uint32_t value) {
    return value;
}

DEVICE void need_now(uint64_t &value) {
    asm volatile("" : "+l"(value));
}

DEVICE uint32_t zero_here() {
    uint32_t zero;
    asm volatile("mov.u32 %0, 0;" : "=r"(zero));
    return zero;
}

// NVIDIA's instructions read arguments in place.
template <class Arguments> DEVICE Arguments read_again(const Arguments &arguments) {
    return arguments;
}

// Nothing is needed here, since lanes that wait let the others run.
DEVICE void converge() {
}

DEVICE bool any_lane(bool value) {
    return value;
}

DEVICE void keep_schedule() {
}

DEVICE void doze() {
    __nanosleep(20);
}

DEVICE uint64_t read_clock() {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// ---- Accesses ----

template <class T> DEVICE T load(tutti_gpu_address address) {
    return *(const T *)address;
}

template <class T> DEVICE T load_constant(tutti_gpu_address address) {
    return __ldg((const T *)address);
}

template <class T> DEVICE void store(tutti_gpu_address address, T value) {
    *(T *)address = value;
}

template <class T> DEVICE void push(tutti_gpu_address address, T value) {
    store(address, value);
}

DEVICE uint64_t poll(tutti_gpu_address address, uint32_t word = 0) {
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address + 8ull * word) : "memory");
    return value;
}

DEVICE void post(tutti_gpu_address address, uint32_t word, uint64_t value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" : : "l"(address + 8ull * word), "l"(value) : "memory");
}

DEVICE uint64_t fetch_add(tutti_gpu_address address, uint64_t value) {
    return atomicAdd((unsigned long long *)address, value);
}

DEVICE uint64_t compare_and_swap(tutti_gpu_address address, uint64_t expected, uint64_t value) {
    return atomicCAS((unsigned long long *)address, expected, value);
}

struct Window {
    tutti_gpu_address start;
    uint32_t bytes;
};

DEVICE Vector load_vector(Window window, uint32_t offset) {
    return offset < window.bytes ? load<Vector>(window.start + offset) : Vector{};
}

DEVICE Vector poll_vector(Window window, uint32_t offset) {
    uint64_t low = 0, high = 0;
    if (offset < window.bytes)
        asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(low), "=l"(high)
                     : "l"(window.start + offset)
                     : "memory");
    return {{(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)}};
}

DEVICE void push_vector(Window window, uint32_t offset, Vector value) {
    if (offset < window.bytes)
        store(window.start + offset, value);
}

DEVICE void post_vector(Window window, uint32_t offset, Vector value) {
    if (offset < window.bytes)
        asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
                     :
                     : "l"(window.start + offset), "l"((uint64_t)value[1] << 32 | value[0]),
                       "l"((uint64_t)value[3] << 32 | value[2])
                     : "memory");
}

// ---- Fences ----

// Unlike __syncthreads, it may be a different instruction in each warp.
DEVICE void barrier() {
    asm volatile("barrier.sync 0;" : : : "memory");
}

DEVICE void shared_barrier() {
    barrier();
}

DEVICE void acquire() {
    asm volatile("fence.acq_rel.sys;" : : : "memory");
}

DEVICE void release() {
    acquire();
}

DEVICE void release_posts() {
    release();
}

DEVICE void full_fence() {
    asm volatile("fence.sc.sys;" : : : "memory");
}

// ---- Arithmetic ----

DEVICE float half_to_float(uint32_t code) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)code));
    return value;
}

DEVICE uint32_t float_to_half(float value) {
    uint16_t code;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
    return code;
}
