#include "core/gpu/gpu.h"

#include "core/gpu/exit.h"
#include "core/gpu/relay.h"
#include "core/topo/cpus.h"
#include "core/util/backoff.h"

#include <sched.h>
#include <sys/prctl.h>

#define REPORT_INTERVAL (10 * TUTTI_MILLISECOND)
#define PATIENCE_AT_EXIT (2 * TUTTI_SECOND)

/* While a kernel may need it, the proxy spins. If nothing has moved for this long, it takes very short naps instead. */
#define SPIN_TIME TUTTI_SECOND
#define NAP (20 * TUTTI_MICROSECOND)

struct tutti_proxy {
    pthread_t thread;
    atomic_bool stopping;
    _Atomic int64_t exit_at_last_call; /* the exit time, as of the exiting thread's last call */
    bool has_waited;

    pthread_mutex_t lock; /* of the jobs */
    TAILQ_HEAD(, tutti_job) jobs;
    atomic_size_t job_count; /* of those that are not retired */
    _Atomic uint64_t jobs_added;
    uint64_t ended_watches; /* as of the last search for jobs to retire */

    /* A job is released when its kernel may end. It is over when the kernel has read what it received too. */
    struct tutti_job *_Atomic running;
    uint64_t launches;
    TAILQ_HEAD(, tutti_relay) relays;
    struct tutti_transfer settling;
    bool is_released;
};

static void begin_job(struct tutti_gpu *gpu, uint64_t name) {
    struct tutti_proxy *proxy = gpu->proxy;
    pthread_mutex_lock(&proxy->lock);                 /* so that all of the job is seen */
    struct tutti_job *job = (struct tutti_job *)name; /* NOLINT(performance-no-int-to-ptr) */
    proxy->running = job;
    pthread_mutex_unlock(&proxy->lock);
    proxy->job_count += job->is_retired;
    job->is_retired = proxy->is_released = false;
    proxy->launches++;
    for (size_t first = 0, count; first < job->run_count; first += count) {
        count = first ? 1 : tutti_max(job->collective_count, 1);
        struct tutti_relay *relay = tutti_relay_create(gpu, job, proxy->launches, &job->runs[first], count);
        if (!relay) {
            tutti_health_fail(gpu->health, ncclSystemError, "out of memory for the proxy");
            return;
        }
        TAILQ_INSERT_TAIL(&proxy->relays, relay, node);
    }
}

static void end_job(struct tutti_gpu *gpu) {
    struct tutti_proxy *proxy = gpu->proxy;
    struct tutti_job *job = proxy->running;
    proxy->running = NULL;
    if (job->is_captured)
        return;
    pthread_mutex_lock(&proxy->lock);
    TAILQ_REMOVE(&proxy->jobs, job, node);
    pthread_mutex_unlock(&proxy->lock);
    proxy->job_count--;
    tutti_job_free(gpu, job);
}

/* A kernel may still name a job whose graph has ended (graph_watch.h), so the job is not freed. */
static void retire_jobs(struct tutti_gpu *gpu) {
    struct tutti_proxy *proxy = gpu->proxy;
    const uint64_t ended = tutti_ended_graph_watches;
    if (ended == proxy->ended_watches)
        return;
    bool is_complete = true;
    pthread_mutex_lock(&proxy->lock);
    TUTTI_FOR_EACH (job, &proxy->jobs, node) {
        if (!job->watch || !tutti_graph_has_ended(job->watch))
            continue;
        if (job == proxy->running) {
            is_complete = false;
        } else {
            tutti_job_retire(gpu, job);
            proxy->job_count--;
        }
    }
    pthread_mutex_unlock(&proxy->lock);
    if (is_complete)
        proxy->ended_watches = ended;
}

static struct tutti_gpu_connection *connection_for(const struct tutti_gpu *gpu, const struct tutti_connection *conn) {
    return gpu->connections.peers[conn->peer->rank].conns[conn->conn_index - TUTTI_CONN_KINDS];
}

/* Returns whether the job's small sends are all on their way. */
static bool settle(struct tutti_gpu *gpu, int64_t now) {
    struct tutti_engine *engine = gpu->peers->engines[TUTTI_GPU_ENGINE];
    struct tutti_transfer *wait = &gpu->proxy->settling;
    for (uint32_t index = TUTTI_CONN_KINDS; index < TUTTI_CONNS_PER_PEER;) {
        if (!wait->conn || wait->finished)
            *wait = (struct tutti_transfer){
                tutti_engine_has_work(engine) ? tutti_engine_find_unsettled(engine, index) : NULL, .settles = true};
        index += !wait->conn;
        if (!wait->conn)
            continue;
        struct tutti_gpu_network *network = connection_for(gpu, wait->conn)->network;
        wait->envelope.signature = network->waits[true].call;
        tutti_relay_poll(network, wait, now);
        if (!wait->finished)
            return false;
    }
    return true;
}

static bool run_job(struct tutti_gpu *gpu, int64_t now) {
    struct tutti_proxy *proxy = gpu->proxy;
    bool moved = false, has_network_work = false;
    uint64_t name = proxy->running ? 0 : tutti_gpu_load(&gpu->kernel.status->job);
    if (name)
        begin_job(gpu, name);
    if (!proxy->running)
        return false;
    TUTTI_FOR_EACH_SAFE (relay, &proxy->relays, node) {
        moved |= tutti_relay_advance(relay, now);
        has_network_work |= tutti_relay_has_network_work(relay);
        if (tutti_relay_is_over(relay)) {
            TAILQ_REMOVE(&proxy->relays, relay, node);
            free(relay);
        }
    }
    if (!proxy->is_released && !has_network_work && !tutti_health_result(gpu->health) && settle(gpu, now)) {
        tutti_gpu_store(&gpu->kernel.status->job, 0);
        moved = proxy->is_released = true;
    }
    if (proxy->is_released && TAILQ_EMPTY(&proxy->relays))
        end_job(gpu);
    return moved;
}

/* The running job must have announced all its own receives. A slot holds a collective's piece only up to some ranks. */
static bool may_receive_early(const struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn) {
    const struct tutti_net_sizes *sizes = &gpu->backend.plans.topology.sizes;
    const struct tutti_relay *first = TAILQ_FIRST(&gpu->proxy->relays);
    if (!conn->open || !conn->network)
        return false;
    if (conn->conn_index == TUTTI_SEND_RECV_CONN)
        return !conn->network->is_receiving;
    return sizes->message_piece == sizes->piece && !(first && first->run < first->end && first->run->passes);
}

/* Only the connections that have work are touched. */
static bool sweep(struct tutti_gpu *gpu, int64_t now) {
    struct tutti_engine *engine = gpu->peers->engines[TUTTI_GPU_ENGINE];
    bool moved = run_job(gpu, now);
    if (tutti_engine_has_work(engine))
        moved |= tutti_engine_sweep(engine);
    const struct tutti_connection *stuck = tutti_engine_next_stuck(engine);
    struct tutti_gpu_connection *conn = stuck ? connection_for(gpu, stuck) : NULL;
    return (conn && may_receive_early(gpu, conn) && tutti_relay_receive_early(gpu, conn)) || moved;
}

/* Returns when the process began to exit; or 0 if it has not, or if an exit handler has used the communicator since. */
static int64_t exiting_since(const struct tutti_proxy *proxy) {
    int64_t since = tutti_exit_time();
    return since == proxy->exit_at_last_call ? 0 : since;
}

/* The runtime's exit handlers wait for the device, so a kernel that still waits for its peers during the exit is
 * failed. The grace period lets peers that are only a little late get their data. */
static void read_reports(struct tutti_gpu *gpu, int64_t now) {
    int64_t waiting_since = tutti_gpu_read_reports(gpu), exit_time = exiting_since(gpu->proxy);

    if (waiting_since != TUTTI_NEVER && !gpu->proxy->has_waited) {
        gpu->proxy->has_waited = true;
        tutti_exit_watch_anew();
    }
    if (exit_time && now - exit_time > PATIENCE_AT_EXIT && now - PATIENCE_AT_EXIT > waiting_since)
        tutti_health_fail(gpu->health, ncclRemoteError, "exited while a call on the GPU was waiting for its peers");
}

/* A failed kernel holds its stream until the program asks for the error, which a program that exits never does. */
static void release_streams_at_exit(struct tutti_gpu *gpu) {
    if (!gpu->proxy->stopping)
        tutti_exit_watch_anew();
    while (!gpu->proxy->stopping) {
        if (exiting_since(gpu->proxy) && !tutti_gpu_load(&gpu->kernel.status->release)) {
            tutti_health_print(gpu->health);
            tutti_gpu_store(&gpu->kernel.status->release, 1);
        }
        tutti_sleep(REPORT_INTERVAL);
    }
}

static void move_near_device(const struct tutti_gpu *gpu) {
    const struct tutti_network *network = gpu->peers->network;
    const struct tutti_plan_cache *plans = &gpu->backend.plans;
    for (int i = 0; i < network->usable_count && plans->topology.networked; i++)
        if (network->nics[i].rail == __builtin_ctz(plans->topology.rails.devices[plans->rank]))
            tutti_cpus_move_near(&network->nics[i]);
}

/* A kernel cannot wake a thread. Where ranks share CPUs, spinning would take the time of those that have work. */
static void rest(struct tutti_gpu *gpu, struct tutti_backoff *backoff, int64_t idle_time) {
    struct tutti_engine *engine = gpu->peers->engines[TUTTI_GPU_ENGINE];
    if (!gpu->proxy->job_count || gpu->suspension.is_detached)
        tutti_engine_sleep(engine, tutti_engine_has_work(engine) ? TUTTI_MILLISECOND : REPORT_INTERVAL);
    else if (gpu->backend.context->oversubscribed)
        tutti_backoff_wait(backoff, true);
    else if (idle_time < SPIN_TIME)
        sched_yield();
    else
        tutti_sleep(NAP);
}

static void *serve(void *argument) {
    struct tutti_gpu *gpu = argument;
    struct tutti_proxy *proxy = gpu->proxy;
    struct tutti_backoff backoff = {0};
    uint64_t jobs_seen = 0;
    prctl(PR_SET_TIMERSLACK, 1ul); /* or a nap would last 50 microseconds more */
    move_near_device(gpu);
    for (int64_t next_reading = 0, moved_at = 0; !proxy->stopping && !tutti_health_result(gpu->health);) {
        const int64_t now = tutti_now();
        const bool moved = sweep(gpu, now) || jobs_seen != proxy->jobs_added;
        if (now >= next_reading) {
            read_reports(gpu, now);
            retire_jobs(gpu);
            tutti_exports_collect(gpu);
            next_reading = now + REPORT_INTERVAL;
        }
        if (moved) {
            jobs_seen = proxy->jobs_added;
            backoff = (struct tutti_backoff){0};
            moved_at = now;
        } else {
            rest(gpu, &backoff, now - moved_at);
        }
    }
    if (tutti_health_result(gpu->health))
        tutti_engine_close(gpu->peers->engines[TUTTI_GPU_ENGINE]);
    tutti_gpu_store(&gpu->kernel.status->let_go, 1);
    tutti_gpu_store(&gpu->kernel.status->stop, 1);
    release_streams_at_exit(gpu);
    return NULL;
}

ncclResult_t tutti_proxy_start(struct tutti_gpu *gpu) {
    gpu->proxy = calloc(1, sizeof *gpu->proxy);
    if (!gpu->proxy)
        return TUTTI_OUT_OF_MEMORY("the proxy");
    gpu->proxy->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    TAILQ_INIT(&gpu->proxy->jobs);
    TAILQ_INIT(&gpu->proxy->relays);
    tutti_proxy_note_call(gpu->proxy);
    ncclResult_t result = tutti_thread_start(&gpu->proxy->thread, "tutti-proxy", serve, gpu);
    if (result) {
        free(gpu->proxy);
        gpu->proxy = NULL;
    }
    return result;
}

void tutti_proxy_add_job(struct tutti_gpu *gpu, struct tutti_job *job) {
    struct tutti_proxy *proxy = gpu->proxy;
    pthread_mutex_lock(&proxy->lock);
    TAILQ_INSERT_TAIL(&proxy->jobs, job, node);
    pthread_mutex_unlock(&proxy->lock);
    proxy->jobs_added++;
    if (!proxy->job_count++)
        tutti_engine_wake(gpu->peers->engines[TUTTI_GPU_ENGINE]);
}

bool tutti_proxy_is_idle(const struct tutti_proxy *proxy) {
    return !proxy->running;
}

void tutti_proxy_wake(struct tutti_gpu *gpu) {
    pthread_mutex_lock(&gpu->proxy->lock);
    tutti_engine_wake(gpu->peers->engines[TUTTI_GPU_ENGINE]);
    pthread_mutex_unlock(&gpu->proxy->lock);
}

void tutti_proxy_note_call(struct tutti_proxy *proxy) {
    tutti_exit_watch();
    if (tutti_exit_is_on_this_thread())
        proxy->exit_at_last_call = tutti_exit_time();
}

void tutti_proxy_stop(struct tutti_gpu *gpu) {
    if (!gpu->proxy)
        return;
    gpu->proxy->stopping = true;
    tutti_engine_wake(gpu->peers->engines[TUTTI_GPU_ENGINE]);
    pthread_join(gpu->proxy->thread, NULL);
    tutti_exports_stop(gpu);
    TUTTI_FREE_ALL(&gpu->proxy->relays, node);
    for (struct tutti_job *job; (job = TUTTI_POP(&gpu->proxy->jobs, node));)
        tutti_job_free(gpu, job);
    free(gpu->proxy);
    gpu->proxy = NULL;
}
