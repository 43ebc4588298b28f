/* Backoff for polling loops: a thread that makes no progress spins, then yields, then sleeps. A thread that knows
 * its wakers is woken by them. Any other sleeps for a small share of the time that it has waited. */
#ifndef TUTTI_UTIL_BACKOFF_H
#define TUTTI_UTIL_BACKOFF_H

#include "core/util/clock.h"
#include "core/util/sleep.h"

#include <pthread.h>

/* Tells the CPU that the thread is spinning. Call it between two polls. */
static inline void tutti_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The polling thread owns this state, and zeroes it at the start and after any progress. */
struct tutti_backoff {
    unsigned polls, sleepy_polls;
    int64_t since, polls_until;
    pthread_t napper;     /* a wait may pass to another thread */
    int64_t first_credit; /* the time less a multiple of that thread's CPU time, at its first nap */
    /* The number of ranks that share a CPU, if it is known. Such ranks yield for longer before they sleep, since the
     * timers of many sleepers would take the CPU from the few ranks that have work. */
    int sharers;
};

/* Returns how long a wait yields before it sleeps. Waking a sleeper takes up to 50 us on a busy hypervisor. So a thread
 * with a CPU of its own yields until the caches have gone cold, which costs the next call more than that. */
static inline int64_t tutti_yield_time(bool oversubscribed, int sharers) {
    return TUTTI_MILLISECOND * (oversubscribed ? 4 * (sharers > 1 ? sharers : 1) : 25);
}

/* Call it after each poll that made no progress. An oversubscribed thread does not spin. Returns roughly how long the
 * wait has lasted, in nanoseconds, or 0 for the first few polls. */
int64_t tutti_backoff_wait(struct tutti_backoff *backoff, bool oversubscribed);

/* Once this is true, the second function may take tutti_backoff_wait's place. */
static inline bool tutti_backoff_is_sleepy(const struct tutti_backoff *backoff) {
    return backoff->sleepy_polls;
}

int64_t tutti_backoff_sleep(struct tutti_backoff *backoff, bool oversubscribed, struct tutti_wakers *wakers);

#endif
