/* HIP's functions, declared by HIP 5's own header, and behaving like version SIM_VERSION. */
#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
hipError_t hipGetDevicePropertiesR0600(void *properties, int device);
int hsa_amd_portable_export_dmabuf(const void *pointer, size_t size, int *fd, uint64_t *offset);
struct hipUserObject;
hipError_t hipUserObjectCreate(struct hipUserObject **object, void *data, hipHostFn_t destroy, unsigned count,
                               unsigned flags);
hipError_t hipUserObjectRelease(struct hipUserObject *object, unsigned count);
hipError_t hipGraphRetainUserObject(hipGraph_t graph, struct hipUserObject *object, unsigned count, unsigned flags);
hipError_t hipExtModuleLaunchKernel(hipFunction_t function, uint32_t size, uint32_t size_y, uint32_t size_z,
                                    uint32_t threads, uint32_t threads_y, uint32_t threads_z, size_t shared,
                                    hipStream_t stream, void **arguments, void **extra, hipEvent_t start,
                                    hipEvent_t stop, uint32_t flags)
#if SIM_VERSION < 7
    __asm__("_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j")
#endif
        ;
#pragma GCC visibility pop

#include "kernels/hip/kernels.h"
#include "tests/sim/sim.h"

#include <elf.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#ifndef SIM_VERSION
#define SIM_VERSION 6
#endif

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

struct ihipModuleSymbol_t {
    int device, number;
};

struct ihipModule_t {
    int device;
    const char *image;
    size_t size;
    struct ihipModuleSymbol_t functions[TUTTI_GPU_KERNEL_COUNT];
};

static const struct {
    const char *name;
    size_t argument_bytes;
} kernels[] = {
#define KERNEL(number, name, arguments) {#name, sizeof(struct arguments)},
    TUTTI_GPU_KERNELS(KERNEL)};

static _Thread_local hipError_t last_error;

/* Before HIP 7, a call that works hides the last error. */
static hipError_t note(hipError_t result) {
    if (SIM_VERSION < 7 || (result && result != hipErrorNotReady))
        last_error = result;
    return result;
}

#define CALL(result) note(sim_begin_call(__func__, true) ? hipErrorUnknown : (result))
/* For what undoes something: a failure there could only leak. */
#define SURE_CALL(result) (sim_begin_call(__func__, false), note(result))
#define UNSAFE(result) (capture_check_unsafe_call() ? hipErrorStreamCaptureUnsupported : (result))
#define GIVE(place, value) (*(place) = (value), hipSuccess)
#define ON(device, result) ((device) < 0 || (device) >= machine.count ? hipErrorInvalidDevice : (result))

bool has_old_captures(void) {
    return SIM_VERSION < 7 && !machine.poses_as_cuda;
}

hipError_t hipGetLastError(void) {
    hipError_t result = last_error;
    last_error = hipSuccess;
    return result;
}

const char *hipGetErrorName(hipError_t error) {
    static _Thread_local char name[32];
    snprintf(name, sizeof name, "hipError%d", (int)error);
    return error == hipErrorUnknown ? "hipErrorUnknown" : error == hipErrorOutOfMemory ? "hipErrorOutOfMemory" : name;
}

/* ---- Devices ---- */

hipError_t hipRuntimeGetVersion(int *version) {
    return SURE_CALL(
        GIVE(version, SIM_VERSION * 10000000 + (SIM_VERSION == 5 ? 731921 : 32831 + minor_version() * 100000)));
}

hipError_t hipGetDeviceCount(int *count) {
    return SURE_CALL(machine.count ? GIVE(count, machine.count) : hipErrorNoDevice);
}

hipError_t hipGetDevice(int *device) {
    return SURE_CALL(GIVE(device, current_device));
}

hipError_t hipSetDevice(int device) {
    return SURE_CALL(ON(device, GIVE(&current_device, device)));
}

static hipError_t name_target(char *properties, size_t size, size_t offset, int device) {
    memset(properties, 0, size);
    sprintf(properties + offset, "%s:sramecc+:xnack-", machine.targets[device]);
    return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
    return CALL(ON(
        device, name_target((char *)properties, sizeof *properties, offsetof(hipDeviceProp_t, gcnArchName), device)));
}

#if SIM_VERSION >= 6
hipError_t hipGetDevicePropertiesR0600(void *properties, int device) {
    return CALL(ON(device, name_target(properties, 1472, 1160, device)));
}
#endif

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
    return CALL(ON(device, attribute == hipDeviceAttributeMultiprocessorCount  ? GIVE(value, machine.units)
                           : attribute == hipDeviceAttributeMaxThreadsPerBlock ? GIVE(value, machine.threads)
                                                                               : hipErrorInvalidValue));
}

hipError_t hipDeviceGetPCIBusId(char *id, int size, int device) {
    int bus = machine.is_partitioned ? 0 : machine.first + device;
    return CALL(ON(device, (snprintf(id, (size_t)size, "0000:C%d:00.0", bus), hipSuccess)));
}

hipError_t hipDeviceGetUuid(hipUUID *uuid, int device) {
    return CALL(ON(device, GIVE(uuid, (hipUUID){{(char)(machine.first + device)}})));
}

hipError_t hipDeviceCanAccessPeer(int *possible, int device, int peer) {
    return CALL(ON(device, ON(peer, GIVE(possible, machine.link != NO_LINK && device != peer))));
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
    return CALL(memory_enable_peer(peer));
}

hipError_t hipExtGetLinkTypeAndHopCount(int device, int peer, uint32_t *type, uint32_t *hops) {
    *hops = 1;
    return CALL(ON(device, ON(peer, GIVE(type, machine.link == XGMI ? 4 : 2))));
}

/* ---- Memory ---- */

hipError_t hipMalloc(void **pointer, size_t size) {
    return CALL(UNSAFE(memory_allocate(DEVICE_MEMORY, size, pointer)));
}

hipError_t hipExtMallocWithFlags(void **pointer, size_t size, unsigned flags) {
    bool known = flags == hipDeviceMallocFinegrained || (SIM_VERSION >= 6 && flags == 3);
    return CALL(known ? UNSAFE(memory_allocate(DEVICE_MEMORY, size, pointer)) : hipErrorInvalidValue);
}

hipError_t hipHostMalloc(void **pointer, size_t size, unsigned flags) {
    return CALL(UNSAFE(memory_allocate(HOST_ALLOCATED, size, pointer)));
}

hipError_t hipMallocManaged(void **pointer, size_t size, unsigned flags) {
    return CALL(UNSAFE(memory_allocate(MANAGED, size, pointer)));
}

hipError_t hipFree(void *pointer) {
    return SURE_CALL(UNSAFE(memory_release(pointer, 1 << DEVICE_MEMORY | 1 << MANAGED | 1 << HOST_ALLOCATED)));
}

hipError_t hipHostRegister(void *pointer, size_t size, unsigned flags) {
    return CALL(UNSAFE(memory_register(pointer, size, SIM_VERSION == 7)));
}

hipError_t hipHostUnregister(void *pointer) {
    return SURE_CALL(UNSAFE(memory_release(pointer, 1 << REGISTERED)));
}

hipError_t hipHostGetDevicePointer(void **address, void *pointer, unsigned flags) {
    struct region region;
    return CALL(memory_find(pointer, &region) && region.kind >= REGISTERED
                    ? GIVE(address, (char *)pointer + (region.address - region.start))
                    : hipErrorInvalidValue);
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *base, size_t *size, hipDeviceptr_t pointer) {
    struct region region = {0};
    bool known = memory_find(pointer, &region);
    *size = region.size;
    return CALL(known ? GIVE(base, (char *)pointer - ((uintptr_t)pointer - region.start)) : hipErrorNotFound);
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *pointer) {
    struct region region;
    *attributes = (hipPointerAttribute_t){.device = -2};
    if (!memory_find(pointer, &region))
        return SURE_CALL(SIM_VERSION == 5 ? hipErrorInvalidValue : hipSuccess);
    int type = region.kind <= IMPORTED ? hipMemoryTypeDevice : hipMemoryTypeHost;
    attributes->memoryType = SIM_VERSION == 5 ? type : region.kind == MANAGED ? 3 : type + 1;
    attributes->device = region.device;
    attributes->isManaged = region.kind == MANAGED;
    return SURE_CALL(hipSuccess);
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *handle, void *pointer) {
    return CALL(memory_export(pointer, handle));
}

hipError_t hipIpcOpenMemHandle(void **pointer, hipIpcMemHandle_t handle, unsigned flags) {
    return CALL(flags == (SIM_VERSION >= 6) ? UNSAFE(memory_import(&handle, pointer)) : hipErrorInvalidValue);
}

hipError_t hipIpcCloseMemHandle(void *pointer) {
    return SURE_CALL(UNSAFE(memory_release(pointer, 1 << IMPORTED)));
}

int hsa_amd_portable_export_dmabuf(const void *pointer, size_t size, int *fd, uint64_t *offset) {
    *offset = 0;
    *fd = SIM_VERSION >= 6 && sim_bus_address(pointer) ? memfd_create("sim-dma-buf", MFD_CLOEXEC) : -1;
    return *fd < 0;
}

/* ---- Work on streams ---- */

static void *on_bus(const void *pointer) {
    return sim_bus_address(pointer) ?: (void *)pointer;
}

static void copy(const struct work *work) {
    memmove(on_bus(work->to), work->payload_size ? work->payload : on_bus(work->from), work->size);
}

static void fill(const struct work *work) {
    memset(on_bus(work->to), work->value, work->size);
}

/* Ordinary host memory is read at once. */
static hipError_t add_copy(void *to, const void *from, size_t size, hipStream_t stream) {
    struct region region;
    size_t taken = memory_find(from, &region) ? 0 : size;
    return stream_add(stream, (struct work){copy, .to = to, .from = from, .size = size, .payload_size = taken}, from);
}

hipError_t hipMemcpyAsync(void *to, const void *from, size_t size, hipMemcpyKind kind, hipStream_t stream) {
    return CALL(add_copy(to, from, size, stream));
}

hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, void *from, size_t size, hipStream_t stream) {
    return CALL(add_copy(to, from, size, stream));
}

hipError_t hipMemcpyDtoHAsync(void *to, hipDeviceptr_t from, size_t size, hipStream_t stream) {
    return CALL(add_copy(to, from, size, stream));
}

hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t size, hipStream_t stream) {
    return CALL(add_copy(to, from, size, stream));
}

hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char value, size_t size, hipStream_t stream) {
    return CALL(stream_add(stream, (struct work){fill, .to = to, .size = size, .value = value}, NULL));
}

/* The code is not run, but it must be the device's. */
static hipError_t load(hipModule_t *module, const void *image) {
    static const struct {
        const char *target;
        unsigned number;
    } machines[] = {{"gfx906", 0x2f},  {"gfx908", 0x30},  {"gfx90a", 0x3f},  {"gfx942", 0x4c},  {"gfx950", 0x4f},
                    {"gfx1030", 0x36}, {"gfx1100", 0x41}, {"gfx1101", 0x46}, {"gfx1102", 0x47}, {"gfx1150", 0x43},
                    {"gfx1151", 0x4a}, {"gfx1200", 0x48}, {"gfx1201", 0x4e}};
    static struct ihipModule_t modules[MAX_DEVICES];
    const Elf64_Ehdr *header = image;
    bool fits = machine.poses_as_cuda && memcmp(image, "\x50\xed\x55\xba", 4) == 0;
    for (size_t i = 0; i < sizeof machines / sizeof *machines; i++)
        fits |= memcmp(image, ELFMAG, SELFMAG) == 0 && header->e_machine == EM_AMDGPU &&
                (header->e_flags & 0xff) == machines[i].number &&
                !strcmp(machine.targets[current_device], machines[i].target);
    modules[current_device] =
        (struct ihipModule_t){current_device, image, .size = machine.poses_as_cuda ? 0 : header->e_shoff};
    return fits ? GIVE(module, &modules[current_device]) : hipErrorNoBinaryForGpu;
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    return CALL(UNSAFE(load(module, image)));
}

static hipError_t find_function(hipFunction_t *function, hipModule_t module, const char *name) {
    if (module->size && !memmem(module->image, module->size, name, strlen(name) + 1))
        return hipErrorNotFound;
    for (int number = 0; number < TUTTI_GPU_KERNEL_COUNT; number++) {
        if (strcmp(kernels[number].name, name) != 0)
            continue;
        module->functions[number] = (struct ihipModuleSymbol_t){module->device, number};
        return GIVE(function, &module->functions[number]);
    }
    return hipErrorNotFound;
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    return CALL(find_function(function, module, name));
}

/* Before HIP 7, a stream's device need not be current. */
static hipError_t launch(hipFunction_t function, unsigned blocks, unsigned threads, hipStream_t stream,
                         void **arguments) {
    const struct work work = {run_kernel,
                              function->device,
                              .value = function->number,
                              .blocks = blocks,
                              .threads = threads,
                              .sets_up = function->number == TUTTI_GPU_SET_UP,
                              .payload_size = kernels[function->number].argument_bytes};
    if ((SIM_VERSION >= 7 || machine.poses_as_cuda) && work.device != current_device)
        return hipErrorInvalidHandle;
    return !blocks || (int)threads > machine.threads ? hipErrorInvalidConfiguration
                                                     : stream_add(stream, work, *arguments);
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                                 unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                                 hipStream_t stream, void **arguments, void **extra) {
    return CALL(launch(function, blocks, threads, stream, arguments));
}

/* Its sizes count threads, and not blocks. */
hipError_t hipExtModuleLaunchKernel(hipFunction_t function, uint32_t size, uint32_t size_y, uint32_t size_z,
                                    uint32_t threads, uint32_t threads_y, uint32_t threads_z, size_t shared,
                                    hipStream_t stream, void **arguments, void **extra, hipEvent_t start,
                                    hipEvent_t stop, uint32_t flags) {
    return CALL(size % threads || start || !stop
                    ? hipErrorInvalidValue
                    : launch(function, size / threads, threads, stream, arguments) ?: event_bind(stop, stream));
}

/* ---- Streams, events and graphs ---- */

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
    return CALL(stream_create(stream, flags != hipStreamNonBlocking));
}

hipError_t hipStreamDestroy(hipStream_t stream) {
    return SURE_CALL(stream_destroy(stream));
}

hipError_t hipStreamQuery(hipStream_t stream) {
    return CALL(UNSAFE(stream_await(stream, false)));
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
    return SURE_CALL(UNSAFE(stream_await(stream, true)));
}

static hipError_t synchronize(void) {
    pthread_mutex_lock(&sim_lock);
    machine.counts.device_waits++;
    pthread_mutex_unlock(&sim_lock);
    device_await(current_device);
    return hipSuccess;
}

hipError_t hipDeviceSynchronize(void) {
    return CALL(UNSAFE(synchronize()));
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    return CALL(event_follow(stream, event));
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
    return CALL(event_create(event));
}

hipError_t hipEventDestroy(hipEvent_t event) {
    return SURE_CALL(event_destroy(event));
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    return CALL(event_record(event, stream));
}

hipError_t hipEventQuery(hipEvent_t event) {
    return SURE_CALL(UNSAFE(event_query(event)));
}

hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t end) {
    return CALL(event_time_between(milliseconds, start, end));
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
    hipStreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    return SURE_CALL(GIVE(mode, previous));
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *id,
                                      hipGraph_t *graph, const hipGraphNode_t **nodes, size_t *count) {
    return CALL(capture_find(stream, status, id, graph, nodes, count));
}

hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t *nodes, size_t count, unsigned flags) {
    return CALL(capture_follow(stream, nodes, count, flags == hipStreamSetCaptureDependencies));
}

hipError_t hipGraphAddEventWaitNode(hipGraphNode_t *node, hipGraph_t graph, const hipGraphNode_t *after, size_t count,
                                    hipEvent_t event) {
    return CALL(graph_add_event(node, graph, after, count, event, false));
}

hipError_t hipGraphAddEventRecordNode(hipGraphNode_t *node, hipGraph_t graph, const hipGraphNode_t *after, size_t count,
                                      hipEvent_t event) {
    return CALL(graph_add_event(node, graph, after, count, event, true));
}

/* Every capture is global. */
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    return CALL(capture_begin(stream));
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    return CALL(capture_end(stream, graph));
}

/* An instance is the graph itself, which must outlive it. */
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *instance, hipGraph_t graph, unsigned long long flags) {
    return CALL(GIVE(instance, (hipGraphExec_t)graph));
}

hipError_t hipGraphLaunch(hipGraphExec_t instance, hipStream_t stream) {
    return CALL(graph_launch((hipGraph_t)instance, stream));
}

hipError_t hipGraphExecDestroy(hipGraphExec_t instance) {
    return SURE_CALL(hipSuccess);
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
    return SURE_CALL((graph_destroy(graph), hipSuccess));
}

/* Only one reference is imitated, which is moved to a graph. */
hipError_t hipUserObjectCreate(struct hipUserObject **object, void *data, hipHostFn_t destroy, unsigned count,
                               unsigned flags) {
    return CALL(count != 1 || flags != 1 ? hipErrorInvalidValue : user_object_create(object, data, destroy));
}

hipError_t hipUserObjectRelease(struct hipUserObject *object, unsigned count) {
    return SURE_CALL(count != 1 ? hipErrorInvalidValue : user_object_release(object));
}

hipError_t hipGraphRetainUserObject(hipGraph_t graph, struct hipUserObject *object, unsigned count, unsigned flags) {
    return CALL(count != 1 || flags != 1 ? hipErrorInvalidValue : graph_take_user_object(graph, object));
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
