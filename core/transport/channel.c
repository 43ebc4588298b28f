#include "core/transport/channel.h"

#include "core/transport/departure.h"
#include "core/transport/mismatch.h"

/* What a rank sent before it died may still be on its way. An RDMA send completes only once it has arrived, but another
 * network may have to send a lost packet again. Some plugins need many polls to deliver anything. */
#define RDMA_DELIVERY_TIME (20 * TUTTI_MILLISECOND)
#define DELIVERY_TIME (250 * TUTTI_MILLISECOND)
enum { DELIVERY_POLLS = 64 };

/* The peer's goodbye shows that it has not done its part. */
static bool is_forsaken(const struct tutti_channel *channel) {
    const struct tutti_peer *peer = channel->peer;
    return atomic_load_explicit(&peer->has_left, memory_order_acquire) &&
           peer->tally.transfers[channel->lane][!channel->sends] <= channel->finished;
}

/* A receiver may leave before its last acknowledgement is through, but its goodbye says what it got. The path is kept
 * until the communicator ends, since closing it with a request pending can harm a plugin's other connections. */
static bool finish_if_delivered(struct tutti_transfer *transfer) {
    struct tutti_channel *channel = transfer->channel;
    if (!channel->sends || !channel->path || !channel->networked || !channel->peer->has_left || is_forsaken(channel))
        return false;
    channel->offer = channel->path;
    channel->path = NULL;
    channel->answered = false;
    transfer->done = transfer->size;
    transfer->finished = true;
    tutti_channel_count_transfer(channel);
    return true;
}

/* For a poll that found nothing, though it began after the peer was known to be dead. A socket says itself where its
 * stream ends. */
static bool has_run_dry(struct tutti_channel *channel) {
    const char *network = channel->peer->links->network->name;
    if (!channel->noted || (channel->answered && !channel->networked))
        return true;
    if (!channel->sends && channel->path && strcmp(network, "Socket") == 0)
        return false;
    if (!channel->drought.polls++)
        channel->drought.since = tutti_now();
    return channel->drought.polls > DELIVERY_POLLS &&
           tutti_now() - channel->drought.since > (strcmp(network, "IB") == 0 ? RDMA_DELIVERY_TIME : DELIVERY_TIME);
}

enum tutti_progress tutti_transfer_advance_alone(struct tutti_transfer *transfer) {
    struct tutti_channel *channel = transfer->channel;
    bool has_died = channel->peer->departure == TUTTI_DIED;
    if (finish_if_delivered(transfer))
        return TUTTI_MOVED;
    /* A dead rank may have received a send that had begun. */
    if (!is_forsaken(channel) || (has_died && transfer->started)) {
        enum tutti_progress progress = tutti_transfer_poll(transfer);
        if (progress != TUTTI_IDLE)
            channel->drought.polls = 0;
        if (progress != TUTTI_IDLE || !has_died || !has_run_dry(channel))
            return progress;
    }
    tutti_peer_fail_for_leaving(channel->peer, &transfer->label.signature);
    return TUTTI_FAILED;
}

static enum tutti_progress report_break(const struct tutti_channel *channel, const struct tutti_signature *call,
                                        const char *problem) {
    const struct tutti_mesh *mesh = channel->peer->links->mesh;
    if (is_forsaken(channel) || (channel->peer->has_left && channel->peer->departure == TUTTI_DIED))
        tutti_peer_fail_for_leaving(channel->peer, call);
    else
        tutti_health_fail(mesh->health, channel->path && channel->path->blames_peer ? ncclRemoteError : ncclSystemError,
                          "cannot %s %s: %s", channel->sends ? "send to" : "receive from",
                          tutti_mesh_name(mesh, channel->peer->rank).text, problem);
    return TUTTI_FAILED;
}

enum tutti_progress tutti_channel_break(struct tutti_channel *channel, const char *problem) {
    tutti_links_await_cause(channel->peer->links, channel->peer->rank);
    return report_break(channel, NULL, problem);
}

enum tutti_progress tutti_transfer_fail(struct tutti_transfer *transfer) {
    struct tutti_channel *channel = transfer->channel;
    if (channel->path->problem) {
        tutti_links_await_cause(channel->peer->links, channel->peer->rank);
        return finish_if_delivered(transfer)
                   ? TUTTI_MOVED
                   : report_break(channel, &transfer->label.signature, channel->path->problem);
    }
    tutti_mismatch_report(channel->peer->links, channel->peer->rank, &transfer->label.signature, &channel->path->heard);
    return TUTTI_FAILED;
}
