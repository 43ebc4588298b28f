#include "tools/race/bare.h"

#include "kernels/cpu/copy.h"

#include <err.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { SLOTS = 2, SLOT_FLOATS = 8192, FEWEST_STREAMED = 1024, HUGE_BYTES = 6 << 20 };

static struct slot {
    alignas(BARE_CACHE_LINE) atomic_ulong piece;
    float payload[SLOT_FLOATS]; /* starts on the flag's line, so that a small call moves one line */
} (*slots)[SLOTS];

int bare_rank;

void *bare_share(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        err(EXIT_FAILURE, "cannot map %zu bytes", bytes);
    return memory;
}

struct bare_exchange bare_describe(const struct call *call, int rank) {
    const float *input = call->input;
    float *output = call->output;
    const size_t own = rank * call->count, other = !rank * call->count;
    const bool is_huge = call->count * sizeof(float) >= HUGE_BYTES;
    switch (call->collective) {
    case ALL_REDUCE:
        return (struct bare_exchange){input, output, .addend = input};
    case REDUCE_SCATTER:
        return (struct bare_exchange){input + other, output, .addend = input + own};
    case ALL_GATHER:
        return (struct bare_exchange){input, output + other, NULL, input, output + own, is_huge};
    case BROADCAST:
        return (struct bare_exchange){call->root == rank ? input : NULL, call->root == rank ? NULL : output,
                                      .is_huge = is_huge};
    default:
        return (struct bare_exchange){input + other, output + other, NULL, input + own, output + own, is_huge};
    }
}

static void copy(float *to, const float *from, size_t count, bool past_caches) {
    if (past_caches)
        tutti_copy_past_caches((char *)to, (const char *)from, count * sizeof(float));
    else
        memcpy(to, from, count * sizeof(float));
}

static void sum(float *restrict total, const float *restrict first, const float *restrict second, size_t count) {
    for (size_t i = 0; i < count; i++)
        total[i] = first[i] + second[i];
}

void bare_take(const struct bare_exchange *exchange, const float *arrived, size_t first, size_t count) {
    if (exchange->addend)
        sum(exchange->target + first, exchange->addend + first, arrived, count);
    else if (exchange->target)
        copy(exchange->target + first, arrived, count, exchange->is_huge);
}

void bare_keep(const struct bare_exchange *exchange, size_t first, size_t count) {
    if (exchange->kept)
        copy(exchange->kept_target + first, exchange->kept + first, count, exchange->is_huge);
}

/* Two slots need no acknowledgement: a rank that has reached piece n + 1 has read the other's piece n. */
void bare_stage(const struct call *call) {
    static unsigned long piece;
    const struct bare_exchange exchange = bare_describe(call, bare_rank);
    for (size_t first = 0; first < call->count; first += SLOT_FLOATS) {
        const size_t count = bare_min(SLOT_FLOATS, call->count - first);
        piece++;
        struct slot *own = &slots[bare_rank][piece % SLOTS], *other = &slots[!bare_rank][piece % SLOTS];
        if (exchange.sent)
            copy(own->payload, exchange.sent + first, count, call->is_far && count >= FEWEST_STREAMED);
        /* Whoever sees the number must see the payload. */
        atomic_store_explicit(&own->piece, piece, memory_order_release);
        bare_keep(&exchange, first, count);
        while (atomic_load_explicit(&other->piece, memory_order_acquire) != piece)
            continue;
        bare_take(&exchange, other->payload, first, count);
    }
}

void library_join(int *rank, int *ranks) {
    slots = bare_share(PAIR_RANKS * sizeof *slots);
    bare_prepare();
    *rank = bare_rank = pair_fork();
    *ranks = PAIR_RANKS;
}

void library_leave(void) {
    pair_finish();
}

void library_progress(void) {
}
