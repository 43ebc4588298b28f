#include "core/gpu/runtime/runtime.h"

#include "core/util/system.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

struct tutti_runtime tutti_runtime;

const char *tutti_runtime_bind(void *library, void *table, const char *const *names, size_t count) {
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, names[i]);
        if (!function)
            return dlerror();
        memcpy((char *)table + i * sizeof function, &function, sizeof function);
    }
    return NULL;
}

static const char *start(const struct tutti_vendor *vendor, void *library) {
#define NAME(member, hip, cuda, parameters) vendor->is_cuda ? #cuda : #hip,
    const char *const names[] = {TUTTI_GPU_CALLS(NAME)};
    const char *const user_object_names[] = {TUTTI_GPU_USER_OBJECT_CALLS(NAME)};
    memcpy(&tutti_runtime.names, names, sizeof names);
    memcpy((char *)&tutti_runtime.names + sizeof names, user_object_names, sizeof user_object_names);
    const char *problem = tutti_runtime_bind(
        library, (char *)&tutti_runtime + offsetof(struct tutti_runtime, count_devices), names, TUTTI_LENGTH(names));
    if (!problem)
        problem = vendor->start(library);
    if (!problem && tutti_runtime.has_user_objects)
        problem =
            tutti_runtime_bind(library, (char *)&tutti_runtime + offsetof(struct tutti_runtime, create_user_object),
                               user_object_names, TUTTI_LENGTH(user_object_names));
    if (problem)
        return problem;
    int count = 0;
    hipError_t error = tutti_runtime.count_devices(&count);
    if (error || count < 1)
        return error ? vendor->take_error(error) : "it finds no GPU";
    tutti_runtime.device_count = count < TUTTI_MAX_GPUS ? count : TUTTI_MAX_GPUS;
    tutti_runtime.library = library;
    tutti_runtime.fork_depth = tutti_fork_depth;
    tutti_runtime.vendor = vendor;
    return NULL;
}

static bool try_vendor(const struct tutti_vendor *vendor, bool loads, char *reason) {
    void *library = NULL;
    /* Absolute paths are tried only when loading, since the loader would read the disk for them. */
    for (const char *const *name = vendor->libraries; *name && !library && (loads || **name != '/'); name++)
        library = dlopen(*name, RTLD_NOW | (loads ? 0 : RTLD_NOLOAD));
    const char *problem = library ? start(vendor, library) : dlerror();
    if (library ? problem != NULL : loads)
        tutti_append(reason, TUTTI_MESSAGE_BYTES, "%s%s: %s", *reason ? "; " : "", vendor->name, problem);
    return library && !problem;
}

static void search(enum tutti_gpu_choice choice, enum tutti_gpu_loading loading, char *reason) {
    enum { VENDORS = 2 };
    const struct tutti_vendor *const vendors[VENDORS] = {choice == TUTTI_GPU_CUDA ? NULL : &tutti_hip,
                                                         choice == TUTTI_GPU_HIP ? NULL : &tutti_cuda};
    for (size_t i = 0; i < VENDORS; i++)
        if (vendors[i] && try_vendor(vendors[i], false, reason))
            return;
    if (*reason || loading == TUTTI_LOAD_NEVER)
        return;
    for (size_t i = 0; i < VENDORS; i++)
        if (vendors[i] && (loading == TUTTI_LOAD_ALWAYS || access(vendors[i]->driver_file, F_OK) == 0) &&
            try_vendor(vendors[i], true, reason))
            return;
}

bool tutti_runtime_open(enum tutti_gpu_choice choice, enum tutti_gpu_loading loading,
                        char reason[TUTTI_MESSAGE_BYTES]) {
    *reason = '\0';
    tutti_lock(TUTTI_LOCK_ENVIRONMENT); /* a runtime reads the environment as it starts */
    const char *obstacle = choice == TUTTI_GPU_NONE ? "TUTTI_GPU is none"
                           : !getauxval(AT_BASE)    ? "the program is fully static"
                           : tutti_runtime.vendor && tutti_runtime.fork_depth != tutti_fork_depth
                               ? "the runtime was started before a fork, and is the parent's"
                               : NULL;
    if (!obstacle && !tutti_runtime.vendor)
        search(choice, loading, reason);
    bool found = !obstacle && tutti_runtime.vendor;
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    if (!found && !*reason)
        snprintf(reason, TUTTI_MESSAGE_BYTES, "%s",
                 obstacle ? obstacle : "the program has not loaded HIP, and no GPU driver is there");
    return found;
}

ncclResult_t tutti_runtime_choose(enum tutti_gpu_choice choice, bool *has_gpu) {
    char reason[TUTTI_MESSAGE_BYTES];
    bool insists = choice >= TUTTI_GPU_HIP;
    *has_gpu = tutti_runtime_open(choice, insists ? TUTTI_LOAD_ALWAYS : TUTTI_LOAD_IF_DRIVER, reason);
    if (!*has_gpu && insists)
        return TUTTI_FAIL(ncclUnhandledCudaError, "TUTTI_GPU asks for a GPU, but there is none: %s", reason);
    if (!*has_gpu)
        tutti_log(NCCL_LOG_INFO, "no GPU is used: %s", reason);
    return ncclSuccess;
}

static _Thread_local struct tutti_refusal last_refusal;

bool tutti_runtime_worked(hipError_t error, const char *what) {
    if (!error)
        return true;
    snprintf(last_refusal.text, sizeof last_refusal.text, "%s failed with %s", what,
             tutti_runtime.vendor->take_error(error));
    tutti_log(NCCL_LOG_INFO, "%s", last_refusal.text);
    return false;
}

struct tutti_refusal tutti_runtime_refusal(void) {
    return last_refusal;
}
