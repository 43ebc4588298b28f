/* Memory that ranks on one host read in place. */
#include "core/transport/memory.h"
#include "core/api/export.h"
#include "core/device/device.h"
#include "core/util/settings.h"
#include "core/util/system.h"

#include <tutti.h>

/* TUTTI_GPU is read once in each process, since loading the settings opens files. */
static ncclResult_t find_gpu(bool *has_gpu) {
    static int known_choice = -1; /* these two under TUTTI_LOCK_MEMORY */
    static unsigned known_at_fork_depth;
    tutti_lock(TUTTI_LOCK_MEMORY);
    int choice = known_at_fork_depth == tutti_fork_depth ? known_choice : -1;
    tutti_unlock(TUTTI_LOCK_MEMORY);
    if (choice < 0) {
        struct tutti_settings settings;
        ncclResult_t result = tutti_settings_load(&settings);
        if (result)
            return result;
        tutti_lock(TUTTI_LOCK_MEMORY);
        known_choice = choice = settings.gpu;
        known_at_fork_depth = tutti_fork_depth;
        tutti_unlock(TUTTI_LOCK_MEMORY);
        tutti_settings_free(&settings);
    }
    return tutti_runtime_choose((enum tutti_gpu_choice)choice, has_gpu);
}

static ncclResult_t allocate_on_gpu(void **ptr, size_t size) {
    struct tutti_device_guard guard;
    int device = 0;
    ncclResult_t result = tutti_runtime_check(tutti_runtime.vendor->get_device(&device), "hipGetDevice");
    if (!result && !(result = tutti_device_enter(device, &guard))) {
        result = TUTTI_GPU_CALL(allocate, ptr, size);
        tutti_device_leave(&guard);
    }
    return result;
}

static ncclResult_t allocate(const char *function, void **ptr, size_t size, bool prefers_gpu) {
    bool has_gpu = false;
    ncclResult_t result = tutti_check_pointer(ptr, function, "ptr");
    if (result)
        return result;
    *ptr = NULL;
    if (size && prefers_gpu)
        result = find_gpu(&has_gpu);
    if (!size || result)
        return result;
    return has_gpu ? allocate_on_gpu(ptr, size) : tutti_memory_allocate(size, ptr);
}

ncclResult_t tuttiMemAllocHost(void **ptr, size_t size) {
    return allocate("tuttiMemAllocHost", ptr, size, false);
}

ncclResult_t pncclMemAlloc(void **ptr, size_t size) {
    return allocate("ncclMemAlloc", ptr, size, true);
}
TUTTI_EXPORT(ncclMemAlloc);

/* Programs also pass it what came from hipMalloc. No setting has a say: GPU memory is of a runtime that is loaded. */
ncclResult_t pncclMemFree(void *ptr) {
    struct tutti_device_guard guard;
    char reason[TUTTI_MESSAGE_BYTES];
    if (!ptr || tutti_memory_free(ptr))
        return ncclSuccess;
    bool has_gpu = tutti_runtime_open(TUTTI_GPU_AUTO, false, reason);
    struct tutti_pointer found = has_gpu ? tutti_runtime.vendor->describe_pointer(ptr) : (struct tutti_pointer){0};
    if (found.kind < TUTTI_MANAGED_MEMORY)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclMemFree: %p did not come from ncclMemAlloc, or is freed already",
                          ptr);
    ncclResult_t result = tutti_device_enter(found.device < 0 ? 0 : found.device, &guard);
    if (!result) {
        result = TUTTI_GPU_CALL(free, ptr);
        tutti_device_leave(&guard);
    }
    return result;
}
TUTTI_EXPORT(ncclMemFree);
