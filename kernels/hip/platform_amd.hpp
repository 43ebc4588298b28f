// The kernels' platform on AMD's GPUs. See platform.hpp.
#pragma once

#define DEVICE __attribute__((device, always_inline)) inline
#define BLOCK_SHARED(Type, name) __attribute__((shared)) Type name
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
// Four waves per SIMD cap the registers at 128. On gfx906 they would cap them at 64.
#if defined(__gfx906__)
#define WAVES_PER_SIMD(threads) (threads) / 256
#else
#define WAVES_PER_SIMD(threads) 4
#endif
#define KERNEL(name, Arguments, threads)                                                                               \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads),                                         \
                              amdgpu_waves_per_eu(WAVES_PER_SIMD(threads)))) void                                      \
    name(const Arguments arguments)

// A poll takes about a microsecond, so a wait turns to the host every few milliseconds.
constexpr uint32_t POLLS_PER_CHECK = 4096;

typedef uint32_t Vector __attribute__((ext_vector_type(4)));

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

// Keeps the compiler from putting off a load_constant until a branch needs it.
DEVICE void need_now(uint64_t &value) {
    asm volatile("" : "+s"(value));
}

// What is derived from this zero is not computed ahead of the loop or branch that it is in.
DEVICE uint32_t zero_here() {
    uint32_t zero;
    asm volatile("s_mov_b32 %0, 0" : "=s"(zero));
    return zero;
}

// Returns the kernel's arguments. Nothing that is derived from them is computed ahead of this point.
template <class Arguments> DEVICE Arguments read_again(const Arguments &) {
    using Pointer = __attribute__((address_space(4))) const Arguments *;
    Arguments copy;
    __builtin_memcpy(&copy, (Pointer)((uint64_t)__builtin_amdgcn_kernarg_segment_ptr() + zero_here()), sizeof copy);
    return copy;
}

// A wave runs one side of a branch at a time. This keeps some lanes' stores ahead of the others' wait for an answer.
DEVICE void converge() {
    __builtin_amdgcn_wave_barrier();
}

// Returns true if the value is true in this lane, or in another that runs in lockstep with it.
DEVICE bool any_lane(bool value) {
    return __builtin_amdgcn_ballot_w64(value) != 0;
}

// Keeps the compiler from moving any instruction across this point.
DEVICE void keep_schedule() {
    __builtin_amdgcn_sched_barrier(0);
}

// The compiler takes a vector's poll for a plain load, and must not move it out of a loop.
DEVICE void doze() {
    __builtin_amdgcn_s_sleep(1);
    asm volatile("" : : : "memory");
}

// This is the clock of HIP's wall_clock64(), whose rate is constant.
DEVICE uint64_t read_clock() {
    return __builtin_readsteadycounter();
}

// ---- Accesses ----

template <class T> DEVICE auto in_global_memory(tutti_gpu_address address) {
    return (__attribute__((address_space(1))) T *)address;
}

template <class T> DEVICE T load(tutti_gpu_address address) {
    return *in_global_memory<T>(address);
}

template <class T> DEVICE T load_constant(tutti_gpu_address address) {
    return *(__attribute__((address_space(4))) const T *)address;
}

template <class T> DEVICE void store(tutti_gpu_address address, T value) {
    *in_global_memory<T>(address) = value;
}

DEVICE uint64_t poll(tutti_gpu_address address, uint32_t word = 0) {
    return __atomic_load_n(in_global_memory<uint64_t>(address) + word, __ATOMIC_RELAXED);
}

DEVICE void post(tutti_gpu_address address, uint32_t word, uint64_t value) {
    __atomic_store_n(in_global_memory<uint64_t>(address) + word, value, __ATOMIC_RELAXED);
}

// These two are atomic only among the blocks of one GPU, and so need no atomics from PCIe.
DEVICE uint64_t fetch_add(tutti_gpu_address address, uint64_t value) {
    return __hip_atomic_fetch_add(in_global_memory<uint64_t>(address), value, __ATOMIC_RELAXED,
                                  __HIP_MEMORY_SCOPE_AGENT);
}

// Returns what the word held.
DEVICE uint64_t compare_and_swap(tutti_gpu_address address, uint64_t expected, uint64_t value) {
    __hip_atomic_compare_exchange_strong(in_global_memory<uint64_t>(address), &expected, value, __ATOMIC_RELAXED,
                                         __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    return expected;
}

// The compiler has no 128-bit atomics, so vectors are buffer accesses with the cache bits that it gives an atomic at
// system scope. A test compares the two. The format is that of a raw buffer, whose bounds the hardware checks.
#if defined(__gfx942__) || defined(__gfx950__)
constexpr int POLL_BITS = 0x11, PUSH_BITS = 0x11, BUFFER_FORMAT = 0x00020000; // sc0 sc1
#elif defined(__GFX9__)
constexpr int POLL_BITS = 0x01, PUSH_BITS = 0, BUFFER_FORMAT = 0x00020000; // glc
#elif defined(__GFX10__)
constexpr int POLL_BITS = 0x05, PUSH_BITS = 0, BUFFER_FORMAT = 0x31014000; // glc dlc
#elif defined(__GFX11__)
constexpr int POLL_BITS = 0x01, PUSH_BITS = 0, BUFFER_FORMAT = 0x31004000; // glc
#else
// On gfx12, each store at system scope that is not an atomic waits for all earlier ones. So a push is a plain store.
constexpr int POLL_BITS = 0x18, PUSH_BITS = 0, BUFFER_FORMAT = 0x31004000; // SCOPE_SYS
#endif

struct Window {
    tutti_gpu_address start;
    uint32_t bytes;

    DEVICE auto buffer() const {
        return __builtin_amdgcn_make_buffer_rsrc((void *)start, 0, bytes, BUFFER_FORMAT);
    }
};

DEVICE Vector load_vector(Window window, uint32_t offset) {
    return __builtin_amdgcn_raw_buffer_load_b128(window.buffer(), offset, 0, 0);
}

DEVICE Vector poll_vector(Window window, uint32_t offset) {
    return __builtin_amdgcn_raw_buffer_load_b128(window.buffer(), offset, 0, POLL_BITS);
}

DEVICE void push_vector(Window window, uint32_t offset, Vector value) {
    __builtin_amdgcn_raw_buffer_store_b128(value, window.buffer(), offset, 0, PUSH_BITS);
}

DEVICE void post_vector(Window window, uint32_t offset, Vector value) {
#if defined(__GFX12__)
    if (offset < window.bytes) {
        post(window.start + offset, 0, (uint64_t)value[1] << 32 | value[0]);
        post(window.start + offset, 1, (uint64_t)value[3] << 32 | value[2]);
    }
#else
    push_vector(window, offset, value);
#endif
}

template <class T> DEVICE void push(tutti_gpu_address address, T value) {
    __atomic_store_n(in_global_memory<T>(address), value, __ATOMIC_RELAXED);
}

// ---- Fences ----

DEVICE void await_stores() {
#if defined(__GFX9__)
    asm volatile("s_waitcnt vmcnt(0)" : : : "memory");
#elif defined(__GFX12__)
    asm volatile("s_wait_storecnt 0x0" : : : "memory");
#else
    asm volatile("s_waitcnt_vscnt null, 0x0" : : : "memory");
#endif
}

DEVICE void shared_barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

// The barrier waits for each wave's stores, so that one thread's release afterwards covers them all.
DEVICE void barrier() {
    await_stores();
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
    await_stores();
}

DEVICE void release_posts() {
#if defined(__GFX12__)
    release();
#else
    await_stores();
#endif
}

DEVICE void full_fence() {
    release();
    acquire();
}

// ---- Arithmetic ----

DEVICE float half_to_float(uint32_t code) {
    return (float)__builtin_bit_cast(_Float16, (uint16_t)code);
}

DEVICE uint32_t float_to_half(float value) {
    return __builtin_bit_cast(uint16_t, (_Float16)value);
}
