#include "core/transport/opening.h"

#include "core/bootstrap/card.h"
#include "core/transport/channel.h"
#include "core/transport/connector.h"
#include "core/transport/routes.h"
#include "core/transport/shm.h"
#include "kernels/hip/memory.h"
#include "plugins/common/descriptor.h"

#include <errno.h>

static bool serves_gpu(const struct tutti_channel *channel) {
    return channel->lane >= TUTTI_LANE_COUNT;
}

static struct tutti_shm_ends describe_ends(const struct tutti_channel *channel) {
    struct tutti_links *links = channel->peer->links;
    return (struct tutti_shm_ends){
        .rank = links->mesh->rank,
        .peer = channel->peer->rank,
        .lane = (int)channel->lane,
        .sends = channel->sends,
        .may_pull = links->settings->shm_pull && !links->settings->p2p_disable,
        .may_map = links->settings->shm_map && !links->settings->p2p_disable,
        .settings = links->settings,
        .peers_card = &links->mesh->roster[channel->peer->rank],
        .inbox = &links->inbox,
    };
}

/* ---- The thread that runs calls ---- */

static void offer_memory(struct tutti_channel *channel) {
    const struct tutti_links *links = channel->peer->links;
    const struct tutti_card *own = &links->mesh->roster[links->mesh->rank];
    const struct tutti_card *other = &links->mesh->roster[channel->peer->rank];
    if (!tutti_cards_may_share(own, other))
        return;
    channel->offer = tutti_shm_open_sender(describe_ends(channel), links->neighbours);
    /* A refusal means that the peer is elsewhere, or has gone. */
    if (!channel->offer && errno != ECONNREFUSED)
        tutti_warn_once("rank %d cannot share memory, and uses the network instead: %s", links->mesh->rank,
                        tutti_errno_text(errno));
}

static void announce(struct tutti_channel *channel) {
    const struct tutti_links *links = channel->peer->links;
    struct tutti_mesh *mesh = links->mesh;
    channel->announced = true;
    if (!channel->sends) {
        tutti_mesh_post(mesh, channel->peer->rank, TUTTI_HELLO, NULL, 0);
        return;
    }
    if (!serves_gpu(channel))
        offer_memory(channel);
    struct tutti_link_note note = {.lane = channel->lane,
                                   .offers_memory = channel->offer != NULL,
                                   .device_count = (uint32_t)links->network->usable_count,
                                   .rail_count = serves_gpu(channel) ? 1 : (uint32_t)links->settings->net_devices};
    tutti_routes_tell(links->network, &note);
    tutti_mesh_post(mesh, channel->peer->rank, TUTTI_LINK_OPEN, &note, sizeof note);
}

/* Not before the network is used: most jobs on one host never do, and lose nothing. */
static void warn_of_slow_way(const struct tutti_links *links, int peer) {
    const struct tutti_card *own = &links->mesh->roster[links->mesh->rank], *other = &links->mesh->roster[peer];
    if (*links->network->fallback_reason && (own->domain != other->domain || own->sharing != other->sharing))
        tutti_warn_once("data goes between hosts over TCP, although %s. EFA and Slingshot need NCCL_NET_PLUGIN=ofi or "
                        "the vendor's plugin. NCCL_NET=Socket accepts TCP",
                        links->network->fallback_reason);
    else if (own->inbox && other->inbox && !links->settings->host_id && own->domain == other->domain &&
             own->sharing != other->sharing)
        tutti_warn_once("ranks on one host use the network in place of shared memory, since their users or their "
                        "values of NCCL_HOSTID differ");
}

static enum tutti_progress take_rails(struct tutti_channel *channel) {
    const struct tutti_links *links = channel->peer->links;
    const struct tutti_card *receiver = &links->mesh->roster[channel->sends ? channel->peer->rank : links->mesh->rank];
    const char *problem = channel->problem;
    if (channel->offer)
        channel->offer->close(channel->offer);
    channel->offer = NULL;
    warn_of_slow_way(links, channel->peer->rank);
    if (!problem)
        channel->path =
            tutti_net_path_open(links->registry, &channel->rails, channel->sends,
                                serves_gpu(channel) ? TUTTI_GPU_SMALL_BYTES : 0, &receiver->contact.secret, &problem);
    return problem ? tutti_channel_break(channel, problem) : TUTTI_MOVED;
}

enum tutti_progress tutti_channel_open(struct tutti_channel *channel) {
    if (!atomic_load_explicit(&channel->answered, memory_order_acquire)) {
        if (!channel->announced)
            announce(channel);
        else if (channel->sends)
            tutti_connector_check(channel->peer->links->connector);
        return TUTTI_IDLE;
    }
    if (channel->networked)
        return take_rails(channel);
    struct tutti_path **ready = channel->sends ? &channel->offer : &channel->arrival;
    channel->path = *ready;
    *ready = NULL;
    return channel->path ? TUTTI_MOVED : tutti_channel_break(channel, "it accepted memory that was not offered");
}

/* ---- The watcher ---- */

static void answer(struct tutti_channel *channel, const struct tutti_link_note *request) {
    struct tutti_links *links = channel->peer->links;
    struct tutti_link_note reply = {.lane = channel->lane};
    if (request->offers_memory && links->inbox.listener >= 0)
        channel->arrival = tutti_shm_open_receiver(describe_ends(channel));
    if (channel->arrival) {
        tutti_channel_answer(channel);
        tutti_mesh_send(links->mesh, channel->peer->rank, TUTTI_LINK_SHARED, &reply, sizeof reply);
        return;
    }
    if (request->offers_memory)
        tutti_warn_once("rank %d cannot map a peer's memory, and uses the network instead. Check its limits on open "
                        "files and address space",
                        links->mesh->rank);
    struct tutti_device_list devices = tutti_routes_choose(links, channel->peer->rank, request);
    reply.device_count = (uint32_t)devices.count;
    reply.rail_count =
        (uint32_t)tutti_min(reply.device_count, tutti_min(request->rail_count, (size_t)links->settings->net_devices));
    tutti_connector_add(links->connector, channel, &reply, &devices);
}

static bool is_sensible(const struct tutti_links *links, enum tutti_message type, const struct tutti_link_note *note) {
    if (type == TUTTI_LINK_HANDLE && note->device_count > (uint32_t)links->network->usable_count)
        return false;
    if (note->lane >= TUTTI_LANE_COUNT && (type == TUTTI_LINK_SHARED || note->offers_memory || note->rail_count != 1))
        return false;
    return note->lane < TUTTI_ALL_LANES && (type == TUTTI_LINK_SHARED || (note->device_count && note->rail_count &&
                                                                          note->rail_count <= TUTTI_MAX_RAILS));
}

bool tutti_links_on_note(struct tutti_links *links, int from, enum tutti_message type,
                         const struct tutti_link_note *note) {
    struct tutti_peer *peer = tutti_links_peer(links, from);
    if (!peer || !is_sensible(links, type, note))
        return false;
    struct tutti_channel *channel = &peer->channels[note->lane][type != TUTTI_LINK_OPEN];
    if (channel->noted)
        return false;
    channel->noted = true;
    if (type == TUTTI_LINK_OPEN)
        answer(channel, note);
    else if (type == TUTTI_LINK_HANDLE)
        tutti_connector_add(links->connector, channel, note, NULL);
    else
        tutti_channel_answer(channel);
    return true;
}
