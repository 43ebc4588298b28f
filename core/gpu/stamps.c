#include "core/gpu/gpu.h"

#include "core/gpu/cut.h"
#include "core/util/backoff.h"

#include <search.h>

/* A GPU's calls may be numbered later than they are made, so the host's have a range of their own. */
#define FIRST_HOST_SEQUENCE ((uint64_t)1 << 40)

/* A launch's first stamp has its label, which is even, and its second has the next number. */
struct timed_launch {
    uint32_t label;
    bool is_captured, is_scheduled;
    uint64_t lost_before; /* stamps, when it last began */
    struct tutti_call_profile calls[];
};

static int compare_labels(const void *first, const void *second) {
    const uint32_t a = *(const uint32_t *)first, b = *(const uint32_t *)second;
    return (a > b) - (a < b);
}

/* A plugin's init may ask for the current device. Beside AMD's GPUs, the plugin is one of RCCL's, whatever its name. */
void tutti_gpu_start_profiler(struct tutti_backend *backend, const struct tutti_profiled_comm *comm) {
    struct tutti_device_guard guard;
    const bool has_entered = !tutti_device_enter(backend->device, &guard);
    for (int collective = 0; collective < TUTTI_COLLECTIVE_COUNT; collective++)
        backend->context->profiler->sequences[false][collective] = FIRST_HOST_SEQUENCE;
    tutti_profiler_start(backend->context->profiler, comm, !tutti_runtime.vendor->is_cuda);
    if (has_entered)
        tutti_device_leave(&guard);
}

bool tutti_gpu_is_capturing(const struct tutti_backend *backend, hipStream_t stream) {
    uint64_t capture = 0;
    return !TUTTI_ON_DEVICE(backend->device, tutti_gpu_find_capture(stream, &capture)) && capture;
}

/* ---- The profiler thread ---- */

static void end_runs(struct timed_launch *launch, uint64_t clock) {
    for (struct tutti_call_profile *call = launch->calls; call; call = call->next)
        tutti_profile_end_run(call, clock);
}

static void begin_runs(struct timed_launch *launch, uint64_t clock) {
    end_runs(launch, 0); /* if the last replay's second stamp was lost */
    if (!launch->is_scheduled)
        tutti_profile_schedule(launch->calls);
    for (struct tutti_call_profile *call = launch->calls; call; call = call->next)
        tutti_profile_begin_run(call, clock);
}

/* If stamps were lost since a launch began, this end may be that of a later replay. */
static void heed(struct tutti_gpu *gpu, uint32_t label, uint64_t clock) {
    struct tutti_stamps *stamps = gpu->stamps;
    const bool is_end = label % 2;
    label -= is_end;
    pthread_mutex_lock(&stamps->lock);
    struct timed_launch **node = tfind(&label, &stamps->launches, compare_labels), *launch = node ? *node : NULL;
    const bool is_over = launch && is_end && !launch->is_captured;
    if (is_over)
        tdelete(launch, &stamps->launches, compare_labels);
    pthread_mutex_unlock(&stamps->lock);
    if (launch && is_end) {
        const bool is_true = launch->lost_before == stamps->lost && !tutti_gpu_load(&gpu->kernel.status->gave_up);
        end_runs(launch, is_true ? clock : 0);
    } else if (launch) {
        launch->lost_before = stamps->lost;
        begin_runs(launch, clock);
    }
    if (is_over)
        free(launch);
}

/* Returns false if the next stamp has not been written whole. */
static bool read_stamp(struct tutti_gpu *gpu) {
    struct tutti_stamps *stamps = gpu->stamps;
    const struct tutti_gpu_stamp *stamp =
        (const struct tutti_gpu_stamp *)stamps->ring->pointer + stamps->read % TUTTI_GPU_STAMPS;
    const uint64_t words[] = {tutti_gpu_load(&stamp->label), tutti_gpu_load(&stamp->low), tutti_gpu_load(&stamp->high)};
    bool is_overwritten = false;
    for (size_t i = 0; i < TUTTI_LENGTH(words); i++) {
        const int32_t ahead = (int32_t)((uint32_t)(words[i] >> 32) - (uint32_t)(stamps->read + 1));
        if (ahead < 0)
            return false;
        is_overwritten |= ahead > 0;
    }
    stamps->read++;
    if (!is_overwritten)
        heed(gpu, (uint32_t)words[0], words[2] << 32 | (uint32_t)words[1]);
    else if (!stamps->lost++)
        tutti_warn_once("the profiler plugin has fallen more than %d launches behind the GPU, and misses some",
                        TUTTI_GPU_STAMPS / 2);
    return true;
}

/* Sleeps while no stamp can come. Returns false if the thread is to stop. */
static bool await_launches(struct tutti_stamps *stamps) {
    pthread_mutex_lock(&stamps->lock);
    while (!stamps->launches && !stamps->stopping)
        pthread_cond_wait(&stamps->changed, &stamps->lock);
    const bool goes_on = !stamps->stopping;
    pthread_mutex_unlock(&stamps->lock);
    return goes_on;
}

static void *serve(void *argument) {
    struct tutti_gpu *gpu = argument;
    struct tutti_backoff backoff = {0};
    while (await_launches(gpu->stamps))
        if (read_stamp(gpu))
            backoff = (struct tutti_backoff){0};
        else
            tutti_backoff_wait(&backoff, true);
    return NULL;
}

ncclResult_t tutti_stamps_start(struct tutti_gpu *gpu) {
    const size_t ring_bytes = TUTTI_GPU_STAMPS * sizeof(struct tutti_gpu_stamp);
    struct tutti_gpu_memory *ring, *count;
    if (!gpu->backend.context->profiler)
        return ncclSuccess;
    ncclResult_t result = tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE,
                                                   ring_bytes + sizeof(struct tutti_gpu_setup), &ring);
    if (result || (result = tutti_resources_allocate(gpu->resources, TUTTI_PRIVATE_RESOURCE, sizeof(uint64_t), &count)))
        return result;
    tutti_launch_add_setup(gpu, ring, ring_bytes, count->address, sizeof(uint64_t), NULL, 0);
    if (!(gpu->stamps = malloc(sizeof *gpu->stamps)))
        return TUTTI_OUT_OF_MEMORY("a profiler");
    *gpu->stamps =
        (struct tutti_stamps){ring, count, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    if ((result = tutti_thread_start(&gpu->stamps->thread, "tutti-profiler", serve, gpu))) {
        free(gpu->stamps);
        gpu->stamps = NULL;
    }
    return result;
}

static void abandon_launch(void *launch) {
    end_runs(launch, 0);
    free(launch);
}

void tutti_stamps_stop(struct tutti_gpu *gpu) {
    struct tutti_stamps *stamps = gpu->stamps;
    if (!stamps)
        return;
    pthread_mutex_lock(&stamps->lock);
    stamps->stopping = true;
    pthread_cond_signal(&stamps->changed);
    pthread_mutex_unlock(&stamps->lock);
    pthread_join(stamps->thread, NULL);
    for (const uint64_t end = stamps->read - stamps->lost + TUTTI_GPU_STAMPS; stamps->read - stamps->lost < end;)
        if (!read_stamp(gpu))
            break;
    tdestroy(stamps->launches, abandon_launch);
    free(stamps);
    gpu->stamps = NULL;
}

/* ---- The thread that launches ---- */

static const char *name_protocol(struct tutti_gpu *gpu, const struct tutti_call *call) {
    const struct tutti_plan *plan = tutti_plan_cache_get(&gpu->backend.plans, call);
    return plan && tutti_shape_of_collective(&gpu->kernel, &gpu->backend.plans.topology, call, plan).is_ll ? "LL"
                                                                                                           : "SIMPLE";
}

/* Returns null if no call has a profile, or if memory ran out. */
static struct timed_launch *copy_calls(struct tutti_gpu *gpu) {
    size_t count = 0;
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend)
        count += operation->profile != NULL;
    struct timed_launch *launch = count ? calloc(1, sizeof *launch + count * sizeof *launch->calls) : NULL;
    if (!launch)
        return NULL;
    struct tutti_call_profile *call = launch->calls;
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend) {
        if (!operation->profile)
            continue;
        *call = *operation->profile;
        if (tutti_is_collective(operation))
            call->task.coll.protocol = name_protocol(gpu, &operation->call);
        call->next = --count ? call + 1 : NULL;
        call++;
    }
    return launch;
}

/* Labels wrap around, and a captured launch keeps its own. Returns false if memory ran out. */
static bool add_launch(struct tutti_stamps *stamps, struct timed_launch *launch) {
    struct timed_launch **node;
    pthread_mutex_lock(&stamps->lock);
    do
        launch->label = stamps->last_label += 2;
    while ((node = tsearch(launch, &stamps->launches, compare_labels)) && *node != launch);
    pthread_cond_signal(&stamps->changed);
    pthread_mutex_unlock(&stamps->lock);
    return node != NULL;
}

static bool describe_stamp(const struct tutti_gpu *gpu, bool is_end, struct tutti_gpu_stamping *arguments) {
    *arguments = (struct tutti_gpu_stamping){gpu->stamps->ring->address, gpu->stamps->count->address,
                                             gpu->stamps->last_label + is_end};
    return gpu->stamps->is_stamping;
}

/* Once there are replays, all launches are scheduled as they begin, so that all ranks number their calls alike. */
bool tutti_stamps_before_launch(struct tutti_gpu *gpu, hipStream_t stream, bool is_captured,
                                struct tutti_gpu_stamping *arguments) {
    struct tutti_stamps *stamps = gpu->stamps;
    struct timed_launch *launch = copy_calls(gpu);
    bool wants_schedule = false, wants_time = false;
    stamps->is_stamping = false;
    stamps->launch_handle = NULL;
    if (!launch)
        return false;
    const struct tutti_call_profile first = *launch->calls;
    for (const struct tutti_call_profile *call = launch->calls; call; call = call->next) {
        wants_schedule |= tutti_profile_wants_schedule(call);
        wants_time |= (call->mask & TUTTI_EVENT_KERNEL_CH) != 0;
    }
    stamps->has_captures |= is_captured && wants_schedule;
    launch->is_captured = is_captured;
    launch->is_scheduled = !is_captured && !stamps->has_captures;
    if (launch->is_scheduled)
        tutti_profile_schedule(launch->calls);
    stamps->is_stamping =
        (launch->is_scheduled ? wants_time : wants_schedule || !is_captured) && add_launch(stamps, launch);
    if (!stamps->is_stamping)
        free(launch);
    if (first.mask & TUTTI_EVENT_KERNEL_LAUNCH)
        stamps->launch_handle =
            tutti_profiler_start_event(first.profiler, (struct tutti_event){.type = TUTTI_EVENT_KERNEL_LAUNCH,
                                                                            .parent = first.group_api_handle,
                                                                            .kernel_launch.stream = stream});
    return describe_stamp(gpu, false, arguments);
}

bool tutti_stamps_after_launch(struct tutti_gpu *gpu, struct tutti_gpu_stamping *arguments) {
    tutti_profiler_stop_event(gpu->backend.context->profiler, gpu->stamps->launch_handle);
    return describe_stamp(gpu, true, arguments);
}
