/* Tests of the kernels' fences, in the simulator's weak mode (tests/sim/control.h). */
#ifndef TUTTI_TESTS_FENCES_H
#define TUTTI_TESTS_FENCES_H

#include "tests/support/gpu.h"

struct fence {
    const char *place;    /* as SIM_GPU_DROP_FENCE takes it */
    const char *function; /* that it is in */
};

/* Reads the kernels' source for calls of these functions, such as "acquire|release". The list ends with a null place,
 * and lasts until the next call. */
const struct fence *find_fences(const char *names);

struct scenario {
    void (*body)(struct rank *);
    const char *variables; /* as set_variables takes them; may be null */
    int nranks;
    bool threads;
};

/* Runs it on small GPUs with weak memory. Fails the test if it goes wrong. */
void assert_passes_weakly(struct scenario scenario);
/* Repeats it without the fence until it goes wrong and prints `symptom`. Fails the test if that does not happen. */
void assert_needs_fence(struct scenario scenario, struct fence fence, const char *symptom);

/* Like assert_gpu_ints, but its failure prints this symptom. */
#define WRONG_VALUE "a wrong value"
void expect_gpu_ints(const int *ints, size_t count, int value);

#endif
