/* Sends a transfer over shared memory, frame by frame. */
#include "core/transport/shm/fan_out.h"
#include "core/util/clock.h"
#include "core/util/log.h"

enum {
    /* Below these, waiting for the receiver costs more than the copy that it saves. */
    SMALLEST_MAPPED = 4 * 1024,
    SMALLEST_MAPPED_IF_IDLE = 32 * 1024,
    ALL_WIDENINGS = 1024 * 1024, /* of a communicator's stages together, unless they must buffer messages */
    LARGEST_BUFFERED = 128 * 1024,
};

/* ---- The stage ---- */

static size_t stage_offset(const struct tutti_sender *sender) {
    return sender->staged_bytes & (sender->stage_size - 1);
}

/* The first few stages that are filled get all their room. Most algorithms send much to only a few peers. */
static void try_to_widen(struct tutti_sender *sender) {
    atomic_size_t *widened = &sender->ends.common->widened_bytes;
    const size_t more = sender->stage_size - sender->window;
    size_t before = *widened;
    if (more && before + more <= ALL_WIDENINGS && atomic_compare_exchange_strong(widened, &before, before + more))
        sender->window = sender->stage_size;
}

static bool is_released(struct tutti_sender *sender, uint64_t position) {
    if ((int64_t)(position - sender->released_bytes) > 0)
        tutti_sender_read_releases(sender);
    return (int64_t)(position - sender->released_bytes) <= 0;
}

/* Returns how many of `size` bytes the next frame can take now. It skips the end of the window rather than make a short
 * piece. A narrow stage for messages starts again only when it is empty, so that it can still widen if it is stuck. */
static size_t make_room(struct tutti_sender *sender, size_t size) {
    const size_t wanted = tutti_min(size, TUTTI_SHORT_BYTES);
    if (stage_offset(sender) + wanted > sender->window) {
        try_to_widen(sender);
        if (sender->window < sender->stage_size && !sender->ends.is_collective) {
            tutti_sender_read_releases(sender);
            if (sender->released_frames != sender->frames)
                return 0;
        }
        if (stage_offset(sender) + wanted > sender->window) {
            sender->staged_bytes += sender->stage_size - stage_offset(sender);
            tutti_sender_read_releases(sender);
        }
    }
    size = tutti_min(tutti_min(size, sender->window / 2), sender->window - stage_offset(sender));
    return is_released(sender, sender->staged_bytes + size - sender->stage_size) ? size : 0;
}

static void publish_staged(struct tutti_sender *sender, struct tutti_cell *cell, const struct tutti_envelope *envelope,
                           size_t size, int timed_for) {
    cell->size = size;
    cell->position = sender->staged_bytes;
    sender->staged_bytes += tutti_stage_round_up(size);
    tutti_sender_publish(sender, cell, envelope, TUTTI_FRAME_STAGED, timed_for);
}

/* The next message is likely to be as long. Taking its lines from the receiver now keeps that off its critical path. */
bool tutti_shm_send_beside_cell(struct tutti_sender *sender, struct tutti_cell *cell,
                                const struct tutti_envelope *envelope, const void *data, size_t size) {
    if (sender->uses_annexes) {
        memcpy(tutti_cell_annex(sender->ring, sender->stage_size, cell), data, size);
        cell->inline_size = (uint16_t)size;
        tutti_sender_publish(sender, cell, envelope, TUTTI_FRAME_INLINE, 0);
        const struct tutti_cell *next = tutti_sender_cell(sender, sender->frames);
        tutti_prefetch_for_writing(tutti_cell_annex(sender->ring, sender->stage_size, next), size);
        return true;
    }
    if (!make_room(sender, size))
        return false;
    memcpy(sender->ring->stage + stage_offset(sender), data, size);
    publish_staged(sender, cell, envelope, size, 0);
    if (stage_offset(sender) + size <= sender->window)
        tutti_prefetch_for_writing(sender->ring->stage + stage_offset(sender), size);
    return true;
}

/* ---- Choosing the protocol ---- */

/* The load's address depends on the clock, whose top bit is 0. Otherwise the CPU would often load before it is read. */
static void probe_distance(struct tutti_sender *sender) {
    enum { PROBE_INTERVAL = 512 * 1024 };
    if (sender->sent_bytes < sender->next_probe)
        return;
    const int64_t start = tutti_real_time();
    const uint32_t beacon = atomic_load_explicit(&sender->ring->beacon + ((uint64_t)start >> 63), memory_order_relaxed);
    const int64_t end = tutti_real_time(), clock_cost = tutti_real_time() - end;
    if (beacon != sender->beacon)
        tutti_distance_note_miss(&sender->distance, end - start - clock_cost);
    sender->next_probe = sender->sent_bytes + (beacon == sender->beacon || sender->distance.doubt ? 1 : PROBE_INTERVAL);
    sender->beacon = beacon;
}

static void try_to_end_trial(struct tutti_sender *sender, int index, const struct tutti_choice_terms *terms) {
    static const char *const names[] = {"zero-copy", "cached", "streamed", "long cached", "long streamed"};
    struct tutti_choice *choice = &sender->choices[index];
    const char *name = names[choice->protocol];
    tutti_sender_read_releases(sender);
    if (sender->released_frames < choice->last_timed_frame)
        return;
    const float cost = tutti_choice_end_trial(
        choice, terms, atomic_load_explicit(&sender->ring->timed_nanoseconds[index], memory_order_relaxed));
    tutti_log(NCCL_LOG_TRACE, "rank %d times %s frames to rank %d at %.0f MB/s, in transfers like one of %zu bytes",
              sender->ends.rank, name, sender->ends.peer, 1e3 / cost, terms->size);
}

void tutti_sender_pick(struct tutti_sender *sender, enum tutti_use use, struct tutti_pick *pick) {
    pick->protocol = TUTTI_CACHED;
    if (pick->terms.size < TUTTI_SMALLEST_CHOSEN ||
        (!sender->choices && !(sender->choices = calloc(TUTTI_CHOICES, sizeof *sender->choices))))
        return;
    probe_distance(sender);
    pick->terms.is_near = sender->distance.is_near;
    const int index = tutti_choice_index(use, &pick->terms);
    struct tutti_choice *choice = &sender->choices[index];
    if (choice->phase == TUTTI_AWAITING_RECEIVER)
        try_to_end_trial(sender, index, &pick->terms);
    pick->protocol = tutti_choice_next(choice, &pick->terms);
    pick->choice = choice;
    pick->timed_for = choice->phase == TUTTI_TIMING ? index + 1 : 0;
}

void tutti_sender_copy(struct tutti_sender *sender, struct tutti_pick *pick, char *to, const char *from, size_t bytes) {
    pick->start = pick->timed_for ? tutti_real_time() : 0;
    tutti_copy(to, from, bytes, tutti_protocol_streams(pick->protocol));
    sender->copied_bytes += bytes;
}

void tutti_sender_note_frame(struct tutti_sender *sender, const struct tutti_pick *pick, size_t bytes) {
    if (pick->choice)
        tutti_choice_note_frame(pick->choice, &pick->terms, sender->frames, bytes,
                                pick->start ? tutti_real_time() - pick->start : 0);
}

static bool allows(const struct tutti_sender *sender, enum tutti_frame_kind kind) {
    return !(sender->forbidden >> kind & 1);
}

/* Returns the kind of frame by which the receiver could read the rest of the transfer in place, or 0. */
static enum tutti_frame_kind find_zero_copy(struct tutti_sender *sender, const struct tutti_transfer *transfer,
                                            bool *is_certain) {
    const struct tutti_settings *settings = sender->ends.settings;
    const int pull_from = transfer->load == TUTTI_SENDER_BUSY ? settings->pull_exchange_from : settings->pull_from;
    if (transfer->must_copy || transfer->size < (transfer->idle ? SMALLEST_MAPPED_IF_IDLE : SMALLEST_MAPPED))
        return 0;
    if (allows(sender, TUTTI_FRAME_MAPPED) &&
        tutti_shm_blocks_can_post(&sender->blocks, transfer->data + transfer->done, transfer->size - transfer->done)) {
        /* A copy may be worth making if it costs nothing, or if it takes the data out of a far cache. */
        *is_certain = !(transfer->idle && !transfer->reduced) && !(transfer->is_fresh && !sender->distance.is_near);
        return TUTTI_FRAME_MAPPED;
    }
    if (!allows(sender, TUTTI_FRAME_CMA) || transfer->load == TUTTI_SENDER_FREE || transfer->size < (size_t)pull_from)
        return 0;
    *is_certain = transfer->load == TUTTI_SENDER_BOTTLENECK || !pull_from;
    return TUTTI_FRAME_CMA;
}

static enum tutti_use find_use(const struct tutti_transfer *transfer) {
    if (transfer->is_fresh)
        return transfer->reduced ? TUTTI_FRESH_REDUCED : TUTTI_FRESH;
    return transfer->reduced ? TUTTI_REDUCED : transfer->load == TUTTI_SENDER_FREE ? TUTTI_ONE_WAY : TUTTI_EXCHANGED;
}

/* ---- A transfer's frames ---- */

static enum tutti_progress count_sent(struct tutti_sender *sender, struct tutti_transfer *transfer, size_t bytes) {
    sender->sent_bytes += bytes;
    transfer->done += bytes;
    transfer->started = true;
    transfer->finished = transfer->done == transfer->size;
    return TUTTI_MOVED;
}

/* A trial takes only as much of the transfer as it needs. */
static enum tutti_progress lend(struct tutti_sender *sender, struct tutti_transfer *transfer, struct tutti_cell *cell,
                                const struct tutti_pick *pick) {
    size_t size = transfer->size - transfer->done;
    if (pick->choice && pick->choice->phase < TUTTI_AWAITING_RECEIVER)
        size = tutti_min(size, tutti_stage_round_up((uint64_t)pick->choice->bytes_left));
    cell->size = size;
    cell->address = transfer->data + transfer->done;
    transfer->started = true;
    tutti_sender_publish(sender, cell, &transfer->envelope, sender->zero_copy, pick->timed_for);
    tutti_sender_note_frame(sender, pick, size);
    return TUTTI_MOVED;
}

/* What the receiver refuses is sent in another way. */
static enum tutti_progress await_return(struct tutti_sender *sender, struct tutti_transfer *transfer) {
    const struct tutti_ring *ring = sender->ring;
    tutti_sender_read_releases(sender);
    if (sender->released_frames != sender->frames)
        return TUTTI_IDLE;
    size_t end = transfer->done + tutti_sender_cell(sender, sender->frames - 1)->size;
    sender->forbidden |= atomic_load_explicit(&ring->refusals, memory_order_relaxed);
    if (atomic_load_explicit(&ring->declined, memory_order_relaxed) == sender->frames) {
        tutti_shm_blocks_note_declined(&sender->blocks, transfer->data + transfer->done);
        end = transfer->done;
    } else if (!allows(sender, sender->zero_copy)) {
        end = tutti_max(transfer->done, atomic_load_explicit(&ring->refused_at, memory_order_relaxed));
    }
    sender->zero_copy = 0;
    return count_sent(sender, transfer, tutti_min(end, transfer->size) - transfer->done);
}

enum tutti_progress tutti_sender_advance(struct tutti_transport *transport, struct tutti_transfer *transfer) {
    struct tutti_sender *sender = tutti_sender_of(transport);
    if (sender->zero_copy)
        return await_return(sender, transfer);
    if (transfer->size <= TUTTI_SHORT_BYTES && !transfer->fans_out)
        return tutti_shm_send_short(sender, &transfer->envelope, transfer->data, transfer->size)
                   ? count_sent(sender, transfer, transfer->size)
                   : TUTTI_IDLE;
    struct tutti_cell *cell = tutti_sender_next_cell(sender);
    transfer->is_held_up = false;
    if (!cell)
        return TUTTI_IDLE;
    if (transfer->fans_out) {
        const size_t bytes = tutti_fan_send(sender, transfer, cell);
        return bytes ? count_sent(sender, transfer, bytes) : transfer->fans_out ? TUTTI_IDLE : TUTTI_MOVED;
    }

    bool is_certain = false;
    const enum tutti_frame_kind zero_copy = find_zero_copy(sender, transfer, &is_certain);
    struct tutti_pick pick = {.terms = {transfer->size, sender->window, zero_copy, transfer->load == TUTTI_SENDER_FREE,
                                        .readers = 1, .is_fresh = transfer->is_fresh}};
    if (!is_certain)
        tutti_sender_pick(sender, find_use(transfer), &pick);
    else if (transfer->is_fresh)
        probe_distance(sender);
    if (pick.protocol == TUTTI_ZERO_COPY && zero_copy == TUTTI_FRAME_MAPPED &&
        !tutti_shm_blocks_post(&sender->blocks, &sender->ends, transfer->data + transfer->done,
                               transfer->size - transfer->done, &cell->place))
        pick = (struct tutti_pick){.protocol = TUTTI_CACHED_LONG};
    if (pick.protocol == TUTTI_ZERO_COPY) {
        sender->zero_copy = zero_copy;
        return lend(sender, transfer, cell, &pick);
    }
    const size_t size =
        make_room(sender, tutti_min(transfer->size - transfer->done, tutti_protocol_frame_bytes(pick.protocol)));
    if (!size)
        return TUTTI_IDLE;
    tutti_sender_copy(sender, &pick, sender->ring->stage + stage_offset(sender), transfer->data + transfer->done, size);
    publish_staged(sender, cell, &transfer->envelope, size, pick.timed_for);
    tutti_sender_note_frame(sender, &pick, size);
    return count_sent(sender, transfer, size);
}

/* Two ranks may both send before they receive. So a small message that has waited this long gets the whole stage. */
void tutti_sender_list_wakers(struct tutti_transport *transport, const struct tutti_transfer *transfer,
                              struct tutti_wakers *wakers) {
    struct tutti_sender *sender = tutti_sender_of(transport);
    if (!sender->ends.is_collective && !sender->zero_copy && transfer->size <= LARGEST_BUFFERED)
        sender->window = sender->stage_size;
    tutti_wakers_add_word(wakers, &sender->ring->sender_sleeps);
}
