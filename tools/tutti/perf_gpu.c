#include "tools/tutti/perf_gpu.h"

#include "core/util/system.h"
#include "core/util/terms.h"
#include "tools/tutti/perf_library.h"

#include <sched.h>

#define CALLS(X)                                                                                                       \
    X(download, hipMemcpyDtoHAsync, cuMemcpyDtoHAsync_v2, (void *, void *, size_t, hipStream_t))                       \
    X(copy, hipMemcpyDtoDAsync, cuMemcpyDtoDAsync_v2, (void *, void *, size_t, hipStream_t))                           \
    X(await, hipStreamSynchronize, cuStreamSynchronize, (hipStream_t))                                                 \
    X(begin, hipStreamBeginCapture, cuStreamBeginCapture_v2, (hipStream_t, hipStreamCaptureMode))                      \
    X(end, hipStreamEndCapture, cuStreamEndCapture, (hipStream_t, void **))                                            \
    X(instantiate, hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, (void **, void *, unsigned long long))   \
    X(launch, hipGraphLaunch, cuGraphLaunch, (void *, hipStream_t))                                                    \
    X(destroy_instance, hipGraphExecDestroy, cuGraphExecDestroy, (void *))                                             \
    X(destroy_graph, hipGraphDestroy, cuGraphDestroy, (void *))

static struct { CALLS(TUTTI_DECLARE_CALL) } calls;
static struct { CALLS(TUTTI_DECLARE_NAME) } names;
#define CALL(member, ...) tutti_runtime_check(calls.member(__VA_ARGS__), names.member)

enum { COPIES_TIMED = 10 };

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

ncclResult_t open_gpu(struct perf_gpu *gpu, int number, size_t buffer_bytes) {
    ncclResult_t result = tutti_device_describe(number % tutti_runtime.device_count, &gpu->device);
    if (!result)
        result = tutti_device_enter(gpu->device.index, &gpu->guard);
    gpu->entered = !result;
    if (!result)
        result = TUTTI_GPU_CALL(create_stream, &gpu->stream, TUTTI_GPU_STREAM_NON_BLOCKING);
    for (size_t i = 0; i < TUTTI_LENGTH(gpu->buffers) && !result; i++)
        result = TUTTI_GPU_CALL(allocate, &gpu->buffers[i], tutti_max(buffer_bytes, 1));
    return result;
}

void drop_graph(struct perf_gpu *gpu) {
    if (gpu->instance)
        calls.destroy_instance(gpu->instance);
    if (gpu->graph)
        calls.destroy_graph(gpu->graph);
    gpu->instance = gpu->graph = NULL;
}

void close_gpu(struct perf_gpu *gpu) {
    if (!gpu->entered)
        return;
    drop_graph(gpu);
    for (size_t i = 0; i < TUTTI_LENGTH(gpu->buffers); i++)
        if (gpu->buffers[i])
            tutti_runtime.free(gpu->buffers[i]);
    if (gpu->stream)
        tutti_runtime.destroy_stream(gpu->stream);
    tutti_device_leave(&gpu->guard);
}

/* After a failure the stream is held until the error has been asked for. */
ncclResult_t await_gpu(const struct perf_gpu *gpu, ncclComm_t comm) {
    ncclResult_t state = ncclSuccess, result = ncclSuccess;
    for (bool busy = true; busy && !state && !result;) {
        busy = tutti_runtime.query_stream(gpu->stream) == TUTTI_GPU_NOT_READY;
        result = LIBRARY_CALL(ncclCommGetAsyncError, comm, &state);
        if (busy)
            sched_yield(); /* a sleep would be timed too */
    }
    return result ? result : state ? check_library_result(state, "a call") : CALL(await, gpu->stream);
}

ncclResult_t upload(const struct perf_gpu *gpu, int buffer, void *from, size_t bytes) {
    ncclResult_t result = bytes ? TUTTI_GPU_CALL(upload, gpu->buffers[buffer], from, bytes, gpu->stream) : ncclSuccess;
    return result ? result : CALL(await, gpu->stream);
}

ncclResult_t download(const struct perf_gpu *gpu, int buffer, void *to, size_t bytes) {
    ncclResult_t result = bytes ? CALL(download, to, gpu->buffers[buffer], bytes, gpu->stream) : ncclSuccess;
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
