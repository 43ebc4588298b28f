/* How a poller waits: it spins, then yields, then sleeps. A sleep is a small share of the time waited so far, so
 * waking late costs little, and nobody has to be woken. */
#ifndef TUTTI_UTIL_BACKOFF_H
#define TUTTI_UTIL_BACKOFF_H

#include <stdbool.h>
#include <stdint.h>

/* Between two polls of a spin. */
static inline void tutti_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Zero it at the start, and after any progress. */
struct tutti_backoff {
    unsigned polls, sleepy_polls;
    int64_t since;
    /* How many ranks take turns on a CPU, if that is known. They yield for longer, since many sleepers' timers would
     * keep the CPU from the few that have work. */
    int sharers;
};

/* Call it after each poll that achieved nothing. `oversubscribed` skips the spinning. Returns about how long the wait
 * has lasted, in nanoseconds; 0 at first. */
int64_t tutti_backoff_wait(struct tutti_backoff *backoff, bool oversubscribed);

#endif
