#include "tests/support/gpu.h"

#include "kernels/hip/images.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NON_BLOCKING = 1, COPY_ANY_WAY = 4, NOT_READY = 600 };

static char library_path[PATH_MAX];
_Thread_local hipStream_t gpu_stream;
_Thread_local bool on_gpu, gpu_has_fnuz;

bool has_gpu_kernel(const char *target) {
    const struct tutti_gpu_image *image = tutti_gpu_images;
    while (image->target && strcmp(image->target, target) != 0)
        image++;
    return image->target != NULL;
}

void use_simulator(const char *runtime) {
    bool is_cuda = strcmp(runtime, "cuda") == 0;
    const char *folder = built_path(format_text("tests/sim/%s", runtime));
    snprintf(library_path, sizeof library_path, "%s/%s%s", folder, is_cuda ? "libcuda.so.1" : "libamdhip64.so.",
             is_cuda ? "" : runtime + strlen("hip"));
    if (access(library_path, F_OK) != 0 || !has_gpu_kernel(is_cuda ? "sm_90" : "gfx942"))
        skip();
    setenv("LD_LIBRARY_PATH", folder, 1);
    setenv("TUTTI_GPU", "auto", 1);
}

void *find_in_simulator(const char *name) {
    void *library = dlopen(library_path, RTLD_NOW), *function = library ? dlsym(library, name) : NULL;
    if (!function)
        fail_msg("%s", dlerror());
    return function;
}

int call_simulator(const char *name, const uintptr_t arguments[5]) {
    int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t) = find_in_simulator(name);
    return function(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]);
}

hipStream_t new_stream(void) {
    hipStream_t stream = NULL;
    hip(hipStreamCreateWithFlags, &stream, NON_BLOCKING);
    return stream;
}

void enter_gpu(struct rank *self) {
    const char *targets = getenv("SIM_GPUS");
    int count = 0;
    hip(hipGetDeviceCount, &count);
    hip(hipSetDevice, count ? self->rank % count : 0);
    gpu_stream = new_stream();
    on_gpu = true;
    gpu_has_fnuz =
        !strstr(library_path, "libcuda") && !(targets && (strstr(targets, "gfx950") || strstr(targets, "gfx12")));
}

void enter_gpu_with_one_bad_pair(struct rank *self) {
    setenv("SIM_GPU_LINK", "none", 1);
    enter_gpu(self);
    if (!self->rank)
        simulator(sim_fail)("hipHostRegister", 1); /* the first is for the rank's status */
}

void *gpu_allocate(size_t size) {
    void *memory = NULL;
    hip(hipMalloc, &memory, size);
    return memory;
}

void gpu_copy(void *to, const void *from, size_t size) {
    hip(hipMemcpyAsync, to, from, size, COPY_ANY_WAY, gpu_stream);
    hip(hipStreamSynchronize, gpu_stream);
}

int *gpu_ints(size_t count, int value) {
    int *ints = gpu_allocate(count * sizeof *ints), *values = malloc(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = value;
    gpu_copy(ints, values, count * sizeof *values);
    free(values);
    return ints;
}

void assert_gpu_ints(const int *ints, size_t count, int value) {
    int *values = calloc(count, sizeof *values);
    gpu_copy(values, ints, count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(values[i], value);
    free(values);
}

ncclResult_t sum_on(hipStream_t stream, ncclComm_t comm, int *ints, size_t count) {
    return ncclAllReduce(ints, ints, count, ncclInt32, ncclSum, comm, stream);
}

void *capture_sums(hipStream_t stream, ncclComm_t comm, int *ints, size_t count, int sums) {
    void *graph = NULL;
    hip(hipStreamBeginCapture, stream, 0);
    for (int i = 0; i < sums; i++)
        assert_ok(sum_on(stream, comm, ints, count));
    hip(hipStreamEndCapture, stream, &graph);
    return graph;
}

ncclResult_t await_gpu(ncclComm_t comm) {
    ncclResult_t state = ncclSuccess;
    for (bool busy = true; busy && !state; usleep(busy ? 100 : 0)) {
        busy = try_hip(hipStreamQuery, gpu_stream) == NOT_READY;
        assert_ok(ncclCommGetAsyncError(comm, &state));
    }
    hip(hipStreamSynchronize, gpu_stream);
    return state;
}
