/* The GPU back end's table, and the placement of calls: the buffers decide whether a call runs on the GPU. */
#include "core/gpu/backend.h"

#include "core/gpu/gpu.h"
#include "core/util/backoff.h"

struct buffer {
    const char *name;
    const void **pointer;
    struct tutti_pointer memory;
};

/* Makes a buffer usable by kernels: pinned memory needs its device address, and another GPU's needs peer access. */
static ncclResult_t reach(const struct tutti_gpu *gpu, const char *function, const struct buffer *buffer) {
    struct tutti_device_guard guard;
    bool is_pinned = buffer->memory.kind == TUTTI_PINNED_MEMORY;
    if (!is_pinned && (buffer->memory.kind != TUTTI_DEVICE_MEMORY || buffer->memory.device == gpu->device.index))
        return ncclSuccess;
    ncclResult_t result = tutti_device_enter(gpu->device.index, &guard);
    if (result)
        return result;
    if (is_pinned)
        result = TUTTI_GPU_CALL(locate_pinned, (void **)buffer->pointer, (void *)*buffer->pointer, 0);
    else if (!tutti_device_reach(&gpu->device, buffer->memory.device))
        result = TUTTI_FAIL(ncclInvalidArgument, "%s: %s is on GPU %d, which the communicator's GPU %d cannot reach",
                            function, buffer->name, buffer->memory.device, gpu->device.index);
    tutti_device_leave(&guard);
    return result;
}

static ncclResult_t place(struct tutti_backend *backend, const char *function, struct tutti_operation *operation) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    struct buffer buffers[] = {{"sendbuff", &operation->input, {0}},
                               {"recvbuff", (const void **)&operation->output, {0}},
                               {"acc", &operation->bias, {0}},
                               {"the op's scalar", &operation->scalar_at, {0}}};
    const struct buffer *plain = NULL, *known = NULL;
    for (struct buffer *buffer = buffers; buffer < buffers + TUTTI_LENGTH(buffers); buffer++) {
        if (!*buffer->pointer)
            continue;
        buffer->memory = tutti_runtime.vendor->describe_pointer(*buffer->pointer);
        if (buffer->memory.kind == TUTTI_PLAIN_MEMORY)
            plain = plain ? plain : buffer;
        else if (buffer->pointer != &operation->scalar_at || buffer->memory.kind == TUTTI_DEVICE_MEMORY)
            known = known ? known : buffer;
    }
    if (plain && known)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: %s is memory that the GPU knows, but %s is ordinary host memory",
                          function, known->name, plain->name);
    if (plain && operation->stream)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: %s is ordinary host memory, so the stream must be null", function,
                          plain->name);
    /* An all-to-all-v may have no buffer at all on one rank. It then runs where the last call ran. */
    operation->on_gpu = known || operation->stream || (!plain && gpu->last_call_on_gpu);
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < TUTTI_LENGTH(buffers) && operation->on_gpu && !result; i++)
        result = reach(gpu, function, &buffers[i]);
    if (!result)
        gpu->last_call_on_gpu = operation->on_gpu;
    if (operation->on_gpu) {
        operation->backend = backend;
        operation->fnuz =
            gpu->device.fnuz && tutti_reduces(operation->call.collective) && operation->call.type >= ncclFloat8e4m3;
    }
    return result;
}

/* A kernel that fails sets `stop`, and the proxy then reads the cause. */
static void collect_failure(struct tutti_backend *backend) {
    const struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    struct tutti_backoff backoff = {0};
    while (gpu->started && tutti_gpu_poll(&gpu->kernel.status->stop) && !tutti_health_result(gpu->health))
        tutti_backoff_wait(&backoff, true);
}

static bool has_unfinished_work(const struct tutti_backend *backend) {
    const struct tutti_gpu *gpu = (const struct tutti_gpu *)backend;
    return gpu->started &&
           (tutti_gpu_has_launches(gpu) || tutti_gpu_is_replaying(gpu) || tutti_gpu_poll(&gpu->kernel.status->gave_up));
}

static void drain(struct tutti_backend *backend) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    struct tutti_backoff backoff = {0};
    if (!gpu->started)
        return;
    while (!tutti_health_result(gpu->health) && (tutti_gpu_has_launches(gpu) || tutti_gpu_is_replaying(gpu)))
        tutti_backoff_wait(&backoff, true);
    collect_failure(backend);
    tutti_proxy_drain(gpu, TUTTI_NEVER);
}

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

static ncclResult_t allocate_buffer(size_t size, void **start) {
    struct tutti_device_guard guard;
    bool has_gpu = false;
    int device = 0;
    ncclResult_t result = find_gpu(&has_gpu);
    if (!result && has_gpu &&
        !(result = tutti_runtime_check(tutti_runtime.vendor->get_device(&device), "hipGetDevice")) &&
        !(result = tutti_device_enter(device, &guard))) {
        result = TUTTI_GPU_CALL(allocate, start, size);
        tutti_device_leave(&guard);
    }
    return result;
}

/* Programs also free what came from hipMalloc. TUTTI_GPU is ignored, since GPU memory belongs to a loaded runtime. */
static ncclResult_t free_buffer(void *start, bool *is_known) {
    struct tutti_device_guard guard;
    char reason[TUTTI_MESSAGE_BYTES];
    bool has_gpu = tutti_runtime_open(TUTTI_GPU_AUTO, TUTTI_LOAD_IF_DRIVER, reason);
    struct tutti_pointer found = has_gpu ? tutti_runtime.vendor->describe_pointer(start) : (struct tutti_pointer){0};
    *is_known = found.kind >= TUTTI_MANAGED_MEMORY;
    ncclResult_t result = *is_known ? tutti_device_enter(found.device < 0 ? 0 : found.device, &guard) : ncclSuccess;
    if (*is_known && !result) {
        result = TUTTI_GPU_CALL(free, start);
        tutti_device_leave(&guard);
    }
    return result;
}

const struct tutti_backend_table tutti_gpu_backend = {
    .create = tutti_gpu_create,
    .free = tutti_gpu_free,
    .allocate_buffer = allocate_buffer,
    .free_buffer = free_buffer,
    .advance = tutti_submission_advance,
    .list_waits = tutti_submission_list_waits,
    .abandon = tutti_submission_abandon,
    .describe = tutti_gpu_describe,
    .place = place,
    .register_buffer = tutti_exports_add,
    .collect_failure = collect_failure,
    .has_unfinished_work = has_unfinished_work,
    .drain = drain,
    .stop = tutti_gpu_stop,
    .close = tutti_gpu_close,
};
