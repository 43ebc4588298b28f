#include "core/gpu/gpu.h"

#include "core/gpu/exit.h"
#include "core/transport/connection.h"
#include "core/util/backoff.h"

#define REPORT_INTERVAL (10 * TUTTI_MILLISECOND)
#define PATIENCE_AT_EXIT (2 * TUTTI_SECOND)

struct tutti_proxy {
    pthread_t thread;
    atomic_bool stopping, woken;
    _Atomic uint64_t quiet_sweeps;     /* sweeps that found nothing to send */
    _Atomic int64_t exit_at_last_call; /* the exit time, as of the exiting thread's last call */
    bool has_waited;
};

static bool read_header(const uint64_t *words, uint32_t flag, struct tutti_gpu_header *header) {
    uint32_t halves[TUTTI_GPU_HEADER_WORDS];
    for (int i = 0; i < TUTTI_GPU_HEADER_WORDS; i++) {
        uint64_t word = tutti_gpu_load(&words[i]);
        if (word >> 32 != flag)
            return false;
        halves[i] = (uint32_t)word;
    }
    memcpy(header, halves, sizeof *header);
    return true;
}

static void post_header(uint64_t *words, uint32_t flag, const struct tutti_envelope *envelope) {
    uint32_t halves[TUTTI_GPU_HEADER_WORDS] = {0};
    memcpy(halves, envelope, sizeof *envelope);
    for (int i = 0; i < TUTTI_GPU_HEADER_WORDS; i++)
        tutti_gpu_store(&words[i], TUTTI_GPU_WORD(halves[i], flag));
}

/* A receive is posted only once a kernel or the sender waits for it, so none is pending when the communicator ends. */
static bool begin_frame(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t channel, bool sends) {
    struct tutti_relay *relay = &conn->relays[channel][sends];
    size_t number = relay->frames % TUTTI_GPU_SLOTS;
    struct tutti_gpu_slot *slot = &tutti_gpu_connection_channel(conn, sends, channel)->slots[number];
    const uint64_t *wanted = tutti_gpu_connection_channel(conn, true, channel)->wanted;
    struct tutti_gpu_header header;
    if (sends ? !read_header(slot->header, TUTTI_GPU_FLAG(relay->frames), &header)
              : !read_header(wanted, TUTTI_GPU_WANT_FLAG(relay->frames), &header) &&
                    !tutti_stalls_take_frame(gpu, conn, channel, &header))
        return false;
    relay->transfer =
        (struct tutti_transfer){.conn = relay->net_conn, .size = tutti_min(header.detail, gpu->kernel.slot_bytes)};
    relay->transfer.data = header.detail <= TUTTI_GPU_SMALL_BYTES
                               ? (char *)slot->small
                               : tutti_gpu_connection_data(conn, sends, channel) + number * gpu->kernel.slot_bytes;
    memcpy(&relay->transfer.envelope, &header, sizeof relay->transfer.envelope);
    if (sends)
        tutti_stalls_begin_send(relay);
    return true;
}

static void end_frame(const struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t channel, bool sends) {
    struct tutti_relay *relay = &conn->relays[channel][sends];
    struct tutti_gpu_channel *own = tutti_gpu_connection_channel(conn, false, channel);
    uint64_t frame = relay->frames++;
    relay->busy = false;
    if (sends && conn->conn_index == TUTTI_COLLECTIVE_CONN)
        tutti_gpu_store(&gpu->kernel.status->relayed[channel],
                        tutti_gpu_load(&gpu->kernel.status->relayed[channel]) + 1);
    if (sends)
        tutti_gpu_store(&own->acknowledged, frame + 1);
    else
        post_header(own->slots[frame % TUTTI_GPU_SLOTS].header, TUTTI_GPU_FLAG(frame), &relay->transfer.envelope);
}

static bool relay_frames(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t channel, bool sends) {
    struct tutti_relay *relay = &conn->relays[channel][sends];
    if (!relay->busy && !(relay->busy = begin_frame(gpu, conn, channel, sends)))
        return false;
    enum tutti_progress progress = tutti_transfer_advance(&relay->transfer);
    if (progress != TUTTI_FAILED && relay->transfer.finished)
        end_frame(gpu, conn, channel, sends);
    else if (progress == TUTTI_IDLE && sends)
        tutti_stalls_check_send(gpu, conn, channel);
    return progress == TUTTI_MOVED;
}

struct sweep {
    bool networked, moved, sending;
};

static struct sweep sweep_connections(struct tutti_gpu *gpu) {
    struct sweep sweep = {0};
    for (int index = 0, count = gpu->connections.open_count; index < count; index++) {
        struct tutti_gpu_connection *conn = gpu->connections.open[index];
        if (conn->transport != TUTTI_GPU_NET)
            continue;
        sweep.networked = true;
        for (uint32_t i = 0; i < 2 * conn->channels && !tutti_health_result(gpu->health); i++) {
            uint64_t before = conn->relays[i / 2][true].frames;
            sweep.moved |= relay_frames(gpu, conn, i / 2, i % 2);
            sweep.sending |= conn->relays[i / 2][true].busy || conn->relays[i / 2][true].frames != before;
        }
    }
    return sweep;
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
    if (waiting_since != TUTTI_NEVER)
        tutti_stalls_note_waiting_kernels(now);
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

static void *serve(void *argument) {
    struct tutti_gpu *gpu = argument;
    struct tutti_proxy *proxy = gpu->proxy;
    struct tutti_backoff backoff = {0};
    for (int64_t next_reading = 0; !proxy->stopping && !tutti_health_result(gpu->health);) {
        struct sweep sweep = sweep_connections(gpu);
        if (!sweep.sending)
            proxy->quiet_sweeps++;
        int64_t now = tutti_now();
        if (now >= next_reading) {
            read_reports(gpu, now);
            next_reading = now + REPORT_INTERVAL;
        }
        if (!sweep.networked && !proxy->woken)
            tutti_sleep(REPORT_INTERVAL);
        else if (sweep.moved || atomic_exchange(&proxy->woken, false))
            backoff = (struct tutti_backoff){0};
        else
            tutti_backoff_wait(&backoff, true);
    }
    tutti_gpu_store(&gpu->kernel.status->stop, 1);
    release_streams_at_exit(gpu);
    return NULL;
}

ncclResult_t tutti_proxy_start(struct tutti_gpu *gpu) {
    gpu->proxy = calloc(1, sizeof *gpu->proxy);
    if (!gpu->proxy)
        return TUTTI_OUT_OF_MEMORY("the proxy");
    tutti_proxy_note_call(gpu->proxy);
    ncclResult_t result = tutti_thread_start(&gpu->proxy->thread, "tutti-proxy", serve, gpu);
    if (result) {
        free(gpu->proxy);
        gpu->proxy = NULL;
    }
    return result;
}

static void wake(struct tutti_proxy *proxy) {
    atomic_store_explicit(&proxy->woken, true, memory_order_relaxed);
}

void tutti_proxy_note_call(struct tutti_proxy *proxy) {
    tutti_exit_watch();
    if (tutti_exit_is_on_this_thread())
        proxy->exit_at_last_call = tutti_exit_time();
    wake(proxy);
}

/* Waits for two quiet sweeps, since the one that is under way may have missed the last frames. */
void tutti_proxy_drain(struct tutti_gpu *gpu, int64_t deadline) {
    struct tutti_backoff backoff = {0};
    uint64_t goal = gpu->proxy->quiet_sweeps + 2;
    while (gpu->proxy->quiet_sweeps < goal && !tutti_health_result(gpu->health) && tutti_now() < deadline) {
        wake(gpu->proxy);
        tutti_backoff_wait(&backoff, true);
    }
}

void tutti_proxy_stop(struct tutti_gpu *gpu) {
    if (!gpu->proxy)
        return;
    gpu->proxy->stopping = true;
    pthread_join(gpu->proxy->thread, NULL);
    free(gpu->proxy);
    gpu->proxy = NULL;
}
