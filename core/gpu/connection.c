#include "core/gpu/connection.h"

#include "core/bootstrap/peer_info.h"
#include "core/gpu/gpudirect.h"
#include "core/gpu/launch.h"
#include "core/gpu/stalls.h"
#include "core/transport/connection.h"
#include "core/transport/departure.h"
#include "core/transport/memory.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { PAGE_BYTES = 4096 };

struct tutti_gpu_connection *tutti_gpu_connection_find(struct tutti_gpu *gpu, int rank,
                                                       enum tutti_conn_index conn_index) {
    struct tutti_peer *peer = tutti_peers_get(gpu->peers, rank);
    struct tutti_gpu_connection *conn = peer ? peer->gpu_conns[conn_index] : NULL;
    if (conn || !peer)
        return conn;
    pthread_mutex_lock(&gpu->lock);
    conn = peer->gpu_conns[conn_index];
    if (!conn && (conn = calloc(1, sizeof *conn + (size_t)gpu->most_blocks * sizeof *conn->relays))) {
        conn->peer = peer;
        conn->conn_index = conn_index;
        conn->next = gpu->gpu_conns;
        peer->gpu_conns[conn_index] = gpu->gpu_conns = conn;
    }
    pthread_mutex_unlock(&gpu->lock);
    if (!conn)
        tutti_health_fail(gpu->health, ncclSystemError, "out of memory for the GPU's link with rank %d", rank);
    return conn;
}

bool tutti_gpu_connection_on_note(struct tutti_gpu *gpu, int from, const struct tutti_gpu_connection_note *note) {
    if (note->conn_index >= TUTTI_CONN_KINDS || note->step > TUTTI_GPU_CONNECTION_NO_ROOM)
        return false;
    struct tutti_gpu_connection *conn = tutti_gpu_connection_find(gpu, from, (enum tutti_conn_index)note->conn_index);
    if (conn && note->step >= TUTTI_GPU_CONNECTION_STALL)
        return tutti_stalls_on_note(gpu, conn, note);
    if (!conn || conn->heard >> note->step & 1)
        return false;
    conn->notes[note->step] = *note;
    conn->notes[note->step].refusal.text[sizeof note->refusal.text - 1] = '\0';
    conn->heard |= 1u << note->step;
    return true;
}

static size_t channels_bytes(const struct tutti_gpu_connection *conn) {
    return (conn->channels * sizeof(struct tutti_gpu_channel) + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

static size_t end_bytes(const struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn) {
    return channels_bytes(conn) + tutti_gpu_connection_data_bytes(gpu, conn);
}

/* ---- Within a host ---- */

static struct tutti_fd_name name_memory(const struct tutti_gpu_connection *conn, int sender) {
    return (struct tutti_fd_name){sender, (int16_t)tutti_gpu_conn_index(conn->conn_index, 0), .writable = true};
}

static bool refuse(struct tutti_gpu_connection *conn, const char *reason) {
    snprintf(conn->refusals[conn->transport].text, sizeof conn->refusals->text, "%s", reason);
    return false;
}

static bool pass_refusal_on(struct tutti_gpu_connection *conn) {
    return refuse(conn, tutti_runtime_refusal().text);
}

static bool offer_device_memory(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn,
                                struct tutti_gpu_connection_note *note) {
    if (note->p2p_disable)
        return false;
    if (tutti_random(&note->key, sizeof note->key))
        return refuse(conn, "the system gives no random numbers");
    conn->record.key = note->key |= 1;
    conn->own = tutti_resources_try_coherent(gpu->resources, end_bytes(gpu, conn));
    if (!conn->own)
        return pass_refusal_on(conn);
    note->memory_id = conn->own->id;
    if (tutti_in_same_process(gpu->peers->oob, conn->peer->rank))
        return true;
    note->resources = tutti_resources_name(gpu->resources);
    return TUTTI_GPU_TRY(export_memory, &note->handle, conn->own->pointer) || pass_refusal_on(conn);
}

/* A peer's GPU that this process cannot see may still be mapped. An import brings the access that it needs, while
 * enabling peer access would, on CUDA, make a context on the peer's GPU. */
static bool attach_device_memory(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn,
                                 const struct tutti_gpu_connection_note *note) {
    const struct tutti_device *own = &gpu->device;
    int other = tutti_device_find(note->identity);
    bool in_same_process = tutti_in_same_process(gpu->peers->oob, conn->peer->rank);
    if (!in_same_process)
        conn->own->importer = note->resources;
    conn->zero_copy = other == own->index || (own->coherent_bus && note->coherent_bus);
    if (other >= 0 && !tutti_device_can_reach(own, other))
        return refuse(conn, "one GPU has no peer access to the other");
    if (!conn->zero_copy && other < 0)
        return refuse(conn, "GPUs of this kind must be visible to each other's processes");
    if (!conn->zero_copy && !tutti_runtime.vendor->has_direct_link(own->index, other))
        return refuse(conn, "GPUs of this kind need xGMI, since their PCIe needs flushes by the host");
    if (in_same_process && other >= 0 && !tutti_device_reach(own, other))
        return pass_refusal_on(conn);
    conn->other = in_same_process ? tutti_resources_try_share(gpu->resources, note->memory_id)
                                  : tutti_resources_try_import(gpu->resources, note->handle);
    return conn->other || (in_same_process ? refuse(conn, "the peer's memory is gone") : pass_refusal_on(conn));
}

static bool offer_host_memory(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn) {
    const struct tutti_oob *oob = gpu->peers->oob;
    int fd, rank = conn->peer->rank;
    struct tutti_mapping mapping = {.size = end_bytes(gpu, conn)};
    mapping.start = tutti_memory_create("tutti-gpu-shm", mapping.size, &fd);
    conn->own = mapping.start ? tutti_resources_try_pin(gpu->resources, mapping) : NULL;
    bool posted =
        conn->own && !tutti_fd_socket_post_patiently(&oob->peer_infos[rank], rank, name_memory(conn, oob->rank), fd);
    tutti_fd_close(fd);
    if (!conn->own)
        return mapping.start ? pass_refusal_on(conn) : refuse(conn, "shared memory cannot be made");
    return posted || refuse(conn, "shared memory cannot be passed over the peer's Unix socket");
}

static bool attach_host_memory(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn) {
    struct tutti_mapping mapping;
    conn->zero_copy = false;
    if (!tutti_fd_socket_take(&gpu->peers->fd_socket, name_memory(conn, conn->peer->rank), &mapping))
        return refuse(conn, "the peer's shared memory cannot be mapped");
    conn->other = tutti_resources_try_pin(gpu->resources, mapping);
    if (!conn->other)
        return pass_refusal_on(conn);
    return mapping.size == end_bytes(gpu, conn) || refuse(conn, "the peer's shared memory has another size");
}

static bool is_worth_trying(const struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn) {
    const struct tutti_peer_info *own = &gpu->peers->oob->peer_infos[gpu->peers->oob->rank];
    const struct tutti_peer_info *other = &gpu->peers->oob->peer_infos[conn->peer->rank];
    return own->machine == other->machine && own->sharing == other->sharing &&
           (conn->transport == TUTTI_GPU_P2P || tutti_peers_may_share_memory(own, other));
}

static void tell(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t step) {
    struct tutti_gpu_connection_note note = {.conn_index = conn->conn_index,
                                             .step = step,
                                             .p2p_disable = (uint16_t)gpu->peers->settings->p2p_disable,
                                             .coherent_bus = gpu->device.coherent_bus,
                                             .identity = gpu->device.identity};
    bool on_device = conn->transport == TUTTI_GPU_P2P;
    if (step % 2 == 0)
        conn->attached = on_device ? offer_device_memory(gpu, conn, &note) : offer_host_memory(gpu, conn);
    else if (conn->attached)
        conn->attached =
            conn->notes[step - 1].yes &&
            (on_device ? attach_device_memory(gpu, conn, &conn->notes[step - 1]) : attach_host_memory(gpu, conn));
    note.yes = conn->attached;
    note.refusal = conn->refusals[conn->transport];
    conn->told |= 1u << step;
    tutti_oob_post(gpu->peers->oob, conn->peer->rank, TUTTI_GPU_CONNECTION, &note, sizeof note);
}

static const char *find_refusal(const struct tutti_gpu_connection *conn, enum tutti_gpu_transport transport) {
    const struct tutti_gpu_connection_note *notes = &conn->notes[(size_t)2 * transport];
    return *conn->refusals[transport].text ? conn->refusals[transport].text : notes[!*notes->refusal.text].refusal.text;
}

static bool should_have_peer_memory(const struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn) {
    if (!(conn->told & 1) || gpu->peers->settings->p2p_disable || conn->notes->p2p_disable)
        return false;
    int other = tutti_device_find(conn->notes->identity);
    return other < 0 || tutti_device_can_reach(&gpu->device, other);
}

/* The text names no rank, so that a process prints it once for all its connections. */
static void warn_of_slower_transport(const struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn) {
    if (conn->transport != TUTTI_GPU_P2P && should_have_peer_memory(gpu, conn))
        tutti_warn_once("GPUs of this host cannot use each other's memory, so their data goes through %s, which is "
                        "several times slower: %s. NCCL_P2P_DISABLE=1 asks for that",
                        conn->transport == TUTTI_GPU_SHM ? "host memory" : "the network",
                        find_refusal(conn, TUTTI_GPU_P2P));
    else if (conn->transport == TUTTI_GPU_NET && conn->told >> 2 * TUTTI_GPU_SHM)
        tutti_warn_once("GPUs of this host cannot share host memory, so their data goes through the network, which is "
                        "slower: %s. NCCL_SHM_DISABLE=1 asks for that",
                        find_refusal(conn, TUTTI_GPU_SHM));
}

/* ---- Over the network ---- */

static struct tutti_connection *net_connection(const struct tutti_gpu_connection *conn, uint32_t channel, bool sends) {
    return &conn->peer->conns[tutti_gpu_conn_index(conn->conn_index, channel)][sends];
}

/* Null, or why the plugin does not take connection->other. */
static const char *register_data(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn) {
    struct tutti_net_memory all = {.on_device = conn->other->kind != TUTTI_PINNED_RESOURCE, .dma_buf = -1};
    const char *problem = NULL;
    if (all.on_device && gpu->has_dma_buf &&
        !tutti_runtime.vendor->export_dma_buf(conn->other->pointer, conn->other->size, &all.dma_buf, &all.offset))
        all.dma_buf = -1;
    for (uint32_t i = 0; i < 2 * conn->channels && !problem; i++) {
        struct tutti_net_memory part = all;
        part.start = tutti_gpu_connection_data(gpu, conn, i % 2, i / 2);
        part.size = (size_t)TUTTI_GPU_SLOTS * gpu->slot_bytes;
        part.offset += (uint64_t)((char *)part.start - (char *)conn->other->pointer);
        conn->relays[i / 2][i % 2].net_conn = net_connection(conn, i / 2, i % 2);
        problem = tutti_net_transport_set_memory(net_connection(conn, i / 2, i % 2)->transport, &part);
    }
    if (all.dma_buf >= 0)
        close(all.dma_buf);
    return problem;
}

static ncclResult_t equip_for_network(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn) {
    size_t data_bytes = 2 * tutti_gpu_connection_data_bytes(gpu, conn);
    ncclResult_t result =
        tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE, 2 * channels_bytes(conn), &conn->own);
    if (result)
        return result;
    conn->zero_copy = false;
    tutti_gpu_warn_about_network(gpu);
    conn->other = gpu->direct_network ? tutti_resources_try_coherent(gpu->resources, data_bytes) : NULL;
    const char *problem = conn->other ? register_data(gpu, conn) : NULL;
    if (conn->other && !problem)
        return ncclSuccess;
    if (problem)
        tutti_warn_once("the network does not take GPU memory after all, so data is staged: %s", problem);
    else if (gpu->direct_network)
        tutti_warn_once("GPU data is staged in host memory, since the GPU gave none for the network's buffers");
    result = tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE, data_bytes, &conn->other);
    if (!result && (problem = register_data(gpu, conn)))
        return TUTTI_FAIL(ncclSystemError, "cannot register memory with the network: %s", problem);
    return result;
}

static enum tutti_progress open_net_connections(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn,
                                                bool *all_open) {
    enum tutti_progress progress = TUTTI_IDLE;
    if (conn->conn_index == TUTTI_P2P_CONN)
        conn->channels = (uint32_t)tutti_min(gpu->channels, TUTTI_NET_MESSAGE_CHANNELS);
    if (conn->channels > TUTTI_NET_CHANNELS) {
        tutti_health_fail(gpu->health, ncclSystemError,
                          "the GPU can share no memory with %s on its own host (NCCL_DEBUG=INFO shows why). To use the "
                          "network there, set NCCL_SHM_DISABLE=1",
                          tutti_oob_name(gpu->peers->oob, conn->peer->rank).text);
        return TUTTI_FAILED;
    }
    *all_open = true;
    for (uint32_t i = 0; i < 2 * conn->channels; i++) {
        struct tutti_connection *net_conn = net_connection(conn, i / 2, i % 2);
        enum tutti_progress moved = net_conn->transport ? TUTTI_IDLE : tutti_connection_open(net_conn);
        if (moved == TUTTI_FAILED)
            return TUTTI_FAILED;
        progress |= moved;
        *all_open &= net_conn->transport != NULL;
    }
    return progress;
}

/* ---- Either way ---- */

static void describe_connection(const struct tutti_gpu *gpu, struct tutti_gpu_connection *conn) {
    struct tutti_gpu_connection_info *info = &conn->record;
    info->slot_bytes = gpu->slot_bytes;
    info->proxied = conn->transport == TUTTI_GPU_NET;
    info->own_channels = conn->own->address;
    if (conn->transport != TUTTI_GPU_P2P)
        info->key = 0;
    if (info->proxied && conn->conn_index == TUTTI_COLLECTIVE_CONN)
        info->handed_over = gpu->state + offsetof(struct tutti_gpu_state, handed_over);
    if (info->proxied) {
        info->peer_channels = info->own_channels + conn->channels * sizeof(struct tutti_gpu_channel);
        info->own_data = conn->other->address;
        info->peer_data = info->own_data + tutti_gpu_connection_data_bytes(gpu, conn);
    } else {
        info->peer_channels = conn->other->address;
        info->own_data = info->own_channels + channels_bytes(conn);
        info->peer_data = info->peer_channels + channels_bytes(conn);
    }
}

static void announce(const struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn) {
    const char *transport = conn->transport == TUTTI_GPU_P2P             ? "through peer memory"
                            : conn->transport == TUTTI_GPU_SHM           ? "through pinned host memory"
                            : conn->other->kind == TUTTI_PINNED_RESOURCE ? "over the network, staged"
                                                                         : "over the network, straight from GPU memory";
    tutti_log(NCCL_LOG_INFO, "rank %d's GPU reaches rank %d %s, on %u channels", gpu->peers->oob->rank,
              conn->peer->rank, transport, conn->channels);
}

/* What a connection keeps in pinned memory. */
struct pinned {
    struct tutti_gpu_watch watches[TUTTI_GPU_MAX_CHANNELS][2];
    struct tutti_gpu_setup info, peer_channels;
};
_Static_assert(offsetof(struct tutti_gpu_connection_info, cursors) <= sizeof((struct tutti_gpu_setup){0}.given),
               "it must fit");

/* Each end clears the channels that it writes. So a kernel waits for that only where it waits for its peer anyway. */
static enum tutti_progress finish(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn) {
    struct tutti_gpu_memory *pinned = NULL, *info = NULL;
    ncclResult_t result = conn->transport == TUTTI_GPU_NET ? equip_for_network(gpu, conn) : ncclSuccess;
    if (!result)
        result = tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE, sizeof(struct pinned), &pinned);
    if (!result)
        result = tutti_resources_allocate(gpu->resources, TUTTI_PRIVATE_RESOURCE, sizeof conn->record, &info);
    if (result) {
        tutti_health_escalate(gpu->health, result);
        return TUTTI_FAILED;
    }
    describe_connection(gpu, conn);
    conn->record.watches = pinned->address;
    tutti_launch_add_setup(gpu, pinned, offsetof(struct pinned, info), info->address, sizeof conn->record,
                           &conn->record, offsetof(struct tutti_gpu_connection_info, cursors));
    if (conn->transport == TUTTI_GPU_P2P)
        tutti_launch_add_setup(gpu, pinned, offsetof(struct pinned, peer_channels), conn->other->address,
                               channels_bytes(conn), &conn->notes->key, sizeof conn->notes->key);
    gpu->networked |= conn->record.handed_over != 0;
    conn->watches = pinned->pointer;
    conn->info = info->address;
    conn->open = true;
    conn->next_opened = gpu->opened;
    gpu->opened = conn;
    announce(gpu, conn);
    warn_of_slower_transport(gpu, conn);
    return TUTTI_MOVED;
}

/* A peer that has left may still have said all that is needed before. */
static enum tutti_progress wait_unless_left(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, bool had_left) {
    if (!had_left)
        return TUTTI_IDLE;
    tutti_peer_fail_for_leaving(conn->peer, NULL);
    return TUTTI_FAILED;
}

void tutti_gpu_connection_require_peer(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn) {
    wait_unless_left(gpu, conn, conn->peer->has_left);
}

enum tutti_progress tutti_gpu_connection_advance(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn) {
    bool had_left = conn->peer->has_left, all_open = false;
    conn->channels = gpu->channels;
    for (; conn->transport < TUTTI_GPU_NET; conn->transport++) {
        if (!is_worth_trying(gpu, conn))
            continue;
        for (uint32_t step = 2 * conn->transport; step < 2 * conn->transport + 2; step++) {
            if (!(conn->told >> step & 1))
                tell(gpu, conn, step);
            if (!(conn->heard >> step & 1))
                return wait_unless_left(gpu, conn, had_left);
        }
        if (conn->attached && conn->notes[2 * conn->transport + 1].yes)
            return finish(gpu, conn);
    }
    enum tutti_progress progress = open_net_connections(gpu, conn, &all_open);
    if (progress != TUTTI_FAILED && all_open)
        return finish(gpu, conn);
    return progress == TUTTI_IDLE ? wait_unless_left(gpu, conn, had_left) : progress;
}
