/* The rules of `tutti check-net` about messages. */
#include "core/util/system.h"
#include "tools/tutti/check_rules.h"

#include <string.h>

enum { MIB = 1 << 20, MARGIN = 4096, PROMISED_BY_V6 = 8 };

static void check_untouched(struct link *link, size_t start, size_t end, size_t capacity) {
    for (size_t at = start; at < end && !link->sends; at++)
        if (link->memory[at])
            violation(link->side, "a receive of %zu bytes wrote outside its buffer", capacity);
}

static void finish(struct link *link) {
    meet(link->side);
    close_link(link);
}

/* Gives the size that test reported, or -1. Only the library's own messages are aligned, so these are not. */
static int pass(struct link *link, size_t size, size_t capacity) {
    struct piece message = {MARGIN + size % 8, size, 0}, buffer = {message.offset, capacity, 0};
    int reported[TUTTI_MAX_GROUPED_RECEIVES] = {-1};
    memset(link->memory, 0, buffer.offset + capacity + MARGIN);
    fill_piece(link, message, size);
    complete(link, post(link, link->sends ? &message : &buffer, 1), reported);
    check_piece(link, message, size);
    check_untouched(link, 0, buffer.offset, capacity);
    check_untouched(link, buffer.offset + capacity, buffer.offset + capacity + MARGIN, capacity);
    return *reported;
}

void check_sizes(struct side *side) {
    struct link link = open_link(side, side->sends, (size_t)5 * MIB);
    pass(&link, 0, 0);
    for (size_t size = 2; size <= MIB; size *= 2)
        for (size_t near = size - 1; near <= size + 1 && near <= side->properties.maxP2pBytes; near++)
            pass(&link, near, near);
    if (side->properties.maxP2pBytes > (size_t)4 * MIB)
        pass(&link, (size_t)4 * MIB + 1, (size_t)4 * MIB + 1);
    finish(&link);
}

void check_larger_receive(struct side *side) {
    static const size_t sizes[] = {0, 1, 1000, 70001, TUTTI_NET_PIECE_BYTES - 1};
    struct link link = open_link(side, side->sends, MIB);
    for (size_t i = 0; i < TUTTI_LENGTH(sizes); i++) {
        int reported = pass(&link, sizes[i], TUTTI_NET_PIECE_BYTES);
        if (!side->sends && reported == -1)
            violation(side, "test did not write the size of a message");
        if (!side->sends && (size_t)reported != sizes[i])
            violation(side, "test gave %d as the size of a message of %zu bytes", reported, sizes[i]);
    }
    finish(&link);
}

/* Either end may be the one that fails, and the other need not finish. */
void check_smaller_receive(struct side *side) {
    struct link link = open_link(side, side->sends, MIB);
    struct piece piece = {0, side->sends ? 4000 : 1000, 0};
    void *request = NULL;
    bool done = false, failed = false, other_failed = false;
    fill_piece(&link, piece, 0);
    for (int64_t since = 0; !failed && !other_failed;) {
        if (!done)
            failed = request ? try_test(&link, request, &done, NULL) : try_post(&link, &piece, 1, &request);
        bool own[] = {failed, done}, other[2];
        tell(side, own, sizeof own);
        hear(side, other, sizeof other);
        other_failed = other[0];
        check_untouched(&link, piece.size, MARGIN, piece.size);
        if (!side->sends && !failed && !other_failed && ((done && other[1]) || !keep_waiting(side, &since)))
            violation(side, "a message of 4000 bytes for a receive of 1000 gave no error at either end");
    }
    abandon_link(&link);
}

/* Large and small messages alternate, so that a small one could overtake. */
void check_order(struct side *side) {
    enum { DEPTH = PROMISED_BY_V6, MESSAGES = 96, SLOT = 128 * 1024 };
    struct link link = open_link(side, side->sends, (size_t)DEPTH * SLOT);
    struct piece messages[DEPTH];
    void *requests[DEPTH];
    for (size_t number = 0; number < MESSAGES + DEPTH; number++) {
        size_t slot = number % DEPTH;
        if (number >= DEPTH) {
            complete(&link, requests[slot], NULL);
            check_piece(&link, messages[slot], number - DEPTH);
        }
        if (number >= MESSAGES)
            continue;
        messages[slot] = (struct piece){slot * SLOT, number % 3 ? number + 1 : SLOT - number, 0};
        fill_piece(&link, messages[slot], number);
        requests[slot] = post(&link, side->sends ? &messages[slot] : &(struct piece){slot * SLOT, SLOT, 0}, 1);
    }
    finish(&link);
}

static int group_size(const struct side *side) {
    return (int)tutti_min((size_t)side->properties.maxRecvs, TUTTI_MAX_GROUPED_RECEIVES);
}

/* Posts all of `groups` receives, or their messages, before it tests any. The sender goes through the tags backwards.
 */
static void pass_groups(struct side *side, int groups, int width) {
    enum { SLOT = 1024, MOST = NCCL_NET_MAX_REQUESTS * TUTTI_MAX_GROUPED_RECEIVES };
    static struct piece messages[MOST], buffers[MOST];
    static void *requests[MOST];
    struct link link = open_link(side, side->sends, (size_t)MOST * SLOT);
    int count = groups * width, posted = side->sends ? count : groups;
    for (int i = 0; i < count; i++) {
        messages[i] = buffers[i] = (struct piece){(size_t)i * SLOT, SLOT, 100 + i % width};
        messages[i].size = SLOT - (size_t)(i % width);
        fill_piece(&link, messages[i], (size_t)i);
    }
    for (int i = 0; i < posted; i++)
        requests[i] = side->sends ? post(&link, &messages[i - i % width + width - 1 - i % width], 1)
                                  : post(&link, buffers + (size_t)i * (size_t)width, width);
    for (int i = 0; i < posted; i++) {
        int sizes[TUTTI_MAX_GROUPED_RECEIVES] = {0};
        complete(&link, requests[i], sizes);
        for (int member = 0; member < width && !side->sends; member++) {
            int number = i * width + member;
            check_piece(&link, messages[number], (size_t)number);
            if (width > 1 && (size_t)sizes[member] != messages[number].size)
                violation(side, "test gave %d as the size in buffer %d, which got %zu bytes", sizes[member], member,
                          messages[number].size);
        }
    }
    finish(&link);
}

void check_grouped_receives(struct side *side) {
    if (group_size(side) < 2)
        end_side(side, EXIT_NOT_APPLICABLE, "maxRecvs is 1");
    pass_groups(side, 3, 2);
    pass_groups(side, 3, group_size(side));
}

void check_requests_in_flight(struct side *side) {
    pass_groups(side, side->network.plugin.version == 6 ? PROMISED_BY_V6 : NCCL_NET_MAX_REQUESTS, group_size(side));
}

/* Repeats a round for a while, as the receiving side decides between batches. Gives the seconds that one takes. */
static double time_rounds(struct side *side, void (*round)(struct link *, struct link *), struct link *forth,
                          struct link *back) {
    double seconds = 0;
    round(forth, back);
    for (long rounds = 1;; rounds *= 2) {
        meet(side);
        int64_t start = tutti_real_time();
        for (long i = 0; i < rounds; i++)
            round(forth, back);
        seconds = (double)(tutti_real_time() - start) / TUTTI_SECOND;
        if (side->sends)
            hear(side, &seconds, sizeof seconds);
        else
            tell(side, &seconds, sizeof seconds);
        if (seconds > 0.1)
            return seconds / (double)rounds;
    }
}

static void ping_pong(struct link *forth, struct link *back) {
    const struct piece piece = {0, 8, 0};
    complete(forth, post(forth, &piece, 1), NULL);
    complete(back, post(back, &piece, 1), NULL);
}

static void stream(struct link *forth, struct link *back) {
    void *requests[PROMISED_BY_V6];
    for (size_t i = 0; i < PROMISED_BY_V6; i++)
        requests[i] = post(forth, &(struct piece){i * TUTTI_NET_PIECE_BYTES, TUTTI_NET_PIECE_BYTES, 0}, 1);
    for (size_t i = 0; i < PROMISED_BY_V6; i++)
        complete(forth, requests[i], NULL);
}

void measure_speed(struct side *side) {
    const size_t burst = (size_t)PROMISED_BY_V6 * TUTTI_NET_PIECE_BYTES;
    struct link forth = open_link(side, side->sends, burst), back = open_link(side, !side->sends, MARGIN);
    double latency = time_rounds(side, ping_pong, &forth, &back) / 2,
           burst_time = time_rounds(side, stream, &forth, &back);
    if (!side->sends)
        tutti_append(side->record->remark, sizeof side->record->remark,
                     "%.2f us one way at 8 B; %.3f GB/s at 256 KiB, %d in flight", latency * 1e6,
                     (double)burst / burst_time / 1e9, PROMISED_BY_V6);
    finish(&forth);
    close_link(&back);
}
