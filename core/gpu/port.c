#include "core/gpu/port.h"

#include "core/bootstrap/card.h"
#include "core/gpu/launch.h"
#include "core/gpu/nearness.h"
#include "core/gpu/stalls.h"
#include "core/transport/channel.h"
#include "core/transport/departure.h"
#include "core/transport/memory.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { PAGE_BYTES = 4096 };

struct tutti_port *tutti_port_find(struct tutti_gpu *gpu, int rank, enum tutti_lane lane) {
    struct tutti_peer *peer = tutti_links_peer(gpu->links, rank);
    struct tutti_port *port = peer ? peer->ports[lane] : NULL;
    if (port || !peer)
        return port;
    pthread_mutex_lock(&gpu->lock);
    port = peer->ports[lane];
    if (!port && (port = calloc(1, sizeof *port + (size_t)gpu->most_blocks * sizeof *port->relays))) {
        port->peer = peer;
        port->lane = lane;
        port->next = gpu->ports;
        peer->ports[lane] = gpu->ports = port;
    }
    pthread_mutex_unlock(&gpu->lock);
    if (!port)
        tutti_health_fail(gpu->health, ncclSystemError, "out of memory for the GPU's link with rank %d", rank);
    return port;
}

bool tutti_port_on_note(struct tutti_gpu *gpu, int from, const struct tutti_port_note *note) {
    if (note->lane >= TUTTI_LANE_COUNT || note->step > TUTTI_PORT_NO_ROOM)
        return false;
    struct tutti_port *port = tutti_port_find(gpu, from, (enum tutti_lane)note->lane);
    if (port && note->step >= TUTTI_PORT_STALL)
        return tutti_stalls_on_note(gpu, port, note);
    if (!port || port->heard >> note->step & 1)
        return false;
    port->notes[note->step] = *note;
    port->notes[note->step].refusal.text[sizeof note->refusal.text - 1] = '\0';
    port->heard |= 1u << note->step;
    return true;
}

static size_t stripes_bytes(const struct tutti_port *port) {
    return (port->stripes * sizeof(struct tutti_gpu_stripe) + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

static size_t end_bytes(const struct tutti_gpu *gpu, const struct tutti_port *port) {
    return stripes_bytes(port) + tutti_port_data_bytes(gpu, port);
}

/* ---- Within a host ---- */

static struct tutti_parcel_name name_parcel(const struct tutti_port *port, int sender) {
    return (struct tutti_parcel_name){sender, (int16_t)tutti_gpu_lane(port->lane, 0), .writable = true};
}

static bool refuse(struct tutti_port *port, const char *reason) {
    snprintf(port->refusals[port->way].text, sizeof port->refusals->text, "%s", reason);
    return false;
}

static bool pass_refusal_on(struct tutti_port *port) {
    return refuse(port, tutti_runtime_refusal().text);
}

static bool offer_device_memory(struct tutti_gpu *gpu, struct tutti_port *port, struct tutti_port_note *note) {
    if (note->p2p_disable)
        return false;
    if (tutti_random(&note->key, sizeof note->key))
        return refuse(port, "the system gives no random numbers");
    port->record.key = note->key |= 1;
    port->own = tutti_holdings_try_coherent(gpu->holdings, end_bytes(gpu, port));
    if (!port->own)
        return pass_refusal_on(port);
    note->memory_id = port->own->id;
    if (tutti_in_same_process(gpu->links->mesh, port->peer->rank))
        return true;
    note->holdings = tutti_holdings_name(gpu->holdings);
    return TUTTI_GPU_TRY(export_memory, &note->handle, port->own->pointer) || pass_refusal_on(port);
}

/* A peer's GPU that this process cannot see may still be mapped. An import brings the access that it needs, while
 * enabling peer access would, on CUDA, make a context on the peer's GPU. */
static bool attach_device_memory(struct tutti_gpu *gpu, struct tutti_port *port, const struct tutti_port_note *note) {
    const struct tutti_device *own = &gpu->device;
    int other = tutti_device_find(note->identity);
    bool in_same_process = tutti_in_same_process(gpu->links->mesh, port->peer->rank);
    if (!in_same_process)
        port->own->importer = note->holdings;
    port->may_lend = other == own->index || (own->coherent_bus && note->coherent_bus);
    if (other >= 0 && !tutti_device_can_reach(own, other))
        return refuse(port, "one GPU has no peer access to the other");
    if (!port->may_lend && other < 0)
        return refuse(port, "GPUs of this kind must be visible to each other's processes");
    if (!port->may_lend && !tutti_runtime.vendor->has_direct_link(own->index, other))
        return refuse(port, "GPUs of this kind need xGMI, since their PCIe needs flushes by the host");
    if (in_same_process && other >= 0 && !tutti_device_reach(own, other))
        return pass_refusal_on(port);
    port->other = in_same_process ? tutti_holdings_try_share(gpu->holdings, note->memory_id)
                                  : tutti_holdings_try_import(gpu->holdings, note->handle);
    return port->other || (in_same_process ? refuse(port, "the peer's memory is gone") : pass_refusal_on(port));
}

static bool offer_host_memory(struct tutti_gpu *gpu, struct tutti_port *port) {
    const struct tutti_mesh *mesh = gpu->links->mesh;
    int fd, rank = port->peer->rank;
    struct tutti_mapping mapping = {.size = end_bytes(gpu, port)};
    mapping.start = tutti_memory_create("tutti-port", mapping.size, &fd);
    port->own = mapping.start ? tutti_holdings_try_pin(gpu->holdings, mapping) : NULL;
    bool posted =
        port->own && !tutti_inbox_post_patiently(&mesh->roster[rank], rank, name_parcel(port, mesh->rank), fd);
    tutti_fd_close(fd);
    if (!port->own)
        return mapping.start ? pass_refusal_on(port) : refuse(port, "shared memory cannot be made");
    return posted || refuse(port, "shared memory cannot be passed over the peer's Unix socket");
}

static bool attach_host_memory(struct tutti_gpu *gpu, struct tutti_port *port) {
    struct tutti_mapping mapping;
    port->may_lend = false;
    if (!tutti_inbox_take(&gpu->links->inbox, name_parcel(port, port->peer->rank), &mapping))
        return refuse(port, "the peer's shared memory cannot be mapped");
    port->other = tutti_holdings_try_pin(gpu->holdings, mapping);
    if (!port->other)
        return pass_refusal_on(port);
    return mapping.size == end_bytes(gpu, port) || refuse(port, "the peer's shared memory has another size");
}

static bool is_worth_trying(const struct tutti_gpu *gpu, const struct tutti_port *port) {
    const struct tutti_card *own = &gpu->links->mesh->roster[gpu->links->mesh->rank];
    const struct tutti_card *other = &gpu->links->mesh->roster[port->peer->rank];
    return own->machine == other->machine && own->sharing == other->sharing &&
           (port->way == TUTTI_WAY_PEER || tutti_cards_may_share(own, other));
}

static void tell(struct tutti_gpu *gpu, struct tutti_port *port, uint32_t step) {
    struct tutti_port_note note = {.lane = port->lane,
                                   .step = step,
                                   .p2p_disable = (uint16_t)gpu->links->settings->p2p_disable,
                                   .coherent_bus = gpu->device.coherent_bus,
                                   .identity = gpu->device.identity};
    bool on_device = port->way == TUTTI_WAY_PEER;
    if (step % 2 == 0)
        port->attached = on_device ? offer_device_memory(gpu, port, &note) : offer_host_memory(gpu, port);
    else if (port->attached)
        port->attached =
            port->notes[step - 1].yes &&
            (on_device ? attach_device_memory(gpu, port, &port->notes[step - 1]) : attach_host_memory(gpu, port));
    note.yes = port->attached;
    note.refusal = port->refusals[port->way];
    port->told |= 1u << step;
    tutti_mesh_post(gpu->links->mesh, port->peer->rank, TUTTI_GPU_PORT, &note, sizeof note);
}

static const char *find_refusal(const struct tutti_port *port, enum tutti_way way) {
    const struct tutti_port_note *notes = &port->notes[(size_t)2 * way];
    return *port->refusals[way].text ? port->refusals[way].text : notes[!*notes->refusal.text].refusal.text;
}

static bool should_have_peer_memory(const struct tutti_gpu *gpu, const struct tutti_port *port) {
    if (!(port->told & 1) || gpu->links->settings->p2p_disable || port->notes->p2p_disable)
        return false;
    int other = tutti_device_find(port->notes->identity);
    return other < 0 || tutti_device_can_reach(&gpu->device, other);
}

/* The text names no rank, so that a process prints it once for all its ports. */
static void warn_of_slower_way(const struct tutti_gpu *gpu, const struct tutti_port *port) {
    if (port->way != TUTTI_WAY_PEER && should_have_peer_memory(gpu, port))
        tutti_warn_once("GPUs of this host cannot use each other's memory, so their data goes through %s, which is "
                        "several times slower: %s. NCCL_P2P_DISABLE=1 asks for that",
                        port->way == TUTTI_WAY_HOST ? "host memory" : "the network",
                        find_refusal(port, TUTTI_WAY_PEER));
    else if (port->way == TUTTI_WAY_NETWORK && port->told >> 2 * TUTTI_WAY_HOST)
        tutti_warn_once("GPUs of this host cannot share host memory, so their data goes through the network, which is "
                        "slower: %s. NCCL_SHM_DISABLE=1 asks for that",
                        find_refusal(port, TUTTI_WAY_HOST));
}

/* ---- Over the network ---- */

static struct tutti_channel *channel_of(const struct tutti_port *port, uint32_t stripe, bool sends) {
    return &port->peer->channels[tutti_gpu_lane(port->lane, stripe)][sends];
}

/* Null, or why the plugin does not take port->other. */
static const char *register_data(struct tutti_gpu *gpu, struct tutti_port *port) {
    struct tutti_net_memory all = {.on_device = port->other->kind != TUTTI_HELD_PINNED, .dma_buf = -1};
    const char *problem = NULL;
    if (all.on_device && gpu->has_dma_buf &&
        !tutti_runtime.vendor->export_dma_buf(port->other->pointer, port->other->size, &all.dma_buf, &all.offset))
        all.dma_buf = -1;
    for (uint32_t i = 0; i < 2 * port->stripes && !problem; i++) {
        struct tutti_net_memory part = all;
        part.start = tutti_port_data(gpu, port, i % 2, i / 2);
        part.size = (size_t)TUTTI_GPU_SLOTS * gpu->slot_bytes;
        part.offset += (uint64_t)((char *)part.start - (char *)port->other->pointer);
        port->relays[i / 2][i % 2].channel = channel_of(port, i / 2, i % 2);
        problem = tutti_net_path_set_memory(channel_of(port, i / 2, i % 2)->path, &part);
    }
    if (all.dma_buf >= 0)
        close(all.dma_buf);
    return problem;
}

static ncclResult_t equip_for_network(struct tutti_gpu *gpu, struct tutti_port *port) {
    size_t data_bytes = 2 * tutti_port_data_bytes(gpu, port);
    ncclResult_t result =
        tutti_holdings_allocate(gpu->holdings, TUTTI_HELD_PINNED, 2 * stripes_bytes(port), &port->own);
    if (result)
        return result;
    port->may_lend = false;
    tutti_gpu_warn_about_network(gpu);
    port->other = gpu->direct_network ? tutti_holdings_try_coherent(gpu->holdings, data_bytes) : NULL;
    const char *problem = port->other ? register_data(gpu, port) : NULL;
    if (port->other && !problem)
        return ncclSuccess;
    if (problem)
        tutti_warn_once("the network does not take GPU memory after all, so data is staged: %s", problem);
    else if (gpu->direct_network)
        tutti_warn_once("GPU data is staged in host memory, since the GPU gave none for the network's buffers");
    result = tutti_holdings_allocate(gpu->holdings, TUTTI_HELD_PINNED, data_bytes, &port->other);
    if (!result && (problem = register_data(gpu, port)))
        return TUTTI_FAIL(ncclSystemError, "cannot register memory with the network: %s", problem);
    return result;
}

static enum tutti_progress open_channels(struct tutti_gpu *gpu, struct tutti_port *port, bool *all_open) {
    enum tutti_progress progress = TUTTI_IDLE;
    if (port->lane == TUTTI_P2P_LANE)
        port->stripes = (uint32_t)tutti_min(gpu->stripes, TUTTI_NET_MESSAGE_STRIPES);
    if (port->stripes > TUTTI_NET_STRIPES) {
        tutti_health_fail(gpu->health, ncclSystemError,
                          "the GPU can share no memory with %s on its own host (NCCL_DEBUG=INFO shows why). To use the "
                          "network there, set NCCL_SHM_DISABLE=1",
                          tutti_mesh_name(gpu->links->mesh, port->peer->rank).text);
        return TUTTI_FAILED;
    }
    *all_open = true;
    for (uint32_t i = 0; i < 2 * port->stripes; i++) {
        struct tutti_channel *channel = channel_of(port, i / 2, i % 2);
        enum tutti_progress moved = channel->path ? TUTTI_IDLE : tutti_channel_open(channel);
        if (moved == TUTTI_FAILED)
            return TUTTI_FAILED;
        progress |= moved;
        *all_open &= channel->path != NULL;
    }
    return progress;
}

/* ---- Either way ---- */

static void describe_link(const struct tutti_gpu *gpu, struct tutti_port *port) {
    struct tutti_gpu_link *link = &port->record;
    link->slot_bytes = gpu->slot_bytes;
    link->proxied = port->way == TUTTI_WAY_NETWORK;
    link->own_stripes = port->own->address;
    if (port->way != TUTTI_WAY_PEER)
        link->key = 0;
    if (link->proxied && port->lane == TUTTI_COLLECTIVE_LANE)
        link->handed_over = gpu->state + offsetof(struct tutti_gpu_state, handed_over);
    if (link->proxied) {
        link->peer_stripes = link->own_stripes + port->stripes * sizeof(struct tutti_gpu_stripe);
        link->own_data = port->other->address;
        link->peer_data = link->own_data + tutti_port_data_bytes(gpu, port);
    } else {
        link->peer_stripes = port->other->address;
        link->own_data = link->own_stripes + stripes_bytes(port);
        link->peer_data = link->peer_stripes + stripes_bytes(port);
    }
}

static void announce(const struct tutti_gpu *gpu, const struct tutti_port *port) {
    const char *way = port->way == TUTTI_WAY_PEER              ? "through peer memory"
                      : port->way == TUTTI_WAY_HOST            ? "through pinned host memory"
                      : port->other->kind == TUTTI_HELD_PINNED ? "over the network, staged"
                                                               : "over the network, straight from GPU memory";
    tutti_log(NCCL_LOG_INFO, "rank %d's GPU reaches rank %d %s, on %u stripes", gpu->links->mesh->rank,
              port->peer->rank, way, port->stripes);
}

/* What a port keeps in pinned memory. */
struct pinned {
    struct tutti_gpu_watch watches[TUTTI_GPU_MAX_STRIPES][2];
    struct tutti_gpu_setup link, peer_stripes;
};
_Static_assert(offsetof(struct tutti_gpu_link, cursors) <= sizeof((struct tutti_gpu_setup){0}.given), "it must fit");

/* Each end clears the stripes that it writes. So a kernel waits for that only where it waits for its peer anyway. */
static enum tutti_progress finish(struct tutti_gpu *gpu, struct tutti_port *port) {
    struct tutti_gpu_memory *pinned = NULL, *link = NULL;
    ncclResult_t result = port->way == TUTTI_WAY_NETWORK ? equip_for_network(gpu, port) : ncclSuccess;
    if (!result)
        result = tutti_holdings_allocate(gpu->holdings, TUTTI_HELD_PINNED, sizeof(struct pinned), &pinned);
    if (!result)
        result = tutti_holdings_allocate(gpu->holdings, TUTTI_HELD_PRIVATE, sizeof port->record, &link);
    if (result) {
        tutti_health_escalate(gpu->health, result);
        return TUTTI_FAILED;
    }
    describe_link(gpu, port);
    port->record.watches = pinned->address;
    tutti_launch_add_setup(gpu, pinned, offsetof(struct pinned, link), link->address, sizeof port->record,
                           &port->record, offsetof(struct tutti_gpu_link, cursors));
    if (port->way == TUTTI_WAY_PEER)
        tutti_launch_add_setup(gpu, pinned, offsetof(struct pinned, peer_stripes), port->other->address,
                               stripes_bytes(port), &port->notes->key, sizeof port->notes->key);
    gpu->networked |= port->record.handed_over != 0;
    port->watches = pinned->pointer;
    port->link = link->address;
    port->open = true;
    port->next_opened = gpu->opened;
    gpu->opened = port;
    announce(gpu, port);
    warn_of_slower_way(gpu, port);
    return TUTTI_MOVED;
}

/* A peer that has left may still have said all that is needed before. */
static enum tutti_progress wait_unless_left(struct tutti_gpu *gpu, struct tutti_port *port, bool had_left) {
    if (!had_left)
        return TUTTI_IDLE;
    tutti_peer_fail_for_leaving(port->peer, NULL);
    return TUTTI_FAILED;
}

void tutti_port_require_peer(struct tutti_gpu *gpu, struct tutti_port *port) {
    wait_unless_left(gpu, port, port->peer->has_left);
}

enum tutti_progress tutti_port_advance(struct tutti_gpu *gpu, struct tutti_port *port) {
    bool had_left = port->peer->has_left, all_open = false;
    port->stripes = gpu->stripes;
    for (; port->way < TUTTI_WAY_NETWORK; port->way++) {
        if (!is_worth_trying(gpu, port))
            continue;
        for (uint32_t step = 2 * port->way; step < 2 * port->way + 2; step++) {
            if (!(port->told >> step & 1))
                tell(gpu, port, step);
            if (!(port->heard >> step & 1))
                return wait_unless_left(gpu, port, had_left);
        }
        if (port->attached && port->notes[2 * port->way + 1].yes)
            return finish(gpu, port);
    }
    enum tutti_progress progress = open_channels(gpu, port, &all_open);
    if (progress != TUTTI_FAILED && all_open)
        return finish(gpu, port);
    return progress == TUTTI_IDLE ? wait_unless_left(gpu, port, had_left) : progress;
}
