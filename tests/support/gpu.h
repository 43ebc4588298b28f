/* Tests on the simulated GPU (tests/sim/control.h), which a rank loads as a program would load HIP. */
#ifndef TUTTI_TESTS_GPU_H
#define TUTTI_TESTS_GPU_H

#include "tests/sim/control.h"
#include "tests/support/job.h"

/* Picks the runtime for the jobs that follow: hip5, hip6, hip7 or cuda. It skips the test if that was not built. */
void use_simulator(const char *runtime);
bool has_gpu_kernel(const char *target);

/* For a job's `before`. The rank takes the GPUs in turn, and gets a stream. */
void enter_gpu(struct rank *self);
/* The same, for GPUs with no peer access. Rank 0 then fails to share memory with one peer, and uses the network. */
void enter_gpu_with_one_bad_pair(struct rank *self);
#define run_on_gpus(count, ...) run_job((struct job){.nranks = (count), .before = enter_gpu, .body = __VA_ARGS__})

extern _Thread_local hipStream_t gpu_stream;
/* Whether this thread has entered a GPU; and whether that GPU's 8-bit floats are FNUZ, by RCCL's rule. */
extern _Thread_local bool on_gpu, gpu_has_fnuz;

/* Calls a function of the simulator with up to five arguments, each an integer or a pointer. */
int call_simulator(const char *name, const uintptr_t arguments[5]);
#define SIM_ARGUMENTS(a, b, c, d, e, ...) (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d), (uintptr_t)(e)
#define try_hip(name, ...) call_simulator(#name, (const uintptr_t[]){SIM_ARGUMENTS(__VA_ARGS__, 0, 0, 0, 0, 0)})
#define hip(name, ...) assert_int_equal(try_hip(name, __VA_ARGS__), 0)
void *find_in_simulator(const char *name);
#define simulator(name) ((__typeof__(name) *)find_in_simulator(#name))

hipStream_t new_stream(void);
void *gpu_allocate(size_t size);
/* On the thread's stream, which it waits for. */
void gpu_copy(void *to, const void *from, size_t size);
/* Device memory with `count` times the value. */
int *gpu_ints(size_t count, int value);
void assert_gpu_ints(const int *ints, size_t count, int value);
/* An in-place sum; and a graph of several, which the simulator can launch as it is. */
ncclResult_t sum_on(hipStream_t stream, ncclComm_t comm, int *ints, size_t count);
void *capture_sums(hipStream_t stream, ncclComm_t comm, int *ints, size_t count, int sums);
/* Waits for the thread's stream as a framework's watchdog does, and gives the communicator's state. */
ncclResult_t await_gpu(ncclComm_t comm);
/* Reads the status that a kernel writes, without telling the communicator. */
bool kernel_gave_up(ncclComm_t comm);

#endif
