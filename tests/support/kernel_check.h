/* Sweeps that compare a kernel set with the reference, here or under an emulator. One that fails has printed why. */
#ifndef TUTTI_TESTS_KERNEL_CHECK_H
#define TUTTI_TESTS_KERNEL_CHECK_H

#include "kernels/cpu/reduce.h"

typedef bool kernel_check(const struct tutti_cpu_kernels *kernels, uint64_t seed);

/* Each of these covers every type, encoding and operator. */
kernel_check check_every_count, check_every_input_count, check_partial_results, check_float_modes;
/* Every pair of 8-bit floats, and every 16-bit float with random partners, through every operator. */
kernel_check check_every_narrow_value;
/* Averages of the largest floats beside the tiniest, at once and in steps. */
kernel_check check_extreme_averages;
/* Rounds the float32 values at and beside the middle between each two narrow floats. */
kernel_check check_rounding_ties;

#endif
