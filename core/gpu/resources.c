#include "core/gpu/resources.h"

#include "core/util/system.h"
#include "core/util/unix_socket.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct tutti_resource {
    TAILQ_ENTRY(tutti_resource) node;
    struct tutti_gpu_memory *memory; /* or null */
    hipEvent_t event;
    enum tutti_fate fate;
};

/* Under TUTTI_LOCK_MEMORY. */
static void *shareable; /* a tree, by id */
static uint64_t last_id;

static int compare_ids(const void *first, const void *second) {
    const struct tutti_gpu_memory *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

ncclResult_t tutti_resources_create(int device, struct tutti_resources **created) {
    struct tutti_resources *resources = malloc(sizeof *resources);
    if (!resources)
        return TUTTI_OUT_OF_MEMORY("the list of GPU memory");
    *resources =
        (struct tutti_resources){.device = device, .list = TAILQ_HEAD_INITIALIZER(resources->list), .listener = -1};
    *created = resources;
    return ncclSuccess;
}

uint64_t tutti_resources_name(struct tutti_resources *resources) {
    uint64_t name;
    int listener;
    if (!resources->name && !tutti_random(&name, sizeof name) && !tutti_ipc_try_listen(0, name, &listener) &&
        (resources->listener = tutti_fd_adopt(listener)) >= 0)
        resources->name = name;
    return resources->name;
}

static bool hold(struct tutti_resources *resources, struct tutti_gpu_memory *memory, hipEvent_t event) {
    struct tutti_resource *resource = malloc(sizeof *resource);
    if (resource) {
        *resource = (struct tutti_resource){.memory = memory, .event = event};
        TAILQ_INSERT_HEAD(&resources->list, resource, node);
    }
    return resource != NULL;
}

static void free_memory(const struct tutti_gpu_memory *memory) {
    struct tutti_device_guard guard;
    if (!memory->pointer || tutti_device_enter(memory->device, &guard))
        return;
    if (memory->kind == TUTTI_IMPORTED_RESOURCE)
        TUTTI_GPU_TRY(close_import, memory->pointer);
    else if (memory->kind != TUTTI_PINNED_RESOURCE)
        TUTTI_GPU_TRY(free, memory->pointer);
    else if (TUTTI_GPU_TRY(unpin, memory->pointer))
        (void)(memory->may_be_in_use ? madvise(memory->pointer, memory->size, MADV_DONTNEED)
                                     : munmap(memory->pointer, memory->size));
    tutti_device_leave(&guard);
}

static void release(struct tutti_gpu_memory *memory) {
    tutti_lock(TUTTI_LOCK_MEMORY);
    bool is_last = !--memory->references;
    if (is_last && memory->id)
        tdelete(memory, &shareable, compare_ids);
    tutti_unlock(TUTTI_LOCK_MEMORY);
    if (is_last) {
        free_memory(memory);
        free(memory);
    }
}

static size_t device_bytes(const struct tutti_gpu_memory *memory) {
    return memory->kind <= TUTTI_COHERENT_RESOURCE ? memory->size : 0;
}

/* Adds `made` to the resources. If host memory runs out, it frees `made` and returns null. */
static struct tutti_gpu_memory *keep(struct tutti_resources *resources, struct tutti_gpu_memory made) {
    struct tutti_gpu_memory *memory = malloc(sizeof *memory);
    made.device = resources->device;
    made.references = 1;
    if (!made.address)
        made.address = (uintptr_t)made.pointer;
    if (!memory || !hold(resources, memory, NULL)) {
        free_memory(&made);
        free(memory);
        return NULL;
    }
    *memory = made;
    resources->device_bytes[false] += device_bytes(memory);
    if (made.kind == TUTTI_COHERENT_RESOURCE) {
        tutti_lock(TUTTI_LOCK_MEMORY);
        memory->id = ++last_id;
        tsearch(memory, &shareable, compare_ids); /* if memory runs out, a peer uses another transport */
        tutti_unlock(TUTTI_LOCK_MEMORY);
    }
    return memory;
}

/* Unmaps the memory on failure. */
static hipError_t pin(struct tutti_gpu_memory *memory) {
    void *address = NULL;
    madvise(memory->pointer, memory->size, MADV_DONTFORK); /* or a write after a fork would move the pages */
    hipError_t error = tutti_runtime.pin(memory->pointer, memory->size, TUTTI_GPU_PIN_PORTABLE_AND_MAPPED);
    if (!error && (error = tutti_runtime.locate_pinned(&address, memory->pointer, 0)))
        tutti_runtime.unpin(memory->pointer);
    if (error)
        munmap(memory->pointer, memory->size);
    memory->address = (uintptr_t)address;
    return error;
}

/* Gets memory of the struct's kind and size. A failure leaves the struct as it was. */
static ncclResult_t fill(struct tutti_gpu_memory *memory) {
    struct tutti_gpu_memory made = {.size = memory->size};
    const bool pinned = memory->kind == TUTTI_PINNED_RESOURCE, coherent = memory->kind == TUTTI_COHERENT_RESOURCE;
    if (pinned)
        made.pointer = mmap(NULL, made.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made.pointer == MAP_FAILED)
        return TUTTI_FAIL(ncclSystemError, "out of memory for %zu bytes to share with the GPU", made.size);
    hipError_t error = pinned     ? pin(&made)
                       : coherent ? tutti_runtime.vendor->allocate_coherent(&made.pointer, made.size)
                                  : tutti_runtime.allocate(&made.pointer, made.size);
    if (error || !made.pointer)
        return TUTTI_FAIL(ncclUnhandledCudaError, "%s of %zu bytes failed with %s",
                          pinned     ? tutti_runtime.names.pin
                          : coherent ? "an allocation"
                                     : tutti_runtime.names.allocate,
                          made.size, tutti_runtime.vendor->take_error(error));
    memory->pointer = made.pointer;
    memory->address = pinned ? made.address : (uintptr_t)made.pointer;
    return ncclSuccess;
}

static ncclResult_t allocate(struct tutti_resources *resources, enum tutti_resource_kind kind, size_t size,
                             struct tutti_gpu_memory **memory) {
    struct tutti_gpu_memory made = {.kind = kind, .size = size};
    ncclResult_t result = fill(&made);
    if (result)
        return result;
    struct tutti_gpu_memory *kept = keep(resources, made);
    if (kept)
        *memory = kept;
    return kept ? ncclSuccess : TUTTI_OUT_OF_MEMORY("the list of GPU memory");
}

ncclResult_t tutti_resources_allocate(struct tutti_resources *resources, enum tutti_resource_kind kind, size_t size,
                                      struct tutti_gpu_memory **memory) {
    return TUTTI_ON_DEVICE(resources->device, allocate(resources, kind, size, memory));
}

ncclResult_t tutti_resources_create_event(struct tutti_resources *resources, hipEvent_t *event) {
    hipEvent_t made;
    ncclResult_t result = TUTTI_GPU_CALL(create_event, &made, TUTTI_GPU_EVENT_WITHOUT_TIMING);
    if (!result && !hold(resources, NULL, made)) {
        TUTTI_GPU_TRY(destroy_event, made);
        return TUTTI_OUT_OF_MEMORY("the list of events");
    }
    if (!result)
        *event = made;
    return result;
}

struct tutti_gpu_memory *tutti_resources_try_coherent(struct tutti_resources *resources, size_t size) {
    struct tutti_gpu_memory made = {.kind = TUTTI_COHERENT_RESOURCE, .size = size};
    bool works = tutti_runtime_worked(tutti_runtime.vendor->allocate_coherent(&made.pointer, size),
                                      "allocating memory that peers can write");
    return works && made.pointer ? keep(resources, made) : NULL;
}

struct tutti_gpu_memory *tutti_resources_try_pin(struct tutti_resources *resources, struct tutti_mapping mapping) {
    struct tutti_gpu_memory made = {.kind = TUTTI_PINNED_RESOURCE, .pointer = mapping.start, .size = mapping.size};
    return tutti_runtime_worked(pin(&made), tutti_runtime.names.pin) ? keep(resources, made) : NULL;
}

struct tutti_gpu_memory *tutti_resources_try_import(struct tutti_resources *resources, hipIpcMemHandle_t handle) {
    struct tutti_gpu_memory made = {.kind = TUTTI_IMPORTED_RESOURCE};
    return TUTTI_GPU_TRY(import_memory, &made.pointer, handle, tutti_runtime.import_flags) ? keep(resources, made)
                                                                                           : NULL;
}

struct tutti_gpu_memory *tutti_resources_try_share(struct tutti_resources *resources, uint64_t id) {
    tutti_lock(TUTTI_LOCK_MEMORY);
    struct tutti_gpu_memory **found = tfind(&(struct tutti_gpu_memory){.id = id}, &shareable, compare_ids);
    struct tutti_gpu_memory *memory = found ? *found : NULL;
    if (memory && !hold(resources, memory, NULL))
        memory = NULL;
    if (memory)
        memory->references++;
    tutti_unlock(TUTTI_LOCK_MEMORY);
    return memory;
}

bool tutti_resources_hold(struct tutti_resources *resources, struct tutti_gpu_memory *memory) {
    if (!hold(resources, memory, NULL))
        return false;
    tutti_lock(TUTTI_LOCK_MEMORY);
    memory->references++;
    tutti_unlock(TUTTI_LOCK_MEMORY);
    return true;
}

/* ---- Suspending ---- */

struct tutti_gpu_memory *tutti_resources_set_fate(struct tutti_resources *resources, struct tutti_gpu_memory *memory,
                                                  enum tutti_fate fate) {
    if (!memory)
        return NULL;
    struct tutti_resource *resource = TAILQ_FIRST(&resources->list);
    while (resource->memory != memory)
        resource = TAILQ_NEXT(resource, node);
    resource->fate = fate;
    if (fate != TUTTI_PEERS_END) {
        resources->device_bytes[false] -= device_bytes(memory);
        resources->device_bytes[true] += device_bytes(memory);
    }
    return memory;
}

static void drop(struct tutti_resources *resources, enum tutti_fate fate) {
    TUTTI_FOR_EACH_SAFE (resource, &resources->list, node) {
        if (resource->fate != fate)
            continue;
        if (fate == TUTTI_OWN_END)
            resources->device_bytes[true] -= device_bytes(resource->memory);
        TAILQ_REMOVE(&resources->list, resource, node);
        release(resource->memory);
        free(resource);
    }
}

void tutti_resources_detach(struct tutti_resources *resources) {
    drop(resources, TUTTI_PEERS_END);
}

/* After a resume that failed, captured launches still have the addresses from before it. */
void tutti_resources_release(struct tutti_resources *resources) {
    TUTTI_FOR_EACH (resource, &resources->list, node) {
        struct tutti_gpu_memory *memory = resource->memory;
        if (resource->fate != TUTTI_MOVES)
            continue;
        free_memory(memory);
        memory->pointer = NULL;
        memory->may_be_in_use = false;
        if (!memory->former_address)
            memory->former_address = memory->address;
    }
    drop(resources, TUTTI_OWN_END);
}

ncclResult_t tutti_resources_restore(struct tutti_resources *resources) {
    ncclResult_t result = ncclSuccess;
    TUTTI_FOR_EACH (resource, &resources->list, node)
        if (resource->fate == TUTTI_MOVES && !result)
            result = fill(resource->memory);
    return result;
}

tutti_gpu_address tutti_resources_relocate(const struct tutti_resources *resources, tutti_gpu_address address) {
    TUTTI_FOR_EACH (resource, &resources->list, node)
        if (resource->fate == TUTTI_MOVES && address - resource->memory->former_address < resource->memory->size)
            return resource->memory->address + (address - resource->memory->former_address);
    return address;
}

void tutti_resources_end_moves(struct tutti_resources *resources) {
    TUTTI_FOR_EACH (resource, &resources->list, node)
        if (resource->fate == TUTTI_MOVES)
            resource->memory->former_address = 0;
}

/* ---- Teardown ---- */

/* Freeing device memory waits for all of the device's work, so that goes first. */
void tutti_resources_free_unshared(struct tutti_resources *resources) {
    TUTTI_FOR_EACH (resource, &resources->list, node) {
        if (resource->memory && resource->memory->kind == TUTTI_PRIVATE_RESOURCE) {
            release(resource->memory);
            resource->memory = NULL;
        }
    }
    TUTTI_FOR_EACH_SAFE (resource, &resources->list, node) {
        if (resource->memory && resource->memory->importer)
            continue;
        TAILQ_REMOVE(&resources->list, resource, node);
        if (resource->memory)
            release(resource->memory);
        if (resource->event)
            TUTTI_GPU_TRY(destroy_event, resource->event);
        free(resource);
    }
    tutti_fd_close(resources->listener);
}

/* Sends a pipe's write end to the importer's socket, which nobody reads. The pipe hangs up when that socket closes. */
static void await_importer(uint64_t name) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return;
    struct pollfd hang_up = {.fd = tutti_fd_adopt(ends[0])};
    int left = tutti_fd_adopt(ends[1]);
    tutti_ipc_try_send(0, name, &name, sizeof name, left);
    tutti_fd_close(left);
    while (hang_up.fd >= 0 && poll(&hang_up, 1, -1) < 0 && errno == EINTR) {
    }
    tutti_fd_close(hang_up.fd);
}

void tutti_resources_await_importers(const struct tutti_resources *resources) {
    TUTTI_FOR_EACH (resource, &resources->list, node)
        await_importer(resource->memory->importer);
}

void tutti_resources_free(struct tutti_resources *resources) {
    for (struct tutti_resource *resource; (resource = TUTTI_POP(&resources->list, node)); free(resource))
        release(resource->memory);
    free(resources);
}
