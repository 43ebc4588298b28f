#include "core/gpu/ipc_thread.h"

#include "core/util/backoff.h"
#include "core/util/system.h"

#include <search.h>
#include <stdlib.h>

#define WAIT_FOR_END (250 * TUTTI_MILLISECOND)
#define WAIT_FOR_PEERS (50 * TUTTI_MILLISECOND)
#define WAIT_AT_EXIT (2 * TUTTI_SECOND)

/* An offer that has been mapped stays as the record of that. */
struct request {
    struct request *next;
    int rank;
    struct tutti_ipc_note note;
    void *mapping;
};

struct tutti_ipc_thread {
    struct tutti_resources *resources;
    void *mapped; /* a search tree of chores; the thread's own */
    atomic_bool awaits_peers;
    pthread_t thread;
    atomic_int owners;    /* the thread, and the communicator */
    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t changed;
    struct tutti_oob *oob;
    struct request *requests, **requests_end;
    bool dismissed;
};

static atomic_int serving_dismissed; /* and calling the runtime */
static atomic_bool exiting;

static int compare_imports(const void *first, const void *second) {
    const struct request *a = first, *b = second;
    return a->rank != b->rank ? a->rank - b->rank : (a->note.id > b->note.id) - (a->note.id < b->note.id);
}

static void unmap(void *argument) {
    struct request *remote_address = argument;
    TUTTI_GPU_TRY(close_import, remote_address->mapping);
    free(remote_address);
}

static void recall(struct tutti_ipc_thread *ipc_thread, struct request *request) {
    struct request **found = tfind(request, &ipc_thread->mapped, compare_imports),
                   *remote_address = found ? *found : NULL;
    if (remote_address) {
        tdelete(remote_address, &ipc_thread->mapped, compare_imports);
        unmap(remote_address);
    }
    free(request);
}

static void map(struct tutti_ipc_thread *ipc_thread, struct request *request) {
    bool works = TUTTI_GPU_TRY(import_memory, &request->mapping, request->note.handle, tutti_runtime.import_flags);
    struct tutti_ipc_note answer = {.action = TUTTI_IPC_ANSWER, .key = request->note.key, .id = request->note.id};
    if (!works) {
        answer.refusal = tutti_runtime_refusal();
    } else if (tsearch(request, &ipc_thread->mapped, compare_imports)) {
        answer.address = (uintptr_t)request->mapping;
    } else {
        TUTTI_GPU_TRY(close_import, request->mapping);
        answer.refusal = (struct tutti_refusal){"the peer is out of memory"};
    }
    pthread_mutex_lock(&ipc_thread->lock);
    if (ipc_thread->oob)
        tutti_oob_post(ipc_thread->oob, request->rank, TUTTI_GPU_IPC, &answer, sizeof answer);
    pthread_mutex_unlock(&ipc_thread->lock);
    if (!answer.address) {
        free(request);
        return;
    }
    tutti_log(NCCL_LOG_INFO, "GPU %d reads a registered buffer of rank %d in place", ipc_thread->resources->device,
              request->rank);
}

/* Null once there will be no more. */
static struct request *take_request(struct tutti_ipc_thread *ipc_thread) {
    pthread_mutex_lock(&ipc_thread->lock);
    while (!ipc_thread->requests && !ipc_thread->dismissed)
        pthread_cond_wait(&ipc_thread->changed, &ipc_thread->lock);
    struct request *request = ipc_thread->requests;
    if (request && !(ipc_thread->requests = request->next))
        ipc_thread->requests_end = &ipc_thread->requests;
    pthread_mutex_unlock(&ipc_thread->lock);
    return request;
}

static void disown(struct tutti_ipc_thread *ipc_thread) {
    if (atomic_fetch_sub(&ipc_thread->owners, 1) == 1)
        free(ipc_thread);
}

/* Peers may keep their communicators for any time, which must not hold up this process's exit. */
static void free_exported_memory(struct tutti_ipc_thread *ipc_thread) {
    ipc_thread->awaits_peers = true;
    serving_dismissed--;
    tutti_resources_await_importers(ipc_thread->resources);
    ipc_thread->awaits_peers = false;
    serving_dismissed++;
    if (exiting) { /* the runtime may be gone */
        serving_dismissed--;
        for (;;)
            tutti_sleep(TUTTI_SECOND);
    }
    tutti_resources_free(ipc_thread->resources);
}

static void *serve(void *argument) {
    struct tutti_ipc_thread *ipc_thread = argument;
    struct tutti_device_guard guard;
    bool entered = !tutti_device_enter(ipc_thread->resources->device, &guard);
    for (struct request *request; (request = take_request(ipc_thread));) {
        if (entered)
            (request->note.action == TUTTI_IPC_IMPORT ? map : recall)(ipc_thread, request);
        else
            free(request);
    }
    tutti_resources_free_unshared(ipc_thread->resources);
    tdestroy(ipc_thread->mapped, unmap);
    if (entered)
        tutti_device_leave(&guard);
    free_exported_memory(ipc_thread);
    serving_dismissed--;
    disown(ipc_thread);
    return NULL;
}

ncclResult_t tutti_ipc_thread_start(struct tutti_oob *oob, struct tutti_resources *resources,
                                    struct tutti_ipc_thread **started) {
    struct tutti_ipc_thread *ipc_thread = malloc(sizeof *ipc_thread);
    if (!ipc_thread)
        return TUTTI_OUT_OF_MEMORY("the IPC thread");
    *ipc_thread = (struct tutti_ipc_thread){.resources = resources,
                                            .owners = 2,
                                            .lock = PTHREAD_MUTEX_INITIALIZER,
                                            .changed = PTHREAD_COND_INITIALIZER,
                                            .oob = oob,
                                            .requests_end = &ipc_thread->requests};
    ncclResult_t result = tutti_thread_start(&ipc_thread->thread, "tutti-gpu-ipc", serve, ipc_thread);
    if (result)
        free(ipc_thread);
    else
        *started = ipc_thread;
    return result;
}

/* If memory runs out, an offer goes unanswered and a mapping stays to the end, neither of which is a failure. */
void tutti_ipc_thread_add(struct tutti_ipc_thread *ipc_thread, int from, const struct tutti_ipc_note *note) {
    struct request *request = malloc(sizeof *request);
    if (!request)
        return;
    *request = (struct request){.rank = from, .note = *note};
    pthread_mutex_lock(&ipc_thread->lock);
    *ipc_thread->requests_end = request;
    ipc_thread->requests_end = &request->next;
    pthread_cond_signal(&ipc_thread->changed);
    pthread_mutex_unlock(&ipc_thread->lock);
}

void tutti_ipc_thread_silence(struct tutti_ipc_thread *ipc_thread) {
    pthread_mutex_lock(&ipc_thread->lock);
    ipc_thread->oob = NULL;
    pthread_mutex_unlock(&ipc_thread->lock);
}

/* It is registered after the runtime's own handlers, and so runs before they take the runtime from under a IPC thread.
 */
static void await_ipc_threads(void) {
    struct tutti_backoff backoff = {0};
    exiting = true;
    while (serving_dismissed && tutti_runtime.fork_depth == tutti_fork_depth &&
           tutti_backoff_wait(&backoff, true) < WAIT_AT_EXIT) {
    }
}

void tutti_ipc_thread_dismiss(struct tutti_ipc_thread *ipc_thread) {
    static atomic_bool registered;
    struct tutti_backoff backoff = {0};
    serving_dismissed++;
    pthread_mutex_lock(&ipc_thread->lock);
    ipc_thread->dismissed = true;
    pthread_cond_signal(&ipc_thread->changed);
    pthread_mutex_unlock(&ipc_thread->lock);
    while (ipc_thread->owners > 1 &&
           tutti_backoff_wait(&backoff, true) < (ipc_thread->awaits_peers ? WAIT_FOR_PEERS : WAIT_FOR_END)) {
    }
    if (ipc_thread->owners > 1) {
        tutti_log(NCCL_LOG_INFO,
                  "the GPU is busy, or peers have its memory mapped, so that is freed in the background");
        pthread_detach(ipc_thread->thread);
        if (!atomic_exchange(&registered, true))
            atexit(await_ipc_threads);
    } else {
        pthread_join(ipc_thread->thread, NULL);
    }
    disown(ipc_thread);
}
