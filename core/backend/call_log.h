/* The call log is a ring buffer of a rank's recent calls, with the peers that the rank has long been waiting for. The
 * thread that runs calls writes it. The watchdog and the flight recorder read copies of it. */
#ifndef TUTTI_BACKEND_CALL_LOG_H
#define TUTTI_BACKEND_CALL_LOG_H

#include "core/transport/signature.h"
#include "core/util/clock.h"

#include <pthread.h>
#include <stdatomic.h>

/* A wait goes into the call log once it has lasted this long, and again at this interval. */
#define TUTTI_LONG_WAIT (100 * TUTTI_MILLISECOND)

enum { TUTTI_CALL_LOG_LENGTH = 256, TUTTI_MAX_WAITS = 16 };

struct tutti_call_entry {
    struct tutti_signature signature; /* with no algorithm */
    int32_t peer;                     /* of a message, or of a wait */
    uint32_t sends;
};
enum { TUTTI_ENTRY_WORDS = sizeof(struct tutti_call_entry) / sizeof(uint64_t) };

struct tutti_waits {
    int64_t since;
    int count;     /* of which only the first TUTTI_MAX_WAITS are listed */
    int has_brief; /* a GPU also has waits that are too young to count */
    struct tutti_call_entry entries[TUTTI_MAX_WAITS];
};

/* A waiter is either the thread that runs calls, or the GPU's kernels. */
enum tutti_waiter { TUTTI_CALLER, TUTTI_DEVICE, TUTTI_WAITER_COUNT };

/* A call log starts as zeros. */
struct tutti_call_log {
    _Atomic uint64_t length;
    _Atomic uint64_t words[TUTTI_CALL_LOG_LENGTH][TUTTI_ENTRY_WORDS];
    pthread_mutex_t lock; /* of the waits */
    struct tutti_waits waits[TUTTI_WAITER_COUNT];
};

/* Only the thread that runs calls may add an entry. The stores have release order, so that a reader who sees a word of
 * the new entry also sees, from `length`, that the overwritten entry is no longer valid. */
static inline void tutti_call_log_add(struct tutti_call_log *call_log, struct tutti_call_entry entry) {
    uint64_t length = atomic_load_explicit(&call_log->length, memory_order_relaxed), words[TUTTI_ENTRY_WORDS];
    memcpy(words, &entry, sizeof entry);
    for (int i = 0; i < TUTTI_ENTRY_WORDS; i++)
        atomic_store_explicit(&call_log->words[length % TUTTI_CALL_LOG_LENGTH][i], words[i], memory_order_release);
    atomic_store_explicit(&call_log->length, length + 1, memory_order_release);
}

static inline void tutti_waits_add(struct tutti_waits *waits, struct tutti_call_entry entry) {
    if (waits->count++ < TUTTI_MAX_WAITS)
        waits->entries[waits->count - 1] = entry;
}

static inline int tutti_waits_listed(const struct tutti_waits *waits) {
    return waits->count < TUTTI_MAX_WAITS ? waits->count : TUTTI_MAX_WAITS;
}

/* Replaces a waiter's waits, or clears them if `waits` is null. Returns true if the waiter has just begun to wait. */
bool tutti_call_log_set_waits(struct tutti_call_log *call_log, enum tutti_waiter waiter,
                              const struct tutti_waits *waits);

struct tutti_call_log_copy {
    uint64_t first, end; /* entries are numbered from the communicator's first call */
    struct tutti_call_entry entries[TUTTI_CALL_LOG_LENGTH];
    struct tutti_waits waits[TUTTI_WAITER_COUNT];
};

/* Copies the call log. Any thread may call it. */
void tutti_call_log_read(struct tutti_call_log *call_log, struct tutti_call_log_copy *copy);

/* Declares `wait`, and points it at each listed wait of each waiter in a copy. */
#define TUTTI_FOR_EACH_WAIT(wait, copy)                                                                                \
    for (const struct tutti_waits *of = (copy)->waits; of < (copy)->waits + TUTTI_WAITER_COUNT; of++)                  \
        for (const struct tutti_call_entry *(wait) = of->entries; (wait) < of->entries + tutti_waits_listed(of);       \
             (wait)++)

static inline const struct tutti_call_entry *tutti_call_log_at(const struct tutti_call_log_copy *copy,
                                                               uint64_t number) {
    return &copy->entries[number % TUTTI_CALL_LOG_LENGTH];
}

#endif
