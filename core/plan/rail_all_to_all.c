/* All-to-all between hosts. In each turn, every rank sends to the host at one distance ahead and receives from the host
 * at that distance behind, so no network device has two senders at once. A round takes enough turns to fill the window.
 *
 * Under TwoLevel, a block first goes to the rank of its own host that is on the receiver's rail, and a turn moves a
 * host's blocks. Under Ring, a turn moves one block, straight to the rank whose place is `shift` further on.
 *
 * A turn and its opposite follow each other. So a rank that works in place receives into scratch, and copies to
 * the output after the next round, by when it has sent the blocks that those replace. */
#include "core/plan/algorithms.h"
#include "core/plan/hierarchy.h"
#include "core/plan/pipeline.h"

#include <string.h>

struct turn {
    int distance, shift;
};

struct schedule {
    struct tutti_builder *b;
    struct turn turns[TUTTI_MOST_TURNS], earlier[TUTTI_MOST_TURNS]; /* of the coming round, and of the one before */
    int turn_count, earlier_count, rounds;
    size_t slots; /* of scratch that the round's forwarded blocks have taken */
};

static int wrap(int index, int size) {
    return (index % size + size) % size;
}

static int host_at(const struct tutti_builder *b, int distance) {
    return wrap(tutti_own_host(b) + distance, b->hosts->count);
}

static bool forwards(const struct tutti_builder *b) {
    return b->plan->algorithm == TUTTI_TWO_LEVEL;
}

/* Scratch has three kinds of slots in turn: forwarded blocks, and the receives of even and of odd rounds. */
static struct tutti_range slot_of(const struct tutti_builder *b, size_t index, int kind) {
    return tutti_scratch(b->call->in_place ? 3 * index + (size_t)kind : index, false);
}

static void send_block(struct tutti_builder *b, int via, int to) {
    struct tutti_block block = tutti_share_with(b, &b->call->sent, to);
    tutti_add_send(b, via, tutti_input(block.offset), block.count);
}

/* In each round, the ranks of this host take the blocks for as many ranks of the other host. */
static void collect_for(struct schedule *schedule, int other_host) {
    struct tutti_builder *b = schedule->b;
    const int host = tutti_own_host(b), size = tutti_ranks_on(b, host), own = tutti_own_place(b);
    for (int first = 0; first < tutti_ranks_on(b, other_host) && size > 1; first += size) {
        tutti_begin_round(b, false);
        for (int place = 0; place < size; place++) {
            const int peer = tutti_rank_in_place(b, host, place);
            if (place != own && first + place < tutti_ranks_on(b, other_host))
                send_block(b, peer, tutti_rank_in_place(b, other_host, first + place));
            if (place != own && first + own < tutti_ranks_on(b, other_host))
                tutti_add_receive(b, peer, slot_of(b, schedule->slots++, 0), b->call->count);
        }
    }
}

static void add_sends(struct schedule *schedule, struct turn turn) {
    struct tutti_builder *b = schedule->b;
    const int to = host_at(b, turn.distance), size = tutti_ranks_on(b, tutti_own_host(b)), own = tutti_own_place(b);
    const int first = wrap(own + turn.shift, b->hosts->largest), step = forwards(b) ? size : b->hosts->largest;
    for (int place = first; place < tutti_ranks_on(b, to); place += step) {
        const int peer = tutti_rank_in_place(b, to, place);
        for (int source = 0; source < size; source++) {
            if (source == own)
                send_block(b, peer, peer);
            else if (forwards(b))
                tutti_add_send(b, peer, slot_of(b, schedule->slots++, 0), b->call->count);
        }
    }
}

/* A turn's blocks come from the places first to end - 1 on the host behind. */
struct origin {
    int host, first, end;
};

static struct origin origin_of(const struct tutti_builder *b, struct turn turn) {
    const int host = host_at(b, -turn.distance), size = tutti_ranks_on(b, host);
    const int place = wrap(tutti_own_place(b) - turn.shift, b->hosts->largest);
    return forwards(b) ? (struct origin){host, 0, size} : (struct origin){host, place, place < size ? place + 1 : 0};
}

/* Adds the turns' receives, or else copies to the output what they have left in scratch. */
static void add_arrivals(struct tutti_builder *b, const struct turn *turns, int count, int round, bool receives) {
    size_t landed = 0;
    for (const struct turn *turn = turns; turn < turns + count; turn++) {
        const struct origin origin = origin_of(b, *turn);
        for (int place = origin.first; place < origin.end; place++) {
            const int source = tutti_rank_in_place(b, origin.host, place);
            const int via =
                forwards(b) ? tutti_rank_in_place(b, origin.host, tutti_own_place(b) % tutti_ranks_on(b, origin.host))
                            : source;
            const struct tutti_block block = tutti_share_with(b, &b->call->received, source);
            const struct tutti_range slot = slot_of(b, landed++, 1 + round % 2), output = tutti_output(block.offset);
            if (receives)
                tutti_add_receive(b, via, b->call->in_place ? slot : output, block.count);
            else
                tutti_add_copy(b, slot, output, block.count);
        }
    }
}

static void store_earlier_round(struct schedule *schedule) {
    if (!schedule->b->call->in_place || !schedule->earlier_count)
        return;
    tutti_begin_round(schedule->b, false);
    add_arrivals(schedule->b, schedule->earlier, schedule->earlier_count, schedule->rounds - 1, false);
}

static void end_round(struct schedule *schedule) {
    struct tutti_builder *b = schedule->b;
    const struct turn *turn, *end = schedule->turns + schedule->turn_count;
    schedule->slots = 0;
    for (turn = schedule->turns; turn < end && forwards(b); turn++)
        collect_for(schedule, host_at(b, turn->distance));
    schedule->slots = 0;
    tutti_begin_round(b, false);
    tutti_mark_crossing(b);
    for (turn = schedule->turns; turn < end; turn++)
        add_sends(schedule, *turn);
    add_arrivals(b, schedule->turns, schedule->turn_count, schedule->rounds, true);
    store_earlier_round(schedule);
    memcpy(schedule->earlier, schedule->turns, sizeof schedule->turns);
    schedule->earlier_count = schedule->turn_count;
    schedule->turn_count = 0;
    schedule->rounds++;
}

static void add_turn(struct schedule *schedule, int distance, int shift) {
    schedule->turns[schedule->turn_count++] = (struct turn){distance, shift};
    if (schedule->turn_count == schedule->b->turns)
        end_round(schedule);
}

void tutti_all_to_all_between_hosts(struct tutti_builder *b) {
    const int hosts = b->hosts->count, host = tutti_own_host(b), size = tutti_ranks_on(b, host);
    const int shifts = forwards(b) ? 1 : b->hosts->largest;
    struct schedule schedule = {.b = b};
    for (int distance = 1; 2 * distance <= hosts; distance++) {
        const bool is_halfway = 2 * distance == hosts; /* the opposite turn is then among the same distance's */
        for (int shift = 0; shift < shifts && (!is_halfway || 2 * shift <= shifts); shift++) {
            add_turn(&schedule, distance, shift);
            if (!is_halfway || 2 * shift % shifts)
                add_turn(&schedule, -distance, -shift);
        }
    }
    if (schedule.turn_count)
        end_round(&schedule);
    store_earlier_round(&schedule);
    tutti_begin_round(b, b->call->in_place);
    for (int step = 1; step <= size; step++)
        tutti_add_exchange(b, tutti_rank_in_place(b, host, (tutti_own_place(b) + step) % size));
}
