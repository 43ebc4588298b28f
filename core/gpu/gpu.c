#include "core/gpu/gpu.h"

#include "core/gpu/colocated.h"
#include "core/gpu/gpudirect.h"
#include "core/gpu/ipc_thread.h"
#include "core/gpu/launch.h"
#include "core/gpu/proxy.h"
#include "core/util/backoff.h"
#include "core/util/system.h"
#include "kernels/hip/program.h"

#include <stdlib.h>

/* With a network there are fewer channels, and a frame is worth more trouble. */
enum { LOCAL_SLOT_BYTES = 32 * 1024, NETWORK_SLOT_BYTES = 128 * 1024 };

ncclResult_t tutti_gpu_create(struct tutti_peers *peers, struct tutti_health *health, int device, int most_blocks,
                              struct tutti_gpu **created) {
    bool has_gpu;
    *created = NULL;
    ncclResult_t result = tutti_runtime_choose((enum tutti_gpu_choice)peers->settings->gpu, &has_gpu);
    if (result || !has_gpu)
        return result;
    struct tutti_gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return TUTTI_OUT_OF_MEMORY("a communicator's GPU");
    result = tutti_device_describe(device, &gpu->device);
    if (result) {
        free(gpu);
        return result;
    }
    gpu->peers = peers;
    gpu->health = health;
    if (peers->settings->max_ctas > 0)
        most_blocks = peers->settings->max_ctas;
    gpu->most_blocks = (int)tutti_min(most_blocks ? (size_t)most_blocks : TUTTI_DEFAULT_BLOCKS, TUTTI_GPU_MAX_CHANNELS);
    pthread_mutex_init(&gpu->lock, NULL);
    tutti_gpu_choose_network_devices(gpu);
    *created = gpu;
    return ncclSuccess;
}

void tutti_gpu_fill_peer_info(const struct tutti_gpu *gpu, struct tutti_peer_info *info) {
    info->gpu = (uint32_t)tutti_hash(info->machine, &gpu->device.identity, sizeof gpu->device.identity) | 1;
    info->gpu_cus = (uint16_t)gpu->device.cus;
    info->gpu_blocks = (uint16_t)gpu->most_blocks;
}

static int compare_gpus(const void *first, const void *second) {
    const struct tutti_peer_info *a = *(const struct tutti_peer_info *const *)first,
                                 *b = *(const struct tutti_peer_info *const *)second;
    return a->gpu != b->gpu ? (a->gpu > b->gpu) - (a->gpu < b->gpu)
                            : (a->machine > b->machine) - (a->machine < b->machine);
}

/* The ranks on a GPU share half of its compute units for collectives, and the other half for messages. */
static ncclResult_t agree_on_channels(struct tutti_gpu *gpu) {
    const struct tutti_oob *oob = gpu->peers->oob;
    size_t count = (size_t)oob->nranks, channels = gpu->plans.topology.networked ? TUTTI_NET_CHANNELS : SIZE_MAX;
    const struct tutti_peer_info **infos = malloc(count * sizeof(const struct tutti_peer_info *));
    if (!infos)
        return TUTTI_OUT_OF_MEMORY("the list of GPUs");
    for (size_t rank = 0; rank < count; rank++)
        infos[rank] = &oob->peer_infos[rank];
    qsort(infos, count, sizeof(const struct tutti_peer_info *), compare_gpus);
    for (size_t i = 0, sharers = 0; i < count; i++) {
        sharers = i && compare_gpus(&infos[i - 1], &infos[i]) == 0 ? sharers + 1 : 1;
        if (infos[i]->gpu)
            channels = tutti_min(channels, tutti_min(infos[i]->gpu_blocks, infos[i]->gpu_cus / (2 * sharers)));
    }
    free(infos);
    gpu->channels = (uint32_t)tutti_max(channels, 1);
    gpu->slot_bytes = gpu->plans.topology.networked ? NETWORK_SLOT_BYTES : LOCAL_SLOT_BYTES;
    return ncclSuccess;
}

static ncclResult_t equip(struct tutti_gpu *gpu) {
    struct pinned {
        struct tutti_gpu_status status;
        struct tutti_gpu_setup setup;
    };
    struct tutti_gpu_memory *state = NULL, *status = NULL;
    struct tutti_ipc_thread *ipc_thread = NULL;
    ncclResult_t result = tutti_device_load_kernel(&gpu->device, &gpu->kernel);
    if (!result)
        result = tutti_resources_create(gpu->device.index, &gpu->resources);
    if (!result && (result = tutti_ipc_thread_start(gpu->peers->oob, gpu->resources, &ipc_thread)))
        tutti_resources_free(gpu->resources);
    if (result)
        return result;
    pthread_mutex_lock(&gpu->lock);
    gpu->ipc_thread = ipc_thread;
    pthread_mutex_unlock(&gpu->lock);
    result = tutti_resources_allocate(gpu->resources, TUTTI_PRIVATE_RESOURCE, sizeof(struct tutti_gpu_state), &state);
    if (!result)
        result = tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE, sizeof(struct pinned), &status);
    if (!result)
        result = tutti_launch_order_create(gpu);
    if (result)
        return result;
    gpu->state = state->address;
    struct tutti_gpu_status *words = status->pointer;
    gpu->stop = (_Atomic uint64_t *)&words->stop;
    gpu->finished = (_Atomic uint64_t *)&words->finished;
    gpu->gave_up = (_Atomic uint64_t *)&words->gave_up;
    gpu->release = (_Atomic uint64_t *)&words->release;
    gpu->relayed = (_Atomic uint64_t *)words->relayed;
    tutti_health_set_release(gpu->health, gpu->release);
    gpu->status_address = status->address;
    tutti_launch_add_setup(gpu, status, offsetof(struct pinned, setup), state->address, state->size, NULL, 0);
    return ncclSuccess;
}

ncclResult_t tutti_gpu_start(struct tutti_gpu *gpu, const struct tutti_plan_cache *host_plans) {
    struct tutti_device_guard guard;
    if (gpu->started)
        return ncclSuccess;
    gpu->plans.rank = host_plans->rank;
    gpu->plans.policy = host_plans->policy;
    gpu->plans.topology = host_plans->topology;
    gpu->plans.topology.on_gpu = true;
    gpu->threads = (uint32_t)tutti_min((size_t)gpu->device.max_threads, TUTTI_GPU_MAX_THREADS);
    gpu->width = (uint32_t)tutti_min(gpu->threads, TUTTI_GPU_MAX_WIDTH);
    ncclResult_t result = agree_on_channels(gpu);
    if (!result && !(result = tutti_device_enter(gpu->device.index, &guard))) {
        result = equip(gpu);
        tutti_device_leave(&guard);
    }
    if (!result)
        result = tutti_colocated_enrol(gpu);
    if (!result)
        result = tutti_proxy_start(gpu);
    if (result)
        return result;
    tutti_log(
        NCCL_LOG_INFO, "rank %d uses GPU %d (%s at %s) through %s %d, with %u blocks of %u threads and %s 8-bit floats",
        gpu->plans.rank, gpu->device.index, gpu->device.target, gpu->device.bus_id.text, tutti_runtime.vendor->name,
        tutti_runtime.version, gpu->channels, gpu->threads, gpu->device.fnuz ? "FNUZ" : "OCP");
    gpu->started = true;
    return ncclSuccess;
}

bool tutti_gpu_on_message(struct tutti_gpu *gpu, int from, enum tutti_message type, const char *payload, size_t size) {
    union {
        struct tutti_gpu_connection_note conn;
        struct tutti_ipc_note remote_address;
    } note;
    if (size != (type == TUTTI_GPU_CONNECTION ? sizeof note.conn : sizeof note.remote_address))
        return false;
    memcpy(&note, payload, size);
    return type == TUTTI_GPU_CONNECTION ? tutti_gpu_connection_on_note(gpu, from, &note.conn)
                                        : tutti_exports_on_note(gpu, from, &note.remote_address);
}

void tutti_gpu_heed(struct tutti_gpu *gpu) {
    struct tutti_backoff backoff = {0};
    while (gpu->started && *gpu->stop && !tutti_health_result(gpu->health))
        tutti_backoff_wait(&backoff, true);
}

bool tutti_gpu_has_unfinished_work(const struct tutti_gpu *gpu) {
    return gpu && gpu->started && (*gpu->finished < gpu->tickets || tutti_gpu_is_replaying(gpu) || *gpu->gave_up);
}

void tutti_gpu_drain(struct tutti_gpu *gpu) {
    struct tutti_backoff backoff = {0};
    if (!gpu->started)
        return;
    tutti_gpu_await_launches(gpu);
    while (!tutti_health_result(gpu->health) && tutti_gpu_is_replaying(gpu))
        tutti_backoff_wait(&backoff, true);
    tutti_gpu_heed(gpu);
    tutti_proxy_drain(gpu, TUTTI_NEVER);
}

void tutti_gpu_halt(struct tutti_gpu *gpu) {
    gpu->started = false;
    tutti_health_acknowledge(gpu->health);
    tutti_health_set_release(gpu->health, NULL);
    tutti_colocated_resign(gpu);
    tutti_proxy_stop(gpu);
    if (gpu->ipc_thread)
        tutti_ipc_thread_silence(gpu->ipc_thread);
}

void tutti_gpu_free(struct tutti_gpu *gpu) {
    if (gpu->ipc_thread)
        tutti_ipc_thread_dismiss(gpu->ipc_thread);
    tutti_exports_free(gpu);
    tutti_launch_order_free(gpu);
    for (struct tutti_gpu_connection *conn; (conn = gpu->gpu_conns); free(conn))
        gpu->gpu_conns = conn->next;
    tutti_plan_cache_free(&gpu->plans);
    free(gpu->program.data);
    free(gpu->notes.data);
    free(gpu);
}
