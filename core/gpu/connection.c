#include "core/gpu/gpu.h"

#include "core/mem/allocation.h"
#include "core/transport/net/routes.h"
#include "core/transport/setup.h"
#include "plugins/common/descriptor.h"

enum { PAGE_BYTES = 4096 };
_Static_assert(sizeof(struct tutti_gpu_offer) <= sizeof((struct tutti_setup){0}.details), "an offer must fit");

ncclResult_t tutti_gpu_connections_init(struct tutti_gpu *gpu) {
    struct tutti_gpu_connections *all = &gpu->connections;
    size_t nranks = (size_t)gpu->peers->oob->nranks;
    *all =
        (struct tutti_gpu_connections){.peers = calloc(nranks, sizeof *all->peers),
                                       .opening = TAILQ_HEAD_INITIALIZER(all->opening),
                                       .open = calloc(nranks, sizeof(struct tutti_gpu_connection *[TUTTI_CONN_KINDS]))};
    return all->peers && all->open ? ncclSuccess : TUTTI_OUT_OF_MEMORY("the GPU's connections");
}

void tutti_gpu_connections_free(struct tutti_gpu *gpu) {
    for (struct tutti_gpu_connection *conn; (conn = TUTTI_POP(&gpu->connections.opening, node)); free(conn))
        free(conn->network);
    for (int i = 0; i < gpu->connections.open_count; i++) {
        free(gpu->connections.open[i]->network);
        free(gpu->connections.open[i]);
    }
    free(gpu->connections.open);
    free(gpu->connections.peers);
}

void tutti_gpu_connection_add(struct tutti_gpu *gpu, int rank, enum tutti_conn_index conn_index) {
    struct tutti_peer *peer = tutti_peers_get(gpu->peers, rank);
    struct tutti_gpu_connection *conn =
        peer ? calloc(1, sizeof *conn + gpu->kernel.channels * sizeof *conn->waits) : NULL;
    if (!conn) {
        tutti_health_fail(gpu->health, ncclSystemError, "out of memory for the GPU's connection with %s",
                          tutti_oob_name(gpu->peers->oob, rank).text);
        return;
    }
    conn->gpu = gpu;
    conn->peer = peer;
    conn->conn_index = conn_index;
    conn->channels = gpu->kernel.channels;
    conn->record.slot_bytes = gpu->kernel.slot_bytes;
    conn->record.shot_buffer_bytes = conn_index == TUTTI_COLLECTIVE_CONN ? gpu->kernel.shot_buffer_bytes : 0;
    TAILQ_INSERT_HEAD(&gpu->connections.opening, conn, node);
    gpu->connections.peers[rank].conns[conn_index] = conn;
}

static size_t channels_bytes(const struct tutti_gpu_connection *conn) {
    return (conn->channels * sizeof(struct tutti_gpu_channel) + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

/* An end has the channels and then the shot buffers, which must begin as zeros, and then the slots' Simple data. */
static size_t polled_bytes(const struct tutti_gpu_connection *conn) {
    return channels_bytes(conn) + (size_t)conn->channels * 2 * conn->record.shot_buffer_bytes;
}

static size_t end_bytes(const struct tutti_gpu_connection *conn) {
    return polled_bytes(conn) + (size_t)conn->channels * TUTTI_GPU_SIMPLE_SLOTS * conn->record.slot_bytes;
}

/* Returns the host connection that carries the handshakes, and the data over the network. */
static struct tutti_connection *connection_of(const struct tutti_gpu_connection *conn, bool sends) {
    return &conn->peer->conns[TUTTI_CONN_KINDS + conn->conn_index][sends];
}

/* ---- Within a host ---- */

static struct tutti_fd_name name_memory(const struct tutti_gpu_connection *conn, int sender) {
    return (struct tutti_fd_name){sender, (int16_t)connection_of(conn, true)->conn_index, .writable = true};
}

/* The first reason is kept. A peer's may lack its terminating null. */
static bool refuse(struct tutti_gpu_connection *conn, const char *reason) {
    struct tutti_refusal *refusal = &conn->refusals[conn->transport];
    if (!*refusal->text)
        snprintf(refusal->text, sizeof refusal->text, "%.*s", (int)sizeof refusal->text - 1, reason);
    return false;
}

static bool pass_refusal_on(struct tutti_gpu_connection *conn) {
    return refuse(conn, tutti_runtime_refusal().text);
}

static bool take_end(struct tutti_gpu_connection *conn, bool is_own, struct tutti_gpu_memory *memory) {
    *(is_own ? &conn->own : &conn->other) = memory;
    return tutti_resources_set_fate(conn->gpu->resources, memory, is_own ? TUTTI_OWN_END : TUTTI_PEERS_END);
}

static bool offer_device_memory(struct tutti_gpu_connection *conn, struct tutti_gpu_offer *offer) {
    struct tutti_gpu *gpu = conn->gpu;
    offer->p2p_disable = (uint32_t)gpu->peers->settings->p2p_disable;
    offer->coherent_bus = gpu->device.coherent_bus;
    offer->identity = gpu->device.identity;
    if (offer->p2p_disable)
        return false;
    if (tutti_random(&offer->key, sizeof offer->key))
        return refuse(conn, "the system gives no random numbers");
    conn->record.key = offer->key |= 1;
    if (!take_end(conn, true, tutti_resources_try_coherent(gpu->resources, end_bytes(conn))))
        return pass_refusal_on(conn);
    offer->memory_id = conn->own->id;
    if (tutti_in_same_process(gpu, conn->peer->rank))
        return true;
    offer->resources = tutti_resources_name(gpu->resources);
    return TUTTI_GPU_TRY(export_memory, &offer->handle, conn->own->pointer) || pass_refusal_on(conn);
}

/* A peer's GPU that this process cannot see may still be mapped. An import brings the access that it needs, while
 * enabling peer access would, on CUDA, make a context on the peer's GPU. */
static bool attach_device_memory(struct tutti_gpu_connection *conn, const struct tutti_gpu_offer *offer) {
    const struct tutti_device *own = &conn->gpu->device;
    int other = tutti_device_find(offer->identity);
    bool in_same_process = tutti_in_same_process(conn->gpu, conn->peer->rank);
    if (!in_same_process)
        conn->own->importer = offer->resources;
    conn->zero_copy = other == own->index || (own->coherent_bus && offer->coherent_bus);
    if (other >= 0 && !tutti_device_can_reach(own, other))
        return refuse(conn, "one GPU has no peer access to the other");
    if (!conn->zero_copy && other < 0)
        return refuse(conn, "GPUs of this kind must be visible to each other's processes");
    if (!conn->zero_copy && !tutti_runtime.vendor->has_direct_link(own->index, other))
        return refuse(conn, "GPUs of this kind need xGMI, since their PCIe needs flushes by the host");
    if (in_same_process && other >= 0 && !tutti_device_reach(own, other))
        return pass_refusal_on(conn);
    take_end(conn, false,
             in_same_process ? tutti_resources_try_share(conn->gpu->resources, offer->memory_id)
                             : tutti_resources_try_import(conn->gpu->resources, offer->handle));
    return conn->other || (in_same_process ? refuse(conn, "the peer's memory is gone") : pass_refusal_on(conn));
}

static bool offer_host_memory(struct tutti_gpu_connection *conn) {
    const struct tutti_oob *oob = conn->gpu->peers->oob;
    int fd, rank = conn->peer->rank;
    struct tutti_mapping mapping = {.size = end_bytes(conn)};
    mapping.start = tutti_memory_create("tutti-gpu-shm", mapping.size, &fd);
    take_end(conn, true, mapping.start ? tutti_resources_try_pin(conn->gpu->resources, mapping) : NULL);
    bool posted =
        conn->own && !tutti_fd_socket_post_retrying(&oob->peer_infos[rank], rank, name_memory(conn, oob->rank), fd);
    tutti_fd_close(fd);
    if (!conn->own)
        return mapping.start ? pass_refusal_on(conn) : refuse(conn, "shared memory cannot be made");
    return posted || refuse(conn, "shared memory cannot be passed over the peer's Unix socket");
}

static bool attach_host_memory(struct tutti_gpu_connection *conn) {
    struct tutti_mapping mapping;
    if (!tutti_fd_socket_take(&conn->gpu->peers->fd_socket, name_memory(conn, conn->peer->rank), &mapping))
        return refuse(conn, "the peer's shared memory cannot be mapped");
    if (!take_end(conn, false, tutti_resources_try_pin(conn->gpu->resources, mapping)))
        return pass_refusal_on(conn);
    return mapping.size == end_bytes(conn) || refuse(conn, "the peer's shared memory has another size");
}

static bool offer(void *context, struct tutti_connection *sending, void *details) {
    struct tutti_gpu_connection *conn = context;
    conn->has_offered = conn->transport == TUTTI_GPU_P2P ? offer_device_memory(conn, details) : offer_host_memory(conn);
    ((struct tutti_gpu_offer *)details)->refusal = conn->refusals[conn->transport];
    return conn->has_offered;
}

static enum tutti_outcome accept_offer(void *context, struct tutti_connection *receiving,
                                       const struct tutti_setup *setup, void *details) {
    struct tutti_gpu_connection *conn = context;
    const struct tutti_gpu_offer *theirs = (const void *)setup->details;
    bool is_p2p = conn->transport == TUTTI_GPU_P2P;
    if (is_p2p)
        conn->peers_p2p = *theirs;
    bool works = setup->works
                     ? conn->has_offered && (is_p2p ? attach_device_memory(conn, theirs) : attach_host_memory(conn))
                     : refuse(conn, theirs->refusal.text);
    ((struct tutti_gpu_offer *)details)->refusal = conn->refusals[conn->transport];
    return works ? TUTTI_ACCEPTED : TUTTI_REFUSED;
}

static bool complete(void *context, struct tutti_connection *sending, const struct tutti_setup *answer) {
    return answer->works ||
           refuse(context, ((const struct tutti_gpu_offer *)(const void *)answer->details)->refusal.text);
}

/* The transport is used only if it works in both directions. */
static enum tutti_outcome try_within_host(struct tutti_gpu_connection *conn) {
    static const struct tutti_handshake_table tables[] = {
        [TUTTI_GPU_P2P] = {TUTTI_VIA_BACKEND, false, offer, accept_offer, complete},
        [TUTTI_GPU_SHM] = {TUTTI_VIA_BACKEND + 1, false, offer, accept_offer, complete}};
    const struct tutti_oob *oob = conn->gpu->peers->oob;
    const struct tutti_peer_info *own = &oob->peer_infos[oob->rank], *other = &oob->peer_infos[conn->peer->rank];
    if (own->machine != other->machine || own->sharing != other->sharing ||
        (conn->transport == TUTTI_GPU_SHM && !tutti_peers_may_share_memory(own, other)))
        return TUTTI_REFUSED;
    conn->tried |= 1u << conn->transport;
    enum tutti_outcome sent = tutti_handshake(connection_of(conn, true), &tables[conn->transport], conn);
    enum tutti_outcome received = tutti_handshake(connection_of(conn, false), &tables[conn->transport], conn);
    return !sent || !received ? TUTTI_PENDING : sent == received ? sent : TUTTI_REFUSED;
}

static bool should_have_p2p(const struct tutti_gpu_connection *conn) {
    if (!(conn->tried >> TUTTI_GPU_P2P & 1) || conn->gpu->peers->settings->p2p_disable || conn->peers_p2p.p2p_disable)
        return false;
    int other = tutti_device_find(conn->peers_p2p.identity);
    return other < 0 || tutti_device_can_reach(&conn->gpu->device, other);
}

/* The text names no rank, so that a process prints it once for all its connections. */
static void warn_of_slower_transport(const struct tutti_gpu_connection *conn) {
    if (conn->transport != TUTTI_GPU_P2P && should_have_p2p(conn))
        tutti_warn_once("GPUs of this host cannot use each other's memory, so their data goes through %s, which is "
                        "several times slower: %s. NCCL_P2P_DISABLE=1 asks for that",
                        conn->transport == TUTTI_GPU_SHM ? "host memory" : "the network",
                        conn->refusals[TUTTI_GPU_P2P].text);
    else if (conn->transport == TUTTI_GPU_NET && conn->tried >> TUTTI_GPU_SHM)
        tutti_warn_once("GPUs of this host cannot share host memory, so their data goes through the network, which is "
                        "slower: %s. NCCL_SHM_DISABLE=1 asks for that",
                        conn->refusals[TUTTI_GPU_SHM].text);
}

/* ---- Over the network ---- */

/* Returns whether a direction's devices take GPU memory. A registration shows that, of a ring that will be needed
 * anyway by the first large collective. */
static bool goes_direct(const struct tutti_gpu_connection *conn, bool sends) {
    struct tutti_gpu *gpu = conn->gpu;
    const struct tutti_route route = tutti_routes_usual(connection_of(conn, sends));
    if (!gpu->gpudirect.is_allowed || (sends ? route.sender : route.receiver) & ~gpu->gpudirect.rails)
        return false;
    if (tutti_staging_grow_ring(gpu, true, sends, 0)) {
        tutti_warn_once("GPU data is staged in host memory, since the GPU gave none for the network's buffers");
        return false;
    }
    ncclResult_t result =
        tutti_net_register(connection_of(conn, sends), false, &gpu->staging.rings[true][sends]->slab.memory);
    if (result && result != ncclInProgress)
        tutti_warn_once("the network does not take GPU memory after all, so data is staged: %s",
                        tutti_network_take_warning(result));
    return !result;
}

static ncclResult_t equip_for_network(struct tutti_gpu_connection *conn) {
    struct tutti_gpu *gpu = conn->gpu;
    struct tutti_gpu_network *network = conn->network = calloc(1, sizeof *network);
    const size_t handoff_bytes = sizeof(struct tutti_gpu_handoff[TUTTI_GPU_MESSAGE_HANDOFFS]);
    const size_t half = handoff_bytes + tutti_small_message_bytes(gpu);
    if (!network)
        return TUTTI_OUT_OF_MEMORY("a GPU's connection");
    gpu->connections.has_network = true;
    tutti_gpudirect_warn(gpu);
    conn->channels = conn->zero_copy = 0;
    for (int sends = 0; sends < 2; sends++) {
        network->conns[sends] = connection_of(conn, sends);
        network->is_direct[sends] = goes_direct(conn, sends);
    }
    if (conn->conn_index == TUTTI_COLLECTIVE_CONN)
        return tutti_staging_add_peer(gpu, network->is_direct[false]);
    ncclResult_t result = tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE, 2 * half, &conn->own);
    for (size_t sends = 0; sends < 2 && !result; sends++) {
        network->handoffs[sends] = (struct tutti_gpu_handoff *)((char *)conn->own->pointer + sends * half);
        network->small[sends] = (char *)network->handoffs[sends] + handoff_bytes;
        network->handoffs_address[sends] = conn->own->address + sends * half;
        network->small_address[sends] = network->handoffs_address[sends] + handoff_bytes;
    }
    return result ? result : tutti_staging_add_peer(gpu, network->is_direct[false]);
}

/* The eager streams open now, and so show that the peer is there. The bulk streams open when they are needed. A peer's
 * ends may open first, so that it can send and leave before these have. The transfers then say what follows. */
static enum tutti_outcome try_network(struct tutti_gpu_connection *conn, bool had_left) {
    enum tutti_outcome outcome = TUTTI_ACCEPTED;
    for (int sends = 0; sends < 2; sends++) {
        struct tutti_connection *net_conn = connection_of(conn, sends);
        if (!net_conn->transport && tutti_connection_open(net_conn) == TUTTI_FAILED)
            return TUTTI_REFUSED;
        if (!net_conn->transport || (tutti_net_register(net_conn, false, NULL) && !had_left))
            outcome = TUTTI_PENDING;
    }
    return outcome;
}

/* ---- Any transport ---- */

static void fill_record(struct tutti_gpu_connection *conn) {
    struct tutti_gpu_connection_info *record = &conn->record;
    if (conn->transport != TUTTI_GPU_P2P)
        record->key = conn->zero_copy = false;
    record->own_channels = conn->own->address;
    record->peer_channels = conn->other->address;
    record->own_shots = record->own_channels + channels_bytes(conn);
    record->peer_shots = record->peer_channels + channels_bytes(conn);
    record->own_data = record->own_channels + polled_bytes(conn);
    record->peer_data = record->peer_channels + polled_bytes(conn);
}

static void announce(const struct tutti_gpu_connection *conn) {
    const struct tutti_gpu *gpu = conn->gpu;
    const char *how = conn->transport == TUTTI_GPU_P2P   ? "through peer memory"
                      : conn->transport == TUTTI_GPU_SHM ? "through pinned host memory"
                      : !conn->network->is_direct[true] && !conn->network->is_direct[false]
                          ? "over the network, staged"
                          : "over the network, straight from GPU memory";
    tutti_log(NCCL_LOG_INFO, "rank %d's GPU reaches rank %d %s, on %u channels", gpu->peers->oob->rank,
              conn->peer->rank, how, gpu->kernel.channels);
}

/* What a connection keeps in pinned memory. */
struct pinned {
    struct tutti_gpu_watch watches[TUTTI_GPU_MAX_CHANNELS][2];
    struct tutti_gpu_setup info, peer_channels;
    struct tutti_gpu_cursor cursors[TUTTI_GPU_MAX_CHANNELS][2]; /* as last fetched */
};
_Static_assert(offsetof(struct tutti_gpu_connection_info, cursors) <= sizeof((struct tutti_gpu_setup){0}.given),
               "it must fit");

/* Each end clears the channels that it writes, so a kernel awaits the clearing only when it awaits its peer anyway. */
void tutti_gpu_connection_add_setups(struct tutti_gpu_connection *conn) {
    fill_record(conn);
    tutti_launch_add_setup(conn->gpu, conn->pinned, offsetof(struct pinned, info), conn->info, sizeof conn->record,
                           &conn->record, offsetof(struct tutti_gpu_connection_info, cursors));
    if (conn->transport == TUTTI_GPU_P2P)
        tutti_launch_add_setup(conn->gpu, conn->pinned, offsetof(struct pinned, peer_channels), conn->other->address,
                               polled_bytes(conn), &conn->peers_p2p.key, sizeof conn->peers_p2p.key);
}

static ncclResult_t equip_within_host(struct tutti_gpu_connection *conn) {
    struct tutti_gpu *gpu = conn->gpu;
    struct tutti_gpu_memory *info = NULL;
    ncclResult_t result =
        tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE, sizeof(struct pinned), &conn->pinned);
    if (!result && !conn->record.shot_buffer_bytes)
        result = tutti_resources_allocate(gpu->resources, TUTTI_PRIVATE_RESOURCE, sizeof conn->record, &info);
    if (result)
        return result;
    conn->info = info ? info->address
                      : gpu->kernel.state + offsetof(struct tutti_gpu_state, peers) +
                            (size_t)conn->peer->rank * sizeof conn->record;
    gpu->connections.shot_count += !info;
    conn->record.watches = conn->pinned->address;
    conn->watches = conn->pinned->pointer;
    tutti_gpu_connection_add_setups(conn);
    return ncclSuccess;
}

static void finish(struct tutti_gpu_connection *conn) {
    struct tutti_gpu *gpu = conn->gpu;
    ncclResult_t result = (conn->transport == TUTTI_GPU_NET ? equip_for_network : equip_within_host)(conn);
    if (result) {
        tutti_health_escalate(gpu->health, result);
        return;
    }
    conn->open = true;
    TAILQ_REMOVE(&gpu->connections.opening, conn, node);
    gpu->connections.open[gpu->connections.open_count] = conn;
    gpu->connections.open_count++;
    announce(conn);
    warn_of_slower_transport(conn);
}

/* A peer that has hung up may have sent its whole handshake, so the connection gets one more step before it fails. */
static void take_step(struct tutti_gpu_connection *conn) {
    const bool had_hung_up = conn->peer->has_hung_up, had_left = conn->peer->has_left;
    enum tutti_outcome outcome = TUTTI_REFUSED;
    while (conn->transport < TUTTI_GPU_NET && (outcome = try_within_host(conn)) == TUTTI_REFUSED)
        conn->transport++;
    if (conn->transport == TUTTI_GPU_NET)
        outcome = try_network(conn, had_left);
    if (outcome == TUTTI_ACCEPTED)
        finish(conn);
    else if (had_hung_up)
        tutti_peer_fail_for_leaving(conn->peer, NULL);
}

enum tutti_progress tutti_gpu_connections_open(struct tutti_gpu *gpu) {
    struct tutti_device_guard guard;
    int count = gpu->connections.open_count;
    ncclResult_t result = tutti_device_enter(gpu->device.index, &guard);
    if (result) {
        tutti_health_escalate(gpu->health, result);
        return TUTTI_IDLE;
    }
    TUTTI_FOR_EACH_SAFE (conn, &gpu->connections.opening, node)
        if (!tutti_health_result(gpu->health))
            take_step(conn);
    tutti_device_leave(&guard);
    return gpu->connections.open_count > count ? TUTTI_MOVED : TUTTI_IDLE;
}

/* ---- Suspending ---- */

ncclResult_t tutti_gpu_connection_fetch_cursors(const struct tutti_gpu_connection *conn) {
    struct pinned *pinned = conn->pinned->pointer;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): only the runtime follows it */
    void *cursors = (void *)(conn->info + offsetof(struct tutti_gpu_connection_info, cursors));
    return TUTTI_GPU_CALL(download, pinned->cursors, cursors, sizeof pinned->cursors, NULL);
}

uint64_t tutti_gpu_connection_count_frames(const struct tutti_gpu_connection *conn, bool sends) {
    const struct pinned *pinned = conn->pinned->pointer;
    uint64_t frames = 0;
    for (uint32_t channel = 0; channel < conn->channels; channel++)
        frames += pinned->cursors[channel][sends].frames;
    return frames;
}

bool tutti_gpu_connection_offer_anew(struct tutti_gpu_connection *conn, struct tutti_gpu_offer *offer) {
    conn->refusals[conn->transport] = (struct tutti_refusal){""};
    if (conn->transport == TUTTI_GPU_SHM)
        return offer_host_memory(conn);
    if (!offer_device_memory(conn, offer))
        return false;
    conn->own->importer = conn->peers_p2p.resources;
    return true;
}

/* Host memory is taken even if this end has none to offer, or it would be mistaken for that of the next attempt. */
bool tutti_gpu_connection_attach_anew(struct tutti_gpu_connection *conn, const struct tutti_gpu_offer *offer) {
    if (conn->transport == TUTTI_GPU_SHM)
        return attach_host_memory(conn);
    conn->peers_p2p = *offer;
    return conn->own && attach_device_memory(conn, offer);
}
