/* The floor for mapped buffers: each rank reads the other's input in place. In an all-reduce it sums one half into both
 * outputs, which Tutti would not do, since it never writes to a peer's buffer. */
#include "tools/race/bare.h"

#include <stdalign.h>
#include <stdatomic.h>

enum { PAGE_BYTES = 4096, MOST_STAGED = 512 };
/* Holds two buffers of the largest size. Ranks allocate alike, so a buffer's twin is one arena away. The
 * odd pages keep twins from having the same low address bits, with which they would evict each other from caches. */
static const size_t ARENA_BYTES = ((size_t)8 << 30) + (size_t)37 * PAGE_BYTES;

static char *arenas;
static struct arrivals { alignas(BARE_CACHE_LINE) atomic_ulong count; } * arrivals;

void bare_prepare(void) {
    arenas = bare_share(PAIR_RANKS * ARENA_BYTES);
    arrivals = bare_share(PAIR_RANKS * sizeof *arrivals);
}

void *library_allocate(size_t bytes) {
    static size_t used;
    if (bytes > ARENA_BYTES - used)
        return NULL;
    char *memory = arenas + bare_rank * ARENA_BYTES + used;
    used += (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    return memory;
}

static void *twin(const void *buffer) {
    return bare_rank ? (char *)buffer - ARENA_BYTES : (char *)buffer + ARENA_BYTES;
}

/* Each rank then sees what the other wrote before. */
static void meet(void) {
    static unsigned long count;
    atomic_store_explicit(&arrivals[bare_rank].count, ++count, memory_order_release);
    while (atomic_load_explicit(&arrivals[!bare_rank].count, memory_order_acquire) < count)
        continue;
}

static void all_reduce(const struct call *call) {
    const float *input = call->input, *other_input = twin(call->input);
    float *output = call->output, *other_output = twin(call->output);
    /* The halves part between cache lines. */
    size_t line = BARE_CACHE_LINE / sizeof(float), middle = call->count / 2 / line * line;
    size_t first = bare_rank ? middle : 0, end = bare_rank ? call->count : middle;
    for (size_t i = first; i < end; i++)
        output[i] = other_output[i] = input[i] + other_input[i];
}

/* Staging is faster for a small call, which then needs no second meeting, and for a broadcast between far CPUs. */
void library_call(const struct call *call) {
    const struct bare_exchange exchange = bare_describe(call, bare_rank);
    if (call->count <= MOST_STAGED || (call->collective == BROADCAST && call->is_far)) {
        bare_stage(call);
        return;
    }
    meet();
    bare_keep(&exchange, 0, call->count);
    if (call->collective == ALL_REDUCE)
        all_reduce(call);
    else if (exchange.target)
        bare_take(&exchange, twin(bare_describe(call, !bare_rank).sent), 0, call->count);
    meet();
}
