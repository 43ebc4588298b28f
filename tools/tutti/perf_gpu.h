/* A rank's GPU for `tutti perf --device gpu`. This module owns the device copies of the rank's buffers, its stream and
 * its graph, and makes the runtime calls that the library itself never needs. */
#ifndef TUTTI_COMMAND_PERF_GPU_H
#define TUTTI_COMMAND_PERF_GPU_H

#include "core/gpu/runtime/device.h"
#include "tools/tutti/perf_options.h"

struct perf_gpu {
    const struct perf_options *options;
    struct tutti_device device;
    struct tutti_device_guard guard;
    bool entered;
    hipStream_t stream;
    void *buffers[2];
    void *graph, *instance;
    hipEvent_t *marks; /* two for each iteration that is timed by itself */
    size_t mark_count;
};

/* Call this once, before any other function here. */
ncclResult_t open_gpu_runtime(int choice);

/* Makes GPU `number`, modulo the number of GPUs, the thread's current one. Call close_gpu even after a failure. A
 * thread may open several, and closes them in reverse order. */
ncclResult_t open_gpu(struct perf_gpu *gpu, const struct perf_options *options, int number, size_t buffer_bytes);
void close_gpu(struct perf_gpu *gpu);

/* These wait for the stream. The first also returns the communicator's error. */
ncclResult_t await_gpu(const struct perf_gpu *gpu, ncclComm_t comm);
ncclResult_t upload(const struct perf_gpu *gpu, int buffer, void *from, size_t bytes);
ncclResult_t download(const struct perf_gpu *gpu, int buffer, void *to, size_t bytes);
/* Measures a copy from one buffer to the other, in GB/s. */
ncclResult_t measure_copy(const struct perf_gpu *gpu, size_t bytes, double *bandwidth);

/* Enqueues a copy, `times` over, and does not wait. */
ncclResult_t copy_within_gpu(const struct perf_gpu *gpu, void *to, void *from, size_t bytes, int times);

/* The first notes when the stream gets here. Once it has passed, the second gives the time to the next mark. */
ncclResult_t mark_time(const struct perf_gpu *gpu, size_t mark);
ncclResult_t time_after_mark(const struct perf_gpu *gpu, size_t mark, double *microseconds);

/* These capture calls into a graph, which replaces the last one. `result` is the result of the captured calls. */
ncclResult_t begin_graph(struct perf_gpu *gpu);
ncclResult_t end_graph(struct perf_gpu *gpu, ncclResult_t result);
ncclResult_t launch_graph(const struct perf_gpu *gpu);
void drop_graph(struct perf_gpu *gpu);

#endif
