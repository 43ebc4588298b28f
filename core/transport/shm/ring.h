/* The layout of the single-producer, single-consumer ring that the two ends of a shm connection share.
 *
 * The sender publishes frames in cells, and the receiver releases them in order. Inline data is copied into the cell,
 * or into the cell's annex. Staged (eager) data is copied into the ring's stage. Fanned data is copied once for several
 * receivers (fan_out.h). With CMA, the receiver pulls the data with process_vm_readv. Mapped data is read in place. The
 * receiver may refuse the last two.
 *
 * Only the receiver writes to its buffer. A sender that did could be stopped just before a store, and make it long
 * after the receiver's call had failed and returned. */
#ifndef TUTTI_TRANSPORT_SHM_RING_H
#define TUTTI_TRANSPORT_SHM_RING_H

#include "core/transport/shm/choice.h"
#include "core/transport/signature.h"

#include <stdalign.h>
#include <stdatomic.h>

enum tutti_frame_kind {
    TUTTI_FRAME_INLINE,
    TUTTI_FRAME_STAGED,
    TUTTI_FRAME_FANNED,
    TUTTI_FRAME_CMA,
    TUTTI_FRAME_MAPPED
};

enum {
    TUTTI_CELL_BYTES = 128, /* CPUs fetch lines in pairs, so this also keeps the two ends' counters apart */
    TUTTI_MOST_CELLS = 64,
    TUTTI_INLINE_BYTES = 96,
    TUTTI_SHORT_BYTES = 2048, /* a transfer of up to this size is one frame */
    TUTTI_ALL_ANNEXES = TUTTI_MOST_CELLS * TUTTI_SHORT_BYTES,
    TUTTI_STAGE_ALIGNMENT = 64,
    TUTTI_FAN_STAGE_BYTES = 512 * 1024,
};

/* A place says where data is in a block that the receiver maps. */
struct tutti_block_place {
    uint64_t block, slot; /* the block's id, and where the other end keeps its mapping */
    uint64_t offset;
};

struct tutti_cell {
    /* The stamp is the frame's number, from 1. Its release store publishes the cell and the data. */
    alignas(TUTTI_CELL_BYTES) _Atomic uint32_t stamp;
    uint8_t kind;
    uint8_t timed_for; /* one more than the index of the choice whose trial this frame is in, or 0 */
    uint16_t inline_size;
    struct tutti_envelope envelope;
    union {
        char bytes[TUTTI_INLINE_BYTES];
        struct {
            uint64_t size;
            uint64_t position; /* in all that was ever staged, or fanned out */
            char *address;     /* in the sender */
            struct tutti_block_place place;
        };
    };
};
_Static_assert(sizeof(struct tutti_cell) == TUTTI_CELL_BYTES, "the cell has padding");

struct tutti_ring {
    /* The receiver changes this with each frame of a transfer. The sender reads it only to time the cache miss. */
    alignas(TUTTI_CELL_BYTES) _Atomic uint32_t beacon;

    /* The sender writes these. Each CMA read also fetches the cookie, to prove that the pid is still the sender's. */
    alignas(TUTTI_CELL_BYTES) uint64_t cookie;
    void *cookie_address;
    uint32_t cell_count;        /* in use: a power of two */
    uint32_t fans_out;          /* the sender has passed its fan-out stage too */
    _Atomic uint32_t withdrawn; /* what was pulled or read in place may have changed meanwhile */
    _Atomic int32_t cpu;        /* where the sender last said that it ran */

    /* Each end sleeps on its word (util/sleep.h). */
    alignas(TUTTI_CELL_BYTES) _Atomic uint32_t receiver_sleeps;
    _Atomic uint32_t sender_sleeps;

    /* The receiver writes these. The release store of released_frames publishes the rest. */
    alignas(TUTTI_CELL_BYTES) _Atomic uint64_t released_frames;
    _Atomic uint64_t released_bytes, released_fanned;
    _Atomic uint64_t refused_at; /* bytes of the transfer that had arrived */
    _Atomic uint64_t declined;   /* the number of the last mapped frame whose block alone was refused */
    _Atomic uint32_t refusals;   /* a bit per kind of frame, set for good */
    _Atomic uint32_t timed_nanoseconds[TUTTI_CHOICES];

    /* Pages that are never touched take no memory, so a ring may use only some of its cells, and of its stage. */
    struct tutti_cell cells[TUTTI_MOST_CELLS];
    alignas(4096) char stage[]; /* a power of two of bytes, and then an annex for each cell */
};

/* Frames take the cells in the order of the triangular numbers, which visits each once. In plain order, the receiver's
 * CPU would prefetch cells and annexes just before the sender writes them. */
static inline size_t tutti_cell_index(uint64_t frame, size_t cell_count) {
    const size_t place = frame & (cell_count - 1);
    return place * (place + 1) / 2 & (cell_count - 1);
}

static inline size_t tutti_ring_bytes(size_t stage_size) {
    return sizeof(struct tutti_ring) + stage_size + TUTTI_ALL_ANNEXES;
}

static inline char *tutti_cell_annex(struct tutti_ring *ring, size_t stage_size, const struct tutti_cell *cell) {
    return ring->stage + stage_size + (cell - ring->cells) * TUTTI_SHORT_BYTES;
}

static inline uint64_t tutti_stage_round_up(uint64_t bytes) {
    return (bytes + TUTTI_STAGE_ALIGNMENT - 1) & ~(uint64_t)(TUTTI_STAGE_ALIGNMENT - 1);
}

#endif
