/* An RCCL program: one process sums a buffer across all its GPUs. Nothing in it is Tutti's own. */
#include <hip/hip_runtime_api.h>
#include <rccl/rccl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 16, MAX_GPUS = 16 };

static void check(int error, const char *what) {
    if (error) {
        fprintf(stderr, "%s failed with %d. %s\n", what, error, ncclGetLastError(NULL));
        exit(EXIT_FAILURE);
    }
}
#define CHECK(call) check((int)(call), #call)

/* After a failure a stream is held, and hipStreamSynchronize alone would wait for ever. */
static void await_stream(hipStream_t stream, ncclComm_t comm) {
    hipError_t progress;
    do {
        ncclResult_t state;
        progress = hipStreamQuery(stream);
        CHECK(ncclCommGetAsyncError(comm, &state));
        check((int)state, "a call on the GPU");
        sched_yield();
    } while (progress == hipErrorNotReady);
    check((int)progress, "hipStreamQuery");
}

int main(void) {
    static float values[COUNT];
    ncclComm_t comms[MAX_GPUS];
    hipStream_t streams[MAX_GPUS];
    void *buffers[MAX_GPUS];
    int gpus = 0, wrong = 0;
    CHECK(hipGetDeviceCount(&gpus));
    gpus = gpus < MAX_GPUS ? gpus : MAX_GPUS;
    CHECK(ncclCommInitAll(comms, gpus, NULL));
    for (int gpu = 0; gpu < gpus; gpu++) {
        for (int i = 0; i < COUNT; i++)
            values[i] = (float)(2 * gpu + i);
        CHECK(hipSetDevice(gpu));
        CHECK(hipStreamCreateWithFlags(&streams[gpu], hipStreamNonBlocking));
        CHECK(hipMalloc(&buffers[gpu], sizeof values));
        CHECK(hipMemcpyAsync(buffers[gpu], values, sizeof values, hipMemcpyHostToDevice, streams[gpu]));
        CHECK(hipStreamSynchronize(streams[gpu]));
    }

    CHECK(ncclGroupStart());
    for (int gpu = 0; gpu < gpus; gpu++)
        CHECK(ncclAllReduce(buffers[gpu], buffers[gpu], COUNT, ncclFloat32, ncclSum, comms[gpu], streams[gpu]));
    CHECK(ncclGroupEnd());

    for (int gpu = 0; gpu < gpus; gpu++)
        await_stream(streams[gpu], comms[gpu]);

    for (int gpu = 0; gpu < gpus; gpu++) {
        CHECK(hipMemcpyAsync(values, buffers[gpu], sizeof values, hipMemcpyDeviceToHost, streams[gpu]));
        CHECK(hipStreamSynchronize(streams[gpu]));
        for (int i = 0; i < COUNT; i++)
            wrong += values[i] != (float)(gpus * (gpus - 1 + i));
        CHECK(ncclCommDestroy(comms[gpu]));
        CHECK(hipFree(buffers[gpu]));
        CHECK(hipStreamDestroy(streams[gpu]));
    }
    printf("summed %d floats on %d GPUs, %d wrong\n", COUNT, gpus, wrong);
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
