// The real kernels, compiled for the CPU.
#define TUTTI_PLATFORM_HEADER "tests/sim/platform.hpp"
#include "kernels/hip/kernel.hip" // NOLINT(bugprone-suspicious-include)

void sim_kernel(int number, const void *arguments) {
#define RUN(NUMBER, name, Arguments)                                                                                   \
    if (number == (NUMBER))                                                                                            \
        name(*(const Arguments *)arguments);
    TUTTI_GPU_KERNELS(RUN)
}

// A GPU has instructions for these.
float half_to_float(uint32_t code) {
    return decode_small_float(float16_format, code);
}

uint32_t float_to_half(float value) {
    return encode_small_float(float16_format, value);
}
