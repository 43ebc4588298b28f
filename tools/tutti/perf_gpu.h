/* A rank's GPU for `tutti perf --device gpu`: twins of its buffers, a stream, and what the library never needs. */
#ifndef TUTTI_COMMAND_PERF_GPU_H
#define TUTTI_COMMAND_PERF_GPU_H

#include "core/gpu/runtime/device.h"

struct perf_gpu {
    struct tutti_device device;
    struct tutti_device_guard guard;
    bool entered;
    hipStream_t stream;
    void *buffers[2];
    void *graph, *instance;
};

/* Once, before any other. */
ncclResult_t open_gpu_runtime(int choice);

/* Makes a GPU the thread's own, taking them in turn by `number`. Call close_gpu either way. */
ncclResult_t open_gpu(struct perf_gpu *gpu, int number, size_t buffer_bytes);
void close_gpu(struct perf_gpu *gpu);

/* These wait. The first also gives the communicator's error. */
ncclResult_t await_gpu(const struct perf_gpu *gpu, ncclComm_t comm);
ncclResult_t upload(const struct perf_gpu *gpu, void *const buffers[2], size_t bytes);
ncclResult_t download_second(const struct perf_gpu *gpu, void *buffer, size_t bytes);
/* From one buffer to the other, in GB/s. */
ncclResult_t measure_copy(const struct perf_gpu *gpu, size_t bytes, double *bandwidth);

/* The second is told how the captured calls went, and replaces the last graph. */
ncclResult_t begin_graph(struct perf_gpu *gpu);
ncclResult_t end_graph(struct perf_gpu *gpu, ncclResult_t result);
ncclResult_t launch_graph(const struct perf_gpu *gpu);

#endif
