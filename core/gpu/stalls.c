#include "core/gpu/gpu.h"

/* A send has stalled after this, plus some nanoseconds per byte. Ranks are often late for a collective. */
#define MESSAGE_STALL (100 * TUTTI_MICROSECOND)
#define COLLECTIVE_STALL (10 * TUTTI_MILLISECOND)
#define STALL_PER_BYTE 4
#define RECENTLY (50 * TUTTI_MILLISECOND)

/* This covers all communicators, since one's kernel may keep another's receive from starting. */
static _Atomic int64_t kernels_waited_at;

void tutti_stalls_note_waiting_kernels(int64_t now) {
    kernels_waited_at = now;
}

void tutti_stalls_begin_send(struct tutti_relay *relay) {
    relay->stalls_at = 0;
    relay->stall.frames[relay->frames % TUTTI_GPU_SLOTS] =
        (struct tutti_frame_head){relay->transfer.envelope, relay->transfer.size};
}

static void tell(const struct tutti_gpu_connection *conn, struct tutti_stall stall, bool has_no_room) {
    stall.conn_index = (uint16_t)conn->conn_index;
    stall.has_no_room = has_no_room;
    tutti_oob_post(conn->gpu->peers->oob, conn->peer->rank, TUTTI_GPU_STALL, &stall, sizeof stall);
}

void tutti_stalls_check_send(const struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t channel) {
    struct tutti_relay *relay = &conn->relays[channel][true];
    if (relay->stalls_at == TUTTI_NEVER) {
        if (relay->refused_frames == relay->frames + 1)
            tutti_gpu_store(&tutti_gpu_connection_channel(conn, false, channel)->excused,
                            relay->frames + TUTTI_GPU_SLOTS);
        return;
    }
    int64_t now = tutti_now();
    if (!relay->stalls_at)
        relay->stalls_at = now + (conn->conn_index == TUTTI_SEND_RECV_CONN ? MESSAGE_STALL : COLLECTIVE_STALL) +
                           (int64_t)relay->transfer.size * STALL_PER_BYTE;
    if (now < relay->stalls_at)
        return;
    relay->stall.number = relay->frames;
    relay->stall.channel = channel;
    tell(conn, relay->stall, false);
    relay->stalls_at = TUTTI_NEVER;
}

/* Frames that the network has buffered come before the one that stalled. The kernel compares their signatures. */
bool tutti_stalls_take_frame(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t channel,
                             struct tutti_gpu_header *header) {
    struct tutti_relay *relay = &conn->relays[channel][false];
    if (relay->stalled_frames <= relay->frames)
        return false;
    pthread_mutex_lock(&gpu->connections.stall_lock);
    struct tutti_stall stall = relay->stall;
    pthread_mutex_unlock(&gpu->connections.stall_lock);
    if (stall.number <
        tutti_gpu_load(&tutti_gpu_connection_channel(conn, true, channel)->acknowledged) + TUTTI_GPU_SLOTS) {
        const struct tutti_frame_head *next = &stall.frames[relay->frames % TUTTI_GPU_SLOTS];
        memcpy(header, &next->envelope, sizeof next->envelope);
        header->detail = next->size;
        return true;
    }
    if (conn->conn_index == TUTTI_SEND_RECV_CONN && relay->refused_frames <= stall.number &&
        tutti_now() - kernels_waited_at < RECENTLY) {
        relay->refused_frames = stall.number + 1;
        tell(conn, stall, true);
    }
    return false;
}

bool tutti_stalls_on_message(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    struct tutti_gpu *gpu = owner;
    const struct tutti_stall *stall = payload;
    if (!gpu->started)
        return true;
    struct tutti_gpu_connection *conn =
        stall->conn_index < TUTTI_CONN_KINDS ? gpu->connections.peers[from->rank].conns[stall->conn_index] : NULL;
    if (!conn || stall->channel >= gpu->kernel.channels)
        return false;
    struct tutti_relay *relay = &conn->relays[stall->channel][stall->has_no_room != 0];
    pthread_mutex_lock(&gpu->connections.stall_lock);
    if (stall->has_no_room && stall->number >= relay->refused_frames) {
        relay->refused_frames = stall->number + 1;
    } else if (!stall->has_no_room && stall->number >= relay->stalled_frames) {
        relay->stall = *stall;
        relay->stalled_frames = stall->number + 1;
    }
    pthread_mutex_unlock(&gpu->connections.stall_lock);
    return true;
}
