#include "core/link/channel.h"

#include "core/base/system.h"

/* When a path breaks because its other end failed, the reason is on its way over the control connections. */
#define WAIT_FOR_CAUSE (200 * TUTTI_MILLISECOND)

static bool is_forsaken(const struct tutti_channel *channel) {
    const struct tutti_peer *peer = channel->peer;
    return atomic_load_explicit(&peer->has_left, memory_order_acquire) &&
           peer->tally.transfers[channel->lane][!channel->sends] <= channel->finished;
}

void tutti_transfer_check_peer(const struct tutti_transfer *transfer) {
    const struct tutti_channel *channel = transfer->channel;
    const struct tutti_mesh *mesh = channel->peer->links->mesh;
    if (is_forsaken(channel))
        tutti_health_fail(
            mesh->health, ncclRemoteError, "%s destroyed its communicator or exited, without its part in %s",
            tutti_mesh_name(mesh, channel->peer->rank).text, tutti_signature_describe(&transfer->label.signature).text);
}

enum tutti_progress tutti_channel_break(struct tutti_channel *channel, const char *problem) {
    const struct tutti_mesh *mesh = channel->peer->links->mesh;
    int64_t deadline = tutti_now() + WAIT_FOR_CAUSE;
    while (!tutti_health_result(mesh->health) && !is_forsaken(channel) && tutti_now() < deadline)
        tutti_sleep(TUTTI_MILLISECOND);
    bool forsaken = is_forsaken(channel);
    tutti_health_fail(mesh->health,
                      forsaken || (channel->path && channel->path->blames_peer) ? ncclRemoteError : ncclSystemError,
                      "cannot %s %s: %s", channel->sends ? "send to" : "receive from",
                      tutti_mesh_name(mesh, channel->peer->rank).text,
                      forsaken ? "it destroyed its communicator or exited" : problem);
    return TUTTI_FAILED;
}

enum tutti_progress tutti_transfer_fail(const struct tutti_transfer *transfer) {
    struct tutti_channel *channel = transfer->channel;
    const struct tutti_mesh *mesh = channel->peer->links->mesh;
    if (channel->path->problem)
        return tutti_channel_break(channel, channel->path->problem);
    tutti_health_fail(mesh->health, ncclInvalidUsage, "the ranks' calls differ: this rank called %s, but %s called %s",
                      tutti_signature_describe(&transfer->label.signature).text,
                      tutti_mesh_name(mesh, channel->peer->rank).text,
                      tutti_signature_describe(&channel->path->heard).text);
    return TUTTI_FAILED;
}
