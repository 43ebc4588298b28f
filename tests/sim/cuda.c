/* The CUDA driver's functions, declared by its own header, on top of the simulator's HIP. A call needs a context, which
 * a program makes current with hipSetDevice. */
#pragma GCC visibility push(default)
#include <cuda.h>
/* The header has moved on to later forms of these, which the driver still has. */
#undef cuStreamUpdateCaptureDependencies
CUresult cuStreamUpdateCaptureDependencies(CUstream stream, CUgraphNode *nodes, size_t count, unsigned flags);
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **nodes, size_t *count);
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end);
#pragma GCC visibility pop

#include "tests/sim/sim.h"

#include <stdlib.h>

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr) */

static char contexts[MAX_DEVICES];
static _Thread_local struct { int depth, devices[8]; } stack;

__attribute__((constructor)) static void pose(void) {
    machine.poses_as_cuda = true;
}

#define ANYWHERE(name, parameters, call)                                                                               \
    CUresult name parameters {                                                                                         \
        return (CUresult)(call);                                                                                       \
    }
#define IN_CONTEXT(name, parameters, call) ANYWHERE(name, parameters, stack.depth ? (call) : hipErrorInvalidContext)

static hipError_t push(CUcontext context) {
    stack.devices[stack.depth++] = current_device;
    return hipSetDevice((int)((char *)context - contexts));
}

static hipError_t get_attribute(int *value, CUdevice_attribute attribute, int device) {
    int capability = (int)strtol(machine.targets[device] + sizeof "sm", NULL, 10);
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? capability / 10
             : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? capability % 10
             : attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT     ? machine.units
             : attribute == CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK    ? machine.threads
                                                                         : -1;
    return *value < 0 ? hipErrorInvalidValue : hipSuccess;
}

static hipError_t describe(unsigned count, const CUpointer_attribute *wanted, void **answers, CUdeviceptr pointer) {
    struct region region;
    bool known = memory_find((void *)pointer, &region);
    for (unsigned i = 0; i < count; i++) {
        int *answer = answers[i];
        if (wanted[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *answer = !known                                              ? 0
                      : region.kind <= IMPORTED || region.kind == MANAGED ? CU_MEMORYTYPE_DEVICE
                                                                          : CU_MEMORYTYPE_HOST;
        else if (wanted[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
            *answer = known && region.kind == MANAGED;
        else if (wanted[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *answer = known ? region.device : CU_DEVICE_INVALID;
        else
            return hipErrorInvalidValue;
    }
    return hipSuccess;
}

_Static_assert(sizeof(CUmemAccessDesc) == sizeof(hipMemAccessDesc) &&
                   offsetof(CUmemAccessDesc, location.id) == offsetof(hipMemAccessDesc, location.id) &&
                   offsetof(CUmemAccessDesc, flags) == offsetof(hipMemAccessDesc, flags) &&
                   (int)CU_MEM_LOCATION_TYPE_DEVICE == hipMemLocationTypeDevice &&
                   (int)CU_MEM_ACCESS_FLAGS_PROT_READWRITE == hipMemAccessFlagsProtReadWrite &&
                   (int)CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR == hipMemHandleTypePosixFileDescriptor,
               "the VMM functions pass these on as they are");
typedef hipMemGenericAllocationHandle_t allocation;

/* clang-format off */
ANYWHERE(cuInit, (unsigned flags), hipGetDeviceCount(&(int){0}))
ANYWHERE(cuDriverGetVersion, (int *version), (*version = CUDA_VERSION, 0))
ANYWHERE(cuGetErrorName, (CUresult error, const char **name), (*name = hipGetErrorName((hipError_t)error), 0))
ANYWHERE(cuDeviceGetCount, (int *count), hipGetDeviceCount(count))
ANYWHERE(cuDeviceGetAttribute, (int *value, CUdevice_attribute which, CUdevice device), get_attribute(value, which, device))
ANYWHERE(cuDeviceGetPCIBusId, (char *id, int size, CUdevice device), hipDeviceGetPCIBusId(id, size, device))
ANYWHERE(cuDeviceGetUuid, (CUuuid *uuid, CUdevice device), hipDeviceGetUuid((hipUUID *)uuid, device))
ANYWHERE(cuDeviceCanAccessPeer, (int *possible, CUdevice a, CUdevice b), hipDeviceCanAccessPeer(possible, a, b))
ANYWHERE(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device), (*context = (CUcontext)&contexts[device], 0))
ANYWHERE(cuCtxGetDevice, (CUdevice *device), hipGetDevice(device))
ANYWHERE(cuCtxPushCurrent, (CUcontext context), push(context))
ANYWHERE(cuPointerGetAttributes, (unsigned count, CUpointer_attribute *wanted, void **answers, CUdeviceptr pointer),
         describe(count, wanted, answers, pointer))
ANYWHERE(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *mode),
         hipThreadExchangeStreamCaptureMode((hipStreamCaptureMode *)mode))
ANYWHERE(cuStreamGetCaptureInfo_v2, (CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                     const CUgraphNode **nodes, size_t *count),
         hipStreamGetCaptureInfo_v2((hipStream_t)stream, (hipStreamCaptureStatus *)status, (unsigned long long *)id,
                                    (hipGraph_t *)graph, (const hipGraphNode_t **)nodes, count))
IN_CONTEXT(cuStreamUpdateCaptureDependencies, (CUstream stream, CUgraphNode *nodes, size_t count, unsigned flags),
           hipStreamUpdateCaptureDependencies((hipStream_t)stream, (hipGraphNode_t *)nodes, count, flags))
IN_CONTEXT(cuCtxPopCurrent, (CUcontext *context), hipSetDevice(stack.devices[--stack.depth]))
IN_CONTEXT(cuCtxSynchronize, (void), hipDeviceSynchronize())
IN_CONTEXT(cuCtxEnablePeerAccess, (CUcontext peer, unsigned flags),
           hipDeviceEnablePeerAccess((int)((char *)peer - contexts), flags))
IN_CONTEXT(cuMemAlloc, (CUdeviceptr *pointer, size_t size), hipMalloc((void **)pointer, size))
IN_CONTEXT(cuMemFree, (CUdeviceptr pointer), hipFree((void *)pointer))
IN_CONTEXT(cuMemGetAddressRange, (CUdeviceptr *base, size_t *size, CUdeviceptr pointer),
           hipMemGetAddressRange((void **)base, size, (void *)pointer))
IN_CONTEXT(cuMemHostRegister, (void *pointer, size_t size, unsigned flags), hipHostRegister(pointer, size, flags))
IN_CONTEXT(cuMemHostUnregister, (void *pointer), hipHostUnregister(pointer))
IN_CONTEXT(cuMemHostGetDevicePointer, (CUdeviceptr *address, void *pointer, unsigned flags),
           hipHostGetDevicePointer((void **)address, pointer, flags))
IN_CONTEXT(cuIpcGetMemHandle, (CUipcMemHandle *handle, CUdeviceptr pointer),
           hipIpcGetMemHandle((hipIpcMemHandle_t *)handle, (void *)pointer))
IN_CONTEXT(cuIpcOpenMemHandle, (CUdeviceptr *pointer, CUipcMemHandle handle, unsigned flags),
           hipIpcOpenMemHandle((void **)pointer, *(hipIpcMemHandle_t *)&handle, flags))
IN_CONTEXT(cuIpcCloseMemHandle, (CUdeviceptr pointer), hipIpcCloseMemHandle((void *)pointer))
ANYWHERE(cuMemCreate, (CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *how, unsigned long long flags),
         vmm_create((allocation *)handle, size, how->location.id, how->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR))
ANYWHERE(cuMemRetainAllocationHandle, (CUmemGenericAllocationHandle *handle, void *pointer),
         hipMemRetainAllocationHandle((allocation *)handle, pointer))
ANYWHERE(cuMemRelease, (CUmemGenericAllocationHandle handle), hipMemRelease((allocation)handle))
ANYWHERE(cuMemExportToShareableHandle, (void *fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags),
         hipMemExportToShareableHandle(fd, (allocation)handle, (hipMemAllocationHandleType)type, flags))
ANYWHERE(cuMemImportFromShareableHandle, (CUmemGenericAllocationHandle *handle, void *fd, CUmemAllocationHandleType type),
         hipMemImportFromShareableHandle((allocation *)handle, fd, (hipMemAllocationHandleType)type))
ANYWHERE(cuMemAddressReserve, (CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr wish, unsigned long long flags),
         hipMemAddressReserve((void **)start, size, alignment, (void *)wish, flags))
ANYWHERE(cuMemAddressFree, (CUdeviceptr start, size_t size), hipMemAddressFree((void *)start, size))
ANYWHERE(cuMemMap, (CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags),
         hipMemMap((void *)start, size, offset, (allocation)handle, flags))
ANYWHERE(cuMemUnmap, (CUdeviceptr start, size_t size), hipMemUnmap((void *)start, size))
ANYWHERE(cuMemSetAccess, (CUdeviceptr start, size_t size, const CUmemAccessDesc *access, size_t count),
         hipMemSetAccess((void *)start, size, (const hipMemAccessDesc *)access, count))
IN_CONTEXT(cuMemcpyHtoDAsync, (CUdeviceptr to, const void *from, size_t size, CUstream stream),
           hipMemcpyHtoDAsync((void *)to, (void *)from, size, (hipStream_t)stream))
IN_CONTEXT(cuMemcpyDtoHAsync, (void *to, CUdeviceptr from, size_t size, CUstream stream),
           hipMemcpyDtoHAsync(to, (void *)from, size, (hipStream_t)stream))
IN_CONTEXT(cuMemcpyDtoDAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream),
           hipMemcpyDtoDAsync((void *)to, (void *)from, size, (hipStream_t)stream))
IN_CONTEXT(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t size, CUstream stream),
           hipMemsetD8Async((void *)to, value, size, (hipStream_t)stream))
IN_CONTEXT(cuStreamCreate, (CUstream *stream, unsigned flags), hipStreamCreateWithFlags((hipStream_t *)stream, flags))
IN_CONTEXT(cuStreamDestroy, (CUstream stream), hipStreamDestroy((hipStream_t)stream))
IN_CONTEXT(cuStreamQuery, (CUstream stream), hipStreamQuery((hipStream_t)stream))
IN_CONTEXT(cuStreamSynchronize, (CUstream stream), hipStreamSynchronize((hipStream_t)stream))
IN_CONTEXT(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned flags),
           hipStreamWaitEvent((hipStream_t)stream, (hipEvent_t)event, flags))
IN_CONTEXT(cuEventCreate, (CUevent *event, unsigned flags), hipEventCreateWithFlags((hipEvent_t *)event, flags))
IN_CONTEXT(cuEventDestroy, (CUevent event), hipEventDestroy((hipEvent_t)event))
IN_CONTEXT(cuEventRecord, (CUevent event, CUstream stream), hipEventRecord((hipEvent_t)event, (hipStream_t)stream))
IN_CONTEXT(cuEventQuery, (CUevent event), hipEventQuery((hipEvent_t)event))
IN_CONTEXT(cuEventElapsedTime, (float *milliseconds, CUevent start, CUevent end),
           hipEventElapsedTime(milliseconds, (hipEvent_t)start, (hipEvent_t)end))
IN_CONTEXT(cuGraphAddEventWaitNode, (CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, CUevent event),
           hipGraphAddEventWaitNode((hipGraphNode_t *)node, (hipGraph_t)graph, (const hipGraphNode_t *)after, count, (hipEvent_t)event))
IN_CONTEXT(cuGraphAddEventRecordNode, (CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, CUevent event),
           hipGraphAddEventRecordNode((hipGraphNode_t *)node, (hipGraph_t)graph, (const hipGraphNode_t *)after, count, (hipEvent_t)event))
IN_CONTEXT(cuModuleLoadData, (CUmodule *module, const void *image), hipModuleLoadData((hipModule_t *)module, image))
IN_CONTEXT(cuModuleGetFunction, (CUfunction *function, CUmodule module, const char *name),
           hipModuleGetFunction((hipFunction_t *)function, (hipModule_t)module, name))
IN_CONTEXT(cuLaunchKernel, (CUfunction function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz,
                            unsigned shared, CUstream stream, void **arguments, void **extra),
           hipModuleLaunchKernel((hipFunction_t)function, x, y, z, tx, ty, tz, shared, (hipStream_t)stream, arguments, extra))
IN_CONTEXT(cuStreamBeginCapture, (CUstream stream, CUstreamCaptureMode mode),
           hipStreamBeginCapture((hipStream_t)stream, (hipStreamCaptureMode)mode))
IN_CONTEXT(cuStreamEndCapture, (CUstream stream, CUgraph *graph), hipStreamEndCapture((hipStream_t)stream, (hipGraph_t *)graph))
IN_CONTEXT(cuGraphInstantiateWithFlags, (CUgraphExec *instance, CUgraph graph, unsigned long long flags),
           hipGraphInstantiateWithFlags((hipGraphExec_t *)instance, (hipGraph_t)graph, flags))
IN_CONTEXT(cuGraphLaunch, (CUgraphExec instance, CUstream stream), hipGraphLaunch((hipGraphExec_t)instance, (hipStream_t)stream))
IN_CONTEXT(cuGraphExecDestroy, (CUgraphExec instance), hipGraphExecDestroy((hipGraphExec_t)instance))
IN_CONTEXT(cuGraphDestroy, (CUgraph graph), hipGraphDestroy((hipGraph_t)graph))
ANYWHERE(cuUserObjectCreate, (CUuserObject *object, void *data, CUhostFn destroy, unsigned count, unsigned flags),
         count != 1 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
             ? hipErrorInvalidValue : user_object_create((struct hipUserObject **)object, data, destroy))
ANYWHERE(cuUserObjectRelease, (CUuserObject object, unsigned count), user_object_release((struct hipUserObject *)object))
ANYWHERE(cuGraphRetainUserObject, (CUgraph graph, CUuserObject object, unsigned count, unsigned flags),
         count != 1 || flags != CU_GRAPH_USER_OBJECT_MOVE
             ? hipErrorInvalidValue : graph_take_user_object((hipGraph_t)graph, (struct hipUserObject *)object))
/* clang-format on */

/* NOLINTEND(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr) */
