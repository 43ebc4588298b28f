/* The weak mode (control.h). A block reads a snapshot of memory, over which lie its pending writes. A write drains when
 * it goes to memory. An epoch is the time between two barrier()s. The unit of all this is an aligned word of 8 bytes.
 */
#include "tests/sim/weak.h"

#include "kernels/hip/kernels.h"
#include "tests/sim/sim.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    WORD = sizeof(uint64_t),
    SNAPSHOT_WORDS = 1 << 26,
    SNAPSHOT_RANGES = 4096,
    MOST_WRITES = 1 << 23,
    BUCKETS = 1 << 14,
    LONGEST_PAUSE_US = 4000, /* as long as a waiting block sleeps */
};

struct snapshot {
    struct range {
        uintptr_t start, end; /* as the block reaches it */
        uint64_t *copy;
    } ranges[SNAPSHOT_RANGES];
    size_t range_count, word_count;
    uint64_t words[SNAPSHOT_WORDS];
};

/* Both lists have the newest write first. */
struct write {
    struct write *next_in_bucket, *next_of_kind;
    uintptr_t word;
    uint64_t value, mask; /* the second is 0 once it has drained */
    uint32_t thread, epoch;
};

static _Thread_local struct block_memory {
    uint32_t epoch, threads_at_barrier;
    bool has_news; /* a poll has found a word changed since the block last dozed */
    /* Threads that have acquired in this epoch read the second snapshot, and the others read the first. */
    struct snapshot *common, *acquired;
    bool has_acquired[TUTTI_GPU_MAX_SMALL_THREADS];
    struct write *buckets[BUCKETS], *kinds[SIM_STORE + 1];
    size_t write_count;
    struct write writes[MOST_WRITES];
    struct snapshot snapshots[2];
} * block;

static bool is_on;
static struct {
    char *file;
    int line;
} dropped;

void weak_start(const char *dropped_fence) {
    is_on = true;
    if (!dropped_fence)
        return;
    const char *colon = strchr(dropped_fence, ':');
    if (!colon || !(dropped.line = (int)strtol(colon + 1, NULL, 10)))
        sim_fault("SIM_GPU_DROP_FENCE is \"%s\", which is not FILE:LINE", dropped_fence);
    dropped.file = strndup(dropped_fence, (size_t)(colon - dropped_fence));
}

static volatile uint64_t *in_memory(uintptr_t word) {
    return (volatile uint64_t *)word; /* NOLINT(performance-no-int-to-ptr) */
}

static uint64_t read_memory(uintptr_t word) {
    return __atomic_load_n(in_memory(word), __ATOMIC_RELAXED);
}

static uint64_t merge(uint64_t under, uint64_t over, uint64_t mask) {
    return (under & ~mask) | (over & mask);
}

/* ---- Snapshots ---- */

/* Others write meanwhile, and memcpy might tear a word. */
static void copy_region(const struct region *region) {
    struct snapshot *snapshot = block->acquired;
    const uintptr_t start = region->start / WORD * WORD;
    const size_t words = (region->start + region->size - start + WORD - 1) / WORD;
    const uintptr_t on_bus = (uintptr_t)sim_bus_address((const void *)in_memory(start));
    const uintptr_t from = on_bus ? on_bus : start, reached = on_bus ? start + sim_lane.view : start;
    if (snapshot->range_count == SNAPSHOT_RANGES || words > SNAPSHOT_WORDS - snapshot->word_count)
        sim_fault("the process has too much memory for the weak mode");
    uint64_t *copy = &snapshot->words[snapshot->word_count];
    snapshot->ranges[snapshot->range_count++] = (struct range){reached, reached + words * WORD, copy};
    snapshot->word_count += words;
    for (size_t i = 0; i < words; i++)
        copy[i] = read_memory(from + i * WORD);
}

static void take_snapshot(void) {
    block->acquired->range_count = block->acquired->word_count = 0;
    memory_visit(copy_region);
}

static void share_snapshot(void) {
    struct snapshot *older = block->common;
    block->common = block->acquired;
    block->acquired = older;
    older->range_count = 0;
    memset(block->has_acquired, 0, sizeof block->has_acquired);
}

/* Returns null for a kernel's arguments, and for memory that is newer than the snapshot. */
static uint64_t *find_copy(const struct snapshot *snapshot, uintptr_t word) {
    for (const struct range *range = snapshot->ranges; range < snapshot->ranges + snapshot->range_count; range++)
        if (word >= range->start && word < range->end)
            return &range->copy[(word - range->start) / WORD];
    return NULL;
}

/* No thread may go back to a value older than one that the block has seen in memory, or has put there. */
static void update_snapshots(uintptr_t word, uint64_t value, uint64_t mask) {
    for (int i = 0; i < 2; i++) {
        uint64_t *copy = find_copy(&block->snapshots[i], word);
        if (copy)
            *copy = merge(*copy, value, mask);
    }
}

static void refresh(uintptr_t word) {
    update_snapshots(word, read_memory(word), UINT64_MAX);
}

/* ---- Pending writes ---- */

static struct write **bucket_of(uintptr_t word) {
    return &block->buckets[word / WORD % BUCKETS];
}

/* Whether the running thread sees the write, and so whether its fences cover it. */
static bool is_seen(const struct write *write) {
    return write->thread == sim_lane.thread || write->epoch < block->epoch;
}

static void write_memory(uintptr_t word, uint64_t value, uint64_t mask) {
    if (mask == UINT64_MAX)
        __atomic_store_n(in_memory(word), value, __ATOMIC_RELAXED);
    for (int byte = 0; byte < WORD && mask != UINT64_MAX; byte++)
        if (mask >> 8 * byte & 1)
            ((volatile uint8_t *)in_memory(word))[byte] = (uint8_t)(value >> 8 * byte);
    update_snapshots(word, value, mask);
}

/* Drains a write together with the older ones to its word. Null stands for the word's newest. */
static void drain(uintptr_t word, const struct write *newest) {
    uint64_t value = 0, mask = 0;
    struct write **link = bucket_of(word);
    while (newest && *link != newest)
        link = &(*link)->next_in_bucket;
    for (struct write *write; (write = *link);) {
        if (write->word != word) {
            link = &write->next_in_bucket;
            continue;
        }
        value = merge(write->value, value, mask);
        mask |= write->mask;
        write->mask = 0;
        *link = write->next_in_bucket;
    }
    if (mask)
        write_memory(word, value, mask);
}

static bool is_any(const struct write *write) {
    return true;
}

static bool is_lucky(const struct write *write) {
    return sim_random(2) == 0;
}

/* Drains the chosen writes of a kind, newest first. It may pause after the newest, which is most often the flag. */
static void drain_kind(enum sim_write kind, bool (*is_chosen)(const struct write *)) {
    unsigned drained = 0;
    for (struct write **link = &block->kinds[kind], *write; (write = *link);) {
        if (write->mask && is_chosen(write)) {
            if (drained++ == 1)
                sim_jitter();
            drain(write->word, write);
        }
        if (write->mask)
            link = &write->next_of_kind;
        else
            *link = write->next_of_kind;
    }
}

/* ---- The kernels' side ---- */

static uint64_t read_word(uintptr_t word) {
    const uint64_t *copy = find_copy(block->has_acquired[sim_lane.thread] ? block->acquired : block->common, word);
    const uint64_t current = read_memory(word); /* which faults as in the normal mode */
    uint64_t value = 0, mask = 0;
    for (const struct write *write = *bucket_of(word); write && mask != UINT64_MAX; write = write->next_in_bucket) {
        if (write->word == word && is_seen(write)) {
            value = merge(write->value, value, mask);
            mask |= write->mask;
        }
    }
    return merge(copy ? *copy : current, value, mask);
}

void sim_weak_load(const void *place, void *value, size_t size) {
    const size_t offset = (uintptr_t)place % WORD;
    for (size_t done = 0; done < size; done += WORD) {
        const uint64_t word = read_word((uintptr_t)place - offset + done) >> 8 * offset;
        memcpy((char *)value + done, &word, size < WORD ? size : WORD);
    }
}

uint64_t sim_weak_poll(const uint64_t *place) {
    const uint64_t stale = read_word((uintptr_t)place);
    refresh((uintptr_t)place);
    const uint64_t fresh = read_word((uintptr_t)place);
    block->has_news |= fresh != stale;
    return sim_random(4) ? stale : fresh;
}

void sim_weak_write(void *place, const void *value, size_t size, enum sim_write kind) {
    const size_t offset = (uintptr_t)place % WORD, bytes = size < WORD ? size : WORD;
    for (size_t done = 0; done < size; done += WORD) {
        const uintptr_t word = (uintptr_t)place - offset + done;
        uint64_t part = 0;
        memcpy(&part, (const char *)value + done, bytes);
        read_memory(word); /* so that a fault comes from the kernel's own line */
        if (block->write_count == MOST_WRITES)
            sim_fault("a block has written too much for the weak mode");
        struct write *write = &block->writes[block->write_count++];
        *write = (struct write){.next_in_bucket = *bucket_of(word),
                                .next_of_kind = block->kinds[kind],
                                .word = word,
                                .value = part << 8 * offset,
                                .mask = UINT64_MAX >> 8 * (WORD - bytes) << 8 * offset,
                                .thread = sim_lane.thread,
                                .epoch = block->epoch};
        *bucket_of(word) = block->kinds[kind] = write;
    }
}

void sim_weak_settle(const uint64_t *place) {
    drain((uintptr_t)place, NULL);
    refresh((uintptr_t)place);
}

static bool is_dropped(const char *file, int line) {
    const char *slash = strrchr(file, '/');
    return line == dropped.line && strcmp(slash ? slash + 1 : file, dropped.file) == 0;
}

void sim_weak_fence(unsigned effects, const char *file, int line) {
    if (is_dropped(file, line))
        return;
    block->threads_at_barrier += (effects & SIM_BARRIER) != 0;
    if (effects & (SIM_RELEASE_POSTS | SIM_RELEASE)) {
        drain_kind(SIM_POST, is_seen);
        drain_kind(SIM_PUSH, is_seen);
    }
    if (effects & SIM_RELEASE)
        drain_kind(SIM_STORE, is_seen);
    if (effects & SIM_ACQUIRE) {
        take_snapshot();
        block->has_acquired[sim_lane.thread] = true;
    }
}

/* ---- The compute unit's side ---- */

void weak_begin_block(void) {
    sim_lane.is_weak = is_on;
    if (!is_on)
        return;
    if (!block) {
        block = mmap(NULL, sizeof *block, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (block == MAP_FAILED)
            sim_fault("no room for a compute unit's snapshots");
        block->common = &block->snapshots[0];
        block->acquired = &block->snapshots[1];
    }
    block->write_count = 0;
    take_snapshot();
    share_snapshot();
}

void weak_pass_barrier(unsigned threads) {
    const bool orders_memory = block->threads_at_barrier == threads;
    block->threads_at_barrier = 0;
    block->epoch += orders_memory;
    if (orders_memory && block->acquired->range_count)
        share_snapshot();
}

bool weak_doze(void) {
    const bool had_news = block->has_news;
    block->has_news = false;
    drain_kind(SIM_POST, is_lucky);
    return had_news;
}

void weak_end_block(void) {
    drain_kind(SIM_POST, is_any);
    if (block->kinds[SIM_PUSH] || block->kinds[SIM_STORE])
        usleep(sim_random(LONGEST_PAUSE_US));
    drain_kind(SIM_PUSH, is_any);
    drain_kind(SIM_STORE, is_any);
}
