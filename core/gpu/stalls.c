#include "core/gpu/stalls.h"

#include "core/gpu/proxy.h"

/* A send has stalled after this, plus some nanoseconds per byte. Ranks are often late for a collective. */
#define MESSAGE_STALL (100 * TUTTI_MICROSECOND)
#define COLLECTIVE_STALL (10 * TUTTI_MILLISECOND)
#define STALL_PER_BYTE 4
#define RECENTLY (50 * TUTTI_MILLISECOND)

/* Of any communicator, since one's kernel may keep another's receive from starting. */
static _Atomic int64_t kernels_waited_at;

void tutti_stalls_note_waiting_kernels(int64_t now) {
    kernels_waited_at = now;
}

void tutti_stalls_begin_send(struct tutti_relay *relay) {
    relay->stalls_at = 0;
    relay->stall.frames[relay->frames % TUTTI_GPU_SLOTS] =
        (struct tutti_frame_head){relay->transfer.envelope, relay->transfer.size};
}

static void tell(const struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn, uint32_t step,
                 const struct tutti_stall *stall) {
    struct tutti_gpu_connection_note note = {.conn_index = conn->conn_index, .step = step, .stall = *stall};
    tutti_oob_post(gpu->peers->oob, conn->peer->rank, TUTTI_GPU_CONNECTION, &note, sizeof note);
}

void tutti_stalls_heed_send(const struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t channel) {
    struct tutti_relay *relay = &conn->relays[channel][true];
    if (relay->stalls_at == TUTTI_NEVER) {
        if (relay->refused_frames == relay->frames + 1)
            tutti_gpu_post(&tutti_gpu_connection_channel(conn, false, channel)->excused,
                           relay->frames + TUTTI_GPU_SLOTS);
        return;
    }
    int64_t now = tutti_now();
    if (!relay->stalls_at)
        relay->stalls_at = now + (conn->conn_index == TUTTI_P2P_CONN ? MESSAGE_STALL : COLLECTIVE_STALL) +
                           (int64_t)relay->transfer.size * STALL_PER_BYTE;
    if (now < relay->stalls_at)
        return;
    relay->stall.number = relay->frames;
    relay->stall.channel = channel;
    tell(gpu, conn, TUTTI_GPU_CONNECTION_STALL, &relay->stall);
    relay->stalls_at = TUTTI_NEVER;
}

/* Frames that the network has buffered come before the one that stalled. The kernel compares their signatures. */
bool tutti_stalls_take_frame(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t channel,
                             struct tutti_gpu_header *header) {
    struct tutti_relay *relay = &conn->relays[channel][false];
    if (relay->stalled_frames <= relay->frames)
        return false;
    pthread_mutex_lock(&gpu->lock);
    struct tutti_stall stall = relay->stall;
    pthread_mutex_unlock(&gpu->lock);
    if (stall.number <
        tutti_gpu_poll(&tutti_gpu_connection_channel(conn, true, channel)->acknowledged) + TUTTI_GPU_SLOTS) {
        const struct tutti_frame_head *next = &stall.frames[relay->frames % TUTTI_GPU_SLOTS];
        memcpy(header, &next->envelope, sizeof next->envelope);
        header->detail = next->size;
        return true;
    }
    if (conn->conn_index == TUTTI_P2P_CONN && relay->refused_frames <= stall.number &&
        tutti_now() - kernels_waited_at < RECENTLY) {
        relay->refused_frames = stall.number + 1;
        tell(gpu, conn, TUTTI_GPU_CONNECTION_NO_ROOM, &stall);
    }
    return false;
}

bool tutti_stalls_on_note(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn,
                          const struct tutti_gpu_connection_note *note) {
    const struct tutti_stall *stall = &note->stall;
    if (stall->channel >= (uint32_t)gpu->most_blocks)
        return false;
    struct tutti_relay *relay = &conn->relays[stall->channel][note->step == TUTTI_GPU_CONNECTION_NO_ROOM];
    pthread_mutex_lock(&gpu->lock);
    if (note->step == TUTTI_GPU_CONNECTION_NO_ROOM && stall->number >= relay->refused_frames) {
        relay->refused_frames = stall->number + 1;
    } else if (note->step == TUTTI_GPU_CONNECTION_STALL && stall->number >= relay->stalled_frames) {
        relay->stall = *stall;
        relay->stalled_frames = stall->number + 1;
    }
    pthread_mutex_unlock(&gpu->lock);
    return true;
}
