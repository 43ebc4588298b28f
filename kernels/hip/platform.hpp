// All that the kernels need of a GPU, for AMD's and NVIDIA's, with no vendor's header. Any other platform defines the
// same names in the header TUTTI_PLATFORM_HEADER.
//
// Kernels hold addresses as numbers, and reach memory only through `at`. Polled words are at system scope.
#pragma once

#include "kernels/hip/memory.h"

#include <stddef.h>

#if defined(TUTTI_PLATFORM_HEADER)
#include TUTTI_PLATFORM_HEADER

#elif defined(__AMDGCN__)

#define DEVICE __attribute__((device, always_inline)) inline
#define BLOCK_SHARED(Type, name) __attribute__((shared)) Type name
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
// Four waves per SIMD cap the registers at 128.
#define KERNEL(name, Arguments, threads)                                                                               \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads), amdgpu_waves_per_eu(4))) void name(     \
        Arguments)
#define KERNEL_ARGUMENTS ((tutti_gpu_address)__builtin_amdgcn_kernarg_segment_ptr())

typedef uint32_t Vector __attribute__((ext_vector_type(4)));

template <class T> DEVICE auto at(tutti_gpu_address address) {
    return (__attribute__((address_space(1))) T *)address;
}

// The index is hidden from the compiler, which would compute all that derives from it early and hold the registers.
DEVICE uint32_t thread_index() {
    uint32_t index = __builtin_amdgcn_workitem_id_x();
    asm volatile("" : "+v"(index));
    return index;
}

DEVICE uint32_t block_index() {
    return __builtin_amdgcn_workgroup_id_x();
}

DEVICE uint32_t wave_size() {
    return __builtin_amdgcn_wavefrontsize();
}

// Marks a value as the same in all lanes, so that it can live in a scalar register.
DEVICE uint32_t uniform(uint32_t value) {
    return __builtin_amdgcn_readfirstlane(value);
}

// The barrier waits for each wave's stores, so that one thread's release afterwards covers them all.
DEVICE void barrier() {
#if defined(__GFX9__)
    __builtin_amdgcn_s_waitcnt(0);
#endif
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE void acquire() {
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
}

// LLVM leaves out the wait for the cache's write-back: version 22 on gfx9 after a barrier, and version 20 on gfx12.
DEVICE void release() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
#if defined(__GFX9__)
    asm volatile("s_waitcnt vmcnt(0)" : : : "memory");
#elif defined(__GFX12__)
    asm volatile("s_wait_storecnt 0x0" : : : "memory");
#endif
}

// A wave runs one side of a branch at a time. This keeps some lanes' stores ahead of the others' wait for an answer.
DEVICE void converge() {
    __builtin_amdgcn_wave_barrier();
}

DEVICE uint64_t poll(tutti_gpu_address address, uint32_t word = 0) {
    return __atomic_load_n(at<uint64_t>(address) + word, __ATOMIC_RELAXED);
}

DEVICE void post(tutti_gpu_address address, uint32_t word, uint64_t value) {
    __atomic_store_n(at<uint64_t>(address) + word, value, __ATOMIC_RELAXED);
}

// The addition is atomic only among the blocks of one GPU.
DEVICE uint64_t fetch_add(tutti_gpu_address address, uint64_t value) {
    return __hip_atomic_fetch_add(at<uint64_t>(address), value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// Returns what the word held.
DEVICE uint64_t compare_and_swap(tutti_gpu_address address, uint64_t expected, uint64_t value) {
    __hip_atomic_compare_exchange_strong(at<uint64_t>(address), &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                         __HIP_MEMORY_SCOPE_AGENT);
    return expected;
}

DEVICE void doze() {
    __builtin_amdgcn_s_sleep(1);
}

DEVICE float half_to_float(uint32_t code) {
    return (float)__builtin_bit_cast(_Float16, (uint16_t)code);
}

DEVICE uint32_t float_to_half(float value) {
    return __builtin_bit_cast(uint16_t, (_Float16)value);
}

#elif defined(__CUDACC__)

#define DEVICE __device__ __forceinline__
#define BLOCK_SHARED(Type, name) __shared__ Type name
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define KERNEL(name, Arguments, threads)                                                                               \
    extern "C" __global__ __launch_bounds__(threads, 1) void name(const __grid_constant__ Arguments arguments)
#define KERNEL_ARGUMENTS ((tutti_gpu_address)&arguments)

struct alignas(16) Vector {
    uint32_t words[4];
    DEVICE uint32_t &operator[](int index) {
        return words[index];
    }
};

template <class T> DEVICE T *at(tutti_gpu_address address) {
    return (T *)address;
}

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

DEVICE void barrier() {
    __syncthreads();
}

DEVICE void acquire() {
    asm volatile("fence.acq_rel.sys;" : : : "memory");
}

DEVICE void release() {
    acquire();
}

// Nothing is needed here, since lanes that wait let the others run.
DEVICE void converge() {
}

DEVICE uint64_t poll(tutti_gpu_address address, uint32_t word = 0) {
    uint64_t value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(at<uint64_t>(address) + word) : "memory");
    return value;
}

DEVICE void post(tutti_gpu_address address, uint32_t word, uint64_t value) {
    asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(at<uint64_t>(address) + word), "l"(value) : "memory");
}

DEVICE uint64_t fetch_add(tutti_gpu_address address, uint64_t value) {
    return atomicAdd(at<unsigned long long>(address), value);
}

DEVICE uint64_t compare_and_swap(tutti_gpu_address address, uint64_t expected, uint64_t value) {
    return atomicCAS(at<unsigned long long>(address), expected, value);
}

DEVICE void doze() {
    __nanosleep(20);
}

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

#else
#error "This is compiled as HIP or CUDA device code."
#endif

#define ADDRESS_OF(base, Record, member) ((base) + offsetof(Record, member))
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
