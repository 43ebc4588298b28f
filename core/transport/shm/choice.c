#include "core/transport/shm/choice.h"

#include "core/util/terms.h"

enum { FEWEST_TIMED_BYTES = 128 << 10, MOST_TIMED_BYTES = 1 << 20, TIMED_TRANSFERS = 4 };
/* A winner is used for this many times the bytes of the trials, and twice as long after each further win. */
enum { FIRST_STRETCH = 32, MOST_DOUBLINGS = 1 };

/* Such a miss takes up to 80 ns within a cache, and at least 110 ns between two. On a CPU where it lies between, both
 * distances get their trials. */
void tutti_distance_note_miss(struct tutti_distance *distance, int64_t nanoseconds) {
    enum { FASTEST_FAR_MISS = 95, MOST_DOUBT = 3 };
    const bool seems_near = nanoseconds < FASTEST_FAR_MISS;
    distance->doubt += seems_near != distance->is_near ? 1 : distance->doubt ? -1 : 0;
    if (distance->doubt > MOST_DOUBT)
        *distance = (struct tutti_distance){.is_near = seems_near};
}

static void begin_trial(struct tutti_choice *choice, const struct tutti_choice_terms *terms, int protocol) {
    choice->phase = TUTTI_WARMING;
    choice->protocol = (uint8_t)protocol;
    choice->bytes_left = (int64_t)(protocol == TUTTI_ZERO_COPY ? tutti_min(terms->size, terms->lap) : terms->lap);
    choice->timed_bytes = 0;
    choice->senders_time = 0;
}

enum tutti_protocol tutti_choice_next(struct tutti_choice *choice, const struct tutti_choice_terms *terms) {
    if (choice->phase == TUTTI_UNTRIED || (choice->phase == TUTTI_SETTLED && choice->bytes_left <= 0)) {
        choice->best_cost = 0;
        choice->tried_bytes = 0;
        begin_trial(choice, terms, terms->allows_zero_copy ? TUTTI_ZERO_COPY : TUTTI_CACHED);
    }
    return (enum tutti_protocol)choice->protocol;
}

void tutti_choice_note_frame(struct tutti_choice *choice, const struct tutti_choice_terms *terms, uint64_t frame,
                             size_t bytes, int64_t nanoseconds) {
    choice->bytes_left -= (int64_t)bytes;
    if (choice->phase != TUTTI_SETTLED)
        choice->tried_bytes += bytes;
    if (choice->phase == TUTTI_TIMING) {
        choice->timed_bytes += bytes;
        choice->senders_time += nanoseconds;
        choice->last_timed_frame = frame;
    }
    if (choice->bytes_left > 0 || choice->phase > TUTTI_TIMING)
        return;
    choice->phase++;
    choice->bytes_left =
        (int64_t)tutti_min(tutti_max(TIMED_TRANSFERS * terms->size, FEWEST_TIMED_BYTES), MOST_TIMED_BYTES);
}

/* Where the ends overlap, the faster one still adds its time for the first frame or the last. If a far receiver
 * reads fresh data in place, the sender's next write must take each line back, which is untimed and twice as slow. */
static float find_cost(const struct tutti_choice *choice, const struct tutti_choice_terms *terms, float receiving) {
    const float sending = (float)choice->senders_time, bytes = (float)choice->timed_bytes;
    if (choice->protocol == TUTTI_ZERO_COPY && terms->is_fresh && !terms->is_near)
        receiving *= 3;
    if (!terms->overlaps)
        return (sending / (float)terms->readers + receiving) / bytes;
    const float share =
        (float)tutti_min(tutti_protocol_frame_bytes(choice->protocol), terms->size) / (float)terms->size;
    return (sending > receiving ? sending + share * receiving : receiving + share * sending) / bytes;
}

/* Between near ends, streaming can seem faster than it is: it takes memory bandwidth from what else the two do. Longer
 * frames are tried only for the better kind of store, and only if they would be longer. */
static int find_next_trial(const struct tutti_choice *choice, const struct tutti_choice_terms *terms) {
    if (choice->protocol < (terms->is_near ? TUTTI_CACHED : TUTTI_STREAMED))
        return choice->protocol + 1;
    const size_t frame = tutti_protocol_frame_bytes(TUTTI_CACHED);
    if (choice->protocol > TUTTI_STREAMED || terms->size <= frame || terms->lap <= 2 * frame)
        return TUTTI_PROTOCOLS;
    return choice->best == TUTTI_CACHED || terms->is_near ? TUTTI_CACHED_LONG : TUTTI_STREAMED_LONG;
}

float tutti_choice_end_trial(struct tutti_choice *choice, const struct tutti_choice_terms *terms,
                             uint32_t receivers_total) {
    const float cost = find_cost(choice, terms, (float)(receivers_total - choice->receivers_total) + 1);
    choice->receivers_total = receivers_total;
    if (!choice->best_cost || cost < choice->best_cost) {
        choice->best_cost = cost;
        choice->best = choice->protocol;
    }
    const int next = find_next_trial(choice, terms);
    if (next < TUTTI_PROTOCOLS) {
        begin_trial(choice, terms, next);
        return cost;
    }
    const bool is_alike = (choice->best == TUTTI_ZERO_COPY) == (choice->last_best == TUTTI_ZERO_COPY) &&
                          tutti_protocol_streams(choice->best) == tutti_protocol_streams(choice->last_best);
    choice->wins = is_alike ? (uint8_t)tutti_min(choice->wins + 1u, MOST_DOUBLINGS + 1) : 1;
    choice->protocol = choice->last_best = choice->best;
    choice->phase = TUTTI_SETTLED;
    choice->bytes_left = (int64_t)(choice->tried_bytes * FIRST_STRETCH << (choice->wins - 1));
    return cost;
}
