/* The sending end of a shared-memory transport, which chooses each transfer's protocol. */
#include "core/mem/allocation.h"
#include "core/transport/shm/blocks.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <sys/mman.h>

enum {
    LARGEST_STAGE = 512 * 1024,
    SMALLEST_STAGE = 64 * 1024,
    ALL_STAGES = 4 * 1024 * 1024, /* for one connection index, unless each stage is the smallest */
    STAGED_PIECE = 32 * 1024,
    /* Below these, waiting for the receiver costs more than the copy that it saves. */
    SMALLEST_MAPPED = 4 * 1024,
    SMALLEST_MAPPED_IF_IDLE = 32 * 1024,
    /* CMA and staging are timed in turn on the first few transfers that could use CMA, and then once in each period. */
    FIRST_TRIALS = 4,
    TRIAL_PERIOD = 31, /* a prime, so that a program's loop does not always time the same transfer */
};

struct sender {
    struct tutti_transport transport;
    struct tutti_shm_ends ends;
    struct tutti_ring *ring;
    size_t stage_size;
    uint64_t frames, staged_bytes;
    uint64_t released_frames, released_bytes; /* as last read */
    unsigned forbidden;                       /* a bit per kind of frame */
    enum tutti_frame_kind zero_copy;          /* the kind of frame by which the receiver is reading our data, or 0 */
    uint64_t cookie;
    struct tutti_shm_blocks blocks;
    unsigned choices[TUTTI_SIZE_CLASSES];
    bool is_timed;      /* the present transfer */
    int64_t time_taken; /* in staging it */
    struct tutti_copy_cost staging;
};

static void read_releases(struct sender *sender) {
    sender->released_frames = atomic_load_explicit(&sender->ring->released_frames, memory_order_acquire);
    sender->released_bytes = atomic_load_explicit(&sender->ring->released_bytes, memory_order_acquire);
}

/* The receiver's counters are read only when what is known of them is not enough. */
static bool has_room(struct sender *sender, size_t bytes) {
    for (bool fresh = false;; fresh = true) {
        if (sender->frames - sender->released_frames < TUTTI_CELL_COUNT &&
            (!bytes || sender->staged_bytes + bytes - sender->released_bytes <= sender->stage_size))
            return true;
        if (fresh)
            return false;
        read_releases(sender);
    }
}

static struct tutti_cell *next_cell(const struct sender *sender) {
    return &sender->ring->cells[sender->frames % TUTTI_CELL_COUNT];
}

static void publish(struct sender *sender, const struct tutti_envelope *envelope, enum tutti_frame_kind kind) {
    struct tutti_cell *cell = next_cell(sender);
    cell->kind = (uint16_t)kind;
    cell->envelope = *envelope;
    atomic_store_explicit(&cell->stamp, (uint32_t)++sender->frames, memory_order_release);
}

static size_t stage_offset(const struct sender *sender) {
    return sender->staged_bytes & (sender->stage_size - 1);
}

static bool copy_frame(struct sender *sender, const struct tutti_envelope *envelope, const char *data, size_t size) {
    struct tutti_cell *cell = next_cell(sender);
    bool fits_cell = size <= TUTTI_INLINE_BYTES;
    if (!has_room(sender, fits_cell ? 0 : size))
        return false;
    if (size)
        memcpy(fits_cell ? cell->bytes : sender->ring->stage + stage_offset(sender), data, size);
    if (fits_cell) {
        cell->inline_size = (uint16_t)size;
    } else {
        cell->size = size;
        cell->is_timed = sender->is_timed;
        cell->position = sender->staged_bytes;
        sender->staged_bytes += tutti_stage_round_up(size);
    }
    publish(sender, envelope, fits_cell ? TUTTI_FRAME_INLINE : TUTTI_FRAME_STAGED);
    return true;
}

/* Returns how much of `size` the next frame can take. It skips the end of the stage rather than make a short piece. */
static size_t fit_frame(struct sender *sender, size_t size) {
    size_t rest = sender->stage_size - stage_offset(sender);
    if (size <= rest || size <= TUTTI_INLINE_BYTES)
        return size;
    if (rest > TUTTI_SHORT_BYTES)
        return rest;
    sender->staged_bytes += rest;
    return size;
}

bool tutti_shm_send_short(struct tutti_transport *transport, const struct tutti_envelope *envelope, const void *data,
                          size_t size) {
    struct sender *sender = (struct sender *)transport;
    return copy_frame(sender, envelope, data, fit_frame(sender, size));
}

void tutti_shm_set_senders_cpu(struct tutti_transport *transport, int cpu) {
    struct tutti_ring *ring = ((struct sender *)transport)->ring;
    if (atomic_load_explicit(&ring->cpu, memory_order_relaxed) != cpu) /* a store would invalidate the line */
        atomic_store_explicit(&ring->cpu, cpu, memory_order_relaxed);
}

static enum tutti_progress send_staged(struct sender *sender, struct tutti_transfer *transfer) {
    size_t size = fit_frame(sender, tutti_min(transfer->size - transfer->done, STAGED_PIECE));
    int64_t start = sender->is_timed ? tutti_real_time() : 0;
    if (!copy_frame(sender, &transfer->envelope, size ? transfer->data + transfer->done : NULL, size))
        return TUTTI_IDLE;
    transfer->done += size;
    transfer->started = true;
    transfer->finished = transfer->done == transfer->size;
    if (sender->is_timed) {
        sender->time_taken += tutti_real_time() - start;
        if (transfer->finished)
            tutti_copy_cost_record(&sender->staging, transfer->size, sender->time_taken);
        sender->is_timed = !transfer->finished;
    }
    return TUTTI_MOVED;
}

static bool allows(const struct sender *sender, enum tutti_frame_kind kind) {
    return !(sender->forbidden >> kind & 1);
}

static bool choose_pulling(struct sender *sender, const struct tutti_transfer *transfer) {
    const struct tutti_settings *settings = sender->ends.settings;
    size_t size = transfer->size;
    int smallest = transfer->load == TUTTI_SENDER_BUSY ? settings->pull_exchange_from : settings->pull_from;
    if (transfer->load == TUTTI_SENDER_FREE || size < (size_t)smallest)
        return false;
    if (transfer->load == TUTTI_SENDER_BOTTLENECK || !smallest)
        return true;
    unsigned choice = sender->choices[tutti_size_class(size)]++;
    sender->is_timed = choice < FIRST_TRIALS || choice % TRIAL_PERIOD < 2;
    sender->time_taken = 0;
    if (sender->is_timed)
        return choice % TRIAL_PERIOD % 2 == 0;
    return tutti_copy_cost_of(&sender->ring->pulling, size) <
           tutti_copy_cost_of(&sender->staging, size) + tutti_copy_cost_of(&sender->ring->unstaging, size);
}

/* Describes the data in the next cell, if the receiver had better read it where it is. */
static bool offer_zero_copy(struct sender *sender, const struct tutti_transfer *transfer) {
    struct tutti_cell *cell = next_cell(sender);
    if (allows(sender, TUTTI_FRAME_MAPPED) &&
        tutti_shm_blocks_post(&sender->blocks, &sender->ends, transfer->data, transfer->size, &cell->place)) {
        sender->zero_copy = TUTTI_FRAME_MAPPED;
    } else if (allows(sender, TUTTI_FRAME_CMA) && choose_pulling(sender, transfer)) {
        cell->address = transfer->data;
        sender->zero_copy = TUTTI_FRAME_CMA;
    } else {
        return false;
    }
    cell->size = transfer->size;
    cell->is_timed = sender->is_timed;
    sender->is_timed = false;
    return true;
}

/* What the receiver refuses is staged instead. If it only declines the block, the transfer starts again. */
static enum tutti_progress await_return(struct sender *sender, struct tutti_transfer *transfer) {
    read_releases(sender);
    if (sender->released_frames != sender->frames)
        return TUTTI_IDLE;
    if (atomic_load_explicit(&sender->ring->declined, memory_order_relaxed) == sender->frames) {
        tutti_shm_blocks_note_declined(&sender->blocks, transfer->data);
        sender->zero_copy = 0;
        transfer->started = false;
        return TUTTI_MOVED;
    }
    sender->forbidden |= atomic_load_explicit(&sender->ring->refusals, memory_order_relaxed);
    transfer->finished = allows(sender, sender->zero_copy);
    transfer->done =
        transfer->finished
            ? transfer->size
            : tutti_min(transfer->size, atomic_load_explicit(&sender->ring->refused_at, memory_order_relaxed));
    sender->zero_copy = 0;
    return TUTTI_MOVED;
}

static enum tutti_progress advance(struct tutti_transport *transport, struct tutti_transfer *transfer) {
    struct sender *sender = (struct sender *)transport;
    if (sender->zero_copy)
        return await_return(sender, transfer);
    if (transfer->started || transfer->must_copy ||
        transfer->size < (transfer->idle ? SMALLEST_MAPPED_IF_IDLE : SMALLEST_MAPPED))
        return send_staged(sender, transfer);
    if (!has_room(sender, 0))
        return TUTTI_IDLE;
    transfer->started = true;
    if (!offer_zero_copy(sender, transfer))
        return send_staged(sender, transfer);
    publish(sender, &transfer->envelope, sender->zero_copy);
    return TUTTI_MOVED;
}

/* Punches holes in the ring's file, around the data that the receiver has yet to read. */
static void trim(struct tutti_transport *transport) {
    struct sender *sender = (struct sender *)transport;
    read_releases(sender);
    const size_t unread = tutti_min(sender->staged_bytes - sender->released_bytes, sender->stage_size);
    const size_t start = unread ? stage_offset(sender) : 0, idle = sender->stage_size - unread;
    const size_t before_end = tutti_min(idle, sender->stage_size - start);
    tutti_memory_advise(sender->ring->stage + start, before_end, MADV_REMOVE);
    tutti_memory_advise(sender->ring->stage, idle - before_end, MADV_REMOVE);
}

static void close_sender(struct tutti_transport *transport) {
    struct sender *sender = (struct sender *)transport;
    /* A read-modify-write, so that none of the caller's later writes to the data can be seen before it. */
    if (sender->zero_copy)
        atomic_exchange(&sender->ring->withdrawn, 1);
    if (sender->ring)
        munmap(sender->ring, sizeof *sender->ring + sender->stage_size);
    tutti_shm_blocks_release(&sender->blocks);
    free(sender);
}

static int share_ring(struct sender *sender) {
    int fd;
    size_t size = sizeof *sender->ring + sender->stage_size;
    sender->ring = tutti_memory_create("tutti-ring", size, &fd);
    if (!sender->ring)
        return errno;
    madvise(sender->ring, size, MADV_DONTFORK);
    int error = tutti_random(&sender->cookie, sizeof sender->cookie) ? EIO : 0;
    sender->ring->cookie = sender->cookie;
    sender->ring->cookie_address = &sender->cookie;
    struct tutti_fd_name name = {sender->ends.rank, (int16_t)sender->ends.conn_index, .writable = true};
    if (!error)
        error = tutti_fd_socket_post_retrying(sender->ends.peer_info, sender->ends.peer, name, fd);
    tutti_fd_close(fd);
    return error;
}

struct tutti_transport *tutti_shm_open_sender(struct tutti_shm_ends ends, int neighbours) {
    struct sender *sender = malloc(sizeof *sender);
    if (!sender)
        return NULL;
    *sender = (struct sender){
        .transport = {.advance = advance, .close = close_sender, .trim = trim},
        .ends = ends,
        .stage_size = LARGEST_STAGE,
        .forbidden = (unsigned)!ends.may_pull << TUTTI_FRAME_CMA | (unsigned)!ends.may_map << TUTTI_FRAME_MAPPED,
    };
    while (sender->stage_size > SMALLEST_STAGE && sender->stage_size * (size_t)neighbours > ALL_STAGES)
        sender->stage_size /= 2;
    int error = share_ring(sender);
    if (!error)
        return &sender->transport;
    close_sender(&sender->transport);
    errno = error;
    return NULL;
}
