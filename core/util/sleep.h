/* Puts a waiting thread to sleep until a peer wakes it. A peer in shared memory does so through a futex word, and a
 * socket through poll.
 *
 * The sleeper raises its word, goes on polling for a moment, and sleeps if the word is still raised. The waker
 * publishes its work and then looks at the word. No fence lies between those two, since it would slow every small call.
 * The moment of polling is far longer than a CPU can hold a store back, and every sleep has a time limit besides. */
#ifndef TUTTI_UTIL_SLEEP_H
#define TUTTI_UTIL_SLEEP_H

#include <poll.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* With an alarm, another thread of the process wakes the sleeper. */
struct tutti_alarm {
    _Atomic uint32_t word;
    atomic_int doorbell; /* -1 until the sleeper has needed one. The alarm's owner closes it. */
};

enum { TUTTI_MOST_WORDS = 8, TUTTI_MOST_SOCKETS = 32 };

/* Wakers are what can end one sleep. They start as zeros, apart from the alarm. */
struct tutti_wakers {
    struct tutti_alarm *alarm; /* or null */
    bool is_incomplete;        /* something is awaited that will not wake the thread */
    bool needs_many_polls;     /* as some network plugins do to get anywhere */
    bool must_poll;            /* a word has only now been raised, or something has just come */
    int word_count, socket_count;
    _Atomic uint32_t *words[TUTTI_MOST_WORDS + 1];
    struct pollfd sockets[TUTTI_MOST_SOCKETS + 1];
};

void tutti_wakers_add_word(struct tutti_wakers *wakers, _Atomic uint32_t *word);
void tutti_wakers_add_socket(struct tutti_wakers *wakers, struct pollfd socket);
/* Call it after the others have been added. It raises the alarm's word. */
void tutti_wakers_finish(struct tutti_wakers *wakers);
void tutti_sleep_until_woken(struct tutti_wakers *wakers, int64_t longest);

__attribute__((cold)) void tutti_wake_raised(_Atomic uint32_t *word);

/* Call it after each store that a peer may be waiting for. */
static inline void tutti_wake_sleeper(_Atomic uint32_t *word) {
    atomic_signal_fence(memory_order_seq_cst);
    if (atomic_load_explicit(word, memory_order_relaxed))
        tutti_wake_raised(word);
}

void tutti_alarm_ring(struct tutti_alarm *alarm);

#endif
