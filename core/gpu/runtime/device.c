#include "core/gpu/runtime/device.h"

#include "core/util/system.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static bool is_among(const char *target, const char *const *names) {
    while (*names && strcmp(*names, target) != 0)
        names++;
    return *names != NULL;
}

/* Returns 90 for sm_90, and 0 for AMD's targets. */
static long nvidia_generation(const char *target) {
    return strncmp(target, "sm_", 3) == 0 ? strtol(target + 3, NULL, 10) : 0;
}

static const struct tutti_gpu_image *find_image(const char *target) {
    const struct tutti_gpu_image *best = NULL;
    for (const struct tutti_gpu_image *image = tutti_gpu_images; image->target; image++) {
        long generation = nvidia_generation(image->target);
        if (strcmp(image->target, target) == 0)
            return image;
        if (generation <= nvidia_generation(target) && generation > (best ? nvidia_generation(best->target) : 0))
            best = image;
    }
    return best;
}

/* Hashes the bus id and the UUID, since partitions may share a bus id and some GPUs have no unique UUID. */
static ncclResult_t identify(int index, struct tutti_bus_id *bus_id, uint64_t *identity) {
    hipUUID uuid = {{0}};
    *bus_id = (struct tutti_bus_id){""};
    ncclResult_t result = TUTTI_GPU_CALL(get_bus_id, bus_id->text, sizeof bus_id->text - 1, index);
    for (char *letter = bus_id->text; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    if (!result)
        result = TUTTI_GPU_CALL(get_uuid, &uuid, index);
    *identity = tutti_hash(tutti_hash_text(0, bus_id->text), &uuid, sizeof uuid);
    return result;
}

ncclResult_t tutti_device_describe(int index, struct tutti_device *device) {
    const struct tutti_vendor *vendor = tutti_runtime.vendor;
    ncclResult_t result = index < 0 ? tutti_runtime_check(vendor->get_device(&index), "hipGetDevice") : ncclSuccess;
    *device = (struct tutti_device){.index = index};
    if (!result && index >= tutti_runtime.device_count)
        return TUTTI_FAIL(ncclInvalidArgument, "there is no GPU %d: this process sees %d", index,
                          tutti_runtime.device_count);
    if (!result)
        result = tutti_runtime_check(vendor->get_target(index, device->target, sizeof device->target),
                                     "hipGetDeviceProperties");
    if (!result)
        result = identify(index, &device->bus_id, &device->identity);
    if (!result)
        result = TUTTI_GPU_CALL(get_attribute, &device->cus, vendor->cu_count, index);
    if (!result)
        result = TUTTI_GPU_CALL(get_attribute, &device->max_threads, vendor->max_threads, index);
    device->fnuz =
        !vendor->is_cuda && !is_among(device->target, (const char *const[]){"gfx950", "gfx1200", "gfx1201", NULL});
    device->coherent_bus =
        vendor->is_cuda || is_among(device->target, (const char *const[]){"gfx90a", "gfx942", "gfx950", NULL});
    device->image = find_image(device->target);
    return result;
}

int tutti_device_find(uint64_t identity) {
    struct tutti_bus_id bus_id;
    uint64_t other;
    for (int index = 0; index < tutti_runtime.device_count; index++)
        if (!identify(index, &bus_id, &other) && other == identity)
            return index;
    return -1;
}

bool tutti_device_can_reach(const struct tutti_device *device, int other) {
    int possible = other == device->index;
    return possible || (TUTTI_GPU_TRY(can_access_peer, &possible, device->index, other) && possible);
}

ncclResult_t tutti_device_enter(int index, struct tutti_device_guard *guard) {
    guard->capture_mode = TUTTI_GPU_CAPTURE_RELAXED;
    ncclResult_t result = TUTTI_GPU_CALL(swap_capture_mode, &guard->capture_mode);
    if (result)
        return result;
    result = tutti_runtime_check(tutti_runtime.vendor->enter(index, &guard->previous), "hipSetDevice");
    if (result)
        TUTTI_GPU_TRY(swap_capture_mode, &guard->capture_mode);
    return result;
}

void tutti_device_leave(struct tutti_device_guard *guard) {
    tutti_runtime.vendor->leave(guard->previous);
    TUTTI_GPU_TRY(swap_capture_mode, &guard->capture_mode);
}

bool tutti_device_reach(const struct tutti_device *device, int other) {
    if (other == device->index)
        return true;
    if (!tutti_device_can_reach(device, other))
        return false;
    hipError_t error = tutti_runtime.vendor->enable_peer(other);
    if (error == TUTTI_GPU_PEER_ALREADY_ENABLED)
        tutti_runtime.vendor->take_error(error);
    return error == TUTTI_GPU_PEER_ALREADY_ENABLED || tutti_runtime_worked(error, "hipDeviceEnablePeerAccess");
}

static ncclResult_t refuse(const struct tutti_device *device) {
    char built[256] = "";
    for (const struct tutti_gpu_image *image = tutti_gpu_images; image->target; image++)
        tutti_append(built, sizeof built, "%s%s", *built ? ", " : "", image->target);
    return TUTTI_FAIL(ncclUnhandledCudaError,
                      "GPU %d is a %s, but this build of Tutti has kernels for: %s. See the build's option gpu_targets",
                      device->index, device->target, *built ? built : "none");
}

static ncclResult_t load(const struct tutti_device *device, hipModule_t *module, struct tutti_kernels *kernels) {
#define NAME(number, name, arguments) #name,
    static const char *const names[] = {TUTTI_GPU_KERNELS(NAME)};
    hipModule_t loaded = *module;
    ncclResult_t result = loaded ? ncclSuccess : TUTTI_GPU_CALL(load_module, &loaded, device->image->code);
    if (!result)
        *module = loaded;
    for (size_t i = 0; i < TUTTI_LENGTH(names) && !result; i++) {
        hipFunction_t function = kernels->functions[i];
        if (!function && !(result = TUTTI_GPU_CALL(get_function, &function, loaded, names[i])))
            kernels->functions[i] = function;
    }
    return result;
}

/* Loading can wait for running kernels, so it is done once. */
ncclResult_t tutti_device_load_kernels(const struct tutti_device *device, struct tutti_kernels *kernels) {
    static struct tutti_kernels loaded[TUTTI_MAX_GPUS];
    static hipModule_t modules[TUTTI_MAX_GPUS];
    if (!device->image)
        return refuse(device);
    tutti_lock(TUTTI_LOCK_KERNELS);
    ncclResult_t result = load(device, &modules[device->index], &loaded[device->index]);
    *kernels = loaded[device->index];
    tutti_unlock(TUTTI_LOCK_KERNELS);
    return result;
}
