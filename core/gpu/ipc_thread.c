#include "core/gpu/ipc_thread.h"

#include "core/gpu/gpu.h"
#include "core/util/backoff.h"
#include "plugins/common/descriptor.h"

#define WAIT_FOR_END (250 * TUTTI_MILLISECOND)
#define WAIT_FOR_PEERS (50 * TUTTI_MILLISECOND)
#define WAIT_AT_EXIT (2 * TUTTI_SECOND)

struct request {
    TAILQ_ENTRY(request) node;
    int rank;
    struct tutti_ipc_note note;
    struct tutti_fd_socket *fd_socket;
    bool is_errand; /* which has only the next member */
    void (*then)(struct tutti_resources *resources);
    hipFunction_t kernel; /* if it is set, the request is to launch that */
    struct tutti_gpu_wait_signal arguments;
};

struct tutti_ipc_thread {
    struct tutti_resources *resources;
    struct tutti_imports imports; /* this and the next are the thread's own */
    hipStream_t stream;
    atomic_bool awaits_peers;
    atomic_bool has_errand; /* clearing it publishes the next */
    hipError_t errand_error;
    pthread_t thread;
    atomic_int owners;    /* the thread, and the communicator */
    pthread_mutex_t lock; /* guards the fields below */
    pthread_cond_t changed;
    struct tutti_oob *oob;
    TAILQ_HEAD(, request) requests;
    bool dismissed;
};

static atomic_int serving_dismissed; /* dismissed threads that may still call the runtime */
static atomic_bool exiting;

/* The socket closes with the communicator, like the out-of-band network. */
static int take_descriptor(struct tutti_ipc_thread *ipc, const struct request *request) {
    pthread_mutex_lock(&ipc->lock);
    int fd = ipc->oob && request->note.descriptor
                 ? tutti_fd_socket_take_fd(request->fd_socket, tutti_name_descriptor(request->rank, &request->note))
                 : -1;
    pthread_mutex_unlock(&ipc->lock);
    return fd;
}

static void map(struct tutti_ipc_thread *ipc, const struct request *request) {
    struct tutti_ipc_note answer;
    const int fd = take_descriptor(ipc, request);
    const bool answers = tutti_imports_add(&ipc->imports, request->rank, &request->note, fd, &answer);
    tutti_fd_close(fd);
    pthread_mutex_lock(&ipc->lock);
    if (answers && ipc->oob)
        tutti_oob_post(ipc->oob, request->rank, TUTTI_GPU_IPC, &answer, sizeof answer);
    pthread_mutex_unlock(&ipc->lock);
}

static void run_errand(struct tutti_ipc_thread *ipc, const struct request *request) {
    ipc->errand_error = tutti_runtime.await_device();
    if (!ipc->errand_error && request->then)
        request->then(ipc->resources);
    ipc->has_errand = false;
}

static void land(struct tutti_ipc_thread *ipc, struct request *request) {
    ncclResult_t result =
        ipc->stream ? ncclSuccess : TUTTI_GPU_CALL(create_stream, &ipc->stream, TUTTI_GPU_STREAM_NON_BLOCKING);
    if (!result)
        result =
            tutti_runtime_check(tutti_runtime_launch(&(struct tutti_dispatch){
                                    request->kernel, 1, request->arguments.threads, ipc->stream, &request->arguments}),
                                tutti_runtime.names.launch);
    pthread_mutex_lock(&ipc->lock);
    if (result && ipc->oob)
        tutti_health_escalate(ipc->oob->health, result);
    pthread_mutex_unlock(&ipc->lock);
}

/* Waits for the next request. Returns null once the thread is dismissed and the queue is empty. */
static struct request *take_request(struct tutti_ipc_thread *ipc) {
    pthread_mutex_lock(&ipc->lock);
    while (TAILQ_EMPTY(&ipc->requests) && !ipc->dismissed)
        pthread_cond_wait(&ipc->changed, &ipc->lock);
    struct request *request = TUTTI_POP(&ipc->requests, node);
    pthread_mutex_unlock(&ipc->lock);
    return request;
}

static void disown(struct tutti_ipc_thread *ipc) {
    if (atomic_fetch_sub(&ipc->owners, 1) == 1)
        free(ipc);
}

/* Peers may keep their communicators for any time, which must not hold up this process's exit. */
static void free_exported_memory(struct tutti_ipc_thread *ipc) {
    ipc->awaits_peers = true;
    serving_dismissed--;
    tutti_resources_await_importers(ipc->resources);
    ipc->awaits_peers = false;
    serving_dismissed++;
    if (exiting) { /* the runtime may be gone */
        serving_dismissed--;
        for (;;)
            tutti_sleep(TUTTI_SECOND);
    }
    tutti_resources_free(ipc->resources);
}

static void *serve(void *argument) {
    struct tutti_ipc_thread *ipc = argument;
    struct tutti_device_guard guard;
    bool entered = !tutti_device_enter(ipc->resources->device, &guard);
    for (struct request *request; (request = take_request(ipc)); free(request)) {
        if (request->is_errand)
            run_errand(ipc, request);
        else if (entered && request->kernel)
            land(ipc, request);
        else if (entered && request->note.action == TUTTI_IPC_UNMAP)
            tutti_imports_remove(&ipc->imports, request->rank, request->note.id);
        else if (entered)
            map(ipc, request);
    }
    if (ipc->stream)
        TUTTI_GPU_TRY(destroy_stream, ipc->stream);
    tutti_resources_free_unshared(ipc->resources);
    tutti_imports_clear(&ipc->imports);
    if (entered)
        tutti_device_leave(&guard);
    free_exported_memory(ipc);
    serving_dismissed--;
    disown(ipc);
    return NULL;
}

ncclResult_t tutti_ipc_thread_start(struct tutti_oob *oob, struct tutti_resources *resources,
                                    struct tutti_ipc_thread **started) {
    struct tutti_ipc_thread *ipc = malloc(sizeof *ipc);
    if (!ipc)
        return TUTTI_OUT_OF_MEMORY("the IPC thread");
    *ipc = (struct tutti_ipc_thread){.resources = resources,
                                     .imports.device = resources->device,
                                     .owners = 2,
                                     .lock = PTHREAD_MUTEX_INITIALIZER,
                                     .changed = PTHREAD_COND_INITIALIZER,
                                     .oob = oob,
                                     .requests = TAILQ_HEAD_INITIALIZER(ipc->requests)};
    ncclResult_t result = tutti_thread_start(&ipc->thread, "tutti-gpu-ipc", serve, ipc);
    if (result)
        free(ipc);
    else
        *started = ipc;
    return result;
}

static bool enqueue(struct tutti_ipc_thread *ipc, const struct request *given) {
    struct request *request = malloc(sizeof *request);
    if (!request)
        return false;
    *request = *given;
    pthread_mutex_lock(&ipc->lock);
    TAILQ_INSERT_TAIL(&ipc->requests, request, node);
    pthread_cond_signal(&ipc->changed);
    pthread_mutex_unlock(&ipc->lock);
    return true;
}

/* If memory runs out, an import goes unanswered or a mapping stays to the end, neither of which is a failure. */
void tutti_ipc_thread_add(struct tutti_ipc_thread *ipc, int from, const struct tutti_ipc_note *note,
                          struct tutti_fd_socket *fd_socket) {
    enqueue(ipc, &(struct request){.rank = from, .note = *note, .fd_socket = fd_socket});
}

ncclResult_t tutti_ipc_thread_await_device(struct tutti_ipc_thread *ipc, struct tutti_health *health,
                                           void (*then)(struct tutti_resources *resources)) {
    struct tutti_backoff backoff = {0};
    ipc->has_errand = true;
    if (!enqueue(ipc, &(struct request){.is_errand = true, .then = then}))
        return TUTTI_OUT_OF_MEMORY("a request to the IPC thread");
    while (ipc->has_errand && !tutti_health_result(health))
        tutti_backoff_wait(&backoff, true);
    ncclResult_t result = tutti_health_report(health);
    return result ? result : tutti_runtime_check(ipc->errand_error, tutti_runtime.names.await_device);
}

bool tutti_ipc_thread_land(struct tutti_ipc_thread *ipc, hipFunction_t kernel,
                           const struct tutti_gpu_wait_signal *arguments) {
    return enqueue(ipc, &(struct request){.kernel = kernel, .arguments = *arguments});
}

void tutti_ipc_thread_silence(struct tutti_ipc_thread *ipc) {
    pthread_mutex_lock(&ipc->lock);
    ipc->oob = NULL;
    pthread_mutex_unlock(&ipc->lock);
}

/* This handler is registered after the runtime's, and so runs before they tear down the runtime under an IPC thread. */
static void await_ipc_threads(void) {
    struct tutti_backoff backoff = {0};
    exiting = true;
    while (serving_dismissed && tutti_runtime.fork_depth == tutti_fork_depth &&
           tutti_backoff_wait(&backoff, true) < WAIT_AT_EXIT) {
    }
}

void tutti_ipc_thread_dismiss(struct tutti_ipc_thread *ipc) {
    static atomic_bool registered;
    struct tutti_backoff backoff = {0};
    serving_dismissed++;
    pthread_mutex_lock(&ipc->lock);
    ipc->dismissed = true;
    pthread_cond_signal(&ipc->changed);
    pthread_mutex_unlock(&ipc->lock);
    while (ipc->owners > 1 &&
           tutti_backoff_wait(&backoff, true) < (ipc->awaits_peers ? WAIT_FOR_PEERS : WAIT_FOR_END)) {
    }
    if (ipc->owners > 1) {
        tutti_log(NCCL_LOG_INFO,
                  "the GPU is busy, or peers have its memory mapped, so that is freed in the background");
        pthread_detach(ipc->thread);
        if (!atomic_exchange(&registered, true))
            atexit(await_ipc_threads);
    } else {
        pthread_join(ipc->thread, NULL);
    }
    disown(ipc);
}
