/* Picks kernel sets by what the CPU has, and runs them in the default floating-point mode. */
#include "kernels/cpu/reduce.h"

extern const struct tutti_cpu_kernels tutti_kernels_portable, tutti_kernels_avx2, tutti_kernels_avx512,
    tutti_kernels_neon;

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>

/* The OS must also save the registers that an extension uses, which XCR0 tells. */
static int list_vector_sets(const struct tutti_cpu_kernels **sets) {
    const unsigned basic = bit_OSXSAVE | bit_AVX | bit_F16C;
    const unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
    const unsigned ymm_state = 0x06, zmm_state = 0xe6;
    unsigned eax, ebx, ecx, edx, saved_state;
    int count = 0;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & basic) != basic ||
        !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx))
        return 0;
    __asm__ volatile("xgetbv" : "=a"(saved_state), "=d"(edx) : "c"(0));
    if ((ebx & avx512) == avx512 && (saved_state & zmm_state) == zmm_state)
        sets[count++] = &tutti_kernels_avx512;
    if ((ebx & bit_AVX2) && (saved_state & ymm_state) == ymm_state)
        sets[count++] = &tutti_kernels_avx2;
    return count;
}

enum { DEFAULT_FLOAT_MODE = 0x1f80, STICKY_FLAGS = 0x3f };

static uint64_t get_float_mode(void) {
    return _mm_getcsr();
}

static void set_float_mode(uint64_t mode) {
    _mm_setcsr((unsigned)mode);
}

#elif defined(__aarch64__)

static int list_vector_sets(const struct tutti_cpu_kernels **sets) {
    sets[0] = &tutti_kernels_neon;
    return 1;
}

enum { DEFAULT_FLOAT_MODE = 0, STICKY_FLAGS = 0 };

static uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}

#else
#include <fenv.h>

static int list_vector_sets(const struct tutti_cpu_kernels **sets) {
    return 0;
}

enum { DEFAULT_FLOAT_MODE = FE_TONEAREST, STICKY_FLAGS = 0 };

static uint64_t get_float_mode(void) {
    return (uint64_t)fegetround();
}

static void set_float_mode(uint64_t mode) {
    fesetround((int)mode);
}

#endif

const struct tutti_cpu_kernels *tutti_cpu_kernels_at(int index) {
    const struct tutti_cpu_kernels *sets[3];
    int count = list_vector_sets(sets);
    sets[count++] = &tutti_kernels_portable;
    return index < count ? sets[index] : NULL;
}

/* A rank built with -ffast-math flushes subnormals, and would otherwise disagree with its peers. */
void tutti_cpu_reduce(const struct tutti_cpu_kernels *kernels, const struct tutti_reduction *reduction) {
    uint64_t mode = get_float_mode();
    bool unusual = (mode & ~(uint64_t)STICKY_FLAGS) != DEFAULT_FLOAT_MODE;
    if (unusual)
        set_float_mode(DEFAULT_FLOAT_MODE);
    kernels->reduce[reduction->type][reduction->fold](reduction);
    if (unusual)
        set_float_mode(mode);
}
