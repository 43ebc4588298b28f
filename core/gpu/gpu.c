#include "core/gpu/gpu.h"

#include "core/gpu/backend.h"
#include "core/gpu/ipc_thread.h"
#include "core/gpu/stalls.h"

/* With a network there are fewer channels and each frame costs more, so the slots are larger. */
enum { DEFAULT_CHANNELS = 32, LOCAL_SLOT_BYTES = 32 * 1024, NETWORK_SLOT_BYTES = 128 * 1024 };

static void send_the_rest_at_exit(void *owner) {
    struct tutti_gpu *gpu = owner;
    if (gpu->started)
        tutti_proxy_drain(gpu, tutti_deadline(gpu->peers->settings->timeout));
}

static const struct tutti_service service = {
    .handlers =
        (const struct tutti_handler[]){{TUTTI_GPU_STALL, false, sizeof(struct tutti_stall), tutti_stalls_on_message},
                                       {TUTTI_GPU_IPC, false, sizeof(struct tutti_ipc_note), tutti_exports_on_message},
                                       {0}},
    .at_exit = send_the_rest_at_exit,
};

ncclResult_t tutti_gpu_create(struct tutti_context *context, int device, int max_ctas, struct tutti_backend **created) {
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
    if (context->settings->max_ctas > 0)
        max_ctas = context->settings->max_ctas;
    gpu->max_channels = (uint32_t)tutti_min(max_ctas ? (size_t)max_ctas : DEFAULT_CHANNELS, TUTTI_GPU_MAX_CHANNELS);
    tutti_gpudirect_choose(gpu);
    tutti_control_add_service(context->control, &service, gpu);
    *created = &gpu->backend;
    return ncclSuccess;
}

void tutti_gpu_describe(const struct tutti_backend *backend, struct tutti_peer_info *info) {
    const struct tutti_gpu *gpu = (const struct tutti_gpu *)backend;
    uint32_t id = (uint32_t)tutti_hash(info->machine, &gpu->device.identity, sizeof gpu->device.identity) | 1;
    info->device = (union tutti_gpu_summary){.id = id,
                                             .cus = (uint16_t)gpu->device.cus,
                                             .max_channels = (uint16_t)gpu->max_channels}
                       .bits;
    info->rail = (int16_t)gpu->gpudirect.nearest.rail;
}

static uint64_t device_key(const void *gpu, int rank) {
    return ((const struct tutti_gpu *)gpu)->peers->oob->peer_infos[rank].machine + tutti_gpu_of_rank(gpu, rank).id;
}

/* The ranks on a GPU share half of its compute units for collectives, and the other half for messages. */
static ncclResult_t agree_on_channels(struct tutti_gpu *gpu) {
    const struct tutti_topology *topology = &gpu->backend.plans.topology;
    size_t channels = topology->networked ? TUTTI_NET_CHANNELS : SIZE_MAX;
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
    gpu->kernel.channels = (uint32_t)tutti_max(channels, 1);
    gpu->kernel.slot_bytes = topology->networked ? NETWORK_SLOT_BYTES : LOCAL_SLOT_BYTES;
    return ncclSuccess;
}

static ncclResult_t set_up_device(struct tutti_gpu *gpu) {
    struct pinned {
        struct tutti_gpu_status status;
        struct tutti_gpu_setup setup;
    };
    struct tutti_gpu_memory *state = NULL, *status = NULL;
    ncclResult_t result = tutti_device_load_kernel(&gpu->device, &gpu->kernel.function);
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
    tutti_launch_add_setup(gpu, status, offsetof(struct pinned, setup), state->address, state->size, NULL, 0);
    return ncclSuccess;
}

ncclResult_t tutti_gpu_start(struct tutti_gpu *gpu) {
    struct tutti_device_guard guard;
    gpu->kernel.threads = (uint32_t)tutti_min((size_t)gpu->device.max_threads, TUTTI_GPU_MAX_THREADS);
    gpu->kernel.width = (uint32_t)tutti_min(gpu->kernel.threads, TUTTI_GPU_MAX_WIDTH);
    ncclResult_t result = agree_on_channels(gpu);
    if (!result && !(result = tutti_device_enter(gpu->device.index, &guard))) {
        result = set_up_device(gpu);
        tutti_device_leave(&guard);
    }
    if (result || (result = tutti_gpu_connections_init(gpu)) || (result = tutti_colocated_register(gpu)) ||
        (result = tutti_proxy_start(gpu)))
        return result;
    tutti_log(NCCL_LOG_INFO,
              "rank %d uses GPU %d (%s at %s) through %s %d, with %u blocks of %u threads and %s 8-bit floats",
              gpu->backend.plans.rank, gpu->device.index, gpu->device.target, gpu->device.bus_id.text,
              tutti_runtime.vendor->name, tutti_runtime.version, gpu->kernel.channels, gpu->kernel.threads,
              gpu->device.fnuz ? "FNUZ" : "OCP");
    gpu->started = true;
    return ncclSuccess;
}

void tutti_gpu_stop(struct tutti_backend *backend) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    gpu->started = false;
    tutti_health_acknowledge(gpu->health);
    tutti_health_set_release(gpu->health, NULL);
    tutti_colocated_unregister(gpu);
    tutti_proxy_stop(gpu);
    if (gpu->ipc_thread)
        tutti_ipc_thread_silence(gpu->ipc_thread);
}

void tutti_gpu_close(struct tutti_backend *backend) {
    const struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    if (gpu->ipc_thread)
        tutti_ipc_thread_dismiss(gpu->ipc_thread);
}

void tutti_gpu_free(struct tutti_backend *backend) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    tutti_launch_order_free(&gpu->order);
    tutti_gpu_connections_free(gpu);
    tutti_plan_cache_free(&backend->plans);
    free(gpu->program.bytes.data);
    free(gpu->program.scratch.data);
    free(gpu);
}
