/* Relays puts. On a link's connection, each is a header, and then its data unless it has none. */
#include "core/rma/device.h"

#include "core/transport/connection.h"
#include "core/transport/net/net.h"

/* A smaller put is copied, so that it need not wait for the target's thread. */
enum { SMALLEST_IN_PLACE = 256 * 1024 };

static int rank_of(const struct tutti_rma *rma, const struct tutti_link *link) {
    return (int)(link - rma->links);
}

static void activate(struct tutti_rma *rma, struct tutti_link *link) {
    if (link->is_active)
        return;
    link->is_active = true;
    TAILQ_INIT(&link->puts);
    TAILQ_INSERT_TAIL(&rma->active, link, node);
}

/* ---- At the target ---- */

/* Returns how many of the bytes it has taken. The window is looked up for each piece, since it may close at any time.
 */
static size_t write_piece(struct tutti_rma *rma, int origin, const struct tutti_put_header *header, size_t done,
                          const char *data, size_t size) {
    const struct tutti_oob *oob = rma->peers->oob;
    struct tutti_window *window = tutti_window_find(rma, header->window);
    if (!window || !tutti_window_holds(&window->parts[oob->rank], header->offset, header->size)) {
        tutti_health_fail(rma->health, ncclInvalidUsage, "%s has put %zu bytes at offset %zu of window %zu, %s",
                          tutti_oob_name(oob, origin).text, (size_t)header->size, (size_t)header->offset,
                          (size_t)header->window, window ? "past its end" : "which this rank has deregistered");
        return 0;
    }
    if (!window->gpu_address) {
        memmove(window->start + header->offset + done, data, size);
        return size;
    }
    size = rma->device_table->post_letter(rma->device, window->gpu_address + header->offset + done, data, size);
    if (size)
        window->last_letter = ++rma->letters;
    return size;
}

static void count_signal(struct tutti_rma *rma, size_t number) {
    ++*tutti_shared_word(&tutti_signal_at(rma, number)->relayed);
    ++*tutti_shared_word(&rma->board->peers[tutti_signal_origin(rma, number)].applied);
}

static uint64_t count_landed(const struct tutti_rma *rma) {
    return rma->letters ? rma->device_table->count_landed(rma->device) : 0;
}

static void take_signal(struct tutti_rma *rma, int origin, uint64_t signal) {
    const uint32_t context = signal >> 32, index = (uint32_t)signal;
    if (signal == TUTTI_NO_SIGNAL)
        return;
    if (context >= (uint32_t)rma->contexts || index >= (uint32_t)rma->signals) {
        tutti_health_fail(rma->health, ncclInvalidUsage,
                          "%s has sent signal %u of context %u, but this rank's numRmaSig is %d and its numRmaCtx %d",
                          tutti_oob_name(rma->peers->oob, origin).text, index, context, rma->signals, rma->contexts);
        return;
    }
    const size_t number = tutti_signal_number(rma, origin, (int)context, (int)index);
    if (TAILQ_EMPTY(&rma->deferred) && count_landed(rma) == rma->letters) {
        count_signal(rma, number);
        return;
    }
    struct tutti_deferred_signal *deferred = malloc(sizeof *deferred);
    if (!deferred) {
        tutti_health_fail(rma->health, ncclSystemError, "out of memory for a signal");
        return;
    }
    *deferred = (struct tutti_deferred_signal){.letters = rma->letters, .number = number};
    TAILQ_INSERT_TAIL(&rma->deferred, deferred, node);
}

static bool count_deferred_signals(struct tutti_rma *rma) {
    bool moved = false;
    while (!TAILQ_EMPTY(&rma->deferred) && TAILQ_FIRST(&rma->deferred)->letters <= count_landed(rma)) {
        struct tutti_deferred_signal *deferred = TUTTI_POP(&rma->deferred, node);
        count_signal(rma, deferred->number);
        free(deferred);
        moved = true;
    }
    return moved;
}

void tutti_rma_check_wait(struct tutti_rma *rma, size_t signal) {
    const int origin = tutti_signal_origin(rma, signal);
    const struct tutti_peer *peer = rma->peers->by_rank[origin];
    const struct tutti_link *link = &rma->links[origin];
    if (peer && peer->has_hung_up && (link->has_ended || !link->is_announced) && TAILQ_EMPTY(&rma->deferred) &&
        tutti_signal_is_awaited(tutti_signal_at(rma, signal)))
        tutti_peer_fail_for_leaving(peer, &(struct tutti_signature){.collective = TUTTI_WAIT_SIGNAL});
}

/* ---- On the connections ---- */

/* Data is received in pieces that are only shown, as if they were to be reduced. Returns false if memory ran out. */
static bool begin(struct tutti_rma *rma, struct tutti_link *link, bool sends, const void *data, size_t size,
                  bool is_data) {
    struct tutti_peer *peer = tutti_peers_get(rma->peers, rank_of(rma, link));
    if (peer)
        *(sends ? &link->sending : &link->receiving) = (struct tutti_transfer){
            &peer->conns[TUTTI_RMA_CONN][sends],
            .envelope.signature = {.count = size, .collective = TUTTI_PUT_SIGNAL, .type = ncclUint8},
            .data = (char *)data,
            .size = size,
            .must_copy = sends && size < SMALLEST_IN_PLACE,
            .reduced = is_data,
            .needs_header = true};
    return peer;
}

static bool receive(struct tutti_rma *rma, struct tutti_link *link) {
    struct tutti_transfer *transfer = &link->receiving;
    if (!transfer->conn && !begin(rma, link, false, link->receives_data ? NULL : &link->heard,
                                  link->receives_data ? link->heard.size : sizeof link->heard, link->receives_data))
        return false;
    bool moved =
        !transfer->viewed && (link->receives_data ? tutti_transfer_advance(transfer)
                                                  : tutti_transfer_listen(transfer, &link->has_ended)) == TUTTI_MOVED;
    const size_t taken = transfer->viewed ? write_piece(rma, rank_of(rma, link), &link->heard, transfer->done,
                                                        transfer->view, transfer->viewed)
                                          : 0;
    if (taken)
        tutti_transfer_consume(transfer, taken);
    if (transfer->finished) {
        transfer->conn = NULL;
        link->receives_data = !link->receives_data && link->heard.size;
        if (!link->receives_data)
            take_signal(rma, rank_of(rma, link), link->heard.signal);
    }
    return moved || taken;
}

static void end_put(struct tutti_link *link, struct tutti_put *put) {
    link->sending = (struct tutti_transfer){0};
    TAILQ_REMOVE(&link->puts, put, node);
    put->is_sent = true;
}

static bool send_to_self(struct tutti_rma *rma, struct tutti_link *link, struct tutti_put *put) {
    size_t *done = &link->sending.done;
    if (put->header.size) {
        const size_t taken =
            write_piece(rma, rank_of(rma, link), &put->header, *done, put->data + *done, put->header.size - *done);
        if ((*done += taken) < put->header.size)
            return taken;
    }
    take_signal(rma, rank_of(rma, link), put->header.signal);
    end_put(link, put);
    return true;
}

static bool send_to_peer(struct tutti_rma *rma, struct tutti_link *link, struct tutti_put *put) {
    struct tutti_transfer *transfer = &link->sending;
    if (!transfer->conn && !begin(rma, link, true, link->sends_data ? (const void *)put->data : &put->header,
                                  link->sends_data ? put->header.size : sizeof put->header, link->sends_data))
        return false;
    const bool data_follows = transfer->more = transfer->detaches = !link->sends_data && put->header.size;
    const bool moved = tutti_transfer_advance(transfer) == TUTTI_MOVED;
    if (transfer->finished) {
        transfer->conn = NULL;
        if (!(link->sends_data = data_follows))
            end_put(link, put);
    }
    return moved;
}

void tutti_rma_send(struct tutti_rma *rma, int rank, struct tutti_put *put) {
    struct tutti_link *link = &rma->links[rank];
    if (!link->has_announced && rank != rma->peers->oob->rank)
        tutti_rma_announce(rma, rank);
    link->has_announced = true;
    activate(rma, link);
    *tutti_shared_word(&rma->board->peers[rank].sent) += put->header.signal != TUTTI_NO_SIGNAL;
    TAILQ_INSERT_TAIL(&link->puts, put, node);
}

static void abandon(struct tutti_rma *rma) {
    if (!rma->is_abandoned)
        tutti_peers_abandon(rma->peers, TUTTI_RMA_ENGINE);
    rma->is_abandoned = true;
}

bool tutti_rma_advance(struct tutti_rma *rma) {
    const struct tutti_oob *oob = rma->peers->oob;
    struct tutti_engine *engine = rma->peers->engines[TUTTI_RMA_ENGINE];
    if (tutti_health_result(rma->health)) {
        abandon(rma);
        return false;
    }
    if (rma->has_announcements && atomic_exchange(&rma->has_announcements, false))
        for (int rank = 0; rank < oob->nranks; rank++)
            if (rma->links[rank].is_announced)
                activate(rma, &rma->links[rank]);
    bool moved = tutti_engine_has_work(engine) && tutti_engine_sweep(engine);
    moved |= rma->device && rma->device_table->advance(rma->device);
    TUTTI_FOR_EACH (link, &rma->active, node) {
        struct tutti_put *put = TAILQ_FIRST(&link->puts);
        if (put && !tutti_health_result(rma->health))
            moved |= (rank_of(rma, link) == oob->rank ? send_to_self : send_to_peer)(rma, link, put);
        if (link->is_announced && !link->has_ended && !tutti_health_result(rma->health))
            moved |= receive(rma, link);
    }
    return count_deferred_signals(rma) || moved;
}
