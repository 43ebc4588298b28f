/* Runs one reduction through a kernel set, in guarded memory, and compares it with the reference. It needs no cmocka,
 * so that it can be built for other CPUs. For one thread only. */
#ifndef TUTTI_TESTS_KERNEL_TRIAL_H
#define TUTTI_TESTS_KERNEL_TRIAL_H

#include "kernels/cpu/reduce.h"
#include "tests/support/reference.h"

enum { TRIAL_MAX_INPUTS = 9, TRIAL_MAX_COUNT = 65536 };

enum placement { BEFORE_GUARD_PAGE, AFTER_GUARD_PAGE, OFF_VECTOR_ALIGNMENT, PLACEMENT_COUNT };

enum float_mode { USUAL_MODE, FLUSH_SUBNORMALS, ROUND_UP, ROUND_TO_ZERO, TRAP_OR_OTHER_HALF, FLOAT_MODE_COUNT };

struct kernel_trial {
    struct reference_job job;
    enum placement placement;
    bool in_place;
    int overwritten_input; /* if in place */
    int inputs_per_call;   /* with a partial result between calls; 0 for all at once */
    enum float_mode float_mode;
};

/* If not, it has printed why. */
bool kernel_trial_passes(const struct tutti_cpu_kernels *kernels, const struct kernel_trial *trial);

#endif
