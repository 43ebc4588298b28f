#include "core/link/opening.h"

#include "core/base/system.h"
#include "core/boot/card.h"
#include "core/link/channel.h"
#include "core/link/net_path.h"
#include "core/link/shm.h"
#include "plugins/common/descriptor.h"

#include <errno.h>

static struct tutti_shm_ends describe_ends(const struct tutti_channel *channel) {
    const struct tutti_links *links = channel->peer->links;
    int own = links->mesh->rank, other = channel->peer->rank;
    return (struct tutti_shm_ends){
        .sender = channel->sends ? own : other,
        .receiver = channel->sends ? other : own,
        .lane = (int)channel->lane,
        .may_pull = links->settings->shm_pull && !links->settings->p2p_disable,
        .may_map = links->settings->shm_map && !links->settings->p2p_disable,
    };
}

static struct tutti_path *open_net_path(const struct tutti_channel *channel, void *connection, const char **problem) {
    const struct tutti_links *links = channel->peer->links;
    int receiver = channel->sends ? channel->peer->rank : links->mesh->rank;
    return tutti_net_path_open(links->registry, connection, channel->sends,
                               &links->mesh->roster[receiver].contact.secret, problem);
}

/* ---- The thread that runs calls ---- */

static void offer_memory(struct tutti_channel *channel) {
    const struct tutti_links *links = channel->peer->links;
    const struct tutti_card *own = &links->mesh->roster[links->mesh->rank];
    const struct tutti_card *other = &links->mesh->roster[channel->peer->rank];
    if (!tutti_cards_may_share(own, other))
        return;
    channel->offer = tutti_shm_open_sender(describe_ends(channel), other, links->neighbours);
    /* A refusal means that the peer is elsewhere, or has gone. */
    if (!channel->offer && errno != ECONNREFUSED)
        tutti_warn_once("rank %d cannot share memory, and uses the network instead: %s", links->mesh->rank,
                        tutti_errno_text(errno));
}

static void announce(struct tutti_channel *channel) {
    struct tutti_mesh *mesh = channel->peer->links->mesh;
    channel->announced = true;
    if (!channel->sends) {
        tutti_mesh_post(mesh, channel->peer->rank, TUTTI_HELLO, NULL, 0);
        return;
    }
    offer_memory(channel);
    struct tutti_link_note note = {.lane = channel->lane, .offers_memory = channel->offer != NULL};
    tutti_mesh_post(mesh, channel->peer->rank, TUTTI_LINK_OPEN, &note, sizeof note);
}

static enum tutti_progress connect_sender(struct tutti_channel *channel) {
    const struct tutti_network *network = channel->peer->links->network;
    ncclNetDeviceHandle_v12_t *device_handle = NULL;
    void *connection = NULL;
    if (channel->offer)
        channel->offer->close(channel->offer);
    channel->offer = NULL;
    ncclResult_t result =
        network->plugin->connect(network->context, network->device, channel->handle, &connection, &device_handle);
    const char *problem = result ? tutti_network_take_complaint(result) : NULL;
    if (!result && connection)
        channel->path = open_net_path(channel, connection, &problem);
    return problem ? tutti_channel_break(channel, problem) : channel->path ? TUTTI_MOVED : TUTTI_IDLE;
}

enum tutti_progress tutti_channel_open(struct tutti_channel *channel) {
    if (!atomic_load_explicit(&channel->answered, memory_order_acquire)) {
        if (!channel->announced)
            announce(channel);
        return TUTTI_IDLE;
    }
    if (channel->sends && channel->networked)
        return connect_sender(channel);
    struct tutti_path **ready = channel->sends ? &channel->offer : &channel->arrival;
    channel->path = *ready;
    *ready = NULL;
    return channel->path ? TUTTI_MOVED : tutti_channel_break(channel, "it accepted memory that was not offered");
}

/* ---- The watcher ---- */

static void publish_answer(struct tutti_channel *channel) {
    const struct tutti_links *links = channel->peer->links;
    if (!channel->sends)
        tutti_log(NCCL_LOG_INFO, "rank %d receives from rank %d through %s", links->mesh->rank, channel->peer->rank,
                  channel->networked ? links->network->plugin->name : "shared memory");
    atomic_store_explicit(&channel->answered, true, memory_order_release);
}

static void fail_to_receive(const struct tutti_channel *channel, const char *problem) {
    const struct tutti_links *links = channel->peer->links;
    tutti_health_fail(links->mesh->health, ncclSystemError, "cannot take a connection from %s on the network %s: %s",
                      tutti_mesh_name(links->mesh, channel->peer->rank).text, links->network->plugin->name, problem);
}

static void answer(struct tutti_channel *channel, bool memory_offered) {
    struct tutti_links *links = channel->peer->links;
    const struct tutti_network *network = links->network;
    struct tutti_link_note reply = {.lane = channel->lane};
    if (memory_offered && links->inbox.listener >= 0)
        channel->arrival = tutti_shm_open_receiver(describe_ends(channel), &links->inbox);
    if (channel->arrival) {
        publish_answer(channel);
        tutti_mesh_send(links->mesh, channel->peer->rank, TUTTI_LINK_SHARED, &reply, sizeof reply);
        return;
    }
    if (memory_offered)
        tutti_warn_once("rank %d cannot map a peer's memory, and uses the network instead", links->mesh->rank);
    void *listener = NULL;
    ncclResult_t result = network->plugin->listen(network->context, network->device, reply.handle, &listener);
    if (result || !listener) {
        fail_to_receive(channel, tutti_network_take_complaint(result));
        return;
    }
    channel->networked = true;
    channel->listener = listener;
    channel->next_listening = links->listening;
    links->listening = channel;
    tutti_mesh_send(links->mesh, channel->peer->rank, TUTTI_LINK_HANDLE, &reply, sizeof reply);
}

bool tutti_links_on_note(struct tutti_links *links, int from, enum tutti_message type,
                         const struct tutti_link_note *note) {
    struct tutti_peer *peer = tutti_links_peer(links, from);
    if (!peer || note->lane >= TUTTI_LANE_COUNT)
        return false;
    struct tutti_channel *channel = &peer->channels[note->lane][type != TUTTI_LINK_OPEN];
    if (channel->answered || channel->listener)
        return false;
    if (type == TUTTI_LINK_OPEN) {
        answer(channel, note->offers_memory);
        return true;
    }
    channel->networked = type == TUTTI_LINK_HANDLE;
    memcpy(channel->handle, note->handle, sizeof channel->handle);
    publish_answer(channel);
    return true;
}

/* True once the listener is of no more use. */
static bool try_accept(struct tutti_channel *channel) {
    const struct tutti_peer *peer = channel->peer;
    ncclNetDeviceHandle_v12_t *device_handle = NULL;
    void *connection = NULL;
    if (peer->has_left && !peer->tally.transfers[channel->lane][true])
        return true;
    ncclResult_t result = peer->links->network->plugin->accept(channel->listener, &connection, &device_handle);
    if (!result && !connection)
        return false;
    const char *problem = result ? tutti_network_take_complaint(result) : NULL;
    if (!result)
        channel->arrival = open_net_path(channel, connection, &problem);
    if (problem)
        fail_to_receive(channel, problem);
    else
        publish_answer(channel);
    return true;
}

int64_t tutti_links_serve(struct tutti_links *links) {
    for (struct tutti_channel **link = &links->listening; *link;) {
        struct tutti_channel *channel = *link;
        if (!tutti_health_result(links->mesh->health) && !try_accept(channel)) {
            link = &channel->next_listening;
            continue;
        }
        links->network->plugin->closeListen(channel->listener);
        channel->listener = NULL;
        *link = channel->next_listening;
    }
    return links->listening ? tutti_now() + TUTTI_MILLISECOND : TUTTI_NEVER;
}
