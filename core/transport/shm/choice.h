/* Chooses how a connection moves large data. What is fastest depends on the CPU, and on whether the ranks share a cache
 * just now, by a factor of two or more. So a sender times each protocol in turn, uses the fastest for a long stretch,
 * and then times them again. The protocols deliver the same bytes.
 *
 * A trial first runs untimed for a lap of the stage, since the cost of a store depends on who last had its line. Its
 * time is that of both ends' copying, and leaves out all waiting. */
#ifndef TUTTI_TRANSPORT_SHM_CHOICE_H
#define TUTTI_TRANSPORT_SHM_CHOICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Streamed data is staged with non-temporal stores. The reader then gets it from memory, which between far cores is
 * faster than from the writer's cache. */
enum tutti_protocol {
    TUTTI_ZERO_COPY,
    TUTTI_CACHED,
    TUTTI_STREAMED,
    TUTTI_CACHED_LONG, /* these two have longer frames */
    TUTTI_STREAMED_LONG,
    TUTTI_PROTOCOLS
};

static inline bool tutti_protocol_streams(enum tutti_protocol protocol) {
    return protocol == TUTTI_STREAMED || protocol == TUTTI_STREAMED_LONG;
}

static inline size_t tutti_protocol_frame_bytes(enum tutti_protocol protocol) {
    return protocol >= TUTTI_CACHED_LONG ? 64 << 10 : 16 << 10;
}

/* Transfers share a choice if they have the same use, size class and distance, and the same protocols to choose from.
 * So a rank that moves between caches finds the winner for its new place ready. */
enum tutti_use {
    TUTTI_ONE_WAY,
    TUTTI_EXCHANGED,
    TUTTI_REDUCED,
    TUTTI_FRESH,
    TUTTI_FRESH_REDUCED,
    TUTTI_FANNED_OUT,
    TUTTI_USES
};
enum { TUTTI_SIZE_CLASSES = 4, TUTTI_CHOICES = 4 * TUTTI_USES * TUTTI_SIZE_CLASSES, TUTTI_SMALLEST_CHOSEN = 4096 };

/* This is what a choice must know of the transfer at hand. */
struct tutti_choice_terms {
    size_t size, lap;
    bool allows_zero_copy;
    bool overlaps; /* the two ends do nothing else, and have a CPU each, so the slower one sets the pace */
    int readers;   /* that share the sender's copy */
    bool is_near;
    bool is_fresh; /* the sender has just written the data, and will write there again */
};

/* This says whether the two ends share a cache. It starts as zeros. */
struct tutti_distance {
    bool is_near;
    int doubt; /* by how many the last misses that disagree outnumber those that agree */
};

/* Takes the time of a miss on a line that the other end has written. */
void tutti_distance_note_miss(struct tutti_distance *distance, int64_t nanoseconds);

static inline int tutti_choice_index(enum tutti_use use, const struct tutti_choice_terms *terms) {
    const int size_class = (terms->size >= 32 << 10) + (terms->size >= 256 << 10) + (terms->size >= 4 << 20);
    return (4 * (int)use + 2 * terms->is_near + terms->allows_zero_copy) * TUTTI_SIZE_CLASSES + size_class;
}

/* A choice starts as zeros. */
struct tutti_choice {
    enum { TUTTI_UNTRIED, TUTTI_WARMING, TUTTI_TIMING, TUTTI_AWAITING_RECEIVER, TUTTI_SETTLED } phase;
    uint8_t protocol, best, last_best, wins;
    int64_t bytes_left; /* in the phase */
    uint64_t timed_bytes, tried_bytes;
    uint64_t last_timed_frame;
    int64_t senders_time;
    uint32_t receivers_total; /* at the end of the last trial */
    float best_cost;
};

/* Returns the protocol for the next frame. */
enum tutti_protocol tutti_choice_next(struct tutti_choice *choice, const struct tutti_choice_terms *terms);
/* `nanoseconds` matters only while the choice is timing. */
void tutti_choice_note_frame(struct tutti_choice *choice, const struct tutti_choice_terms *terms, uint64_t frame,
                             size_t bytes, int64_t nanoseconds);
/* Ends a trial whose last timed frame has been released. `receivers_total` is the nanoseconds that the receiver has
 * ever spent on this choice's timed frames, and may have wrapped. Returns the nanoseconds that a byte took. */
float tutti_choice_end_trial(struct tutti_choice *choice, const struct tutti_choice_terms *terms,
                             uint32_t receivers_total);

#endif
