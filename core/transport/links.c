#include "core/transport/links.h"

#include "core/transport/connector.h"
#include "core/util/system.h"

#include <stdlib.h>

ncclResult_t tutti_links_open(struct tutti_links *links, struct tutti_card *card) {
    links->peers = calloc((size_t)links->mesh->nranks, sizeof *links->peers);
    if (!links->peers)
        return TUTTI_OUT_OF_MEMORY("the list of peers");
    links->inbox.listener = -1;
    links->connector = tutti_connector_create(links);
    if (!links->connector)
        return TUTTI_OUT_OF_MEMORY("the connector");
    if (!links->settings->shm_disable)
        tutti_inbox_open(&links->inbox, links->mesh->rank, card);
    return ncclSuccess;
}

struct tutti_peer *tutti_links_add_peer(struct tutti_links *links, int rank) {
    struct tutti_peer *peer = calloc(1, sizeof *peer), *earlier = NULL;
    if (!peer) {
        tutti_health_fail(links->mesh->health, ncclSystemError, "out of memory for the channels to rank %d", rank);
        return NULL;
    }
    peer->links = links;
    peer->rank = rank;
    for (uint32_t lane = 0; lane < TUTTI_ALL_LANES; lane++)
        for (int sends = 0; sends < 2; sends++)
            peer->channels[lane][sends] = (struct tutti_channel){.peer = peer, .lane = lane, .sends = sends};
    if (atomic_compare_exchange_strong(&links->peers[rank], &earlier, peer))
        return peer;
    free(peer);
    return earlier;
}

static void for_each_channel(struct tutti_links *links, int lanes, void (*visit)(struct tutti_channel *)) {
    for (int rank = 0; rank < links->mesh->nranks; rank++) {
        struct tutti_peer *peer = links->peers[rank];
        for (int lane = 0; peer && lane < lanes; lane++) {
            visit(&peer->channels[lane][0]);
            visit(&peer->channels[lane][1]);
        }
    }
}

static void close_path(struct tutti_path **path) {
    if (*path)
        (*path)->close(*path);
    *path = NULL;
}

static void close_callers_paths(struct tutti_channel *channel) {
    close_path(&channel->path);
    close_path(&channel->offer);
}

static void close_answers(struct tutti_channel *channel) {
    close_path(&channel->arrival);
    tutti_rails_close(&channel->rails, &channel->peer->links->network->plugin, channel->sends);
    free(channel->problem);
}

void tutti_links_abandon(struct tutti_links *links) {
    for_each_channel(links, TUTTI_LANE_COUNT, close_callers_paths);
}

void tutti_links_close(struct tutti_links *links) {
    if (!links->peers)
        return;
    if (links->connector)
        tutti_connector_stop(links->connector);
    for_each_channel(links, TUTTI_ALL_LANES, close_callers_paths);
    for_each_channel(links, TUTTI_ALL_LANES, close_answers);
    if (links->connector)
        tutti_connector_release(links->connector);
    for (int rank = 0; rank < links->mesh->nranks; rank++)
        free(links->peers[rank]);
    free(links->peers);
    links->peers = NULL;
    tutti_inbox_close(&links->inbox);
}

void tutti_links_set_waits(struct tutti_links *links, enum tutti_waiter waiter, const struct tutti_waits *waits) {
    if (tutti_journal_set_waits(&links->journal, waiter, waits))
        tutti_bell_ring(links->mesh->hub.bell);
}

void tutti_links_await_cause(struct tutti_links *links, int rank) {
    const struct tutti_peer *peer = tutti_links_peer(links, rank);
    int64_t deadline = tutti_now() + TUTTI_WAIT_FOR_CAUSE;
    while (!tutti_health_result(links->mesh->health) && !peer->has_left && tutti_now() < deadline)
        tutti_sleep(TUTTI_MILLISECOND);
}

void tutti_channel_answer(struct tutti_channel *channel) {
    const struct tutti_links *links = channel->peer->links;
    bool is_news = !channel->sends && channel->lane < TUTTI_LANE_COUNT;
    if (is_news && channel->networked)
        tutti_log(NCCL_LOG_INFO, "rank %d receives from rank %d through %s, on %d of its devices", links->mesh->rank,
                  channel->peer->rank, links->network->name, channel->rails.count);
    else if (is_news)
        tutti_log(NCCL_LOG_INFO, "rank %d receives from rank %d through shared memory", links->mesh->rank,
                  channel->peer->rank);
    atomic_store_explicit(&channel->answered, true, memory_order_release);
}

struct tutti_tally tutti_links_tally(const struct tutti_links *links, int rank) {
    struct tutti_tally tally = {0};
    const struct tutti_peer *peer = links->peers[rank];
    for (int lane = 0; peer && lane < TUTTI_ALL_LANES; lane++)
        for (int sends = 0; sends < 2; sends++)
            tally.transfers[lane][sends] = peer->channels[lane][sends].finished;
    return tally;
}

void tutti_links_note_departure(struct tutti_links *links, int rank, const struct tutti_tally *tally) {
    struct tutti_peer *peer = tutti_links_peer(links, rank);
    if (!peer || peer->has_left)
        return;
    peer->departure = !tally ? TUTTI_DIED : tally->aborts ? TUTTI_ABORTED : TUTTI_DESTROYED;
    if (tally)
        peer->tally = *tally;
    for (int lane = 0; !tally && lane < TUTTI_ALL_LANES; lane++)
        peer->tally.transfers[lane][true] = UINT64_MAX;
    atomic_store_explicit(&peer->has_left, true, memory_order_release);
}
