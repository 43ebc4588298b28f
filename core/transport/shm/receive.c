/* The receiving end of a shared-memory transport. */
#include "core/mem/allocation.h"
#include "core/transport/shm/blocks.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/uio.h>

enum { REMOTE_PIECE = 1024 * 1024, BOUNCE_BYTES = 128 * 1024 };

static const char *const protocol_names[] = {"staged", "staged", "pulled", "mapped"};

struct receiver {
    struct tutti_transport transport;
    struct tutti_shm_ends ends;
    struct tutti_ring *ring;
    struct tutti_mapping ring_mapping;
    size_t stage_size;
    uint64_t frames;    /* released */
    bool holds_frame;   /* the next one is being delivered */
    size_t frame_end;   /* in its transfer */
    unsigned announced; /* a bit per kind of frame */
    int64_t time_taken; /* by a transfer that is timed */
    char *bounce;       /* for a pull that has no destination */
    struct tutti_shm_blocks blocks;
};

static const struct tutti_cell *current_cell(const struct receiver *receiver) {
    return &receiver->ring->cells[receiver->frames % TUTTI_CELL_COUNT];
}

static bool has_frame(const struct receiver *receiver) {
    return atomic_load_explicit(&current_cell(receiver)->stamp, memory_order_acquire) ==
           (uint32_t)(receiver->frames + 1);
}

static size_t frame_size(const struct tutti_cell *cell) {
    return cell->kind == TUTTI_FRAME_INLINE ? cell->inline_size : cell->size;
}

/* Returns the frame's data, or null unless the ring holds all of it. */
static const char *frame_data(const struct receiver *receiver, const struct tutti_cell *cell) {
    if (cell->kind == TUTTI_FRAME_INLINE)
        return cell->inline_size <= TUTTI_INLINE_BYTES ? cell->bytes : NULL;
    size_t offset = cell->position & (receiver->stage_size - 1);
    return cell->kind == TUTTI_FRAME_STAGED && cell->size <= receiver->stage_size - offset
               ? receiver->ring->stage + offset
               : NULL;
}

static void pass_frame(struct receiver *receiver) {
    const struct tutti_cell *cell = current_cell(receiver);
    if (cell->kind == TUTTI_FRAME_STAGED)
        atomic_store_explicit(&receiver->ring->released_bytes, cell->position + tutti_stage_round_up(cell->size),
                              memory_order_release);
    receiver->holds_frame = false;
    atomic_store_explicit(&receiver->ring->released_frames, ++receiver->frames, memory_order_release);
}

/* The fence orders the reads of zero-copy data before the flag's. ThreadSanitizer knows neither fences nor those
 * reads. */
static bool was_withdrawn(const struct receiver *receiver) {
#ifndef __SANITIZE_THREAD__
    atomic_thread_fence(memory_order_acquire);
#endif
    return atomic_load_explicit(&receiver->ring->withdrawn, memory_order_relaxed);
}

static enum tutti_progress release_frame(struct receiver *receiver, struct tutti_transfer *transfer) {
    const struct tutti_cell *cell = current_cell(receiver);
    if (cell->kind >= TUTTI_FRAME_CMA && was_withdrawn(receiver))
        return tutti_transport_fail(&receiver->transport, "the sender gave up while its data was being read");
    if (cell->kind != TUTTI_FRAME_INLINE && !(receiver->announced >> cell->kind & 1)) {
        receiver->announced |= 1u << cell->kind;
        tutti_log(NCCL_LOG_INFO, "rank %d receives %s data from rank %d", receiver->ends.rank,
                  protocol_names[cell->kind], receiver->ends.peer);
    }
    transfer->finished = transfer->done == transfer->size;
    if (transfer->finished && receiver->time_taken && transfer->size) {
        struct tutti_ring *ring = receiver->ring;
        tutti_copy_cost_record(cell->kind == TUTTI_FRAME_CMA ? &ring->pulling : &ring->unstaging, transfer->size,
                               receiver->time_taken);
        receiver->time_taken = 0;
    }
    pass_frame(receiver);
    return TUTTI_MOVED;
}

static enum tutti_progress refuse_frame(struct receiver *receiver, const struct tutti_transfer *transfer,
                                        const char *reason) {
    unsigned kind = current_cell(receiver)->kind;
    tutti_log(NCCL_LOG_INFO, "rank %d cannot take %s data from rank %d, and falls back: %s", receiver->ends.rank,
              protocol_names[kind], receiver->ends.peer, reason);
    atomic_store_explicit(&receiver->ring->refused_at, transfer->done, memory_order_relaxed);
    atomic_fetch_or_explicit(&receiver->ring->refusals, 1u << kind, memory_order_relaxed);
    pass_frame(receiver);
    return TUTTI_MOVED;
}

/* These two deliver a piece of zero-copy data, or say why they cannot. */
static const char *pull_piece(struct receiver *receiver, struct tutti_transfer *transfer) {
    if (!receiver->ends.may_pull)
        return "it is switched off";
    if (!transfer->data && !receiver->bounce)
        receiver->bounce = aligned_alloc(TUTTI_STAGE_ALIGNMENT, BOUNCE_BYTES);
    char *target = transfer->data ? transfer->data + transfer->done : receiver->bounce;
    if (!target)
        return "out of memory";
    size_t size = tutti_min(transfer->size - transfer->done, transfer->data ? REMOTE_PIECE : BOUNCE_BYTES);
    uint64_t cookie = 0;
    struct iovec local[] = {{&cookie, sizeof cookie}, {target, size}};
    struct iovec remote[] = {{receiver->ring->cookie_address, sizeof cookie},
                             {current_cell(receiver)->address + transfer->done, size}};
    ssize_t got = process_vm_readv(receiver->ring_mapping.owner, local, 2, remote, 2, 0);
    if (got < 0)
        return tutti_errno_text(errno);
    if ((size_t)got != sizeof cookie + size || cookie != receiver->ring->cookie)
        return "the sender's memory is not readable";
    if (transfer->data)
        transfer->done += size;
    else
        tutti_transfer_deliver(transfer, target, size);
    return NULL;
}

static const char *read_mapped_piece(struct receiver *receiver, struct tutti_transfer *transfer, bool *declined) {
    const struct tutti_cell *cell = current_cell(receiver);
    const char *data =
        tutti_shm_blocks_locate(&receiver->blocks, &receiver->ends, cell->place, transfer->size, declined);
    if (!data)
        return receiver->ends.may_map ? "the buffer cannot be mapped" : "it is switched off";
    tutti_transfer_deliver(transfer, data + transfer->done, tutti_min(transfer->size - transfer->done, REMOTE_PIECE));
    return NULL;
}

/* Delivers the frame's data if the ring holds it. Returns false if the frame makes no sense. */
static bool open_frame(struct receiver *receiver, struct tutti_transfer *transfer) {
    const struct tutti_cell *cell = current_cell(receiver);
    size_t size = frame_size(cell);
    if (size > transfer->size - transfer->done)
        return false;
    receiver->holds_frame = true;
    receiver->frame_end = transfer->done + size;
    if (cell->kind >= TUTTI_FRAME_CMA)
        return cell->kind <= TUTTI_FRAME_MAPPED && size == transfer->size;
    const char *data = frame_data(receiver, cell);
    if (data)
        tutti_transfer_deliver(transfer, data, size);
    return data != NULL;
}

static enum tutti_progress advance(struct tutti_transport *transport, struct tutti_transfer *transfer) {
    struct receiver *receiver = (struct receiver *)transport;
    const struct tutti_cell *cell = current_cell(receiver);
    if (!receiver->holds_frame && !has_frame(receiver))
        return TUTTI_IDLE;
    int64_t start = cell->kind != TUTTI_FRAME_INLINE && cell->is_timed ? tutti_real_time() : 0;
    if (!receiver->holds_frame) {
        if (!tutti_transport_accept_envelope(transport, transfer, &cell->envelope))
            return TUTTI_FAILED;
        if (!open_frame(receiver, transfer))
            return tutti_transport_fail(transport, "the shared ring is damaged");
    }
    if (cell->kind >= TUTTI_FRAME_CMA && transfer->done < receiver->frame_end) {
        bool declined = false;
        const char *obstacle = cell->kind == TUTTI_FRAME_CMA ? pull_piece(receiver, transfer)
                                                             : read_mapped_piece(receiver, transfer, &declined);
        if (declined) {
            atomic_store_explicit(&receiver->ring->declined, receiver->frames + 1, memory_order_relaxed);
            pass_frame(receiver);
            return TUTTI_MOVED;
        }
        if (obstacle)
            return refuse_frame(receiver, transfer, obstacle);
    }
    if (start)
        receiver->time_taken += tutti_real_time() - start;
    return transfer->done == receiver->frame_end ? release_frame(receiver, transfer) : TUTTI_MOVED;
}

const char *tutti_shm_peek_short(struct tutti_transport *transport, const struct tutti_signature *signature,
                                 size_t size) {
    const struct receiver *receiver = (struct receiver *)transport;
    const struct tutti_cell *cell = current_cell(receiver);
    return has_frame(receiver) && tutti_signatures_match(&cell->envelope.signature, signature) &&
                   frame_size(cell) == size
               ? frame_data(receiver, cell)
               : NULL;
}

void tutti_shm_release_short(struct tutti_transport *transport) {
    pass_frame((struct receiver *)transport);
}

bool tutti_shm_has_frame(const struct tutti_transport *transport) {
    return has_frame((const struct receiver *)transport);
}

int tutti_shm_senders_cpu(const struct tutti_transport *transport) {
    return atomic_load_explicit(&((const struct receiver *)transport)->ring->cpu, memory_order_relaxed);
}

static void trim(struct tutti_transport *transport) {
    const struct receiver *receiver = (struct receiver *)transport;
    tutti_memory_advise(receiver->bounce, receiver->bounce ? BOUNCE_BYTES : 0, MADV_DONTNEED);
}

static void close_receiver(struct tutti_transport *transport) {
    struct receiver *receiver = (struct receiver *)transport;
    tutti_shm_blocks_release(&receiver->blocks);
    tutti_mapping_release(&receiver->ring_mapping);
    free(receiver->bounce);
    free(receiver);
}

struct tutti_transport *tutti_shm_open_receiver(struct tutti_shm_ends ends) {
    struct receiver *receiver = malloc(sizeof *receiver);
    if (!receiver)
        return NULL;
    *receiver =
        (struct receiver){.transport = {.advance = advance, .close = close_receiver, .trim = trim}, .ends = ends};
    struct tutti_mapping *mapping = &receiver->ring_mapping;
    struct tutti_fd_name name = {ends.peer, (int16_t)ends.conn_index, .writable = true};
    if (!tutti_fd_socket_take(ends.fd_socket, name, mapping) || mapping->size <= sizeof *receiver->ring) {
        close_receiver(&receiver->transport);
        return NULL;
    }
    receiver->ring = (struct tutti_ring *)mapping->start;
    receiver->stage_size = mapping->size - sizeof *receiver->ring;
    return &receiver->transport;
}
