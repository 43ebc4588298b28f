/* Declares the types, functions and constants of HIP and of the CUDA driver that Tutti uses, so that it builds without
 * their headers. The tests check these declarations against the real ones. */
#ifndef TUTTI_GPU_RUNTIME_CALLS_H
#define TUTTI_GPU_RUNTIME_CALLS_H

#include <rccl/rccl.h>

enum { TUTTI_GPU_HANDLE_BYTES = 64 };

struct tutti_hip_pointer {
    unsigned type;
    int device;
    void *on_device, *on_host;
    int is_managed;
    unsigned flags;
};

#ifndef __HIP_PLATFORM_AMD__
typedef unsigned hipError_t, hipDeviceAttribute_t, hipStreamCaptureMode, hipStreamCaptureStatus;
typedef struct ihipGraph *hipGraph_t;
typedef struct hipGraphNode *hipGraphNode_t;
typedef struct ihipModule_t *hipModule_t;
typedef struct ihipModuleSymbol_t *hipFunction_t;
typedef struct {
    char bytes[TUTTI_GPU_HANDLE_BYTES];
} hipIpcMemHandle_t;
typedef struct {
    char bytes[16];
} hipUUID;
typedef struct hipDeviceProp_t hipDeviceProp_t;
typedef struct tutti_hip_pointer hipPointerAttribute_t;
#endif
typedef struct hipUserObject *hipUserObject_t; /* HIP 5.2's header lacks it */

/* HIP and CUDA have these calls with the same ABI. Each line has the table's member, both names, and the parameters. */
#define TUTTI_GPU_CALLS(X)                                                                                             \
    X(count_devices, hipGetDeviceCount, cuDeviceGetCount, (int *))                                                     \
    X(get_attribute, hipDeviceGetAttribute, cuDeviceGetAttribute, (int *, hipDeviceAttribute_t, int))                  \
    X(get_bus_id, hipDeviceGetPCIBusId, cuDeviceGetPCIBusId, (char *, int, int))                                       \
    X(get_uuid, hipDeviceGetUuid, cuDeviceGetUuid_v2, (hipUUID *, int))                                                \
    X(can_access_peer, hipDeviceCanAccessPeer, cuDeviceCanAccessPeer, (int *, int, int))                               \
    X(allocate, hipMalloc, cuMemAlloc_v2, (void **, size_t))                                                           \
    X(free, hipFree, cuMemFree_v2, (void *))                                                                           \
    X(get_range, hipMemGetAddressRange, cuMemGetAddressRange_v2, (void **, size_t *, void *))                          \
    X(pin, hipHostRegister, cuMemHostRegister_v2, (void *, size_t, unsigned))                                          \
    X(unpin, hipHostUnregister, cuMemHostUnregister, (void *))                                                         \
    X(locate_pinned, hipHostGetDevicePointer, cuMemHostGetDevicePointer_v2, (void **, void *, unsigned))               \
    X(export_memory, hipIpcGetMemHandle, cuIpcGetMemHandle, (hipIpcMemHandle_t *, void *))                             \
    X(import_memory, hipIpcOpenMemHandle, cuIpcOpenMemHandle_v2, (void **, hipIpcMemHandle_t, unsigned))               \
    X(close_import, hipIpcCloseMemHandle, cuIpcCloseMemHandle, (void *))                                               \
    X(upload, hipMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2, (void *, void *, size_t, hipStream_t))                         \
    X(download, hipMemcpyDtoHAsync, cuMemcpyDtoHAsync_v2, (void *, void *, size_t, hipStream_t))                       \
    X(await_device, hipDeviceSynchronize, cuCtxSynchronize, (void))                                                    \
    X(create_stream, hipStreamCreateWithFlags, cuStreamCreate, (hipStream_t *, unsigned))                              \
    X(destroy_stream, hipStreamDestroy, cuStreamDestroy_v2, (hipStream_t))                                             \
    X(query_stream, hipStreamQuery, cuStreamQuery, (hipStream_t))                                                      \
    X(follow_event, hipStreamWaitEvent, cuStreamWaitEvent, (hipStream_t, hipEvent_t, unsigned))                        \
    X(get_capture, hipStreamGetCaptureInfo_v2, cuStreamGetCaptureInfo_v2,                                              \
      (hipStream_t, hipStreamCaptureStatus *, unsigned long long *, hipGraph_t *, const hipGraphNode_t **, size_t *))  \
    X(follow_nodes, hipStreamUpdateCaptureDependencies, cuStreamUpdateCaptureDependencies,                             \
      (hipStream_t, hipGraphNode_t *, size_t, unsigned))                                                               \
    X(add_wait_node, hipGraphAddEventWaitNode, cuGraphAddEventWaitNode,                                                \
      (hipGraphNode_t *, hipGraph_t, const hipGraphNode_t *, size_t, hipEvent_t))                                      \
    X(add_record_node, hipGraphAddEventRecordNode, cuGraphAddEventRecordNode,                                          \
      (hipGraphNode_t *, hipGraph_t, const hipGraphNode_t *, size_t, hipEvent_t))                                      \
    X(swap_capture_mode, hipThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode,                        \
      (hipStreamCaptureMode *))                                                                                        \
    X(create_event, hipEventCreateWithFlags, cuEventCreate, (hipEvent_t *, unsigned))                                  \
    X(destroy_event, hipEventDestroy, cuEventDestroy_v2, (hipEvent_t))                                                 \
    X(record_event, hipEventRecord, cuEventRecord, (hipEvent_t, hipStream_t))                                          \
    X(query_event, hipEventQuery, cuEventQuery, (hipEvent_t))                                                          \
    X(load_module, hipModuleLoadData, cuModuleLoadData, (hipModule_t *, const void *))                                 \
    X(get_function, hipModuleGetFunction, cuModuleGetFunction, (hipFunction_t *, hipModule_t, const char *))           \
    X(launch, hipModuleLaunchKernel, cuLaunchKernel,                                                                   \
      (hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, hipStream_t, void **,      \
       void **))

/* These are the same too, but older versions of HIP lack them. */
#define TUTTI_GPU_USER_OBJECT_CALLS(X)                                                                                 \
    X(create_user_object, hipUserObjectCreate, cuUserObjectCreate,                                                     \
      (hipUserObject_t *, void *, void (*)(void *), unsigned, unsigned))                                               \
    X(give_user_object, hipGraphRetainUserObject, cuGraphRetainUserObject,                                             \
      (hipGraph_t, hipUserObject_t, unsigned, unsigned))                                                               \
    X(release_user_object, hipUserObjectRelease, cuUserObjectRelease, (hipUserObject_t, unsigned))

/* Only one vendor has these calls. Each line has the result, the name and the parameters. */
#define TUTTI_HIP_CALLS(X)                                                                                             \
    X(hipError_t, hipRuntimeGetVersion, (int *))                                                                       \
    X(hipError_t, hipGetLastError, (void))                                                                             \
    X(const char *, hipGetErrorName, (hipError_t))                                                                     \
    X(hipError_t, hipGetDevice, (int *))                                                                               \
    X(hipError_t, hipSetDevice, (int))                                                                                 \
    X(hipError_t, hipGetDeviceProperties, (hipDeviceProp_t *, int))                                                    \
    X(hipError_t, hipDeviceEnablePeerAccess, (int, unsigned))                                                          \
    X(hipError_t, hipExtGetLinkTypeAndHopCount, (int, int, uint32_t *, uint32_t *))                                    \
    X(hipError_t, hipExtMallocWithFlags, (void **, size_t, unsigned))                                                  \
    X(hipError_t, hipPointerGetAttributes, (hipPointerAttribute_t *, const void *))

/* Its sizes count threads. The events are those of the kernel's start and end. Before HIP 7 it is declared as C++. */
typedef hipError_t tutti_hip_launch_with_events(hipFunction_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t,
                                                uint32_t, size_t, hipStream_t, void **, void **, hipEvent_t, hipEvent_t,
                                                uint32_t);

#define TUTTI_CUDA_CALLS(X)                                                                                            \
    X(hipError_t, cuInit, (unsigned))                                                                                  \
    X(hipError_t, cuDriverGetVersion, (int *))                                                                         \
    X(hipError_t, cuGetErrorName, (hipError_t, const char **))                                                         \
    X(hipError_t, cuCtxGetDevice, (int *))                                                                             \
    X(hipError_t, cuDevicePrimaryCtxRetain, (struct CUctx_st **, int))                                                 \
    X(hipError_t, cuCtxPushCurrent_v2, (struct CUctx_st *))                                                            \
    X(hipError_t, cuCtxPopCurrent_v2, (struct CUctx_st **))                                                            \
    X(hipError_t, cuCtxEnablePeerAccess, (struct CUctx_st *, unsigned))                                                \
    X(hipError_t, cuPointerGetAttributes, (unsigned, unsigned *, void **, unsigned long long))
struct CUctx_st;

/* These values are the same in HIP and CUDA. */
enum {
    TUTTI_GPU_NOT_READY = 600,
    TUTTI_GPU_PEER_ALREADY_ENABLED = 704,
    TUTTI_GPU_PIN_PORTABLE_AND_MAPPED = 3,
    TUTTI_GPU_STREAM_NON_BLOCKING = 1,
    TUTTI_GPU_STREAM_PER_THREAD = 2,
    TUTTI_GPU_EVENT_WITHOUT_TIMING = 2,
    TUTTI_GPU_CAPTURE_RELAXED = 2,
    TUTTI_GPU_ADD_NODES = 0,
    TUTTI_GPU_SET_NODES = 1,
    TUTTI_GPU_USER_OBJECT_NO_SYNC = 1,
    TUTTI_GPU_USER_OBJECT_MOVE = 1,
};

enum {
    TUTTI_HIP_MAX_THREADS = 56,
    TUTTI_HIP_CU_COUNT = 63,
    TUTTI_HIP_FINE_GRAINED = 1,
    TUTTI_HIP_UNCACHED = 3,
    TUTTI_HIP_LINK_XGMI = 4,
    TUTTI_HIP_INVALID_HANDLE = 400,
    /* HIP 6 changed these, and HIP 7 kept them. */
    TUTTI_HIP5_DEVICE_MEMORY = 1,
    TUTTI_HIP6_DEVICE_MEMORY = 2,
    TUTTI_HIP6_UNKNOWN_MEMORY = 0,
    TUTTI_HIP5_IMPORT_FLAGS = 0,
    TUTTI_HIP6_IMPORT_FLAGS = 1,
    TUTTI_HIP5_TARGET_OFFSET = 396, /* of gcnArchName in the properties */
    TUTTI_HIP6_TARGET_OFFSET = 1160,
    TUTTI_HIP_PROPERTIES_BYTES = 2048, /* more than either needs */
};

enum {
    TUTTI_CUDA_MAX_THREADS = 1,
    TUTTI_CUDA_CU_COUNT = 16,
    TUTTI_CUDA_MAJOR = 75,
    TUTTI_CUDA_MINOR = 76,
    TUTTI_CUDA_IMPORT_FLAGS = 1,
    TUTTI_CUDA_POINTER_TYPE = 2,
    TUTTI_CUDA_POINTER_IS_MANAGED = 8,
    TUTTI_CUDA_POINTER_DEVICE = 9,
    TUTTI_CUDA_DEVICE_MEMORY = 2,
    TUTTI_CUDA_DMA_BUF = 1,
};

#endif
