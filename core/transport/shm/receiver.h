/* The receiving end of a shm connection: its state, and the release of frames. The fast path takes a short message with
 * these functions, between transfers. */
#ifndef TUTTI_TRANSPORT_SHM_RECEIVER_H
#define TUTTI_TRANSPORT_SHM_RECEIVER_H

#include "core/transport/shm/blocks.h"

struct tutti_receiver {
    struct tutti_transport transport;
    struct tutti_ring *ring;
    const struct tutti_cell *cell; /* of the next frame */
    uint64_t frames;               /* released */
    size_t stage_size, cell_count;
    struct tutti_mapping ring_mapping, fan_mapping;

    struct tutti_shm_ends ends;
    bool holds_frame;              /* the next one is being delivered */
    size_t frame_start, frame_end; /* in its transfer */
    unsigned announced;            /* a bit per kind of frame */
    char *bounce;                  /* for a pull that has no destination */
    size_t bounce_size;
    struct tutti_shm_blocks blocks;
};

static inline struct tutti_receiver *tutti_receiver_of(struct tutti_transport *transport) {
    return (struct tutti_receiver *)transport;
}

static inline bool tutti_shm_has_frame(const struct tutti_receiver *receiver) {
    return atomic_load_explicit(&receiver->cell->stamp, memory_order_acquire) == (uint32_t)(receiver->frames + 1);
}

static inline size_t tutti_frame_size(const struct tutti_cell *cell) {
    return cell->kind == TUTTI_FRAME_INLINE ? cell->inline_size : cell->size;
}

/* Returns the next frame's data, or null unless a cell, an annex or a stage holds all of it. */
static inline const char *tutti_frame_data(const struct tutti_receiver *receiver) {
    const struct tutti_cell *cell = receiver->cell;
    if (cell->kind == TUTTI_FRAME_INLINE && cell->inline_size <= TUTTI_INLINE_BYTES)
        return cell->bytes;
    if (cell->kind == TUTTI_FRAME_INLINE)
        return cell->inline_size <= TUTTI_SHORT_BYTES ? tutti_cell_annex(receiver->ring, receiver->stage_size, cell)
                                                      : NULL;
    const bool is_staged = cell->kind == TUTTI_FRAME_STAGED;
    const char *stage = is_staged ? receiver->ring->stage : receiver->fan_mapping.start;
    const size_t size = is_staged ? receiver->stage_size : TUTTI_FAN_STAGE_BYTES, offset = cell->position & (size - 1);
    return stage && cell->kind <= TUTTI_FRAME_FANNED && cell->size <= size - offset ? stage + offset : NULL;
}

/* Returns the data of a frame that has come, if it is the whole of that message, or else null. An ordinary transfer
 * then takes the frame, or reports the error. The data stays valid until the frame is released. */
static inline const char *tutti_shm_peek_short(const struct tutti_receiver *receiver,
                                               const struct tutti_signature *signature, size_t size) {
    const struct tutti_cell *cell = receiver->cell;
    return tutti_signatures_match(&cell->envelope.signature, signature) && tutti_frame_size(cell) == size
               ? tutti_frame_data(receiver)
               : NULL;
}

static inline void tutti_shm_release_frame(struct tutti_receiver *receiver) {
    struct tutti_ring *ring = receiver->ring;
    const struct tutti_cell *cell = receiver->cell;
    if (cell->kind == TUTTI_FRAME_STAGED)
        atomic_store_explicit(&ring->released_bytes, cell->position + tutti_stage_round_up(cell->size),
                              memory_order_release);
    else if (cell->kind == TUTTI_FRAME_FANNED)
        atomic_store_explicit(&ring->released_fanned, cell->position + cell->size, memory_order_release);
    receiver->cell = &ring->cells[tutti_cell_index(++receiver->frames, receiver->cell_count)];
    atomic_store_explicit(&ring->released_frames, receiver->frames, memory_order_release);
    tutti_wake_sleeper(&ring->sender_sleeps);
}

static inline int tutti_shm_senders_cpu(const struct tutti_receiver *receiver) {
    return atomic_load_explicit(&receiver->ring->cpu, memory_order_relaxed);
}

#endif
