#include "core/gpu/relay.h"

#include "core/gpu/gpu.h"
#include "core/transport/connection.h"
#include "core/transport/net/net.h"

enum { FEWEST_PIECES = 64 };

struct tutti_relay *tutti_relay_create(struct tutti_gpu *gpu, const struct tutti_job *job, uint64_t launch,
                                       const struct tutti_run *first, size_t run_count) {
    const size_t handoffs = first->passes ? TUTTI_GPU_HANDOFFS : TUTTI_GPU_MESSAGE_HANDOFFS;
    const size_t capacity = first->passes ? tutti_max((job->is_pipelined ? 6 : 2) * job->widest_round, FEWEST_PIECES)
                                          : TUTTI_GPU_MESSAGE_HANDOFFS;
    struct tutti_relay *relay =
        malloc(sizeof *relay + handoffs * sizeof *relay->busy + capacity * sizeof *relay->pieces);
    if (!relay)
        return NULL;
    *relay = (struct tutti_relay){.gpu = gpu,
                                  .job = job,
                                  .launch = launch,
                                  .run = first,
                                  .end = first + run_count,
                                  .pieces = (struct tutti_piece *)(relay->busy + handoffs),
                                  .capacity = capacity};
    memset(relay->busy, 0, handoffs * sizeof *relay->busy);
    if (!first->passes)
        job->flows[first->first_flow].conn->network->is_receiving |= !job->flows[first->first_flow].sends;
    return relay;
}

static struct tutti_piece *piece_at(const struct tutti_relay *relay, size_t number) {
    return &relay->pieces[number % relay->capacity];
}

static bool is_message(const struct tutti_piece *piece) {
    return piece->flow->signature.collective == TUTTI_SEND_RECV;
}

/* ---- The order of the pieces, which is the kernel's. ---- */

/* Describes the piece at the relay's position, if there is one, and sets its offset. An empty flow has one piece. */
static bool find_piece(const struct tutti_relay *relay, struct tutti_piece *piece, size_t *offset) {
    const struct tutti_run *run = relay->run;
    const struct tutti_flow *flow = &relay->job->flows[run->first_flow + relay->flow];
    const size_t frames = run->passes ? tutti_min(run->piece_channels, run->channels - relay->channel) : 1;
    *offset = run->passes ? ((size_t)(relay->pass - flow->lag) * run->channels + relay->channel) * flow->frame_bytes
                          : relay->offset;
    if (relay->pass < flow->lag || (*offset && *offset >= flow->bytes))
        return false;
    const size_t bytes = tutti_min(frames * flow->frame_bytes, flow->bytes - *offset);
    *piece = (struct tutti_piece){
        flow,
        {flow->conn->network->conns[flow->sends],
         {flow->signature, 0},
         .size = bytes,
         .is_slice = flow->is_bulk,
         .detaches = true,
         .more = flow->more},
        .handoff = run->passes ? (run->first_handoff + relay->pass * run->flow_count + relay->flow) % TUTTI_GPU_HANDOFFS
                               : (uint32_t)(relay->admitted % TUTTI_GPU_MESSAGE_HANDOFFS),
        .first_channel = relay->channel,
        .channel_count = bytes ? (uint32_t)((bytes - 1) / flow->frame_bytes + 1) : 1};
    return true;
}

/* In a round, all of one group of channels comes before the next group, so that the groups fall out of step. */
static void step_forward(struct tutti_relay *relay) {
    const struct tutti_run *run = relay->run;
    const struct tutti_flow *flow = &relay->job->flows[run->first_flow + relay->flow];
    if (!run->passes && (relay->offset += flow->frame_bytes) < flow->bytes)
        return;
    relay->offset = 0;
    relay->flow++;
    if (flow->ends_round) {
        relay->channel += relay->channel + run->piece_channels < run->channels ? run->piece_channels : -relay->channel;
        relay->flow = relay->round = relay->channel ? relay->round : relay->flow;
    }
    if (relay->flow < run->flow_count)
        return;
    relay->flow = relay->round = 0;
    if (++relay->pass < run->passes)
        return;
    relay->pass = 0;
    relay->run++;
    if (!run->passes && !flow->sends)
        flow->conn->network->is_receiving = false;
}

/* ---- Memory for the pieces ---- */

static void place_at(struct tutti_piece *piece, struct tutti_net_memory *memory, char *data,
                     tutti_gpu_address address) {
    piece->transfer.data = data;
    piece->transfer.memory = piece->flow->is_bulk ? memory : NULL;
    piece->address = address;
}

static bool take_from_ring(struct tutti_relay *relay, struct tutti_piece *piece) {
    const bool on_device = tutti_flow_on_device(piece->flow), sends = piece->flow->sends;
    struct tutti_net_memory *ring = &relay->job->rings[on_device][sends]->slab.memory;
    size_t *end = &relay->ring_ends[on_device][sends], *used = &relay->ring_used[on_device][sends];
    const size_t bytes = tutti_ring_space(piece->transfer.size);
    const size_t start = *end + bytes > ring->region.size ? 0 : *end;
    const size_t space = bytes + (start == *end ? 0 : ring->region.size - *end);
    if (*used + space > ring->region.size)
        return false;
    place_at(piece, ring, ring->region.start + start, tutti_staging_address(ring, ring->region.start + start));
    *end = start + bytes;
    *(piece->user = used) += piece->space = space;
    return true;
}

/* `user` is what the slot counts in, and it has to stay below `most`. */
static bool take_slot(struct tutti_gpu *gpu, struct tutti_gpu_network *network, bool sends, size_t *user,
                      const size_t *most, struct tutti_early_piece *slot) {
    struct tutti_stagings *all = &gpu->staging;
    pthread_mutex_lock(&all->lock);
    slot->data = *user < *most ? tutti_pool_take(&all->pools[network->is_direct[sends]], &network->pool_users[sends],
                                                 true, &slot->slab)
                               : NULL;
    *user += slot->data != NULL;
    pthread_mutex_unlock(&all->lock);
    return slot->data;
}

static bool take_from_pool(struct tutti_relay *relay, struct tutti_piece *piece) {
    struct tutti_gpu_network *network = piece->flow->conn->network;
    struct tutti_stagings *all = &relay->gpu->staging;
    const bool sends = piece->flow->sends, on_device = network->is_direct[sends], is_first = !relay->slots;
    struct tutti_early_piece slot;
    if (!sends && network->early_taken < network->early_count) {
        slot = network->early[network->early_taken++ % TUTTI_LENGTH(network->early)];
        piece->user = &all->used[on_device].early;
        piece->transfer.is_expected = true;
    } else {
        piece->user = is_first ? &all->used[on_device].queues : &all->used[on_device].spare;
        if (relay->slots >= TUTTI_QUEUE_SLOTS ||
            !take_slot(relay->gpu, network, sends, piece->user,
                       is_first ? &all->granted[on_device].queues : &all->granted[on_device].spare, &slot))
            return false;
    }
    place_at(piece, slot.slab, slot.data, tutti_staging_address(slot.slab, slot.data));
    piece->slab = slot.slab;
    piece->space = 1;
    relay->slots++;
    return true;
}

static void give_back(struct tutti_relay *relay, const struct tutti_piece *piece) {
    if (piece->user)
        *piece->user -= piece->space;
    if (!piece->slab)
        return;
    pthread_mutex_lock(&relay->gpu->staging.lock);
    tutti_pool_give(piece->slab, piece->transfer.data);
    pthread_mutex_unlock(&relay->gpu->staging.lock);
    relay->slots--;
}

/* Returns ncclSuccess if the network takes the piece in place, and ncclInProgress while that is not known. */
static ncclResult_t try_in_place(struct tutti_piece *piece, size_t offset) {
    const struct tutti_flow *flow = piece->flow;
    struct tutti_gpu_network *network = flow->conn->network;
    if (!flow->memory || flow->memory->was_refused || (!flow->sends && network->early_taken < network->early_count))
        return ncclInvalidUsage;
    ncclResult_t result = tutti_net_register(piece->transfer.conn, true, flow->memory);
    if (!result) { /* NOLINTNEXTLINE(performance-no-int-to-ptr): only the network device follows it */
        place_at(piece, flow->memory, (char *)(flow->address + offset), flow->address + offset);
        network->waits[flow->sends].since = 0;
    } else if (result != ncclInProgress) {
        flow->memory->was_refused = true;
        tutti_warn_once("a registered GPU buffer is copied after all, since the network does not take it: %s",
                        tutti_network_take_warning(result));
    } else if (flow->conn->peer->has_left) { /* the transfer will say what follows from that */
        return ncclRemoteError;
    } else if (!network->waits[flow->sends].since) {
        network->waits[flow->sends] = (struct tutti_gpu_wait){flow->signature, .since = tutti_now()};
    }
    return result;
}

static bool place(struct tutti_relay *relay, struct tutti_piece *piece, size_t offset) {
    const struct tutti_gpu_network *network = piece->flow->conn->network;
    const bool sends = piece->flow->sends;
    ncclResult_t result = try_in_place(piece, offset);
    if (!result || result == ncclInProgress)
        return !result;
    if (!is_message(piece) && (sends || !piece->flow->is_bulk || network->early_taken == network->early_count))
        return take_from_ring(relay, piece);
    if (piece->flow->is_bulk)
        return take_from_pool(relay, piece);
    if (relay->small_pieces)
        return false;
    place_at(piece, NULL, network->small[sends], network->small_address[sends]);
    *(piece->user = &relay->small_pieces) = piece->space = 1;
    return true;
}

/* A slot has room for any piece, so its receive can be posted before the call's header has come. */
static bool announce(struct tutti_relay *relay, struct tutti_piece *piece) {
    struct tutti_transfer whole = piece->transfer;
    if (piece->flow->sends)
        return true;
    whole.size = piece->slab ? relay->gpu->backend.plans.topology.sizes.message_piece : whole.size;
    return tutti_net_expect(&whole, false);
}

static bool admit(struct tutti_relay *relay) {
    const size_t before = relay->admitted;
    for (; relay->run < relay->end && relay->admitted - relay->oldest < relay->capacity; step_forward(relay)) {
        struct tutti_piece *piece = piece_at(relay, relay->admitted);
        size_t offset = 0;
        if (!relay->is_placed && !find_piece(relay, piece, &offset))
            continue;
        relay->is_placed = relay->is_placed || place(relay, piece, offset);
        if (!relay->is_placed || !announce(relay, piece))
            break;
        uint64_t *last_launch = &piece->flow->conn->network->launches[piece->flow->sends];
        piece->transfer.needs_header = *last_launch != relay->launch;
        *last_launch = relay->launch;
        piece->state = piece->flow->sends ? TUTTI_PIECE_NEW : TUTTI_PIECE_IN_NETWORK;
        relay->is_placed = false;
        relay->admitted++;
        relay->unfinished++;
    }
    return relay->admitted > before;
}

bool tutti_relay_receive_early(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn) {
    struct tutti_gpu_network *network = conn->network;
    struct tutti_stagings *all = &gpu->staging;
    const bool on_device = network->is_direct[false];
    struct tutti_early_piece *slot = &network->early[network->early_count % TUTTI_LENGTH(network->early)];
    if (network->early_count - network->early_taken >= tutti_early_pieces(gpu) ||
        !take_slot(gpu, network, false, &all->used[on_device].early, &all->granted[on_device].early, slot))
        return false;
    struct tutti_transfer transfer = {network->conns[false], .data = slot->data, .is_slice = true, .memory = slot->slab,
                                      .size = gpu->backend.plans.topology.sizes.message_piece};
    if (tutti_net_expect(&transfer, false))
        return ++network->early_count;
    pthread_mutex_lock(&all->lock);
    tutti_pool_give(slot->slab, slot->data);
    pthread_mutex_unlock(&all->lock);
    all->used[on_device].early--;
    return false;
}

/* ---- The kernel's side ---- */

static uint64_t channels_of(const struct tutti_piece *piece) {
    return UINT64_MAX >> (64 - piece->channel_count) << piece->first_channel;
}

static struct tutti_gpu_handoff *handoff_of(const struct tutti_relay *relay, const struct tutti_piece *piece,
                                            uint32_t index) {
    if (is_message(piece))
        return &piece->flow->conn->network->handoffs[piece->flow->sends][piece->handoff];
    struct tutti_gpu_handoff *all = relay->gpu->staging.handoffs->pointer;
    return &all[(piece->first_channel + index) * TUTTI_GPU_HANDOFFS + piece->handoff];
}

static void hand_to_kernel(const struct tutti_relay *relay, struct tutti_piece *piece) {
    piece->state = TUTTI_PIECE_IN_KERNEL;
    for (uint32_t i = 0; i < piece->channel_count && !piece->flow->is_first; i++) {
        struct tutti_gpu_handoff *handoff = handoff_of(relay, piece, i);
        if (!piece->flow->sends)
            tutti_gpu_store(&handoff->scalar, piece->transfer.envelope.scalar);
        tutti_gpu_store(&handoff->place, piece->address + (size_t)i * piece->flow->frame_bytes);
    }
}

/* The next launch may already have filled the handoff of a receive, so that one is left as it is. */
static bool take_from_kernel(struct tutti_relay *relay, struct tutti_piece *piece) {
    const bool sends = piece->flow->sends;
    for (uint32_t i = 0; i < piece->channel_count; i++) {
        uint64_t place = tutti_gpu_load(&handoff_of(relay, piece, i)->place);
        if (sends ? place != TUTTI_GPU_FILLED : place > TUTTI_GPU_FILLED)
            return false;
    }
    piece->transfer.envelope.scalar = sends ? tutti_gpu_load(&handoff_of(relay, piece, 0)->scalar) : 0;
    for (uint32_t i = 0; i < piece->channel_count && sends; i++)
        tutti_gpu_store(&handoff_of(relay, piece, i)->place, 0);
    relay->busy[piece->handoff] &= ~channels_of(piece);
    piece->state = sends ? TUTTI_PIECE_IN_NETWORK : TUTTI_PIECE_DONE;
    return true;
}

/* ---- The network's side ---- */

enum tutti_progress tutti_relay_poll(struct tutti_gpu_network *network, struct tutti_transfer *transfer, int64_t now) {
    struct tutti_gpu_wait *wait = &network->waits[transfer->conn->sends];
    enum tutti_progress progress = tutti_transfer_advance(transfer);
    wait->call = transfer->envelope.signature;
    wait->since = progress != TUTTI_IDLE ? 0 : wait->since ? wait->since : now;
    return progress;
}

/* A large send that has been queued is then watched until it has arrived. Each connection takes its pieces in order. */
static bool move_piece(struct tutti_relay *relay, struct tutti_piece *piece, bool *is_held_up, int64_t now) {
    struct tutti_transfer *transfer = &piece->transfer;
    if (*is_held_up || tutti_health_result(relay->gpu->health))
        return false;
    enum tutti_progress progress = tutti_relay_poll(piece->flow->conn->network, transfer, now);
    if (!transfer->finished) {
        *is_held_up = true;
    } else if (transfer->ticket && !transfer->settles) {
        transfer->settles = true;
        transfer->detaches = transfer->finished = false;
    } else {
        piece->state = piece->flow->sends ? TUTTI_PIECE_DONE : TUTTI_PIECE_ARRIVED;
        relay->unfinished -= piece->flow->sends;
    }
    return progress == TUTTI_MOVED;
}

static bool advance_piece(struct tutti_relay *relay, struct tutti_piece *piece, bool has_handoff, int64_t now) {
    bool *is_held_up = piece->flow->conn->network->is_held_up[piece->flow->sends];
    bool moved = false;
    if (piece->state == TUTTI_PIECE_NEW && has_handoff)
        hand_to_kernel(relay, piece);
    if (piece->state == TUTTI_PIECE_IN_KERNEL)
        moved = take_from_kernel(relay, piece);
    if (piece->state == TUTTI_PIECE_IN_NETWORK)
        moved |= move_piece(relay, piece, &is_held_up[piece->transfer.settles], now);
    else if (piece->state < TUTTI_PIECE_IN_NETWORK && piece->flow->sends)
        is_held_up[false] = true;
    if (piece->state == TUTTI_PIECE_ARRIVED && has_handoff) {
        hand_to_kernel(relay, piece);
        relay->unfinished--;
    }
    return moved;
}

bool tutti_relay_advance(struct tutti_relay *relay, int64_t now) {
    bool moved = admit(relay);
    for (; relay->claimed < relay->admitted; relay->claimed++) {
        const struct tutti_piece *piece = piece_at(relay, relay->claimed);
        if (relay->busy[piece->handoff] & channels_of(piece))
            break;
        relay->busy[piece->handoff] |= channels_of(piece);
    }
    for (size_t number = relay->oldest; number < relay->admitted; number++) {
        const struct tutti_flow *flow = piece_at(relay, number)->flow;
        memset(flow->conn->network->is_held_up[flow->sends], 0, sizeof *flow->conn->network->is_held_up);
    }
    for (size_t number = relay->oldest; number < relay->admitted; number++)
        moved |= advance_piece(relay, piece_at(relay, number), number < relay->claimed, now);
    for (; relay->oldest < relay->admitted && piece_at(relay, relay->oldest)->state == TUTTI_PIECE_DONE;
         relay->oldest++)
        give_back(relay, piece_at(relay, relay->oldest));
    return moved;
}
