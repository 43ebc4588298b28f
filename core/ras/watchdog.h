/* The watchdog times calls out, names the ranks that block a call, and finds mismatched calls that exchange no data.
 *
 * A rank sends its recent calls to its neighbours, and the calls that it is blocked in to the ranks that it waits for.
 * The receiver compares them with its own calls. It replies with its own rank or, if it is blocked too, with the ranks
 * that block it. The replies form a wait-for graph. A peer is sent nothing more until it has replied, so the control
 * connection to a stopped rank never fills. */
#ifndef TUTTI_RAS_WATCHDOG_H
#define TUTTI_RAS_WATCHDOG_H

#include "core/comm/comm.h"

/* A blocker is a rank that others wait for, and that is not waiting itself. */
struct tutti_blocker {
    struct tutti_signature last_call; /* numbered 0 if there was none */
    int32_t rank;
    uint32_t hops : 31, silent : 1;
};

enum { TUTTI_MAX_BLOCKERS = 4 };

struct tutti_blockers {
    uint64_t count;
    struct tutti_blocker list[TUTTI_MAX_BLOCKERS];
};

struct tutti_watchdog {
    struct tutti_watched_peer {
        uint64_t calls_sent;           /* entries of the call log */
        int64_t asked_at, answered_at; /* the first is 0 once there is a reply */
        struct tutti_blockers blockers;
    } * peers; /* by rank */
    int64_t last_comparison, last_inquiry;
    int64_t warned_of[TUTTI_WAITER_COUNT]; /* when the wait that was last warned of began */
};

extern const struct tutti_service tutti_watchdog_service;

#endif
