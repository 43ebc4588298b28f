/* The sending end of a shm connection: its state, and the publishing of frames. The fast path sends a short message
 * with these functions, between transfers. */
#ifndef TUTTI_TRANSPORT_SHM_SENDER_H
#define TUTTI_TRANSPORT_SHM_SENDER_H

#include "core/transport/shm/blocks.h"

#define TUTTI_NOT_IN_FAN UINT64_MAX

struct tutti_sender {
    struct tutti_transport transport;
    struct tutti_ring *ring;
    uint64_t frames, staged_bytes;
    uint64_t released_frames, released_bytes; /* as last read */
    size_t stage_size, window;                /* the second is how much of the stage is in use */
    uint32_t cell_count;
    bool uses_annexes;
    unsigned forbidden; /* a bit per kind of frame */

    struct tutti_shm_ends ends;
    uint64_t cookie;
    struct tutti_shm_blocks blocks;
    enum tutti_frame_kind zero_copy; /* the kind of frame by which the receiver is reading our data, or 0 */
    struct tutti_choice *choices;    /* null until the first large transfer */
    uint64_t next_probe;             /* the `sent_bytes` at which the distance is measured again */
    uint32_t beacon;                 /* as last read */
    struct tutti_distance distance;

    struct tutti_fan *fan; /* or null */
    TAILQ_ENTRY(tutti_sender) in_fan;
    /* These are positions in the fan-out stage: the end of the last frame, and the start of the next, if one is due. */
    uint64_t fanned_to, fan_next;
    bool holds_fan_up; /* its receiver was in the way when room was last sought */

    uint64_t sent_bytes, copied_bytes; /* the second is for tools/scale. The fast path's messages are not counted. */
};

static inline struct tutti_sender *tutti_sender_of(struct tutti_transport *transport) {
    return (struct tutti_sender *)transport;
}

static inline void tutti_sender_read_releases(struct tutti_sender *sender) {
    sender->released_frames = atomic_load_explicit(&sender->ring->released_frames, memory_order_acquire);
    /* The receiver does not release what was skipped at the end of a lap. */
    sender->released_bytes = sender->released_frames == sender->frames
                                 ? sender->staged_bytes
                                 : tutti_max(sender->released_bytes,
                                             atomic_load_explicit(&sender->ring->released_bytes, memory_order_acquire));
}

static inline struct tutti_cell *tutti_sender_cell(const struct tutti_sender *sender, uint64_t frame) {
    return &sender->ring->cells[tutti_cell_index(frame, sender->cell_count)];
}

/* Returns the next cell, or null if it is in use. The receiver's counters are read only when what is known of them is
 * not enough. */
static inline struct tutti_cell *tutti_sender_next_cell(struct tutti_sender *sender) {
    if (sender->frames - sender->released_frames == sender->cell_count) {
        tutti_sender_read_releases(sender);
        if (sender->frames - sender->released_frames == sender->cell_count)
            return NULL;
    }
    return tutti_sender_cell(sender, sender->frames);
}

static inline void tutti_sender_publish(struct tutti_sender *sender, struct tutti_cell *cell,
                                        const struct tutti_envelope *envelope, enum tutti_frame_kind kind,
                                        int timed_for) {
    cell->kind = (uint8_t)kind;
    cell->timed_for = (uint8_t)timed_for;
    cell->envelope = *envelope;
    atomic_store_explicit(&cell->stamp, (uint32_t)++sender->frames, memory_order_release);
    tutti_wake_sleeper(&sender->ring->receiver_sleeps);
}

bool tutti_shm_send_beside_cell(struct tutti_sender *sender, struct tutti_cell *cell,
                                const struct tutti_envelope *envelope, const void *data, size_t size);

/* Sends up to TUTTI_SHORT_BYTES as one frame. Returns false if that cannot be done at once. */
static inline bool tutti_shm_send_short(struct tutti_sender *sender, const struct tutti_envelope *envelope,
                                        const void *data, size_t size) {
    struct tutti_cell *cell = tutti_sender_next_cell(sender);
    if (!cell || size > TUTTI_INLINE_BYTES)
        return cell && tutti_shm_send_beside_cell(sender, cell, envelope, data, size);
    tutti_copy_short(cell->bytes, data, size);
    cell->inline_size = (uint16_t)size;
    tutti_sender_publish(sender, cell, envelope, TUTTI_FRAME_INLINE, 0);
    return true;
}

/* The sender publishes its CPU, so that a receiver on the same CPU knows to yield. */
static inline void tutti_shm_set_senders_cpu(struct tutti_sender *sender, int cpu) {
    if (atomic_load_explicit(&sender->ring->cpu, memory_order_relaxed) != cpu) /* a store would invalidate the line */
        atomic_store_explicit(&sender->ring->cpu, cpu, memory_order_relaxed);
}

/* A pick is the protocol for a large transfer's next frame. */
struct tutti_pick {
    enum tutti_protocol protocol;
    struct tutti_choice *choice; /* null unless the frame counts for one */
    struct tutti_choice_terms terms;
    int timed_for;
    int64_t start;
};

/* The caller has set the pick's terms. */
void tutti_sender_pick(struct tutti_sender *sender, enum tutti_use use, struct tutti_pick *pick);
/* Copies a frame's data into a stage, by the protocol that was picked. */
void tutti_sender_copy(struct tutti_sender *sender, struct tutti_pick *pick, char *to, const char *from, size_t bytes);
/* Call it once the frame is published. */
void tutti_sender_note_frame(struct tutti_sender *sender, const struct tutti_pick *pick, size_t bytes);

enum tutti_progress tutti_sender_advance(struct tutti_transport *transport, struct tutti_transfer *transfer);
void tutti_sender_list_wakers(struct tutti_transport *transport, const struct tutti_transfer *transfer,
                              struct tutti_wakers *wakers);

#endif
