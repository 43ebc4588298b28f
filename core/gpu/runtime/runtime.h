/* Loads the GPU runtime (HIP 5, 6 or 7, or the CUDA driver) with dlopen, and holds the table of its functions. A
 * process has one runtime, which is never closed. */
#ifndef TUTTI_GPU_RUNTIME_RUNTIME_H
#define TUTTI_GPU_RUNTIME_RUNTIME_H

#include "core/gpu/runtime/calls.h"
#include "core/util/log.h"
#include "core/util/settings.h"

enum { TUTTI_MAX_GPUS = 64 };

enum tutti_memory_kind { TUTTI_PLAIN_MEMORY, TUTTI_PINNED_MEMORY, TUTTI_MANAGED_MEMORY, TUTTI_DEVICE_MEMORY };

struct tutti_pointer {
    enum tutti_memory_kind kind;
    int device; /* of device memory */
};

struct tutti_dispatch {
    hipFunction_t function;
    uint32_t blocks, threads;
    hipStream_t stream;
    void *arguments; /* the kernel's one parameter */
};

/* This table holds what HIP and CUDA do differently. The functions that return hipError_t report nothing. */
struct tutti_vendor {
    const char *name;
    const char *driver_file;
    const char *const *libraries; /* ends in null */
    bool is_cuda;
    hipDeviceAttribute_t max_threads, cu_count;
    /* Finds the vendor's own functions, and starts the runtime. Returns null, or what is wrong. */
    const char *(*start)(void *library);
    /* Returns the error's name, and clears it so that the program's next check does not see it. */
    const char *(*take_error)(hipError_t error);
    hipError_t (*get_device)(int *device);
    hipError_t (*enter)(int device, int *previous);
    void (*leave)(int previous);
    hipError_t (*get_target)(int device, char *target, size_t size);
    struct tutti_pointer (*describe_pointer)(const void *pointer);
    /* These three are for the current device. The first gives memory in which a running kernel sees others' writes. */
    hipError_t (*allocate_coherent)(void **memory, size_t size);
    hipError_t (*enable_peer)(int device);
    bool (*export_dma_buf)(void *memory, size_t size, int *fd, uint64_t *offset);
    bool (*has_direct_link)(int device, int other);
    /* Launches a kernel outside a capture. The event then stands for the kernel's end, and is safe to use whatever
     * becomes of the stream. If this fails, *call names the function that failed. */
    hipError_t (*launch_with_event)(const struct tutti_dispatch *dispatch, hipEvent_t event, const char **call);
};
extern const struct tutti_vendor tutti_hip, tutti_cuda;

struct tutti_runtime {
    const struct tutti_vendor *vendor;
    void *library;
    int version; /* major */
    int device_count;
    unsigned import_flags;
    unsigned fork_depth;
    bool has_user_objects; /* and a graph's instances keep them. If not, their calls are null. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are declarations */
#define TUTTI_DECLARE_CALL(member, hip, cuda, parameters) hipError_t(*member) parameters;
    TUTTI_GPU_CALLS(TUTTI_DECLARE_CALL)
    TUTTI_GPU_USER_OBJECT_CALLS(TUTTI_DECLARE_CALL)
    struct {
#define TUTTI_DECLARE_NAME(member, hip, cuda, parameters) const char *member;
        TUTTI_GPU_CALLS(TUTTI_DECLARE_NAME)
        TUTTI_GPU_USER_OBJECT_CALLS(TUTTI_DECLARE_NAME)
    } names;
};

/* The table is fixed once tutti_runtime_open has succeeded. */
extern struct tutti_runtime tutti_runtime;

/* This says when Tutti loads a runtime that the program has not loaded itself. */
enum tutti_gpu_loading { TUTTI_LOAD_NEVER, TUTTI_LOAD_IF_DRIVER, TUTTI_LOAD_ALWAYS };

/* Opens the runtime, and prefers one that the program has loaded. Call it on the program's own thread. Returns false,
 * with the reason, if there is no GPU. */
bool tutti_runtime_open(enum tutti_gpu_choice choice, enum tutti_gpu_loading loading, char reason[TUTTI_MESSAGE_BYTES]);
/* Opens the runtime as TUTTI_GPU asks. It is an error if the setting names a vendor and there is no GPU. */
ncclResult_t tutti_runtime_choose(enum tutti_gpu_choice choice, bool *has_gpu);
/* Fills a table of function pointers with dlsym. Returns null, or the loader's message about a missing function. */
const char *tutti_runtime_bind(void *library, void *table, const char *const *names, size_t count);

static inline hipError_t tutti_runtime_launch(const struct tutti_dispatch *dispatch) {
    return tutti_runtime.launch(dispatch->function, dispatch->blocks, 1, 1, dispatch->threads, 1, 1, 0,
                                dispatch->stream, (void *[]){dispatch->arguments}, NULL);
}

/* Reports a failed call as ncclUnhandledCudaError. */
static inline ncclResult_t tutti_runtime_check(hipError_t error, const char *what) {
    return error
               ? TUTTI_FAIL(ncclUnhandledCudaError, "%s failed with %s", what, tutti_runtime.vendor->take_error(error))
               : ncclSuccess;
}

/* Returns true if the call worked. A failure is only logged, and kept for tutti_runtime_refusal. */
bool tutti_runtime_worked(hipError_t error, const char *what);
#define TUTTI_GPU_CALL(member, ...) tutti_runtime_check(tutti_runtime.member(__VA_ARGS__), tutti_runtime.names.member)
#define TUTTI_GPU_TRY(member, ...) tutti_runtime_worked(tutti_runtime.member(__VA_ARGS__), tutti_runtime.names.member)

/* A refusal says why something could not be done, and is empty if it could. The function returns this thread's last. */
struct tutti_refusal {
    char text[128];
};
struct tutti_refusal tutti_runtime_refusal(void);

#endif
