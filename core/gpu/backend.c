/* The GPU back end's table: its life cycle, which starts at the first call, and what it does with the program's
 * buffers. */
#include "core/gpu/backend.h"

#include "core/gpu/cut.h"
#include "core/gpu/gpu.h"
#include "core/gpu/ipc_thread.h"
#include "core/util/backoff.h"

enum { DEFAULT_CHANNELS = 32, LOCAL_SLOT_BYTES = 32 * 1024, LARGEST_SLOT_BYTES = 256 * 1024 };

static const struct tutti_service service = {
    .handlers =
        (const struct tutti_handler[]){
            {TUTTI_GPU_IPC, false, sizeof(struct tutti_ipc_note), tutti_exports_on_message},
            {TUTTI_GPU_SUSPEND, false, sizeof(struct tutti_suspend_note), tutti_gpu_on_suspend_note},
            {0}},

};

static ncclResult_t create(struct tutti_context *context, int device, int max_ctas, struct tutti_backend **created) {
    struct tutti_device found;
    bool has_gpu;
    ncclResult_t result = tutti_runtime_choose((enum tutti_gpu_choice)context->settings->gpu, &has_gpu);
    if (result || !has_gpu || (result = tutti_device_describe(device, &found)))
        return result;
    struct tutti_gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return TUTTI_OUT_OF_MEMORY("a communicator's GPU");
    gpu->backend = (struct tutti_backend){&tutti_gpu_backend, context, .device = found.index};
    gpu->peers = context->peers;
    gpu->health = context->health;
    gpu->device = found;
    TAILQ_INIT(&gpu->programs.buffers);
    gpu->staging.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (context->settings->max_ctas > 0)
        max_ctas = context->settings->max_ctas;
    gpu->max_channels = (uint32_t)tutti_min(max_ctas ? (size_t)max_ctas : DEFAULT_CHANNELS, TUTTI_GPU_MAX_CHANNELS);
    tutti_gpudirect_choose(gpu);
    tutti_control_add_service(context->control, &service, gpu);
    *created = &gpu->backend;
    return ncclSuccess;
}

static void describe(const struct tutti_backend *backend, struct tutti_peer_info *info) {
    const struct tutti_gpu *gpu = (const struct tutti_gpu *)backend;
    uint32_t id = (uint32_t)tutti_hash(info->machine, &gpu->device.identity, sizeof gpu->device.identity) | 1;
    info->device = (union tutti_gpu_summary){.id = id,
                                             .cus = (uint16_t)gpu->device.cus,
                                             .max_channels = (uint16_t)gpu->max_channels}
                       .bits;
    info->nics.near[true] = gpu->gpudirect.rails;
}

static uint64_t device_key(const void *gpu, int rank) {
    return ((const struct tutti_gpu *)gpu)->peers->oob->peer_infos[rank].machine + tutti_gpu_of_rank(gpu, rank).id;
}

/* The ranks on a GPU share half of its compute units for collectives, and the other half for messages. */
static ncclResult_t agree_on_channels(const struct tutti_gpu *gpu, struct tutti_gpu_kernel *kernel) {
    const struct tutti_topology *topology = &gpu->backend.plans.topology;
    size_t channels = SIZE_MAX;
    struct tutti_hosts sharers; /* here a "host" is a GPU */
    if (!tutti_hosts_build(&sharers, topology->nranks, device_key, gpu))
        return TUTTI_OUT_OF_MEMORY("the list of GPUs");
    for (int rank = 0; rank < topology->nranks; rank++) {
        union tutti_gpu_summary its = tutti_gpu_of_rank(gpu, rank);
        if (its.id)
            channels = tutti_min(
                channels,
                tutti_min(its.max_channels, (size_t)(its.cus / 2 / tutti_host_size(&sharers, sharers.host_of[rank]))));
    }
    tutti_hosts_free(&sharers);
    kernel->channels = (uint32_t)tutti_max(channels, 1);
    /* With a network, the frames of one pass must fill its window. */
    kernel->slot_bytes = LOCAL_SLOT_BYTES;
    while (topology->networked && kernel->slot_bytes < tutti_min(topology->sizes.piece, LARGEST_SLOT_BYTES) &&
           (size_t)kernel->slot_bytes * kernel->channels < topology->sizes.piece * TUTTI_FULL_WINDOW)
        kernel->slot_bytes *= 2;
    if (tutti_shot_bytes(topology))
        kernel->shot_buffer_bytes = 2 * tutti_gpu_spread((uint32_t)tutti_shot_bytes(topology), kernel->channels);
    return ncclSuccess;
}

/* The GPU may not have started, or another thread may be starting it. */
static ncclResult_t find_shape(const struct tutti_backend *backend, const struct tutti_call *call,
                               const struct tutti_plan *plan, struct tutti_launch_shape *shape) {
    struct tutti_gpu_kernel kernel = {0};
    ncclResult_t result = agree_on_channels((const struct tutti_gpu *)backend, &kernel);
    if (!result)
        *shape = tutti_shape_of_collective(&kernel, &backend->plans.topology, call, plan);
    return result;
}

static ncclResult_t record_event(struct tutti_backend *backend, hipEvent_t event, hipStream_t stream) {
    return TUTTI_ON_DEVICE(backend->device, TUTTI_GPU_CALL(record_event, event, stream));
}

static ncclResult_t set_up_device(struct tutti_gpu *gpu) {
    struct pinned {
        struct tutti_gpu_status status;
        struct tutti_gpu_setup setup;
    };
    struct tutti_gpu_memory *state = NULL, *status = NULL;
    ncclResult_t result = tutti_device_load_kernels(&gpu->device, &gpu->kernel.loaded);
    if (!result)
        result = tutti_resources_create(gpu->device.index, &gpu->resources);
    if (!result && (result = tutti_ipc_thread_start(gpu->peers->oob, gpu->resources, &gpu->ipc_thread)))
        tutti_resources_free(gpu->resources);
    if (!result)
        result =
            tutti_resources_allocate(gpu->resources, TUTTI_PRIVATE_RESOURCE, sizeof(struct tutti_gpu_state), &state);
    if (!result)
        result = tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE, sizeof(struct pinned), &status);
    if (!result)
        result = tutti_launch_order_init(gpu);
    if (result)
        return result;
    gpu->kernel.state = state->address;
    gpu->kernel.status = status->pointer;
    gpu->kernel.status_address = status->address;
    tutti_health_set_release(gpu->health, (_Atomic uint64_t *)&gpu->kernel.status->release);
    tutti_launch_add_setup(gpu, status, offsetof(struct pinned, setup), state->address,
                           offsetof(struct tutti_gpu_state, peers), NULL, 0);
    return ncclSuccess;
}

ncclResult_t tutti_gpu_start(struct tutti_gpu *gpu) {
    gpu->kernel.threads = (uint32_t)tutti_min((size_t)gpu->device.max_threads, TUTTI_GPU_MAX_THREADS);
    gpu->kernel.width = (uint32_t)tutti_min(gpu->kernel.threads, TUTTI_GPU_MAX_WIDTH);
    ncclResult_t result = agree_on_channels(gpu, &gpu->kernel);
    if (result || (result = TUTTI_ON_DEVICE(gpu->device.index, set_up_device(gpu))) ||
        (result = tutti_gpu_connections_init(gpu)) || (result = tutti_colocated_register(gpu)) ||
        (result = tutti_proxy_start(gpu)) || (result = tutti_stamps_start(gpu)))
        return result;
    tutti_log(NCCL_LOG_INFO,
              "rank %d uses GPU %d (%s at %s) through %s %d, with %u blocks of %u threads and %s 8-bit floats",
              gpu->backend.plans.rank, gpu->device.index, gpu->device.target, gpu->device.bus_id.text,
              tutti_runtime.vendor->name, tutti_runtime.version, gpu->kernel.channels, gpu->kernel.threads,
              gpu->device.fnuz ? "FNUZ" : "OCP");
    gpu->started = true;
    return ncclSuccess;
}

static void stop(struct tutti_backend *backend) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    gpu->started = false;
    tutti_health_acknowledge(gpu->health);
    tutti_health_set_release(gpu->health, NULL);
    tutti_colocated_unregister(gpu);
    tutti_proxy_stop(gpu);
    tutti_stamps_stop(gpu);
    if (gpu->program.job)
        tutti_job_free(gpu, gpu->program.job);
    gpu->program.job = NULL;
    if (gpu->ipc_thread)
        tutti_ipc_thread_silence(gpu->ipc_thread);
}

static void close_backend(struct tutti_backend *backend) {
    const struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    tutti_staging_note_requests(&gpu->staging);
    if (gpu->ipc_thread)
        tutti_ipc_thread_dismiss(gpu->ipc_thread);
}

static void free_backend(struct tutti_backend *backend) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    tutti_gpu_one_sided_free(gpu->one_sided);
    tutti_launch_order_free(&gpu->order);
    tutti_program_cache_free(&gpu->programs);
    tutti_gpu_connections_free(gpu);
    tutti_staging_free(&gpu->staging);
    tutti_plan_cache_free(&backend->plans);
    free(gpu->relocations.launches);
    free(gpu->program.bytes.data);
    free(gpu->program.scratch.data);
    free(gpu);
}

/* ---- The placement of calls: the buffers decide whether a call runs on the GPU. ---- */

struct buffer {
    const char *name;
    const void **pointer;
    struct tutti_pointer memory;
};

/* Makes a buffer usable by kernels: pinned memory needs its device address, and another GPU's needs peer access. */
static ncclResult_t reach(const struct tutti_gpu *gpu, const char *function, const struct buffer *buffer) {
    const int own = gpu->device.index, other = buffer->memory.device;
    if (buffer->memory.kind == TUTTI_PINNED_MEMORY)
        return TUTTI_ON_DEVICE(own,
                               TUTTI_GPU_CALL(locate_pinned, (void **)buffer->pointer, (void *)*buffer->pointer, 0));
    if (buffer->memory.kind != TUTTI_DEVICE_MEMORY || other == own)
        return ncclSuccess;
    return TUTTI_ON_DEVICE(own, tutti_device_reach(&gpu->device, other)
                                    ? ncclSuccess
                                    : TUTTI_FAIL(ncclInvalidArgument,
                                                 "%s: %s is on GPU %d, which the communicator's GPU %d cannot reach",
                                                 function, buffer->name, other, own));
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
        const bool is_in_place = buffer > buffers && *buffer->pointer == operation->input;
        buffer->memory = is_in_place ? buffers->memory : tutti_runtime.vendor->describe_pointer(*buffer->pointer);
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
    if (result == ncclUnhandledCudaError) /* the call is valid, so the peers are waiting for it */
        tutti_health_escalate(gpu->health, result);
    if (!result && !operation->is_probe && !tutti_is_one_sided(operation->call.collective))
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
    while (gpu->started && tutti_gpu_load(&gpu->kernel.status->stop) && !tutti_health_result(gpu->health))
        tutti_backoff_wait(&backoff, true);
}

static bool has_unfinished_work(const struct tutti_backend *backend) {
    const struct tutti_gpu *gpu = (const struct tutti_gpu *)backend;
    return gpu->started && (tutti_gpu_is_busy(gpu) || tutti_gpu_load(&gpu->kernel.status->gave_up));
}

static void drain(struct tutti_backend *backend) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    struct tutti_backoff backoff = {0};
    if (!gpu->started)
        return;
    while (!tutti_health_result(gpu->health) && tutti_gpu_is_busy(gpu))
        tutti_backoff_wait(&backoff, true);
    collect_failure(backend);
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
    bool has_gpu = false;
    int device = 0;
    ncclResult_t result = find_gpu(&has_gpu);
    if (result || !has_gpu || (result = tutti_runtime_check(tutti_runtime.vendor->get_device(&device), "hipGetDevice")))
        return result;
    return TUTTI_ON_DEVICE(device, TUTTI_GPU_CALL(allocate, start, size));
}

/* Programs also free what came from hipMalloc, and rccl-tests what came from hipHostMalloc, which hipFree takes too.
 * TUTTI_GPU is ignored, since GPU memory belongs to a loaded runtime. */
static ncclResult_t free_buffer(void *start, bool *is_known) {
    char reason[TUTTI_MESSAGE_BYTES];
    bool has_gpu = tutti_runtime_open(TUTTI_GPU_AUTO, TUTTI_LOAD_IF_DRIVER, reason);
    struct tutti_pointer found = has_gpu ? tutti_runtime.vendor->describe_pointer(start) : (struct tutti_pointer){0};
    *is_known =
        found.kind >= TUTTI_MANAGED_MEMORY || (found.kind == TUTTI_PINNED_MEMORY && !tutti_runtime.vendor->is_cuda);
    return *is_known ? TUTTI_ON_DEVICE(found.device < 0 ? 0 : found.device, TUTTI_GPU_CALL(free, start)) : ncclSuccess;
}

const struct tutti_backend_table tutti_gpu_backend = {
    .create = create,
    .free = free_backend,
    .allocate_buffer = allocate_buffer,
    .free_buffer = free_buffer,
    .take_suspend_step = tutti_gpu_take_suspend_step,
    .advance = tutti_submission_advance,
    .list_waits = tutti_submission_list_waits,
    .abandon = tutti_submission_abandon,
    .describe = describe,
    .place = place,
    .find_shape = find_shape,
    .record_event = record_event,
    .defer = tutti_submission_defer,
    .serve_caller = tutti_submission_serve_caller,
    .start_profiler = tutti_gpu_start_profiler,
    .is_capturing = tutti_gpu_is_capturing,
    .register_buffer = tutti_exports_add,
    .collect_failure = collect_failure,
    .has_unfinished_work = has_unfinished_work,
    .count_memory = tutti_gpu_count_memory,
    .drain = drain,
    .stop = stop,
    .close = close_backend,
};
