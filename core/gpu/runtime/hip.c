/* The binding to HIP, and what differs between its versions. */
#include "core/gpu/runtime/runtime.h"

#include <stdio.h>
#include <string.h>

enum { VERSION_UNIT = 10000000 };
/* In ROCm 6.0 and 6.1, a user object ends with its graph, although an instance still runs the graph's kernels. */
enum { FIRST_WITH_USER_OBJECTS = 60200000 };

static struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are declarations */
#define DECLARE(result, name, parameters) result(*name) parameters;
    TUTTI_HIP_CALLS(DECLARE)
} hip;

static tutti_hip_launch_with_events *launch_with_events;

static bool is_hip5(void) {
    return tutti_runtime.version == 5;
}

static const char *take_error(hipError_t error) {
    hip.hipGetLastError();
    return hip.hipGetErrorName(error);
}

static const char *start(void *library) {
#define NAME(result, name, parameters) #name,
    static const char *const names[] = {TUTTI_HIP_CALLS(NAME)};
    static const char *const newer_properties = "hipGetDevicePropertiesR0600";
    static const char *const launches[] = {
        "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j",
        "hipExtModuleLaunchKernel"};
    int version = 0;
    const char *problem = tutti_runtime_bind(library, &hip, names, TUTTI_LENGTH(names));
    hipError_t error = problem ? 0 : hip.hipRuntimeGetVersion(&version);
    if (problem || error)
        return problem ? problem : take_error(error);
    tutti_runtime.version = version / VERSION_UNIT;
    if (tutti_runtime.version < 5 || tutti_runtime.version > 7)
        return "its version is not 5, 6 or 7";
    tutti_runtime.has_user_objects = version >= FIRST_WITH_USER_OBJECTS;
    tutti_runtime.import_flags = is_hip5() ? TUTTI_HIP5_IMPORT_FLAGS : TUTTI_HIP6_IMPORT_FLAGS;
    problem = tutti_runtime_bind(library, &launch_with_events, &launches[tutti_runtime.version >= 7], 1);
    return problem || is_hip5() ? problem
                                : tutti_runtime_bind(library, &hip.hipGetDeviceProperties, &newer_properties, 1);
}

static hipError_t get_device(int *device) {
    return hip.hipGetDevice(device);
}

/* *previous is -1 if nothing changed. */
static hipError_t enter(int device, int *previous) {
    hipError_t error = hip.hipGetDevice(previous);
    if (!error && *previous == device)
        *previous = -1;
    else if (!error)
        error = hip.hipSetDevice(device);
    return error;
}

static void leave(int previous) {
    if (previous >= 0)
        tutti_runtime_worked(hip.hipSetDevice(previous), "hipSetDevice");
}

/* The name may go on with features, as in gfx942:sramecc+:xnack-. The kernels run with any. */
static hipError_t get_target(int device, char *target, size_t size) {
    _Alignas(max_align_t) char properties[TUTTI_HIP_PROPERTIES_BYTES] = "";
    hipError_t error = hip.hipGetDeviceProperties((hipDeviceProp_t *)properties, device);
    const char *name = properties + (is_hip5() ? TUTTI_HIP5_TARGET_OFFSET : TUTTI_HIP6_TARGET_OFFSET);
    snprintf(target, size, "%.*s", (int)strcspn(name, ":"), name);
    return error;
}

/* HIP 5 returns an error for memory that it does not know. */
static struct tutti_pointer describe_pointer(const void *pointer) {
    hipPointerAttribute_t found = {0};
    hipError_t error = hip.hipPointerGetAttributes(&found, pointer);
    if (error)
        take_error(error);
    if (error || (!is_hip5() && found.type == TUTTI_HIP6_UNKNOWN_MEMORY))
        return (struct tutti_pointer){TUTTI_PLAIN_MEMORY, -1};
    bool on_device = found.type == (is_hip5() ? TUTTI_HIP5_DEVICE_MEMORY : TUTTI_HIP6_DEVICE_MEMORY);
    return (struct tutti_pointer){found.is_managed ? TUTTI_MANAGED_MEMORY
                                  : on_device      ? TUTTI_DEVICE_MEMORY
                                                   : TUTTI_PINNED_MEMORY,
                                  found.device};
}

static hipError_t allocate_coherent(void **memory, size_t size) {
    return hip.hipExtMallocWithFlags(memory, size, is_hip5() ? TUTTI_HIP_FINE_GRAINED : TUTTI_HIP_UNCACHED);
}

static hipError_t enable_peer(int device) {
    return hip.hipDeviceEnablePeerAccess(device, 0);
}

/* The function is the HSA runtime's, which HIP has loaded. Old ones lack it. */
static bool export_dma_buf(void *memory, size_t size, int *fd, uint64_t *offset) {
    static const char *const name = "hsa_amd_portable_export_dmabuf";
    int (*export)(const void *, size_t, int *, uint64_t *);
    return !tutti_runtime_bind(tutti_runtime.library, &export, &name, 1) && !export(memory, size, fd, offset);
}

static bool has_direct_link(int device, int other) {
    uint32_t type = 0, hops = 0;
    return tutti_runtime_worked(hip.hipExtGetLinkTypeAndHopCount(device, other, &type, &hops),
                                "hipExtGetLinkTypeAndHopCount") &&
           type == TUTTI_HIP_LINK_XGMI;
}

/* hipEventRecord would add a packet with a cache flush, and leave the event with a pointer to the stream. */
static hipError_t launch_with_event(const struct tutti_dispatch *dispatch, hipEvent_t event, const char **call) {
    *call = "hipExtModuleLaunchKernel";
    return launch_with_events(dispatch->function, dispatch->blocks * dispatch->threads, 1, 1, dispatch->threads, 1, 1,
                              0, dispatch->stream, (void *[]){dispatch->arguments}, NULL, NULL, event, 0);
}

const struct tutti_vendor tutti_hip = {
    .name = "HIP",
    .driver_file = "/dev/kfd",
    .libraries = (const char *const[]){"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so",
                                       "/opt/rocm/lib/libamdhip64.so", NULL},
    .max_threads = TUTTI_HIP_MAX_THREADS,
    .cu_count = TUTTI_HIP_CU_COUNT,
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
