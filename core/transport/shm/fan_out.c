#include "core/transport/shm/fan_out.h"

#include "core/mem/allocation.h"
#include "core/transport/peers.h"
#include "plugins/common/descriptor.h"

#include <sys/mman.h>

enum { STAGE_BYTES = TUTTI_FAN_STAGE_BYTES };

/* Positions count all bytes that were ever fanned out. */
struct tutti_fan {
    char *stage;
    int fd;
    uint64_t written, released; /* the second as last found */
    TAILQ_HEAD(, tutti_sender) readers;

    /* These describe the fan-out in progress. */
    struct tutti_sender *leader; /* null once it has given up */
    int member_count;
    uint64_t copied_to;
};

static struct tutti_fan *create(void) {
    struct tutti_fan *fan = calloc(1, sizeof *fan);
    if (!fan || !(fan->stage = tutti_memory_create("tutti-fan-out", STAGE_BYTES, &fan->fd))) {
        free(fan);
        return NULL;
    }
    madvise(fan->stage, STAGE_BYTES, MADV_DONTFORK);
    TAILQ_INIT(&fan->readers);
    return fan;
}

bool tutti_fan_join(struct tutti_sender *sender) {
    const struct tutti_shm_ends *ends = &sender->ends;
    struct tutti_fan *fan = ends->common->fan ? ends->common->fan : (ends->common->fan = create());
    const struct tutti_fd_name name = {ends->rank, (int16_t)ends->conn_index, .block = TUTTI_FAN_STAGE_BLOCK};
    if (!fan || tutti_fd_socket_post_retrying(ends->peer_info, ends->peer, name, fan->fd))
        return false;
    TAILQ_INSERT_TAIL(&fan->readers, sender, in_fan);
    sender->fan = fan;
    return true;
}

void tutti_fan_leave(struct tutti_sender *sender) {
    if (sender->fan)
        TAILQ_REMOVE(&sender->fan->readers, sender, in_fan);
}

void tutti_fan_free(struct tutti_fan *fan) {
    if (!fan)
        return;
    munmap(fan->stage, STAGE_BYTES);
    tutti_fd_close(fan->fd);
    free(fan);
}

/* Returns the first position that the reader may still need, or TUTTI_NOT_IN_FAN. */
static uint64_t find_needed(const struct tutti_sender *reader) {
    const uint64_t released = atomic_load_explicit(&reader->ring->released_fanned, memory_order_acquire);
    return released < reader->fanned_to ? released : reader->fan_next;
}

static bool is_in_the_way(uint64_t needed, uint64_t end) {
    return needed != TUTTI_NOT_IN_FAN && end - needed > STAGE_BYTES;
}

/* Returns whether the stage may be written up to that position. If not, *outsider is set if a reader is in the way that
 * has no part in the fan-out. */
static bool has_room(struct tutti_fan *fan, uint64_t end, bool *outsider) {
    if (!is_in_the_way(fan->released, end))
        return true;
    fan->released = fan->written;
    TUTTI_FOR_EACH (reader, &fan->readers, in_fan) {
        const uint64_t needed = find_needed(reader);
        fan->released = tutti_min(fan->released, needed);
        reader->holds_fan_up = is_in_the_way(needed, end);
        *outsider |= reader->holds_fan_up && reader->fan_next == TUTTI_NOT_IN_FAN;
    }
    return !is_in_the_way(fan->released, end);
}

void tutti_fan_trim(struct tutti_fan *fan) {
    if (fan && has_room(fan, fan->written + STAGE_BYTES, &(bool){false}))
        tutti_memory_advise(fan->stage, STAGE_BYTES, MADV_REMOVE);
}

static size_t bytes_before_end(uint64_t position) {
    return STAGE_BYTES - position % STAGE_BYTES;
}

/* A short message does not wrap. */
static uint64_t find_start(const struct tutti_fan *fan, size_t size) {
    const size_t rest = bytes_before_end(fan->written);
    return fan->written + (rest < tutti_min(size, TUTTI_SHORT_BYTES) ? rest : 0);
}

static void publish(struct tutti_sender *sender, struct tutti_cell *cell, const struct tutti_envelope *envelope,
                    uint64_t position, size_t size, int timed_for) {
    cell->size = size;
    cell->position = position;
    sender->fanned_to = position + size;
    sender->holds_fan_up = false;
    tutti_sender_publish(sender, cell, envelope, TUTTI_FRAME_FANNED, timed_for);
}

bool tutti_fan_write_short(struct tutti_fan *fan, const void *data, size_t size, uint64_t *position) {
    *position = find_start(fan, size);
    if (!has_room(fan, *position + size, &(bool){false}))
        return false;
    memcpy(fan->stage + *position % STAGE_BYTES, data, size);
    fan->written = tutti_stage_round_up(*position + size);
    return true;
}

bool tutti_fan_send_short(struct tutti_sender *sender, const struct tutti_envelope *envelope, uint64_t position,
                          size_t size) {
    struct tutti_cell *cell = tutti_sender_next_cell(sender);
    if (cell)
        publish(sender, cell, envelope, position, size, 0);
    return cell;
}

/* Returns null if the transfer is to send by itself: its readers can take the data in place, or a cell holds it. */
static struct tutti_sender *find_member(const struct tutti_transfer *transfer) {
    const struct tutti_connection *conn = transfer->conn;
    if (!transfer->fans_out || !conn->transport || conn->via != TUTTI_VIA_SHM || transfer->size <= TUTTI_INLINE_BYTES)
        return NULL;
    struct tutti_sender *sender = tutti_sender_of(conn->transport);
    const bool is_lent = !transfer->must_copy && transfer->size >= TUTTI_SMALLEST_CHOSEN &&
                         ((!(sender->forbidden >> TUTTI_FRAME_CMA & 1) && !sender->ends.settings->pull_from) ||
                          (!(sender->forbidden >> TUTTI_FRAME_MAPPED & 1) &&
                           tutti_shm_blocks_can_post(&sender->blocks, transfer->data, transfer->size)));
    return sender->fan && !is_lent ? sender : NULL;
}

/* The leader's reader times the trials. The one in the middle is the likeliest to be as far as most. */
void tutti_fan_begin(struct tutti_transfer *transfers, int count) {
    int members = 0, seen = 0;
    for (int i = 0; i < count; i++)
        members += transfers[i].fans_out = find_member(&transfers[i]);
    for (struct tutti_transfer *transfer = transfers; transfer < transfers + count; transfer++) {
        if (!(transfer->fans_out &= members > 1))
            continue;
        struct tutti_sender *sender = tutti_sender_of(transfer->conn->transport);
        struct tutti_fan *fan = sender->fan;
        sender->fan_next = fan->copied_to = fan->written = find_start(fan, transfer->size);
        fan->member_count = members;
        if (seen++ == members / 2)
            fan->leader = sender;
    }
}

/* Returns how many bytes the leader has copied. */
static size_t copy_piece(struct tutti_fan *fan, const struct tutti_transfer *transfer, struct tutti_pick *pick) {
    const bool only_sends = transfer->load == TUTTI_SENDER_BOTTLENECK;
    bool outsider = false;
    pick->terms =
        (struct tutti_choice_terms){transfer->size, STAGE_BYTES, false, only_sends, .readers = fan->member_count};
    tutti_sender_pick(fan->leader, TUTTI_FANNED_OUT, pick);
    const size_t size = tutti_min(tutti_min(transfer->size - transfer->done, bytes_before_end(fan->copied_to)),
                                  tutti_protocol_frame_bytes(pick->protocol));
    if (!has_room(fan, fan->copied_to + size, &outsider)) {
        fan->leader = outsider ? NULL : fan->leader;
        return 0;
    }
    tutti_sender_copy(fan->leader, pick, fan->stage + fan->copied_to % STAGE_BYTES, transfer->data + transfer->done,
                      size);
    fan->copied_to += size;
    fan->written = tutti_stage_round_up(fan->copied_to);
    return size;
}

size_t tutti_fan_send(struct tutti_sender *sender, struct tutti_transfer *transfer, struct tutti_cell *cell) {
    struct tutti_fan *fan = sender->fan;
    struct tutti_pick pick = {0};
    const size_t size = sender == fan->leader
                            ? copy_piece(fan, transfer, &pick)
                            : tutti_min(fan->copied_to - sender->fan_next, bytes_before_end(sender->fan_next));
    if (size) {
        publish(sender, cell, &transfer->envelope, sender->fan_next, size, pick.timed_for);
        tutti_sender_note_frame(sender, &pick, size);
        sender->fan_next += size;
    }
    if (size ? transfer->done + size == transfer->size : !fan->leader) {
        sender->fan_next = TUTTI_NOT_IN_FAN;
        transfer->fans_out = false;
    } else if (!size) {
        transfer->is_held_up = !sender->holds_fan_up;
    }
    return size;
}
