#include "tools/tutti/perf_gpu.h"

#include "core/util/system.h"
#include "core/util/terms.h"
#include "tools/tutti/perf_library.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdlib.h>

#define CALLS(X)                                                                                                       \
    X(copy, hipMemcpyDtoDAsync, cuMemcpyDtoDAsync_v2, (void *, void *, size_t, hipStream_t))                           \
    X(await, hipStreamSynchronize, cuStreamSynchronize, (hipStream_t))                                                 \
    X(time_between, hipEventElapsedTime, cuEventElapsedTime, (float *, hipEvent_t, hipEvent_t))                        \
    X(begin, hipStreamBeginCapture, cuStreamBeginCapture_v2, (hipStream_t, hipStreamCaptureMode))                      \
    X(end, hipStreamEndCapture, cuStreamEndCapture, (hipStream_t, void **))                                            \
    X(instantiate, hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, (void **, void *, unsigned long long))   \
    X(launch, hipGraphLaunch, cuGraphLaunch, (void *, hipStream_t))                                                    \
    X(destroy_instance, hipGraphExecDestroy, cuGraphExecDestroy, (void *))                                             \
    X(destroy_graph, hipGraphDestroy, cuGraphDestroy, (void *))

static struct { CALLS(TUTTI_DECLARE_CALL) } calls;
static struct { CALLS(TUTTI_DECLARE_NAME) } names;
/* A thread may drive several GPUs, and a null stream belongs to the current one. */
#define ON_GPU_OF(gpu, call) TUTTI_ON_DEVICE((gpu)->device.index, call)
#define CALL(member, ...) ON_GPU_OF(gpu, tutti_runtime_check(calls.member(__VA_ARGS__), names.member))

enum { COPIES_TIMED = 10, HIP_ATTACH_GLOBAL = 1 };

ncclResult_t open_gpu_runtime(int choice) {
    char reason[TUTTI_MESSAGE_BYTES];
    if (!tutti_runtime_open((enum tutti_gpu_choice)choice, TUTTI_LOAD_ALWAYS, reason))
        return TUTTI_FAIL(ncclUnhandledCudaError, "there is no GPU: %s", reason);
#define NAME(member, hip, cuda, parameters) tutti_runtime.vendor->is_cuda ? #cuda : #hip,
    names = (__typeof__(names)){CALLS(NAME)};
    const char *const list[] = {CALLS(NAME)};
    const char *problem = tutti_runtime_bind(tutti_runtime.library, &calls, list, TUTTI_LENGTH(list));
    return problem ? TUTTI_FAIL(ncclUnhandledCudaError, "%s", problem) : ncclSuccess;
}

static ncclResult_t allocate(const struct perf_options *options, void **buffer, size_t bytes) {
    if (options->registration == SYMMETRIC)
        return LIBRARY_CALL(ncclMemAlloc, buffer, bytes);
    if (options->memory <= COARSE_MEMORY)
        return TUTTI_GPU_CALL(allocate, buffer, bytes);
    const char *name = options->memory == FINE_MEMORY     ? "hipExtMallocWithFlags"
                       : options->memory == PINNED_MEMORY ? "hipHostMalloc"
                                                          : "hipMallocManaged";
    unsigned flags = options->memory == FINE_MEMORY     ? TUTTI_HIP_FINE_GRAINED
                     : options->memory == PINNED_MEMORY ? 0
                                                        : HIP_ATTACH_GLOBAL;
    hipError_t (*allocator)(void **, size_t, unsigned) = dlsym(tutti_runtime.library, name);
    if (!allocator || tutti_runtime.vendor->is_cuda)
        return TUTTI_FAIL(ncclInvalidUsage, "-Y needs HIP's %s", name);
    return tutti_runtime_check(allocator(buffer, bytes, flags), name);
}

static ncclResult_t create_marks(struct perf_gpu *gpu, size_t count) {
    gpu->marks = calloc(count, sizeof(hipEvent_t));
    ncclResult_t result = gpu->marks ? ncclSuccess : TUTTI_OUT_OF_MEMORY("the iterations' events");
    while (!result && gpu->mark_count < count &&
           !(result = TUTTI_GPU_CALL(create_event, &gpu->marks[gpu->mark_count], 0)))
        gpu->mark_count++;
    return result;
}

ncclResult_t open_gpu(struct perf_gpu *gpu, const struct perf_options *options, int number, size_t buffer_bytes) {
    gpu->options = options;
    ncclResult_t result = tutti_device_describe(number % tutti_runtime.device_count, &gpu->device);
    if (!result)
        result = tutti_device_enter(gpu->device.index, &gpu->guard);
    gpu->entered = !result;
    if (!result && !options->null_stream)
        result = TUTTI_GPU_CALL(create_stream, &gpu->stream, TUTTI_GPU_STREAM_NON_BLOCKING);
    for (size_t i = 0; i < TUTTI_LENGTH(gpu->buffers) && !result; i++)
        result = allocate(options, &gpu->buffers[i], buffer_bytes);
    return result || !options->times_iterations ? result : create_marks(gpu, 2 * (size_t)options->iterations);
}

void drop_graph(struct perf_gpu *gpu) {
    if (gpu->instance)
        CALL(destroy_instance, gpu->instance);
    if (gpu->graph)
        CALL(destroy_graph, gpu->graph);
    gpu->instance = gpu->graph = NULL;
}

void close_gpu(struct perf_gpu *gpu) {
    if (!gpu->entered)
        return;
    drop_graph(gpu);
    for (size_t i = 0; i < TUTTI_LENGTH(gpu->buffers) && gpu->buffers[i]; i++) {
        if (gpu->options->registration == SYMMETRIC)
            LIBRARY_CALL(ncclMemFree, gpu->buffers[i]);
        else
            tutti_runtime.free(gpu->buffers[i]); /* hipFree also takes pinned memory */
    }
    for (size_t i = 0; i < gpu->mark_count; i++)
        tutti_runtime.destroy_event(gpu->marks[i]);
    free(gpu->marks);
    if (gpu->stream)
        tutti_runtime.destroy_stream(gpu->stream);
    tutti_device_leave(&gpu->guard);
}

/* After a failure the stream is held until the error has been asked for. Tutti keeps to the timeout by itself, and its
 * message says more. */
static ncclResult_t poll_stream(const struct perf_gpu *gpu, ncclComm_t comm) {
    int timeout = library.is_loaded ? gpu->options->timeout : 0;
    int64_t deadline = timeout ? tutti_real_time() + timeout * TUTTI_SECOND : TUTTI_NEVER;
    for (;;) {
        bool busy = tutti_runtime.query_stream(gpu->stream) == TUTTI_GPU_NOT_READY;
        ncclResult_t state = ncclSuccess;
        ncclResult_t result =
            LIBRARY_CALL(ncclCommGetAsyncError, comm, &state) ?: check_library_result(state, "a call");
        if (result || !busy)
            return result;
        if (tutti_real_time() > deadline)
            return TUTTI_FAIL(ncclTimeout, "the calls of %s have not finished in %d s (-T)", library.name, timeout);
        sched_yield(); /* a sleep would be timed too */
    }
}

ncclResult_t await_gpu(const struct perf_gpu *gpu, ncclComm_t comm) {
    return ON_GPU_OF(gpu, poll_stream(gpu, comm)) ?: CALL(await, gpu->stream);
}

ncclResult_t upload(const struct perf_gpu *gpu, int buffer, void *from, size_t bytes) {
    ncclResult_t result =
        bytes ? ON_GPU_OF(gpu, TUTTI_GPU_CALL(upload, gpu->buffers[buffer], from, bytes, gpu->stream)) : ncclSuccess;
    return result ? result : CALL(await, gpu->stream);
}

ncclResult_t download(const struct perf_gpu *gpu, int buffer, void *to, size_t bytes) {
    ncclResult_t result =
        bytes ? ON_GPU_OF(gpu, TUTTI_GPU_CALL(download, to, gpu->buffers[buffer], bytes, gpu->stream)) : ncclSuccess;
    return result ? result : CALL(await, gpu->stream);
}

ncclResult_t copy_within_gpu(const struct perf_gpu *gpu, void *to, void *from, size_t bytes, int times) {
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < times && bytes && !result; i++)
        result = CALL(copy, to, from, bytes, gpu->stream);
    return result;
}

static ncclResult_t repeat_copy(const struct perf_gpu *gpu, size_t bytes, int times) {
    ncclResult_t result = copy_within_gpu(gpu, gpu->buffers[1], gpu->buffers[0], bytes, times);
    return result ? result : CALL(await, gpu->stream);
}

ncclResult_t measure_copy(const struct perf_gpu *gpu, size_t bytes, double *bandwidth) {
    ncclResult_t result = repeat_copy(gpu, bytes, 1);
    int64_t start = tutti_real_time();
    if (!result)
        result = repeat_copy(gpu, bytes, COPIES_TIMED);
    *bandwidth = (double)bytes * COPIES_TIMED / (double)(tutti_real_time() - start + 1);
    return result;
}

ncclResult_t mark_time(const struct perf_gpu *gpu, size_t mark) {
    return ON_GPU_OF(gpu, TUTTI_GPU_CALL(record_event, gpu->marks[mark], gpu->stream));
}

ncclResult_t time_after_mark(const struct perf_gpu *gpu, size_t mark, double *microseconds) {
    float milliseconds = 0;
    ncclResult_t result = CALL(time_between, &milliseconds, gpu->marks[mark], gpu->marks[mark + 1]);
    *microseconds = 1000.0 * milliseconds;
    return result;
}

ncclResult_t begin_graph(struct perf_gpu *gpu) {
    drop_graph(gpu);
    return CALL(begin, gpu->stream, TUTTI_GPU_CAPTURE_RELAXED);
}

ncclResult_t end_graph(struct perf_gpu *gpu, ncclResult_t result) {
    if (result) {
        calls.end(gpu->stream, &gpu->graph);
        return result;
    }
    result = CALL(end, gpu->stream, &gpu->graph);
    return result ? result : CALL(instantiate, &gpu->instance, gpu->graph, 0);
}

ncclResult_t launch_graph(const struct perf_gpu *gpu) {
    return CALL(launch, gpu->instance, gpu->stream);
}
