/* The control thread's comparing of notes with its peers. It finds the mismatches that no data shows, and the ranks
 * that hold up a call.
 *
 * A rank claims its recent calls to its neighbours, and its waits to the ranks that it waits for. The answer names
 * those to blame for any wait: the peer itself, or else those that the peer blames. A peer gets no more claims until it
 * has answered, so the connection to a stopped rank never fills. */
#ifndef TUTTI_COMM_WATCHDOG_H
#define TUTTI_COMM_WATCHDOG_H

#include "core/transport/peers.h"

/* Start from zeros, and set the first two members. */
struct tutti_watchdog {
    struct tutti_peers *peers;
    bool times_gpu_calls; /* only a timeout that was asked for does: RCCL lets a kernel wait for ever */
    int64_t last_audit, last_inquiry;
    int64_t warned_of[TUTTI_WAITER_COUNT]; /* the start of the wait */
};

/* Call it after every poll. Returns when it next needs to be called. */
int64_t tutti_watchdog_advance(struct tutti_watchdog *watchdog);
/* Claims what is new at once, before a goodbye. */
void tutti_watchdog_finish(struct tutti_watchdog *watchdog);
/* For TUTTI_CLAIMS and TUTTI_BLAME. False if the message makes no sense. */
bool tutti_watchdog_on_message(struct tutti_watchdog *watchdog, struct tutti_oob_connection *from,
                               enum tutti_message type, const char *payload, size_t size);

#endif
