/* The binding to the CUDA driver. It works in each device's primary context, as the CUDA runtime and HIP do. */
#include "core/gpu/runtime/runtime.h"

#include <stdatomic.h>
#include <stdio.h>

enum { VERSION_UNIT = 1000 };

static struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are declarations */
#define DECLARE(result, name, parameters) result(*name) parameters;
    TUTTI_CUDA_CALLS(DECLARE)
} cuda;

static const char *take_error(hipError_t error) {
    const char *name = NULL;
    return cuda.cuGetErrorName(error, &name) ? "an unknown error" : name;
}

static const char *start(void *library) {
#define NAME(result, name, parameters) #name,
    static const char *const names[] = {TUTTI_CUDA_CALLS(NAME)};
    int version = 0;
    const char *problem = tutti_runtime_bind(library, &cuda, names, TUTTI_LENGTH(names));
    if (problem)
        return problem;
    hipError_t error = cuda.cuInit(0);
    if (!error)
        error = cuda.cuDriverGetVersion(&version);
    tutti_runtime.version = version / VERSION_UNIT;
    tutti_runtime.has_user_objects = true;
    tutti_runtime.import_flags = TUTTI_CUDA_IMPORT_FLAGS;
    return error ? take_error(error) : NULL;
}

/* A thread with no context is on device 0. */
static hipError_t get_device(int *device) {
    if (cuda.cuCtxGetDevice(device))
        *device = 0;
    return 0;
}

static hipError_t find_context(int device, struct CUctx_st **context) {
    static struct CUctx_st *_Atomic retained[TUTTI_MAX_GPUS];
    *context = retained[device];
    hipError_t error = *context ? 0 : cuda.cuDevicePrimaryCtxRetain(context, device);
    if (!error)
        retained[device] = *context;
    return error;
}

static hipError_t enter(int device, int *previous) {
    struct CUctx_st *context;
    hipError_t error = find_context(device, &context);
    return error ? error : cuda.cuCtxPushCurrent_v2(context);
}

static void leave(int previous) {
    struct CUctx_st *context;
    cuda.cuCtxPopCurrent_v2(&context);
}

static hipError_t get_target(int device, char *target, size_t size) {
    int major = 0, minor = 0;
    hipError_t error = tutti_runtime.get_attribute(&major, TUTTI_CUDA_MAJOR, device);
    if (!error)
        error = tutti_runtime.get_attribute(&minor, TUTTI_CUDA_MINOR, device);
    snprintf(target, size, "sm_%d%d", major, minor);
    return error;
}

static struct tutti_pointer describe_pointer(const void *pointer) {
    unsigned wanted[] = {TUTTI_CUDA_POINTER_TYPE, TUTTI_CUDA_POINTER_IS_MANAGED, TUTTI_CUDA_POINTER_DEVICE};
    unsigned type = 0, managed = 0;
    int device = -1;
    if (cuda.cuPointerGetAttributes(TUTTI_LENGTH(wanted), wanted, (void *[]){&type, &managed, &device},
                                    (uintptr_t)pointer) ||
        !type)
        return (struct tutti_pointer){TUTTI_PLAIN_MEMORY, -1};
    return (struct tutti_pointer){managed                            ? TUTTI_MANAGED_MEMORY
                                  : type == TUTTI_CUDA_DEVICE_MEMORY ? TUTTI_DEVICE_MEMORY
                                                                     : TUTTI_PINNED_MEMORY,
                                  device};
}

static hipError_t allocate_coherent(void **memory, size_t size) {
    return tutti_runtime.allocate(memory, size);
}

static hipError_t enable_peer(int device) {
    struct CUctx_st *context;
    hipError_t error = find_context(device, &context);
    return error ? error : cuda.cuCtxEnablePeerAccess(context, 0);
}

/* Drivers before 11.7 lack the function. */
static bool export_dma_buf(void *memory, size_t size, int *fd, uint64_t *offset) {
    static const char *const name = "cuMemGetHandleForAddressRange";
    hipError_t (*export)(void *, void *, size_t, unsigned, unsigned long long);
    *offset = 0;
    return !tutti_runtime_bind(tutti_runtime.library, &export, &name, 1) &&
           !export(fd, memory, size, TUTTI_CUDA_DMA_BUF, 0);
}

/* This is asked only of GPUs whose bus is not coherent, and NVIDIA's all count as coherent. */
static bool has_direct_link(int device, int other) {
    return false;
}

static hipError_t launch_with_event(const struct tutti_dispatch *dispatch, hipEvent_t event, const char **call) {
    hipError_t error = tutti_runtime_launch(dispatch);
    *call = error ? tutti_runtime.names.launch : tutti_runtime.names.record_event;
    return error ? error : tutti_runtime.record_event(event, dispatch->stream);
}

const struct tutti_vendor tutti_cuda = {
    .name = "CUDA",
    .driver_file = "/dev/nvidiactl",
    .libraries = (const char *const[]){"libcuda.so.1", NULL},
    .is_cuda = true,
    .max_threads = TUTTI_CUDA_MAX_THREADS,
    .cu_count = TUTTI_CUDA_CU_COUNT,
    .start = start,
    .take_error = take_error,
    .get_device = get_device,
    .enter = enter,
    .leave = leave,
    .get_target = get_target,
    .describe_pointer = describe_pointer,
    .allocate_coherent = allocate_coherent,
    .enable_peer = enable_peer,
    .export_dma_buf = export_dma_buf,
    .has_direct_link = has_direct_link,
    .launch_with_event = launch_with_event,
};
