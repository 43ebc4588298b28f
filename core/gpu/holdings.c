#include "core/gpu/holdings.h"

#include "core/util/ipc_socket.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct tutti_holding {
    struct tutti_holding *next;
    struct tutti_gpu_memory *memory; /* or null */
    hipEvent_t event;
};

/* Under TUTTI_LOCK_MEMORY. */
static void *shareable; /* a tree, by id */
static uint64_t last_id;

static int compare_ids(const void *first, const void *second) {
    const struct tutti_gpu_memory *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

ncclResult_t tutti_holdings_create(int device, struct tutti_holdings **created) {
    struct tutti_holdings *holdings = malloc(sizeof *holdings);
    if (!holdings)
        return TUTTI_OUT_OF_MEMORY("the list of GPU memory");
    *holdings = (struct tutti_holdings){.device = device, .listener = -1};
    *created = holdings;
    return ncclSuccess;
}

uint64_t tutti_holdings_name(struct tutti_holdings *holdings) {
    uint64_t name;
    int listener;
    if (!holdings->name && !tutti_random(&name, sizeof name) && !tutti_ipc_try_listen(0, name, &listener) &&
        (holdings->listener = tutti_fd_adopt(listener)) >= 0)
        holdings->name = name;
    return holdings->name;
}

static bool hold(struct tutti_holdings *holdings, struct tutti_gpu_memory *memory, hipEvent_t event) {
    struct tutti_holding *holding = malloc(sizeof *holding);
    if (holding) {
        *holding = (struct tutti_holding){holdings->list, memory, event};
        holdings->list = holding;
    }
    return holding != NULL;
}

static void give_back(const struct tutti_gpu_memory *memory) {
    struct tutti_visit visit;
    if (tutti_device_enter(memory->device, &visit))
        return;
    if (memory->kind == TUTTI_HELD_IMPORT)
        TUTTI_GPU_TRY(close_import, memory->pointer);
    else if (memory->kind != TUTTI_HELD_PINNED)
        TUTTI_GPU_TRY(free, memory->pointer);
    else if (TUTTI_GPU_TRY(unpin, memory->pointer))
        munmap(memory->pointer, memory->size);
    tutti_device_leave(&visit);
}

static void release(struct tutti_gpu_memory *memory) {
    tutti_lock(TUTTI_LOCK_MEMORY);
    bool is_last = !--memory->references;
    if (is_last && memory->id)
        tdelete(memory, &shareable, compare_ids);
    tutti_unlock(TUTTI_LOCK_MEMORY);
    if (is_last) {
        give_back(memory);
        free(memory);
    }
}

/* Null if memory ran out, and then the runtime has it back. */
static struct tutti_gpu_memory *keep(struct tutti_holdings *holdings, struct tutti_gpu_memory made) {
    struct tutti_gpu_memory *memory = malloc(sizeof *memory);
    made.device = holdings->device;
    made.references = 1;
    if (!made.address)
        made.address = (uintptr_t)made.pointer;
    if (!memory || !hold(holdings, memory, NULL)) {
        give_back(&made);
        free(memory);
        return NULL;
    }
    *memory = made;
    if (made.kind == TUTTI_HELD_COHERENT) {
        tutti_lock(TUTTI_LOCK_MEMORY);
        memory->id = ++last_id;
        tsearch(memory, &shareable, compare_ids); /* if memory runs out, a peer takes another way */
        tutti_unlock(TUTTI_LOCK_MEMORY);
    }
    return memory;
}

/* Unmaps it on failure. */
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

ncclResult_t tutti_holdings_allocate(struct tutti_holdings *holdings, enum tutti_holding_kind kind, size_t size,
                                     struct tutti_gpu_memory **memory) {
    struct tutti_gpu_memory made = {.kind = kind, .size = size};
    bool pinned = kind == TUTTI_HELD_PINNED;
    if (pinned)
        made.pointer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (made.pointer == MAP_FAILED)
        return TUTTI_FAIL(ncclSystemError, "out of memory for %zu bytes to share with the GPU", size);
    hipError_t error = pinned ? pin(&made) : tutti_runtime.allocate(&made.pointer, size);
    if (error)
        return TUTTI_FAIL(ncclUnhandledCudaError, "%s of %zu bytes failed with %s",
                          pinned ? tutti_runtime.names.pin : tutti_runtime.names.allocate, size,
                          tutti_runtime.vendor->take_error(error));
    struct tutti_gpu_memory *kept = keep(holdings, made);
    if (kept)
        *memory = kept;
    return kept ? ncclSuccess : TUTTI_OUT_OF_MEMORY("the list of GPU memory");
}

ncclResult_t tutti_holdings_create_event(struct tutti_holdings *holdings, hipEvent_t *event) {
    hipEvent_t made;
    ncclResult_t result = TUTTI_GPU_CALL(create_event, &made, TUTTI_GPU_EVENT_WITHOUT_TIMING);
    if (!result && !hold(holdings, NULL, made)) {
        TUTTI_GPU_TRY(destroy_event, made);
        return TUTTI_OUT_OF_MEMORY("the list of events");
    }
    if (!result)
        *event = made;
    return result;
}

struct tutti_gpu_memory *tutti_holdings_try_coherent(struct tutti_holdings *holdings, size_t size) {
    struct tutti_gpu_memory made = {.kind = TUTTI_HELD_COHERENT, .size = size};
    bool works = tutti_runtime_worked(tutti_runtime.vendor->allocate_coherent(&made.pointer, size),
                                      "allocating memory that peers can write");
    return works && made.pointer ? keep(holdings, made) : NULL;
}

struct tutti_gpu_memory *tutti_holdings_try_pin(struct tutti_holdings *holdings, struct tutti_mapping mapping) {
    struct tutti_gpu_memory made = {.kind = TUTTI_HELD_PINNED, .pointer = mapping.start, .size = mapping.size};
    return tutti_runtime_worked(pin(&made), tutti_runtime.names.pin) ? keep(holdings, made) : NULL;
}

struct tutti_gpu_memory *tutti_holdings_try_import(struct tutti_holdings *holdings, hipIpcMemHandle_t handle) {
    struct tutti_gpu_memory made = {.kind = TUTTI_HELD_IMPORT};
    return TUTTI_GPU_TRY(import_memory, &made.pointer, handle, tutti_runtime.import_flags) ? keep(holdings, made)
                                                                                           : NULL;
}

struct tutti_gpu_memory *tutti_holdings_try_share(struct tutti_holdings *holdings, uint64_t id) {
    tutti_lock(TUTTI_LOCK_MEMORY);
    struct tutti_gpu_memory **found = tfind(&(struct tutti_gpu_memory){.id = id}, &shareable, compare_ids);
    struct tutti_gpu_memory *memory = found ? *found : NULL;
    if (memory && !hold(holdings, memory, NULL))
        memory = NULL;
    if (memory)
        memory->references++;
    tutti_unlock(TUTTI_LOCK_MEMORY);
    return memory;
}

/* Freeing device memory waits for all of the device's work, so that goes first. */
void tutti_holdings_free_unshared(struct tutti_holdings *holdings) {
    for (struct tutti_holding *holding = holdings->list; holding; holding = holding->next) {
        if (holding->memory && holding->memory->kind == TUTTI_HELD_PRIVATE) {
            release(holding->memory);
            holding->memory = NULL;
        }
    }
    for (struct tutti_holding **link = &holdings->list, *holding; (holding = *link);) {
        if (holding->memory && holding->memory->importer) {
            link = &holding->next;
            continue;
        }
        *link = holding->next;
        if (holding->memory)
            release(holding->memory);
        if (holding->event)
            TUTTI_GPU_TRY(destroy_event, holding->event);
        free(holding);
    }
    tutti_fd_close(holdings->listener);
}

/* One end of a pipe is left in the socket's queue, which nobody reads, and is closed with it. */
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

void tutti_holdings_await_importers(const struct tutti_holdings *holdings) {
    for (const struct tutti_holding *holding = holdings->list; holding; holding = holding->next)
        await_importer(holding->memory->importer);
}

void tutti_holdings_free(struct tutti_holdings *holdings) {
    for (struct tutti_holding *holding; (holding = holdings->list); free(holding)) {
        holdings->list = holding->next;
        release(holding->memory);
    }
    free(holdings);
}
