#include "core/util/clock.h"

#include "core/util/system.h"

#include <stdatomic.h>
#include <time.h>

#define LONGEST_STEP (500 * TUTTI_MILLISECOND)
/* A reading this close to `last_noted` writes nothing, so that polling threads share no hot cache line. */
#define NOTING_INTERVAL (50 * TUTTI_MILLISECOND)

/* Both are written under TUTTI_LOCK_CLOCK, `skipped` first. */
static _Atomic int64_t skipped, last_noted;

int64_t tutti_real_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * TUTTI_SECOND + now.tv_nsec;
}

__attribute__((cold)) static int64_t note_reading(void) {
    tutti_lock(TUTTI_LOCK_CLOCK);
    int64_t now = tutti_real_time() - skipped, excess = now - last_noted - LONGEST_STEP;
    if (excess > 0) {
        skipped += excess;
        now -= excess;
    }
    last_noted = now;
    tutti_unlock(TUTTI_LOCK_CLOCK);
    return now;
}

int64_t tutti_now(void) {
    int64_t noted = last_noted, offset = skipped, now = tutti_real_time() - offset;
    return now - noted < NOTING_INTERVAL ? now : note_reading();
}

int64_t tutti_deadline(int timeout_seconds) {
    return timeout_seconds ? tutti_now() + timeout_seconds * TUTTI_SECOND : TUTTI_NEVER;
}

void tutti_sleep(int64_t duration) {
    nanosleep(&(struct timespec){duration / TUTTI_SECOND, duration % TUTTI_SECOND}, NULL);
}
