/* Receives a transfer over shared memory, frame by frame. */
#include "core/mem/allocation.h"
#include "core/transport/shm/receiver.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/uio.h>

enum { REMOTE_PIECE = 1024 * 1024 };
/* A bounce buffer fits the cache of each thread that uses it, and a rank's buffers together stay within a bound. */
enum { BOUNCE_PER_THREAD = 128 * 1024, SMALLEST_BOUNCE = 16 * 1024, ALL_BOUNCES = 2 * 1024 * 1024 };

static const char *const protocol_names[] = {"staged", "staged", "fanned-out", "pulled", "mapped"};

static enum tutti_progress pass_frame(struct tutti_receiver *receiver, struct tutti_transfer *transfer) {
    const unsigned choice = receiver->cell->timed_for - 1u;
    if (choice < TUTTI_CHOICES)
        atomic_fetch_add_explicit(&receiver->ring->timed_nanoseconds[choice], (uint32_t)transfer->time_taken,
                                  memory_order_relaxed);
    receiver->holds_frame = false;
    atomic_store_explicit(&receiver->ring->beacon, (uint32_t)receiver->frames, memory_order_relaxed);
    tutti_shm_release_frame(receiver);
    return TUTTI_MOVED;
}

/* The fence orders the reads of zero-copy data before the flag's. ThreadSanitizer knows neither fences nor those
 * reads. */
static bool was_withdrawn(const struct tutti_receiver *receiver) {
#ifndef __SANITIZE_THREAD__
    atomic_thread_fence(memory_order_acquire);
#endif
    return atomic_load_explicit(&receiver->ring->withdrawn, memory_order_relaxed);
}

static enum tutti_progress end_frame(struct tutti_receiver *receiver, struct tutti_transfer *transfer) {
    const unsigned kind = receiver->cell->kind;
    if (kind >= TUTTI_FRAME_CMA && was_withdrawn(receiver))
        return tutti_transport_fail(&receiver->transport, "the sender gave up while its data was being read");
    if (kind != TUTTI_FRAME_INLINE && !(receiver->announced >> kind & 1)) {
        receiver->announced |= 1u << kind;
        tutti_log(NCCL_LOG_INFO, "rank %d receives %s data from rank %d", receiver->ends.rank, protocol_names[kind],
                  receiver->ends.peer);
    }
    transfer->finished = transfer->done == transfer->size;
    return pass_frame(receiver, transfer);
}

static enum tutti_progress refuse_frame(struct tutti_receiver *receiver, struct tutti_transfer *transfer,
                                        const char *reason) {
    unsigned kind = receiver->cell->kind;
    tutti_log(NCCL_LOG_INFO, "rank %d cannot take %s data from rank %d, and falls back: %s", receiver->ends.rank,
              protocol_names[kind], receiver->ends.peer, reason);
    atomic_store_explicit(&receiver->ring->refused_at, transfer->done, memory_order_relaxed);
    atomic_fetch_or_explicit(&receiver->ring->refusals, 1u << kind, memory_order_relaxed);
    return pass_frame(receiver, transfer);
}

struct pull {
    const struct tutti_receiver *receiver;
    char *to, *from;
    atomic_int error; /* an errno value, or -1 if the memory is not the sender's */
};

static void pull_part(void *argument, size_t first, size_t size) {
    struct pull *pull = argument;
    const struct tutti_ring *ring = pull->receiver->ring;
    uint64_t cookie = 0;
    struct iovec local[] = {{&cookie, sizeof cookie}, {pull->to + first, size}};
    struct iovec remote[] = {{ring->cookie_address, sizeof cookie}, {pull->from + first, size}};
    ssize_t got = process_vm_readv(pull->receiver->ring_mapping.owner, local, 2, remote, 2, 0);
    if (got < 0 || (size_t)got != sizeof cookie + size || cookie != ring->cookie)
        pull->error = got < 0 ? errno : -1;
}

static bool has_bounce(struct tutti_receiver *receiver, const struct tutti_workers *workers) {
    if (receiver->bounce)
        return true;
    receiver->bounce_size = (size_t)BOUNCE_PER_THREAD * (size_t)tutti_workers_threads(workers);
    receiver->bounce_size =
        tutti_min(receiver->bounce_size, ALL_BOUNCES / tutti_max((size_t)receiver->ends.neighbours, 1));
    receiver->bounce_size = tutti_max(receiver->bounce_size / SMALLEST_BOUNCE, 1) * SMALLEST_BOUNCE;
    return (receiver->bounce = aligned_alloc(TUTTI_STAGE_ALIGNMENT, receiver->bounce_size));
}

/* These two deliver a piece of zero-copy data, or say why they cannot. */
static const char *pull_piece(struct tutti_receiver *receiver, struct tutti_transfer *transfer) {
    if (!receiver->ends.may_pull)
        return "it is switched off";
    if (!transfer->data && !has_bounce(receiver, transfer->workers))
        return "out of memory";
    const size_t size =
        tutti_min(receiver->frame_end - transfer->done, transfer->data ? REMOTE_PIECE : receiver->bounce_size);
    struct pull pull = {receiver, transfer->data ? transfer->data + transfer->done : receiver->bounce,
                        .from = receiver->cell->address + (transfer->done - receiver->frame_start)};
    tutti_workers_run(transfer->workers, pull_part, &pull, size, 1);
    if (pull.error)
        return pull.error > 0 ? tutti_errno_text(pull.error) : "the sender's memory is not readable";
    if (transfer->data)
        transfer->done += size;
    else
        tutti_transfer_deliver(transfer, pull.to, size);
    return NULL;
}

static const char *read_mapped_piece(struct tutti_receiver *receiver, struct tutti_transfer *transfer, bool *declined) {
    const char *data = tutti_shm_blocks_locate(&receiver->blocks, &receiver->ends, receiver->cell->place,
                                               receiver->frame_end - receiver->frame_start, declined);
    if (!data)
        return receiver->ends.may_map ? "the buffer cannot be mapped" : "it is switched off";
    tutti_transfer_deliver(transfer, data + (transfer->done - receiver->frame_start),
                           tutti_min(receiver->frame_end - transfer->done, REMOTE_PIECE));
    return NULL;
}

/* Delivers the frame's data if a stage holds it. Returns false if the frame makes no sense. */
static bool open_frame(struct tutti_receiver *receiver, struct tutti_transfer *transfer) {
    const struct tutti_cell *cell = receiver->cell;
    size_t size = tutti_frame_size(cell);
    if (size > transfer->size - transfer->done)
        return false;
    receiver->holds_frame = true;
    receiver->frame_start = transfer->done;
    receiver->frame_end = transfer->done + size;
    transfer->is_timed = cell->timed_for;
    transfer->time_taken = 0;
    if (cell->kind >= TUTTI_FRAME_CMA)
        return cell->kind <= TUTTI_FRAME_MAPPED;
    const char *data = tutti_frame_data(receiver);
    if (data)
        tutti_transfer_deliver(transfer, data, size);
    return data != NULL;
}

static enum tutti_progress advance(struct tutti_transport *transport, struct tutti_transfer *transfer) {
    struct tutti_receiver *receiver = tutti_receiver_of(transport);
    const struct tutti_cell *cell = receiver->cell;
    if (!receiver->holds_frame && !tutti_shm_has_frame(receiver))
        return TUTTI_IDLE;
    int64_t start = cell->timed_for ? tutti_real_time() : 0;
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
            return pass_frame(receiver, transfer);
        }
        if (obstacle)
            return refuse_frame(receiver, transfer, obstacle);
    }
    if (start)
        transfer->time_taken += tutti_real_time() - start;
    return transfer->done == receiver->frame_end ? end_frame(receiver, transfer) : TUTTI_MOVED;
}

static void list_wakers(struct tutti_transport *transport, const struct tutti_transfer *transfer,
                        struct tutti_wakers *wakers) {
    tutti_wakers_add_word(wakers, &tutti_receiver_of(transport)->ring->receiver_sleeps);
}

static void trim(struct tutti_transport *transport) {
    const struct tutti_receiver *receiver = tutti_receiver_of(transport);
    tutti_memory_advise(receiver->bounce, receiver->bounce ? receiver->bounce_size : 0, MADV_DONTNEED);
}

static void close_receiver(struct tutti_transport *transport) {
    struct tutti_receiver *receiver = tutti_receiver_of(transport);
    tutti_shm_blocks_release(&receiver->blocks);
    tutti_mapping_release(&receiver->ring_mapping);
    tutti_mapping_release(&receiver->fan_mapping);
    free(receiver->bounce);
    free(receiver);
}

static bool take_ring(struct tutti_receiver *receiver) {
    const struct tutti_shm_ends *ends = &receiver->ends;
    struct tutti_mapping *mapping = &receiver->ring_mapping, *fan = &receiver->fan_mapping;
    struct tutti_fd_name name = {ends->peer, (int16_t)ends->conn_index, .writable = true};
    if (!tutti_fd_socket_take(ends->fd_socket, name, mapping) || mapping->size <= tutti_ring_bytes(0))
        return false;
    receiver->ring = (struct tutti_ring *)mapping->start;
    receiver->cell = receiver->ring->cells;
    receiver->stage_size = mapping->size - tutti_ring_bytes(0);
    receiver->cell_count = receiver->ring->cell_count;
    name = (struct tutti_fd_name){ends->peer, (int16_t)ends->conn_index, .block = TUTTI_FAN_STAGE_BLOCK};
    return receiver->cell_count - 1 < TUTTI_MOST_CELLS &&
           (!receiver->ring->fans_out ||
            (tutti_fd_socket_take(ends->fd_socket, name, fan) && fan->size == TUTTI_FAN_STAGE_BYTES));
}

struct tutti_transport *tutti_shm_open_receiver(struct tutti_shm_ends ends) {
    struct tutti_receiver *receiver = malloc(sizeof *receiver);
    if (!receiver)
        return NULL;
    *receiver =
        (struct tutti_receiver){.transport = {advance, list_wakers, close_receiver, .trim = trim}, .ends = ends};
    if (take_ring(receiver))
        return &receiver->transport;
    close_receiver(&receiver->transport);
    return NULL;
}
